"""The CF conventions, by which netCDF variables are packed. Values and dtypes are xarray's."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...layout.dtypes import DTYPES, FLOAT32, DType
from ...storage.contents import ArrayEntry, Contents

_FLOAT64 = DTYPES["float64"]


class Packing(NamedTuple):
    """What a variable's attributes say about its stored numbers."""

    meant: DType
    """The stored dtype, with the sign that ``_Unsigned`` gives it."""
    decoded: DType
    scale: Any
    offset: Any
    fills: list[Any]
    """The stored numbers that stand for NaN."""
    missing: list[Any]
    """Likewise, but with the sign that is meant."""

    @property
    def changes_values(self) -> bool:
        """Whether decoding is more than a cast."""
        return bool(self.fills or self.missing) or not (self.scale is self.offset is None)

    def decode(self, stored: NDArray[Any], out: NDArray[Any]) -> None:
        """Write the values of some stored numbers into an array of the decoded dtype."""
        meant = stored.astype(self.meant, copy=False)
        np.copyto(out, meant, casting="unsafe")
        nan = complex(np.nan, np.nan) if out.dtype.kind == "c" else np.nan
        for numbers, marks in ((stored, self.fills), (meant, self.missing)):
            for mark in marks:
                out[numbers == mark] = nan
        if self.scale is not None:
            out *= self.scale
        if self.offset is not None:
            out += self.offset


def packing_of(contents: Contents, entry: ArrayEntry) -> Packing:
    """Read a variable's attributes. With none of the conventions', decoding changes nothing."""
    attrs, meant = entry.attrs or {}, _meant(entry)
    scale, offset = (_factor(contents, entry, name) for name in ("scale_factor", "add_offset"))
    fills, missing = (_marks(attrs.get(name)) for name in ("_FillValue", "missing_value"))
    if scale is not None or offset is not None:
        decoded = _unpacked(meant, scale, offset)
    elif meant.kind in "biu" and (fills or missing):
        decoded = FLOAT32 if meant.itemsize <= 2 else _FLOAT64
    else:  # netCDF has no bool, so xarray marks the bytes that stand for one
        decoded = DTYPES["bool"] if attrs.get("dtype") == "bool" else meant
    return Packing(meant, decoded, scale, offset, fills, missing)


def is_packed(entry: ArrayEntry) -> bool:
    """Tell whether a variable's stored numbers are not its values, fill values aside."""
    if not (attrs := entry.attrs):
        return False
    scales = attrs.get("scale_factor", 1) not in (1, [1])
    return scales or attrs.get("add_offset", 0) not in (0, [0]) or _meant(entry) != entry.dtype


def _meant(entry: ArrayEntry) -> DType:
    unsigned = str((entry.attrs or {}).get("_Unsigned")).lower()
    if entry.dtype.kind not in "iu" or unsigned not in ("true", "false"):
        return entry.dtype
    return DTYPES[f"{'u' if unsigned == 'true' else ''}int{8 * entry.dtype.itemsize}"]


def _factor(contents: Contents, entry: ArrayEntry, name: str) -> Any:
    """Return a scale or an offset in the dtype that the file has for it, or None."""
    if (value := (entry.attrs or {}).get(name)) is None:
        return None
    numbers = np.ravel(value)
    if numbers.size != 1 or numbers.dtype.kind not in "iuf":
        raise ValueError(
            f"{entry.path!r} cannot be decoded: its {name} must be one number, but is {value!r}; "
            "load it without decode, or leave it out with keys"
        )
    return numbers.astype(contents.attr_dtypes[entry.path][name])[0]


def _marks(value: Any) -> list[Any]:
    numbers = np.ravel([] if value is None else value)
    return [number for number in numbers if number == number] if numbers.dtype.kind in "iuf" else []


def _unpacked(meant: DType, scale: Any, offset: Any) -> DType:
    """The dtype is that of the attributes where they agree on one, and where it is wide enough."""
    single = isinstance(scale, np.float32)
    if offset is not None:
        is_int32 = meant.kind in "iu" and meant.itemsize == 4
        single = single and isinstance(offset, np.float32) and not is_int32
    if meant.kind == "c":
        return meant
    return FLOAT32 if single else _FLOAT64

"""The CF conventions, by which netCDF variables are packed. Values and dtypes are xarray's."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...layout.dtypes import DTYPES, FLOAT32, DType
from ...storage.contents import ArrayEntry, Contents

PACKING = "scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned"
"""The attributes that say what stored numbers mean. A ``dtype`` of "bool" does so too."""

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
    def may_round(self) -> bool:
        """Whether it only masks integers, but in a dtype that does not hold them all."""
        wide = self.meant.kind in "iu" and self.meant.itemsize == 8
        return wide and self.decoded.kind == "f" and self.scale is self.offset is None

    def decode(self, stored: NDArray[Any]) -> NDArray[Any]:
        """Return the values of some stored numbers."""
        meant = stored.astype(self.meant, copy=False)
        out = meant.astype(self.decoded)
        nan = complex(np.nan, np.nan) if out.dtype.kind == "c" else np.nan
        for numbers, marks in ((stored, self.fills), (meant, self.missing)):
            for mark in marks:
                out[numbers == mark] = nan
        if self.scale is not None:
            out *= self.scale
        if self.offset is not None:
            out += self.offset
        return out


def packing_of(contents: Contents, entry: ArrayEntry) -> Packing | None:
    """Read a variable's attributes. None if its stored numbers are its values.

    `save` gives no array any attributes. One of a checkpoint that has some is another file's
    variable, which ``convert`` has copied as it was stored.
    """
    if not (attrs := entry.attrs):
        return None
    meant = _meant(entry)
    scale, offset = (_factor(contents, entry, name) for name in ("scale_factor", "add_offset"))
    fills, missing = (_marks(attrs.get(name)) for name in ("_FillValue", "missing_value"))
    if scale is not None or offset is not None:
        decoded = _unpacked(meant, scale, offset)
    elif meant.kind in "biu" and (fills or missing):
        decoded = FLOAT32 if meant.itemsize <= 2 else _FLOAT64
    else:  # netCDF has no bool, so xarray marks the bytes that stand for one
        decoded = DTYPES["bool"] if attrs.get("dtype") == "bool" else meant
    if decoded == entry.dtype and not (fills or missing) and scale is offset is None:
        return None
    return Packing(meant, decoded, scale, offset, fills, missing)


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
            "load it with decode=False, or leave it out with keys"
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

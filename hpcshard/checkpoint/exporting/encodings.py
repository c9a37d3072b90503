"""What one array's ``encoding`` and ``attrs`` ask for together, by netCDF's CF conventions."""

from typing import Any, NamedTuple

import numpy as np

from ...layout.dtypes import DTYPES, FLOAT32, DType, accumulator
from ...storage.contents import ArrayEntry
from ...storage.encoder import Encoder
from ...storage.extras import TEXT, Attribute, Attributes
from ...storage.hdf5.schema import FILL, MISSING, like_the_data
from ...storage.names import shown

SCALE, OFFSET, UNSIGNED = "scale_factor", "add_offset", "_Unsigned"

_FLOAT64 = DTYPES["float64"]


class Encoding(NamedTuple):
    """One entry of ``encoding``."""

    dtype: DType | None
    factors: dict[str, Any]
    """The scale and the offset. Their types decide the arithmetic's, as in xarray."""
    attrs: Attributes
    """All but the dtype, as the file gets it."""

    def suits(self, dtype: DType) -> bool:
        """Tell whether a pattern's entry is for such arrays. Narrowing leaves counters alone."""
        if dtype.kind in "bc":
            return self.dtype is not None and self.dtype.kind == dtype.kind
        if dtype.kind in "iu":
            return not self.factors and (self.dtype is None or self.dtype.kind in "iu")
        return self.dtype is None or self.dtype.kind not in "bc"


NO_ENCODING = Encoding(None, {}, {})


def encoded(
    entry: ArrayEntry, attrs: Attributes, encoding: Encoding
) -> tuple[Attributes, Encoder | None]:
    """Return the attributes to write, and an encoder unless the values are stored as they are."""
    name, dtype = shown(entry.keys), entry.dtype if encoding.dtype is None else encoding.dtype
    _check_attrs(name, entry.dtype, dtype, attrs, encoding)
    _check_dtypes(name, entry.dtype, dtype, encoding)
    if entry.dtype.kind not in "iu":  # these change nothing, but readers give the values their type
        kind = np.finfo(np.result_type(accumulator(entry.dtype), FLOAT32)).dtype.name
        attrs = attrs | {k: Attribute(kind, attrs[k].value) for k in (SCALE, OFFSET) if k in attrs}
    meant, attrs = dtype, attrs | encoding.attrs
    if UNSIGNED in encoding.attrs and dtype.kind in "iu":
        sign = "u" if attrs[UNSIGNED].value == "true" else "i"
        meant = np.dtype(f"{sign}{dtype.itemsize}")
    elif UNSIGNED in encoding.attrs:
        del attrs[UNSIGNED]
    given = [attrs[key] for key in (FILL, MISSING) if key in attrs and attrs[key].dtype != TEXT]
    if meant != dtype and FILL in attrs and (fill := like_the_data(attrs[FILL], meant)):
        attrs[FILL] = Attribute(dtype.name, fill.numbers().view(dtype).tolist())
    fills, is_scaled = _fills(attrs, dtype, meant), _scales(encoding.attrs)
    valid = _doubtful_range(attrs, dtype, is_scaled)
    is_plain = not (is_scaled or valid) and (not fills or dtype.kind in "biu")
    if entry.dtype == meant == dtype and is_plain:
        return attrs, None
    return attrs, Encoder(
        name,
        dtype,
        meant,
        _arithmetic(entry.dtype, dtype, encoding.factors, bool(given)) if is_scaled else None,
        encoding.factors.get(SCALE, 1),
        encoding.factors.get(OFFSET, 0),
        fills,
        tuple(number for attribute in given for number in attribute.numbers().ravel().tolist()),
        valid,
    )


def _scales(attrs: Attributes) -> bool:
    """Tell whether readers would scale or shift the stored numbers."""
    neutral = {SCALE: 1, OFFSET: 0}
    return any(attrs[key].value not in (n, [n]) for key, n in neutral.items() if key in attrs)


def _check_attrs(name: str, old: DType, new: DType, attrs: Attributes, encoding: Encoding) -> None:
    """Refuse attributes by which readers would change values that are not packed."""
    if _scales(attrs) or UNSIGNED in attrs:
        packing = " and ".join(key for key in (SCALE, OFFSET, UNSIGNED) if key in attrs)
        if old.kind not in "iu":
            raise ValueError(
                f"attrs gives {name} {packing}, so readers would unpack its {old} values as if "
                f"they were packed; move that to encoding, which packs them, or leave it out"
            )
        if new != old or encoding.factors or UNSIGNED in encoding.attrs:
            raise ValueError(
                f"{name} is packed already, as its {packing} in attrs says, so encoding cannot "
                "pack it again; leave out one of them"
            )
    for key in attrs.keys() & encoding.attrs.keys():
        ours, theirs = (np.ravel(found[key].value) for found in (attrs, encoding.attrs))
        if ours.tolist() != theirs.tolist() and str(ours) != str(theirs):  # NaN equals nothing
            raise ValueError(f"attrs and encoding differ in the {key} of {name}; give it once")
    if attrs.get("dtype") == (TEXT, "bool") and new.kind != "b" and old != np.int8:
        raise ValueError(
            f"attrs gives {name} the dtype 'bool', so readers would turn its {old} values into "
            "bools; leave that out, or rename the attribute"
        )


def _check_dtypes(name: str, old: DType, new: DType, encoding: Encoding) -> None:
    if "c" in (old.kind, new.kind) and (new.kind != "c" or encoding.factors):
        raise ValueError(
            f"encoding can neither scale complex numbers nor make them real, as it would those "
            f"of {name}; export the real and imaginary parts as arrays of their own"
        )
    if new.kind == "b" and (old.kind not in "biu" or encoding.factors):
        raise ValueError(f"encoding cannot store {name} as bool; export a comparison of it")
    if old.kind in "iu" and old == new and _scales(encoding.attrs):
        raise ValueError(
            f"{name} is {old} already, so it is unclear whether encoding should pack it; if its "
            f"numbers are packed, give {SCALE} and {OFFSET} in attrs, and else convert it to floats"
        )


def _fills(attrs: Attributes, dtype: DType, meant: DType) -> tuple[Any, ...]:
    """Return the numbers that readers mask. The format refuses a fill value that does not fit."""
    fills: list[Any] = []
    if FILL in attrs and (fill := like_the_data(attrs[FILL], dtype)):
        numbers = fill.numbers().ravel()
        fills.extend(numbers if meant == dtype else numbers.view(meant))
    if MISSING in attrs and (missing := like_the_data(attrs[MISSING], meant)):
        fills.extend(missing.numbers().ravel())
    return tuple(number for number in fills if number == number)


def _doubtful_range(attrs: Attributes, dtype: DType, is_scaled: bool) -> tuple[float, float] | None:
    """Return the valid range if its dtype suggests other units than the stored numbers have.

    It may be in the values' units though they get packed, or be left over from a packed file.
    """
    limits: dict[str, list[float]] = {}
    for key in ("valid_range", "valid_min", "valid_max"):
        if key in attrs and attrs[key].dtype not in (TEXT, dtype.name):
            numbers = attrs[key].numbers().ravel()
            was_packed = numbers.dtype.kind in "iu" and numbers.itemsize < 8  # unlike Python's int
            if numbers.size and (is_scaled or (was_packed and dtype.kind not in "biuc")):
                limits[key] = numbers.astype(float).tolist()
    ends = limits.get("valid_min", [-np.inf]) + limits.get("valid_max", [np.inf])
    ends = limits.get("valid_range", ends)
    return (ends[0], ends[-1]) if limits else None


def _arithmetic(old: DType, new: DType, factors: dict[str, Any], has_fill: bool) -> DType:
    """Choose as xarray does, but never lose digits that both the values and the file have."""
    if old.kind in "biu" or (old == _FLOAT64 and new.itemsize > 2):
        return _FLOAT64
    if has_fill:
        return accumulator(old)
    is_single = SCALE in factors and all(type(f) is np.float32 for f in factors.values())
    return FLOAT32 if is_single else _FLOAT64

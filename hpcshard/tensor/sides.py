"""Reading a halo's width, boundary and fill: for all axes, for each, or for each side."""

import cmath
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ..device.array_checks import check_data
from ..layout.dtypes import NAMES, DType, accumulator
from ..layout.values import Shape, as_int, as_shape
from ..plan.halo.axes import BOUNDARIES, ODD, REPEATING, Side, Sides

_SIMPLE = frozenset([int, str, float, bool])
_TAKE_A_FILL = "constant", *ODD


def sides_of(shape: Shape, dtype: DType, width: Any, boundary: Any, fill: Any) -> Sides:
    """Check the arguments against a tensor's shape and dtype."""
    if not _SIMPLE.issuperset((type(width), type(boundary), type(fill))):
        width, boundary, fill = _frozen((width, boundary, fill))
    return _sides(shape, dtype, width, boundary, fill, repr(fill))


def check_fill(fill: Any, fields: Sequence[Sides]) -> None:
    """Refuse a value of ``fill`` that no side of some fields takes. 0 and None stand for none."""
    if type(fill) is not int or fill:
        _check_fill(_frozen(fill), tuple(fields))


def describe_sides(sides: Sides, dtype: DType) -> dict[str, str]:
    """Write the three arguments out, in the same way however they were given."""

    def listed(pairs: Sequence[Sequence[Any]]) -> str:
        entries = [low if low == high else f"({low}, {high})" for low, high in pairs]
        return f"({', '.join(entries)})"

    def fill(side: Side) -> str:
        if side.boundary in ODD:
            return f"{np.frombuffer(side.fill, accumulator(dtype))[0]} / 2"
        return str(np.frombuffer(side.fill, dtype)[0]) if side.fill else "unused"

    return {
        "width": listed([[str(side.width) for side in pair] for pair in sides]),
        "boundary": listed([[side.boundary for side in pair] for pair in sides]),
        "fill": listed([[fill(side) for side in pair] for pair in sides]),
    }


def _frozen(value: Any) -> Any:
    """Turn lists and arrays into tuples, which can be looked up in a cache."""
    if type(value) not in (tuple, list, *_SIMPLE):
        check_data(value, "width or fill")
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, tuple | list):
        return tuple([item if type(item) in _SIMPLE else _frozen(item) for item in value])
    if not isinstance(value, Hashable):
        raise TypeError(
            "width, boundary and fill are single values or lists, and dicts only if x is a dict, "
            f"but one is {value!r}"
        )
    return value


@functools.lru_cache(maxsize=256, typed=True)
def _sides(shape: Shape, dtype: DType, width: Any, boundary: Any, fill: Any, text: str) -> Sides:
    """``text`` tells apart fills of 0.0 and -0.0, which are equal."""
    arguments = {"width": width, "boundary": boundary, "fill": fill}
    pairs = [_per_side(value, what, len(shape)) for what, value in arguments.items()]
    sides = []
    for axis, (widths, boundaries, fills) in enumerate(zip(*pairs, strict=True)):
        low, high = (_side(widths[end], boundaries[end], fills[end], dtype) for end in (0, 1))
        for side in low, high:
            if side.width and side.boundary in REPEATING and not shape[axis]:
                raise ValueError(f"axis {axis} is empty, so it has no {side.boundary} boundary")
        sides.append((low, high))
    try:
        as_shape([low.width + n + high.width for n, (low, high) in zip(shape, sides, strict=True)])
    except ValueError as error:
        raise ValueError(f"a width of {width} is too large: {error}") from None
    return tuple(sides)


@functools.lru_cache(maxsize=256)
def _check_fill(fill: Any, fields: tuple[Sides, ...]) -> None:
    given = [
        (value if value == value else "nan", side.boundary)
        for sides in fields
        for values, pair in zip(_per_side(fill, "fill", len(sides)), sides, strict=True)
        for value, side in zip(values, pair, strict=True)
    ]
    taken = {0, None, *(value for value, boundary in given if boundary in _TAKE_A_FILL)}
    for value, boundary in given:
        if value not in taken:
            raise ValueError(
                f"fill={value} is given for a {boundary!r} boundary, which would ignore it; "
                "give boundary='constant' or an odd one there, or leave that fill out or 0"
            )


def _per_side(value: Any, what: str, ndim: int) -> list[tuple[Any, ...]]:
    if not isinstance(value, tuple) or (ndim, len(value)) == (1, 2):
        value = (value,) * ndim
    if len(value) != ndim:
        raise ValueError(
            f"{what} needs one entry for each of {ndim} axes, not {value!r}; "
            "an entry is one value, or a pair (low, high)"
        )
    pairs = [entry if isinstance(entry, tuple) else (entry, entry) for entry in value]
    for axis, pair in enumerate(pairs):
        if len(pair) != 2:
            raise ValueError(
                f"the {what} of axis {axis} must be one value or a pair (low, high), not {pair!r}"
            )
    return pairs


def _side(width: Any, boundary: Any, fill: Any, dtype: DType) -> Side:
    if boundary not in BOUNDARIES:
        raise ValueError(f"boundary must be one of {', '.join(BOUNDARIES)}, not {boundary!r}")
    value = _as_fill(fill, dtype) if boundary == "constant" else b""
    if boundary in ODD:
        if dtype.kind == "b" or NAMES[dtype] == "float8_e8m0fnu":
            raise TypeError(f"an {boundary} boundary subtracts values, which {dtype} cannot do")
        wall = np.frombuffer(_as_fill(fill, accumulator(dtype)), accumulator(dtype))
        with np.errstate(over="ignore"):
            value = (wall + wall).tobytes()
    return Side(as_int(width, "width", least=0), boundary, value)


def _as_fill(fill: Any, dtype: DType) -> bytes:
    mistake = ValueError(f"fill must be one {dtype} value, not {fill!r}")
    try:
        with np.errstate(over="ignore"):
            value = np.array(fill, dtype)
    except (TypeError, ValueError, OverflowError):
        raise mistake from None
    if value.ndim or (accumulator(dtype).kind in "biu" and value != fill):
        raise mistake
    if isinstance(fill, int | float | complex) and cmath.isfinite(fill) and not np.isfinite(value):
        raise mistake
    return value.tobytes()

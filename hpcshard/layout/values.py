"""Checking, normalising and listing the small arguments that users type: integers, shapes, axes."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

Shape = tuple[int, ...]
ShapeLike = int | Iterable[int]

_MOST_ELEMENTS = 1 << 58  # so that bytes can be counted in 64 bits
MOST_AXES = 32


def as_int(value: Any, what: str, *, least: int | None = None) -> int:
    """Accept a Python or NumPy integer, but no bool or float."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an integer, not {value!r}") from None
    if least is not None and number < least:
        raise ValueError(f"{what} must be at least {least}, but it is {number}")
    return number


def as_extents(values: Any, what: str) -> Shape:
    """Accept a sequence of non-negative integers."""
    try:
        items = list(values)
    except TypeError:
        raise TypeError(f"{what} must be a sequence of integers, not {values!r}") from None
    return tuple(as_int(item, f"each entry of {what}", least=0) for item in items)


def as_shape(shape: ShapeLike) -> Shape:
    """Accept a shape as NumPy does: one integer, or a sequence of them."""
    extents = as_extents(shape if isinstance(shape, Iterable) else [shape], "shape")
    elements = 1
    for extent in extents:
        elements *= max(extent, 1)
    if elements > _MOST_ELEMENTS or len(extents) > MOST_AXES:
        raise ValueError(
            f"a tensor has at most {MOST_AXES} axes and 2**58 elements, but the shape is {extents}"
        )
    return extents


def as_axis(axis: Any, ndim: int) -> int:
    """Accept an axis of a tensor, counted from either end."""
    number = as_int(axis, "axis")
    if not -ndim <= number < ndim:
        raise ValueError(f"axis {number} is out of range for a tensor of {ndim} dimensions")
    return number % ndim


def as_range(index: int | T) -> range | T:
    """Turn an integer index into the range that has only it. Other indices stay as they are."""
    return range(index, index + 1) if isinstance(index, int) else index


def listed(names: Sequence[str], most: int = 20) -> str:
    """Join the first of some names, for a message."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more

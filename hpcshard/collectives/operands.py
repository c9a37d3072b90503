"""The arrays of a collective, as its caller hands them over."""

from typing import Any

from ..device.arrays import as_array, copy_to
from ..device.base import Array
from ..device.selection import device_of
from ..engine.symbols import Symbol
from ..layout.dtypes import DType


def either(ours: Any, torchs: Any, names: str) -> Any:
    """Return an argument that has two names, under whichever it was given."""
    if torchs is None:
        return ours
    if ours is not None:
        raise TypeError(f"{names} are two names for one argument; give only one of them")
    return torchs


def operand(thing: Any, what: str, *, writable: bool = False) -> tuple[Array, DType]:
    """Accept an array, or a Program's value that stands for one."""
    if type(thing) is not Symbol:
        return as_array(thing, what, writable=writable)
    if thing.layout is not None:
        raise TypeError(f"{what} must be a local array, but {thing!r} is a distributed tensor")
    return thing, thing.dtype


def detached(array: Array, dtype: DType) -> Array:
    """Copy an input that the call would overwrite before it has been read."""
    return copy_to(device_of(array), array, dtype)

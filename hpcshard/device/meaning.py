"""Whether an array's memory is its value. hpcshard sees nothing of an array but that memory.

What is known to keep its value elsewhere is refused. What may add a meaning to it, such as a unit,
gets a warning.
"""

import inspect
from typing import Any

import numpy as np

from ..runtime.caller import warn

_PLAIN = np.ndarray, np.memmap, np.matrix
_DEEPEST = 64  # NumPy refuses lists that are nested further


def check_numpy(array: Any, what: str) -> None:
    """Check an instance of ndarray."""
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{what} is a masked array, whose mask would be lost; use filled()")
    if type(array) not in _PLAIN:
        warn_of_class(array, what, "numpy.asarray(x)")


def check_nested(items: Any, what: str, depth: int = 0) -> None:
    """Check the arrays in a list or tuple, which NumPy would strip of their classes."""
    if depth < _DEEPEST and not set(map(type, items)) <= {bool, int, float, complex}:
        for item in items:
            if isinstance(item, np.ndarray):
                check_numpy(item, f"an item of {what}")
            elif isinstance(item, list | tuple):
                check_nested(item, what, depth + 1)


def check_exporter(thing: Any, what: str) -> None:
    """Warn of a wrapper that only passes on, by ``__getattr__``, the protocol of its contents."""
    protocols = "__dlpack__", "__cuda_array_interface__"
    if hasattr(type(thing), protocols[0]):  # much quicker to see
        return
    if not any(inspect.getattr_static(thing, name, None) for name in protocols):
        warn_of_class(thing, what, "the array that it wraps")


def warn_of_class(thing: Any, what: str, plain: str) -> None:
    """Say that only the numbers count, and what to pass instead."""
    warn(
        f"{what} is a {type(thing).__name__}, of which hpcshard uses only the bare numbers: a unit "
        f"or any other meaning is neither kept nor converted; if that is right, pass {plain}"
    )

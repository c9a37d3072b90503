"""Turning Python's numbers and lists into arrays without rounding an integer."""

import contextlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

_EXACT_IN_FLOAT64 = 2**53


def exact_array(thing: Any) -> NDArray[Any]:
    """Do ``numpy.asanyarray``, which takes float64 for integers of mixed signedness.

    >>> exact_array([1, 2**63 + 1]).tolist()
    [1, 9223372036854775809]
    """
    array: NDArray[Any] = np.asanyarray(thing)
    if not isinstance(thing, list | tuple | range) or array.dtype.kind not in "fc":
        return array
    large = np.abs(array.real.astype(np.float64, copy=False)) >= _EXACT_IN_FLOAT64
    if not large.any():
        return array
    items = np.frompyfunc(_number, 1, 1)(np.array(thing, object))
    if all(isinstance(item, int) for item in items.flat):
        for dtype in (np.int64, np.uint64):
            with contextlib.suppress(OverflowError):
                return np.array(items, dtype)
    for item, stored in zip(items[large], array.real[large].tolist(), strict=True):
        if isinstance(item, int) and item != stored:
            raise ValueError(
                f"no dtype holds all of its numbers exactly: {array.dtype} would round {item}; "
                "give an array of the dtype that you want"
            )
    return array


def _number(item: Any) -> Any:
    return item.item() if hasattr(item, "item") else item

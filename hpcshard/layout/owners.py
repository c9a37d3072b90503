"""Which rank holds an element, for arrays of indices on any device."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .cuts import Cycle, Ints


def owners(
    indices: Sequence[Any], edges: Sequence[Ints], cycles: Mapping[int, Cycle], ranks: Ints
) -> Any:
    """Look indices up in ``ranks``, which has an axis of parts for each axis of ``edges``."""
    if len(indices) != ranks.ndim:
        raise TypeError(
            f"owner takes one array of indices for each of the {ranks.ndim} axes, not "
            f"{len(indices)}; for an array with a row for each element, call owner(*rows.T)"
        )
    # NumPy's functions hand CuPy's arrays on to CuPy, and "like" makes arrays of their kind.
    on_gpu = [index for index in indices if hasattr(index, "__cuda_array_interface__")]
    if not all(hasattr(index, "__array_function__") for index in on_gpu):
        raise TypeError("owner takes indices on a GPU as CuPy arrays; pass cupy.from_dlpack(index)")
    like = on_gpu[0] if on_gpu else ranks
    with on_gpu[0].device if on_gpu else contextlib.nullcontext():
        parts = []
        for axis, (given, cuts) in enumerate(zip(indices, edges, strict=True)):
            index = _checked(np.asarray(given, like=like), axis, int(cuts[-1, -1]))
            if cycle := cycles.get(axis):
                parts.append(index // cycle.block % cycle.parts)
            else:  # of parts that start at one index, all but the last are empty
                starts = np.asarray(cuts[:, :-1].ravel()[1:], like=like)
                part = np.searchsorted(starts, index, "right") if len(starts) else 0 * index
                parts.append(part % ranks.shape[axis] if len(cuts) > 1 else part)
        return np.asarray(ranks, like=like)[tuple(parts)]


def _checked(index: Any, axis: int, length: int) -> Any:
    if index.size and index.dtype.kind not in "iu":
        raise TypeError(
            f"owner takes integer indices, but those of axis {axis} are {index.dtype}; "
            "turn positions into cells first, as by np.floor(x / dx).astype(int)"
        )
    for end in (int(index.min()), int(index.max())) if index.size else ():
        if not 0 <= end < length:
            raise IndexError(f"index {end} is outside axis {axis}, which has length {length}")
    return index.astype(np.int64, copy=False)

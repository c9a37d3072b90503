"""Local FFTs on the host, from one array into another, in blocks that stay in the cache."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...device.base import Array
from ...layout.values import Shape
from ...plan.boxes import block_shape, blocks
from ...plan.regions import slices

_BLOCK_BYTES = 512 << 10
_LARGEST_SPARE = 16 << 20  # bytes
_CRITICAL_STRIDE = 4096  # elements so many bytes apart all compete for one set of the cache
_CACHE_LINE = 64


def transform_on_host(
    name: str, given: Array, result: Array, axes: Sequence[int], norm: str
) -> None:
    """Apply fftn, ifftn, rfftn or irfftn. ``result`` may be ``given`` itself."""
    with np.errstate(all="ignore"):  # else an overflow could raise on one rank alone
        if name == "rfftn":
            for index in _blocks(result, axes):  # SciPy allocates the result of each
                result[index] = _library().rfftn(given[index], axes=axes, norm=norm)
        elif name == "irfftn":
            _to_real(given, result, axes, norm)
        else:
            _to_complex(name, given, result, axes, norm)


def _to_real(given: Array, result: Array, axes: Sequence[int], norm: str) -> None:
    """Do irfftn in two steps. Its own temporary would be fresh memory, which is slow, each time."""
    *others, last = axes
    indices = _blocks(result, axes)
    spare = np.empty(given[indices[0]].shape, given.dtype) if others else None
    for index in indices:
        block = given[index]
        if spare is not None:
            work = spare[tuple(map(slice, block.shape))]
            work[...] = block
            block = _overwriting("ifftn", work, others, norm)
        result[index] = _library().irfft(block, result.shape[last], last, norm)


def _to_complex(name: str, given: Array, result: Array, axes: Sequence[int], norm: str) -> None:
    """Copy the values to where they are transformed: the result, or a block of odd strides."""
    indices, spare = _blocks(result, axes), None
    first = result[indices[0]]
    is_critical = any(result.strides[axis] % _CRITICAL_STRIDE == 0 for axis in axes)
    if is_critical and first.nbytes <= _LARGEST_SPARE:
        row = first.shape[-1] + _CACHE_LINE // first.itemsize
        spare = np.empty((*first.shape[:-1], row), first.dtype)
    else:  # only contiguous blocks are then faster than the whole
        indices = _blocks(result, range(min(axes), result.ndim))
    for index in indices:
        block = result[index]
        work = block if spare is None else spare[tuple(map(slice, block.shape))]
        work[...] = given[index]  # NumPy does nothing if they are the same memory
        found = _overwriting(name, work, axes, norm)
        if not np.may_share_memory(found, block):
            block[...] = found


def _overwriting(name: str, work: Array, axes: Sequence[int], norm: str) -> Array:
    in_place = {"out": work} if _library() is np.fft else {"overwrite_x": True}
    return getattr(_library(), name)(work, axes=axes, norm=norm, **in_place)


def _blocks(array: Array, whole: Sequence[int]) -> list[tuple[slice, ...]]:
    """List the indices of blocks that have all of some axes. The first is the largest."""
    batch: Shape = tuple(1 if axis in whole else n for axis, n in enumerate(array.shape))
    most = _BLOCK_BYTES // (array.itemsize * math.prod(array.shape[axis] for axis in whole))
    return [
        tuple(slice(None) if axis in whole else part for axis, part in enumerate(slices(*box)))
        for box in blocks(batch, block_shape(batch, most))
    ]


@functools.cache
def _library() -> Any:
    try:
        import scipy.fft
    except ImportError:
        return np.fft
    return scipy.fft

"""Local FFTs on the host, from one array into another, in blocks that stay in the cache."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...device.seam import Array
from ...layout.values import Shape
from ...plan.boxes import block_shape, blocks
from ...plan.steps import slices

_BLOCK_BYTES = 512 << 10
_LARGEST_SPARE = 16 << 20  # bytes
_CRITICAL_STRIDE = 4096  # elements so many bytes apart all compete for one set of the cache
_CACHE_LINE = 64


def transform_on_host(name: str, given: Array, result: Array, options: Mapping[str, Any]) -> None:
    """Apply a function of ``scipy.fft`` or ``numpy.fft``. ``result`` may be ``given`` itself."""
    transform = functools.partial(getattr(_library(), name), **options)
    with np.errstate(all="ignore"):  # else an overflow could raise on one rank alone
        if given.dtype.kind == result.dtype.kind:
            _in_place(transform, given, result, options["axes"])
            return
        for index in _blocks(result, options["axes"]):  # SciPy allocates the result of each
            result[index] = transform(given[index])


def _in_place(
    transform: Callable[..., Array], given: Array, result: Array, axes: Sequence[int]
) -> None:
    """Copy complex values to where they are transformed: the result, or a block of odd strides."""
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
        if _library() is np.fft:
            found = transform(work, out=work)
        else:
            found = transform(work, overwrite_x=True)
        if not np.may_share_memory(found, block):
            block[...] = found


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

"""Random tensors that are a function of the seed and the global index alone."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np
import xxhash
from numpy.typing import DTypeLike

from ..device.arrays import copy_into
from ..device.host import HOST
from ..device.seam import Array
from ..device.selection import device_named
from ..layout.dtypes import DTYPES, DType, accumulator, as_dtype
from ..layout.layout import Placements
from ..layout.values import ShapeLike, as_int, as_shape
from ..plan.boxes import block_shape, blocks
from .creation import Mesh, allocate, fill_if_idle, global_indices
from .dist_tensor import DistTensor

# The constants of SplitMix64 (Steele, Lea and Flood). Resumed runs depend on every one of them.
_STEP = np.uint64(0x9E3779B97F4A7C15)
_MIXERS = (30, np.uint64(0xBF58476D1CE4E5B9)), (27, np.uint64(0x94D049BB133111EB))

_HOST_BLOCK, _GPU_BLOCK = 1 << 14, 1 << 20  # elements at a time, which bounds the temporaries


def random(
    shape: ShapeLike,
    mesh: Mesh,
    placements: Placements | None = None,
    *,
    seed: int,
    distribution: str = "uniform",
    dtype: DTypeLike = "float32",
    device: str | None = None,
) -> DistTensor:
    """Make a random tensor that is the same on every layout and rank count. No communication.

    Args:
        seed: Any integer that is not negative.
        distribution: "uniform" on [0, 1), or the standard "normal". Uniform values are the same
            on every machine; normal ones up to the last bit of its logarithm and cosine.
        dtype: A real floating-point dtype.
    """
    seed, kind, target = as_int(seed, "seed", least=0), as_dtype(dtype), device_named(device)
    if distribution not in ("uniform", "normal"):
        raise ValueError(f"distribution must be 'uniform' or 'normal', not {distribution!r}")
    if accumulator(kind).kind != "f":
        raise TypeError(f"random makes real floating-point values, not {kind}; use astype")
    x = allocate(as_shape(shape), mesh, placements, kind, target)
    if x.local is None or fill_if_idle(x):
        return x
    strides = [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
    offsets = [
        grid * stride
        for grid, stride in zip(global_indices(x.layout, target), strides, strict=True)
    ]
    most = _HOST_BLOCK if target is HOST else _GPU_BLOCK
    for at, extents in blocks(x.local.shape, block_shape(x.local.shape, most)):
        box = [slice(start, start + n) for start, n in zip(at, extents, strict=True)]
        index = target.xp.zeros(extents or 1, np.int64)
        for axis, offset in enumerate(offsets):
            index += offset[(slice(None),) * axis + (box[axis],)]
        values = _values(target.xp, index.view(np.uint64), seed, distribution, kind)
        copy_into(
            x.local[(*box, ...)], target.cast(values, DTYPES["float64"], kind).reshape(extents)
        )
    return x


def _values(xp: Any, index: Array, seed: int, distribution: str, dtype: DType) -> Array:
    if distribution == "uniform":  # with no more bits than dtype has, lest it round up to 1
        info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
        return _uniform(index, f"{seed:x}", int(info.nmant) + 1)
    radius = xp.sqrt(-2 * xp.log(1 - _uniform(index, f"{seed:x} radius", 53)))
    return radius * xp.cos(2 * math.pi * _uniform(index, f"{seed:x} angle", 53))


def _uniform(index: Array, stream: str, bits: int) -> Array:
    """Hash each index. The key enters twice, so that no stream is a shifted copy of another."""
    state = index * _STEP
    for key in divmod(xxhash.xxh3_128_intdigest(stream.encode()), 1 << 64):
        state += np.uint64(key)
        for shift, factor in _MIXERS:
            state ^= state >> shift
            state *= factor
        state ^= state >> 31
    return (state >> 64 - bits).astype(np.float64) * 2.0**-bits

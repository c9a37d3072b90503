"""Random tensors that are a function of the seed and the global index alone."""

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np
import xxhash
from numpy.typing import DTypeLike

from ..device.base import Array
from ..device.selection import device_named
from ..device.views import view_of
from ..layout.dtypes import DType, accumulator, as_dtype
from ..layout.layout import Layout, Placements
from ..layout.values import ShapeLike, as_int
from ..plan.boxes import block_shape, blocks
from ..plan.cyclic.strided import multiplied, own_runs
from ..plan.regions import slices
from ..runtime.job import current_job
from ..tensor.creation import Mesh, allocate, fill_if_idle, given_layout
from ..tensor.dist_tensor import DistTensor

# The constants of SplitMix64 (Steele, Lea and Flood). Resumed runs depend on every one of them.
_STEP = np.uint64(0x9E3779B97F4A7C15)
_MIXERS = (30, np.uint64(0xBF58476D1CE4E5B9)), (27, np.uint64(0x94D049BB133111EB))

_BLOCK = 1 << 14  # elements at a time, which bounds the temporaries


def random(
    shape: ShapeLike | Layout,
    mesh: Mesh | None = None,
    placements: Placements | None = None,
    *,
    seed: int,
    distribution: str = "uniform",
    dtype: DTypeLike = "float32",
    device: str | None = None,
) -> DistTensor:
    """Make a random tensor that is the same on every layout and rank count. Not collective.

    It takes a `Layout`, or its three parts.

    Args:
        seed: Any integer that is not negative.
        distribution: "uniform" on [0, 1), or the standard "normal". Uniform values are the same
            on every machine; normal ones up to the last bit of its logarithm and cosine.
        dtype: A real floating-point dtype.

    >>> mesh = hs.create_mesh({"x": -1})
    >>> rows, columns = (hs.random((5, 4), mesh, [hs.Shard(k)], seed=1) for k in (0, 1))
    >>> np.array_equal(rows.numpy(), columns.numpy())
    True
    """
    seed, kind, target = as_int(seed, "seed", least=0), as_dtype(dtype), device_named(device)
    if distribution not in ("uniform", "normal"):
        raise ValueError(f"distribution must be 'uniform' or 'normal', not {distribution!r}")
    if accumulator(kind).kind != "f":
        raise TypeError(f"random makes real floating-point values, not {kind}; use astype")
    x = allocate(given_layout(shape, mesh, placements), kind, target)
    if x.local is None or fill_if_idle(x):
        return x
    streams, bits = [f"{seed:x} radius", f"{seed:x} angle"], 0
    if distribution == "uniform":  # with no more bits than dtype has, lest it round up to 1
        streams, bits = [f"{seed:x}"], int(ml_dtypes.finfo(kind).nmant) + 1  # type: ignore[no-untyped-call]
    keys = [key for s in streams for key in divmod(xxhash.xxh3_128_intdigest(s.encode()), 1 << 64)]
    steps = [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
    fill_box = getattr(target, "random", _fill_on_host)
    for box, place in multiplied(own_runs(x.layout, current_job().rank)):
        with target.current():
            fill_box(view_of(x.local, place, target.xp), kind, box.place_in(steps), keys, bits)
    return x


def _fill_on_host(
    target: Array, dtype: DType, indices: tuple[int, Sequence[int]], keys: Sequence[int], bits: int
) -> None:
    """Fill a box as device/random.cu does, given its first global index and its steps."""
    first, steps = indices
    for at, extents in blocks(target.shape, block_shape(target.shape, _BLOCK)):
        index = np.full(extents or 1, first, np.int64)
        for axis, (start, extent, step) in enumerate(zip(at, extents, steps, strict=True)):
            offsets = np.arange(start, start + extent) * step
            index += offsets.reshape(-1, *[1] * (len(extents) - 1 - axis))
        numbers = index.view(np.uint64)
        if bits:
            values = _uniform(numbers, keys, bits)
        else:
            radius = np.sqrt(-2 * np.log(1 - _uniform(numbers, keys[:2], 53)))
            values = radius * np.cos(2 * math.pi * _uniform(numbers, keys[2:], 53))
        target[slices(at, extents)] = values.astype(dtype).reshape(extents)


def _uniform(index: Array, keys: Sequence[int], bits: int) -> Array:
    """Hash each index. Two keys enter, so that no stream is a shifted copy of another."""
    state = index * _STEP
    for key in keys:
        state += np.uint64(key)
        for shift, factor in _MIXERS:
            state ^= state >> shift
            state *= factor
        state ^= state >> 31
    return (state >> 64 - bits).astype(np.float64) * 2.0**-bits

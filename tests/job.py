"""Helpers for tests that run on every rank of a job, on any device."""

import numpy as np
import oracle
import pytest
from mpi4py import MPI

import hpcshard as hs
from hpcshard.device.selection import device_named
from hpcshard.layout.dtypes import as_bits

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LAST = SIZE - 1
R, S0, S1, P = hs.Replicate(), hs.Shard(0), hs.Shard(1), hs.Partial()


def ranks(least):
    """Mark a test that needs so many ranks; ``make test`` runs on up to 8."""
    return pytest.mark.mpi(min_size=least)


def line(count=SIZE, name="x"):
    return hs.ProcessMesh(range(count), [name])


def grid():
    """All ranks on two dimensions."""
    rows = 2 if SIZE % 2 == 0 else 1
    return hs.ProcessMesh(np.arange(SIZE).reshape(rows, -1), ["x", "y"])


def put(array):
    """Copy an array to the default device, if that has its dtype."""
    array, device = np.array(array, order="C"), device_named(None)
    if device.storage(array.dtype) != array.dtype:
        return array
    # For a single element CuPy launches a kernel, which old headers lack for bfloat16.
    return device.xp.asarray(array.view(as_bits(array.dtype))).view(array.dtype)


def get(array, dtype=None):
    """Return an array on the host."""
    if array is None or isinstance(array, np.ndarray):
        return array
    return array.view(as_bits(array.dtype)).get().view(dtype or array.dtype)


def tensor(local, layout, dtype):
    """Wrap a copy of this rank's part, on the default device."""
    x = hs.empty(layout.shape, layout.mesh, layout.placements, dtype=dtype, device="cpu")
    if local is not None:
        x.local[...] = local
    return x.to(device_named(None).name)


def check(array, expected):
    oracle.assert_same(
        get(array, None if expected is None else np.asarray(expected).dtype), expected
    )


def check_tensor(x, whole):
    """Compare this rank's part with plain slicing of the whole array."""
    whole = np.asarray(whole)
    assert (x.shape, x.dtype) == (whole.shape, whole.dtype)
    check(x.local, oracle.part(whole, x.layout, RANK))

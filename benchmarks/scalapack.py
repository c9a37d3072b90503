"""Calling ScaLAPACK, as Debian builds it for Open MPI, through its Fortran interface."""

import ctypes
import ctypes.util
import functools
from typing import Any

import numpy as np
from mpi4py import MPI

import hpcshard as hs

_LIBRARY = "scalapack-openmpi"


def installed() -> bool:
    """Tell whether the library is there, and fits this job's MPI."""
    return MPI.get_vendor()[0] == "Open MPI" and ctypes.util.find_library(_LIBRARY) is not None


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(f"lib{_LIBRARY}.so")


def call(name: str, *arguments: Any) -> int:
    """Call a routine. Fortran takes everything by reference, integers included."""
    arrays = [np.array(a, np.intc) if isinstance(a, int) else np.asarray(a) for a in arguments]
    return getattr(_library(), f"{name}_")(*(array.ctypes for array in arrays))


def context_of(mesh: hs.ProcessMesh) -> int:
    """Make the BLACS grid of a mesh of two dimensions. Collective over it."""
    context = np.array(call("sys2blacs_handle", mesh.comm.py2f()), np.intc)
    call("blacs_gridinit", context, b"R", *mesh.shape)
    return int(context)


def matrix(x: hs.DistTensor, context: int) -> tuple[Any, ...]:
    """Return the four arguments for all of a matrix whose pieces are in Fortran order."""
    assert x.local.flags.f_contiguous
    blocks = [placement.block for placement in x.placements]
    descriptor = [1, context, *x.shape, *blocks, 0, 0, max(len(x.local), 1)]
    return x.local, 1, 1, np.array(descriptor, np.intc)


def empty(shape: tuple[int, int], mesh: hs.ProcessMesh, block: int, order: str = "F") -> Any:
    """Make a float64 matrix in square blocks."""
    layout = hs.Layout(shape, mesh, [hs.Shard(0, block=block), hs.Shard(1, block=block)])
    piece = np.empty(layout.local_shape(hs.get_rank()), order=order)
    return hs.dtensor_from_local(piece, mesh, layout.placements, shape=shape)

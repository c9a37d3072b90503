"""What the rest of hpcshard may ask of a device."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from ..layout.dtypes import DType
from ..layout.values import Shape
from ..plan.regions import BoxOps, Region
from ..plan.schedule import Schedule

Array = Any
"""A NumPy or a CuPy array."""


class Device(Protocol):
    """Makes and converts arrays. It may keep a dtype that it lacks as unsigned integers.

    All that computes with its arrays, through ``xp`` or its own methods, does so within `current`.
    """

    name: str
    xp: Any
    """The ``numpy`` or ``cupy`` module."""

    def current(self) -> AbstractContextManager[None]:
        """Have the work of a block run on this device, in order with the user's, in any thread."""

    def storage(self, dtype: DType) -> DType:
        """Return the dtype of this device's arrays that hold values of ``dtype``."""

    def empty(self, shape: Shape, dtype: DType) -> Array:
        """Allocate a C-contiguous array."""

    def cast(self, array: Array, dtype: DType, to: DType) -> Array:
        """Convert an array that holds values of ``dtype``; it may come back as it is."""

    def computable(self, dtype: DType, ufunc: str | None = None) -> DType:
        """Return the dtype to which values are cast for arithmetic, or for one ufunc of them."""

    def matmul(self, left: Array, right: Array, dtypes: tuple[DType, DType], to: DType) -> Array:
        """Multiply arrays that hold values of ``dtypes``. Narrow floats are added in float32."""


class Worker(Protocol):
    """Does the local work of one call, on arrays of any device that the call involves."""

    def reserve(self, schedule: Schedule, mpi_sees_gpu: bool) -> Buffers:
        """Borrow memory: some that MPI may see, and some where the arrays are."""

    def release(self, buffers: Buffers) -> None:
        """Give memory back, for the next call."""

    def view(self, buffer: Array, region: Region) -> Array:
        """See part of a buffer as an array."""

    def exposed(self, array: Array, mpi_sees_gpu: bool) -> Array | None:
        """Return an array in a form that MPI can use as it is, or None if it has to be packed."""

    def do(self, ops: BoxOps, buffers: Sequence[Array]) -> None:
        """Do some operations, but for those that have None for a buffer.

        That stands for a message which MPI reads or writes in one of the call's arrays.
        """

    def follow_current_stream(self) -> None:
        """Have a task wait for the current stream too, whose kernels may still use new memory."""

    def has_its_inputs(self) -> bool:
        """Tell whether all that the user had queued before a task is done.

        A task's work waits for that in any case, but then it holds up the other tasks.
        """

    def fence(self) -> Any:
        """Return None if all work so far is done, else an object whose ``done`` tells when."""

    def labelled(self, name: str) -> AbstractContextManager[None]:
        """Show a call to the device's profiler."""


class Buffers:
    """Byte arrays that calls reuse, since fresh memory is slow, and pinned memory slower."""

    def __init__(self, wire: Array, scratch: Array, staging: Array = ()) -> None:
        self.wire, self.scratch = wire, scratch
        self.staging = staging
        """Where a GPU packs and unpacks one round, if the wire is in host memory."""
        self.last_use: Any = None
        """The event after which a GPU no longer touches them."""

    def hold(self, wire_bytes: int, scratch_bytes: int, staging_bytes: int = 0) -> bool:
        """Tell whether they are large enough."""
        return (
            len(self.wire) >= wire_bytes
            and len(self.scratch) >= scratch_bytes
            and len(self.staging) >= staging_bytes
        )

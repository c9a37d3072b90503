"""What the rest of hpcshard may ask of a device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from ..layout.dtypes import DType
from ..layout.values import Shape
from ..plan.steps import Reduction, Span

Array = Any
"""A NumPy or a CuPy array."""


class Device(Protocol):
    """Makes and converts arrays. It may keep a dtype that it lacks as unsigned integers."""

    name: str
    xp: Any
    """The ``numpy`` or ``cupy`` module."""

    def storage(self, dtype: DType) -> DType:
        """Return the dtype of this device's arrays that hold values of ``dtype``."""

    def empty(self, shape: Shape, dtype: DType) -> Array:
        """Allocate a C-contiguous array."""

    def cast(self, array: Array, dtype: DType, to: DType) -> Array:
        """Convert an array that holds values of ``dtype``; it may come back as it is."""

    def computable(self, dtype: DType) -> DType:
        """Return the dtype to which values are cast for this device's arithmetic."""


class Worker(Protocol):
    """Does the local work of one call, on arrays of any device that the call involves."""

    def reserve(self, wire_bytes: int, scratch_bytes: int) -> Buffers:
        """Borrow memory: some that MPI may see, and some where the arrays are."""

    def release(self, buffers: Buffers) -> None:
        """Give memory back, for the next call."""

    def view(self, buffer: Array, base: int, span: Span) -> Array:
        """See part of a buffer as an array."""

    def exposed(self, array: Array) -> Array | None:
        """Return an array in a form that MPI can use as it is, or None if it has to be packed."""

    def copy(self, target: Array, source: Array) -> None:
        """Copy values of one dtype, with broadcasting."""

    def fill(self, target: Array, value: Any, dtype: DType) -> None:
        """Set all elements to one value."""

    def reduce(self, target: Array, terms: Sequence[Array], reduction: Reduction) -> None:
        """Combine terms from first to last. The target may be one of them."""

    def fence(self) -> Any:
        """Return None if all work so far is done, else an object whose ``done`` tells when."""


class Buffers:
    """Byte arrays that calls reuse, since fresh memory is slow, and pinned memory slower."""

    def __init__(self, wire: Array, scratch: Array) -> None:
        self.wire, self.scratch = wire, scratch
        self.last_use: Any = None
        """The event after which a GPU no longer touches them."""

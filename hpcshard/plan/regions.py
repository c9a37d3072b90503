"""Regions and box operations: the one form in which all local work is described."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from operator import add
from typing import Any, NamedTuple

from ..layout.dtypes import DType
from ..layout.values import Shape
from .boxes import Point

ALIGN = 16
"""The widest access of a GPU thread, and the largest element, in bytes."""


class Region(NamedTuple):
    """A box of indices in one of a call's buffers. The planner knows no strides.

    >>> Region(0, (2, 0), (3, 4)).part((1, 2), (1, 2))
    Region(buffer=0, start=(3, 2), shape=(1, 2), along=None, dtype=None)
    """

    buffer: int
    start: Point
    shape: Shape
    along: tuple[tuple[int, int], ...] | None = None
    """For each axis of the box, the buffer's axis that it runs along, and its step there.

    None is each axis in turn, with a step of 1. A step of 0 repeats an element.
    """
    dtype: DType | None = None
    """If given, the buffer holds bytes, and the box is packed there from byte ``start[0]`` on."""

    def part(self, at: Point, shape: Shape) -> Region:
        """Return the box that starts ``at`` an index of this one."""
        if self.along is None:
            return Region(self.buffer, tuple(map(add, self.start, at)), shape)
        start = list(self.start)
        for index, (axis, step) in zip(at, self.along, strict=True):
            start[axis] += index * step
        return Region(self.buffer, tuple(start), shape, self.along)

    def renumbered(self, buffers: Sequence[int]) -> Region:
        """Turn a region of a route's array into one of the call's buffer."""
        return Region(buffers[self.buffer], self.start, self.shape, self.along)

    def transposed(self) -> Region:
        """Return the same elements in Fortran order."""
        along = self.along or [(axis, 1) for axis in range(len(self.shape))]
        order = sorted(range(len(along)), key=lambda k: -along[k][0])
        shape = tuple(self.shape[k] for k in order)
        return Region(self.buffer, self.start, shape, tuple(along[k] for k in order))

    def place_in(self, strides: Sequence[int]) -> tuple[int, Shape]:
        """Return the box's offset and strides in a buffer that has ``strides``."""
        if self.dtype is not None:
            return self.start[0], packed_strides(self.shape, self.dtype.itemsize)
        offset = sum(at * stride for at, stride in zip(self.start, strides, strict=True))
        if self.along is None:
            return offset, tuple(strides)
        return offset, tuple(step and step * strides[axis] for axis, step in self.along)


class Reduction(NamedTuple):
    """How terms are combined: by ``op``, then divided, as suits values of ``dtype``."""

    op: str
    dtype: DType
    terms: int
    divisor: int = 1
    subtracted: int = 0
    """So many of a sum's last terms are subtracted. The first never is."""
    source: DType | None = None
    """If given, the one term has this floating-point dtype, and is converted as by ``astype``."""


class BoxOp(NamedTuple):
    """A copy of one source, a reduction of several in their order, or with none a fill.

    All regions have one shape. The target of a reduction may be one of its terms.
    """

    target: Region
    sources: Sequence[Region]
    reduction: Reduction | None = None
    value: bytes = b""
    """What a fill writes, in native byte order; or a first term, in the dtype of the totals."""


class BoxOps(list[BoxOp]):
    """Operations that a device does in one call. A GPU runs them at once, so none needs another.

    Each device keeps here the tables that it has bound them to.
    """

    on_host: Any = None
    on_gpu: Any = None


def whole(buffer: int, shape: Shape) -> Region:
    """Return the region that is all of an array."""
    return Region(buffer, (0,) * len(shape), shape)


def broadcast(buffer: int, shape: Shape, to: Shape) -> Region:
    """Return all of an array, repeated by NumPy's rules."""
    extra = len(to) - len(shape)
    along = [(0, 0)] * extra + [(axis, int(n != 1)) for axis, n in enumerate(shape)]
    return Region(buffer, (0,) * len(shape), to, tuple(along[max(-extra, 0) :]))


@functools.lru_cache(maxsize=256)
def slices(start: Point, shape: Shape) -> tuple[Any, ...]:
    """Return the index of a box. That of a 0-d array is ``...``, so as to get a view."""
    return tuple([slice(at, at + n) for at, n in zip(start, shape, strict=True)]) or (...,)


def packed_strides(shape: Shape, itemsize: int) -> Shape:
    """Return the strides of a C-contiguous array."""
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def bytes_of(shape: Shape, dtype: DType) -> int:
    """Return the size of a packed box."""
    return math.prod(shape) * dtype.itemsize


def aligned(nbytes: int, to: int = ALIGN) -> int:
    """Round up."""
    return -(-nbytes // to) * to

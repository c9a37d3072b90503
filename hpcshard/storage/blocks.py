"""Blocks, in which arrays are read and written, and where their bytes lie."""

import functools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..layout.dtypes import DType, as_bits
from ..layout.values import Shape
from ..plan.boxes import Point, block_shape, blocks
from .contents import BLOCK_BYTES, ArrayEntry

Bytes = NDArray[np.uint8]

_WORTH_A_READ = 1 << 16  # bytes


class Block(NamedTuple):
    """One block of a stored array."""

    start: Point
    shape: Shape

    def number_in(self, entry: ArrayEntry) -> int:
        """Count the blocks before this one, in C order."""
        place = map(operator.floordiv, self.start, entry.block)
        return _flat_index(place, entry.grid) if any(self.start) else 0

    def within(self, extent: Sequence[int]) -> "Block":
        """Return the part that lies inside an array of some shape."""
        axes = zip(self.start, self.shape, extent, strict=True)
        return Block(self.start, tuple(max(min(n, end - at), 0) for at, n, end in axes))


def blocks_of(shape: Shape, block: Shape, corner: Point | None = None) -> Iterator[Block]:
    """Yield the blocks of an array, or of a box at ``corner``, in C order and one by one."""
    for start, extents in blocks(shape, block):
        yield Block(tuple(map(operator.add, corner, start)) if corner else start, extents)


def in_chunks(entry: ArrayEntry, chunks: Shape | None) -> ArrayEntry:
    """Make blocks of whole chunks, so that each is decompressed once."""
    if not chunks:
        return entry
    most = BLOCK_BYTES // (math.prod(chunks) * entry.dtype.itemsize)
    counts = block_shape(entry._replace(block=chunks).grid, most)
    axes = zip(counts, chunks, entry.shape, strict=True)
    return entry._replace(block=tuple(max(min(n * c, e), 1) for n, c, e in axes))


def strides_of(entry: ArrayEntry) -> list[int]:
    """Return the strides of an array in C order, in bytes."""
    shape = entry.shape
    return [math.prod(shape[axis + 1 :]) * entry.dtype.itemsize for axis in range(len(shape))]


def pages_of(entry: ArrayEntry) -> Shape:
    """Return what stands for the chunks of a contiguous array: the least that is worth a read."""
    return block_shape(entry.shape, _WORTH_A_READ // entry.dtype.itemsize)


class Location(NamedTuple):
    """Where and how a file has an array: what a reader or a sink knows beyond its entry."""

    offset: int | None = None
    """None if only HDF5 can find the bytes."""
    raw: str | None = None
    """The dtype of the bytes, unless they are little-endian."""
    strides: Sequence[int] | None = None
    """In bytes, unless the order is C's."""
    file: str | None = None
    """The file that has them, if it is another one."""
    problem: str | None = None
    """Why they cannot be read."""
    unwritten: bool = False
    filters: Sequence[int] = ()
    """The HDF5 plugins that they pass through."""
    name: str | None = None
    """The dataset's path, if it is not the entry's."""
    extent: Sequence[int] | None = None
    """The dataset's shape, if it is less than the entry's."""
    fill: str = ""
    """The bytes of each value beyond the extent, in hexadecimal."""
    virtual: bool = False
    """Whether HDF5 puts them together from other datasets."""
    chunks: Sequence[int] | None = None
    """The shape of the boxes that are read as one, if `Reader.read_part` can read the array."""
    file_strides: Sequence[int] | None = None
    """In bytes, if any part can be read from the offset without the format's library."""
    block_offsets: Sequence[int] = ()
    """Where each block starts, if they do not follow one another."""

    def offset_of(self, entry: ArrayEntry, block: Block) -> int:
        """Return where a block starts in its file."""
        assert self.offset is not None
        if self.block_offsets:
            return self.block_offsets[block.number_in(entry)]
        if self.strides:
            return self.offset + int(sum(map(operator.mul, block.start, self.strides)))
        return self.offset + _flat_index(block.start, entry.shape) * entry.dtype.itemsize

    def values(self, entry: ArrayEntry, block: Block, data: Bytes) -> NDArray[Any]:
        """See the bytes of a block as an array."""
        raw = raw_dtype(entry.dtype, self.raw)
        values = np.ndarray(block.shape, raw, data, 0, self.strides)
        return values if raw.kind == entry.dtype.kind else values.view(entry.dtype)


@functools.cache
def raw_dtype(dtype: DType, raw: str | None = None) -> DType:
    """Return the dtype that a file has for values of ``dtype``."""
    return np.dtype(raw or as_bits(dtype).newbyteorder("<"))


def _flat_index(point: Iterable[int], shape: Shape) -> int:
    index = 0
    for at, extent in zip(point, shape, strict=True):
        index = index * extent + at
    return index

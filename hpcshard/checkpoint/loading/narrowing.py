"""Reading no more of an array than is wanted.

The wanted part is shown as an array of its own, whose blocks begin where the file's chunks do. If
the ranks' shards share few chunks, a rank's wanted part is its shard, and it reads that by itself.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...device.arrays import copy_into
from ...device.base import Array
from ...layout.dtypes import as_bits
from ...layout.layout import Layout, cycles_of, grid_of, pending_op
from ...layout.values import Shape, as_range
from ...plan.boxes import block_shape
from ...plan.regions import slices
from ...storage.blocks import Block, Bytes, Location, blocks_of
from ...storage.contents import BLOCK_BYTES, ArrayEntry, Keys
from ...storage.progress import Advance
from ...storage.reader import Reader
from ..moving.block_moves import Part
from .selecting import Indices, Picks, part_of

_WORTH_A_RANK = 1 << 18  # bytes; less is read sooner than it is shared out
_MOST_REREAD = 1.25  # chunks that the ranks read, for each that they need


class _View(NamedTuple):
    stored: ArrayEntry
    indices: list[Indices]
    """What is wanted of each axis."""
    pads: Shape
    """The unused places before them, by which the blocks line up with the chunks."""
    is_direct: bool
    """Whether the file's library writes into this rank's shard itself."""

    def wanted(self, block: Block) -> Block:
        """Return what a block has beside padding, counted from the first wanted element."""
        starts = [at - pad for at, pad in zip(block.start, self.pads, strict=True)]
        shape = tuple(max(n + min(at, 0), 0) for at, n in zip(starts, block.shape, strict=True))
        return Block(tuple(max(at, 0) for at in starts), shape)


class _Piece(NamedTuple):
    """What one read gives of one axis."""

    span: range
    """The indices to read."""
    taken: Any
    """The index of the wanted ones among them."""
    places: Any
    """The index of their places in the result."""


class NarrowingReader(Reader):
    """Shows parts of another reader's arrays as if nothing else were stored."""

    def __init__(self, source: Reader, rank: int) -> None:
        super().__init__(source.path)
        self.contents, self.locations = source.contents, dict(source.locations)
        self._source, self._rank = source, rank
        self._views: dict[str, _View] = {}
        self.own: set[str] = set()
        """The paths of the arrays that are for `read_own`."""

    def scan(self, file: BinaryIO, thorough: bool) -> None:
        """The source has done that."""

    def narrow(self, part: Part, picks: Picks | None, *, direct: bool) -> Part:
        """Return the part by which to read some elements of a stored array.

        Args:
            picks: The elements, if they are not the part's selection.
            direct: Whether this rank's shard may take the stored values while they are read.
        """
        stored, selection, layout = part
        location, most = self._source.locations[stored.path], BLOCK_BYTES
        if picks is None and (location.chunks is None or stored.nbytes < _WORTH_A_RANK):
            return part
        picks, chunks = selection if picks is None else picks, self._chunks(stored)
        if location.chunks is not None and _shards_keep_apart(layout, picks, chunks):
            box = layout.box(self._rank) or (slice(0, 0),) * len(layout.shape)
            picks = part_of(picks, tuple(range(s.start, s.stop) for s in box))
            self.own.add(stored.path)
            ranks, most = 1, self._source.part_bytes(stored.path) if direct else most
        else:
            ranks = layout.mesh.size
        indices = [as_range(pick) for pick in picks]
        block, pads = _blocks_for(indices, chunks, stored.dtype.itemsize, most, ranks)
        self._views[stored.path] = _View(stored, indices, pads, direct)
        self.locations[stored.path] = Location(raw=as_bits(stored.dtype).str)
        shape = tuple(pad + len(axis) for pad, axis in zip(pads, indices, strict=True))
        axes = zip(picks, pads, shape, strict=True)
        selection = tuple(0 if isinstance(p, int) else range(pad, end) for p, pad, end in axes)
        return Part(stored._replace(shape=shape, block=block), selection, layout)

    def read(self, entry: ArrayEntry, block: Block, data: Bytes, *, verify: bool = True) -> None:
        if entry.path not in self._views:
            return self._source.read(entry, block, data, verify=verify)
        view, values = (
            self._views[entry.path],
            self.locations[entry.path].values(entry, block, data),
        )
        self._fill_box(view, box := view.wanted(block), _end_of(values, box.shape), verify)

    def read_own(
        self, outer: Reader, parts: Sequence[Part], arrays: Mapping[Keys, Array], advance: Advance
    ) -> None:
        """Fill this rank's shards by itself. ``outer`` is this reader, or converts its values."""
        memory = np.empty(0, np.uint8)
        for entry, selection, layout in parts:
            view, array = self._views[entry.path], arrays.get(entry.keys)
            if array is None or not array.size:
                advance(math.prod(layout.shape) * entry.dtype.itemsize)
                continue
            shard = array[(*(None if isinstance(s, int) else slice(None) for s in selection), ...)]
            for block in blocks_of(entry.shape, entry.block):
                box, nbytes = view.wanted(block), math.prod(block.shape) * entry.dtype.itemsize
                target = shard[(*slices(*box), ...)]
                if view.is_direct:
                    self._fill_box(view, box, target, verify=True)
                elif target.size:
                    memory = memory if len(memory) >= nbytes else np.empty(nbytes, np.uint8)
                    outer.read(entry, block, data := memory[:nbytes])
                    values = outer.locations[entry.path].values(entry, block, data)
                    copy_into(target, _end_of(values, box.shape))
                advance(target.nbytes * math.prod(layout.shape) // array.size)

    def _chunks(self, stored: ArrayEntry) -> Sequence[int]:
        return self._source.locations[stored.path].chunks or stored.block

    def _fill_box(self, view: _View, box: Block, out: NDArray[Any], verify: bool) -> None:
        """Read a box of the wanted elements: in one call, or else a stored block at a time."""
        source, stored, chunks = self._source, view.stored, self._chunks(view.stored)
        location = source.locations[stored.path]
        wanted = [axis[at : at + n] for axis, at, n in zip(view.indices, *box, strict=True)]
        ranges = [
            axis
            for axis, chunk in zip(wanted, chunks, strict=True)
            if isinstance(axis, range)
            and (abs(axis.step) == 1 or source.takes_step(stored.path, abs(axis.step), chunk))
        ]
        if location.chunks is not None and len(ranges) == len(wanted):
            signs = [slice(None, None, 1 if axis.step > 0 else -1) for axis in ranges]
            rising = [axis[sign] for axis, sign in zip(ranges, signs, strict=True)]
            return source.read_part(stored, rising, out[_outer(signs, out.shape)])
        axes = zip(wanted, chunks, stored.block, stored.shape, strict=True)
        for pieces in itertools.product(*(_pieces(*a, location.chunks is None) for a in axes)):
            spans = [piece.span for piece in pieces]
            block = Block(tuple(span.start for span in spans), tuple(map(len, spans)))
            if location.chunks is None:
                data = np.empty(math.prod(block.shape) * stored.dtype.itemsize, np.uint8)
                source.read(stored, block, data, verify=verify)
                values = location.values(stored, block, data)
            else:
                source.read_part(stored, spans, values := np.empty(block.shape, stored.dtype))
            taken = _outer([piece.taken for piece in pieces], block.shape)
            out[_outer([piece.places for piece in pieces], out.shape)] = values[taken]


def _end_of(values: NDArray[Any], shape: Shape) -> NDArray[Any]:
    """Leave out the padding of a block."""
    ends = [slice(n - m, n) for n, m in zip(values.shape, shape, strict=True)]
    return np.asarray(values[_outer(ends, values.shape)])


def _pieces(
    wanted: Indices, chunk: int, block: int, length: int, whole_blocks: bool
) -> Iterator[_Piece]:
    """Cut the indices of an axis by blocks, or by chunks if some of those may not be needed."""
    is_dense = isinstance(wanted, range) and abs(wanted.step) <= chunk
    size = block if is_dense else chunk
    indices = _as_array(wanted)
    order = np.argsort(indices // size, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(indices[order] // size)) + 1):
        some = indices[places]
        start, stop = int(some.min()), int(some.max()) + 1
        if whole_blocks:
            start -= start % block
            stop = min(start + block, length)
        if isinstance(wanted, range):
            first, last = some[[0, -1]] - start
            taken = slice(first, end if (end := last + wanted.step) >= 0 else None, wanted.step)
            yield _Piece(range(start, stop), taken, slice(places[0], places[-1] + 1))
        else:
            yield _Piece(range(start, stop), some - start, places)


def _outer(index: list[Any], shape: Shape) -> tuple[Any, ...]:
    """Make an index in which each list stands for its own axis."""
    if sum(not isinstance(axis, slice) for axis in index) < 2:
        return *index, ...
    return np.ix_(*(np.arange(n)[axis] for axis, n in zip(index, shape, strict=True)))


def _as_array(indices: Indices) -> NDArray[np.int64]:
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step)
    return indices


def _chunks_touched(indices: Indices, chunk: int) -> int:
    if not isinstance(indices, range):
        return len(np.unique(indices // chunk))
    return len(indices) and min(len(indices), abs(indices[-1] // chunk - indices[0] // chunk) + 1)


def _shards_keep_apart(layout: Layout, picks: Picks, chunks: Sequence[int]) -> bool:
    """Tell whether each rank holds one box that no other does, and few chunks lie in two."""
    grid, sizes = grid_of(layout), layout.mesh.shape
    if math.prod(sizes[dim] for dims, _ in grid for dim in dims) < layout.mesh.size:
        return False
    if pending_op(layout) or cycles_of(layout) or any(len(edges) > 1 for _, edges in grid):
        return False
    axes = [(p, chunk) for p, chunk in zip(picks, chunks, strict=True) if not isinstance(p, int)]
    reread = 1.0
    for (indices, chunk), (_, edges) in zip(axes, grid, strict=True):
        shards = (indices[start:stop] for start, stop in itertools.pairwise(edges[0].tolist()))
        needed = max(_chunks_touched(indices, chunk), 1)
        reread *= sum(_chunks_touched(shard, chunk) for shard in shards) / needed
    return reread <= _MOST_REREAD


def _blocks_for(
    indices: list[Indices], chunks: Sequence[int], itemsize: int, most_bytes: int, ranks: int
) -> tuple[Shape, Shape]:
    """Choose a shape of blocks that cut no chunk and give work to some ranks, and their padding."""
    if not all(map(len, indices)):
        return (1,) * len(indices), (0,) * len(indices)
    periods = list(map(_period, indices, chunks))
    grid = tuple(-(-(pad + len(i)) // n) for i, (n, pad) in zip(indices, periods, strict=True))
    touched = math.prod(map(_chunks_touched, indices, chunks)) * math.prod(chunks) * itemsize
    readers = min(max(touched // _WORTH_A_RANK, 1), ranks)
    fitting = most_bytes // (math.prod(n for n, _ in periods) * itemsize)
    counts = block_shape(grid, min(fitting, -(-math.prod(grid) // readers)))
    axes = [
        (count * n, pad) if count < total else (len(axis), 0)
        for axis, (n, pad), count, total in zip(indices, periods, counts, grid, strict=True)
    ]
    return tuple(n for n, _ in axes), tuple(pad for _, pad in axes)


def _period(indices: Indices, chunk: int) -> tuple[int, int]:
    """Find after how many indices a chunk begins again, and how many of those the first lack."""
    if not isinstance(indices, range):
        return min(len(indices), chunk), 0
    step = abs(indices.step)
    period = 1 if step >= chunk else chunk // math.gcd(chunk, step)
    if period >= len(indices):
        return len(indices), 0
    left = chunk - indices[0] % chunk if indices.step > 0 else indices[0] % chunk + 1
    return period, (-left // step) % period

"""A file as one more layout: a grid of blocks, each of which one rank reads or writes.

Arrays pass between the two layouts in moves. In a move a rank has at most one block of an array,
and the moves of small arrays are joined.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...layout.dtypes import DType
from ...layout.layout import Ints, Layout, grid_of, layout_of
from ...layout.values import Shape, as_range
from ...plan.moves import Move
from ...plan.routes import Spread, destination, reduction_of
from ...plan.stages import Route
from ...plan.tables import INPUT, OUTPUT, Table, table_of, table_of_boxes
from ...runtime.job import current_job
from ...storage.blocks import Block
from ...storage.contents import BLOCK_BYTES, ArrayEntry

_FEWEST_SLABS = 4
_REMEMBERED = 64 * BLOCK_BYTES
_READ_TOGETHER = 16  # arrays; the next as many alike ones need no plan of their own

Selection = tuple[range | int, ...]
"""What is wanted of each axis of a stored array."""


class Part(NamedTuple):
    """A part of a stored array, and how it lies on the ranks."""

    entry: ArrayEntry
    selection: Selection
    layout: Layout

    @property
    def nbytes(self) -> int:
        return math.prod(self.layout.shape) * self.entry.dtype.itemsize


class BlockMove(NamedTuple):
    """A movement between an array's layout and some of its blocks."""

    route: Route
    ranks: list[int]
    """The ranks that have a block in it."""
    block_bytes: int
    nbytes: int
    """The size of all its blocks."""
    mine: Block | None
    selected: tuple[Any, ...]
    """The index of the selected part of this rank's block."""
    slab: slice | None = None
    """The part of the array's first axis that the route knows of, unless that is all."""


BlockMoves = list[tuple[ArrayEntry, BlockMove]]


@functools.lru_cache(maxsize=256)
def everything(shape: Shape) -> Selection:
    """Select all of an array."""
    return tuple(map(range, shape))


def joined_moves(parts: Iterable[Part], *, outward: bool) -> Iterator[BlockMoves]:
    """Plan the way to the blocks, or from them.

    A move that keeps all ranks of its mesh busy goes alone. The others, which are an array's last,
    join while no rank has a block's worth.
    """
    plan, joined = _moves_out if outward else _moves_in_slabs, BlockMoves()
    load: Counter[int] = Counter()
    turns: Counter[bool] = Counter()  # spread odd blocks over the ranks, the large ones apart
    for entry, selection, layout in parts:
        is_large, size = entry.nbytes > BLOCK_BYTES // 4, layout.mesh.size
        turn = turns[is_large] % size
        case = layout, entry.dtype, _Grid(entry.shape, entry.block, selection), turn
        for move in _remembered(plan, *case) if entry.nbytes <= _REMEMBERED else plan(*case):
            if len(move.ranks) == size and move.block_bytes > BLOCK_BYTES // 2:
                yield [(entry, move)]
                continue
            turns[is_large] += 1
            room = BLOCK_BYTES - move.block_bytes
            is_full = not outward and len(joined) >= size * -(-_READ_TOGETHER // size)
            is_full = is_full or any(load[r] > room for r in move.ranks)
            if joined and (is_full or entry is joined[-1][0]):
                yield joined
                joined, load = [], Counter()
            joined.append((entry, move))
            for rank in move.ranks:
                load[rank] += move.block_bytes
    if joined:
        yield joined


class _Grid(NamedTuple):
    """The blocks of a stored array that hold some of a selection."""

    shape: Shape
    block: Shape
    selection: Selection

    def ranges(self) -> list[range]:
        """Return what is wanted of each axis."""
        return [as_range(index) for index in self.selection]

    def axes(self) -> list[int]:
        """List the axes that the selected part keeps."""
        return [k for k, s in enumerate(self.selection) if isinstance(s, range)]

    def touched(self) -> list[range]:
        """Return, for each axis, the numbers of the blocks from the first wanted to the last."""
        pairs = zip(self.ranges(), self.block, strict=True)
        return [range(r[0] // step, r[-1] // step + 1) if r else range(0) for r, step in pairs]

    def move(
        self, array: int, indices: Ints, ranks: Ints, itemsize: int
    ) -> tuple[Table, BlockMove]:
        """Tabulate some touched blocks in the selection's coordinates, and find this rank's."""
        touched, axes = self.touched(), self.axes()
        first, step, count = (
            np.array([(r.start, r.step, len(r)) for r in self.ranges()], np.int64).reshape(-1, 3).T
        )
        place = np.empty((len(indices), len(touched)), np.int64)
        for axis, numbers in reversed(list(enumerate(touched))):
            indices, place[:, axis] = np.divmod(indices, len(numbers))
            place[:, axis] += numbers.start
        start = place * np.array(self.block, np.int64)
        stop = np.minimum(start + self.block, self.shape).astype(np.int64)
        lo, hi = ((-((first - edge) // step)).clip(0, count) for edge in (start, stop))
        mine, index = None, []
        for row in np.flatnonzero((ranks == current_job().rank) & (lo < hi).all(axis=1)):
            corner, shape = start[row].tolist(), (stop[row] - start[row]).tolist()
            mine = Block(tuple(corner), tuple(shape))
            begins = (first + lo[row] * step - start[row]).tolist()
            index = [
                begin if isinstance(s, int) else slice(begin, s.stop - at, s.step)
                for s, begin, at in zip(self.selection, begins, corner, strict=True)
            ]
        table = table_of_boxes(array, ranks, lo[:, axes], hi[:, axes], (0,) * len(axes))
        sizes = math.prod(self.block) * itemsize, int(table.volumes.sum()) * itemsize
        return table, BlockMove(Route([]), ranks.tolist(), *sizes, mine, (*index, ...))


def _deal(
    grid: _Grid, array: int, shards: Table, dtype: DType, turn: int
) -> Iterator[tuple[Table, BlockMove]]:
    """Deal runs of blocks to ranks in the order of their shards, which keeps most data local."""
    counts = list(map(len, grid.touched()))
    count = math.prod(counts)
    corners = [shards.lo[:, k] for k, axis in enumerate(grid.axes()) if counts[axis] > 1]
    in_order = shards.ranks[np.lexsort([np.arange(len(shards)), *reversed(corners)])].ravel()
    ranks = in_order[np.sort(np.unique(in_order, return_index=True)[1])]
    turn %= len(ranks)
    edges = -((turn - np.arange(len(ranks) + 1) * count) // len(ranks))
    for move in range(int(np.diff(edges).max())):
        busy = edges[:-1] + move < edges[1:]
        yield grid.move(array, edges[:-1][busy] + move, ranks[busy], dtype.itemsize)


def _moves_out(layout: Layout, dtype: DType, grid: _Grid, turn: int) -> Iterator[BlockMove]:
    held = table_of(layout, INPUT).filled()
    if len(held):
        reduction, nodes = reduction_of(layout, held, dtype), current_job().nodes
        for table, move in _deal(grid, OUTPUT, held, dtype, turn):
            yield move._replace(route=Route([Move(held, table, dtype, reduction, 1, nodes)]))


def _moves_in_slabs(layout: Layout, dtype: DType, grid: _Grid, turn: int) -> Iterator[BlockMove]:
    """Cut a first axis that is not split, such as time, into slabs that can share one plan.

    Planning a move costs nearly as much as making it. Each slab has a block for every rank.
    """
    if not (axes := grid.axes()) or grid_of(layout)[0][0] or grid.ranges()[axes[0]].step != 1:
        return (yield from _moves_in(layout, dtype, grid, turn))
    axis, ranks, counts = axes[0], layout.mesh.size, list(map(len, grid.touched()))
    rows, wanted = ranks // math.gcd(ranks, math.prod(counts[axis + 1 :])), grid.ranges()[axis]
    if counts[axis] < _FEWEST_SLABS * rows:
        return (yield from _moves_in(layout, dtype, grid, turn))
    height, plans = rows * grid.block[axis], dict[_Grid, list[BlockMove]]()
    for at in range(grid.touched()[axis].start * grid.block[axis], wanted.stop, height):
        inside = range(max(wanted.start - at, 0), min(wanted.stop - at, height))
        shape = _with(grid.shape, axis, min(height, grid.shape[axis] - at))
        if (slab := _Grid(shape, grid.block, _with(grid.selection, axis, inside))) not in plans:
            part = layout_of((len(inside), *layout.shape[1:]), layout.mesh, layout.placements)
            plans[slab] = list(_moves_in(part, dtype, slab, turn))
        first = at + inside.start - wanted.start
        for move in plans[slab]:
            if mine := move.mine:
                mine = mine._replace(start=_with(mine.start, axis, mine.start[axis] + at))
            yield move._replace(mine=mine, slab=slice(first, first + len(inside)))


def _with(items: tuple[Any, ...], place: int, item: Any) -> tuple[Any, ...]:
    return *items[:place], item, *items[place + 1 :]


def _moves_in(layout: Layout, dtype: DType, grid: _Grid, turn: int) -> Iterator[BlockMove]:
    cells, finish = destination(layout, dtype)
    if not len(cells):
        return
    wanted, copies = cells, 1
    onward: Sequence[Move] = ()
    if cells.replicas > 1:
        readers = min(math.prod(map(len, grid.touched())), cells.ranks.size)
        spread = Spread(cells, dtype, current_job().nodes, 1, np.empty(0, np.int64))
        first = spread.start(readers)
        wanted, copies = spread.table(spread.levels[first]), spread.levels[first].count
        onward = spread.moves(first, [])
    previous = None
    for table, move in _deal(grid, INPUT, cells, dtype, turn):
        if previous:
            yield previous
        previous = move._replace(route=Route([Move(table, wanted, dtype, copies=copies)]))
    assert previous is not None
    yield previous._replace(route=Route([*previous.route.stages, *onward], finish=finish))


@functools.lru_cache(maxsize=2048)
def _remembered(plan: Callable[..., Iterator[BlockMove]], *case: Any) -> list[BlockMove]:
    """Keep the moves of the smaller arrays, of which a state may have thousands alike."""
    return list(plan(*case))

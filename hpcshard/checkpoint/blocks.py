"""A file as one more layout: a grid of blocks, each of which one rank reads or writes.

Arrays pass between the two layouts in waves. In a wave a rank has at most one block of an array,
and a batch joins the waves of small arrays.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..layout.dtypes import DType
from ..layout.layout import Ints, Layout
from ..layout.values import Shape
from ..plan.boxes import Point
from ..plan.moves import Move
from ..plan.routes import Spread, destination, reduction_of
from ..plan.steps import Route
from ..plan.tables import INPUT, OUTPUT, Table, table_of, table_of_boxes
from ..runtime.job import current_job
from .contents import BLOCK_BYTES, Entry

Selection = tuple[range | int, ...]
"""What is wanted of each axis of a stored array."""


class Block(NamedTuple):
    """One block of a stored array."""

    number: int
    start: tuple[int, ...]
    shape: Shape
    view: tuple[Any, ...] = (...,)
    """The index of its selected part."""

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + n) for at, n in zip(self.start, self.shape, strict=True))


class Wave(NamedTuple):
    """A movement between an array's layout and some of its blocks."""

    route: Route
    ranks: list[int]
    """The ranks that have a block in it."""
    block_bytes: int
    nbytes: int
    """The size of all its blocks."""
    mine: Block | None


def stored_shape(entry: Entry) -> Shape:
    """Return an array's shape in the order in which the file has its axes."""
    return entry.shape[::-1] if entry.node.get("fortran") else entry.shape


def block_count(entry: Entry) -> int:
    """Count the blocks of an array."""
    pairs = zip(stored_shape(entry), entry.node["block"], strict=True)
    return math.prod(-(-extent // step) for extent, step in pairs)


def offset_of(entry: Entry, block: Block) -> int:
    """Return where a block of a contiguous array starts in its file."""
    index = 0
    for at, extent in zip(block.start, stored_shape(entry), strict=True):
        index = index * extent + at
    return int(entry.node["offset"] + index * entry.dtype.itemsize)


def waves_out(entry: Entry, layout: Layout, turn: int) -> Iterable[Wave]:
    """Plan the way from a tensor to its blocks. ``turn`` spreads small arrays over the ranks."""
    plan = _few_waves_out if entry.nbytes <= BLOCK_BYTES else _waves_out
    return plan(layout, entry.dtype, tuple(entry.node["block"]), turn % layout.mesh.size)


def waves_in(entry: Entry, selection: Selection, layout: Layout, turn: int) -> Iterable[Wave]:
    """Plan the way from the blocks of an array to a tensor of its selected part."""
    plan = _few_waves_in if entry.nbytes <= BLOCK_BYTES else _waves_in
    return plan(layout, entry.dtype, _grid_of(entry, selection), turn % layout.mesh.size)


def blocks_meeting(entry: Entry, box: tuple[range, ...]) -> Iterator[tuple[Block, Point]]:
    """Yield the blocks that hold some of a box, each with the place of that part in the box."""
    grid = _grid_of(entry, box)
    for index in range(math.prod(map(len, grid.touched()))):
        table, block = grid.table(INPUT, np.array([index]), np.array([current_job().rank]))
        assert block is not None
        yield block, tuple(table.lo[0].tolist())


def batches(waves: Iterable[tuple[Entry, Wave]]) -> Iterator[list[tuple[Entry, Wave]]]:
    """Join waves for as long as no rank has more than a block's worth of them."""
    batch: list[tuple[Entry, Wave]] = []
    load: Counter[int] = Counter()
    for entry, wave in waves:
        room = BLOCK_BYTES - wave.block_bytes
        if batch and (entry is batch[-1][0] or any(load[rank] > room for rank in wave.ranks)):
            yield batch
            batch, load = [], Counter()
        batch.append((entry, wave))
        for rank in wave.ranks:
            load[rank] += wave.block_bytes
    if batch:
        yield batch


class _Grid(NamedTuple):
    """The blocks of a stored array that hold some of a selection."""

    shape: Shape
    block: Shape
    selection: Selection
    fortran: bool = False

    def ranges(self) -> list[range]:
        """Return what is wanted of each axis, in the order of the file."""
        ranges = [range(s, s + 1) if isinstance(s, int) else s for s in self.selection]
        return ranges[::-1] if self.fortran else ranges

    def touched(self) -> list[range]:
        """Return, for each axis, the numbers of the blocks from the first wanted to the last."""
        pairs = zip(self.ranges(), self.block, strict=True)
        return [range(r[0] // step, r[-1] // step + 1) if r else range(0) for r, step in pairs]

    def table(self, array: int, indices: Ints, ranks: Ints) -> tuple[Table, Block | None]:
        """Tabulate some touched blocks in the selection's coordinates, and find this rank's."""
        ranges, touched = self.ranges(), self.touched()
        first, step, count = (
            np.array([(r.start, r.step, len(r)) for r in ranges], np.int64).reshape(-1, 3).T
        )
        place = np.empty((len(indices), len(touched)), np.int64)
        for axis, numbers in reversed(list(enumerate(touched))):
            indices, place[:, axis] = np.divmod(indices, len(numbers))
            place[:, axis] += numbers.start
        start = place * np.array(self.block, np.int64)
        stop = np.minimum(start + self.block, self.shape).astype(np.int64)
        lo, hi = ((-((first - edge) // step)).clip(0, count) for edge in (start, stop))
        mine = None
        for row in np.flatnonzero((ranks == current_job().rank) & (lo < hi).all(axis=1)):
            begins = (first + lo[row] * step - start[row]).tolist()
            mine = self._block(
                place[row].tolist(), start[row], stop[row], begins, hi[row] - lo[row]
            )
        axes = [k for k, s in enumerate(self.selection) if not isinstance(s, int)]
        columns = [len(ranges) - 1 - k for k in axes] if self.fortran else axes
        lo, hi = lo[:, columns], hi[:, columns]
        return table_of_boxes(array, ranks, lo, hi, (0,) * len(axes)), mine

    def _block(
        self, place: list[int], start: Ints, stop: Ints, begins: list[int], counts: Ints
    ) -> Block:
        number = 0
        for at, extent, step in zip(place, self.shape, self.block, strict=True):
            number = number * -(-extent // step) + at
        order = slice(None, None, -1 if self.fortran else 1)
        view = [
            begin if isinstance(s, int) else slice(begin, begin + (count - 1) * s.step + 1, s.step)
            for s, begin, count in zip(
                self.selection, begins[order], counts.tolist()[order], strict=True
            )
        ]
        return Block(number, tuple(start.tolist()), tuple((stop - start).tolist()), (*view, ...))


def _grid_of(entry: Entry, selection: Selection) -> _Grid:
    return _Grid(
        stored_shape(entry), tuple(entry.node["block"]), selection, "fortran" in entry.node
    )


def _deal(
    grid: _Grid, array: int, shards: Table, dtype: DType, turn: int
) -> Iterator[tuple[Table, Wave]]:
    """Deal runs of blocks to ranks in the order of their shards, which keeps most data local."""
    count = math.prod(map(len, grid.touched()))
    corners = shards.lo.T if grid.fortran else shards.lo.T[::-1]
    in_order = shards.ranks[np.lexsort([np.arange(len(shards)), *corners])].ravel()
    ranks = in_order[np.sort(np.unique(in_order, return_index=True)[1])]
    turn = turn % len(ranks) if count < len(ranks) else 0
    edges = -((turn - np.arange(len(ranks) + 1) * count) // len(ranks))
    block_bytes = math.prod(grid.block) * dtype.itemsize
    for wave in range(int(np.diff(edges).max())):
        busy = edges[:-1] + wave < edges[1:]
        table, mine = grid.table(array, edges[:-1][busy] + wave, ranks[busy])
        nbytes = int(table.volumes.sum()) * dtype.itemsize
        yield table, Wave(Route([]), ranks[busy].tolist(), block_bytes, nbytes, mine)


def _waves_out(layout: Layout, dtype: DType, block: Shape, turn: int) -> Iterator[Wave]:
    held = table_of(layout, INPUT).filled()
    if len(held):
        grid = _Grid(layout.shape, block, tuple(map(range, layout.shape)))
        reduction = reduction_of(layout, held, dtype)
        for table, wave in _deal(grid, OUTPUT, held, dtype, turn):
            yield wave._replace(
                route=Route([Move(held, table, dtype, reduction, 1, current_job().nodes)])
            )


def _waves_in(layout: Layout, dtype: DType, grid: _Grid, turn: int) -> Iterator[Wave]:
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
    for table, wave in _deal(grid, INPUT, cells, dtype, turn):
        if previous:
            yield previous
        previous = wave._replace(route=Route([Move(table, wanted, dtype, copies=copies)]))
    assert previous is not None
    yield previous._replace(route=Route([*previous.route.stages, *onward], finish=finish))


def _remembered(plan: Any) -> Any:
    """Keep the waves of small arrays, of which a state may have thousands alike."""
    return functools.lru_cache(maxsize=1024)(lambda *args: list(plan(*args)))


_few_waves_out, _few_waves_in = _remembered(_waves_out), _remembered(_waves_in)

"""Routes: the chain of moves that leads from one layout to another.

Most routes are one move. More come in where one would waste bytes or messages:

- Many terms of a small array are reduced up a tree first.
- Many small shards that a few ranks want are gathered up a tree first.
- The replicas of a result each obtain a part, and pass the parts on: when it is a reduction, when
  few ranks hold it, when it has to cross between nodes, and when it comes in many small shards.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..layout.dtypes import IDENTITIES, DType, accumulator
from ..layout.layout import Ints, Layout, pending_op
from ..layout.placements import Partial
from ..layout.values import Shape
from . import trees
from .moves import Move
from .rounds.schedule import DEFAULT_BUDGET
from .steps import SMALL, Copy, Fill, LocalSteps, Reduction, Region, Route, bundle_limit, weight_of
from .tables import INPUT, OUTPUT, Table, table_of
from .trees import RADIX, Level

_TINY_REDUCTION = 1 << 17  # bytes of all terms together, up to which each replica adds them itself


def route_between(
    src: Layout, dst: Layout, dtype: DType, budget: int = DEFAULT_BUDGET, nodes: Ints | None = None
) -> Route:
    """Plan the way from ``src`` to ``dst``; ``nodes`` gives the node of each rank."""
    kept = kept_partials(src, dst)
    held = table_of(src, INPUT, kept).filled()
    cells, finish = destination(dst, dtype, kept)
    if not len(held):
        return Route([])
    if held.cycles != cells.cycles:
        moves = _across(held, reduction_of(src, held, dtype), cells, dtype, nodes)
        return Route(moves, finish=finish)
    chain = _Chain(held, reduction_of(src, held, dtype), cells, dtype, budget, nodes)
    chain.reduce_up_a_tree()
    chain.gather_up_a_tree(src.shape)
    chain.deliver()
    return Route(chain.moves, chain.scratch, finish=finish)


def destination(dst: Layout, dtype: DType, kept: Sequence[int] = ()) -> tuple[Table, LocalSteps]:
    """Return who wants the value of each box, and the filling of those that hold an identity."""
    cells = table_of(dst, OUTPUT, kept).filled()
    identity = IDENTITIES.get(pending_op(dst) or "")
    if identity is None:
        receivers = cells.ranks.reshape(len(cells), 1, cells.terms * cells.replicas)
        idle = cells.ranks[:, :0]
    else:
        receivers, idle = cells.ranks[:, :1], cells.ranks[:, 1:]
    fill = Fill(Region(OUTPUT, (...,)), identity, dtype)
    return replace(cells, ranks=receivers), functools.partial(_fill_if_idle, idle, fill)


def reduction_of(src: Layout, held: Table, dtype: DType) -> Reduction | None:
    """Say how the terms of a layout's table are combined; None if there is only one."""
    op = pending_op(src)
    if op is None or held.terms == 1:
        return None
    return Reduction(op, dtype, held.terms, held.terms if op == "avg" else 1)


class Spread:
    """The levels through which the replicas of a result can obtain it, part by part."""

    def __init__(
        self, cells: Table, dtype: DType, nodes: Ints | None, sources: int, first_axes: Ints
    ) -> None:
        cell_bytes = int(cells.volumes.max()) * dtype.itemsize
        self.small = cell_bytes < SMALL * cells.replicas
        self.width = max(sources, cell_bytes // SMALL)
        self._cells, self._dtype, self._nodes, self._sources = cells, dtype, nodes, sources
        self._axes = _axes_to_cut(cells, cells.replicas, first_axes)
        cells, node = trees.by_node(cells, nodes)
        self._members = cells.per_replica()
        self.levels = trees.spreading_levels(node, gradual=self.small)

    def start(self, senders: int) -> int:
        """Return the last level that so many senders can serve directly."""
        shards = len(np.unique(self._cells.ranks[:, 0, 0]))
        start = 0
        for depth, level in enumerate(self.levels):
            if level.count * shards > senders * (RADIX if self.small else 2):
                break
            if self.small and self._sources * level.count > RADIX * self._cells.replicas:
                break
            start = depth
            if level.by_node and self._nodes is not None:
                break
        return start

    def table(self, level: Level, subgroups_of: Level | None = None) -> Table:
        """Make the table of a level's parts, with its rows confined to the subgroups of a level."""
        members = self._members
        if subgroups_of is not None:
            members = replace(members, subgroup=trees.subgroup_ids(subgroups_of))
        if level is self.levels[-1]:
            return members
        return trees.parts_of(members, trees.subgroup_ids(level), self.width, self._axes)

    def moves(self, first: int, source: Sequence[Table]) -> list[Move]:
        """List the moves from level ``first`` on, for ranks that also have ``source``."""
        moves: list[Move] = []
        had: list[Table] = []
        for above, below in zip(self.levels[first:], self.levels[first + 1 :], strict=False):
            held, wanted = self.table(above, above), self.table(below, above)
            had.append(held)
            copies = -(-below.count // above.count) if below.labels.max() < below.count else None
            moves.append(Move(held, wanted, self._dtype, copies=copies, had=[*had, *source]))
        return moves


def first_parts(held: Table, cells: Table, dtype: DType, nodes: Ints | None) -> Table:
    """Share out the reduction of each box among the replicas that want it."""
    spread = Spread(cells, dtype, nodes, *_overlap(held, cells))
    return spread.table(spread.levels[0])


@dataclass
class _Chain:
    """A route under construction. ``held`` is where the data are after the moves so far."""

    held: Table
    reduction: Reduction | None
    cells: Table
    dtype: DType
    budget: int
    nodes: Ints | None
    moves: list[Move] = field(default_factory=list)
    scratch: list[tuple[Shape, DType]] = field(default_factory=list)

    def reduce_up_a_tree(self) -> None:
        terms, reduction = self.held, self.reduction
        if reduction is None or terms.terms <= RADIX:
            return
        cell_bytes = int(terms.volumes.max()) * self.dtype.itemsize
        shape = tuple((terms.hi + terms.shift).max(axis=0).tolist())
        wide = accumulator(self.dtype)
        if cell_bytes >= SMALL * terms.terms or not self._fits(shape, wide, self.dtype):
            return
        totals, result = self._new_scratch(shape, wide), self._new_scratch(shape, self.dtype)
        readers, first_axes = _overlap(self.cells, terms)
        width = max(readers, cell_bytes // SMALL)
        steps = list(
            trees.merging_levels(terms, width, _axes_to_cut(terms, terms.terms, first_axes))
        )
        for depth, (held, wanted) in enumerate(steps, start=1):
            last = depth == len(steps)
            self.held = replace(wanted, array=result if last else totals)
            step = reduction._replace(terms=RADIX, divisor=reduction.divisor if last else 1)
            source = (held, self.dtype) if depth == 1 else (replace(held, array=totals), wide)
            self.moves.append(Move(source[0], self.held, source[1], step))
        self.reduction = None

    def gather_up_a_tree(self, shape: Shape) -> None:
        shards = self.held
        width = len(shards) // RADIX
        if (
            self.reduction is not None
            or len(shards) <= RADIX**2 * self.cells.ranks.size
            or shards.kept.any()
            or math.prod(shape) * self.dtype.itemsize >= SMALL * len(shards)
            or not self._fits(shape, self.dtype)
        ):
            return
        array = self._new_scratch(shape, self.dtype)
        axes = _axes_to_cut(self.cells, len(shards), _overlap(shards, self.cells)[1])
        while width > 1:
            part = np.arange(width)
            zeros = np.zeros((width, len(shape)), np.int64)
            owners = shards.take(
                part * len(shards) // width, lo=zeros, hi=zeros + shape, shift=zeros
            )
            wanted = replace(owners, array=array, ranks=owners.ranks[:, :, :1])
            wanted = wanted.divided(part, width, axes)
            self.moves.append(Move(self.held, wanted, self.dtype, nodes=self.nodes))
            self.held, width = wanted, width // RADIX

    def deliver(self) -> None:
        replicas = self.cells.replicas
        in_one = Move(
            self.held, self.cells.per_replica(), self.dtype, self.reduction, replicas, self.nodes
        )
        if replicas == 1 or self._each_replica_reduces(in_one):
            self.moves.append(in_one)
            return
        sources, first_axes = _overlap(self.held, self.cells)
        spread = Spread(self.cells, self.dtype, self.nodes, sources, first_axes)
        first = 0 if self.reduction else spread.start(len(np.unique(self.held.ranks)))
        level = spread.levels[first]
        self.moves.append(replace(in_one, wanted=spread.table(level), copies=level.count))
        self.moves += spread.moves(first, [] if self.reduction else [self.held])

    def _each_replica_reduces(self, in_one: Move) -> bool:
        """Tell whether one exchange of whole terms beats two of parts, and is safe."""
        if self.reduction is None or self.cells.replicas > RADIX:
            return False
        op, kind = self.reduction.op, self.dtype.kind
        # Others' bits depend on the code path: fused complex products, the sign of max(0, -0).
        same_bits = kind in "biu" or op == "sum" or (kind != "c" and op in ("prod", "avg"))
        nbytes = in_one.wanted.heaviest * self.reduction.terms * self.dtype.itemsize
        # In place, all of a term must have left before the result overwrites it: one round.
        return (
            same_bits
            and nbytes <= _TINY_REDUCTION
            and weight_of(in_one) <= bundle_limit(self.budget)
        )

    def _fits(self, shape: Shape, *dtypes: DType) -> bool:
        return math.prod(shape) * sum(dtype.itemsize for dtype in dtypes) + 32 <= self.budget // 8

    def _new_scratch(self, shape: Shape, dtype: DType) -> int:
        self.scratch.append((shape, dtype))
        return -len(self.scratch)


def kept_partials(src: Layout, dst: Layout) -> list[int]:
    """List the mesh dimensions whose Partial moves unreduced."""
    pairs = zip(src.placements, dst.placements, src.mesh.shape, dst.mesh.shape, strict=False)
    return [
        dim
        for dim, (old, new, old_size, new_size) in enumerate(pairs)
        if isinstance(old, Partial) and old == new and old_size == new_size
    ]


def _across(
    held: Table, reduction: Reduction | None, cells: Table, dtype: DType, nodes: Ints | None
) -> list[Move]:
    """Change the way in which axes are dealt, in one move. Replicas share out a reduction."""
    if reduction is None or cells.replicas == 1:
        return [Move(held, cells.per_replica(), dtype, reduction, cells.replicas, nodes)]
    spread = Spread(cells, dtype, nodes, 1, np.empty(0, np.int64))
    parts = spread.table(spread.levels[0])
    return [Move(held, parts, dtype, reduction, 1, nodes), *spread.moves(0, [])]


def _overlap(fine: Table, coarse: Table) -> tuple[int, Ints]:
    """Count the boxes that meet the largest coarse box, and list the axes that they cut."""
    row = int(coarse.volumes.argmax())
    rows, lo, _ = fine.meeting(coarse, row)
    return len(rows), np.flatnonzero((lo != coarse.lo[row]).any(axis=0))


def _axes_to_cut(cells: Table, parts: int, first_axes: Ints) -> list[int]:
    """Order the axes: those that are cut already, then those that divide evenly enough."""
    row = int(cells.volumes.argmax())
    extents = (cells.hi[row] - cells.lo[row]).tolist()
    uneven = [extent % parts != 0 and extent < 8 * parts for extent in extents]
    return sorted(
        range(len(extents)), key=lambda k: (k not in first_axes, uneven[k] and k not in first_axes)
    )


def _fill_if_idle(idle: Ints, fill: Fill, rank: int, on_gpu: bool) -> list[list[Copy | Fill]]:
    return [[fill]] if idle.size and rank in idle else []

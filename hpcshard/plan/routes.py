"""Routes: the chain of moves that leads from one layout to another.

Most routes are one move. More come in where one would waste bytes or messages:

- A few terms on several nodes are added node by node, along a chain.
- Many terms on several nodes are reduced up a tree first, within each node and then between them.
- Many shards that a few ranks want are gathered up a tree first.
- The replicas of a result each obtain a part, and pass the parts on: when it is a reduction, when
  few ranks hold it, when it has to cross between nodes, and when it comes in many small shards.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..layout.dtypes import IDENTITIES, DType
from ..layout.layout import Ints, Layout, pending_op
from ..layout.placements import Partial
from ..layout.values import Shape
from . import trees
from .chains import chain_for
from .moves import Move
from .regions import BoxOp, Reduction, aligned, bytes_of, whole
from .slabs import packed_closely, tree_for
from .stages import DEFAULT_BUDGET, SMALL_BYTES, LocalSteps, Route, bundle_limit, weight_of
from .tables import INPUT, OUTPUT, Table, table_of
from .trees import NODE, RADIX, Level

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
    draft = _Draft(held, reduction_of(src, held, dtype), cells, dtype, budget, nodes)
    if not (draft.reduce_along_a_chain() or draft.reduce_up_a_tree()):
        draft.gather_up_a_tree(src.shape)
        draft.deliver()
    return Route(draft.moves, draft.scratch, finish=finish)


def destination(
    dst: Layout, dtype: DType, kept: Sequence[int] = ()
) -> tuple[Table, LocalSteps | None]:
    """Return who wants the value of each box, and the filling of those that hold an identity."""
    cells = table_of(dst, OUTPUT, kept).filled()
    identity = IDENTITIES.get(pending_op(dst) or "")
    if identity is None:
        receivers = cells.ranks.reshape(len(cells), 1, cells.terms * cells.replicas)
        return replace(cells, ranks=receivers), None
    value = np.array(identity, dtype).tobytes()
    fill = functools.partial(_fill_if_idle, cells.ranks[:, 1:], dst, value)
    return replace(cells, ranks=cells.ranks[:, :1]), fill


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
        self.small = cell_bytes < SMALL_BYTES * cells.replicas
        self.width = max(sources, cell_bytes // SMALL_BYTES)
        self._cells, self._dtype, self._nodes, self._sources = cells, dtype, nodes, sources
        self._axes = _axes_to_cut(cells, cells.replicas, first_axes)
        cells, node = trees.by_node(cells, nodes)
        self._members = cells.per_replica()
        self.levels = trees.spreading_levels(node, gradual=self.small)

    def start(self, senders: int) -> int:
        """Return the last level that so many senders can serve directly."""
        shards = len(np.unique(self._cells.ranks[:, 0, 0]))
        start, most_peers = 0, RADIX if self.small else NODE
        for depth, level in enumerate(self.levels):
            if level.count * shards > senders * (RADIX if self.small else 2):
                break
            if self._sources * level.count > most_peers * self._cells.replicas:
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
            copies = trees.most_parts(above, below)
            moves.append(Move(held, wanted, self._dtype, copies=copies, had=[*had, *source]))
        return moves


def first_parts(held: Table, cells: Table, dtype: DType, nodes: Ints | None) -> Table:
    """Share out the reduction of each box among the replicas that want it."""
    spread = _spread_for(held, cells, dtype, nodes)
    return spread.table(spread.levels[0])


def _spread_for(held: Table, cells: Table, dtype: DType, nodes: Ints | None) -> Spread:
    """On one node, where a peer costs nothing, all replicas share in a reduction of many terms."""
    sources, first_axes = _overlap(held, cells)
    if nodes is None and RADIX < held.terms <= NODE:
        sources = max(sources, cells.replicas)
    return Spread(cells, dtype, nodes, sources, first_axes)


@dataclass
class _Draft:
    """A route under construction. ``held`` is where the data are after the moves so far."""

    held: Table
    reduction: Reduction | None
    cells: Table
    dtype: DType
    budget: int
    nodes: Ints | None
    moves: list[Move] = field(default_factory=list)
    scratch: list[tuple[Shape, DType]] = field(default_factory=list)

    def reduce_along_a_chain(self) -> bool:
        """Return whether that has been planned, up to the delivery of the result."""
        if self.reduction is None or self.nodes is None or self.held.terms > RADIX:
            return False
        spread = Spread(self.cells, self.dtype, self.nodes, 1, np.empty(0, np.int64))
        # Two nodes each take all of a total at once. More would wait for the last node's link.
        first = int(
            len(spread.levels) > 1 and spread.levels[1].by_node and spread.levels[1].count <= 2
        )
        parts, copies = spread.table(spread.levels[first]), spread.levels[first].count
        deliver = functools.partial(Move, wanted=parts, dtype=self.dtype, copies=copies)
        chain = chain_for(self.held, self.reduction, self.nodes, self.budget // 8, deliver)
        if chain is not None:
            self.moves, self.scratch = [*chain[0], *spread.moves(first, [])], chain[1]
        return chain is not None

    def reduce_up_a_tree(self) -> bool:
        """Return whether that has delivered the result too, as it does slab by slab."""
        terms, reduction = self.held, self.reduction
        if reduction is None or terms.terms <= RADIX:
            return False
        readers, first_axes = _overlap(self.cells, terms)
        axes = _axes_to_cut(terms, terms.terms, first_axes)
        tree = tree_for(terms, reduction, self.nodes, readers, axes, self.budget // 8)
        if tree is None:
            return False
        self.scratch, self.reduction = tree.scratch, None
        if len(tree.slabs) == 1:
            self.moves, self.held = tree.slabs[0]
            return False
        spread = Spread(self.cells, self.dtype, self.nodes, 1, first_axes)
        parts = spread.table(spread.levels[0])
        for moves, totals in tree.slabs:
            self.moves += [*moves, Move(totals, parts, self.dtype)]
        self.moves += spread.moves(0, [])
        return True

    def gather_up_a_tree(self, shape: Shape) -> None:
        count, receivers = len(self.held), self.cells.ranks.size
        if self.reduction is not None or count <= RADIX**2 * receivers or self.held.kept.any():
            return
        axes = _axes_to_cut(self.cells, count, _overlap(self.held, self.cells)[1])
        nbytes = math.prod(shape) * self.dtype.itemsize
        if nbytes < SMALL_BYTES * count and self._fits(shape):
            array, width = self._new_scratch(shape), count // RADIX
            while width > 1:
                self._collect(replace(self._collectors(shape, width, axes), array=array))
                width //= RADIX
        elif count > NODE * receivers:
            width = max(math.isqrt(count), nbytes // max(self.budget // 10, 1) + 1)
            parts = self._collectors(shape, min(width, count), axes)
            largest = tuple((parts.hi - parts.lo).max(axis=0).tolist())
            if 2 * width <= count and parts.one_row_each and self._fits(largest):
                self._collect(packed_closely(parts, self._new_scratch(largest), largest))

    def _collectors(self, shape: Shape, width: int, axes: list[int]) -> Table:
        """Cut the array into parts, and give each to the holder of its first shard."""
        shards, part = self.held, np.arange(width)
        zeros = np.zeros((width, len(shape)), np.int64)
        owners = shards.take(part * len(shards) // width, lo=zeros, hi=zeros + shape, shift=zeros)
        return replace(owners, ranks=owners.ranks[:, :, :1]).divided(part, width, axes)

    def _collect(self, parts: Table) -> None:
        self.moves.append(Move(self.held, parts, self.dtype, nodes=self.nodes))
        self.held = parts

    def deliver(self) -> None:
        replicas = self.cells.replicas
        in_one = Move(
            self.held, self.cells.per_replica(), self.dtype, self.reduction, replicas, self.nodes
        )
        if replicas == 1 or self._each_replica_reduces(in_one):
            self.moves.append(in_one)
            return
        spread = _spread_for(self.held, self.cells, self.dtype, self.nodes)
        first = 0 if self.reduction else spread.start(len(np.unique(self.held.ranks)))
        level = spread.levels[first]
        self.moves.append(replace(in_one, wanted=spread.table(level), copies=level.count))
        self.moves += spread.moves(first, [] if self.reduction else [self.held])

    def _each_replica_reduces(self, in_one: Move) -> bool:
        """Tell whether one exchange of whole terms beats two of parts, and is safe."""
        most = NODE if self.nodes is None else RADIX
        if self.reduction is None or self.cells.replicas > most:
            return False
        op, kind = self.reduction.op, self.dtype.kind
        # Others' bits depend on the code path: fused complex products, the sign of max(0, -0).
        same_bits = kind in "biu" or op == "sum" or (kind != "c" and op in ("prod", "avg"))
        nbytes = in_one.wanted.heaviest * self.reduction.terms * self.dtype.itemsize
        is_tiny = nbytes <= _TINY_REDUCTION and weight_of(in_one) <= bundle_limit(self.budget)
        # Two ranks send no more in this way, and pass over the array only once.
        pairs = self.held.ranks[:, :, 0], self.cells.ranks[:, 0]
        is_pair = self.held.ranks.shape[1:] == (2, 1) and np.array_equal(*pairs)
        return same_bits and (is_tiny or (is_pair and np.array_equal(self.held.lo, self.cells.lo)))

    def _fits(self, shape: Shape) -> bool:
        arrays = [*self.scratch, (shape, self.dtype)]
        return sum(aligned(bytes_of(*array)) for array in arrays) <= self.budget // 8

    def _new_scratch(self, shape: Shape) -> int:
        self.scratch.append((shape, self.dtype))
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


def _fill_if_idle(idle: Ints, dst: Layout, value: bytes, rank: int, _: bool) -> list[list[BoxOp]]:
    shape = dst.local_shape(rank) if rank in idle else None
    return [] if shape is None else [[BoxOp(whole(OUTPUT, shape), (), value=value)]]

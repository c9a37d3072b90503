"""Reducing many terms up a tree: within each node first, then between nodes.

Subtotals lie in scratch arrays, where a rank keeps only its own part. An array whose subtotals
would not fit the budget goes up the tree slab by slab.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..layout.dtypes import DType, accumulator
from ..layout.layout import Ints
from ..layout.values import Shape
from . import trees
from .boxes import Point, block_shape, blocks, rank_among_equals
from .moves import Move
from .regions import Reduction, aligned, bytes_of
from .stages import MANY_TERMS, SMALL_BYTES
from .tables import Table
from .trees import NODE, RADIX

MOST_SLABS = 4096


class Slab(NamedTuple):
    """The moves that reduce some of each box, and where its totals are afterwards."""

    moves: list[Move]
    totals: Table


class Tree(NamedTuple):
    """A whole reduction. Its scratch arrays are the first of its route."""

    slabs: list[Slab]
    scratch: list[tuple[Shape, DType]]


def tree_for(
    terms: Table,
    reduction: Reduction,
    nodes: Ints | None,
    readers: int,
    axes: Sequence[int],
    room: int,
) -> Tree | None:
    """Plan a reduction as a tree; None if it is better done at once, or needs over ``room`` bytes.

    Each box has over `RADIX` terms. So many ``readers`` want a part of it, and it is best cut along
    ``axes``.
    """
    terms, node = trees.terms_by_node(terms, nodes)
    shape, dtype = tuple((terms.hi - terms.lo).max(axis=0).tolist()), reduction.dtype
    is_small = bytes_of(shape, dtype) < SMALL_BYTES * terms.terms
    if terms.terms <= NODE and (node[-1] == 0 or (node[-1] + 1 == terms.terms and not is_small)):
        return None
    radices = (RADIX, RADIX) if is_small else (NODE if node[-1] else MANY_TERMS, MANY_TERMS)
    steps = trees.merging_steps(node, *radices)
    share = sum(1 / step.sum(axis=1).min() for step in steps) * accumulator(dtype).itemsize
    most = int(0.9 * room / share)
    while most:
        block = block_shape(shape, most)
        count = math.prod(-(-n // b) for n, b in zip(shape, block, strict=True))
        if count > MOST_SLABS:
            break
        width = max(readers // count, min(bytes_of(block, dtype) // SMALL_BYTES, NODE), 1)
        tree = _Builder(terms, reduction, steps, width, axes).tree(shape, block)
        if sum(aligned(bytes_of(*array)) for array in tree.scratch) <= room:
            return tree
        most = min(most, math.prod(block)) // 2
    return None


def packed_closely(table: Table, array: int, shape: Shape, layer: Ints | int = 0) -> Table:
    """Put each box at the start of an array of ``shape``, or of one ``layer`` of that shape."""
    shift = -table.lo
    if shape:
        shift[:, 0] += layer * shape[0]
    return replace(table, array=array, shift=shift)


class _Builder:
    def __init__(
        self, terms: Table, reduction: Reduction, steps: list[Ints], width: int, axes: Sequence[int]
    ) -> None:
        self._terms, self._reduction, self._steps = terms, reduction, steps
        self._width, self._axes = width, axes
        # A rank with several boxes, as with sections, has a layer of each scratch array for each.
        self._layers = rank_among_equals(terms.ranks[:, 0, 0])[0]
        self._shapes = [np.zeros(terms.lo.shape[1], np.int64) for _ in steps]

    def tree(self, shape: Shape, block: Shape) -> Tree:
        """Slabs of equal extents share all moves but the first, and so the time to plan them."""
        alike: dict[bytes, Slab] = {}
        slabs = []
        for at, extent in blocks(shape, block):
            extents = (self._terms.hi - self._terms.lo - at).clip(0, extent).astype(np.int64)
            if extents.tobytes() not in alike:
                alike[extents.tobytes()] = self._at_the_corners(extents)
            slabs.append(_moved(alike[extents.tobytes()], at))
        dtypes = [accumulator(self._reduction.dtype)] * len(self._steps)
        dtypes[-1] = self._reduction.dtype
        shapes = [tuple(shape.tolist()) for shape in self._shapes]
        return Tree([slab for slab in slabs if slab.moves], list(zip(shapes, dtypes, strict=True)))

    def _at_the_corners(self, extents: Ints) -> Slab:
        """Plan a slab as if it lay at the low corner of each box."""
        reduction, terms = self._reduction, replace(self._terms, hi=self._terms.lo + extents)
        if not terms.volumes.any():
            return Slab([], terms)
        # The shift of a subtotal is worked out last. Until then it carries the layer.
        layered = replace(terms, shift=np.broadcast_to(self._layers[:, None], terms.lo.shape))
        moves, wide = [], accumulator(reduction.dtype)
        shape: Shape = ()
        for depth, step in enumerate(self._steps):
            held = trees.subgroups(layered if depth else terms, step, self._width, self._axes)
            held = self._in_scratch(held, depth - 1, shape) if depth else held
            totals = trees.subgroups(layered, step.sum(axis=1)[:, None], self._width, self._axes)
            shape = tuple((totals.hi - totals.lo).max(axis=0).tolist())
            totals = self._in_scratch(totals, depth, shape)
            divisor = reduction.divisor if step is self._steps[-1] else 1
            how = reduction._replace(terms=step.shape[1], divisor=divisor)
            moves.append(Move(held, totals, wide if depth else reduction.dtype, how))
        return Slab(moves, replace(totals, subgroup=0 * totals.subgroup))

    def _in_scratch(self, table: Table, depth: int, shape: Shape) -> Table:
        table = packed_closely(table, -1 - depth, shape, table.shift[:, 0] if shape else 0)
        self._shapes[depth] = np.maximum(self._shapes[depth], (table.hi + table.shift).max(axis=0))
        return table


def _moved(slab: Slab, at: Point) -> Slab:
    """Move a slab from the corners of the boxes to a place in them."""
    if not (any(at) and slab.moves):
        return slab
    (first, *others), totals = slab
    first = replace(first, held=replace(first.held, shift=first.held.shift + at))
    totals = replace(totals, lo=totals.lo + at, hi=totals.hi + at, shift=totals.shift - at)
    return Slab([first, *others], totals)

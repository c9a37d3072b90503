"""Reducing a few terms that lie on several nodes, in their order.

Each node adds its own terms to the running total of the nodes before it, and passes the total on.
So one array crosses between two nodes, however many terms each has. The array goes down the chain
slab by slab, and all links carry a slab at the same time.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..layout.dtypes import DType, accumulator
from ..layout.layout import Ints
from ..layout.values import Shape
from .boxes import Point, block_shape, blocks
from .moves import Move
from .regions import Reduction, aligned, bytes_of
from .slabs import MOST_SLABS, packed_closely
from .stages import SMALL_BYTES
from .tables import Table

_SUBTOTAL, _RECEIVED, _TOTAL = -1, -2, -3  # the scratch arrays
_SLABS_PER_NODE = 4  # so that the links are busy together for most of the time
_SMALLEST_SLAB = 1 << 20  # bytes


def chain_for(
    terms: Table, reduction: Reduction, nodes: Ints, room: int, deliver: Callable[[Table], Move]
) -> tuple[list[Move], list[tuple[Shape, DType]]] | None:
    """Plan the moves and the scratch arrays; None if a chain gains nothing, or needs over ``room``.

    Args:
        deliver: Gives the move that takes a slab's totals to the ranks that want them.
    """
    shape, dtype = tuple((terms.hi - terms.lo).max(axis=0).tolist()), reduction.dtype
    edges = _edges_of_nodes(terms, nodes, accumulator(dtype).itemsize // dtype.itemsize)
    if edges is None or bytes_of(shape, dtype) < SMALL_BYTES * terms.terms:
        return None
    links = [_Link(terms, first, stop) for first, stop in itertools.pairwise(edges)]
    most = max(math.prod(shape) // (_SLABS_PER_NODE * len(links)), _SMALLEST_SLAB // dtype.itemsize)
    while math.prod(shape) <= MOST_SLABS * most:
        slabs = list(blocks(shape, block := block_shape(shape, most)))
        # A slab is cut along its first long axis, which is why the last slab's parts may be wider.
        parts = [
            link.parts(*slab) for link in links for slab in {s: (a, s) for a, s in slabs}.values()
        ]
        largest = tuple(np.max([(p.hi - p.lo).max(axis=0) for p in parts], axis=0).tolist())
        scratch = [(largest, accumulator(dtype))] * 2 + [(largest, dtype)]
        if sum(aligned(bytes_of(*array)) for array in scratch) <= room:
            return _moves(links, slabs, reduction, largest, deliver), scratch
        most = min(most, math.prod(block)) // 2
    return None


def _edges_of_nodes(terms: Table, nodes: Ints, widening: int) -> list[int] | None:
    """Find where the terms pass from node to node, if a chain sends less than the ranks would."""
    if (
        terms.replicas > 1
        or not terms.one_row_each
        or terms.volumes.min() < terms.volumes.max() / 2
    ):
        return None
    placed = nodes[terms.ranks[:, :, 0]]
    changes = np.diff(placed, axis=1) != 0
    counts = np.unique(placed[0], return_counts=True)[1]
    crossing_by_ranks = terms.terms - (counts**2).sum() / terms.terms
    if (changes != changes[0]).any() or not 0 < changes[
        0
    ].sum() * widening <= crossing_by_ranks - 1:
        return None
    return [0, *(1 + np.flatnonzero(changes[0])).tolist(), terms.terms]


class _Link:
    """One node's terms of each box. Its ranks share out each slab."""

    def __init__(self, terms: Table, first: int, stop: int) -> None:
        self._terms = replace(
            terms, ranks=terms.ranks[:, first:stop], subgroup=np.arange(len(terms))
        )
        self.count = stop - first

    def terms(self, at: Point, shape: Shape) -> Table:
        lo = np.minimum(self._terms.lo + at, self._terms.hi)
        return replace(self._terms, lo=lo, hi=np.minimum(lo + shape, self._terms.hi)).filled()

    def parts(self, at: Point, shape: Shape) -> Table:
        terms = self.terms(at, shape)
        members = replace(terms, ranks=terms.ranks.transpose(0, 2, 1)).per_replica()
        return members.divided(np.arange(len(members)) % self.count, self.count, range(len(shape)))


def _moves(
    links: list[_Link],
    slabs: list[tuple[Point, Shape]],
    reduction: Reduction,
    largest: Shape,
    deliver: Callable[[Table], Move],
) -> list[Move]:
    """At each step, all nodes pass a slab on, and then all add their terms to the next."""
    steps: list[tuple[list[Move], list[Move]]] = [([], []) for _ in range(len(slabs) + len(links))]
    for number, slab in enumerate(slabs):
        total = None
        for depth, link in enumerate(links):
            passing, adding = steps[number + depth]
            parts, is_last = link.parts(*slab), link is links[-1]
            if total is not None:
                received = packed_closely(parts, _RECEIVED, largest)
                passing.append(Move(total, received, accumulator(reduction.dtype)))
            how = reduction._replace(terms=link.count + bool(depth))
            how = how if is_last else how._replace(divisor=1)
            total = packed_closely(parts, _TOTAL if is_last else _SUBTOTAL, largest)
            first_term = _RECEIVED if depth else None
            adding.append(Move(link.terms(*slab), total, how.dtype, how, first_term=first_term))
        assert total is not None
        steps[number + len(links)][0].append(deliver(replace(total, subgroup=0 * total.subgroup)))
    together = [moves for step in steps for moves in step]
    return [replace(move, concurrent=bool(k)) for moves in together for k, move in enumerate(moves)]

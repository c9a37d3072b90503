"""Rounds that all ranks take in step: round k has the k-th part of every box, one message a peer.

Collectives need that. It suits a GPU too, where each round costs a wait, and small stages, for
which there is just one round.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

from ...layout.values import Shape
from ..boxes import Point, run_of
from ..steps import (
    ALIGN,
    ALL_GATHER,
    LONG,
    Copy,
    Incoming,
    Outgoing,
    Patch,
    Reduce,
    Region,
    Span,
    Stage,
    bundle_limit,
    region_at,
    weight_of,
)
from .round import Piece, Round, Way
from .streaming import order_of_arrival

Bound = tuple[Stage, list[int]]
"""A stage, and which of the call's arrays each array of its route is."""

LARGEST_WHOLE = 3 << 29
"""Bytes; counts and displacements have to stay below 2 GiB."""

_LARGE_PART = 4096  # elements, from which parts start at aligned addresses


class InStep:
    """One rank's part in independent stages, cut into as few rounds as ``way`` allows."""

    def __init__(self, stages: Sequence[Bound], rank: int, way: Way, budget: int) -> None:
        self._stages, self._rank, self._way, self._budget = stages, rank, way, budget

    def __iter__(self) -> Iterator[Round]:
        """Make the rounds, one by one."""
        rank, count = self._rank, _count_rounds(self._stages, self._way, self._budget)
        transfers = [stage.transfers(rank) for stage, _ in self._stages]
        for number in range(count):
            draft = _Draft(self._way, number, count)
            for place, (stage, arrays) in enumerate(self._stages):
                order = -stage.dtype.itemsize, place  # wide values first: all are aligned, no gaps
                outgoing, incoming = transfers[place]
                for transfer in outgoing:
                    draft.send(transfer, (order, transfer.name), stage, arrays)
                for wanted in incoming:
                    wanted = in_streaming_order(wanted, stage, rank, self._budget)
                    draft.obtain(wanted, (order, wanted.name), stage, arrays)
            yield draft.finish(rank)


def _count_rounds(stages: Sequence[Bound], way: Way, budget: int) -> int:
    # A small all_reduce in place overwrites what it sends, which is safe only in one round.
    if len(stages) > 1 or weight_of(stage := stages[0][0]) <= bundle_limit(budget):
        return 1
    packed, received = stage.load
    limits = [(max(packed, received), LARGEST_WHOLE)]
    if not way.whole:
        limits += [(packed + received, way.buffer_bytes), (packed, way.outbox_bytes)]
    size = stage.dtype.itemsize
    return max(1, *(-(-elements // max(most // size, 1)) for elements, most in limits if most))


def is_added_as_it_comes(stage: Stage, budget: int) -> bool:
    """Tell whether a stage's terms are too many and too large for a stream to hold them all."""
    reduction = stage.reduction
    return bool(reduction and reduction.terms > LONG and weight_of(stage) > bundle_limit(budget))


def in_streaming_order(wanted: Incoming, stage: Stage, rank: int, budget: int) -> Incoming:
    """Order many terms as a stream would add them, so that every transport gives the same bits."""
    if not is_added_as_it_comes(stage, budget):
        return wanted
    return wanted._replace(terms=tuple(wanted.terms[k] for k in order_of_arrival(wanted, rank)))


@functools.lru_cache(maxsize=256)
def _part(shape: Shape, number: int, count: int) -> list[tuple[Point, Shape]]:
    """Return the boxes of one of so many runs, of nearly equal length, that make up a box."""
    size = math.prod(shape)
    step = ALIGN if size // count >= _LARGE_PART else 1
    start, stop = (k * size // count // step * step for k in (number, number + 1))
    return run_of(shape, start, size if number == count - 1 else stop)


class _Draft:
    """One round's pieces, each with a key by which both ends put it in its place in a message."""

    def __init__(self, way: Way, number: int, count: int) -> None:
        self._way, self._number, self._count = way, number, count
        self._sends: dict[int, list[tuple[Any, Piece]]] = defaultdict(list)
        self._receives: dict[int, list[tuple[Any, Piece]]] = defaultdict(list)
        self._own: list[tuple[Any, Region]] = []
        self._copies: list[Copy] = []
        self._reductions: list[tuple[Any, Region, list[int | Region], Any]] = []

    def send(self, transfer: Outgoing, key: Any, stage: Stage, arrays: list[int]) -> None:
        for at, shape in _part(transfer.shape, self._number, self._count):
            piece = Piece(region_at(transfer.source, arrays, shape, at), shape, stage.dtype)
            self._sends[transfer.peer].append(((key, at), piece))

    def obtain(self, wanted: Incoming, key: Any, stage: Stage, arrays: list[int]) -> None:
        if self._number == 0 and not stage.reduction and isinstance(own := wanted.terms[0], Patch):
            copy = Copy(*(region_at(patch, arrays, wanted.shape) for patch in (wanted.target, own)))
            if copy.target != copy.source:  # the root of a broadcast may be read-only
                self._copies.append(copy)
        for at, shape in _part(wanted.shape, self._number, self._count):
            target = region_at(wanted.target, arrays, shape, at)
            piece = Piece(None if stage.reduction else target, shape, stage.dtype)
            terms: list[int | Region] = []
            for term in wanted.terms:
                if isinstance(term, Patch):
                    terms.append(region_at(term, arrays, shape, at))
                else:
                    terms.append(term)
                    self._receives[term].append(((key, at), piece))
            if stage.reduction:
                self._reductions.append(((key, at), target, terms, stage.reduction))
            elif isinstance(terms[0], Region):
                self._own.append(((key, at), target))

    def finish(self, rank: int) -> Round:
        now = Round(self._way, barrier=self._number == 0)
        self._add_sends(now, rank)
        # On a GPU copies thus share the launch of the packing; an all-gather finds them in place.
        (now.before if self._way.in_step else now.meanwhile).extend(self._copies)
        spans: dict[Any, Span] = {}
        for peer, keyed in self._receives.items():
            keyed.sort(key=itemgetter(0))
            placed = now.add_receive(peer, [piece for _, piece in keyed])
            spans.update({(peer, key): span for (key, _), span in zip(keyed, placed, strict=True)})
        for key, target, terms, reduction in self._reductions:
            operands = [spans[term, key] if isinstance(term, int) else term for term in terms]
            now.afterwards.append(Reduce(target, operands, reduction))
        if self._way.pattern and self._way.pattern.kind == ALL_GATHER and now.sends:
            copied = [target for _, target in sorted(self._own, key=itemgetter(0))]
            now.own = copied or now.sends[0].regions
        return now

    def _add_sends(self, now: Round, rank: int) -> None:
        """Start with the next rank, so that not all send to the same one first."""
        packed: dict[bool, tuple[list[Piece], int]] = {}  # the last message, by its buffer
        for peer in sorted(self._sends, key=lambda peer: (peer < rank, peer)):
            pieces = [piece for _, piece in sorted(self._sends[peer], key=itemgetter(0))]
            is_near = peer in self._way.near
            same, index = packed.get(is_near, ([], 0))
            if self._way.in_step and pieces == same:  # packed once, and read by several
                now.sends.append(now.sends[index]._replace(peer=peer))
            else:
                packed[is_near] = pieces, len(now.sends)
                now.add_send(peer, pieces)

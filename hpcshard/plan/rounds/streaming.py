"""Streaming a large stage on the host, in pieces that fit the cache.

Every rank sorts its pieces by a `_Place` that both ends compute, and takes them in that order.
So the job's first unfinished piece is always posted at both ends: no deadlock.
"""

import functools
import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from ...layout.dtypes import DType, accumulator
from ...layout.values import Shape
from ..boxes import block_shape, blocks
from ..steps import (
    LONG,
    Copy,
    Incoming,
    Name,
    Outgoing,
    Patch,
    Reduce,
    Reduction,
    Region,
    Span,
    Stage,
    bytes_of,
    region,
    region_at,
)
from .batches import MOST_OPEN, RING
from .round import Piece, Round, Way

PIECE_BYTES = 1 << 20
LARGEST_ROUND = 1 << 28


class _Place(NamedTuple):
    """Where a piece comes in the order of the whole job."""

    turn: Any
    number: int
    """Which piece of its box it is."""
    partner: int
    """Pieces that are equal up to here always share a round, if they fit."""
    rest: tuple[Any, ...]


class _Step(NamedTuple):
    """A region to send ``to`` a peer, or to obtain from ``terms``: peers and own regions."""

    shape: Shape
    region: Region
    terms: Sequence[int | Region] = ()
    reduction: Reduction | None = None
    to: int | None = None


def order_of_arrival(wanted: Incoming, rank: int) -> list[int]:
    """Order the terms of a long reduction: a rank's own, then those of the ranks before it."""
    senders = _senders(wanted, rank)
    return sorted(range(len(senders)), key=lambda k: (rank - senders[k]) % RING)


class Stream:
    """One rank's part in a large stage. ``new_scratch`` gives an array for a running total."""

    def __init__(
        self,
        stage: Stage,
        arrays: list[int],
        rank: int,
        way: Way,
        budget: int,
        new_scratch: Callable[[Shape, DType], int],
    ) -> None:
        self._stage, self._arrays, self._rank, self._way = stage, arrays, rank, way
        self._room = min(budget // 4, LARGEST_ROUND)
        self._total_array = functools.cache(
            lambda shape: new_scratch(shape, accumulator(stage.dtype))
        )
        reduction = stage.reduction
        self._holds_all_terms = reduction is not None and reduction.terms <= LONG
        if reduction is None:
            # What is neither packed nor reduced gains nothing from the cache; MPI likes it large.
            self._piece_bytes = self._room if way.whole else PIECE_BYTES
            at_once, itemsize = 2, stage.dtype.itemsize
        else:
            self._piece_bytes = PIECE_BYTES
            at_once = 2 * reduction.terms if self._holds_all_terms else 4
            itemsize = accumulator(stage.dtype).itemsize
        self._most = min(self._piece_bytes, self._room // at_once) // itemsize

    def __iter__(self) -> Iterator[Round]:
        """Make the rounds, one by one."""
        outgoing, incoming = self._stage.transfers(self._rank)
        transfers = [*map(self._sending, outgoing), *map(self._obtaining, incoming)]
        return self._deal(heapq.merge(*transfers, key=itemgetter(0)))

    def _place(self, name: Name, number: int, sender: int, receiver: int) -> _Place:
        if self._holds_all_terms:  # so all terms of a piece have to be together at the receiver
            return _Place(name[0], number, receiver, (name, sender))
        distance = (receiver - sender) % RING  # so that each rank has another first peer
        return _Place(name[0], number, distance, (sender, name))

    def _deal(self, steps: Iterable[tuple[_Place, _Step]]) -> Iterator[Round]:
        """Give each piece number a round. One that has enough bytes takes no further peers."""
        dtype = self._stage.dtype
        enough = self._room if self._stage.reduction else 2 * self._piece_bytes
        now, last = Round(self._way, barrier=True), None
        for place, step in steps:
            messages = sum(isinstance(term, int) for term in step.terms) + (step.to is not None)
            if last is not None and (
                (place.turn, place.number) != (last.turn, last.number)
                or now.nbytes + messages * bytes_of(step.shape, dtype) > self._room
                or len(now.sends) + len(now.receives) + messages > MOST_OPEN
                or (place.partner != last.partner and now.nbytes >= enough)
            ):
                yield now
                now = Round(self._way)
            _add_step(now, step, dtype)
            last = place
        if last is not None:
            yield now

    def _sending(self, transfer: Outgoing) -> Iterator[tuple[_Place, _Step]]:
        name, shape, source, peer = transfer
        for number, (at, extent) in enumerate(blocks(shape, block_shape(shape, self._most))):
            step = _Step(extent, region_at(source, self._arrays, extent, at), to=peer)
            yield self._place(name, number, self._rank, peer), step

    def _obtaining(self, wanted: Incoming) -> Iterator[tuple[_Place, _Step]]:
        reduction, arrays, rank = self._stage.reduction, self._arrays, self._rank
        block, senders = block_shape(wanted.shape, self._most), _senders(wanted, rank)
        has_total = reduction is not None and not self._holds_all_terms
        arrival = order_of_arrival(wanted, rank) if has_total else []
        for number, (at, extent) in enumerate(blocks(wanted.shape, block)):
            target = region_at(wanted.target, arrays, extent, at)
            terms = [
                region_at(t, arrays, extent, at) if isinstance(t, Patch) else t
                for t in wanted.terms
            ]
            if reduction is None or not has_total:
                place = self._place(wanted.name, number, senders[0], rank)
                yield place, _Step(extent, target, terms, reduction)
                continue
            total = region(self._total_array(block), (0,) * len(extent), extent)
            undivided = reduction._replace(divisor=1)
            for k in arrival:
                operands = [terms[k]] if k == arrival[0] else [total, terms[k]]
                into, how = (target, reduction) if k == arrival[-1] else (total, undivided)
                place = self._place(wanted.name, number, senders[k], rank)
                yield place, _Step(extent, into, operands, how)


def _senders(wanted: Incoming, rank: int) -> list[int]:
    return [rank if isinstance(term, Patch) else term for term in wanted.terms]


def _add_step(now: Round, step: _Step, dtype: DType) -> None:
    """Add a piece to a round, with a message of its own for each peer."""
    if step.to is not None:
        now.add_send(step.to, [Piece(step.region, step.shape, dtype)])
    elif step.reduction is not None:
        term = [Piece(None, step.shape, dtype)]
        operands: list[Region | Span] = [
            now.add_receive(source, term)[0] if isinstance(source, int) else source
            for source in step.terms
        ]
        now.afterwards.append(Reduce(step.region, operands, step.reduction))
    elif isinstance(source := step.terms[0], int):
        now.add_receive(source, [Piece(step.region, step.shape, dtype)])
    elif source != step.region:
        now.meanwhile.append(Copy(step.region, source))

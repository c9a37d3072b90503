"""Cutting one rank's transfers into rounds that fit a memory budget.

The budget has four equal parts: the buffers of the two rounds that overlap, scratch arrays, and
the temporaries of a reduction.

Small stages are bundled: one round, with one message per peer. Large ones are streamed, in pieces
that fit the cache. Every rank sorts its pieces by a key that both ends compute, and takes them in
that order. So the job's lowest unfinished piece is always posted at both ends: no deadlock.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from operator import add, itemgetter
from typing import Any, NamedTuple

from ..layout.dtypes import DType, accumulator
from ..layout.values import Shape
from .boxes import Point, block_shape, blocks
from .moves import LONG
from .steps import (
    Copy,
    Fill,
    Incoming,
    Message,
    Patch,
    Reduce,
    Reduction,
    Region,
    Round,
    Route,
    Schedule,
    Span,
    Stage,
    region,
)

DEFAULT_BUDGET = 64 << 20
HOST_PIECE = 1 << 20
DEVICE_PIECE = 4 << 20  # each round costs a GPU one synchronisation

_LARGEST_BUNDLE = 2 << 20
_LARGEST_ROUND = 1 << 28
_ALIGN = 16
_RING = 1 << 32  # any number above all ranks


class Leg(NamedTuple):
    """A route, and which of the call's arrays each of its arrays is."""

    route: Route
    arrays: Sequence[int]


def bundle_limit(budget: int) -> int:
    """Return the most bytes that a bundled round may need."""
    return min(budget // 4, _LARGEST_BUNDLE)


def weight_of(stage: Stage) -> int:
    """Bound the bytes that any rank needs to run a stage in one round."""
    sent, wanted = stage.traffic
    if stage.reduction is None:
        return (sent + wanted) * stage.dtype.itemsize
    return (sent + wanted * stage.reduction.terms) * accumulator(stage.dtype).itemsize


def schedule_of(
    legs: Sequence[Leg], rank: int, ranks: int, budget: int, piece_bytes: int = HOST_PIECE
) -> Schedule:
    """Schedule independent routes for one of so many ranks. Small routes share messages."""
    builder = _Builder(
        rank, budget, piece_bytes, 1 + max((max(leg.arrays) for leg in legs), default=-1)
    )
    for batch in _batches(legs, bundle_limit(budget), 2 * _ALIGN * ranks):
        builder.add(batch)
    rounds = builder.rounds
    return Schedule(
        rounds,
        builder.arrays,
        builder.scratch,
        round_bytes=_aligned(max((r.nbytes for r in rounds), default=0)),
        scratch_bytes=max(
            (s.offset + _nbytes(s.shape, s.dtype) for s in builder.scratch), default=0
        ),
        opening_bytes=builder.opening_bytes,
    )


def _batches(legs: Sequence[Leg], limit: int, padding: int) -> Iterator[list[Leg]]:
    """Group consecutive routes that fit into one round together."""
    batch: list[Leg] = []
    total = padding
    for leg in legs:
        weight = max(map(weight_of, leg.route.stages), default=0)
        weight += sum(_aligned(_nbytes(*array)) for array in leg.route.scratch)
        if batch and total + weight > limit:
            yield batch
            batch, total = [], padding
        batch.append(leg)
        total += weight
    if batch:
        yield batch


class _Builder:
    def __init__(self, rank: int, budget: int, piece_bytes: int, arrays: int) -> None:
        self.rank, self.budget, self.piece_bytes, self.arrays = rank, budget, piece_bytes, arrays
        self.room = min(budget // 4, _LARGEST_ROUND)
        self.rounds: list[Round] = []
        self.scratch: list[Span] = []
        self.scratch_used = 0
        self.opening_bytes: int | None = None
        self.at_start = True

    def add(self, batch: list[Leg]) -> None:
        self.scratch_used = 0
        # A route's scratch arrays are -1, -2, ...: the end of its list, backwards.
        ids = [[*leg.arrays, *[self._keep(*a) for a in leg.route.scratch][::-1]] for leg in batch]
        self._local(
            [(leg.route.begin, a) for leg, a in zip(batch, ids, strict=True) if leg.route.begin]
        )
        for depth in range(max(len(leg.route.stages) for leg in batch)):
            stages = [
                (leg.route.stages[depth], arrays)
                for leg, arrays in zip(batch, ids, strict=True)
                if depth < len(leg.route.stages)
            ]
            if len(stages) > 1 or weight_of(stages[0][0]) <= bundle_limit(self.budget):
                self._bundle(stages)
            else:
                self._stream(*stages[0])
            self.at_start = False
        self._local([(leg.route.finish, arrays) for leg, arrays in zip(batch, ids, strict=True)])

    def _local(self, work: list[tuple[Callable[[int], list[Copy | Fill]], list[int]]]) -> None:
        """Add a round without messages."""
        now = Round(barrier=True)
        for ops, ids in work:
            for op in ops(self.rank):
                op = op._replace(target=op.target._replace(array=ids[op.target.array]))
                if isinstance(op, Copy):
                    op = op._replace(source=op.source._replace(array=ids[op.source.array]))
                now.meanwhile.append(op)
        if now.meanwhile:
            self.rounds.append(now)
        self.at_start = self.at_start and not work

    def _keep(self, shape: Shape, dtype: DType) -> int:
        """Add a scratch array that lasts as long as the batch."""
        self.scratch.append(Span(self.scratch_used, shape, dtype))
        self.scratch_used += _aligned(_nbytes(shape, dtype))
        return self.arrays + len(self.scratch) - 1

    def _bundle(self, stages: list[tuple[Stage, list[int]]]) -> None:
        if self.at_start:
            self.opening_bytes = sum(s.traffic[1] * s.dtype.itemsize for s, _ in stages)
        now = Round(barrier=True)
        self.rounds.append(now)
        sends: dict[int, list[Any]] = defaultdict(list)
        receives: dict[int, list[Any]] = defaultdict(list)
        reductions = []
        for number, (stage, ids) in enumerate(stages):
            outgoing, incoming = stage.transfers(self.rank)
            order = -stage.dtype.itemsize, number  # wide values first: all are aligned, no gaps
            for name, shape, source, peer in outgoing:
                piece = _region(source, ids, shape), shape, stage.dtype
                sends[peer].append(((order, name), piece))
            for name, shape, patch, terms in incoming:
                target, key = _region(patch, ids, shape), (order, name)
                found = [_region(t, ids, shape) if isinstance(t, Patch) else t for t in terms]
                if stage.reduction:
                    reductions.append((target, key, found, stage.reduction))
                for term in found:
                    if isinstance(term, int):
                        piece_ = None if stage.reduction else target, shape, stage.dtype
                        receives[term].append((key, piece_))
                    elif not stage.reduction:
                        now.meanwhile.append(Copy(target, term))
        for peer in sorted(sends, key=lambda peer: (peer - self.rank) % _RING):
            pieces = [piece for _, piece in sorted(sends[peer], key=itemgetter(0))]
            now.sends.append(_message(now, peer, pieces))
        spans: dict[Any, Span] = {}
        for peer, keyed in receives.items():
            keyed.sort(key=itemgetter(0))
            message = _message(now, peer, [piece for _, piece in keyed])
            now.receives.append(message)
            spans.update(
                {(peer, k): s for (k, _), (_, s) in zip(keyed, message.pieces, strict=True)}
            )
        for target, key, found, reduction in reductions:
            operands = [spans[term, key] if isinstance(term, int) else term for term in found]
            now.afterwards.append(Reduce(target, operands, reduction))

    def _stream(self, stage: Stage, ids: list[int]) -> None:
        reduction, dtype = stage.reduction, stage.dtype
        short = reduction is not None and reduction.terms <= LONG
        together = 2 * reduction.terms if reduction and short else 2 + 2 * bool(reduction)
        itemsize = (accumulator(dtype) if reduction else dtype).itemsize
        # What is neither packed nor reduced gains nothing from the cache, and MPI likes it large.
        as_it_is = reduction is None and self.piece_bytes == HOST_PIECE and stage.contiguous
        piece_bytes = self.room if as_it_is else self.piece_bytes
        most = min(piece_bytes, self.room // together) // itemsize
        outgoing, incoming = stage.transfers(self.rank)

        def key(name: Any, number: int, sender: int, receiver: int) -> Any:
            if short:  # all terms of a piece are next to each other at the receiver
                return name[0], number, receiver, name, sender
            return name[0], number, (receiver - sender) % _RING, sender, name

        pieces: list[tuple[Any, _Piece]] = []
        for name, shape, source, peer in outgoing:
            for number, (at, extent) in enumerate(blocks(shape, block_shape(shape, most))):
                piece = _Piece(extent, _region(source, ids, extent, at), to=peer)
                pieces.append((key(name, number, self.rank, peer), piece))
        for transfer in incoming:
            for number, sender, piece in self._cut(transfer, ids, most, reduction):
                pieces.append((key(transfer.name, number, sender, self.rank), piece))
        pieces.sort(key=itemgetter(0))
        self._add_rounds(pieces, dtype, self.room if reduction else 2 * piece_bytes)

    def _add_rounds(self, pieces: list[tuple[Any, _Piece]], dtype: DType, enough: int) -> None:
        """Give each piece number a round. One with ``enough`` bytes takes no further peers."""
        last: tuple[Any, ...] = ()
        for order, piece in pieces:
            messages = sum(isinstance(term, int) for term in piece.terms) + (piece.to is not None)
            if (
                order[:2] != last[:2]
                or self.rounds[-1].nbytes + messages * _nbytes(piece.shape, dtype) > self.room
                or (order[2] != last[2] and self.rounds[-1].nbytes >= enough)
            ):
                self.rounds.append(Round(barrier=not last))
            _place(self.rounds[-1], piece, dtype)
            last = order

    def _cut(
        self, transfer: Incoming, ids: list[int], most: int, reduction: Reduction | None
    ) -> Iterator[tuple[int, int, _Piece]]:
        """Yield the pieces of a box to obtain, each with its number and the sender it sorts by."""
        block = block_shape(transfer.shape, most)
        senders = [self.rank if isinstance(term, Patch) else term for term in transfer.terms]
        if reduction is not None and reduction.terms > LONG:
            used = self.scratch_used
            total_array = self._keep(block, accumulator(reduction.dtype))
            self.scratch_used = used
            arrival = sorted(range(len(senders)), key=lambda k: (self.rank - senders[k]) % _RING)
            step = reduction._replace(divisor=1)
        for number, (at, extent) in enumerate(blocks(transfer.shape, block)):
            target = _region(transfer.target, ids, extent, at)
            terms = [
                _region(t, ids, extent, at) if isinstance(t, Patch) else t for t in transfer.terms
            ]
            if reduction is None or reduction.terms <= LONG:
                yield number, senders[0], _Piece(extent, target, terms, reduction)
                continue
            total = region(total_array, (0,) * len(extent), extent)
            for k in arrival:
                operands = [terms[k]] if k == arrival[0] else [total, terms[k]]
                into, how = (target, reduction) if k == arrival[-1] else (total, step)
                yield number, senders[k], _Piece(extent, into, operands, how)


class _Piece(NamedTuple):
    """A region to send ``to`` a peer, or to obtain from ``terms``: peers and own regions."""

    shape: Shape
    region: Region
    terms: Sequence[int | Region] = ()
    reduction: Reduction | None = None
    to: int | None = None


def _place(now: Round, piece: _Piece, dtype: DType) -> None:
    """Add a piece to a round, with a message of its own for each peer."""
    if piece.to is not None:
        now.sends.append(_message(now, piece.to, [(piece.region, piece.shape, dtype)]))
    elif piece.reduction is not None:
        operands: list[Region | Span] = []
        for term in piece.terms:
            if isinstance(term, int):
                now.receives.append(_message(now, term, [(None, piece.shape, dtype)]))
            operands.append(now.receives[-1].pieces[0][1] if isinstance(term, int) else term)
        now.afterwards.append(Reduce(piece.region, operands, piece.reduction))
    elif isinstance(source := piece.terms[0], int):
        now.receives.append(_message(now, source, [(piece.region, piece.shape, dtype)]))
    else:
        now.meanwhile.append(Copy(piece.region, source))


def _message(now: Round, peer: int, pieces: list[tuple[Region | None, Shape, DType]]) -> Message:
    """Make room for a message at the end of a round's buffer."""
    start = at = _aligned(now.nbytes, pieces[0][2].itemsize)
    placed = []
    for place, shape, dtype in pieces:
        placed.append((place, Span(at, shape, dtype)))
        at += _nbytes(shape, dtype)
    now.nbytes = at
    return Message(peer, start, at - start, placed)


def _region(patch: Patch, ids: list[int], shape: Shape, at: Point | None = None) -> Region:
    start = patch.start if at is None else tuple(map(add, patch.start, at))
    return region(ids[patch.array], start, shape)


def _nbytes(shape: Shape, dtype: DType) -> int:
    return math.prod(shape) * dtype.itemsize


def _aligned(nbytes: int, to: int = _ALIGN) -> int:
    return -(-nbytes // to) * to

"""The one rule: each wanted box is the reduction of the held boxes that intersect it."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import add, sub
from typing import Any

import numpy as np

from ..layout.dtypes import DType
from ..layout.layout import Ints
from .boxes import Corners, rank_among_equals, subtract
from .cyclic.crossing import Crossing
from .senders import Senders
from .steps import ALL_TO_ALL, LONG, Incoming, Name, Outgoing, Patch, Pattern, Reduction
from .tables import Table


@dataclass(frozen=True)
class Move:
    """A stage that turns one table into another. ``wanted`` has one rank in each row."""

    held: Table
    wanted: Table
    dtype: DType
    reduction: Reduction | None = None
    copies: int | None = 1
    """At most so many wanted boxes cover an element; None if that is not known."""
    nodes: Ints | None = None
    """The node of each rank."""
    had: Sequence[Table] = ()
    """What ranks have already, and so are not sent."""
    pattern: Pattern | None = None
    _last: list[Any] = field(default_factory=list, init=False, repr=False)
    _last_crossing: list[Any] = field(default_factory=list, init=False, repr=False)

    @functools.cached_property
    def crosses(self) -> bool:
        """Whether the tables are dealt in different ways, so that boxes do not compare."""
        return self.held.cycles != self.wanted.cycles

    @functools.cached_property
    def traffic(self) -> tuple[int, int]:
        """Upper bounds on the elements that a rank sends in all, and that it gets from one peer."""
        sent = int(self.wanted.volumes.sum(dtype=float))
        if self.copies is not None:
            sent = min(sent, self.held.heaviest * self.copies)
        return sent, self.wanted.heaviest

    @functools.cached_property
    def load(self) -> tuple[int, int]:
        """Upper bounds on the elements that a rank packs, and that it gets from all its peers."""
        held, wanted, terms = self.held, self.wanted, self.held.terms
        packed, received = self.traffic[0], wanted.heaviest * terms
        if not (len(held) and len(wanted)):
            return 0, 0
        simple = held.one_row_each and wanted.one_row_each and held.ranks.min() >= 0
        if simple and held.replicas == 1 and self.copies is not None and not self.crosses:
            own = self._own_volumes()
            leaving = held.volumes[:, None, None] * self.copies - own[held.ranks]
            packed = min(packed, int(leaving.max()))
            received = int((wanted.volumes * terms - own[wanted.ranks.ravel()]).max())
        if (
            self.pattern and self.pattern.kind != ALL_TO_ALL
        ):  # all peers get the same, which is packed once
            packed = min(held.heaviest, wanted.heaviest)
        return packed, received

    @functools.cached_property
    def surely_contiguous(self) -> bool:
        """Whether, in C-contiguous arrays, each message is one run of memory at both ends."""
        held, wanted = self.held, self.wanted
        if not self.contiguous or held.replicas > 1 or any(had is not held for had in self.had):
            return False
        row = (held.hi - held.lo)[0, 1:]
        return all(
            table.one_row_each
            and not (table.lo + table.shift)[:, 1:].any()
            and not (table.lo[:, 1:] % row).any()
            for table in (held, wanted)
        )

    @functools.cached_property
    def contiguous(self) -> bool:
        """Whether boxes are likely to need no packing: all have the same, whole rows."""
        if self.crosses:
            return False
        rows = [(table.hi - table.lo)[:, 1:] for table in (self.held, self.wanted)]
        return self.copies is not None and all((extents == rows[0][:1]).all() for extents in rows)

    def transfers(self, rank: int) -> tuple[list[Outgoing], list[Incoming]]:
        """List what a rank sends and obtains."""
        if not len(self.wanted):
            return [], []
        if self.crosses:
            crossing = self.crossing(rank)
            return crossing.outgoing, crossing.incoming
        last = self._last[:]  # many tensors of one layout ask the same in a row
        if not last or last[0] != rank:
            last = self._last[:] = [rank, list(self._outgoing(rank)), list(self._incoming(rank))]
        return last[1], last[2]

    def crossing(self, rank: int) -> Crossing:
        """Return a rank's part in a move that `crosses`."""
        last = self._last_crossing[:]
        if not last or last[0] != rank:
            part = Crossing(self.held, self.wanted, self._senders, self._strided_name, rank)
            last = self._last_crossing[:] = [rank, part]
        crossing: Crossing = last[1]
        return crossing

    def _own_volumes(self) -> Ints:
        """Count, by rank, the elements that it both holds and wants. Each has one box at most."""
        held, wanted = self.held, self.wanted
        row_of = np.full(max(held.ranks.max(), wanted.ranks.max()) + 1, -1)
        row_of[held.ranks] = np.arange(len(held))[:, None, None]
        receivers = wanted.ranks.ravel()
        rows = row_of[receivers]
        common = np.minimum(held.hi[rows], wanted.hi) - np.maximum(held.lo[rows], wanted.lo)
        meet = (
            (rows >= 0)
            & (held.kept[rows] == wanted.kept)
            & (held.subgroup[rows] == wanted.subgroup)
        )
        own = np.zeros_like(row_of)
        own[receivers] = np.where(meet, common.clip(0).prod(axis=1), 0)
        return own

    def _outgoing(self, rank: int) -> Iterator[Outgoing]:
        receivers = self.wanted.ranks.ravel()
        for row, term in self.held.rows_of(rank):
            if self.held.replicas == 1:
                rows, lo, hi = self.wanted.meeting(self.held, row)
                served = zip(rows.tolist(), _corners(lo, hi), strict=True)
                requests = list(served)
            else:
                shares = self._senders.shares(row, term, rank, sending=True)
                requests = [(wanted_row, box) for wanted_row, _, box in shares]
            shift = self.held.shift[row].tolist()
            for wanted_row, box in requests:
                peer = int(receivers[wanted_row])
                if peer == rank:
                    continue
                for lo_, hi_ in self._lacking(peer, wanted_row, box)[0]:
                    source = Patch(self.held.array, tuple(map(add, lo_, shift)))
                    name = self._name(wanted_row, row, lo_)
                    yield Outgoing(name, tuple(map(sub, hi_, lo_)), source, peer)

    def _incoming(self, rank: int) -> Iterator[Incoming]:
        for wanted_row, _ in self.wanted.rows_of(rank):
            shift = self.wanted.shift[wanted_row].tolist()
            for row, senders, box in self._offers(wanted_row, rank):
                lacking, at_hand = self._lacking(rank, wanted_row, box)
                parts: list[tuple[Corners, tuple[int | Patch, ...]]] = [*at_hand]
                for part in lacking:
                    terms = [_patch(self.held, row, part) if s == rank else s for s in senders]
                    parts.append((part, tuple(terms)))
                for (lo, hi), sources in parts:
                    target = Patch(self.wanted.array, tuple(map(add, lo, shift)))
                    name = self._name(wanted_row, row, lo)
                    yield Incoming(name, tuple(map(sub, hi, lo)), target, sources)

    def _offers(self, wanted_row: int, rank: int) -> Iterator[tuple[int, list[int], Corners]]:
        """Yield each held row that a wanted row meets, the sender of each term, and the box."""
        rows, lo, hi = self.held.meeting(self.wanted, wanted_row)
        if self.held.replicas > 1 and self._senders.exact:
            for row, box in zip(rows.tolist(), _corners(lo, hi), strict=True):
                if rank in self.held.ranks[row]:
                    yield row, [rank], box
                    continue
                for served, sender, share in self._senders.shares(row, 0, rank, sending=False):
                    if served == wanted_row:
                        yield row, [sender], share
            return
        if self.held.replicas == 1:
            chosen = self.held.ranks[rows, :, 0]
        else:
            chosen = self._senders.scattered(rows, wanted_row)
        for row, senders, box in zip(rows.tolist(), chosen.tolist(), _corners(lo, hi), strict=True):
            yield row, [sender for sender in senders if sender >= 0], box

    def _lacking(
        self, rank: int, wanted_row: int, box: Corners
    ) -> tuple[list[Corners], list[tuple[Corners, tuple[Patch]]]]:
        """Split a box into what a rank lacks, and what it has in an array other than the target."""
        lacking, at_hand = [box], []
        for table, (ranks, rows) in zip(self.had, self._had_by_rank, strict=True):
            first, stop = ranks.searchsorted((rank, rank + 1)).tolist()
            for row in rows[first:stop].tolist():
                if table.kept[row] != self.wanted.kept[wanted_row]:
                    continue
                hole = tuple(table.lo[row].tolist()), tuple(table.hi[row].tolist())
                results = [subtract(part, hole) for part in lacking]
                lacking = [part for rest, _ in results for part in rest]
                if table.array != self.wanted.array:
                    at_hand += [(c, (_patch(table, row, c),)) for _, c in results if c is not None]
        return lacking, at_hand

    def _name(self, wanted_row: int, row: int, lo: tuple[int, ...]) -> Name:
        if self.held.terms <= LONG:
            return 0, wanted_row, row, lo
        # A rank has one running total, so its boxes take turns; ranks start at different ones.
        turn = (row - wanted_row) % len(self.held), int(self._ordinals[wanted_row])
        return turn, wanted_row, row, lo

    def _strided_name(self, wanted_row: int, row: int, number: int) -> Name:
        turn, *rest = self._name(wanted_row, row, (number,))
        return (*turn, number) if self.held.terms > LONG else turn, *rest

    @functools.cached_property
    def _senders(self) -> Senders:
        return Senders(self.held, self.wanted, self.nodes, self.dtype.itemsize)

    @functools.cached_property
    def _ordinals(self) -> Ints:
        return rank_among_equals(self.wanted.ranks.ravel())[0]

    @functools.cached_property
    def _had_by_rank(self) -> list[tuple[Ints, Ints]]:
        orders = [np.argsort(table.ranks.ravel(), kind="stable") for table in self.had]
        pairs = zip(self.had, orders, strict=True)
        return [(table.ranks.ravel()[order], order // table.replicas) for table, order in pairs]


def _corners(lo: Ints, hi: Ints) -> Iterator[Corners]:
    return zip(map(tuple, lo.tolist()), map(tuple, hi.tolist()), strict=True)


def _patch(table: Table, row: int, box: Corners) -> Patch:
    return Patch(table.array, tuple(map(add, box[0], table.shift[row].tolist())))

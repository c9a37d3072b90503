"""The one rule: each wanted box is the reduction of the held boxes that intersect it."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import add, sub
from typing import Any

import numpy as np

from ..layout.dtypes import DType
from ..layout.layout import Ints
from .boxes import Corners, subtract
from .cyclic.crossing import Crossing
from .loads import loads_of
from .regions import Reduction, Region
from .senders import Senders
from .stages import ALL_TO_ALL, Incoming, Outgoing, Pattern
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
    concurrent: bool = False
    first_term: int | None = None
    """An array that has one more term of each wanted box, in the same place as the target."""
    _last: list[Any] = field(default_factory=list, init=False, repr=False)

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
        held, wanted = self.held, self.wanted
        if not (len(held) and len(wanted)):
            return 0, 0
        packed, received = self.traffic[0], wanted.heaviest * held.terms
        if self.copies is not None:
            sent, received = loads_of(held, wanted, self.copies)
            packed = min(packed, sent)
        if self.pattern and self.pattern.kind != ALL_TO_ALL:  # all peers get the same bytes
            packed = min(packed, held.heaviest, wanted.heaviest)
        return packed, received

    @functools.cached_property
    def per_pair(self) -> tuple[int, int]:
        """Upper bounds on the elements and the reduced boxes that go from one rank to another."""
        held, wanted = self.held, self.wanted
        if not (len(held) and len(wanted)):
            return 0, 0
        boxes = held.most_rows * wanted.most_rows
        largest = np.minimum(*((table.hi - table.lo).max(axis=0) for table in (held, wanted)))
        elements = min(boxes * math.prod(largest.tolist()), wanted.heaviest)
        return elements, boxes if self.reduction else 1

    @functools.cached_property
    def contiguous(self) -> bool:
        """Whether, in C-contiguous arrays, each message is one run of memory at both ends."""
        held, wanted = self.held, self.wanted
        if self.crosses or self.copies is None or held.replicas > 1:
            return False
        row = (held.hi - held.lo)[0, 1:]
        return (
            all(had is held for had in self.had)
            and all(
                table.one_row_each
                and table.array >= 0  # a scratch array may have longer rows than its boxes
                and ((table.hi - table.lo)[:, 1:] == row).all()
                and not (table.lo + table.shift)[:, 1:].any()
                and not (table.lo[:, 1:] % row).any()
                for table in (held, wanted)
            )
        )

    def stays_within(self, nodes: Ints) -> bool:
        """Tell whether all rows that can meet have their ranks on one node."""
        tables = self.held, self.wanted
        ranks = np.concatenate([table.ranks.ravel() for table in tables])
        kept, subgroup = (
            np.concatenate([np.repeat(getattr(t, name), t.terms * t.replicas) for t in tables])
            for name in ("kept", "subgroup")
        )
        placed = np.stack([nodes[ranks], subgroup, kept])[:, ranks >= 0]
        changes = np.diff(placed[:, np.lexsort(placed)], axis=1) != 0
        return not (changes[0] & ~changes[1] & ~changes[2]).any()

    def transfers(self, rank: int) -> tuple[list[Outgoing], list[Incoming]]:
        """List what a rank sends and obtains."""
        if not len(self.wanted):
            return [], []
        last = self._last[:]  # many tensors of one layout ask the same in a row
        if not last or last[0] != rank:
            if self.crosses:
                crossing = Crossing(self.held, self.wanted, self._senders, rank)
                last = [rank, list(crossing.outgoing()), list(crossing.incoming())]
            else:
                last = [rank, list(self._outgoing(rank)), list(self._incoming(rank))]
            self._last[:] = last
        return last[1], last[2]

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
            for wanted_row, box in requests:
                peer = int(receivers[wanted_row])
                if peer != rank:
                    for part in self._lacking(peer, wanted_row, box)[0]:
                        yield Outgoing(
                            (wanted_row, row, part[0]), _region(self.held, row, part), peer
                        )

    def _incoming(self, rank: int) -> Iterator[Incoming]:
        for wanted_row, _ in self.wanted.rows_of(rank):
            for row, senders, box in self._offers(wanted_row, rank):
                lacking, at_hand = self._lacking(rank, wanted_row, box)
                parts: list[tuple[Corners, tuple[int | Region, ...]]] = [*at_hand]
                for part in lacking:
                    terms = [_region(self.held, row, part) if s == rank else s for s in senders]
                    parts.append((part, tuple(terms)))
                for part, sources in parts:
                    target = _region(self.wanted, wanted_row, part)
                    if self.first_term is not None:
                        sources = target._replace(buffer=self.first_term), *sources
                    yield Incoming((wanted_row, row, part[0]), target, sources)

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
    ) -> tuple[list[Corners], list[tuple[Corners, tuple[Region]]]]:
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
                    at_hand += [(c, (_region(table, row, c),)) for _, c in results if c is not None]
        return lacking, at_hand

    @functools.cached_property
    def _senders(self) -> Senders:
        return Senders(self.held, self.wanted, self.nodes, self.dtype.itemsize)

    @functools.cached_property
    def _had_by_rank(self) -> list[tuple[Ints, Ints]]:
        orders = [np.argsort(table.ranks.ravel(), kind="stable") for table in self.had]
        pairs = zip(self.had, orders, strict=True)
        return [(table.ranks.ravel()[order], order // table.replicas) for table, order in pairs]


def _corners(lo: Ints, hi: Ints) -> Iterator[Corners]:
    return zip(map(tuple, lo.tolist()), map(tuple, hi.tolist()), strict=True)


def _region(table: Table, row: int, box: Corners) -> Region:
    lo, hi = box
    return Region(
        table.array, tuple(map(add, lo, table.shift[row].tolist())), tuple(map(sub, hi, lo))
    )

"""One rank's transfers between two tables whose axes are dealt in different ways."""

from collections.abc import Callable, Iterator

import numpy as np

from ...layout.cuts import Cycle, Ints
from ..senders import Senders
from ..steps import Incoming, Name, Outgoing, Patch
from ..tables import OUTPUT, Table
from .runs import Run, common_runs, may_meet, strand_of, undealt
from .strided import Repeats, Strided, multiplied


class Crossing:
    """A rank's part in a move from a route's input to its output.

    Args:
        name: Names a transfer by its wanted row, its held row and its number among theirs.
    """

    def __init__(
        self,
        held: Table,
        wanted: Table,
        senders: Senders,
        name: Callable[[int, int, int], Name],
        rank: int,
    ) -> None:
        self._held, self._wanted, self._senders = held, wanted, senders
        self._name, self._rank = name, rank
        self._cycles = _differing_cycles(held, wanted)
        self.views: dict[tuple[int, Repeats], int] = {}
        """The number that each view of the input or the output has among the route's arrays."""
        self.outgoing, self.incoming = list(self._outgoing()), list(self._incoming())

    def _outgoing(self) -> Iterator[Outgoing]:
        held, receivers = self._held, self._wanted.ranks.ravel()
        for row, term in held.rows_of(self._rank):
            rows = self._meeting(self._wanted, held, row)
            for wanted_row in self._senders.served_by(self._rank, row, term, rows).tolist():
                peer = int(receivers[wanted_row])
                for name, source, _ in self._boxes(row, wanted_row):
                    yield Outgoing(name, source.shape, self._patch(held.array, source), peer)

    def _incoming(self) -> Iterator[Incoming]:
        held, wanted, rank = self._held, self._wanted, self._rank
        for wanted_row, _ in wanted.rows_of(rank):
            rows = self._meeting(held, wanted, wanted_row)
            chosen = self._senders.scattered(rows, wanted_row)
            for row, senders in zip(rows.tolist(), chosen.tolist(), strict=True):
                for name, source, target in self._boxes(row, wanted_row):
                    terms = [self._patch(held.array, source) if s == rank else s for s in senders]
                    patch = self._patch(wanted.array, target)
                    yield Incoming(name, target.shape, patch, tuple(terms))

    def _meeting(self, table: Table, other: Table, row: int) -> Ints:
        """Find the rows of a table that may intersect a row of the other."""
        lo, hi = other.lo[row], other.hi[row]
        rows = np.flatnonzero(table.kept == other.kept[row])
        for axis in range(len(lo)):
            starts, stops = table.lo[rows, axis], table.hi[rows, axis]
            if axis in self._cycles:
                theirs, own = self._cycles[axis][:: 1 if table is self._held else -1]
                strands = strand_of(theirs, starts, stops), strand_of(own, lo[axis], hi[axis])
                rows = rows[may_meet(*strands)]
            else:
                rows = rows[(starts < hi[axis]) & (stops > lo[axis])]
        return rows

    def _boxes(self, row: int, wanted_row: int) -> Iterator[tuple[Name, Strided, Strided]]:
        """Yield what two rows have in common, as it lies in the sender's and receiver's array."""
        by_axis = []
        pairs = zip(_ranges(self._held, row), _ranges(self._wanted, wanted_row), strict=True)
        for axis, ((lo, hi, shift), (wanted_lo, wanted_hi, wanted_shift)) in enumerate(pairs):
            if axis in self._cycles:
                old, new = self._cycles[axis]
                runs = common_runs(old, lo, hi, new, wanted_lo, wanted_hi)
            else:
                start = max(lo, wanted_lo)
                run = Run(start, min(hi, wanted_hi) - start)
                runs = [(run, run)]
            by_axis.append([(a.shifted(shift), b.shifted(wanted_shift)) for a, b in runs])
        for number, (source, target) in enumerate(multiplied(by_axis)):
            yield self._name(wanted_row, row, number), source, target

    def _patch(self, array: int, box: Strided) -> Patch:
        if any(box.repeats):
            array = self.views.setdefault((array, box.repeats), OUTPUT + 1 + len(self.views))
        return Patch(array, box.start)


def _differing_cycles(held: Table, wanted: Table) -> dict[int, tuple[Cycle, Cycle]]:
    """Give the held and the wanted cycle of each axis on which the two have different places."""
    pairs = {}
    for axis, cycle in (held.cycles | wanted.cycles).items():
        old, new = (table.cycles.get(axis, undealt(cycle.length)) for table in (held, wanted))
        if old != new:
            pairs[axis] = old, new
    return pairs


def _ranges(table: Table, row: int) -> Iterator[tuple[int, int, int]]:
    fields = table.lo[row].tolist(), table.hi[row].tolist(), table.shift[row].tolist()
    return zip(*fields, strict=True)

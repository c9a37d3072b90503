"""One rank's transfers between two tables whose axes are dealt in different ways."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...layout.cuts import Cycle, Ints
from ..senders import Senders
from ..stages import Incoming, Name, Outgoing
from ..tables import Table
from .runs import Run, RunPair, common_runs, may_meet, strand_of, undealt
from .strided import strided


class _Range(NamedTuple):
    """One axis of a row of a table."""

    lo: int
    hi: int
    shift: int


class Crossing:
    """A rank's part in a move from a route's input to its output."""

    def __init__(self, held: Table, wanted: Table, senders: Senders, rank: int) -> None:
        self._held, self._wanted, self._senders, self._rank = held, wanted, senders, rank
        self._cycles = _differing_cycles(held, wanted)
        self._found: dict[tuple[int, _Range, _Range], list[RunPair]] = {}

    def outgoing(self) -> Iterator[Outgoing]:
        """Yield what the rank sends."""
        held, receivers = self._held, self._wanted.ranks.ravel()
        for row, term in held.rows_of(self._rank):
            rows = self._meeting(self._wanted, held, row)
            for wanted_row in self._senders.served_by(self._rank, row, term, rows).tolist():
                peer = int(receivers[wanted_row])
                for name, runs in self._boxes(row, wanted_row):
                    yield Outgoing(name, strided(held.array, [own for own, _ in runs]), peer)

    def incoming(self) -> Iterator[Incoming]:
        """Yield what the rank obtains."""
        held, wanted, rank = self._held, self._wanted, self._rank
        for wanted_row, _ in wanted.rows_of(rank):
            rows = self._meeting(held, wanted, wanted_row)
            chosen = self._senders.scattered(rows, wanted_row)
            for row, senders in zip(rows.tolist(), chosen.tolist(), strict=True):
                for name, runs in self._boxes(row, wanted_row):
                    target = strided(wanted.array, [own for _, own in runs])
                    terms = list(senders)
                    if rank in senders:
                        terms[senders.index(rank)] = strided(held.array, [own for own, _ in runs])
                    yield Incoming(name, target, tuple(terms))

    def _meeting(self, table: Table, other: Table, row: int) -> Ints:
        """Find the rows of a table that may intersect a row of the other."""
        lo, hi = other.lo[row], other.hi[row]
        rows = np.flatnonzero(table.kept == other.kept[row])
        for axis in range(len(lo)):
            starts, stops = table.lo[rows, axis], table.hi[rows, axis]
            if axis in self._cycles:
                old, new = self._cycles[axis]
                theirs, own = (old, new) if table is self._held else (new, old)
                strands = strand_of(theirs, starts, stops), strand_of(own, lo[axis], hi[axis])
                rows = rows[may_meet(*strands)]
            else:
                rows = rows[(starts < hi[axis]) & (stops > lo[axis])]
        return rows

    def _boxes(self, row: int, wanted_row: int) -> Iterator[tuple[Name, Sequence[RunPair]]]:
        """Yield the boxes that two rows have in common, each as a run along every axis."""
        pairs = zip(_ranges(self._held, row), _ranges(self._wanted, wanted_row), strict=True)
        by_axis = [self._runs(axis, old, new) for axis, (old, new) in enumerate(pairs)]
        for number, runs in enumerate(itertools.product(*by_axis)):
            yield (wanted_row, row, number), runs

    def _runs(self, axis: int, old: _Range, new: _Range) -> list[RunPair]:
        """List what two ranges have in common, as it lies in the sender's and receiver's array."""
        key = axis, old, new
        if key not in self._found:  # all peers in a row of a grid ask the same
            if axis in self._cycles:
                before, after = self._cycles[axis]
                runs = common_runs(before, old.lo, old.hi, after, new.lo, new.hi)
            else:
                start = max(old.lo, new.lo)
                run = Run(start, min(old.hi, new.hi) - start)
                runs = [(run, run)]
            self._found[key] = [(a.shifted(old.shift), b.shifted(new.shift)) for a, b in runs]
        return self._found[key]


def _differing_cycles(held: Table, wanted: Table) -> dict[int, tuple[Cycle, Cycle]]:
    """Give the held and the wanted cycle of each axis on which the two have different places."""
    pairs = {}
    for axis, cycle in (held.cycles | wanted.cycles).items():
        old, new = (table.cycles.get(axis, undealt(cycle.length)) for table in (held, wanted))
        if old != new:
            pairs[axis] = old, new
    return pairs


def _ranges(table: Table, row: int) -> Iterator[_Range]:
    return map(_Range, table.lo[row].tolist(), table.hi[row].tolist(), table.shift[row].tolist())

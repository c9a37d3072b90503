"""What two ranges of one axis have in common, where either may be dealt in blocks."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...layout.cuts import Cycle


class Run(NamedTuple):
    """Consecutive elements, repeated."""

    start: int
    length: int
    repeats: tuple[tuple[int, int], ...] = ()
    """How often, and how far apart; outermost first."""

    def repeated(self, count: int, step: int) -> "Run":
        """Repeat all of the run."""
        return self if count == 1 else self._replace(repeats=((count, step), *self.repeats))

    def shifted(self, by: int) -> "Run":
        """Move the run along its axis."""
        return Run(self.start + by, self.length, self.repeats)


RunPair = tuple[Run, Run]
"""The same elements, as they lie in two arrays."""


class Strand(NamedTuple):
    """The elements of one part of a cycle between two indices. The fields may be arrays."""

    cycle: Cycle
    part: Any
    start: Any
    stop: Any

    def between(self, start: Any, stop: Any) -> Any:
        """Count the part's elements between two indices."""
        return self.cycle.count_below(self.part, stop) - self.cycle.count_below(self.part, start)

    def placed(self, run: Run) -> Run:
        """Translate a run of the strand's elements from indices to places."""
        place = self.cycle.edges[self.part] + self.between(0, run.start)
        repeats = [(n, int(self.between(run.start, run.start + step))) for n, step in run.repeats]
        return Run(int(place), run.length, tuple(repeats))


def undealt(length: int) -> Cycle:
    """Return the cycle of an axis whose places are its indices."""
    return Cycle(length, length, 1)


def strand_of(cycle: Cycle, lo: Any, hi: Any) -> Strand:
    """Return the elements at places ``lo:hi``, which are in one part. There must be some."""
    return Strand(cycle, cycle.part_at(lo), cycle.index_at(lo), cycle.index_at(hi - 1) + 1)


def may_meet(one: Strand, other: Strand) -> Any:
    """Rule out, for whole arrays of strands at once, nearly all that have nothing in common."""
    start, stop = np.maximum(one.start, other.start), np.minimum(one.stop, other.stop)
    step = math.gcd(one.cycle.period, other.cycle.period)
    # The distances between the starts of their blocks are this one, plus multiples of the step.
    ahead = (one.part * one.cycle.block - other.part * other.cycle.block) % step
    touch = (ahead < other.cycle.block) | (step - ahead < one.cycle.block)
    return touch & (one.between(start, stop) > 0) & (other.between(start, stop) > 0)


@functools.lru_cache(maxsize=4096)
def common_runs(
    one: Cycle, lo: int, hi: int, other: Cycle, other_lo: int, other_hi: int
) -> list[RunPair]:
    """List the elements that two ranges of places have in common, as runs in the places of each.

    The pattern repeats with the least common multiple of the periods, so that much is searched.

    >>> common_runs(Cycle(32, 2, 2), 0, 16, Cycle(32, 4, 2), 16, 32)
    [(Run(start=2, length=2, repeats=((4, 4),)), Run(start=16, length=2, repeats=((4, 4),)))]
    """
    strands = strand_of(one, lo, hi), strand_of(other, other_lo, other_hi)
    dense, sparse = sorted(strands, key=lambda strand: strand.cycle.period)
    start, stop = int(max(dense.start, sparse.start)), int(min(dense.stop, sparse.stop))
    period = math.lcm(one.period, other.period)
    whole, rest = divmod(max(stop - start, 0), period)
    runs = [run.repeated(whole + 1, period) for run in _search(dense, sparse, start, start + rest)]
    if whole:
        later = _search(dense, sparse, start + rest, start + period)
        runs += [run.repeated(whole, period) for run in later]
    return [(strands[0].placed(run), strands[1].placed(run)) for run in runs]


def _search(dense: Strand, sparse: Strand, start: int, stop: int) -> Iterator[Run]:
    """Yield the runs of one strand in each block of the other, between two indices."""
    block, period = sparse.cycle.block, sparse.cycle.period
    blocks = np.arange(start // period * period + sparse.part * block, stop, period)
    starts, stops = np.maximum(blocks, start), np.minimum(blocks + block, stop)
    hit = dense.between(starts, stops) > 0
    for lo, hi in zip(starts[hit].tolist(), stops[hit].tolist(), strict=True):
        yield from _runs_between(dense, lo, hi)


def _runs_between(strand: Strand, start: int, stop: int) -> list[Run]:
    """List a part's elements between two indices: the end of a block, whole ones, and a start."""
    block, period = strand.cycle.block, strand.cycle.period
    first = start + (int(strand.part) * block - start) % period
    count = max((stop - first - block) // period + 1, 0)
    after = first + count * period
    runs = [
        Run(start, min(first - period + block, stop) - start),
        Run(first, block if count else 0).repeated(count, period),
        Run(after, stop - after),
    ]
    return [run for run in runs if run.length > 0]

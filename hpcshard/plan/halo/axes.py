"""One axis of a halo, for all ranks: which layers repeat which."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from ...layout.layout import Ints

T = TypeVar("T")

ODD = "antisymmetric", "antireflect"
REPEATING = "periodic", "edge", "reflect", "symmetric", *ODD
BOUNDARIES = *REPEATING, "constant", "none"
MOST_REGIONS = 20_000


class Side(NamedTuple):
    """The halo on one side of an axis, and what lies beyond that end of the array."""

    width: int
    boundary: str
    fill: bytes = b""
    """A constant; or for an odd boundary twice the wall's value, in the dtype of sums."""


Sides = tuple[tuple[Side, Side], ...]
"""The low and the high side of each axis."""


class Run(NamedTuple):
    """Layers ``start:stop`` of the padded whole. They repeat ``source``, ``source + step``, ..."""

    start: int
    stop: int
    source: int
    step: int

    def within(self, lo: Ints | int, hi: Ints | int) -> tuple[Ints, Ints, Ints]:
        """Cut it to a range. Return the first layer, the count, and the first layer's source."""
        start = np.maximum(lo, self.start)
        count = np.maximum(np.minimum(hi, self.stop) - start, 0)
        return start, count, self.source + self.step * (start - self.start)

    def forwards(self) -> Iterator["Run"]:
        """Split it into runs that are plain boxes of the array."""
        if self.step == 1:
            yield self
            return
        for k in range(self.stop - self.start):
            yield Run(self.start + k, self.start + k + 1, self.source + self.step * k, 1)

    def mirrored(self, length: int) -> "Run":
        """Return the same run at the array's other end."""
        last = self.source + self.step * (self.stop - self.start - 1)
        return Run(length - self.stop, length - self.start, length - 1 - last, self.step)


def _beyond_the_high_end(length: int, side: Side) -> Iterator[Run]:
    end = length + side.width
    if side.boundary not in REPEATING or not side.width:
        return
    if side.boundary == "edge" or length == 1:
        yield Run(length, end, length - 1, 0)
        return
    skipped = int(side.boundary in ("reflect", "antireflect"))
    period = length - skipped
    for lap, start in enumerate(range(length, end, period)):
        turned = side.boundary != "periodic" and lap % 2 == 0
        source, step = (period - 1, -1) if turned else (skipped, 1)
        yield Run(start, min(start + period, end), source, step)


class Axis:
    """Sorts the runs beyond an axis's ends into those that are fetched, and those that are local.

    Where every rank has what it repeats, as next to most walls, a side needs no messages.
    """

    def __init__(self, edges: Ints, low: Side, high: Side) -> None:
        self.edges, self.low, self.high, self.length = edges, low, high, int(edges[-1])
        self.is_split, self.largest = len(edges) > 2, int(np.diff(edges).max())
        self.has_walls = any(side.width and side.boundary == "none" for side in (low, high))
        """Whether it has layers beyond an end whose values are the user's."""
        self.fetched = [Run(0, self.length, 0, 1)]
        self.local: list[Run] = []
        below = (run.mirrored(self.length) for run in _beyond_the_high_end(self.length, low))
        above = _beyond_the_high_end(self.length, high)
        self.beyond = [list(itertools.islice(side, MOST_REGIONS)) for side in (below, above)]
        """The runs below and above the array."""
        for runs in self.beyond:
            if all(map(self._is_at_hand, runs)):
                self.local += runs
            else:
                boxes = itertools.chain.from_iterable(run.forwards() for run in runs)
                self.fetched += itertools.islice(boxes, MOST_REGIONS)

    def wanted(self, lo: Ints, hi: Ints) -> list[tuple[Ints, Ints, Ints]]:
        """List the ranges of the array, with their shifts, that parts fetch; first their own."""
        shift, ranges = self.low.width - lo, []
        if self.is_split:
            margins = (lo - self.low.width, lo), (hi, hi + self.high.width)
            inside, *beyond = self.fetched
            pairs = zip(margins, (self.low, self.high), strict=True)
            ranges = [inside.within(*margin) for margin, side in pairs if side.width]
            ranges += [run.within(margins[0][0], margins[1][1]) for run in beyond]
        fetched = [(source, source + n, shift + start - source) for start, n, source in ranges]
        return [(lo, hi, shift), *fetched]

    def most_given(self) -> int:
        """Count the layers that halos take from the part most in demand, repeats included."""
        ranges = np.array(self.wanted(self.edges[:-1], self.edges[1:]))[1:]
        return int(layers_in_parts(ranges[:, 0], ranges[:, 1], self.edges).max())

    def _is_at_hand(self, run: Run) -> bool:
        lo, hi = self.edges[:-1] - self.low.width, self.edges[1:] + self.high.width
        _, count, first = run.within(lo, hi)
        ends = np.array([first, first + run.step * (count - 1)])
        return bool(((count == 0) | ((lo <= ends) & (ends < hi))).all())


def layers_in_parts(starts: Ints, stops: Ints, edges: Ints) -> Ints:
    """Count the layers that some ranges have in each part, repeats included."""
    below_each_edge = []
    for ends in np.sort(starts, axis=None), np.sort(stops, axis=None):
        passed = ends.searchsorted(edges)
        below_each_edge.append(passed * edges - np.append(0, ends.cumsum())[passed])
    counts: Ints = np.diff(below_each_edge[0] - below_each_edge[1])
    return counts


def combinations(choices: Sequence[Sequence[T]], corners: bool) -> list[tuple[T, ...]]:
    """Choose for each axis. The first choice is the interior, which a face leaves only once."""
    if corners:
        return list(itertools.product(*choices))[1:]
    firsts = [options[0] for options in choices]
    return [
        (*firsts[:axis], option, *firsts[axis + 1 :])
        for axis, options in enumerate(choices)
        for option in options[1:]
    ]

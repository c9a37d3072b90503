"""The route of a halo exchange: a wanted box that overlaps its neighbours.

A rank first obtains what other ranks hold, straight from their inputs, so that a small halo can
travel with the check. It then fills what lies beyond the array's ends from what it has.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from ..layout.dtypes import DType
from ..layout.layout import Ints, Layout, grid_of
from ..layout.placements import Replicate
from .moves import Move
from .steps import Copy, Fill, Region, Route
from .tables import INPUT, OUTPUT, table_of

T = TypeVar("T")

REPEATING = "periodic", "edge", "reflect", "symmetric"
BOUNDARIES = *REPEATING, "constant", "none"

_MOST_REGIONS = 20_000
_MOST_BOXES_IN_A_STEP = 128
_Steps = list[list[Copy | Fill]]


class Side(NamedTuple):
    """The halo on one side of an axis, and what lies beyond that end of the array."""

    width: int
    boundary: str
    fill: bytes = b""


Sides = tuple[tuple[Side, Side], ...]
"""The low and the high side of each axis."""


def halo_route(layout: Layout, dtype: DType, sides: Sides, corners: bool) -> Route:
    """Plan the filling of padded local arrays."""
    axes = [_Axis(edges[0], *pair) for (_, edges), pair in zip(grid_of(layout), sides, strict=True)]
    fetched = [len(axis.wanted(axis.edges[:1], axis.edges[1:2])) for axis in axes]
    regions = (math.prod if corners else sum)(fetched) + sum(len(axis.local) for axis in axes)
    if regions > _MOST_REGIONS:
        raise ValueError(
            f"a halo has at most {_MOST_REGIONS} regions, but around shape {layout.shape} a width "
            f"of {[(low.width, high.width) for low, high in sides]} has more"
        )
    finish = functools.partial(_pad, layout, dtype, axes, corners)
    return Route([_exchange(layout, dtype, axes, corners)], finish=finish)


# One axis, for all ranks.


class _Run(NamedTuple):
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

    def forwards(self) -> Iterator["_Run"]:
        """Split it into runs that are plain boxes of the array."""
        if self.step == 1:
            yield self
            return
        for k in range(self.stop - self.start):
            yield _Run(self.start + k, self.start + k + 1, self.source + self.step * k, 1)

    def mirrored(self, length: int) -> "_Run":
        """Return the same run at the array's other end."""
        last = self.source + self.step * (self.stop - self.start - 1)
        return _Run(length - self.stop, length - self.start, length - 1 - last, self.step)


def _beyond_the_high_end(length: int, side: Side) -> Iterator[_Run]:
    end = length + side.width
    if side.boundary not in REPEATING or not side.width:
        return
    if side.boundary == "edge" or length == 1:
        yield _Run(length, end, length - 1, 0)
        return
    skipped = int(side.boundary == "reflect")
    period = length - skipped
    for lap, start in enumerate(range(length, end, period)):
        turned = side.boundary != "periodic" and lap % 2 == 0
        source, step = (period - 1, -1) if turned else (skipped, 1)
        yield _Run(start, min(start + period, end), source, step)


class _Axis:
    """Sorts the runs beyond an axis's ends into those that are fetched, and those that are local.

    Where every rank has what it repeats, as next to most walls, a side needs no messages.
    """

    def __init__(self, edges: Ints, low: Side, high: Side) -> None:
        self.edges, self.low, self.high, self.length = edges, low, high, int(edges[-1])
        self.fetched = [_Run(0, self.length, 0, 1)]
        self.local: list[_Run] = []
        below = (run.mirrored(self.length) for run in _beyond_the_high_end(self.length, low))
        for side in below, _beyond_the_high_end(self.length, high):
            runs = list(itertools.islice(side, _MOST_REGIONS))
            if all(map(self._is_at_hand, runs)):
                self.local += runs
            else:
                boxes = itertools.chain.from_iterable(run.forwards() for run in runs)
                self.fetched += itertools.islice(boxes, _MOST_REGIONS)

    def wanted(self, lo: Ints, hi: Ints) -> list[tuple[Ints, Ints, Ints]]:
        """List the ranges of the array, with their shifts, that parts fetch; first their own."""
        shift, ranges = self.low.width - lo, []
        if len(self.edges) > 2:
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
        below_each_edge = []
        for ends in np.sort(ranges[:, 0], axis=None), np.sort(ranges[:, 1], axis=None):
            passed = ends.searchsorted(self.edges)
            below_each_edge.append(passed * self.edges - np.append(0, ends.cumsum())[passed])
        return int(np.diff(below_each_edge[0] - below_each_edge[1]).max())

    def _is_at_hand(self, run: _Run) -> bool:
        lo, hi = self.edges[:-1] - self.low.width, self.edges[1:] + self.high.width
        _, count, first = run.within(lo, hi)
        ends = np.array([first, first + run.step * (count - 1)])
        return bool(((count == 0) | ((lo <= ends) & (ends < hi))).all())


@dataclass(frozen=True)
class _Exchange(Move):
    """A move whose bound on what a rank sends does not grow with the number of ranks."""

    most_sent: int = 0

    @functools.cached_property
    def traffic(self) -> tuple[int, int]:
        return self.most_sent, self.wanted.heaviest


def _exchange(layout: Layout, dtype: DType, axes: Sequence[_Axis], corners: bool) -> Move:
    """Plan the messages. Each replica of the array has its own."""
    replicated = [dim for dim, p in enumerate(layout.placements) if p == Replicate()]
    shards = table_of(layout, INPUT, replicated)
    ranges = [axis.wanted(shards.lo[:, k], shards.hi[:, k]) for k, axis in enumerate(axes)]
    boxes = _combinations(ranges, corners)
    ends = np.array(boxes, np.int64).reshape(len(boxes), len(axes), 3, len(shards))
    lo, hi, shift = ends.transpose(2, 0, 3, 1).reshape(3, len(boxes) * len(shards), len(axes))
    wanted = shards.take(np.tile(np.arange(len(shards)), len(boxes)), lo=lo, hi=hi, shift=shift)
    largest = [int(np.diff(axis.edges).max()) for axis in axes]
    given = [n + axis.most_given() for n, axis in zip(largest, axes, strict=True)]
    most_sent = math.prod(given) - math.prod(largest)
    halos = replace(wanted, array=OUTPUT).filled()
    return _Exchange(shards.filled(), halos, dtype, copies=None, most_sent=most_sent)


def _combinations(choices: Sequence[Sequence[T]], corners: bool) -> list[tuple[T, ...]]:
    """Choose for each axis. The first choice is the interior, which a face leaves only once."""
    if corners:
        return list(itertools.product(*choices))[1:]
    firsts = [options[0] for options in choices]
    return [
        (*firsts[:axis], option, *firsts[axis + 1 :])
        for axis, options in enumerate(choices)
        for option in options[1:]
    ]


# One rank's padded array.


class _Layers(NamedTuple):
    """Layers along one axis of a padded array, and those that they repeat."""

    target: slice
    source: slice


class _Margins:
    """What a rank has to fill along one axis, after the exchange."""

    def __init__(self, axis: _Axis, own: slice) -> None:
        lo, hi = own.start - axis.low.width, own.stop + axis.high.width
        self.interior = slice(own.start - lo, own.stop - lo)
        self.arrived = _span(axis.fetched, lo, hi)
        self.repeated = _span(axis.fetched + axis.local, lo, hi)
        """The layers that hold values of the array in the end."""
        beyond = slice(0, self.repeated.start), slice(self.repeated.stop, hi - lo)
        self.constants = [
            (layers, side.fill)
            for layers, side in zip(beyond, (axis.low, axis.high), strict=True)
            if side.boundary == "constant" and layers.start < layers.stop
        ]
        self.copies = []
        for run in axis.local:
            start, count, source = map(int, run.within(lo, hi))
            if count:
                target = slice(start - lo, start - lo + count)
                self.copies.append(_Layers(target, _walk(source - lo, count, run.step)))


def _span(runs: Sequence[_Run], lo: int, hi: int) -> slice:
    start, stop = min(run.start for run in runs), max(run.stop for run in runs)
    return slice(max(start, lo) - lo, min(stop, hi) - lo)


def _walk(first: int, count: int, step: int) -> slice:
    """Index so many layers. A single one is broadcast."""
    if step == 0 or count == 1:
        return slice(first, first + 1)
    if step == 1:
        return slice(first, first + count)
    return slice(first, first - count if first >= count else None, -1)


def _pad(
    layout: Layout, dtype: DType, axes: Sequence[_Axis], corners: bool, rank: int, on_gpu: bool
) -> _Steps:
    """Copy the interior, and fill what lies beyond the array's ends, as if axis by axis."""
    margins = list(map(_Margins, axes, layout.box(rank) or ()))
    interior = [m.interior for m in margins]
    first: list[Copy | Fill] = [Copy(Region(OUTPUT, (*interior, ...)), Region(INPUT, (...,)))]
    for axis, own in enumerate(margins):
        # A constant overwrites the corners of earlier axes, and later ones repeat it.
        before = [slice(None)] * axis if corners else interior[:axis]
        after = [m.repeated if corners else m.interior for m in margins[axis + 1 :]]
        for layers, value in own.constants:
            target = Region(OUTPUT, (*before, layers, *after))
            first.append(Fill(target, np.frombuffer(value, dtype)[0], dtype))
    return [first, *_repeat(margins, corners, on_gpu)]


def _repeat(margins: Sequence[_Margins], corners: bool, on_gpu: bool) -> _Steps:
    """Fill the layers that repeat others.

    A step of several axes fills their edges and corners as boxes of their own, straight from the
    values that they repeat. That makes more boxes, but no box of a step has to wait for another.
    """
    done = [m.arrived if corners else m.interior for m in margins]
    axes = [axis for axis, m in enumerate(margins) if m.copies]
    few_boxes = math.prod(1 + len(m.copies) for m in margins) <= _MOST_BOXES_IN_A_STEP
    in_one_step = not corners or (on_gpu and few_boxes)
    steps: _Steps = []
    for together in [axes] if in_one_step else [[axis] for axis in reversed(axes)]:
        choices = [[_Layers(layers, layers)] for layers in done]
        for axis in together:
            choices[axis] += margins[axis].copies
            done[axis] = margins[axis].repeated
        steps.append([_copy(box) for box in _combinations(choices, corners)])
    return steps


def _copy(box: Sequence[_Layers]) -> Copy:
    targets, sources = zip(*box, strict=True)
    return Copy(Region(OUTPUT, targets), Region(OUTPUT, sources))

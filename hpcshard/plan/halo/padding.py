"""A rank's own share of a halo: its interior, and what lies beyond the array's ends."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...layout.dtypes import DType
from ...layout.layout import Layout
from ..regions import BoxOp, Reduction, Region, whole
from ..tables import INPUT, OUTPUT
from .axes import ODD, Axis, Run, combinations

_MOST_BOXES_IN_A_STEP = 128
_Steps = list[list[BoxOp]]


class _Layers(NamedTuple):
    """Layers along one axis of a padded array, and those that they repeat."""

    target: slice
    source: slice


class _Margins:
    """What a rank has to fill along one axis, after the exchange."""

    def __init__(self, axis: Axis, own: slice) -> None:
        lo, hi = own.start - axis.low.width, own.stop + axis.high.width
        self.interior = slice(own.start - lo, own.stop - lo)
        self.arrived = _span(axis.fetched, lo, hi)
        self.repeated = _span(axis.fetched + axis.local, lo, hi)
        """The layers that hold values of the array in the end."""
        beyond = slice(0, self.repeated.start), slice(self.repeated.stop, hi - lo)
        ends = [
            (layers, side)
            for layers, side in zip(beyond, (axis.low, axis.high), strict=True)
            if layers.start < layers.stop
        ]
        self.constants = [(at, side.fill) for at, side in ends if side.boundary == "constant"]
        self.walls = [at for at, side in ends if side.boundary == "none"]
        self.length = hi - lo
        outside = slice(0, max(-lo, 0)), slice(min(axis.length, hi) - lo, hi - lo)
        self.odd = [
            (layers, side.fill)
            for layers, side in zip(outside, (axis.low, axis.high), strict=True)
            if side.boundary in ODD and layers.start < layers.stop
        ]
        self.copies = []
        for run in axis.local:
            start, count, source = map(int, run.within(lo, hi))
            if count:
                target = slice(start - lo, start - lo + count)
                self.copies.append(_Layers(target, _walk(source - lo, count, run.step)))

    def with_ends(self, layers: slice) -> slice:
        """Widen some of the layers by the constants and the wall cells beyond them."""
        start = 0 if self.repeated.start else layers.start
        return slice(start, self.length if self.repeated.stop < self.length else layers.stop)


def _span(runs: Sequence[Run], lo: int, hi: int) -> slice:
    start, stop = min(run.start for run in runs), max(run.stop for run in runs)
    return slice(max(start, lo) - lo, min(stop, hi) - lo)


def _walk(first: int, count: int, step: int) -> slice:
    """Index so many layers. A single one is broadcast."""
    if step == 0 or count == 1:
        return slice(first, first + 1)
    if step == 1:
        return slice(first, first + count)
    return slice(first, first - count if first >= count else None, -1)


@dataclass(frozen=True)
class Padding:
    """A rank's local work: it fills what lies beyond the array's ends, as if axis by axis."""

    layout: Layout
    dtype: DType
    axes: Sequence[Axis]
    corners: bool

    def all_axes(self, rank: int, on_gpu: bool) -> _Steps:
        """Do everything, after the exchange."""
        margins = self._margins(rank)
        done = [m.arrived if self.corners else m.interior for m in margins]
        if self.corners and any(m.walls for m in margins):  # other axes repeat the wall cells too
            done = [m.with_ends(m.arrived) for m in margins]
        repeats = self._repeat(margins, range(len(margins)), done, on_gpu)
        return [self._interior_and_constants(margins), *repeats, *self._odd_walls(margins)]

    def within_planes(self, rank: int, on_gpu: bool) -> _Steps:
        """Complete a slab's own planes, before they are exchanged."""
        margins = self._margins(rank)
        first, interior = self._interior_and_constants(margins), [m.interior for m in margins]
        repeats = self._repeat(margins, range(1, len(margins)), interior, on_gpu)
        if on_gpu and len(repeats) == 1:
            return [[*first, *(_from_the_input(copy, interior) for copy in repeats[0])]]
        return [first, *repeats]

    def whole_planes(self, rank: int, on_gpu: bool) -> _Steps:
        """Repeat a slab's planes beyond its ends, or complete its walls, after the exchange."""
        margins = self._margins(rank)
        done = [margins[0].arrived, *[slice(None)] * len(margins[1:])]
        steps = self._repeat(margins, [0], done, on_gpu)
        for wall in margins[0].walls:
            done = [wall, *(m.interior for m in margins[1:])]
            steps += self._repeat(margins, range(1, len(margins)), done, on_gpu)
        return steps + self._odd_walls(margins)

    def _margins(self, rank: int) -> list[_Margins]:
        return list(map(_Margins, self.axes, self.layout.box(rank) or ()))

    def _interior_and_constants(self, margins: Sequence[_Margins]) -> list[BoxOp]:
        interior = [m.interior for m in margins]
        target = _region(interior, margins)
        boxes = [BoxOp(target, [whole(INPUT, target.shape)])]
        for axis, own in enumerate(margins):
            # A constant overwrites the corners of earlier axes, and later ones repeat it.
            before = [slice(None)] * axis if self.corners else interior[:axis]
            after = [m.repeated if self.corners else m.interior for m in margins[axis + 1 :]]
            for layers, value in own.constants:
                boxes.append(BoxOp(_region([*before, layers, *after], margins), (), value=value))
        return boxes

    def _odd_walls(self, margins: Sequence[_Margins]) -> _Steps:
        """Subtract the mirror images that are in place by now, one axis after the other."""
        interior, steps = [m.interior for m in margins], []
        subtraction = Reduction("sum", self.dtype, 1, subtracted=1)
        for axis, own in enumerate(margins):
            before, afters = interior[:axis], [interior[axis + 1 :]]
            if self.corners:  # all but the corners that a later axis's constant has
                before, afters = [slice(None)] * axis, [[]]
                for passed, later in enumerate(margins[axis + 1 :]):
                    afters = [[*after, later.repeated] for after in afters]
                    afters += [[*[slice(None)] * passed, wall] for wall in later.walls]
            boxes = [
                (_region([*before, layers, *after], margins), value)
                for layers, value in own.odd
                for after in afters
            ]
            steps.append([BoxOp(box, [box], subtraction, value) for box, value in boxes])
        return list(filter(None, steps))

    def _repeat(
        self, margins: Sequence[_Margins], axes: Sequence[int], done: Sequence[slice], on_gpu: bool
    ) -> _Steps:
        """Fill the layers of some axes that repeat others. ``done`` tells where there are values.

        A step of several axes fills their edges and corners as boxes of their own, straight from
        the values that they repeat. That makes more boxes, but none has to wait for another.
        """
        axes, done = [axis for axis in axes if margins[axis].copies], list(done)
        few_boxes = math.prod(1 + len(margins[k].copies) for k in axes) <= _MOST_BOXES_IN_A_STEP
        in_one_step = not self.corners or (on_gpu and few_boxes)
        steps: _Steps = []
        for together in [axes] if in_one_step else [[axis] for axis in axes]:
            choices = [[_Layers(layers, layers)] for layers in done]
            for axis in together:
                choices[axis] += margins[axis].copies
                before, after = done[axis], margins[axis].repeated
                done[axis] = slice(min(before.start, after.start), max(before.stop, after.stop))
            steps.append([_copy(box, margins) for box in combinations(choices, self.corners)])
        return steps


def _region(index: Sequence[slice], margins: Sequence[_Margins]) -> Region:
    """Turn slices of the padded array into a region. A single layer has a step of 0."""
    layers = [range(m.length)[part] for part, m in zip(index, margins, strict=True)]
    along = tuple((axis, part.step if len(part) > 1 else 0) for axis, part in enumerate(layers))
    return Region(OUTPUT, tuple(part.start for part in layers), tuple(map(len, layers)), along)


def _copy(box: Sequence[_Layers], margins: Sequence[_Margins]) -> BoxOp:
    target, source = (_region(index, margins) for index in zip(*box, strict=True))
    return BoxOp(target, [source._replace(shape=target.shape)])


def _from_the_input(copy: BoxOp, interior: Sequence[slice]) -> BoxOp:
    """Take a copy's values from where the interior itself comes from, so as not to wait for it."""
    (source,) = copy.sources
    start = tuple(at - own.start for at, own in zip(source.start, interior, strict=True))
    return BoxOp(copy.target, [source._replace(buffer=INPUT, start=start)])

"""The route of a halo exchange: a wanted box that overlaps its neighbours.

A rank first pads its part along the axes that it holds whole. The halos along the split axes are
then cut from the neighbours' padded arrays, so that those of slabs need no packing.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..layout.dtypes import DType
from ..layout.layout import Ints, Layout, grid_of
from .moves import Move
from .steps import Copy, Fill, Region, Route, region
from .tables import INPUT, OUTPUT, table_of

BOUNDARIES = "periodic", "edge", "constant"

_MOST_BOXES_IN_A_STEP = 128
_Steps = list[list[Copy | Fill]]


def halo_route(
    layout: Layout,
    dtype: DType,
    widths: Sequence[int],
    boundaries: Sequence[str],
    fill: Any,
    nodes: Ints | None = None,
) -> Route:
    """Plan the filling of padded local arrays."""
    split = np.array([edges.shape[1] > 2 for _, edges in grid_of(layout)], bool)
    across, within = np.array(widths, np.int64) * split, np.array(widths, np.int64) * ~split
    table = table_of(layout, OUTPUT)
    held = replace(table, hi=table.hi + 2 * within, shift=table.shift + across)
    shards = held.per_replica()
    # Along each axis a padded shard is a few runs of the array: (lo, hi, shift), for every rank.
    runs = [
        list(_runs(shards.lo[:, k], shards.hi[:, k], layout.shape[k], int(width), boundaries[k]))
        for k, width in enumerate(across)
    ]
    boxes = list(itertools.product(*runs))[1:]  # the first is the rank's own
    corners = np.array(boxes, np.int64).reshape(len(boxes), len(runs), 3, len(shards))
    lo, hi, shift = corners.transpose(2, 0, 3, 1).reshape(3, len(boxes) * len(shards), len(runs))
    wanted = shards.take(np.tile(np.arange(len(shards)), len(boxes)), lo=lo, hi=hi, shift=shift)
    move = Move(held.filled(), wanted.filled(), dtype, copies=None, nodes=nodes)
    walls = _Walls(layout, widths, boundaries, Fill(Region(OUTPUT, (...,)), fill, dtype))
    padded = np.array(widths, np.int64) > 0
    begin = functools.partial(walls.before_the_exchange, np.flatnonzero(padded & ~split).tolist())
    finish = functools.partial(walls.after_the_exchange, np.flatnonzero(padded & split).tolist())
    return Route([move], begin=begin, finish=finish)


def _runs(lo: Ints, hi: Ints, length: int, width: int, boundary: str) -> Iterator[tuple[Ints, ...]]:
    """Yield the interior, then the halo on each side, cut where the array wraps around."""
    yield lo, hi, width - lo
    laps = -(-width // length) if boundary == "periodic" and width else 0
    for start, stop, side in ((lo - width, lo, -1), (hi, hi + width, 1)) if width else ():
        for lap in range(laps + 1):
            offset = side * lap * length
            inside = (start - offset).clip(0, length), (stop - offset).clip(0, length)
            yield *inside, width - lo + offset


class _Layers(NamedTuple):
    """Layers along one axis of a padded array, and those that they repeat; None for a constant."""

    target: slice
    source: slice | None


@dataclass(frozen=True)
class _Walls:
    """Fills what lies beyond the array's ends, as if axis by axis.

    A step of several axes fills their edges and corners as boxes of their own, straight from the
    values that they repeat. That makes more boxes, but no box of a step has to wait for another.
    """

    layout: Layout
    widths: Sequence[int]
    boundaries: Sequence[str]
    fill: Fill

    def before_the_exchange(self, axes: list[int], rank: int, on_gpu: bool) -> _Steps:
        """Copy the interior, and pad the axes that a rank holds whole."""
        interior = region(OUTPUT, tuple(self.widths), self.layout.local_shape(rank) or ())
        copy = Copy(interior, Region(INPUT, (...,)))
        layers = {axis: self._layers(axis, rank, wrap=True) for axis in axes}
        steps = self._steps(layers, on_gpu, interior.index)
        if not (on_gpu and steps):
            return [[copy], *steps]
        return [[copy, *map(self._from_the_input, steps[0])], *steps[1:]]

    def after_the_exchange(self, axes: list[int], rank: int, on_gpu: bool) -> _Steps:
        """Pad the split axes where they end. Their periodic halos have come from other ranks."""
        layers = {axis: self._layers(axis, rank, wrap=False) for axis in axes}
        return self._steps(layers, on_gpu, (slice(None),) * len(self.widths))

    def _steps(self, layers: dict[int, list[_Layers]], on_gpu: bool, done: Sequence[Any]) -> _Steps:
        """Pad some axes. ``done`` tells where, along the others, there are values."""
        done, steps = list(done), []
        axes = [axis for axis in layers if len(layers[axis]) > 1]
        for axis in axes:
            done[axis] = layers[axis][0].target
        few_boxes = math.prod(len(layers[axis]) for axis in axes) <= _MOST_BOXES_IN_A_STEP
        for together in [axes] if on_gpu and few_boxes and axes else [[axis] for axis in axes]:
            choices = [layers[k] if k in together else [_Layers(s, s)] for k, s in enumerate(done)]
            steps.append(list(map(self._box, itertools.product(*choices)))[1:])
            for axis in together:
                done[axis] = slice(None)
        return steps

    def _layers(self, axis: int, rank: int, *, wrap: bool) -> list[_Layers]:
        """List the layers that lie within the array, and then those beyond its ends."""
        box = self.layout.box(rank)
        assert box is not None
        own, width, length = box[axis], self.widths[axis], self.layout.shape[axis]
        first = width - own.start  # where the array begins and ends in the padded one
        stop, end = first + length, own.stop - own.start + 2 * width
        within = slice(max(first, 0), min(stop, end))
        layers = [_Layers(within, within)]
        if self.boundaries[axis] == "periodic":
            for lap in range(0, width, length) if wrap else ():
                count = min(length, width - lap)
                low, high = first - lap - count, stop + lap
                layers.append(_Layers(slice(low, low + count), slice(stop - count, stop)))
                layers.append(_Layers(slice(high, high + count), slice(first, first + count)))
            return layers
        for beyond, edge in ((slice(0, first), first), (slice(stop, end), stop - 1)):
            if beyond.start < beyond.stop:
                is_constant = self.boundaries[axis] == "constant"
                layers.append(_Layers(beyond, None if is_constant else slice(edge, edge + 1)))
        return layers

    def _box(self, layers: Sequence[_Layers]) -> Copy | Fill:
        targets, sources = zip(*layers, strict=True)
        if None in sources:
            return self.fill._replace(target=Region(OUTPUT, targets))
        return Copy(Region(OUTPUT, targets), Region(OUTPUT, sources))

    def _from_the_input(self, op: Copy | Fill) -> Copy | Fill:
        """Take a copy's values from where the interior itself comes from."""
        if not isinstance(op, Copy):
            return op
        assert isinstance(op.source, Region)
        pairs = zip(op.source.index, self.widths, strict=True)
        index = tuple(slice(part.start - width, part.stop - width) for part, width in pairs)
        return Copy(op.target, Region(INPUT, index))

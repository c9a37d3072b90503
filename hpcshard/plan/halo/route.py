"""The route of a halo exchange.

A rank obtains what others hold straight from their inputs, so that a small halo can travel with the
check, and then fills the rest from what it has. Large slabs are padded first instead: their halos
are then whole planes, which need no packing.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...layout.dtypes import DType
from ...layout.layout import Ints, Layout, grid_of
from ...layout.placements import Replicate
from ..moves import Move
from ..stages import Route
from ..tables import INPUT, OUTPUT, Table, table_of
from .axes import MOST_REGIONS, Axis, Side, Sides, combinations
from .padding import Padding

_LARGE_PLANE = 128 << 10  # bytes


def halo_route(layout: Layout, dtype: DType, sides: Sides, corners: bool) -> Route:
    """Plan the filling of padded local arrays."""
    axes = axes_of(layout, sides)
    fetched = [len(axis.wanted(axis.edges[:1], axis.edges[1:2])) for axis in axes]
    regions = (math.prod if corners else sum)(fetched) + sum(len(axis.local) for axis in axes)
    check_regions(regions, layout, sides)
    shards, padding = shards_of(layout), Padding(layout, dtype, axes, corners)
    plane = [axis.low.width + axis.length + axis.high.width for axis in axes[1:]]
    is_large = math.prod(plane) * dtype.itemsize > _LARGE_PLANE
    if not (is_large and corners) or any(axis.is_split or axis.has_walls for axis in axes[1:]):
        return Route([_exchange(shards, dtype, axes, corners)], finish=padding.all_axes)

    hi, shift = shards.hi.copy(), shards.shift.copy()
    hi[:, 1:], shift[:, 0] = plane, shift[:, 0] + axes[0].low.width
    slabs = replace(shards, array=OUTPUT, hi=hi, shift=shift)
    whole = [Axis(np.array([0, length]), Side(0, "none"), Side(0, "none")) for length in plane]
    move = _exchange(slabs, dtype, [axes[0], *whole], corners)
    return Route([move], begin=padding.within_planes, finish=padding.whole_planes)


def check_regions(regions: int, layout: Layout, sides: Sides) -> None:
    """Refuse a halo that would take too long to plan."""
    if regions > MOST_REGIONS:
        raise ValueError(
            f"a halo has at most {MOST_REGIONS} regions, but around shape {layout.shape} a width "
            f"of {[(low.width, high.width) for low, high in sides]} has more"
        )


def axes_of(layout: Layout, sides: Sides) -> list[Axis]:
    """Pair each axis's cuts with its two sides."""
    return [Axis(edges[0], *pair) for (_, edges), pair in zip(grid_of(layout), sides, strict=True)]


def shards_of(layout: Layout) -> Table:
    """Make the table of the ranks' parts. Each replica of the array has messages of its own."""
    replicated = [dim for dim, p in enumerate(layout.placements) if p == Replicate()]
    return table_of(layout, INPUT, replicated)


@dataclass(frozen=True)
class _Exchange(Move):
    """A move whose bound on what a rank sends does not grow with the number of ranks."""

    most_sent: int = 0

    @functools.cached_property
    def traffic(self) -> tuple[int, int]:
        return self.most_sent, self.wanted.heaviest


def _exchange(shards: Table, dtype: DType, axes: Sequence[Axis], corners: bool) -> Move:
    ranges = [axis.wanted(shards.lo[:, k], shards.hi[:, k]) for k, axis in enumerate(axes)]
    largest = math.prod(axis.largest for axis in axes)
    given = math.prod(axis.largest + axis.most_given() for axis in axes)
    return halo_move(shards, dtype, combinations(ranges, corners), given - largest)


def halo_move(
    held: Table, dtype: DType, boxes: Sequence[Sequence[tuple[Ints, Ints, Ints]]], most_sent: int
) -> Move:
    """Fill boxes of the padded arrays. Each has, for each axis, all ranks' lo, hi and shift."""
    count, ndim = held.lo.shape
    ends = np.array(boxes, np.int64).reshape(len(boxes), ndim, 3, count)
    lo, hi, shift = ends.transpose(2, 0, 3, 1).reshape(3, len(boxes) * count, ndim)
    wanted = held.take(np.tile(np.arange(count), len(boxes)), lo=lo, hi=hi, shift=shift)
    halos = replace(wanted, array=OUTPUT).filled()
    return _Exchange(held.filled(), halos, dtype, copies=None, most_sent=most_sent)

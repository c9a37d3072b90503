"""The exchange of wall cells: what users have put beyond an array's ends, under boundary "none".

A wall cell belongs to the rank whose part it lies beside. All other ranks whose halos have it, as
in a corner, obtain it from that rank's padded array.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...layout.dtypes import DType
from ...layout.layout import Ints, Layout
from ..stages import Route
from ..tables import OUTPUT
from .axes import REPEATING, Axis, Sides, combinations
from .route import axes_of, halo_move, shards_of


class _Range(NamedTuple):
    """Layers along one axis, for each rank: their global indices, and the shift to local ones."""

    ends: tuple[Ints, Ints, Ints]
    is_own: NDArray[np.bool_]
    boundary: str | None = None
    """For layers beyond an end, "constant" or "none"; None for those that repeat the array's."""


def wall_route(layout: Layout, dtype: DType, sides: Sides, corners: bool) -> Route | None:
    """Plan the exchange of wall cells, if any has to move. It goes before the halo's own route."""
    axes = axes_of(layout, sides)
    if not any(axis.has_walls for axis in axes) or not all(layout.shape):
        return None
    shards = shards_of(layout)
    padded = shards.shift + np.array([axis.low.width for axis in axes], np.int64)
    held = replace(shards, array=OUTPUT, lo=shards.lo.copy(), hi=shards.hi.copy(), shift=padded)
    ranges = [_ranges(axis, shards.lo[:, k], shards.hi[:, k]) for k, axis in enumerate(axes)]
    for k, choices in enumerate(ranges):
        for (lo, hi, _), is_own, _ in choices:
            np.minimum(held.lo[:, k], lo, out=held.lo[:, k], where=is_own)
            np.maximum(held.hi[:, k], hi, out=held.hi[:, k], where=is_own)

    boxes = []
    for box in filter(_is_wall, combinations(ranges, corners)):
        is_own = np.all([part.is_own for part in box], axis=0)
        boxes.append([(lo, np.where(is_own, lo, hi), shift) for (lo, hi, shift), *_ in box])
    move = halo_move(held, dtype, boxes, _most_sent(axes))
    return Route([move]) if len(move.wanted) else None


def _ranges(axis: Axis, lo: Ints, hi: Ints) -> list[_Range]:
    """List the ranges of each rank's padded array that it has or obtains; first its own part."""
    wanted = axis.wanted(lo, hi)
    ranges = [_Range(ends, np.full(len(lo), k == 0)) for k, ends in enumerate(wanted)]
    shift, first, last = axis.low.width - lo, np.zeros_like(lo), np.full_like(lo, axis.length)
    below = np.minimum(lo - axis.low.width, 0), first, shift
    above = last, np.maximum(hi + axis.high.width, last), shift
    for side, ends, at_end in (axis.low, below, lo == first), (axis.high, above, hi == last):
        if side.width and side.boundary not in REPEATING:
            ranges.append(_Range(ends, at_end & (lo < hi), side.boundary))
    return ranges


def _is_wall(box: Sequence[_Range]) -> bool:
    """Axes are padded in order, so the last "constant" or "none" decides what a corner holds."""
    return next((part.boundary for part in reversed(box) if part.boundary), None) == "none"


def _most_sent(axes: Sequence[Axis]) -> int:
    """Bound the wall cells that halos take from any one rank, its own halo included."""
    all_layers, without_walls = [], []
    for axis in axes:
        beyond = {"constant": 0, "none": 0}
        for (lo, hi, _), _, boundary in _ranges(axis, axis.edges[:-1], axis.edges[1:]):
            if boundary:
                beyond[boundary] += int((hi - lo).sum())
        without_walls.append(axis.largest + axis.most_given() + beyond["constant"])
        all_layers.append(without_walls[-1] + beyond["none"])
    return math.prod(all_layers) - math.prod(without_walls)

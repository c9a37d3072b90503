"""The route of a halo exchange: a wanted box that overlaps its neighbours.

A rank first pads its part along the axes that it holds whole. The halos along the split axes are
then cut from the neighbours' padded arrays, so that those of slabs need no packing.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..layout.dtypes import DType
from ..layout.layout import Ints, Layout, grid_of
from .moves import Move
from .steps import Copy, Fill, Region, Route, region
from .tables import INPUT, OUTPUT, table_of

BOUNDARIES = "periodic", "edge", "constant"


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
    beyond = functools.partial(_beyond, layout, boundaries, fill, dtype)

    def begin(rank: int) -> list[Copy | Fill]:
        interior = region(OUTPUT, tuple(widths), layout.local_shape(rank) or ())
        return [Copy(interior, Region(INPUT, (...,))), *beyond(within.tolist(), True, rank)]

    return Route([move], begin=begin, finish=functools.partial(beyond, across.tolist(), False))


def _runs(lo: Ints, hi: Ints, length: int, width: int, boundary: str) -> Iterator[tuple[Ints, ...]]:
    """Yield the interior, then the halo on each side, cut where the array wraps around."""
    yield lo, hi, width - lo
    laps = -(-width // length) if boundary == "periodic" and width else 0
    for start, stop, side in ((lo - width, lo, -1), (hi, hi + width, 1)) if width else ():
        for lap in range(laps + 1):
            offset = side * lap * length
            inside = (start - offset).clip(0, length), (stop - offset).clip(0, length)
            yield *inside, width - lo + offset


def _beyond(
    layout: Layout,
    boundaries: Sequence[str],
    fill: Any,
    dtype: DType,
    widths: Sequence[int],
    wrap: bool,
    rank: int,
) -> list[Copy | Fill]:
    """Fill what lies beyond the array's ends, axis by axis; periodic axes only if ``wrap``."""
    ops: list[Copy | Fill] = []
    for axis, own in enumerate(layout.box(rank) or ()):
        width, boundary, length = widths[axis], boundaries[axis], layout.shape[axis]
        if not width:
            continue

        def layers(start: int, stop: int, axis: int = axis) -> Region:
            return Region(OUTPUT, (*[slice(None)] * axis, slice(start, stop)))

        first = width - own.start  # where the array begins and ends in the padded one
        stop, end = first + length, own.stop - own.start + 2 * width
        if boundary == "periodic":
            for done in range(0, width, length) if wrap else ():
                count = min(length, width - done)
                ops.append(
                    Copy(layers(first - done - count, first - done), layers(stop - count, stop))
                )
                ops.append(
                    Copy(layers(stop + done, stop + done + count), layers(first, first + count))
                )
            continue
        for beyond, edge in (((0, first), first), ((stop, end), stop - 1)):
            if beyond[0] < beyond[1] and boundary == "constant":
                ops.append(Fill(layers(*beyond), fill, dtype))
            elif beyond[0] < beyond[1]:
                ops.append(Copy(layers(*beyond), layers(edge, edge + 1)))
    return ops

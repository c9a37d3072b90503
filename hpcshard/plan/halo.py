"""The route of a halo exchange: a wanted box that overlaps its neighbours.

Only the halos along split axes are fetched. The rest is then made of what the rank has.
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
    held = table_of(layout, INPUT)
    shards = held.per_replica()
    split = [edges.shape[1] > 2 for _, edges in grid_of(layout)]
    # Along each axis a padded shard is a few runs of the array: (lo, hi, shift), for every rank.
    runs = [
        list(_runs(shards.lo[:, k], shards.hi[:, k], layout.shape[k], widths[k], boundaries[k]))
        for k in range(len(widths))
    ]
    fetched = [axis if is_split else axis[:1] for axis, is_split in zip(runs, split, strict=True)]
    boxes = list(itertools.product(*fetched))[1:]  # the first is the interior
    corners = np.array(boxes, np.int64).reshape(len(boxes), len(runs), 3, len(shards))
    lo, hi, shift = corners.transpose(2, 0, 3, 1).reshape(3, len(boxes) * len(shards), len(runs))
    rows = np.tile(np.arange(len(shards)), len(boxes))
    wanted = replace(shards.take(rows, lo=lo, hi=hi, shift=shift), array=OUTPUT)
    move = Move(held.filled(), wanted.filled(), dtype, copies=None, nodes=nodes)
    sides = list(zip(widths, boundaries, split, strict=True))
    return Route([move], finish=functools.partial(_local_work, layout, sides, fill, dtype))


def _runs(lo: Ints, hi: Ints, length: int, width: int, boundary: str) -> Iterator[tuple[Ints, ...]]:
    """Yield the interior, then the halo on each side, cut where the array wraps around."""
    yield lo, hi, width - lo
    laps = -(-width // length) if boundary == "periodic" and width else 0
    for start, stop, side in ((lo - width, lo, -1), (hi, hi + width, 1)) if width else ():
        for lap in range(laps + 1):
            offset = side * lap * length
            inside = (start - offset).clip(0, length), (stop - offset).clip(0, length)
            yield *inside, width - lo + offset


def _local_work(
    layout: Layout, sides: Sequence[tuple[int, str, bool]], fill: Any, dtype: DType, rank: int
) -> list[Copy | Fill]:
    """Copy the interior, then fill beyond the array's ends, axis by axis as `numpy.pad` does."""
    interior = region(OUTPUT, tuple(side[0] for side in sides), layout.local_shape(rank) or ())
    ops: list[Copy | Fill] = [Copy(interior, Region(INPUT, (...,)))]
    for axis, own in enumerate(layout.box(rank) or ()):
        (width, boundary, split), length = sides[axis], layout.shape[axis]

        def layers(start: int, stop: int, axis: int = axis) -> Region:
            return Region(OUTPUT, (*[slice(None)] * axis, slice(start, stop)))

        first = width - own.start  # where the array begins and ends in the padded one
        stop, end = first + length, own.stop - own.start + 2 * width
        if boundary == "periodic":
            for done in range(0, width, length) if width and not split else ():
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

"""The route of a halo exchange: a wanted box that overlaps its neighbours."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..layout.dtypes import DType
from ..layout.layout import Ints, Layout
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
    # Along each axis a padded shard is a few runs of the array: (lo, hi, shift), for every rank.
    runs = [
        _runs(shards.lo[:, k], shards.hi[:, k], layout.shape[k], widths[k], boundaries[k])
        for k in range(len(widths))
    ]
    boxes = list(itertools.product(*runs))[1:]  # the first is the interior, which is local
    corners = np.array(boxes, np.int64).reshape(len(boxes), len(runs), 3, len(shards))
    lo, hi, shift = corners.transpose(2, 0, 3, 1).reshape(3, len(boxes) * len(shards), len(runs))
    rows = np.tile(np.arange(len(shards)), len(boxes))
    wanted = replace(shards.take(rows, lo=lo, hi=hi, shift=shift), array=OUTPUT)
    move = Move(held.filled(), wanted.filled(), dtype, copies=None, nodes=nodes)
    finish = functools.partial(_local_work, layout, widths, boundaries, fill, dtype)
    return Route([move], finish=finish)


def _runs(lo: Ints, hi: Ints, length: int, width: int, boundary: str) -> list[tuple[Ints, ...]]:
    """List the interior, then the halo on each side, cut where the array wraps around."""
    runs: list[tuple[Ints, ...]] = [(lo, hi, width - lo)]
    laps = -(-width // length) if boundary == "periodic" and width else 0
    for start, stop, side in ((lo - width, lo, -1), (hi, hi + width, 1)) if width else ():
        for lap in range(laps + 1):
            offset = side * lap * length
            inside = (start - offset).clip(0, length), (stop - offset).clip(0, length)
            runs.append((*inside, width - lo + offset))
    return runs


def _local_work(
    layout: Layout,
    widths: Sequence[int],
    boundaries: Sequence[str],
    fill: Any,
    dtype: DType,
    rank: int,
) -> list[Copy | Fill]:
    """Copy the interior, then fill beyond the array's ends, axis by axis as `numpy.pad` does."""
    interior = region(OUTPUT, widths, layout.local_shape(rank) or ())
    ops: list[Copy | Fill] = [Copy(interior, Region(INPUT, (...,)))]
    for axis, own in enumerate(layout.box(rank) or ()):
        origin = own.start - widths[axis]
        first, stop, end = -origin, layout.shape[axis] - origin, own.stop + widths[axis] - origin
        for beyond, layer in ((slice(0, first), first), (slice(stop, end), stop - 1)):
            if boundaries[axis] == "periodic" or beyond.start >= beyond.stop:
                continue
            before = (slice(None),) * axis
            target = Region(OUTPUT, (*before, beyond))
            if boundaries[axis] == "constant":
                ops.append(Fill(target, fill, dtype))
            else:
                ops.append(Copy(target, Region(OUTPUT, (*before, slice(layer, layer + 1)))))
    return ops

"""Geometry of boxes. A box is its lowest corner and the corner just past its highest element."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from ..layout.layout import Ints
from ..layout.values import Shape

Point = tuple[int, ...]
Corners = tuple[Point, Point]


def subtract(box: Corners, hole: Corners) -> tuple[list[Corners], Corners | None]:
    """Return the boxes that make up ``box`` without ``hole``, and the box that they have in common.

    >>> subtract(((0,), (9,)), ((2,), (4,)))
    ([((0,), (2,)), ((4,), (9,))], ((2,), (4,)))
    """
    inner_lo, inner_hi = tuple(map(max, box[0], hole[0])), tuple(map(min, box[1], hole[1]))
    if any(a >= b for a, b in zip(inner_lo, inner_hi, strict=True)):
        return [box], None
    rest = []
    lo, hi = box
    for axis, (start, stop) in enumerate(zip(inner_lo, inner_hi, strict=True)):
        if lo[axis] < start:
            rest.append((lo, _with(hi, axis, start)))
        if stop < hi[axis]:
            rest.append((_with(lo, axis, stop), hi))
        lo, hi = _with(lo, axis, start), _with(hi, axis, stop)
    return rest, (inner_lo, inner_hi)


def divide(
    lo: Ints, hi: Ints, part: ArrayLike, parts: ArrayLike, axes: Sequence[int]
) -> tuple[Ints, Ints]:
    """Cut the box in each row into ``parts`` boxes of similar size, and return number ``part``.

    The first of ``axes`` that is long enough is split as by `numpy.array_split`. A shorter one
    before it is cut into single layers, which share the parts. Parts past the last element are
    empty.
    """
    lo, hi = lo.copy(), hi.copy()
    index = np.broadcast_to(np.asarray(part, np.int64), len(lo))
    count = np.broadcast_to(np.asarray(parts, np.int64), len(lo))
    for axis in axes:
        if not (count > 1).any():
            break
        extent = np.maximum(hi[:, axis] - lo[:, axis], 1)
        cuts = np.minimum(extent, count)
        cut = index * cuts // count
        first = -(-cut * count // cuts)
        index, count = index - first, -(-(cut + 1) * count // cuts) - first
        size, longer = np.divmod(extent, cuts)
        lo[:, axis] += cut * size + np.minimum(cut, longer)
        hi[:, axis] = np.minimum(hi[:, axis], lo[:, axis] + size + (cut < longer))
    hi[index > 0] = lo[index > 0]
    return lo, hi


def volumes_of(extents: Ints) -> Ints:
    """Multiply the extents in each row. NumPy's ``prod`` is slow along so short an axis."""
    volumes = np.ones(len(extents), extents.dtype)
    for column in extents.T:
        volumes *= column
    return volumes


def block_shape(shape: Shape, most: int) -> Shape:
    """Return the shape of blocks of at most so many elements that are contiguous in C order.

    >>> block_shape((10, 6, 4), 13)
    (1, 3, 4)
    """
    block = []
    for extent in reversed(shape):
        pieces = -(-extent // max(most, 1))
        block.append(-(-extent // pieces) if extent else 1)
        most = most // max(extent, 1)
    return tuple(reversed(block))


def blocks(shape: Shape, block: Shape) -> Iterator[tuple[Point, Shape]]:
    """Yield the corner and the shape of each block of an array, in C order."""
    if 0 in shape:
        return
    if shape == block:
        yield (0,) * len(shape), shape
    else:
        for at in range(0, shape[0], block[0]):
            for corner, extents in blocks(shape[1:], block[1:]):
                yield (at, *corner), (min(block[0], shape[0] - at), *extents)


def run_of(shape: Shape, start: int, stop: int) -> list[tuple[Point, Shape]]:
    """List the corner and shape of the boxes that hold an array's elements ``start:stop``.

    >>> run_of((4, 10), 7, 35)
    [((0, 7), (1, 3)), ((1, 0), (2, 10)), ((3, 0), (1, 5))]
    """
    if start >= stop:
        return []
    if stop - start == math.prod(shape):
        return [((0,) * len(shape), shape)]
    length = math.prod(shape[1:])

    def in_row(row: int) -> list[tuple[Point, Shape]]:
        inner = run_of(shape[1:], max(start - row * length, 0), min(stop - row * length, length))
        return [((row, *at), (1, *extents)) for at, extents in inner]

    first, last = -(-start // length), stop // length  # the whole rows are first:last
    if first > last:
        return in_row(last)
    whole = [((first, *[0] * len(shape[1:])), (last - first, *shape[1:]))] if first < last else []
    before = in_row(first - 1) if start % length else []
    return before + whole + (in_row(last) if stop % length else [])


def rank_among_equals(labels: Ints) -> tuple[Ints, Ints]:
    """For each label, count the equal ones before it, and the equal ones in all."""
    order = np.argsort(labels, kind="stable")
    starts = np.flatnonzero(np.diff(labels[order], prepend=-1))
    counts = np.diff(starts, append=len(labels))
    before, total = np.empty_like(labels), np.empty_like(labels)
    before[order] = np.arange(len(labels)) - np.repeat(starts, counts)
    total[order] = np.repeat(counts, counts)
    return before, total


def _with(point: Point, axis: int, value: int) -> Point:
    return (*point[:axis], value, *point[axis + 1 :])

"""Strided boxes: a run along each axis."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...layout.cuts import Cycle
from ...layout.layout import Layout, cycles_of, spans_of
from ...layout.values import Shape
from ..boxes import Point
from .runs import Run, RunPair, common_runs, undealt

Repeats = tuple[tuple[tuple[int, int], ...], ...]
"""For each axis of an array, the count and the step of some new axes that a view has before it."""


class Strided(NamedTuple):
    """A plain box of the view that an array has with ``repeats``."""

    repeats: Repeats
    start: Point
    shape: Shape


def strided(runs: Sequence[Run]) -> Strided:
    """Multiply runs, one for each axis.

    >>> strided([Run(5, 2), Run(1, 3, ((10, 8),))])
    Strided(repeats=((), ((10, 8),)), start=(5, 0, 1), shape=(2, 10, 3))
    """
    start: list[int] = []
    shape: list[int] = []
    for run in runs:
        start += [0] * len(run.repeats) + [run.start]
        shape += [count for count, _ in run.repeats] + [run.length]
    return Strided(tuple(run.repeats for run in runs), tuple(start), tuple(shape))


def strides_with(strides: Sequence[int], repeats: Repeats) -> Shape:
    """Return the strides of a view, given those of its array."""
    pairs = zip(strides, repeats, strict=True)
    return tuple(stride * step for stride, axis in pairs for _, step in (*axis, (1, 1)))


def shape_with(shape: Shape, repeats: Repeats) -> Shape:
    """Return the shape of a view that reaches exactly to the end of its array."""
    extents: list[int] = []
    for length, axis in zip(shape, repeats, strict=True):
        extents += [count for count, _ in axis]
        extents.append(length - sum((count - 1) * step for count, step in axis))
    return tuple(extents)


def multiplied(by_axis: Sequence[Sequence[RunPair]]) -> Iterator[tuple[Strided, Strided]]:
    """Given for each axis the same runs in two arrays, yield the same boxes in the two."""
    for pairs in itertools.product(*by_axis):
        yield strided([one for one, _ in pairs]), strided([other for _, other in pairs])


def own_runs(layout: Layout, rank: int) -> list[list[RunPair]]:
    """List for each axis what a rank holds, as runs of the whole array and of its local one."""
    cycles, spans = cycles_of(layout), spans_of(layout, rank)
    return [_own_runs(cycles.get(axis), parts) for axis, parts in enumerate(spans)]


def _own_runs(cycle: Cycle | None, spans: Sequence[slice]) -> list[RunPair]:
    pairs, used = [], 0
    for span in spans:
        length = span.stop - span.start
        if length and cycle:
            runs = common_runs(undealt(cycle.length), 0, cycle.length, cycle, span.start, span.stop)
            pairs += [(whole, own.shifted(-span.start)) for whole, own in runs]
        elif length:
            pairs.append((Run(span.start, length), Run(used, length)))
        used += length
    return pairs

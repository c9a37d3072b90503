"""Strided regions: a run along each axis."""

import itertools
from collections.abc import Iterator, Sequence

from ...layout.cuts import Cycle
from ...layout.layout import Layout, cycles_of, spans_of
from ..regions import Region
from .runs import Run, RunPair, common_runs, undealt


def strided(buffer: int, runs: Sequence[Run]) -> Region:
    """Multiply runs, one for each axis.

    >>> strided(0, [Run(5, 2), Run(1, 3, ((10, 8),))])
    Region(buffer=0, start=(5, 1), shape=(2, 10, 3), along=((0, 1), (1, 8), (1, 1)), dtype=None)
    """
    shape: list[int] = []
    along: list[tuple[int, int]] = []
    for axis, run in enumerate(runs):
        for count, step in (*run.repeats, (run.length, 1)):
            shape.append(count)
            along.append((axis, step))
    start = tuple([run.start for run in runs])
    return Region(buffer, start, tuple(shape), tuple(along) if len(shape) > len(runs) else None)


def multiplied(by_axis: Sequence[Sequence[RunPair]]) -> Iterator[tuple[Region, Region]]:
    """Given for each axis the same runs in buffers 0 and 1, yield the same boxes in the two."""
    for pairs in itertools.product(*by_axis):
        yield strided(0, [one for one, _ in pairs]), strided(1, [other for _, other in pairs])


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

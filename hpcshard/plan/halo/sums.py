"""The route that adds halos to the cells that they stand for: the adjoint of an exchange.

Several halo cells may stand for one cell, as at a corner. So a rank's part is cut into boxes whose
cells all have their terms from the same halo boxes. Each is then one sum, in one stage.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...layout.dtypes import DType
from ...layout.layout import Ints, Layout, grid_of
from ..regions import BoxOp, Reduction, Region
from ..stages import Incoming, Outgoing, Route
from ..tables import INPUT, OUTPUT
from .axes import ODD, Axis, Run, Sides, layers_in_parts
from .route import axes_of, check_regions


def sum_route(layout: Layout, dtype: DType, sides: Sides, corners: bool) -> Route:
    """Plan the sums. The route's input is the padded array, and its output the rank's part."""
    axes = axes_of(layout, sides)
    check_regions(sum(map(_count_runs, axes)), layout, sides)
    stage = _Sums(layout, dtype, [_Terms(axis) for axis in axes], corners)
    check_regions(stage.terms_at_the_ends(), layout, sides)
    return Route([stage], finish=stage.copy_the_rest)


class _Term(NamedTuple):
    """Layers of a padded array along one axis, which are added to a span of the array."""

    is_halo: bool
    part: int
    start: int
    step: int
    is_negated: bool


class _Box(NamedTuple):
    """One term of a sum. In their order the interior comes first, and what is subtracted last."""

    is_negated: bool
    layers: tuple[_Term, ...]
    source: Region

    @property
    def parts(self) -> tuple[int, ...]:
        """Those of the rank that has it."""
        return tuple(term.part for term in self.layers)


class _Span(NamedTuple):
    """Layers of the array that all have the same terms. The first is their part's own interior."""

    start: int
    length: int
    terms: list[_Term]


def _count_runs(axis: Axis) -> int:
    return sum(1 if run.step else run.stop - run.start for run in itertools.chain(*axis.beyond))


class _Terms:
    """One axis: what the layers of all parts' padded arrays are added to."""

    def __init__(self, axis: Axis) -> None:
        self.edges, self._axis = axis.edges, axis
        lo, hi = axis.edges[:-1], axis.edges[1:]
        first, last = lo - axis.low.width, hi + axis.high.width
        inside = Run(0, axis.length, 0, 1)
        pieces = [(inside, *ends, False) for ends in ((lo, hi), (first, lo), (hi, last))]
        for runs, side in zip(axis.beyond, (axis.low, axis.high), strict=True):
            for run in runs:  # layers that all stand for one are terms of their own
                layers = [run] if run.step else run.forwards()
                pieces += [(each, first, last, side.boundary in ODD) for each in layers]
        rows = []
        for number, (run, begin, end, is_negated) in enumerate(pieces):
            start, count, source = run.within(begin, end)
            turn = (count - 1) * (run.step < 0)  # to the layer that stands for the lowest
            term = number > 0, np.arange(len(lo)), start + turn - first, run.step, is_negated
            columns = np.broadcast_arrays(source - turn, source - turn + count, *term)
            rows.append(np.stack(columns, axis=1)[count > 0])
        self._rows = np.concatenate(rows)
        """For each run of layers: the range that it stands for, and the fields of a term."""
        self.spans = functools.cache(self._spans)

    def receivers(self, part: int) -> list[int]:
        """List the parts that get terms from one."""
        lo, hi = self._rows[self._rows[:, 3] == part, :2].T
        ends = np.array([self.edges.searchsorted(lo, "right") - 1, self.edges.searchsorted(hi)])
        return sorted({k for first, stop in ends.T.tolist() for k in range(first, stop)})

    def most_layers(self) -> tuple[int, int, int]:
        """Bound the layers that a part pads, that it gets terms from, and that stay on its rank."""
        axis = self._axis
        padded = axis.low.width + axis.largest + axis.high.width
        if not axis.is_split:
            return padded, padded, padded
        halos = layers_in_parts(self._rows[:, 0], self._rows[:, 1], self.edges) - np.diff(
            self.edges
        )
        return padded, axis.largest + int(halos.max()), axis.largest

    def _spans(self, part: int) -> list[_Span]:
        lo, hi = self.edges[part : part + 2].tolist()
        rows = self._rows[(self._rows[:, 0] < hi) & (self._rows[:, 1] > lo)]
        spans = []
        for start, stop in itertools.pairwise(np.unique(rows[:, :2].clip(lo, hi)).tolist()):
            covering = rows[(rows[:, 0] <= start) & (rows[:, 1] > start)].tolist()
            terms = [
                _Term(is_halo, owner, at + step * (start - first), step, is_negated)
                for first, _, is_halo, owner, at, step, is_negated in covering
            ]
            spans.append(_Span(start - lo, stop - start, terms))
        return spans


class _Sums:
    """The stage. Ranks that differ along a mesh dimension which splits nothing never meet."""

    pattern, concurrent, contiguous = None, False, False

    def __init__(self, layout: Layout, dtype: DType, axes: Sequence[_Terms], corners: bool) -> None:
        self.dtype, self.reduction = dtype, Reduction("sum", dtype, 1)
        self._mesh, self._axes, self._corners = layout.mesh, axes, corners
        self._splitters = [dims for dims, _ in grid_of(layout)]
        layers = [axis.most_layers() for axis in axes]
        padded, terms, kept = (math.prod(most[k] for most in layers) for k in range(3))
        self.traffic = self.load = padded - kept, terms - kept
        self.per_pair = min(self.load), 1

    def stays_within(self, nodes: Ints) -> bool:
        return not np.ptp(nodes[self._mesh.mesh])

    def terms_at_the_ends(self) -> int:
        """Count the terms of a rank at a corner of the mesh, which has the most as a rule."""
        counts = [
            max(sum(len(s.terms) for s in axis.spans(k)) for k in (0, len(axis.edges) - 2))
            for axis in self._axes
        ]
        return math.prod(counts) if self._corners else sum(counts)

    def transfers(self, rank: int) -> tuple[list[Outgoing], list[Incoming]]:
        ranks, own = self._around(rank)
        outgoing, incoming = [], []
        receivers = [axis.receivers(part) for axis, part in zip(self._axes, own, strict=True)]
        for parts in itertools.product(*receivers):
            for target, terms in self._sums(parts, own) if parts != own else ():
                for box in terms:
                    name = (target.start, box.is_negated, box.layers), target.start
                    outgoing.append(Outgoing(name, box.source, int(ranks[parts])))
        for target, terms in self._sums(own):
            if len(terms) > 1:
                sources = [b.source if b.parts == own else int(ranks[b.parts]) for b in terms]
                subtracted = sum(box.is_negated for box in terms)
                incoming.append(Incoming((target.start,) * 2, target, tuple(sources), subtracted))
        return outgoing, incoming

    def copy_the_rest(self, rank: int, on_gpu: bool) -> list[list[BoxOp]]:
        """Copy the cells that no halo stands for. Devices skip a copy of memory onto itself."""
        sums = self._sums(self._around(rank)[1])
        return [[BoxOp(target, [terms[0].source]) for target, terms in sums if len(terms) == 1]]

    def _around(self, rank: int) -> tuple[Ints, tuple[int, ...]]:
        """Return the ranks that share an array with one, by their parts, and that one's parts."""
        splitters = [dim for dims in self._splitters for dim in dims]
        others = [dim for dim in range(self._mesh.ndim) if dim not in splitters]
        coordinate = self._mesh.coordinate(rank) or ()
        grid: Any = self._mesh.mesh.transpose(others + splitters)
        ranks = grid[(*(coordinate[dim] for dim in others), ...)]
        ranks = ranks.reshape([len(axis.edges) - 1 for axis in self._axes])
        return ranks, tuple(np.argwhere(ranks == rank)[0].tolist())

    def _sums(
        self, parts: tuple[int, ...], sender: tuple[int, ...] | None = None
    ) -> Iterator[tuple[Region, list[_Box]]]:
        """Yield each box of a rank's part, with its terms or only those of one sender."""
        by_axis = [axis.spans(part) for axis, part in zip(self._axes, parts, strict=True)]
        for k, part in enumerate(sender or ()):
            given = [s._replace(terms=[t for t in s.terms if t.part == part]) for s in by_axis[k]]
            by_axis[k] = [span for span in given if span.terms]
        for spans in itertools.product(*by_axis):
            shape, terms = tuple(span.length for span in spans), []
            for layers in self._combinations([span.terms for span in spans]):
                along = tuple((axis, term.step) for axis, term in enumerate(layers))
                box = Region(INPUT, tuple(term.start for term in layers), shape, along)
                is_negated = sum(term.is_negated for term in layers) % 2 == 1
                terms.append(_Box(is_negated, layers, box))
            yield Region(OUTPUT, tuple(span.start for span in spans), shape), sorted(terms)

    def _combinations(self, terms: Sequence[Sequence[_Term]]) -> Iterator[tuple[_Term, ...]]:
        """Choose a term for each axis. Without corners, at most one may be of a halo."""
        if self._corners:
            yield from itertools.product(*terms)
            return
        interiors = [[term for term in own if not term.is_halo] for own in terms]
        yield from itertools.product(*interiors)
        for axis, own in enumerate(terms):
            halos = [term for term in own if term.is_halo]
            yield from itertools.product(*interiors[:axis], halos, *interiors[axis + 1 :])

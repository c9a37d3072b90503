"""Tables of boxes: all that the planner knows of a layout."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..layout.cuts import Cycle
from ..layout.layout import Ints, Layout, cycles_of, grid_of
from ..layout.placements import Partial, Replicate
from .boxes import Point, divide, volumes_of

INPUT, OUTPUT = 0, 1
"""The numbers of a route's arrays. Its scratch arrays are -1, -2, and so on."""


@dataclass(frozen=True)
class Table:
    """Boxes of a global array, one in each row, and the ranks that hold or want each."""

    array: int
    """Which of a rank's arrays its boxes lie in."""
    ranks: Ints
    """Indexed by row, term and replica. A box is the reduction of its terms; -1 is no term."""
    lo: Ints
    hi: Ints
    shift: Ints
    """What to add to a global index to get the local one."""
    kept: Ints
    """Which term of a Partial that moves unreduced, or which sub-mesh. Only equal ones meet."""
    subgroup: Ints
    """Confines a move to groups of ranks. Only rows with equal values meet."""
    cycles: dict[int, Cycle] = field(default_factory=dict)
    """The axes along which ``lo`` and ``hi`` are places of a cycle, and not indices."""

    def __len__(self) -> int:
        return len(self.ranks)

    @property
    def terms(self) -> int:
        """The number of terms of each box."""
        return int(self.ranks.shape[1])

    @property
    def replicas(self) -> int:
        """The number of ranks that hold each term."""
        return int(self.ranks.shape[2])

    @functools.cached_property
    def volumes(self) -> Ints:
        """The number of elements of each box."""
        return volumes_of(self.hi - self.lo)

    @functools.cached_property
    def heaviest(self) -> int:
        """The most elements that any one rank has."""
        weights = np.repeat(self.volumes, self.terms * self.replicas)
        return int(np.bincount(self.ranks.ravel() + 1, weights, 2)[1:].max())

    @functools.cached_property
    def most_rows(self) -> int:
        """The most boxes that any one rank has."""
        return int(np.bincount(self.ranks.ravel() + 1, minlength=2)[1:].max())

    @property
    def one_row_each(self) -> bool:
        """Whether no rank has more than one box."""
        return self.most_rows <= 1

    def take(self, rows: Any, **changes: Any) -> Table:
        """Select rows; ``changes`` replace whole fields."""
        names = {"ranks", "lo", "hi", "shift", "kept", "subgroup"} - changes.keys()
        numbers = np.arange(len(self))[rows]  # `take` is several times as fast as indexing
        taken = {name: getattr(self, name).take(numbers, axis=0) for name in names}
        return replace(self, **taken, **changes)

    def filled(self) -> Table:
        """Drop the empty boxes."""
        return self if self.volumes.all() else self.take(self.volumes > 0)

    def divided(self, part: ArrayLike, parts: ArrayLike, axes: Sequence[int]) -> Table:
        """Replace each box with one of its parts, and drop those that are empty."""
        lo, hi = divide(self.lo, self.hi, part, parts, axes)
        parted = replace(self, lo=lo, hi=hi)
        return (parted if axes else parted.take(np.asarray(part) == 0)).filled()

    def per_replica(self) -> Table:
        """Give each replica a row of its own."""
        if self.replicas == 1:
            return self
        rows = np.repeat(np.arange(len(self)), self.replicas)
        return self.take(rows, ranks=self.ranks.reshape(-1, 1, 1))

    def rows_of(self, rank: int) -> list[tuple[int, int]]:
        """List the rows in which a rank appears, with its term in each."""
        found = np.flatnonzero(self.ranks.ravel() == rank) // self.replicas
        return [divmod(index, self.terms) for index in found.tolist()]

    def meeting(self, other: Table, row: int) -> tuple[Ints, Ints, Ints]:
        """Find the rows that intersect a row of another table, and each intersection's corners."""
        lo, hi = other.lo[row], other.hi[row]
        meets = (self.kept == other.kept[row]) & (self.subgroup == other.subgroup[row])
        for axis in range(len(lo)):
            meets &= (self.lo[:, axis] < hi[axis]) & (self.hi[:, axis] > lo[axis])
        rows = np.flatnonzero(meets)
        return rows, np.maximum(self.lo[rows], lo), np.minimum(self.hi[rows], hi)


def ranks_of(*layouts: Layout) -> Ints:
    """List the ranks of some layouts' meshes."""
    ranks = np.sort(np.concatenate([layout.mesh.mesh.ravel() for layout in layouts]))
    distinct: Ints = ranks[np.diff(ranks, prepend=-1) > 0]  # np.unique is ten times as slow
    return distinct


def table_of_boxes(array: int, ranks: ArrayLike, lo: Ints, hi: Ints, at: Ints | Point) -> Table:
    """Make a table of boxes with one rank each, which keeps the box at index ``at``."""
    zeros = np.zeros(len(lo), np.int64)
    owners = np.asarray(ranks, np.int64).reshape(-1, 1, 1)
    return Table(array, owners, lo, hi, np.asarray(at, np.int64) - lo, zeros, zeros).filled()


def table_of(layout: Layout, array: int, kept: Sequence[int] = ()) -> Table:
    """Make the table of a layout, empty boxes included.

    The mesh dimensions in ``kept`` get separate rows. Other Partials become terms.
    """
    grid, placements, sizes = grid_of(layout), layout.placements, layout.mesh.shape
    groups = [
        [dim for splitters, _ in grid for dim in splitters],
        list(kept),
        [dim for dim, p in enumerate(placements) if isinstance(p, Partial) and dim not in kept],
        [dim for dim, p in enumerate(placements) if isinstance(p, Replicate) and dim not in kept],
    ]
    cells, kinds, terms, replicas = (math.prod(sizes[dim] for dim in dims) for dims in groups)
    ranks = layout.mesh.mesh.transpose([dim for dims in groups for dim in dims])
    sections = math.prod(len(edges) for _, edges in grid)
    count = sections * cells * kinds

    lo, hi, shift = np.empty((3, len(grid), count), np.int64)
    section, cell = np.divmod(np.arange(count) // kinds, cells)
    for axis, (_, edges) in reversed(list(enumerate(grid))):
        section, row = np.divmod(section, len(edges))
        cell, part = np.divmod(cell, edges.shape[1] - 1)
        lengths = edges[:, 1:] - edges[:, :-1]
        lo[axis], hi[axis] = edges[row, part], edges[row, part + 1]
        shift[axis] = (lengths.cumsum(axis=0) - lengths)[row, part] - lo[axis]
    ranks = np.tile(ranks.reshape(-1, terms, replicas), (sections, 1, 1))
    kind = np.arange(count) % kinds
    subgroup = np.zeros(count, np.int64)
    return Table(array, ranks, lo.T, hi.T, shift.T, kind, subgroup, cycles_of(layout))

"""Layouts: which rank holds which boxes of a global array."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from . import pytorch
from .chunks import translated
from .cuts import Cycle, cut_axis
from .cuts import Ints as Ints
from .dist_attr import DistAttr
from .dtypes import DType, check_op
from .mesh import ProcessMesh, as_mesh
from .owners import owners
from .placements import Partial, Placement, Replicate, Shard, format_placements, on_axis
from .values import Shape, ShapeLike, as_shape

Box = tuple[slice, ...]
Placements = Sequence[Placement]


class Layout:
    """A global shape, a mesh, and one placement for each mesh dimension. It needs no MPI.

    A short list of placements is padded with `Replicate`. None of its methods is collective.

    >>> layout = hs.Layout((5, 4), hs.ProcessMesh([0, 1]), [hs.Shard(0)])
    >>> [layout.local_shape(rank) for rank in (0, 1)]
    [(3, 4), (2, 4)]
    """

    def __init__(
        self, shape: ShapeLike, mesh: ProcessMesh | DistAttr, placements: Placements | None = None
    ) -> None:
        self._shape = as_shape(shape)
        self._mesh, given = as_target(mesh, placements, self._shape)
        if isinstance(mesh, DistAttr) and len(mesh.sharding_specs) > len(self._shape):
            raise ValueError(f"{mesh.sharding_specs} has more entries than shape {self._shape}")
        self._placements = check_axes(given, self._shape)
        self._splitters = splitters_of(self._placements, len(self._shape))
        cuts = [self._cut(axis) for axis in range(len(self._shape))]
        self._edges = [edges for edges, _ in cuts]
        self._cycles = {axis: cycle for axis, (_, cycle) in enumerate(cuts) if cycle}
        self._key = self._shape, self._mesh, tuple(self._mesh.dim_names), self._placements
        self._hash = hash(self._key)
        self._last_boxes: tuple[int, list[Box]] | None = None
        self._last_shape: tuple[int, Shape | None] | None = None

    @property
    def shape(self) -> Shape:
        """The shape of the whole array."""
        return self._shape

    @property
    def mesh(self) -> ProcessMesh:
        """The mesh."""
        return self._mesh

    @property
    def placements(self) -> list[Placement]:
        """One placement for each mesh dimension, with axes counted from the front."""
        return list(self._placements)

    def boxes(self, rank: int) -> list[Box]:
        """List the boxes of the array that a rank holds: none outside the mesh, and else one.

        Only ``sections`` and ``block`` give several. They lie in the local array in the same order.
        """
        last = self._last_boxes
        if last is None or last[0] != rank:
            ranges = self._ranges(rank)
            last = rank, [] if ranges is None else list(itertools.product(*ranges))
            self._last_boxes = last
        return list(last[1])

    def box(self, rank: int) -> Box | None:
        """Return the slices of the array that a rank holds, or None outside the mesh."""
        if self._cycles and rank in self._mesh:
            raise ValueError(
                f"with {format_placements(self._placements)} a rank holds many blocks, not one "
                "box; use boxes(rank)"
            )
        boxes = [] if self._cycles else self.boxes(rank)
        if len(boxes) > 1:
            raise ValueError(f"with sections a rank holds {len(boxes)} boxes; use boxes(rank)")
        return boxes[0] if boxes else None

    def local_shape(self, rank: int) -> Shape | None:
        """Return the shape of a rank's local array, or None outside the mesh."""
        last = self._last_shape
        if last is None or last[0] != rank:
            spans = self._spans(rank)
            lengths = (sum(s.stop - s.start for s in axis) for axis in spans or ())
            last = self._last_shape = rank, None if spans is None else tuple(lengths)
        return last[1]

    def owner(self, *indices: Any) -> Any:
        """Return the ranks of the job that hold some elements; of replicas, the first.

        It takes an integer array for each axis, from NumPy or CuPy. They broadcast, as in
        ``array[i, j]``. An index outside the array is an IndexError, and so is a negative one.

        >>> layout = hs.Layout((5, 4), hs.ProcessMesh([6, 7]), [hs.Shard(0)])
        >>> layout.owner([0, 2, 3], [1, 1, 0]).tolist()
        [6, 6, 7]
        """
        splitters = [dim for dims in self._splitters for dim in dims]
        others = [dim for dim in range(self._mesh.ndim) if dim not in splitters]
        parts = [edges.shape[1] - 1 for edges in self._edges]
        ranks = self._mesh.mesh.transpose(splitters + others).reshape(*parts, -1)[..., 0]
        return owners(indices, self._edges, self._cycles, ranks)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Layout) and self._key == other._key)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self._shape, self._mesh, self._placements)

    def __repr__(self) -> str:
        return f"Layout({self._shape}, {self._mesh!r}, {self.placements})"

    def __str__(self) -> str:
        return f"{self._shape} as {format_placements(self._placements)} on {self._mesh}"

    def _spans(self, rank: int) -> list[list[slice]] | None:
        """List a rank's range in each section of each axis; on a cycle, that of its places."""
        coordinate = self._mesh.coordinate(rank)
        if coordinate is None:
            return None
        spans = []
        for edges, dims in zip(self._edges, self._splitters, strict=True):
            part = 0
            for dim in dims:
                part = part * self._mesh.shape[dim] + coordinate[dim]
            spans.append([slice(*pair) for pair in edges[:, part : part + 2].tolist()])
        return spans

    def _ranges(self, rank: int) -> list[list[slice]] | None:
        """List a rank's range in each section or block of each axis."""
        ranges = self._spans(rank)
        if ranges is not None:
            for axis, cycle in self._cycles.items():
                starts = range(cycle.index_at(ranges[axis][0].start), cycle.length, cycle.period)
                ranges[axis] = [slice(at, min(at + cycle.block, cycle.length)) for at in starts]
        return ranges

    def _cut(self, axis: int) -> tuple[Ints, Cycle | None]:
        length, dims = self._shape[axis], self._splitters[axis]
        if not dims:
            return np.array([[0, length]], np.int64), None
        shards: list[Any] = [self._placements[dim] for dim in dims]
        return cut_axis(length, shards, [self._mesh.shape[dim] for dim in dims])


def layout_of(shape: Shape, mesh: Any, placements: Any) -> Layout:
    """Build a layout, or reuse the one that an earlier call with these arguments built."""
    if not isinstance(mesh, ProcessMesh) and pytorch.is_device_mesh(mesh):
        mesh = as_mesh(mesh)
    if isinstance(mesh, ProcessMesh) and isinstance(placements, list | tuple):
        try:
            return _remembered_layout(shape, mesh, mesh._names, tuple(placements))
        except TypeError:  # something unhashable, which Layout explains
            pass
    return Layout(shape, mesh, placements)


@functools.lru_cache(maxsize=1024)
def _remembered_layout(
    shape: Shape, mesh: ProcessMesh, names: tuple[str, ...], placements: Placements
) -> Layout:
    return Layout(shape, mesh, placements)


def resized(layout: Layout, lengths: Mapping[int, int]) -> Layout:
    """Give some axes other lengths. Their splits lose the options that fit only one length."""
    shape = [lengths.get(axis, n) for axis, n in enumerate(layout.shape)]
    placements = layout.placements
    for dim, p in enumerate(placements):
        if isinstance(p, Shard) and shape[p.dim] != layout.shape[p.dim]:
            placements[dim] = replace(p, sizes=None, sections=None)
    return Layout(shape, layout.mesh, placements)


def as_target(
    mesh: Any, placements: Any, shape: Shape | None = None
) -> tuple[ProcessMesh, tuple[Placement, ...]]:
    """Check a mesh and placements, or a DistAttr; return one placement per mesh dimension.

    Given the tensor's shape, torch's placements cut it as torch does.
    """
    if isinstance(mesh, DistAttr):
        if placements is not None:
            raise TypeError("give a DistAttr, or a mesh and placements, but not both")
        return mesh.mesh, tuple(mesh.placements)
    mesh = as_mesh(mesh)
    if not isinstance(placements, list | tuple) or not all(
        isinstance(p, Placement) or pytorch.is_placement(p) for p in placements
    ):
        raise TypeError(
            "placements must be a list of Shard(dim), Replicate() and Partial(), "
            f"one for each mesh dimension, not {placements!r}"
        )
    if len(placements) > mesh.ndim:
        raise ValueError(
            f"there is one placement for each mesh dimension, but {format_placements(placements)} "
            f"has {len(placements)} and the mesh {mesh} has {mesh.ndim}"
        )
    placements = translated(placements, mesh.shape, shape)
    return mesh, (*placements, *[Replicate()] * (mesh.ndim - len(placements)))


def splitters_of(placements: Placements, ndim: int) -> list[list[int]]:
    """List, for each tensor axis, the mesh dimensions that split it, outermost first."""
    ranked = sorted(
        (dim if p.order is None else p.order, dim, p.dim % ndim)
        for dim, p in enumerate(placements)
        if isinstance(p, Shard)
    )
    return [[dim for _, dim, split in ranked if split == axis] for axis in range(ndim)]


def grid_of(layout: Layout) -> list[tuple[list[int], Ints]]:
    """Give, for each tensor axis, its splitters and the edges of its parts in each section.

    On the axes of `cycles_of`, the edges are places and not indices.
    """
    return list(zip(layout._splitters, layout._edges, strict=True))


def cycles_of(layout: Layout) -> dict[int, Cycle]:
    """Give the cycle of each axis on which a rank holds several blocks."""
    return layout._cycles


def same_split(one: Layout, axis: int, other: Layout, other_axis: int) -> bool:
    """Tell whether two layouts on one mesh give every rank the same indices of an axis."""
    return (
        one._splitters[axis] == other._splitters[other_axis]
        and one._cycles.get(axis) == other._cycles.get(other_axis)
        and np.array_equal(one._edges[axis], other._edges[other_axis])
    )


def spans_of(layout: Layout, rank: int) -> list[list[slice]]:
    """List a rank's ranges between the edges of `grid_of`; outside the mesh, empty ranges."""
    return layout._spans(rank) or [[slice(0, 0)]] * len(layout.shape)


def ranges_of(layout: Layout, rank: int) -> list[list[slice]]:
    """List a rank's range in each section or block of each axis; outside the mesh, empty ones."""
    return layout._ranges(rank) or [[slice(0, 0)]] * len(layout.shape)


def placed_boxes(layout: Layout, rank: int) -> list[tuple[Box, Box]]:
    """Pair each of a rank's boxes with the slices of the local array that hold it."""
    ranges = layout._ranges(rank)
    if ranges is None:
        return []
    ends = [[0, *itertools.accumulate(s.stop - s.start for s in axis)] for axis in ranges]
    local = [[slice(*pair) for pair in itertools.pairwise(axis)] for axis in ends]
    return list(zip(itertools.product(*ranges), itertools.product(*local), strict=True))


def pending_op(layout: Layout) -> str | None:
    """Return the op of a layout's Partial placements, or None if it has none."""
    return next((p.op for p in layout._placements if isinstance(p, Partial)), None)


def check_dtype(layout: Layout, dtype: DType) -> None:
    """Refuse a layout whose pending reduction has no meaning for a dtype."""
    if (op := pending_op(layout)) is not None:
        check_op(op, dtype)


def check_axes(placements: Placements, shape: Shape) -> tuple[Placement, ...]:
    """Check placements against a shape, and count their axes from the front."""
    if len({p.op for p in placements if isinstance(p, Partial)}) > 1:
        raise ValueError(
            f"all Partial placements need the same op, but they are {format_placements(placements)}"
        )
    fitted = list(placements)
    for dim, p in enumerate(placements):
        if not isinstance(p, Shard):
            continue
        if not -len(shape) <= p.dim < len(shape):
            least = max(p.dim + 1, -p.dim)
            raise ValueError(
                f"{p!r} needs a tensor of at least {least} dimension{'s' * (least > 1)}, "
                f"but the shape is {shape}"
            )
        if p.dim < 0:
            fitted[dim] = on_axis(p, p.dim + len(shape))
    return tuple(fitted)

"""Indexing by slices and integers. Each rank keeps what it holds of the selection, as a view."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..layout.cuts import Cycle
from ..layout.layout import Ints, Layout, cycles_of, grid_of, layout_of, spans_of
from ..layout.mesh import ProcessMesh
from ..layout.placements import Replicate, Shard, format_placements, on_axis
from ..layout.values import Shape
from ..runtime.job import current_job
from ..tensor.dist_tensor import DistTensor, home_of

Entry = range | int | None
"""What is taken of one axis; None is a new axis."""


def view(x: DistTensor, entries: tuple[Entry, ...]) -> DistTensor:
    """Return a selection that has no integer on a split axis."""
    layout, local_key = _selection(x.layout, entries, current_job().rank)
    local = None if x.local is None else x.local[local_key]
    return DistTensor(local, layout, x.dtype, home_of(x))


def entries_of(key: Any, shape: Shape) -> tuple[Entry, ...]:
    """Spell a key out for every axis."""
    parts = list(key) if isinstance(key, tuple) else [key]
    given = sum(part is not None and part is not ... for part in parts)
    dots = [at for at, part in enumerate(parts) if part is ...]
    if len(dots) > 1:
        raise IndexError(f"an index has at most one ellipsis, but this one has {len(dots)}")
    if given > len(shape):
        raise IndexError(f"{given} indices are too many for a tensor of shape {shape}")
    at = dots[0] if dots else len(parts)
    parts[at : at + 1] = [slice(None)] * (len(shape) - given)
    axes = iter(enumerate(shape))
    return tuple(None if part is None else _entry(part, *next(axes)) for part in parts)


def _entry(part: Any, axis: int, length: int) -> range | int:
    if isinstance(part, slice):
        return range(length)[part]
    if not isinstance(part, int | np.integer) or isinstance(part, bool):
        raise TypeError(
            "a DistTensor is indexed by slices, integers, None and ..., not "
            f"{type(part).__name__}; for a mask use np.where, and for an array of indices shard_op"
        )
    if not -length <= int(part) < length:
        raise IndexError(f"index {part} is out of range for axis {axis} of length {length}")
    return int(part) % length


@functools.lru_cache(maxsize=1024)
def _selection(
    layout: Layout, entries: tuple[Entry, ...], rank: int
) -> tuple[Layout, tuple[Any, ...]]:
    """Return the layout of a selection, and the index of a rank's part in its local array."""
    placements = layout.placements
    shape: list[int] = []
    local: list[Any] = []
    axes = iter(enumerate(zip(grid_of(layout), spans_of(layout, rank), strict=True)))
    for entry in entries:
        if entry is None:
            shape.append(1)
            local.append(None)
            continue
        axis, ((dims, _), held) = next(axes)
        if isinstance(entry, int):
            local.append(entry)
            continue
        for dim, shard in zip(dims, _shards(layout, axis, entry), strict=True):
            placements[dim] = on_axis(shard, len(shape))
        shape.append(len(entry))
        cycle = cycles_of(layout).get(axis)
        local.append(_local_blocks(entry, held[0], cycle) if cycle else _local_slice(entry, held))
    return layout_of(tuple(shape), mirrored_mesh(layout, entries), placements), (*local, ...)


def mirrored_mesh(layout: Layout, entries: tuple[Entry, ...]) -> ProcessMesh:
    """Return a selection's mesh. Where an axis is taken backwards, its last rank comes first."""
    pairs = zip((entry for entry in entries if entry is not None), grid_of(layout), strict=True)
    dims = [dim for e, (own, _) in pairs if isinstance(e, range) and _descends(e) for dim in own]
    mesh = layout.mesh
    return ProcessMesh(np.flip(mesh.mesh, tuple(dims)), mesh.dim_names) if dims else mesh


def _shards(layout: Layout, axis: int, taken: range) -> list[Shard]:
    """Say how the ranks share what is taken of an axis, with one shard for each splitter."""
    dims, edges = grid_of(layout)[axis]
    shards: list[Any] = [layout.placements[dim] for dim in dims]
    if not dims or taken == range(layout.shape[axis]):
        return shards
    if cycle := cycles_of(layout).get(axis):
        is_run = taken == range(taken.start, taken.start + len(taken))
        if not taken or (is_run and taken.start % cycle.period == 0):
            return shards
        raise ValueError(
            f"a slice of axis {axis} of {format_placements(layout.placements)} has to start at a "
            f"multiple of {cycle.period} and have step 1, but it is {_shown(taken)}; "
            f"{_joining(layout, dims)}"
        )
    sizes = np.diff(_count_below(taken, edges))
    sizes = sizes[sizes.any(axis=1)]  # of the sections that are hit
    lengths = tuple(sizes.sum(axis=1).tolist()) if len(sizes) > 1 else None
    counts = [layout.mesh.shape[dim] for dim in dims]
    alike = [replace(shard, sizes=None, sections=lengths) for shard in shards]
    if lengths is None:
        parts = sizes.sum(axis=0)[:: -1 if _descends(taken) else 1]
        if extra := max(shard.extra or 0 for shard in shards):  # faces[:-1] lie as the cells do
            extra = len(taken) - int(_count_below(taken, np.array(layout.shape[axis] - extra)))
            alike = [replace(shard, extra=extra) for shard in alike]
        fits = np.array_equal(_sizes_of(alike, counts, len(taken))[0], parts)
        return alike if fits else _with_sizes(shards, parts.reshape(counts))
    if taken.step == 1 and np.array_equal(_sizes_of(alike, counts, len(taken)), sizes):
        return alike
    raise ValueError(
        f"a slice of axis {axis} of {format_placements(layout.placements)} has to lie within one "
        f"section, or take whole sections in order, but it is {_shown(taken)}; "
        f"{_joining(layout, dims)}"
    )


def _sizes_of(shards: Sequence[Shard], counts: Sequence[int], length: int) -> Ints:
    """Return the parts into which some shards, outermost first, cut each section of an axis."""
    mesh = ProcessMesh(np.arange(math.prod(counts)).reshape(counts))
    line = Layout(length, mesh, [replace(shard, dim=0, order=None) for shard in shards])
    return np.diff(grid_of(line)[0][1])


def _with_sizes(shards: Sequence[Shard], parts: Ints) -> list[Shard]:
    """Give each shard its sizes. ``parts`` has an axis for each of them."""
    sizes = [parts.sum(axis=tuple(range(depth + 1, parts.ndim))) for depth in range(parts.ndim)]
    return [
        Shard(shard.dim, sizes=own.ravel(), order=shard.order)
        for shard, own in zip(shards, sizes, strict=True)
    ]


def _local_slice(taken: range, held: Sequence[slice]) -> slice:
    """Find the taken indices in a local axis that is made of the ranges ``held``."""
    edges = np.array([(part.start, part.stop) for part in held], np.int64)
    before = _count_below(taken, edges)
    counts = before[:, 1] - before[:, 0]
    if not counts.any():
        return slice(0, 0)
    first, step = int(np.flatnonzero(counts)[0]), abs(_ascending(taken).step)
    offset = int((edges[:first, 1] - edges[:first, 0]).sum() - edges[first, 0])
    low = _ascending(taken)[int(before[first, 0])] + offset
    high = low + (int(counts.sum()) - 1) * step
    if _descends(taken):
        return slice(high, low - 1 if low else None, -step)
    return slice(low, high + 1, step)


def _local_blocks(taken: range, held: slice, cycle: Cycle) -> slice:
    """Find consecutive indices in a local axis that has the places ``held`` of a cycle."""
    part, ends = cycle.part_at(held.start), (taken.start, taken.start + len(taken))
    return slice(*(int(cycle.count_below(part, end)) for end in ends))


def _count_below(taken: range, edges: Ints) -> Ints:
    """Count the taken indices that are less than each edge."""
    ascending = _ascending(taken)
    return np.clip(-((ascending.start - edges) // ascending.step), 0, len(taken))


def _descends(taken: range) -> bool:
    return taken.step < 0 and len(taken) > 1


def _ascending(taken: range) -> range:
    if len(taken) < 2:  # its step says nothing, and may not fit into 64 bits
        return range(taken.start, taken.start + len(taken))
    return taken[::-1] if taken.step < 0 else taken


def _shown(taken: range) -> str:
    stop = "" if taken.stop < 0 else taken.stop
    return f"{taken.start}:{stop}" + (f":{taken.step}" if taken.step != 1 else "")


def _joining(layout: Layout, dims: Sequence[int]) -> str:
    whole = [Replicate() if dim in dims else p for dim, p in enumerate(layout.placements)]
    return f"first call reshard(x, x.mesh, {whole})"

"""``x[key]`` and assignments to it, where an integer may index a split axis.

Only some ranks hold what such an integer selects. They form a sub-mesh, on which it is a view.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..device.arrays import make_read_only
from ..engine.operation import Callers, collective_errors
from ..layout.layout import Layout, cycles_of, grid_of, layout_of
from ..layout.mesh import ProcessMesh
from ..layout.placements import Replicate, Shard, format_placements
from ..runtime.job import current_job
from ..tensor.dist_tensor import DistTensor, adopted, handle, home_of, is_known, known_of
from ..tensor.reshard import move
from .elementwise import assign
from .indexing import Entry, entries_of, mirrored_mesh, view


def get_item(x: DistTensor, key: Any) -> DistTensor:
    """Return a view; or for an integer on a split axis, a copy that all ranks of the mesh get."""
    if not is_known(x):
        return handle(x.mesh, x.placements, home_of(x), None, known_of(x)[1])
    try:
        entries = entries_of(key, x.shape)
    except (IndexError, TypeError):
        if not _may_be_collective(x.layout, key):
            raise
        with collective_errors("indexing", Callers(x.mesh.mesh)):
            raise
    layer, place = _layer(x, entries)
    if not place:
        return layer
    mesh = mirrored_mesh(x.layout, entries)
    copy = move(f"x[{', '.join(map(_shown, entries))}]", layer, mesh, layer.placements)
    if copy.local is not None:
        make_read_only(copy.local)
    return copy


def set_item(x: DistTensor, key: Any, value: Any) -> None:
    """Write on the ranks that hold a selection. It never communicates."""
    value = adopted(value)
    if not is_known(x) or (isinstance(value, DistTensor) and not is_known(value)):
        return
    layer, place = _layer(x, entries := entries_of(key, x.shape))
    if place and isinstance(value, DistTensor):
        if value.mesh != (mesh := mirrored_mesh(x.layout, entries)):
            raise ValueError(
                f"assignment needs its tensors on one mesh, but they are on {mesh} and on "
                f"{value.mesh}; use reshard"
            )
        if not all(value.placements[dim] == Replicate() for dim in place):
            whole = [Replicate() if k in place else p for k, p in enumerate(value.placements)]
            raise ValueError(
                "assignment never communicates, but only some ranks hold the indexed elements, and "
                f"the value is {format_placements(value.placements)}; "
                f"first call reshard(value, value.mesh, {whole})"
            )
        value = _on_sub_mesh(value, place, value.placements)
    assign(layer, value)


def _layer(x: DistTensor, entries: tuple[Entry, ...]) -> tuple[DistTensor, dict[int, int]]:
    """Return a selection as a view, and the mesh coordinates to which its integers confine it."""
    layout, grid = x.layout, grid_of(x.layout)
    given = enumerate(entry for entry in entries if entry is not None)
    integers = {k: entry for k, entry in given if isinstance(entry, int) and grid[k][0]}
    if not integers:
        return view(x, entries), {}
    place, placements, index = dict[int, int](), layout.placements, [slice(None)] * x.ndim
    for axis, entry in integers.items():
        dims, (part, local) = grid[axis][0], _find(layout, axis, entry)
        counts = [layout.mesh.shape[dim] for dim in dims]
        place |= zip(dims, map(int, np.unravel_index(part, counts)), strict=True)
        index[axis] = slice(local, local + 1)
    placements = [Replicate() if dim in place else p for dim, p in enumerate(placements)]
    layer = _on_sub_mesh(x, place, placements, index)
    axes = iter(range(x.ndim))
    rest = [0 if entry is not None and next(axes) in integers else entry for entry in entries]
    return view(layer, tuple(rest)), place


def _find(layout: Layout, axis: int, index: int) -> tuple[int, int]:
    """Return the part of an axis that has an index, and the index in that part's local array."""
    if cycle := cycles_of(layout).get(axis):
        part = index // cycle.block % cycle.parts
        return part, int(cycle.count_below(part, index))
    edges = grid_of(layout)[axis][1]
    section, part = np.argwhere((edges[:, :-1] <= index) & (index < edges[:, 1:]))[0].tolist()
    return part, int(np.diff(edges)[:section, part].sum() + index - edges[section, part])


def _on_sub_mesh(
    x: DistTensor, place: dict[int, int], placements: Any, index: Sequence[slice] = ()
) -> DistTensor:
    """Keep the ranks at some coordinates, and of each axis in ``index`` all or one local layer."""
    cut = [slice(place[k], place[k] + 1) if k in place else slice(None) for k in range(x.mesh.ndim)]
    mesh = ProcessMesh(x.mesh.mesh[tuple(cut)], x.mesh.dim_names)
    shape = [*x.shape]
    for axis, layers in enumerate(index):
        shape[axis] = shape[axis] if layers.stop is None else 1
    local = x.local[(*index, ...)] if x.local is not None and current_job().rank in mesh else None
    return DistTensor(local, layout_of(tuple(shape), mesh, placements), x.dtype, home_of(x))


def _may_be_collective(layout: Layout, key: Any) -> bool:
    """Tell whether a key has an integer on a split axis, if only it were a valid one."""
    parts = key if isinstance(key, tuple) else (key,)
    zeros = tuple(0 if np.isscalar(part) else part for part in parts)
    try:
        given = [e for e in entries_of(zeros, (1,) * len(layout.shape)) if e is not None]
    except (IndexError, TypeError):
        return False
    return any(isinstance(p, Shard) and given[p.dim] == 0 for p in layout.placements)


def _shown(entry: Entry) -> str:
    return f"{entry.start}:{entry.stop}:{entry.step}" if isinstance(entry, range) else str(entry)

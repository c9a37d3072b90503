"""Targets that several of a file's tensors fill, each its own part."""

import bisect
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ...layout.layout import Layout, cycles_of, grid_of, layout_of, spans_of
from ...layout.mesh import ProcessMesh
from ...layout.placements import Replicate, Shard
from ...layout.values import Shape, as_int, as_range
from ..moving.block_moves import Selection
from .choosing import shape_of
from .targets import Target


def tiling(name: str, shape: Shape, indices: Mapping[str, Any]) -> list[Selection]:
    """Read the index of each part, by its path in the file. They must fill the target just once."""
    parts = {path: _selection(name, shape, path, index) for path, index in indices.items()}
    boxes = {path: list(map(as_range, part)) for path, part in parts.items()}
    if pair := _first_overlap({path: box for path, box in boxes.items() if all(box)}):
        first, second = (f"{path!r} at {written(parts[path])}" for path in pair)
        raise ValueError(
            f"rename puts {first} and {second} of {name}, but these overlap; give each a part of "
            "its own"
        )
    filled, size = sum(math.prod(map(len, box)) for box in boxes.values()), math.prod(shape)
    if filled < size:
        some = ", ".join(f"{path!r} at {written(parts[path])}" for path in list(parts)[:4])
        raise ValueError(
            f"the parts of {name} leave {size - filled} of its {size} elements unfilled: its shape "
            f"is {shape}, and it gets {some}{', ...' * (len(parts) > 4)}; rename a tensor of the "
            "file to each part"
        )
    return list(parts.values())


def written(part: Selection) -> str:
    """Write a part as an index."""
    texts = (
        str(s) if isinstance(s, int) else f"{s.start}:{s.stop}" + f":{s.step}" * (s.step > 1)
        for s in part
    )
    return f"[{', '.join(texts)}]"


def part_of(name: str, target: Target, part: Selection, rank: int) -> Target | None:
    """See a part of a target as a tensor of its own; None on a rank that has no share in that."""
    if (layout := target.layout) is None:
        index = [s if isinstance(s, int) else slice(s.start, s.stop, s.step) for s in part]
        return Target(target.array[(*index, ...)], shape_of(part), target.dtype, None)
    ranks, placements = layout.mesh.mesh, list[Any](layout.placements)
    local: list[Any] = []
    for axis, (dims, edges) in enumerate(grid_of(layout)):
        wanted, rows = as_range(part[axis]), edges.tolist()
        new_axis, counts = len(shape_of(part[:axis])), [layout.mesh.shape[dim] for dim in dims]
        spans = spans_of(layout, rank)[axis]
        starts = np.cumsum([0, *(span.stop - span.start for span in spans)]).tolist()
        touched = [k for k, row in enumerate(rows) if _between(wanted, row[0], row[-1])] or [0]
        first, last = touched[0], touched[-1]
        if wanted == range(rows[first][0], rows[last][-1]) and isinstance(part[axis], range):
            local.append(slice(starts[first], starts[last + 1]))
            for dim in dims:
                sections = placements[dim].sections and placements[dim].sections[first : last + 1]
                placements[dim] = replace(placements[dim], dim=new_axis, sections=sections)
            continue
        if first != last or axis in cycles_of(layout):
            raise ValueError(
                f"rename cannot fill {written(part)} of {name}, which is {layout}: a part lies "
                "within one section or takes whole ones, and takes all of a block-cyclic axis"
            )
        mine, shift = _between(wanted, spans[first].start, spans[first].stop), starts[first]
        shift -= spans[first].start
        if isinstance(part[axis], int):
            if not mine:
                return None
            local.append(mine[0] + shift)
            holder = bisect.bisect_right(rows[first], mine[0]) - 1
            for dim, at in zip(dims, np.unravel_index(holder, counts or [1]), strict=False):
                ranks, placements[dim] = ranks.take([at], dim), Replicate()
            continue
        local.append(slice(mine[0] + shift, mine[-1] + shift + 1, mine.step) if mine else slice(0))
        sizes = np.diff([bisect.bisect_left(wanted, edge) for edge in rows[first]])
        for depth, dim in enumerate(dims, start=1):
            totals = sizes.reshape(math.prod(counts[:depth]), -1).sum(axis=1).tolist()
            placements[dim] = Shard(new_axis, sizes=totals, order=placements[dim].order)
    inner: Layout = layout_of(shape_of(part), ProcessMesh(ranks, layout.mesh.dim_names), placements)
    return Target(target.array[(*local, ...)], inner.shape, target.dtype, inner)


def _selection(name: str, shape: Shape, path: str, index: Any) -> Selection:
    items = list(index) if isinstance(index, tuple) else [index]
    at = next((k for k, item in enumerate(items) if item is ...), len(items))
    del items[at : at + 1]
    items[at:at] = [slice(None)] * (len(shape) - len(items))
    try:
        pairs = zip(items, shape, strict=True)
        part = tuple(range(n)[s if isinstance(s, slice) else as_int(s, "")] for s, n in pairs)
        if all(isinstance(s, int) or s.step > 0 for s in part):
            return part
    except (TypeError, ValueError, IndexError):
        pass
    raise ValueError(
        f"rename gives {path!r} the index {index!r}, which does not fit {name} of shape {shape}; "
        "an index has integers, slices with positive steps, and ..."
    )


def _first_overlap(boxes: Mapping[str, list[range]]) -> tuple[str, str] | None:
    """Sweep along the axis on which the boxes begin in the most places."""
    if not boxes:
        return None
    boxes = {path: box or [range(1)] for path, box in boxes.items()}
    variety = [len({r.start for r in ranges}) for ranges in zip(*boxes.values(), strict=True)]
    axis, begun = variety.index(max(variety)), list[str]()
    for path in sorted(boxes, key=lambda path: boxes[path][axis].start):
        begun = [other for other in begun if boxes[other][axis][-1] >= boxes[path][axis].start]
        for other in begun:
            if all(map(_meet, boxes[other], boxes[path])):
                return other, path
        begun.append(path)
    return None


def _meet(one: range, other: range) -> bool:
    """The remainders of one range by the other's step repeat after that many."""
    return any(at in other for at in _between(one, other.start, other.stop)[: other.step])


def _between(indices: range, start: int, stop: int) -> range:
    return indices[bisect.bisect_left(indices, start) : bisect.bisect_left(indices, stop)]

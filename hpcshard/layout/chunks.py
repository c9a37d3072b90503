"""torch's placements as ours.

torch fills the first parts of an axis, and may leave the last ones empty. Where several mesh
dimensions split an axis, it gives their order as strides: FSDP2 splits within the parts that tensor
parallelism has made, though its mesh dimension comes first.
"""

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from . import pytorch
from .placements import Partial, Placement, Replicate, Shard
from .values import Shape


def translated(placements: Sequence[Any], counts: Sequence[int], shape: Shape | None) -> list[Any]:
    """Replace torch's placements among some, as `from_specs` does."""
    specs = {d: pytorch.spec_of(p) for d, p in enumerate(placements) if pytorch.is_placement(p)}
    theirs_split = any(spec.axis is not None for spec in specs.values())
    if theirs_split and any(isinstance(placement, Shard) for placement in placements):
        raise TypeError(
            f"torch's Shard and hpcshard's cut differently, but {list(placements)} has both; "
            "use one of them"
        )
    found = from_specs(specs, counts, shape)
    return [found.get(dim, placement) for dim, placement in enumerate(placements)]


def from_specs(
    specs: Mapping[int, pytorch.Spec], counts: Sequence[int], shape: Shape | None
) -> dict[int, Placement]:
    """Translate the placements along some dimensions of a mesh of the shape ``counts``.

    Without the tensor's shape, splits get their order but no sizes.
    """
    found: dict[int, Placement] = {}
    strides: dict[int, dict[int, int]] = {}
    for dim, (axis, stride, op) in specs.items():
        if axis is None:
            found[dim] = Replicate() if op is None else Partial(op)
        elif shape is not None and not -len(shape) <= axis < len(shape):
            found[dim] = Shard(axis)  # which the layout refuses
        else:
            strides.setdefault(axis % len(shape) if shape else axis, {})[dim] = stride
    for axis, by_dim in strides.items():
        found |= _splits(axis, by_dim, counts, None if shape is None else shape[axis])
    return found


def _splits(
    axis: int, strides: dict[int, int], counts: Sequence[int], length: int | None
) -> dict[int, Shard]:
    """Translate the splits of one axis, given the stride along each mesh dimension."""
    dims = _outermost_first(strides, counts)
    if dims is None:
        return _in_sections(axis, strides, counts, length)
    splits, outer = {}, [] if length is None else [length]
    for depth, dim in enumerate(dims):
        rows = [_chunks(part, counts[dim]) for part in outer]
        outer = list(itertools.chain(*rows))
        sizes = None if all(map(_is_balanced, rows)) else outer
        splits[dim] = Shard(axis, sizes=sizes, order=None if dims == sorted(dims) else depth)
    return splits


def _outermost_first(strides: dict[int, int], counts: Sequence[int]) -> list[int] | None:
    """Order mesh dimensions. A stride counts the parts made before it by later dimensions."""
    dims: list[int] = []
    for dim in sorted(strides, reverse=True):
        parts = list(itertools.accumulate((counts[d] for d in dims), operator.mul, initial=1))
        if strides[dim] not in parts:
            return None
        dims.insert(parts.index(strides[dim]), dim)
    return dims


def _in_sections(
    axis: int, strides: dict[int, int], counts: Sequence[int], length: int | None
) -> dict[int, Shard]:
    """Translate a stride that is no order, as that of fused weights."""
    if len(strides) == 1 and length is not None:
        ((dim, stride),) = strides.items()
        sections = _chunks(length, stride)
        if all(_is_balanced(_chunks(section, counts[dim])) for section in sections):
            return {dim: Shard(axis, sections=sections)}
    raise ValueError(
        f"torch and hpcshard cut the sections of axis {axis} differently, with the split factors "
        f"{list(strides.values())} on a mesh of shape {list(counts)}; move the tensor to plain "
        "Shard placements first"
    )


def _chunks(length: int, count: int) -> list[int]:
    """Return the lengths that ``torch.chunk`` gives, with those of the empty parts."""
    full = -(-length // count)
    return [max(min(full, length - k * full), 0) for k in range(count)]


def _is_balanced(sizes: list[int]) -> bool:
    return sizes[0] - sizes[-1] <= 1

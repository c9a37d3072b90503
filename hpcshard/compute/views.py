"""Other ways to look at a tensor's memory: transposed, or as one number."""

from collections.abc import Sequence
from typing import Any

from ..device.arrays import on_host
from ..layout.layout import layout_of
from ..layout.placements import Replicate, Shard, format_placements, on_axis
from ..layout.values import as_axis
from ..tensor.dist_tensor import DistTensor, handle, home_of, is_known


def transpose(x: DistTensor, axes: Sequence[Any]) -> DistTensor:
    """Permute the axes."""
    if not is_known(x):
        return handle(x.mesh, x.placements, home_of(x))
    if len(axes) == 1 and (axes[0] is None or isinstance(axes[0], tuple | list)):
        axes = axes[0] or ()
    order = [as_axis(axis, x.ndim) for axis in axes] or list(reversed(range(x.ndim)))
    if sorted(order) != list(range(x.ndim)):
        raise ValueError(f"transpose needs each of the {x.ndim} axes once, not {tuple(axes)}")
    placements = [
        on_axis(p, order.index(p.dim)) if isinstance(p, Shard) else p for p in x.placements
    ]
    layout = layout_of(tuple(x.shape[axis] for axis in order), x.mesh, placements)
    local = None if x.local is None else x.local.transpose(order)
    return DistTensor(local, layout, x.dtype, home_of(x))


def item(x: DistTensor) -> Any:
    """Return the one element as a Python number."""
    if x.local is None:
        raise ValueError(f"this rank is outside the tensor's mesh, {x.mesh}")
    if any(extent != 1 for extent in x.shape):
        raise ValueError(
            f"only a tensor of one element is a number or a truth value, but the shape is {x.shape}"
        )
    if not _is_everywhere(x):
        raise ValueError(
            f"item needs the value on every rank, but it is {format_placements(x.placements)}; "
            "first call reshard(x, x.mesh, [Replicate()])"
        )
    return on_host(x.local, x.dtype).item()


def text(x: DistTensor, spec: str | None) -> str:
    """Format a 0-d tensor as NumPy formats its value; without ``spec``, as ``str`` does."""
    if not spec and (x.local is None or x.shape or not _is_everywhere(x)):
        return repr(x)
    if x.local is not None and x.shape:
        raise TypeError(
            f"only a 0-d tensor takes a format such as {spec!r}, but the shape is {x.shape}; "
            "reduce it first, as in x.sum()"
        )
    return str(on_host(x.local, x.dtype)) if spec is None else format(item(x), spec)


def _is_everywhere(x: DistTensor) -> bool:
    pairs = zip(x.placements, x.mesh.shape, strict=True)
    return all(placement == Replicate() or size == 1 for placement, size in pairs)

"""Operations that never communicate: ufuncs, astype, transpose and item."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..device.arrays import as_data, copy_into, copy_to, on_host
from ..device.host import HOST
from ..device.seam import Array, Device
from ..device.selection import device_of
from ..layout.dtypes import EXTENDED, DType, accumulator, as_dtype
from ..layout.layout import Layout, check_dtype, layout_of, pending_op, ranges_of, same_split
from ..layout.placements import (
    Partial,
    Placement,
    Replicate,
    Shard,
    format_placements,
    on_axis,
    resolved,
)
from ..layout.values import as_axis
from ..runtime.job import current_job
from ..tensor.dist_tensor import DistTensor, as_tensor, handle, home_of, is_known, known_of

# The ufuncs that commute with a pending reduction, when all their operands are terms of it.
_OF_TERMS: dict[str, set[Any]] = {
    "sum": {np.add, np.subtract, np.negative, np.positive, np.conjugate},
    "prod": {np.multiply},
    "max": {np.maximum},
    "min": {np.minimum},
    "any": {np.logical_or, np.bitwise_or},
    "all": {np.logical_and, np.bitwise_and},
}
_OF_TERMS["avg"] = _OF_TERMS["sum"]


def apply(ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    """Apply a ufunc to tensors, numbers and whole arrays, with broadcasting."""
    name = ufunc.__name__
    (out,) = options.pop("out", (None,))[:1]
    if method != "__call__" or ufunc.nout != 1 or ufunc.signature or options:
        raise TypeError(
            f"DistTensor supports plain elementwise calls with one result and no option but out; "
            f"for this use of {name}, wrap it in shard_op"
        )
    operands = [_as_operand(thing) for thing in inputs]
    tensors = [thing for thing, _ in operands if isinstance(thing, DistTensor)]
    if out is not None:
        tensors.append(as_tensor(out, "out"))
    device = home_of(tensors[0])
    if any(
        x.mesh != tensors[0].mesh or (x.local is not None and home_of(x) is not device)
        for x in tensors
    ):
        raise ValueError(
            f"{name} needs its tensors on one mesh and device, but they are "
            f"{' and '.join(f'on {x.mesh} ({x.device})' for x in tensors)}; "
            "use reshard or x.to(device)"
        )
    if not all(map(is_known, tensors)):
        return out if out is not None else handle(tensors[0].mesh, tensors[0].placements, device)

    with np.errstate(all="ignore"):
        dtype = as_dtype(ufunc(*(x if d is None else np.empty(0, d) for x, d in operands)).dtype)
    layout = _result_layout(ufunc, operands, tensors, dtype)
    if out is not None and (
        not _same_parts(out.layout, layout) or not _casts(dtype, out.dtype, layout)
    ):
        raise ValueError(
            f"the result of {name} is {dtype} {layout}, but out is {out.dtype} {out.layout}"
        )
    if tensors[0].local is None:
        return out if out is not None else DistTensor(None, layout, dtype, device)

    # A GPU computes in bfloat16 itself only where all operands and the result have that dtype.
    alike = name if all(d is None or d == dtype for _, d in operands) else None
    is_narrow = (
        dtype in EXTENDED and device.computable(dtype, alike) == dtype and device is not HOST
    )
    number = dtype.type if is_narrow else lambda x: x
    parts = [number(x) if d is None else _part(x, d, layout, device, alike) for x, d in operands]
    function = getattr(device.xp, name, None) if device is not HOST else ufunc
    if function is None:
        raise TypeError(f"CuPy has no {name}; wrap a function of your own in shard_op")
    if out is not None and out.dtype == dtype == device.computable(dtype, alike):
        function(*parts, out=out.local)
        return out
    local = device.xp.asarray(function(*parts))
    local = device.cast(local, local.dtype, dtype if out is None else out.dtype)
    if out is not None:
        copy_into(out.local, local)
        return out
    if not local.flags.c_contiguous:
        local = copy_to(device, local, dtype)
    return DistTensor(local, layout, dtype, device)


def astype(x: DistTensor, dtype: Any) -> DistTensor:
    """Convert each element."""
    to = as_dtype(dtype)
    if not is_known(x):
        return handle(x.mesh, x.placements, home_of(x), known_of(x)[0], to)
    if pending_op(x.layout) and not _keeps_terms(x.dtype, to):
        raise ValueError(_needs_value(f"astype({to})", x))
    check_dtype(x.layout, to)
    local = None
    if x.local is not None:
        local = home_of(x).cast(x.local, x.dtype, to)
        if local is x.local or not local.flags.c_contiguous:
            local = copy_to(home_of(x), local, to)
    return DistTensor(local, x.layout, to, home_of(x))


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
    if any(
        p != Replicate() and size > 1 for p, size in zip(x.placements, x.mesh.shape, strict=True)
    ):
        raise ValueError(
            f"item needs the value on every rank, but it is {format_placements(x.placements)}; "
            "first call reshard(x, x.mesh, [Replicate()])"
        )
    return on_host(x.local, x.dtype).item()


def _as_operand(thing: Any) -> tuple[Any, DType | None]:
    """Pair an operand with its dtype. Python's numbers have none: they adapt, as in NumPy."""
    if isinstance(thing, DistTensor):
        return thing, known_of(thing)[1]
    if type(thing) in (bool, int, float, complex):
        return thing, None
    return as_data(thing, "an operand")


def _result_layout(
    ufunc: np.ufunc,
    operands: Sequence[tuple[Any, Any]],
    tensors: Sequence[DistTensor],
    dtype: DType,
) -> Layout:
    shape = np.broadcast_shapes(*(x.shape for x, d in operands if d is not None), tensors[-1].shape)
    mesh = tensors[0].mesh
    inputs = [x for x, _ in operands if isinstance(x, DistTensor)]
    placements: list[Placement] = [Replicate()] * mesh.ndim
    for x in reversed(tensors):  # so that the first has the last word
        extra = len(shape) - x.ndim
        for dim, p in enumerate(x.placements):
            if isinstance(p, Shard) and x.shape[p.dim] == shape[p.dim + extra]:
                placements[dim] = on_axis(p, p.dim + extra)
    for dim in range(mesh.ndim):
        terms = [x for x in inputs if isinstance(x.placements[dim], Partial)]
        if terms:
            mixed = len({pending_op(x.layout) for x in inputs} - {None}) > 1
            if (
                mixed
                or placements[dim] != Replicate()
                or not _commutes(ufunc, operands, terms, dtype)
            ):
                raise ValueError(_needs_value(ufunc.__name__, terms[0]))
            placements[dim] = terms[0].placements[dim]
    try:
        layout = layout_of(shape, mesh, placements)
    except ValueError:  # the tensors' sizes or sections do not combine
        layout = layout_of(shape, mesh, _fitted(tensors[0].placements, tensors[0].shape, shape))
    for x in inputs:
        extra = len(shape) - x.ndim
        split = {p.dim for p in x.placements if isinstance(p, Shard)}
        if not all(same_split(x.layout, axis, layout, axis + extra) for axis in split):
            wanted = _fitted(layout.placements, shape, x.shape)
            raise ValueError(
                f"{ufunc.__name__} never communicates, but an operand is {x.layout} and the result "
                f"{format_placements(layout.placements)}; first call reshard(x, x.mesh, {wanted})"
            )
    return layout


def _fitted(
    placements: Sequence[Placement], shape: Sequence[int], to: Sequence[int]
) -> list[Placement]:
    """Carry placements over to a shape that broadcasts with their own."""
    extra = len(to) - len(shape)
    return [
        on_axis(p, p.dim + extra)
        if isinstance(p, Shard) and p.dim + extra >= 0 and to[p.dim + extra] == shape[p.dim]
        else Replicate()
        for p in placements
    ]


def _commutes(
    ufunc: np.ufunc, operands: Sequence[tuple[Any, Any]], terms: Sequence[DistTensor], dtype: DType
) -> bool:
    """Tell whether applying a ufunc to each term, then reducing, gives the right value."""
    op = pending_op(terms[0].layout) or ""
    if not all(_keeps_terms(x.dtype, dtype) for x in terms):
        return False
    if len(terms) == len(operands):
        return ufunc in _OF_TERMS[op]
    divides = ufunc is np.true_divide and operands[0][0] is terms[0]
    # A term of 0 would turn into NaN where the value turns into infinity.
    numbers = [x for x, _ in operands if isinstance(x, int | float | complex | np.ndarray)]
    finite = all(np.isfinite(x).all() and (not divides or np.all(x)) for x in numbers)
    return op in ("sum", "avg") and (ufunc is np.multiply or divides) and finite


def _keeps_terms(dtype: DType, to: DType) -> bool:
    """Tell whether terms may be converted one by one. Integers wrap, narrower floats overflow."""
    return dtype == to or (accumulator(dtype).kind in "fc" and bool(np.can_cast(dtype, to)))


def _needs_value(what: str, x: DistTensor) -> str:
    return (
        f"{what} of the terms of {format_placements(x.placements)} would give a wrong value; "
        f"first call reshard(x, x.mesh, {resolved(x.placements)})"
    )


def _same_parts(one: Layout, other: Layout) -> bool:
    pending = [[p if isinstance(p, Partial) else None for p in x.placements] for x in (one, other)]
    axes = range(len(one.shape))
    return pending[0] == pending[1] and all(same_split(one, axis, other, axis) for axis in axes)


def _casts(dtype: DType, to: DType, layout: Layout) -> bool:
    if pending_op(layout):
        return _keeps_terms(dtype, to)
    return bool(np.can_cast(accumulator(dtype), accumulator(to), "same_kind"))


def _part(thing: Any, dtype: DType, layout: Layout, device: Device, ufunc: str | None) -> Array:
    """Return what this rank needs of an operand, ready for the device's arithmetic."""
    array, split = thing, set()
    if isinstance(thing, DistTensor):
        array, split = thing.local, {p.dim for p in thing.placements if isinstance(p, Shard)}
    extra = len(layout.shape) - array.ndim
    for axis in {p.dim - extra for p in layout.placements if isinstance(p, Shard)} - split:
        if axis >= 0 and array.shape[axis] == layout.shape[axis + extra]:
            ranges = ranges_of(layout, current_job().rank)
            pieces = [array[(slice(None),) * axis + (part,)] for part in ranges[axis + extra]]
            array = pieces[0] if len(pieces) == 1 else device_of(array).xp.concatenate(pieces, axis)
    if device_of(array) is not device:
        array = copy_to(device, array, dtype)
    return device.cast(array, dtype, device.computable(dtype, ufunc))

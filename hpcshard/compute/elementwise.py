"""Operations that never communicate: ufuncs, assignment and astype."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..device.array_checks import check_data
from ..device.arrays import as_data, copy_into, copy_to, is_read_only, overlap, same_view
from ..device.base import Array, Device
from ..device.host import HOST
from ..device.selection import device_of
from ..device.torch_memory import mark_written
from ..layout.dtypes import EXTENDED, DType, accumulator, as_dtype
from ..layout.layout import Layout, check_dtype, layout_of, pending_op, same_split
from ..layout.placements import (
    Partial,
    Placement,
    Replicate,
    Shard,
    format_placements,
    on_axis,
    resolved,
)
from ..tensor.creation import fill_if_idle, own_part
from ..tensor.dist_tensor import DistTensor, adopted, as_tensor, handle, home_of, is_known, known_of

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
    (out,) = options.pop("out", (None,))[:1]
    if method != "__call__" or ufunc.nout != 1 or ufunc.signature or options:
        raise TypeError(
            f"DistTensor supports plain elementwise calls with one result and no option but out; "
            f"for this use of {ufunc.__name__}, wrap it in shard_op"
        )
    return combine(ufunc, inputs, out)


def combine(ufunc: Any, inputs: Sequence[Any], out: DistTensor | None = None) -> DistTensor:
    """Apply a NumPy function that works element by element: a ufunc, or `numpy.where`."""
    name = ufunc.__name__
    operands = [_as_operand(thing) for thing in inputs]
    tensors = [thing for thing, _ in operands if isinstance(thing, DistTensor)]
    if out is not None:
        tensors.append(out := as_tensor(out, "out"))
    device = _common_device(name, tensors)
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

    if out is not None:
        _check_writable(out)
    with device.current():
        local = _compute(ufunc, operands, layout, dtype, device, out)
    if out is not None:
        mark_written((out.local,), name)
    return out if out is not None else DistTensor(local, layout, dtype, device)


def _compute(
    ufunc: Any,
    operands: Sequence[tuple[Any, DType | None]],
    layout: Layout,
    dtype: DType,
    device: Device,
    out: DistTensor | None,
) -> Array:
    """Work out this rank's part of a result, in ``out`` if that is given."""
    name = ufunc.__name__
    # A GPU computes in bfloat16 itself only where all operands and the result have that dtype.
    alike = name if all(d is None or d == dtype for _, d in operands) else None
    is_narrow = (
        dtype in EXTENDED and device.computable(dtype, alike) == dtype and device is not HOST
    )
    number = dtype.type if is_narrow else lambda x: x
    parts = [
        number(x)
        if d is None
        else device.cast(_part(x, d, layout, device), d, device.computable(d, alike))
        for x, d in operands
    ]
    function = getattr(device.xp, name, None) if device is not HOST else ufunc
    if function is None:
        raise TypeError(f"CuPy has no {name}; wrap a function of your own in shard_op")
    if out is not None and out.dtype == dtype == device.computable(dtype, alike):
        return function(*parts, out=out.local)
    local = device.xp.asarray(function(*parts))
    local = device.cast(local, local.dtype, dtype if out is None else out.dtype)
    if out is not None:
        copy_into(out.local, local)
        return out.local
    return local if local.flags.c_contiguous else copy_to(device, local, dtype)


def assign(target: DistTensor, value: Any) -> None:
    """Set all elements of a tensor, broadcasting and converting as ``array[...] = value`` does."""
    value = adopted(value)
    tensors = [target, value] if isinstance(value, DistTensor) else [target]
    device = _common_device("assignment", tensors)
    if not all(map(is_known, tensors)):
        return
    layout = target.layout
    if isinstance(value, list | tuple | range):  # NumPy refuses numbers that are out of range
        check_data(value, "the value")
        dtype = None
    else:
        value, dtype = _as_operand(value)
    if dtype is None:
        value, dtype = np.asarray(value, target.dtype), target.dtype
    while value.ndim > target.ndim and value.shape[0] == 1 and not _is_split(value, 0):
        value = value[0, ...]
    pairs = zip(reversed(value.shape), reversed(target.shape), strict=False)
    if value.ndim > target.ndim or any(extent not in (1, full) for extent, full in pairs):
        raise ValueError(f"a value of shape {value.shape} does not broadcast to {target.shape}")
    are_terms = isinstance(value, DistTensor) and pending_op(value.layout) is not None
    if isinstance(value, DistTensor):
        _check_splits("assignment", value, layout)
    if are_terms and (
        _pending(value.layout) != _pending(layout) or not _keeps_terms(dtype, target.dtype)
    ):
        raise ValueError(needs_value("assignment", value))
    if target.local is None:
        return
    _check_writable(target)
    if not are_terms and fill_if_idle(target):
        mark_written((target.local,), "assignment")
        return
    part = _part(value, dtype, layout, device)
    if same_view(part, target.local):  # as at the end of x[1:] += 1
        return
    with device.current():
        part = device.cast(part, dtype, target.dtype)
    if overlap(part, target.local):
        part = copy_to(device, part, target.dtype)
    copy_into(target.local, part)
    mark_written((target.local,), "assignment")


def astype(x: DistTensor, dtype: Any) -> DistTensor:
    """Convert each element."""
    to = as_dtype(dtype)
    if not is_known(x):
        return handle(x.mesh, x.placements, home_of(x), known_of(x)[0], to)
    if pending_op(x.layout) and not _keeps_terms(x.dtype, to):
        raise ValueError(needs_value(f"astype({to})", x))
    check_dtype(x.layout, to)
    local = None
    if x.local is not None:
        with home_of(x).current():
            local = home_of(x).cast(x.local, x.dtype, to)
        if local is x.local or not local.flags.c_contiguous:
            local = copy_to(home_of(x), local, to)
    return DistTensor(local, x.layout, to, home_of(x))


def needs_value(what: str, x: DistTensor) -> str:
    """Say that something cannot be done to the terms of a Partial tensor."""
    return (
        f"{what} of the terms of {format_placements(x.placements)} would give a wrong value; "
        f"first call reshard(x, x.mesh, {resolved(x.placements)})"
    )


def _check_writable(x: DistTensor) -> None:
    if is_read_only(x.local):
        raise ValueError(
            "this tensor is read-only, as is the copy that an integer on a split axis gives; "
            "to change the indexed tensor, assign to it, as in x[3] = x[3] + 1"
        )


def _common_device(name: str, tensors: Sequence[DistTensor]) -> Device:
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
    return device


def _as_operand(thing: Any) -> tuple[Any, DType | None]:
    """Pair an operand with its dtype. Python's numbers have none: they adapt, as in NumPy."""
    if isinstance(thing := adopted(thing), DistTensor):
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
    shapes = [x.shape for x, d in operands if d is not None]
    try:
        shape = np.broadcast_shapes(*shapes, tensors[-1].shape)
    except ValueError as error:
        if all(isinstance(x, DistTensor) or d is None for x, d in operands):
            raise
        raise ValueError(
            f"{str(error).rstrip('.')}; a plain array is matched with the whole tensor, so combine "
            "one that is for this rank's part with x.local"
        ) from None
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
                raise ValueError(needs_value(ufunc.__name__, terms[0]))
            placements[dim] = terms[0].placements[dim]
    try:
        layout = layout_of(shape, mesh, placements)
    except ValueError:  # the tensors' sizes or sections do not combine
        layout = layout_of(shape, mesh, _fitted(tensors[0].placements, tensors[0].shape, shape))
    for x in inputs:
        _check_splits(ufunc.__name__, x, layout)
    return layout


def _check_splits(name: str, x: DistTensor, result: Layout) -> None:
    """Refuse an operand of which some rank lacks what its part of the result needs."""
    extra = len(result.shape) - x.ndim
    split = {p.dim for p in x.placements if isinstance(p, Shard)}
    if not all(same_split(x.layout, axis, result, axis + extra) for axis in split):
        wanted = _fitted(result.placements, result.shape, x.shape)
        raise ValueError(
            f"{name} never communicates, but an operand is {x.layout} and the result "
            f"{format_placements(result.placements)}; first call reshard(x, x.mesh, {wanted})"
        )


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


def _same_parts(one: Layout, other: Layout) -> bool:
    alike = all(same_split(one, axis, other, axis) for axis in range(len(one.shape)))
    return alike and _pending(one) == _pending(other)


def _is_split(x: Any, axis: int) -> bool:
    return isinstance(x, DistTensor) and any(p.is_shard(axis) for p in x.placements)


def _pending(layout: Layout) -> list[Partial | None]:
    return [p if isinstance(p, Partial) else None for p in layout.placements]


def _casts(dtype: DType, to: DType, layout: Layout) -> bool:
    if pending_op(layout):
        return _keeps_terms(dtype, to)
    return bool(np.can_cast(accumulator(dtype), accumulator(to), "same_kind"))


def _part(thing: Any, dtype: DType, layout: Layout, device: Device) -> Array:
    """Return what this rank needs of an operand, on a device."""
    array, split = thing, set()
    if isinstance(thing, DistTensor):
        array, split = thing.local, {p.dim for p in thing.placements if isinstance(p, Shard)}
    extra = len(layout.shape) - array.ndim
    for axis in {p.dim - extra for p in layout.placements if isinstance(p, Shard)} - split:
        if axis >= 0 and array.shape[axis] == layout.shape[axis + extra]:
            array = own_part(array, axis, layout, axis + extra)
    return array if device_of(array) is device else copy_to(device, array, dtype)

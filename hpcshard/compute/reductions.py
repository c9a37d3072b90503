"""Reductions along tensor axes: each rank reduces its part, and a reshard resolves the Partial."""

import math
from typing import Any

import numpy as np

from ..device.arrays import fill
from ..device.base import Array, Device
from ..engine.operation import Callers, collective_errors
from ..layout.dtypes import DTYPES, DType, accumulator, as_dtype, check_op
from ..layout.layout import layout_of, pending_op
from ..layout.placements import Partial, Placement, Shard, on_axis, resolved
from ..layout.values import as_axis
from ..tensor.dist_tensor import DistTensor, handle, home_of, is_known
from ..tensor.reshard import move
from .local_work import checked


def reduce_axes(
    x: DistTensor, name: str, axis: Any, keepdims: bool, unset: dict[str, Any]
) -> DistTensor:
    """Reduce as the NumPy method of that name does."""
    if not is_known(x):
        return handle(x.mesh, [], home_of(x))
    op = "sum" if name == "mean" else name
    ranks = Callers(x.mesh.mesh)
    with collective_errors(name, ranks):
        # np.sum(x) and its kin call the methods with dtype=None and out=None.
        if odd := [key for key in unset if key not in ("dtype", "out") or unset[key] is not None]:
            raise TypeError(f"{name} takes axis and keepdims, not {odd[0]}")
        axes, keepdims = _axes(axis, x.ndim), bool(keepdims)
        dtype = _result_dtype(name, x.dtype)
        check_op(op, dtype)
        count = math.prod(x.shape[k] for k in axes)
        if count == 0 and name in ("max", "min"):
            raise ValueError(f"{name} of no values: axes {axes} of shape {x.shape} are empty")
    operation = f"{name}(axis={axes})"
    if (pending := pending_op(x.layout)) and (pending != op or dtype != x.dtype):
        x = move(operation, x, x.mesh, resolved(x.placements))

    kept = [k for k in range(x.ndim) if keepdims or k not in axes]
    shape = tuple(1 if k in axes else x.shape[k] for k in kept)
    placements: list[Placement] = list(x.placements)
    for dim, p in enumerate(placements):
        if isinstance(p, Shard):
            placements[dim] = Partial(op) if p.dim in axes else on_axis(p, kept.index(p.dim))
    device, wide = home_of(x), accumulator(dtype)
    layout = layout_of(shape, x.mesh, placements)
    local = None
    if x.local is not None:
        with collective_errors(operation, ranks), device.current():
            local = _reduce_part(device, x.local, x.dtype, op, axes, wide).reshape(
                [1 if k in axes else x.local.shape[k] for k in kept]
            )
    terms = DistTensor(local, layout, wide, device)
    total = move(operation, terms, x.mesh, resolved(placements))
    if name == "mean":
        total /= count
    return total if wide == dtype else checked(operation, ranks, lambda: total.astype(dtype))


def _axes(axis: Any, ndim: int) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(ndim))
    axes = sorted(as_axis(k, ndim) for k in (axis if isinstance(axis, tuple | list) else [axis]))
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis {axis} names an axis twice")
    return tuple(axes)


def _result_dtype(name: str, dtype: DType) -> DType:
    if name in ("any", "all"):
        return DTYPES["bool"]
    if dtype.kind in "biu":
        return as_dtype(getattr(np.ones(1, dtype), name)().dtype)
    return dtype


def _reduce_part(
    device: Device, local: Array, dtype: DType, op: str, axes: tuple[int, ...], wide: DType
) -> Array:
    if local.size == 0:
        identity = device.empty(tuple(n for k, n in enumerate(local.shape) if k not in axes), wide)
        fill(identity, _identity(op, wide), wide)
        return identity
    local = device.cast(local, dtype, device.computable(dtype))
    options = {"dtype": wide} if op in ("sum", "prod") else {}
    with np.errstate(all="ignore"):
        reduced = device.xp.asarray(getattr(local, op)(axis=axes, **options))
    return device.cast(reduced, reduced.dtype, wide)


def _identity(op: str, dtype: DType) -> Any:
    if op not in ("max", "min"):
        return op in ("prod", "all")
    if dtype.kind == "b":
        return op == "min"
    limits = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return limits[op == "min"]

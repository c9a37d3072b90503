"""Reductions along tensor axes: each rank reduces its part, and a reshard resolves the Partial."""

import math
from collections.abc import Callable, Sequence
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
    with collective_errors(name, Callers(x.mesh.mesh)):
        axes, dtype = checked_axes(x, name, axis, unset), result_dtype(name, x.dtype)
        check_op(op, dtype)
        reducing = Reducing(name, x, axes, keepdims)
    if (pending := pending_op(x.layout)) and (pending != op or dtype != x.dtype):
        x = reducing.values(x)
    total = reducing.total(op, accumulator(dtype), x)
    if name == "mean":
        total /= reducing.count
    return reducing.narrowed(total, dtype)


def checked_axes(x: DistTensor, name: str, axis: Any, unset: dict[str, Any]) -> tuple[int, ...]:
    """Check the arguments that all reductions have."""
    # np.sum(x) and its kin call the methods with dtype=None and out=None.
    if odd := [key for key in unset if key not in ("dtype", "out") or unset[key] is not None]:
        raise TypeError(f"{name} takes axis and keepdims, not {odd[0]}")
    axes = _axes(axis, x.ndim)
    if name.endswith(("max", "min")) and not all(x.shape[k] for k in axes):
        raise ValueError(f"{name} of no values: axes {axes} of shape {x.shape} are empty")
    return axes


class Reducing:
    """The steps of one collective call that reduces along some axes."""

    def __init__(
        self, name: str, x: DistTensor, axes: tuple[int, ...], keepdims: bool, options: str = ""
    ) -> None:
        self._operation, self._ranks = f"{name}(axis={axes}{options})", Callers(x.mesh.mesh)
        self._axes, self._keepdims = axes, bool(keepdims)
        self.count = math.prod(x.shape[k] for k in axes)

    def values(self, x: DistTensor) -> DistTensor:
        """Resolve a tensor's Partial placements."""
        return self.moved(x, resolved(x.placements)) if pending_op(x.layout) else x

    def moved(self, x: DistTensor, placements: Sequence[Placement]) -> DistTensor:
        """Reshard in the name of this call."""
        return move(self._operation, x, x.mesh, placements)

    def total(
        self,
        op: str,
        wide: DType,
        x: DistTensor,
        terms: Callable[[Array], Array] = lambda local: local,
        keepdims: bool = False,
    ) -> DistTensor:
        """Reduce the ``terms`` of each rank's values, in the dtype ``wide``."""
        axes, device, local = self._axes, home_of(x), None
        kept = [k for k in range(x.ndim) if keepdims or self._keepdims or k not in axes]
        placements: list[Placement] = list(x.placements)
        for dim, p in enumerate(placements):
            if isinstance(p, Shard):
                placements[dim] = Partial(op) if p.dim in axes else on_axis(p, kept.index(p.dim))
        if x.local is not None:
            errors = collective_errors(self._operation, self._ranks)
            with errors, device.current(), np.errstate(all="ignore"):
                values = terms(device.cast(x.local, x.dtype, device.computable(x.dtype)))
                shape = [1 if k in axes else x.local.shape[k] for k in kept]
                local = _reduce_part(device, values, op, axes, wide).reshape(shape)
        layout = layout_of(tuple(1 if k in axes else x.shape[k] for k in kept), x.mesh, placements)
        return self.moved(DistTensor(local, layout, wide, device), resolved(placements))

    def narrowed(self, total: DistTensor, dtype: DType) -> DistTensor:
        """Give a result its dtype."""
        return total if total.dtype == dtype else self.last(lambda: total, dtype)

    def last(self, work: Callable[[], Any], dtype: DType) -> DistTensor:
        """End with some local work, whose failure all ranks hear of."""
        with np.errstate(all="ignore"):
            result: DistTensor = checked(self._operation, self._ranks, lambda: work().astype(dtype))
        return result


def _axes(axis: Any, ndim: int) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(ndim))
    axes = sorted(as_axis(k, ndim) for k in (axis if isinstance(axis, tuple | list) else [axis]))
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis {axis} names an axis twice")
    return tuple(axes)


def result_dtype(name: str, dtype: DType) -> DType:
    """Return the dtype that NumPy's method of that name gives."""
    if name in ("any", "all"):
        return DTYPES["bool"]
    if dtype.kind in "biu":
        return as_dtype(getattr(np.ones(1, dtype), name)().dtype)
    return dtype


def _reduce_part(
    device: Device, local: Array, op: str, axes: tuple[int, ...], wide: DType
) -> Array:
    if local.size == 0:
        identity = device.empty(tuple(n for k, n in enumerate(local.shape) if k not in axes), wide)
        fill(identity, _identity(op, wide), wide)
        return identity
    options = {"dtype": wide} if op in ("sum", "prod") else {}
    reduced = device.xp.asarray(getattr(local, op)(axis=axes, **options))
    return device.cast(reduced, reduced.dtype, wide)


def _identity(op: str, dtype: DType) -> Any:
    if op not in ("max", "min"):
        return op in ("prod", "all")
    if dtype.kind == "b":
        return op == "min"
    limits = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return limits[op == "min"]

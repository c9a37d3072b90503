"""NumPy's reductions that take several steps: norms, variances, and those that skip NaN."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..device.base import Array
from ..device.host import HOST
from ..engine.operation import Callers, collective_errors
from ..layout.dtypes import DTYPES, DType, accumulator, as_dtype, check_op
from ..layout.layout import same_split
from ..layout.placements import resolved
from ..tensor.creation import shard_tensor
from ..tensor.dist_tensor import DistTensor, adopted, handle, home_of, is_known
from .reductions import Reducing, checked_axes, result_dtype

_COUNT = DTYPES["int64"]


def spread(
    name: str, x: DistTensor, axis: Any, ddof: Any, keepdims: bool, unset: dict[str, Any]
) -> DistTensor:
    """Do "var" or "std". The mean is taken first, so that a large one costs no accuracy."""
    if not is_known(x):
        return handle(x.mesh, [], home_of(x))
    with collective_errors(name, Callers(x.mesh.mesh)):
        axes, ddof = checked_axes(x, name, axis, unset), float(ddof)
        reducing = Reducing(name, x, axes, keepdims, f", ddof={ddof:g}" * bool(ddof))
    x, dtype = reducing.values(x), result_dtype("mean", x.dtype)
    sums: Array = reducing.total("sum", wide := accumulator(dtype), x, keepdims=True).local

    def deviations(local: Array) -> Array:
        return _squares(local.astype(wide, copy=False) - sums / max(reducing.count, 1))

    total = reducing.total("sum", _real(wide), x, deviations)
    power = np.sqrt if name == "std" else np.positive
    return reducing.last(lambda: power(total / max(reducing.count - ddof, 0.0)), _real(dtype))


def norm(x: DistTensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> DistTensor:
    """Do `numpy.linalg.norm`, as the root of the sum of squares."""
    if not is_known(x):
        return handle(x.mesh, [], home_of(x))
    with collective_errors("norm", Callers(x.mesh.mesh)):
        axes = checked_axes(x, "norm", axis, {})
        if ord is not None and (ord, len(axes)) not in ((2, 1), ("fro", 2)):
            raise ValueError(
                f"the norm of a DistTensor is the root of its squares' sum, but ord is {ord!r}; "
                "for others, reduce abs(x), as in abs(x).max()"
            )
        reducing = Reducing("norm", x, axes, keepdims)
    dtype = result_dtype("mean", x.dtype)
    wide = accumulator(dtype)
    total = reducing.total(
        "sum", _real(wide), reducing.values(x), lambda v: _squares(v.astype(wide, copy=False))
    )
    return reducing.last(lambda: np.sqrt(total), _real(dtype))


def vdot(a: Any, b: Any) -> DistTensor:
    """Do `numpy.vdot`. One of the two may be a whole array, or lie otherwise on the same mesh."""
    first = a if isinstance(a, DistTensor) else b
    if not is_known(first):
        return handle(first.mesh, [], home_of(first))
    placements, device = resolved(first.placements), home_of(first)
    with collective_errors("vdot", Callers(first.mesh.mesh)):
        a, b = adopted(a), adopted(b)
        for x in a, b:
            if isinstance(x, DistTensor) and x.mesh != first.mesh:
                raise ValueError(f"vdot needs its tensors on one mesh, not {a!r} and {b!r}")
        if (shapes := (np.shape(a), np.shape(b))) != (first.shape,) * 2:
            raise ValueError(
                f"vdot needs two tensors of one shape, not {shapes[0]} and {shapes[1]}"
            )
        a, b = (
            x
            if isinstance(x, DistTensor)
            else shard_tensor(x, first.mesh, placements, device=device.name)
            for x in (a, b)
        )
        if a.local is not None and a.device != b.device:
            raise ValueError(f"vdot needs its tensors on one device, not {a!r} and {b!r}")
        dtype = as_dtype((np.empty(0, a.dtype) * np.empty(0, b.dtype)).dtype)
        reducing = Reducing("vdot", a, tuple(range(a.ndim)), False)
    a, b, wide = reducing.values(a), reducing.values(b), accumulator(dtype)
    if not all(same_split(a.layout, axis, b.layout, axis) for axis in range(a.ndim)):
        b = reducing.moved(b, a.placements)

    def product(local: Array) -> Array:
        one, other = local.astype(wide, copy=False), device.cast(b.local, b.dtype, wide)
        if device is not HOST:
            return one.conj() * other
        return np.reshape(np.vdot(one, other), (1,) * local.ndim)  # which needs no temporary

    return reducing.narrowed(reducing.total("sum", wide, a, product), dtype)


def skipping_nan(name: str) -> Callable[..., DistTensor]:
    """Give NumPy's "nansum", "nanmean", "nanmin" or "nanmax". Only NaN gives NaN, or a sum of 0."""
    plain = name.removeprefix("nan")
    op, neutral = {"min": ("min", np.inf), "max": ("max", -np.inf)}.get(plain, ("sum", 0))

    def reduce(
        a: DistTensor,
        axis: Any = None,
        dtype: None = None,
        out: None = None,
        keepdims: bool = False,
        **unset: Any,
    ) -> Any:
        unset |= {"dtype": dtype, "out": out}
        if not is_known(a) or a.dtype.kind in "biu":
            return getattr(a, plain)(axis, keepdims=keepdims, **unset)
        with collective_errors(name, Callers(a.mesh.mesh)):
            check_op(op, a.dtype)
            reducing = Reducing(name, a, checked_axes(a, name, axis, unset), keepdims)
        x, xp, wide = reducing.values(a), home_of(a).xp, accumulator(a.dtype)
        total = reducing.total(
            op, wide, x, lambda v: xp.where(v == v, v.astype(wide, copy=False), neutral)
        )
        if plain == "sum":
            return reducing.narrowed(total, a.dtype)
        count = reducing.total("sum", _COUNT, x, lambda local: local == local)
        if plain == "mean":
            return reducing.last(lambda: total / count, a.dtype)
        return reducing.last(lambda: np.where(count > 0, total, np.nan), a.dtype)

    reduce.__qualname__ = name
    return reduce


def _squares(values: Array) -> Array:
    return values.real**2 + values.imag**2 if values.dtype.kind == "c" else values * values


def _real(dtype: DType) -> DType:
    return as_dtype(np.finfo(dtype).dtype) if dtype.kind == "c" else dtype

"""NumPy's functions on tensors. Those defined here do not communicate."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..layout.dtypes import as_dtype
from ..layout.layout import pending_op
from ..tensor.creation import allocate
from ..tensor.dist_tensor import DistTensor, handle, home_of, is_known, known_of
from .elementwise import assign, astype, combine, needs_value
from .statistics import norm, skipping_nan, vdot


def call(function: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    """Answer a call of a NumPy function that has a tensor among its arguments."""
    if function in _FUNCTIONS:
        return _FUNCTIONS[function](*args, **options)
    if function in (np.array_equal, np.array_equiv):  # NumPy's would always answer False
        raise TypeError(f"{function.__name__} does not take a DistTensor; use (x == y).all()")
    if not hasattr(function, "__wrapped__"):  # as for like=
        return NotImplemented
    # NumPy's own version uses the tensor's methods, as np.sum does, or fails to make it an array.
    return function.__wrapped__(*args, **options)


def copy(a: DistTensor, order: str | None = "K", subok: bool = True) -> DistTensor:
    """Return a tensor with the same layout and values, in fresh memory."""
    if a.local is None:
        return handle(a.mesh, a.placements, home_of(a), *known_of(a))
    return astype(a.T, a.dtype).T if _is_fortran(a, order) else astype(a, a.dtype)


def component(x: DistTensor, name: str) -> DistTensor:
    """Return the "real" or the "imag" part; of complex values, as a view."""
    if not is_known(x):
        return handle(x.mesh, x.placements, home_of(x))
    if x.dtype.kind != "c":
        return x if name == "real" else _zeros_like(x)
    if pending_op(x.layout) == "prod":
        raise ValueError(needs_value(name, x))
    local = None if x.local is None else getattr(x.local, name)
    return DistTensor(local, x.layout, as_dtype(np.finfo(x.dtype).dtype), home_of(x))


def _empty_like(
    prototype: DistTensor,
    dtype: Any = None,
    order: str | None = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: str | None = None,
) -> DistTensor:
    if shape is not None or device is not None:
        raise TypeError(
            "a tensor that is like another has its shape and device; for others, use "
            "hpcshard.zeros(shape, x.mesh, placements, dtype=..., device=...)"
        )
    x = prototype
    dtype = known_of(x)[1] if dtype is None else as_dtype(dtype)
    if not is_known(x):
        return handle(x.mesh, x.placements, home_of(x), known_of(x)[0], dtype)
    if _is_fortran(x, order):
        return _empty_like(x.T, dtype, "C").T
    return allocate(x.layout, dtype, home_of(x))


def _full_like(a: DistTensor, fill_value: Any, *args: Any, **options: Any) -> DistTensor:
    result = _empty_like(a, *args, **options)
    assign(result, fill_value)
    return result


def _zeros_like(a: DistTensor, *args: Any, **options: Any) -> DistTensor:
    return _full_like(a, 0, *args, **options)


def _ones_like(a: DistTensor, *args: Any, **options: Any) -> DistTensor:
    return _full_like(a, 1, *args, **options)


def _where(condition: Any, *choices: Any) -> DistTensor:
    if len(choices) != 2:
        raise TypeError(
            "where takes a condition and two values for a DistTensor; for the indices of the true "
            "elements, call it on hpcshard.unshard_dtensor(condition)"
        )
    if isinstance(condition, int | float):  # CuPy wants an array
        condition = np.asarray(condition)
    return combine(np.where, (condition, *choices))


def _is_fortran(x: DistTensor, order: str | None) -> bool:
    """Tell whether NumPy's ``order`` asks for a local array with its first axis contiguous."""
    letter = "K" if order is None else str(order).upper()
    if letter not in ("C", "F", "A", "K"):
        raise ValueError(f"order must be 'C', 'F', 'A' or 'K', not {order!r}")
    if letter in ("C", "F") or x.local is None:
        return letter == "F"
    return bool(x.local.T.flags.c_contiguous and not x.local.flags.c_contiguous)


_FUNCTIONS: dict[Any, Callable[..., DistTensor]] = {
    np.copy: copy,
    np.empty_like: _empty_like,
    np.full_like: _full_like,
    np.linalg.norm: norm,
    np.nanmax: skipping_nan("nanmax"),
    np.nanmean: skipping_nan("nanmean"),
    np.nanmin: skipping_nan("nanmin"),
    np.nansum: skipping_nan("nansum"),
    np.ones_like: _ones_like,
    np.vdot: vdot,
    np.where: _where,
    np.zeros_like: _zeros_like,
}

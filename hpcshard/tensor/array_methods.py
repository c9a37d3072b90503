"""What a DistTensor does as an array does.

The operations build on DistTensor, so these methods import them when they are called.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ..device.arrays import is_read_only, on_host
from ..device.base import Array
from ..runtime.call_names import in_place_of

if TYPE_CHECKING:
    from .dist_tensor import DistTensor

Axes = int | Sequence[int] | None


def _in_place(name: str) -> Any:
    """A read-only 0-d tensor is like NumPy's scalars, which ``+=`` replaces: ``x[3, 4] += 1``."""
    method = getattr(np.lib.mixins.NDArrayOperatorsMixin, name)

    def operator(x: Any, other: Any) -> Any:
        is_number = x.local is not None and not x.local.ndim and is_read_only(x.local)
        return NotImplemented if is_number else method(x, other)

    return operator


class ArrayMethods(np.lib.mixins.NDArrayOperatorsMixin):
    """The methods and operators of DistTensor, its only subclass."""

    __slots__ = ()

    @in_place_of("unshard_dtensor")
    def numpy(self: Any) -> Array | None:
        """Gather the whole array on the host; None outside the mesh. Collective over the mesh."""
        from .reshard import unshard_dtensor

        whole = unshard_dtensor(self)
        return None if whole is None else on_host(whole, self.dtype)

    def copy(self: Any, order: str = "C") -> DistTensor:
        """Return a copy with the same layout; ``order`` is that of `local`. No communication."""
        from ..compute.functions import copy

        return copy(self, order)

    def astype(self: Any, dtype: Any) -> DistTensor:
        """Return a copy with another dtype. No communication."""
        from ..compute.elementwise import astype

        return astype(self, dtype)

    def transpose(self: Any, *axes: Any) -> DistTensor:
        """Permute the axes, as a view. The placements follow their axes, so nothing moves."""
        from ..compute.views import transpose

        return transpose(self, axes)

    @property
    def T(self) -> DistTensor:
        """The tensor with its axes reversed."""
        return self.transpose()

    @property
    def real(self: Any) -> DistTensor:
        """The real parts, as a view."""
        from ..compute.functions import component

        return component(self, "real")

    @real.setter
    def real(self, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self: Any) -> DistTensor:
        """The imaginary parts: a view of complex values, and zeros for others."""
        from ..compute.functions import component

        return component(self, "imag")

    @imag.setter
    def imag(self: Any, value: Any) -> None:
        if self.local is not None and self.dtype.kind != "c":
            raise TypeError(f"a tensor of {self.dtype} has no imaginary part to set")
        self.imag[...] = value

    def item(self: Any) -> Any:
        """Return the value of a replicated tensor of one element. No communication."""
        from ..compute.views import item

        return item(self)

    def sum(self, axis: Axes = None, *, keepdims: bool = False, **unset: None) -> DistTensor:
        """Add along axes. Collective over the mesh; the result is never left Partial."""
        return self._reduce("sum", axis, keepdims, unset)

    def prod(self, axis: Axes = None, *, keepdims: bool = False, **unset: None) -> DistTensor:
        """Multiply along axes, in the way of `sum`."""
        return self._reduce("prod", axis, keepdims, unset)

    def mean(self, axis: Axes = None, *, keepdims: bool = False, **unset: None) -> DistTensor:
        """Average along axes, in the way of `sum`."""
        return self._reduce("mean", axis, keepdims, unset)

    def max(self, axis: Axes = None, *, keepdims: bool = False, **unset: None) -> DistTensor:
        """Take the largest value along axes, in the way of `sum`."""
        return self._reduce("max", axis, keepdims, unset)

    def min(self, axis: Axes = None, *, keepdims: bool = False, **unset: None) -> DistTensor:
        """Take the smallest value along axes, in the way of `sum`."""
        return self._reduce("min", axis, keepdims, unset)

    def var(
        self: Any, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False, **unset: None
    ) -> DistTensor:
        """Take the variance along axes, in the way of `sum`."""
        from ..compute.statistics import spread

        return spread("var", self, axis, ddof, keepdims, unset)

    def std(
        self: Any, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False, **unset: None
    ) -> DistTensor:
        """Take the standard deviation along axes, in the way of `sum`."""
        from ..compute.statistics import spread

        return spread("std", self, axis, ddof, keepdims, unset)

    def any(self, axis: Axes = None, *, keepdims: bool = False, **unset: None) -> DistTensor:
        """Tell whether any value along axes is true, in the way of `sum`."""
        return self._reduce("any", axis, keepdims, unset)

    def all(self, axis: Axes = None, *, keepdims: bool = False, **unset: None) -> DistTensor:
        """Tell whether all values along axes are true, in the way of `sum`."""
        return self._reduce("all", axis, keepdims, unset)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        from ..compute.elementwise import apply
        from ..compute.products import matmul

        if ufunc is np.matmul and method == "__call__" and not options:
            return matmul(*inputs)
        return apply(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        from ..compute.functions import call

        return call(function, args, options)

    def __getitem__(self: Any, key: Any) -> DistTensor:
        from ..compute.probes import get_item

        return get_item(self, key)

    def __setitem__(self: Any, key: Any, value: Any) -> None:
        from ..compute.probes import set_item

        set_item(self, key, value)

    def __len__(self: Any) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length")
        return int(self.shape[0])

    def __iter__(self: Any) -> Iterator[DistTensor]:
        return (self[k] for k in range(len(self)))

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "a DistTensor is not an array on any one rank; "
            "use hpcshard.unshard_dtensor(x) for the whole array, or x.local for this rank's part"
        )

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    __iadd__, __isub__ = _in_place("__iadd__"), _in_place("__isub__")
    __imul__, __itruediv__ = _in_place("__imul__"), _in_place("__itruediv__")

    def __imatmul__(self: Any, other: Any) -> Any:
        return self @ other

    def __deepcopy__(self, memo: Any) -> DistTensor:
        return self.copy()

    def __format__(self: Any, spec: str | None) -> str:
        from ..compute.views import text

        return text(self, spec)

    def __str__(self) -> str:
        return self.__format__(None)

    def _reduce(
        self: Any, name: str, axis: Axes, keepdims: bool, unset: dict[str, None]
    ) -> DistTensor:
        from ..compute.reductions import reduce_axes

        return reduce_axes(self, name, axis, keepdims, unset)

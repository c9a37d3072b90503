"""DistTensor: a global array of which each rank holds its boxes.

The operations build on this class, so its methods import them when they are called.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from ..device.arrays import as_array, as_torch, copy_to, on_host
from ..device.seam import Array, Device
from ..device.selection import device_named, device_of
from ..layout import pytorch
from ..layout.dist_attr import DistAttr, dist_attr_of
from ..layout.dtypes import NAMES, DType
from ..layout.layout import Box, Layout, splitters_of
from ..layout.mesh import ProcessMesh
from ..layout.placements import Placement, format_placements
from ..layout.values import Shape
from ..runtime.job import current_job
from .dtensors import dtensor_of, parts_of

Axes = int | Sequence[int] | None


class UnknownTensorError(ValueError):
    """A rank outside a tensor's mesh was never told the tensor's shape and dtype."""


class DistTensor(np.lib.mixins.NDArrayOperatorsMixin):
    """A global array that lies on a mesh. Make one with `shard_tensor`, `zeros` and their kin.

    On a rank outside the mesh it is a handle, whose `local` is None. Arithmetic operators and
    NumPy's ufuncs work element by element, and never communicate. Nor does indexing, by slices and
    by integers on axes that are not split, which gives a view.
    """

    __slots__ = ("_device", "_dtype", "_layout", "_local", "_place")

    def __init__(
        self, local: Array | None, layout: Layout | None, dtype: DType | None, device: Device
    ) -> None:
        self._local, self._layout, self._dtype, self._device = local, layout, dtype, device
        self._place: tuple[ProcessMesh, Sequence[Placement]]  # stands in for an unknown layout

    @property
    def local(self) -> Array | None:
        """This rank's part, as a NumPy or CuPy array; None outside the mesh."""
        return self._local

    @local.setter
    def local(self, value: Array) -> None:
        if value is self._local:  # as after x.local += 1
            return
        array, dtype = as_array(value, "local")
        if self._local is None or (array.shape, dtype) != (self._local.shape, self.dtype):
            held = "nothing" if self._local is None else f"{self._local.shape} of {self.dtype}"
            raise ValueError(f"this rank holds {held}, not {array.shape} of {dtype}")
        self._local, self._device = array, device_of(array)

    @property
    def layout(self) -> Layout:
        """The shape, mesh and placements."""
        return self._layout or self._unknown()

    @property
    def dtype(self) -> DType:
        """The dtype of the values."""
        return self._unknown() if self._dtype is None else self._dtype

    @property
    def shape(self) -> Shape:
        """The shape of the whole array."""
        return self.layout.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.layout.shape)

    @property
    def size(self) -> int:
        """The number of elements of the whole array."""
        return math.prod(self.layout.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of the whole array; this rank has ``local.nbytes``."""
        return self.size * self.dtype.itemsize

    @property
    def mesh(self) -> ProcessMesh:
        """The mesh."""
        return self._layout.mesh if self._layout else self._place[0]

    process_mesh = mesh

    @property
    def dist_attr(self) -> DistAttr:
        """The mesh and placements as Paddle writes them, for each tensor axis."""
        return dist_attr_of(self.mesh, self.placements, splitters_of(self.placements, self.ndim))

    @property
    def placements(self) -> list[Placement]:
        """One placement for each mesh dimension."""
        return self._layout.placements if self._layout else list(self._place[1])

    @property
    def box(self) -> Box | None:
        """The slices of the whole array that `local` holds; None outside the mesh."""
        return None if self._local is None else self.layout.box(current_job().rank)

    @property
    def device(self) -> str:
        """Where `local` lives: "cpu" or "cuda"."""
        return self._device.name

    def to(self, device: str) -> DistTensor:
        """Return this tensor if it is on ``device``, else a copy that is. No communication."""
        target = device_named(device)
        if target is self._device:
            return self
        if self._local is None:
            return handle(self.mesh, self.placements, target, self._layout, self._dtype)
        return DistTensor(
            copy_to(target, self._local, self.dtype), self._layout, self._dtype, target
        )

    def to_torch(self, device_mesh: Any = None) -> Any:
        """Return this rank's part as a torch tensor on the same memory; None outside the mesh.

        With a DeviceMesh of the tensor's ranks, return a DTensor. No communication.
        """
        if device_mesh is not None:
            return dtensor_of(self._local, self.layout, self.dtype, device_mesh)
        return None if self._local is None else as_torch(self._local, self.dtype)

    def numpy(self) -> Array | None:
        """Gather the whole array on the host; None outside the mesh. Collective over the mesh."""
        from .reshard import unshard_dtensor

        whole = unshard_dtensor(self)
        return None if whole is None else on_host(whole, self.dtype)

    def copy(self, order: str = "C") -> DistTensor:
        """Return a copy with the same layout; ``order`` is that of `local`. No communication."""
        from ..compute.functions import copy

        return copy(self, order)

    def astype(self, dtype: Any) -> DistTensor:
        """Return a copy with another dtype. No communication."""
        from ..compute.elementwise import astype

        return astype(self, dtype)

    def transpose(self, *axes: Any) -> DistTensor:
        """Permute the axes, as a view. The placements follow their axes, so nothing moves."""
        from ..compute.views import transpose

        return transpose(self, axes)

    @property
    def T(self) -> DistTensor:
        """The tensor with its axes reversed."""
        return self.transpose()

    @property
    def real(self) -> DistTensor:
        """The real parts, as a view."""
        from ..compute.functions import component

        return component(self, "real")

    @real.setter
    def real(self, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self) -> DistTensor:
        """The imaginary parts: a view of complex values, and zeros for others."""
        from ..compute.functions import component

        return component(self, "imag")

    @imag.setter
    def imag(self, value: Any) -> None:
        if is_known(self) and self.dtype.kind != "c":
            raise TypeError(f"a tensor of {self.dtype} has no imaginary part to set")
        self.imag[...] = value

    def item(self) -> Any:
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

    def __getitem__(self, key: Any) -> DistTensor:
        from ..compute.indexing import index

        return index(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        from ..compute.elementwise import assign

        assign(self[key], value)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[DistTensor]:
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

    def __imatmul__(self, other: Any) -> Any:
        return self @ other

    def __deepcopy__(self, memo: Any) -> DistTensor:
        return self.copy()

    def __format__(self, spec: str | None) -> str:
        from ..compute.views import text

        return text(self, spec)

    def __str__(self) -> str:
        return self.__format__(None)

    def __repr__(self) -> str:
        if self._layout is None or self._dtype is None:
            return f"<DistTensor as {format_placements(self.placements)} on {self.mesh}; not here>"
        here = "not here" if self._local is None else f"{self._local.shape} on this {self.device}"
        return f"<DistTensor {NAMES[self._dtype]} {self._layout}; {here}>"

    @property
    def _local_shape(self) -> list[int] | None:
        """Paddle's name for ``local.shape``."""
        return None if self._local is None else list(self._local.shape)

    def _local_value(self) -> Array | None:
        """Return `local`, under Paddle's name for it."""
        return self._local

    def _reduce(self, name: str, axis: Axes, keepdims: bool, unset: dict[str, None]) -> DistTensor:
        from ..compute.reductions import reduce_axes

        return reduce_axes(self, name, axis, keepdims, unset)

    def _unknown(self) -> NoReturn:
        raise UnknownTensorError(
            f"this rank is outside the tensor's mesh, {self.mesh}, and was never told its shape "
            "and dtype; it learns them when it takes part in a reshard"
        )


def handle(
    mesh: ProcessMesh,
    placements: Sequence[Placement],
    device: Device,
    layout: Layout | None = None,
    dtype: DType | None = None,
) -> DistTensor:
    """Make the tensor of a rank outside its mesh, which may not know the layout or the dtype."""
    tensor = DistTensor(None, layout, dtype, device)
    tensor._place = mesh, placements
    return tensor


def home_of(x: DistTensor) -> Device:
    """Return the device that a tensor is on."""
    return x._device


def known_of(x: DistTensor) -> tuple[Layout | None, DType | None]:
    """Return a tensor's layout and dtype, as far as this rank knows them."""
    return x._layout, x._dtype


def learn(x: DistTensor, layout: Layout, dtype: DType) -> None:
    """Tell a handle its layout and dtype."""
    x._layout, x._dtype = layout, dtype


def lies_as(x: DistTensor, layout: Layout, dtype: DType) -> bool:
    """Tell whether a tensor is known to have a layout and a dtype."""
    if x._layout is not layout or x._dtype is not dtype:
        if x._dtype is None or (x._layout, x._dtype) != (layout, dtype):
            return False
        learn(x, layout, dtype)  # equal, and next time identical, which is quicker to see
    return True


def is_known(x: DistTensor) -> bool:
    """Tell whether this rank knows a tensor's shape and dtype."""
    return x._layout is not None and x._dtype is not None


def from_torch(dtensor: Any) -> DistTensor:
    """See torch's DTensor as a DistTensor, on the same memory. No communication.

    Uneven splits become ``Shard(sizes=...)``, and FSDP2's strided ones ``Shard(order=...)``.
    """
    return DistTensor(*parts_of(dtensor))


def adopted(thing: Any) -> Any:
    """Turn a DTensor into a DistTensor, and leave anything else as it is."""
    is_theirs = type(thing) is not DistTensor and pytorch.is_dtensor(thing)
    return from_torch(thing) if is_theirs else thing


def as_tensor(x: object, what: str = "x") -> DistTensor:
    """Refuse anything but a DistTensor, or a DTensor, which comes back as one."""
    x = adopted(x)
    if not isinstance(x, DistTensor):
        raise TypeError(
            f"{what} must be a DistTensor, not {type(x).__name__}; make one with shard_tensor or "
            "dtensor_from_local"
        )
    return x

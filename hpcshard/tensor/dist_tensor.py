"""DistTensor: a global array of which each rank holds its boxes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NoReturn

from ..device.arrays import as_array, as_torch, copy_to
from ..device.base import Array, Device
from ..device.selection import device_named, device_of
from ..layout import pytorch
from ..layout.dist_attr import DistAttr, dist_attr_of
from ..layout.dtypes import NAMES, DType
from ..layout.layout import Box, Layout, splitters_of
from ..layout.mesh import ProcessMesh
from ..layout.placements import Placement, format_placements
from ..layout.values import Shape
from ..runtime.job import current_job
from .array_methods import ArrayMethods
from .dtensors import dtensor_of, parts_of


class UnknownTensorError(ValueError):
    """A rank outside a tensor's mesh was never told the tensor's shape and dtype."""


class DistTensor(ArrayMethods):
    """A global array that lies on a mesh. Make one with `shard_tensor`, `zeros` and their kin.

    On a rank outside the mesh it is a handle, whose `local` is None. Arithmetic operators and
    NumPy's ufuncs work element by element, and never communicate. Nor do assignments,
    or indexing by slices and by integers on axes that are not split, which gives a view. An integer
    on a split axis is collective over the mesh, and gives a read-only copy. So are the reductions.

    >>> x = hs.shard_tensor(np.arange(20).reshape(5, 4), hs.create_mesh({"x": -1}), [hs.Shard(0)])
    >>> x[3, 2] = -1
    >>> (2 * x)[3, 2].item(), x[1:].max().item()
    (-2, 19)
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


def fields_of(x: DistTensor) -> tuple[Array | None, Any, Any, Device]:
    """Return a tensor's local array, layout, dtype and device, faster than its properties do."""
    return x._local, x._layout, x._dtype, x._device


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
    """See torch's DTensor as a DistTensor, on the same memory. Not collective.

    Uneven splits become ``Shard(sizes=...)``, and FSDP2's strided ones ``Shard(order=...)``.

    >>> weight = hs.from_torch(model.weight)  # doctest: +SKIP
    >>> weight.local[...] = 0  # doctest: +SKIP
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

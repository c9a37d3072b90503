"""Distributed FFTs: local transforms, with reshards between them."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...device.arrays import as_array, copy_to, overlap, same_view
from ...device.base import Array, Device
from ...device.host import HOST
from ...device.selection import device_named, device_of
from ...device.torch_memory import mark_written
from ...engine.operation import Callers, collective_errors, prepare_on_all_ranks
from ...layout.dtypes import DTYPES, NAMES, DType, as_dtype
from ...layout.layout import Layout, pending_op, ranges_of
from ...layout.placements import format_placements, resolved
from ...layout.values import Shape, as_axis
from ...plan.reshard_plan import ReshardPlan
from ...runtime.hashes import Signature
from ...runtime.job import current_job
from ...runtime.process.interrupts import INTERRUPTS
from ...tensor.dist_tensor import DistTensor, adopted, as_tensor, home_of, lies_as
from ...tensor.reshard import reshard
from ..local_work import checked
from .host import transform_on_host
from .pencils import pencils

_COMPLEX = {"float32": "complex64", "float64": "complex128"}
_NORMS = "backward", "ortho", "forward"


def plan_fft(
    layout: Layout, dtype: DTypeLike, *, axes: Sequence[int] | None = None, norm: str = "backward"
) -> "FFTPlan":
    """Plan the Fourier transform of tensors of a layout. It needs no MPI.

    The values are those of `numpy.fft.fftn`, or for a real dtype of `numpy.fft.rfftn`, which
    halves the last of ``axes``. The transforms are SciPy's where it is installed, else NumPy's,
    and CuPy's on a GPU.

    Args:
        dtype: float32, float64, complex64 or complex128.
        axes: Those to transform; by default all.
        norm: "backward", "ortho" or "forward", as in NumPy.

    >>> from hpcshard import ProcessMesh, Shard
    >>> print(plan_fft(Layout((8, 8, 8), ProcessMesh([0, 1]), [Shard(0)]), "float64").spectrum)
    (8, 8, 5) as [S(1)] on (d0=2) of ranks 0-1
    """
    if not isinstance(layout, Layout):
        raise TypeError(f"plan_fft takes a Layout, such as x.layout, not {type(layout).__name__}")
    if pending_op(layout):
        raise ValueError(
            f"an FFT takes values, but the layout is {format_placements(layout.placements)}; "
            f"plan it for {resolved(layout.placements)}, and reshard first"
        )
    if NAMES[dtype := as_dtype(dtype)] not in (*_COMPLEX, *_COMPLEX.values()):
        raise TypeError(
            f"an FFT takes float32, float64, complex64 or complex128, not {dtype}; use astype"
        )
    if norm not in (*_NORMS, None):
        raise ValueError(f"norm must be one of {', '.join(_NORMS)}, not {norm!r}")
    return FFTPlan(layout, dtype, _as_axes(axes, layout.shape), norm or "backward")


class FFTPlan:
    """The transforms between a layout and its `spectrum`. Make one with `plan_fft`.

    It keeps up to two buffers, each about the size of this rank's part of the spectrum, and so
    serves one call at a time.
    """

    def __init__(self, layout: Layout, dtype: DType, axes: tuple[int, ...], norm: str) -> None:
        self._layout, self._dtype, self._axes = layout, dtype, axes
        self._ranks = Callers(layout.mesh.mesh)
        self._signature = {
            "dtype": NAMES[dtype],
            "layout": str(layout),
            "axes": str(axes),
            "norm": norm,
        }
        self._forward: list[_Step] = []
        for pencil in pencils(layout, axes, real=dtype.kind == "f"):
            if pencil.before != layout:
                self._forward.append(_Reshard(ReshardPlan(layout, pencil.before, dtype)))
            if pencil.axes:
                before, dtype = dtype, DTYPES[_COMPLEX.get(NAMES[dtype], NAMES[dtype])]
                ends = (pencil.before, before), (pencil.after, dtype)
                self._forward.append(_Transform(*ends, pencil.axes, norm, inverse=False))
            layout = pencil.after
        self._backward = [step.reverse() for step in reversed(self._forward)]
        self._spectrum = layout
        self._buffers: dict[int, Array] = {}

    @property
    def spectrum(self) -> Layout:
        """The layout of the coefficients: the one that the fewest reshards reach, in balance.

        An axis that is whole and not transformed stays whole, on every rank count.
        """
        return self._spectrum

    def forward(self, x: DistTensor, out: DistTensor | Array | None = None) -> DistTensor:
        """Return the coefficients of ``x``, which stays as it is. Collective over the mesh.

        Args:
            out: A tensor to write into, or this rank's part of one.
        """
        return self._run("fft.forward", self._forward, x, "x", out)

    def backward(self, y: DistTensor, out: DistTensor | Array | None = None) -> DistTensor:
        """Return the tensor whose coefficients are ``y``, in the way of `forward`."""
        return self._run("fft.backward", self._backward, y, "y", out)

    def frequencies(self) -> tuple[Array, ...] | None:
        """Return the integer wave numbers of this rank's coefficients; None outside the mesh.

        There is one array for each of ``axes``, on the default device, shaped to broadcast against
        the local part. Its values are those of ``n * numpy.fft.fftfreq(n)``, or of ``rfftfreq``.
        """
        if (rank := current_job().rank) not in self._spectrum.mesh:
            return None
        grids, ranges = [], ranges_of(self._spectrum, rank)
        for axis in self._axes:
            length = self._layout.shape[axis]
            numbers = np.concatenate([np.arange(own.start, own.stop) for own in ranges[axis]])
            if self._dtype.kind == "c" or axis != self._axes[-1]:
                numbers = (numbers + length // 2) % length - length // 2
            shape = [len(numbers) if k == axis else 1 for k in range(len(self._layout.shape))]
            grids.append(copy_to(device_named(None), numbers.reshape(shape), numbers.dtype))
        return tuple(grids)

    def __repr__(self) -> str:
        source = f"{NAMES[self._dtype]} {self._layout}"
        return f"<FFTPlan along {self._axes}, from {source} to {self._spectrum}>"

    @INTERRUPTS
    def _run(self, name: str, steps: Sequence["_Step"], x: Any, what: str, out: Any) -> DistTensor:
        if current_job().rank not in self._layout.mesh:
            nothing = DistTensor(None, *steps[-1].target, device_named(None))
            return out if isinstance(out, DistTensor) else nothing

        def prepare() -> tuple[list[DistTensor], Signature]:
            return self._tensors(steps, as_tensor(x, what), what, adopted(out)), self._signature

        tensors = prepare_on_all_ranks(name, self._ranks, prepare)
        for step, (source, target) in zip(steps, itertools.pairwise(tensors), strict=True):
            if isinstance(step, _Reshard):
                step.run(source, target)
            elif step is steps[-1]:
                checked(name, self._ranks, functools.partial(step.run, source, target))
            else:
                with collective_errors(name, self._ranks):  # a reshard comes next
                    step.run(source, target)
        mark_written((tensors[-1].local,), name)
        return tensors[-1]

    def _tensors(self, steps: Sequence["_Step"], x: DistTensor, what: str, out: Any) -> list[Any]:
        """Check the arguments, and list what lies before and after each step."""
        layout, dtype = steps[0].source
        if not lies_as(x, layout, dtype):
            raise ValueError(
                f"the plan takes {dtype} {layout}, but {what} is {x.dtype} {x.layout}; "
                "reshard or convert it first"
            )
        result = _result(out, *steps[-1].target, home_of(x))
        in_place = len(steps) == 1 and same_view(x.local, result.local)
        if out is not None and not in_place and overlap(x.local, result.local):
            raise ValueError(f"out shares memory with {what}, but this FFT does not work in place")
        # The first step must not overwrite x. Later ones get a new target only if they need it.
        moves = [k for k, step in enumerate(steps) if k == 0 or not step.works_in_place]
        # A GPU's pool reuses memory itself, and knows which stream may still be reading it.
        tensors, buffers = [x], self._buffers if home_of(x) is HOST else {}
        for k, step in enumerate(steps):
            if k == moves[-1]:
                tensors.append(result)
            elif k in moves:
                tensors.append(_buffer(buffers, moves.index(k) % 2, home_of(x), *step.target))
            else:
                tensors.append(tensors[-1])
        return tensors


def _buffer(
    buffers: dict[int, Array], number: int, device: Device, layout: Layout, dtype: DType
) -> DistTensor:
    shape = _local_shape(layout)
    nbytes, memory = math.prod(shape) * dtype.itemsize, buffers.get(number)
    if memory is None or len(memory) < nbytes:
        memory = buffers[number] = device.empty((nbytes,), DTYPES["uint8"])
    return DistTensor(memory[:nbytes].view(dtype).reshape(shape), layout, dtype, device)


class _Reshard:
    works_in_place = False

    def __init__(self, plan: ReshardPlan) -> None:
        self._plan, self.source, self.target = plan, (plan.src, plan.dtype), (plan.dst, plan.dtype)

    def reverse(self) -> "_Reshard":
        return _Reshard(self._plan.reverse())

    def run(self, source: DistTensor, target: DistTensor) -> None:
        reshard(source, self._plan, out=target)


@dataclass(frozen=True)
class _Transform:
    """An FFT along axes that all ranks hold whole."""

    source: tuple[Layout, DType]
    target: tuple[Layout, DType]
    axes: tuple[int, ...]
    norm: str
    inverse: bool

    @property
    def works_in_place(self) -> bool:
        return self.source[1] == self.target[1]

    def reverse(self) -> "_Transform":
        return _Transform(self.target, self.source, self.axes, self.norm, not self.inverse)

    def run(self, source: DistTensor, target: DistTensor) -> None:
        given: Array = source.local
        result: Array = target.local
        if not result.size:
            return
        name = "i" * self.inverse + ("fftn" if self.works_in_place else "rfftn")
        if home_of(source) is HOST:
            transform_on_host(name, given, result, self.axes, self.norm)
        else:
            lengths = [(target if self.inverse else source).shape[axis] for axis in self.axes]
            transform = getattr(home_of(source).xp.fft, name)
            with home_of(source).current():
                result[...] = transform(given, s=lengths, axes=self.axes, norm=self.norm)


_Step = _Reshard | _Transform


def _as_axes(axes: Any, shape: Shape) -> tuple[int, ...]:
    given = range(len(shape)) if axes is None else axes if np.iterable(axes) else [axes]
    found = tuple(as_axis(axis, len(shape)) for axis in given)
    if not found or len(set(found)) < len(found):
        raise ValueError(f"an FFT needs one or more different axes, but they are {found}")
    if not all(shape[axis] for axis in found):
        raise ValueError(f"an FFT needs values along axes {found}, but the shape is {shape}")
    return found


def _result(out: Any, layout: Layout, dtype: DType, device: Device) -> DistTensor:
    """Check ``out``, or make a new tensor."""
    shape = _local_shape(layout)
    if out is None:
        return DistTensor(device.empty(shape, dtype), layout, dtype, device)
    if isinstance(out, DistTensor) and not lies_as(out, layout, dtype):
        raise ValueError(f"out is {out.dtype} {out.layout}, but the result is {dtype} {layout}")
    array, found = as_array(out.local if isinstance(out, DistTensor) else out, "out", writable=True)
    if (array.shape, found) != (shape, dtype):
        raise ValueError(f"out is {found} {array.shape}, but this rank's part is {dtype} {shape}")
    if device_of(array) is not device:
        raise ValueError(f"out is on {device_of(array).name}, but the input is on {device.name}")
    return out if isinstance(out, DistTensor) else DistTensor(array, layout, dtype, device)


def _local_shape(layout: Layout) -> Shape:
    return layout.local_shape(current_job().rank) or ()

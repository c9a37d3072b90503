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
from ...layout import pytorch
from ...layout.dtypes import DTYPES, NAMES, DType, as_dtype
from ...layout.layout import Layout, Placements, pending_op, ranges_of, resized
from ...layout.placements import format_placements, resolved
from ...layout.values import Shape
from ...plan.reshard_plan import ReshardPlan
from ...runtime.call_names import in_place_of
from ...runtime.hashes import Signature
from ...runtime.job import current_job
from ...runtime.process.interrupts import INTERRUPTS
from ...tensor.dist_tensor import DistTensor, adopted, home_of, lies_as
from ...tensor.reshard import reshard
from ..local_work import checked
from .axes import HALVED, Axis, axes_of
from .local import Pass, passes
from .pencils import pencils

_COMPLEX = {"float32": "complex64", "float64": "complex128"}
_NORMS = "backward", "ortho", "forward"


def plan_fft(
    layout: Layout,
    dtype: DTypeLike,
    *,
    axes: Sequence[int] | None = None,
    norm: str = "backward",
    modes: Sequence[int] | int | None = None,
    kinds: Sequence[str] | str | None = None,
    spectrum: Placements | Layout | None = None,
) -> "FFTPlan":
    """Plan the Fourier transform of tensors of a layout. It is not collective, and needs no MPI.

    The values are those of `numpy.fft.fftn`, or for a real dtype of `numpy.fft.rfftn`, which
    halves the last "fft" axis of ``axes``. The transforms are SciPy's where it is installed, else
    NumPy's, and CuPy's on a GPU.

    Args:
        dtype: float32, float64, complex64 or complex128.
        axes: Those to transform; by default all.
        norm: "backward", "ortho" or "forward", as in NumPy.
        modes: For each of ``axes``, the length of a coarser grid, as for the 3/2 rule. The spectrum
            has that grid's shape, scale and layout, and a Nyquist mode of zero.
        kinds: For each of ``axes`` "fft", "dct1" to "dct4" or "dst1" to "dst4", as in `scipy.fft`.
        spectrum: The placements of the coefficients; by default, what the fewest reshards reach.

    >>> layout = hs.Layout((12, 12, 12), hs.ProcessMesh([0, 1]), [hs.Shard(0)])
    >>> print(hs.plan_fft(layout, "float64", modes=(8, 8, 8)).spectrum)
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
    found = axes_of(layout.shape, dtype.kind == "f", axes, kinds, modes)
    return FFTPlan(layout, dtype, found, norm or "backward", spectrum)


class FFTPlan:
    """The transforms between a layout and its `spectrum`. Make one with `plan_fft`.

    It keeps up to two buffers, each about the size of this rank's part of the tensor, and so
    serves one call at a time.
    """

    def __init__(
        self, layout: Layout, dtype: DType, axes: Sequence[Axis], norm: str, spectrum: Any
    ) -> None:
        self._layout, self._dtype, self._axes, self._norm = layout, dtype, axes, norm
        self._pencils = pencils(layout, axes, spectrum)
        is_halved = any(axis.kind == HALVED for axis in axes)
        coefficients = DTYPES[_COMPLEX[NAMES[dtype]]] if is_halved else dtype
        self._ends = (layout, dtype), (self.spectrum, coefficients)
        self._ranks = Callers(layout.mesh.mesh)
        self._signature = {
            "dtype": NAMES[dtype],
            "layout": str(layout),
            "axes": str(tuple(axis.number for axis in axes)),
            "norm": norm,
            "kinds": ", ".join(axis.kind for axis in axes),
            "modes": str(tuple(axis.modes for axis in axes)),
            "spectrum": format_placements(self.spectrum.placements),
        }
        self._steps: dict[tuple[Device, bool], list[_Step]] = {}
        self._buffers: dict[int, Array] = {}

    @property
    def spectrum(self) -> Layout:
        """The layout of the coefficients; by default the one that the fewest reshards reach.

        An axis that is whole and not transformed then stays whole, on every rank count.
        """
        return self._pencils[-1].after

    @in_place_of("reshard", name="fft.forward")
    def forward(self, x: DistTensor | Array, out: DistTensor | Array | None = None) -> Any:
        """Return the coefficients of ``x``, which stays as it is. Collective over the mesh.

        Args:
            x: A tensor; or this rank's part of one, and the result is then this rank's part too.
            out: A tensor to write into, or this rank's part of one.

        >>> x = hs.shard_tensor(np.ones((4, 2)), hs.create_mesh({"x": -1}), [hs.Shard(0)])
        >>> hs.plan_fft(x.layout, x.dtype).forward(x)[0, 0].item()
        (8+0j)
        """
        return self._run("fft.forward", x, "x", out, inverse=False)

    @in_place_of("reshard", name="fft.backward")
    def backward(self, y: DistTensor | Array, out: DistTensor | Array | None = None) -> Any:
        """Return the tensor whose coefficients are ``y``, in the way of `forward`."""
        return self._run("fft.backward", y, "y", out, inverse=True)

    def frequencies(self) -> tuple[Array, ...] | None:
        """Return the wave numbers of this rank's coefficients; None outside the mesh.

        There is one array for each of ``axes``, on the default device, shaped to broadcast against
        the local part. For "fft" it has the integers ``n * numpy.fft.fftfreq(n)``, or those of
        ``rfftfreq``. For a cosine or sine transform it counts half waves between the walls: from 0
        for "dct1" and "dct2", from 1 for "dst1" and "dst2", and from 0.5 for types 3 and 4.
        """
        if (rank := current_job().rank) not in self.spectrum.mesh:
            return None
        grids, ranges = [], ranges_of(self.spectrum, rank)
        for axis in self._axes:
            own = [np.arange(part.start, part.stop) for part in ranges[axis.number]]
            numbers = axis.wave_numbers(np.concatenate(own))
            shape = [len(numbers) if k == axis.number else 1 for k in range(len(ranges))]
            grids.append(copy_to(device_named(None), numbers.reshape(shape), numbers.dtype))
        return tuple(grids)

    def __repr__(self) -> str:
        source = f"{NAMES[self._dtype]} {self._layout}"
        return f"<FFTPlan along {self._signature['axes']}, from {source} to {self.spectrum}>"

    @INTERRUPTS
    def _run(self, name: str, x: Any, what: str, out: Any, *, inverse: bool) -> Any:
        is_local = not isinstance(x, DistTensor) and not pytorch.is_dtensor(x)
        source, target = self._ends[::-1] if inverse else self._ends
        if current_job().rank not in self._layout.mesh:
            nothing = None if is_local else DistTensor(None, *target, device_named(None))
            return out if isinstance(out, DistTensor) else nothing

        def prepare() -> tuple[tuple[list[_Step], list[DistTensor]], Signature]:
            given = _part(x, what, *source) if is_local else adopted(x)
            steps = self._steps_on(home_of(given), inverse)
            return (steps, self._tensors(steps, given, what, adopted(out))), self._signature

        steps, tensors = prepare_on_all_ranks(name, self._ranks, prepare)
        pairs = list(zip(steps, itertools.pairwise(tensors), strict=True))
        for is_reshard, group in itertools.groupby(pairs, lambda pair: type(pair[0]) is _Reshard):
            work = functools.partial(_run_steps, run := list(group))
            if is_reshard:
                work()
            elif run[-1] is pairs[-1]:
                checked(name, self._ranks, work)
            else:
                with collective_errors(name, self._ranks):  # a reshard comes next
                    work()
        mark_written((tensors[-1].local,), name)
        if not is_local:
            return tensors[-1]
        return tensors[-1].local if out is None else out

    def _steps_on(self, device: Device, inverse: bool) -> list["_Step"]:
        """Devices group the local transforms in different ways, between the same reshards."""
        if (device, inverse) not in self._steps:
            steps, (layout, dtype) = list[_Step](), (self._layout, self._dtype)
            for pencil in self._pencils:
                if pencil.before != layout:
                    steps.append(_Reshard(ReshardPlan(layout, pencil.before, dtype)))
                layout = pencil.before
                groups = passes(pencil.axes, _local_shape(layout), device) if pencil.axes else []
                for axes in groups:
                    source, local = (layout, dtype), Pass(axes, self._norm, device)
                    lengths = {axis.number: axis.coefficients(axis.modes) for axis in axes}
                    layout = pencil.after if axes is groups[-1] else resized(layout, lengths)
                    dtype = self._ends[1][1] if axes[0].kind == HALVED else dtype
                    steps.append(_Transform(source, (layout, dtype), local))
            self._steps[device, False] = steps
            self._steps[device, True] = [step.reverse() for step in reversed(steps)]
        return self._steps[device, inverse]

    def _tensors(self, steps: Sequence["_Step"], x: DistTensor, what: str, out: Any) -> list[Any]:
        """Check the arguments, and list what lies before and after each step."""
        layout, dtype = steps[0].source
        if not lies_as(x, layout, dtype):
            raise ValueError(
                f"the plan takes {dtype} {layout}, but {what} is {x.dtype} {x.layout}; "
                "reshard or convert it first"
            )
        result = _result(out, *steps[-1].target, home_of(x))
        in_place = all(step.works_in_place for step in steps) and same_view(x.local, result.local)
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
                tensors.append(DistTensor(tensors[-1].local, *step.target, home_of(x)))
        return [*tensors[:-1], result]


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
    local: Pass
    inverse: bool = False

    @property
    def works_in_place(self) -> bool:
        return (self.source[0].shape, self.source[1]) == (self.target[0].shape, self.target[1])

    def reverse(self) -> "_Transform":
        return _Transform(self.target, self.source, self.local, not self.inverse)

    def run(self, source: DistTensor, target: DistTensor) -> None:
        transform = self.local.backward if self.inverse else self.local.forward
        # An overflow that raised would do so on one rank alone.
        with home_of(source).current(), np.errstate(all="ignore"):
            if math.prod(_local_shape(target.layout)):
                transform(source.local, target.local)


_Step = _Reshard | _Transform


def _run_steps(steps: Sequence[tuple[_Step, tuple[DistTensor, DistTensor]]]) -> None:
    for step, tensors in steps:
        step.run(*tensors)


def _part(
    given: Any, what: str, layout: Layout, dtype: DType, writable: bool = False
) -> DistTensor:
    """See this rank's part as a tensor."""
    (array, found), shape = as_array(given, what, writable=writable), _local_shape(layout)
    if (array.shape, found) != (shape, dtype):
        raise ValueError(
            f"{what} is {found} {array.shape}, but this rank's part is {dtype} {shape}"
        )
    return DistTensor(array, layout, dtype, device_of(array))


def _result(out: Any, layout: Layout, dtype: DType, device: Device) -> DistTensor:
    """Check ``out``, or make a new tensor."""
    if out is None:
        return DistTensor(device.empty(_local_shape(layout), dtype), layout, dtype, device)
    if isinstance(out, DistTensor) and not lies_as(out, layout, dtype):
        raise ValueError(f"out is {out.dtype} {out.layout}, but the result is {dtype} {layout}")
    part = _part(out.local if isinstance(out, DistTensor) else out, "out", layout, dtype, True)
    if home_of(part) is not device:
        raise ValueError(f"out is on {part.device}, but the input is on {device.name}")
    return out if isinstance(out, DistTensor) else part


def _local_shape(layout: Layout) -> Shape:
    return layout.local_shape(current_job().rank) or ()

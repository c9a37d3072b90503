"""Transforms along axes that a rank holds whole, from one array into another.

On the host they go through blocks that stay in the cache.
"""

import functools
import importlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...device.base import Array, Device
from ...device.host import HOST
from ...layout.values import Shape
from ...plan.boxes import block_shape, blocks
from ...plan.regions import slices
from .axes import HALVED, Axis

_BLOCK_BYTES = 512 << 10
_LARGEST_PLANE = 1 << 17  # elements
_CACHE_LINE = 64
_WEIGHT_THEIR_ENDS = "dct1", "dct3", "dst3"  # under "ortho"

_Index = tuple[slice, ...]


def passes(axes: Sequence[Axis], shape: Shape, device: Device) -> list[list[Axis]]:
    """Group axes, in order, that one pass over the array transforms. The halved one comes first."""
    ordered = sorted(axes, key=lambda axis: (axis.kind != HALVED, -axis.number))
    if device is not HOST:
        return [ordered]
    groups: list[list[Axis]] = []
    for axis in ordered:
        first = min(each.number for each in [axis, *(groups[-1] if groups else ())])
        if groups and math.prod(shape[first:]) <= _LARGEST_PLANE:
            groups[-1].append(axis)
        else:
            groups.append([axis])
    return groups


def check_available(axes: Sequence[Axis], device: Device) -> None:
    """Refuse a cosine or sine transform that the device's library lacks."""
    for kind in (axis.kind for axis in axes if not axis.is_periodic):
        if device is not HOST and kind[-1] in "14":
            raise NotImplementedError(
                f"CuPy has no {kind}, only types 2 and 3; copy the tensor with x.to('cpu')"
            )
        if device is HOST and _host_library() is np.fft:
            raise ImportError(f"a {kind} needs SciPy; install hpcshard[fft]")


class Pass:
    """The transform along some axes, as `passes` has grouped them."""

    def __init__(self, axes: Sequence[Axis], norm: str, device: Device) -> None:
        self._axes, self._norm, self._device = axes, norm, device
        self._halved = axes[0] if axes[0].kind == HALVED else None
        # Fourier axes that are not padded go in one call, which a GPU does at once.
        plain = [axis for axis in axes if axis.kind == "fft" and not axis.is_padded]
        joins = self._halved and not self._halved.is_padded and device is not HOST
        self._first = [*plain[::-1], axes[0]] if joins else axes[: bool(self._halved)]
        rest = [axis for axis in axes if axis not in self._first]
        together = [axis for axis in rest if axis in plain]
        self._calls = [
            *([axis] for axis in rest if axis not in plain),
            *[together] * bool(together),
        ]
        self._reweighted = [
            axis
            for axis in axes
            if axis.is_padded and norm == "ortho" and axis.kind in _WEIGHT_THEIR_ENDS
        ]
        self._scale = math.prod(axis.scale(self._norm_of(axis)) for axis in axes)
        self._is_padded = any(axis.is_padded for axis in axes)
        self._spare: Array = None

    def forward(self, given: Array, result: Array) -> None:
        """Write the kept coefficients. ``result`` may be ``given`` itself."""
        for fine, coarse in self._blocks(given, result):
            if self._halved:
                work = self._transformed(fine, self._first, inverse=False)
            else:
                work = self._workspace(fine.shape, coarse)
                work[...] = fine  # NumPy does nothing if they are the same memory
            for number in range(len(self._calls)):
                self._in_place(work, number, inverse=False)
            for there, here in self._kept(self._axes) if work is not coarse else ():
                self._copy(coarse[here], work[there], self._scale)
            for axis in self._axes:
                if axis.nyquist is not None:
                    coarse[(slice(None),) * axis.number + (axis.nyquist,)] = 0
            for axis in self._reweighted:
                coarse[...] = self._renormed(coarse, axis, "forward", "ortho")

    def backward(self, given: Array, result: Array) -> None:
        """Write the values of some coefficients, in the way of `forward`."""
        for fine, coarse in self._blocks(result, given):
            shape = [*fine.shape]
            if self._halved:
                shape[self._halved.number] = self._halved.coefficients(self._halved.length)
            kept = coarse
            for axis in self._reweighted:
                kept = self._renormed(kept, axis, "ortho", "forward")
            if self._halved and not (self._calls or self._is_padded):
                work = coarse
            else:
                work = self._workspace(
                    tuple(shape), coarse if self._halved else fine, bool(self._halved)
                )
                if self._is_padded:
                    work[...] = 0
                for there, here in self._kept(self._axes):
                    self._copy(work[there], kept[here], 1 / self._scale)
            for number in reversed(range(len(self._calls))):
                self._in_place(work, number, inverse=True)
            if self._halved:
                fine[...] = self._transformed(work, self._first, inverse=True)
            elif work is not fine:
                fine[...] = work

    def _blocks(self, fine: Array, coarse: Array) -> Iterator[tuple[Array, Array]]:
        """Cut two arrays alike, along the axes that are not transformed."""
        if self._device is not HOST:
            yield fine, coarse
            return
        whole = [axis.number for axis in self._axes]
        batch = tuple(1 if k in whole else n for k, n in enumerate(fine.shape))
        most = _BLOCK_BYTES // (fine.itemsize * math.prod(fine.shape[k] for k in whole))
        for box in blocks(batch, block_shape(batch, most)):
            index = tuple(slice(None) if k in whole else s for k, s in enumerate(slices(*box)))
            yield fine[index], coarse[index]

    def _workspace(self, shape: Shape, target: Array, is_needed: bool = False) -> Array:
        """Return where a block is transformed: its ``target`` itself, if that is dense."""
        is_dense = target.flags.c_contiguous or self._device is not HOST
        if is_dense and not (is_needed or self._is_padded):
            return target
        if self._device is not HOST:  # its pool knows which stream may still be reading a buffer
            return self._device.empty(shape, target.dtype)
        if self._spare is None:  # the first block is the largest
            # Rows that are a power of two apart would compete for a few sets of the cache.
            lines = -(-shape[-1] * target.itemsize // _CACHE_LINE) | 1
            row = lines * _CACHE_LINE // target.itemsize if lines > 1 else shape[-1]
            self._spare = np.empty((*shape[:-1], row), target.dtype)
        return self._spare[tuple(map(slice, shape))]

    def _kept(self, axes: Sequence[Axis]) -> Iterator[tuple[_Index, _Index]]:
        """Yield the boxes of the modes that some axes keep, in the fine and the coarse spectrum."""
        ranges = [[(slice(None), slice(None))]] * (1 + max(axis.number for axis in self._axes))
        for axis in axes:
            ranges[axis.number] = axis.kept
        for box in itertools.product(*ranges):
            fine, coarse = zip(*box, strict=True)
            yield fine, coarse

    def _in_place(self, work: Array, number: int, *, inverse: bool) -> None:
        """Do one call, for only the modes that the axes before it keep."""
        for index, _ in self._kept([*self._first, *itertools.chain(*self._calls[:number])]):
            if (part := work[index]).size:
                found = self._transformed(part, self._calls[number], inverse=inverse)
                if self._device is not HOST or not np.may_share_memory(found, part):
                    part[...] = found

    def _transformed(
        self, array: Array, axes: Sequence[Axis], *, inverse: bool, norm: str | None = None
    ) -> Array:
        """Call the library. All but the halved axis's transform may overwrite the array."""
        kind, on_host = axes[-1].kind, self._device is HOST
        options: dict[str, Any] = {"axes": [axis.number for axis in axes]}
        options["norm"] = norm or self._norm_of(axes[0])
        library = _host_library() if on_host else self._device.xp.fft
        if kind == HALVED:
            options["s"] = [axis.length for axis in axes]
        elif on_host:
            options |= {"out": array} if library is np.fft else {"overwrite_x": True}
        if not axes[-1].is_periodic:
            library = library if on_host else importlib.import_module("cupyx.scipy.fft")
            kind, options["type"] = kind[:3], int(kind[3])
        return getattr(library, f"{'i' * inverse}{kind}n")(array, **options)

    def _norm_of(self, axis: Axis) -> str:
        return "forward" if axis in self._reweighted else self._norm

    def _renormed(self, coefficients: Array, axis: Axis, norm: str, to: str) -> Array:
        """Such a transform weights the values at the ends, which have to be the coarse grid's."""
        values = self._transformed(coefficients.copy(), [axis], inverse=True, norm=norm)
        return self._transformed(values, [axis], inverse=False, norm=to)

    def _copy(self, target: Array, source: Array, factor: float) -> None:
        if factor == 1:
            target[...] = source
        else:
            self._device.xp.multiply(source, factor, out=target)


@functools.cache
def _host_library() -> Any:
    try:
        import scipy.fft
    except ImportError:
        return np.fft
    return scipy.fft

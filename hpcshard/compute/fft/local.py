"""Transforms along axes that a rank holds whole, from one array into another.

On the host they go through blocks that stay in the cache.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from ...device.base import Array, Device
from ...device.host import HOST
from ...layout.values import Shape
from ...plan.boxes import block_shape, blocks
from ...plan.regions import slices
from ...plan.rounds import CACHE_LINE
from .axes import HALVED, Axis

_BLOCK_BYTES = 600 << 10
_LARGEST_PLANE = 1 << 17  # elements
_WEIGHT_THEIR_ENDS = "dct1", "dct3", "dst3"  # under "ortho"

_ALL = slice(None)
_Index = tuple[slice, ...]
_Calls = tuple[Callable[[Array], Array], Callable[[Array], Array]]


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


class Pass:
    """The transform of arrays of one shape, along some axes that `passes` has grouped.

    All that can be is worked out beforehand, since each block pushes Python out of the cache.
    """

    def __init__(self, axes: Sequence[Axis], norm: str, device: Device) -> None:
        self._axes, self._device = axes, device
        self._is_padded = any(axis.is_padded for axis in axes)
        self._halved = halved = axes[0] if axes[0].kind == HALVED else None
        # Such a transform weights the values at the ends, which have to be the coarse grid's.
        ends = [a for a in axes if a.is_padded and norm == "ortho" and a.kind in _WEIGHT_THEIR_ENDS]
        self._renorms = [
            [_library_calls([a], to, device) for to in ("forward", norm)] for a in ends
        ]
        norms = {axis: "forward" if axis in ends else norm for axis in axes}
        self._scale = math.prod(axis.scale(norms[axis]) for axis in axes)

        # Fourier axes that are not padded go in one call, which a GPU does at once.
        plain = [axis for axis in axes if axis.kind == "fft" and not axis.is_padded]
        done = [halved] if halved else []
        if halved and not halved.is_padded and device is not HOST:
            done, plain = [*plain, halved], []
        self._real = _library_calls(done, norm, device) if halved else None
        self._calls: list[tuple[_Index, _Calls]] = []
        """Each is for only the modes that the axes before it keep."""
        for group in filter(None, [*([a] for a in axes if a not in (*done, *plain)), plain]):
            calls = _library_calls(group, norms[group[0]], device)
            self._calls += [(index, calls) for index, _ in _kept(done)]
            done = [*done, *group]
        self._kept = list(_kept(axes))
        self._zeros = [(*[_ALL] * a.number, a.nyquist) for a in axes if a.nyquist is not None]
        self._blocks: list[_Index] = []
        self._spare: Array = None

    def forward(self, given: Array, result: Array) -> None:
        """Write the kept coefficients. ``result`` may be ``given`` itself."""
        for block in self._blocks_of(given):
            fine, coarse = given[block], result[block]
            if self._real:
                work = self._real[0](fine)
            else:
                work = self._workspace(fine.shape, coarse)
                work[...] = fine  # NumPy does nothing if they are the same memory
            for index, (transform, _) in self._calls:
                self._in_place(transform, work[index])
            for there, here in self._kept if work is not coarse else ():
                self._copy(coarse[here], work[there], self._scale)
            del work  # so that the next block gets its memory, which is in the cache
        for nyquist in self._zeros:
            result[nyquist] = 0
        for (_, inverse), (transform, _) in self._renorms:
            result[...] = transform(inverse(result))

    def backward(self, given: Array, result: Array) -> None:
        """Write the values of some coefficients, in the way of `forward`."""
        for (transform, _), (_, inverse) in self._renorms:
            given = transform(inverse(given.copy()))
        for block in self._blocks_of(result):
            coarse, fine = given[block], result[block]
            if not self._halved:
                work = self._workspace(fine.shape, fine)
            elif self._calls or self._is_padded:
                shape, number = [*fine.shape], self._halved.number
                shape[number] = self._halved.coefficients(shape[number])
                work = self._workspace(tuple(shape), coarse, is_needed=True)
            else:
                work = coarse
            if self._is_padded:
                work[...] = 0
            for there, here in self._kept if work is not coarse else ():
                self._copy(work[there], coarse[here], 1 / self._scale)
            for index, (_, inverse) in reversed(self._calls):
                self._in_place(inverse, work[index])
            if self._real:
                fine[...] = self._real[1](work)
            elif work is not fine:
                fine[...] = work

    def _blocks_of(self, fine: Array) -> list[_Index]:
        """Cut the arrays along the axes that are not transformed. The first is the largest."""
        if self._device is not HOST:
            return [(_ALL,)]
        if not self._blocks:
            whole = [axis.number for axis in self._axes]
            batch = tuple(1 if k in whole else n for k, n in enumerate(fine.shape))
            most = _BLOCK_BYTES // (fine.itemsize * math.prod(fine.shape[k] for k in whole))
            self._blocks = [
                tuple(_ALL if k in whole else part for k, part in enumerate(slices(*box)))
                for box in blocks(batch, block_shape(batch, most))
            ]
        return self._blocks

    def _workspace(self, shape: Shape, target: Array, *, is_needed: bool = False) -> Array:
        """Return where a block is transformed: its ``target`` itself, if that is dense."""
        is_dense = target.flags.c_contiguous or self._device is not HOST
        if is_dense and not (is_needed or self._is_padded):
            return target
        if self._device is not HOST:  # its pool knows which stream may still be reading a buffer
            return self._device.empty(shape, target.dtype)
        if self._spare is None or any(map(operator.lt, self._spare.shape, shape)):
            # Rows that are a power of two apart would compete for a few sets of the cache.
            is_critical = shape[-1] * target.itemsize % (4 * CACHE_LINE) == 0
            row = shape[-1] + is_critical * CACHE_LINE // target.itemsize
            self._spare = np.empty((*shape[:-1], row), target.dtype)[..., : shape[-1]]
        return self._spare if self._spare.shape == shape else self._spare[tuple(map(slice, shape))]

    def _in_place(self, transform: Callable[[Array], Array], part: Array) -> None:
        found = transform(part)
        if self._device is not HOST or not np.may_share_memory(found, part):
            part[...] = found

    def _copy(self, target: Array, source: Array, factor: float) -> None:
        if factor == 1:
            target[...] = source
        else:
            self._device.xp.multiply(source, factor, out=target)


def _kept(axes: Sequence[Axis]) -> Iterator[tuple[_Index, _Index]]:
    """Yield the boxes of the modes that some axes keep, in the fine and the coarse spectrum."""
    ranges = [[(_ALL, _ALL)]] * (1 + max((axis.number for axis in axes), default=0))
    for axis in axes:
        ranges[axis.number] = axis.kept
    for box in itertools.product(*ranges):
        fine, coarse = zip(*box, strict=True)
        yield fine, coarse


def _library_calls(axes: Sequence[Axis], norm: str, device: Device) -> _Calls:
    """Give a transform and its inverse. All but the halved axis's may overwrite their input."""
    kind, is_one = axes[-1].kind, len(axes) == 1
    library = _host_library() if device is HOST else device.xp.fft
    options: dict[str, Any] = {"norm": norm}
    options |= {"axis": axes[0].number} if is_one else {"axes": [axis.number for axis in axes]}
    if kind == HALVED:
        options |= {"n": axes[0].length} if is_one else {"s": [axis.length for axis in axes]}
    elif device is HOST and library is not np.fft:
        options["overwrite_x"] = True
    if not axes[-1].is_periodic:
        if device is not HOST and kind[-1] in "14":
            raise NotImplementedError(
                f"CuPy has no {kind}, only types 2 and 3; copy the tensor with x.to('cpu')"
            )
        if library is np.fft:
            raise ImportError(f"a {kind} needs SciPy; install hpcshard[fft]")
        library = library if device is HOST else import_module("cupyx.scipy.fft")
        kind, options["type"] = kind[:3], int(kind[3])
    name = kind if is_one else f"{kind}n"
    forward, inverse = (
        functools.partial(getattr(library, n), **options) for n in (name, f"i{name}")
    )
    return forward, inverse


@functools.cache
def _host_library() -> Any:
    try:
        import scipy.fft
    except ImportError:
        return np.fft
    return scipy.fft

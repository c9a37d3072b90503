"""Arrays in GPU memory, through CuPy. Importing this module imports CuPy.

Everything is queued on the stream that was current when the call was made. MPI knows nothing of
streams, so the executor waits for a `CudaWorker.fence` before it hands MPI a buffer.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import cupy
import cupyx
import numpy as np

from ..layout.dtypes import DTYPES, EXTENDED, FLOAT32, UFUNCS, DType, accumulator, as_bits
from ..layout.values import Shape
from ..plan.boxes import block_shape, blocks
from ..plan.steps import Reduction, Span, slices
from .seam import Array, Buffers

_LOST_BITS = 14  # of a float32, they matter to bfloat16 and float8 only as "some are set"
_TABLE_SPLIT = 8  # look-ups need index arrays, so they take a piece in so many parts


class Cuda:
    """This rank's GPU, as a `Device`."""

    name = "cuda"
    xp: Any = cupy

    def __init__(self, index: int) -> None:
        self.index = index
        self.aware = False
        """Whether MPI takes device pointers."""
        self.spare: dict[bool, list[Buffers]] = {False: [], True: []}
        """Idle buffers, by whether their wire is on the GPU."""
        self._tables: dict[DType, tuple[Array, Array]] = {}
        cupy.cuda.Device(index).use()
        cupy.cuda.runtime.free(0)  # creates the context, which some transports look for in MPI_Init

    def storage(self, dtype: DType) -> DType:
        return self._bfloat16 if dtype == DTYPES["bfloat16"] else as_bits(dtype)

    @functools.cached_property
    def _bfloat16(self) -> DType:
        """CuPy has bfloat16 since version 14, and no float8."""
        try:
            return DTYPES[cupy.empty(0, DTYPES["bfloat16"]).dtype.name]
        except (TypeError, ValueError):
            return DTYPES["uint16"]

    def computable(self, dtype: DType) -> DType:
        return FLOAT32 if dtype in EXTENDED else dtype

    def empty(self, shape: Shape, dtype: DType) -> Array:
        with cupy.cuda.Device(self.index):  # a new thread starts on GPU 0
            return cupy.empty(shape, self.storage(dtype))

    def cast(self, array: Array, dtype: DType, to: DType) -> Array:
        if dtype == to:
            return array
        if dtype in EXTENDED:
            array = cupy.take(self._table(dtype)[0], _bits(array))
        if to not in EXTENDED:
            return array.astype(to, copy=False)
        # Rounding to odd first leaves the final rounding as NumPy's, whatever the format.
        bits = array.astype(FLOAT32, copy=False).view(np.uint32)
        index = (bits >> _LOST_BITS) | ((bits & ((1 << _LOST_BITS) - 1)) != 0)
        return cupy.take(self._table(to)[1], index).view(self.storage(to))

    def _table(self, dtype: DType) -> tuple[Array, Array]:
        """Return the float32 of every bit pattern of ``dtype``, and the way back."""
        if dtype not in self._tables:
            patterns = np.arange(1 << 8 * dtype.itemsize).astype(as_bits(dtype))
            floats = (np.arange(1 << 32 - _LOST_BITS, dtype=np.uint32) << _LOST_BITS).view(FLOAT32)
            with np.errstate(all="ignore"):
                tables = patterns.view(dtype).astype(FLOAT32), _bits(floats.astype(dtype))
            self._tables[dtype] = cupy.asarray(tables[0]), cupy.asarray(tables[1])
            cupy.cuda.get_current_stream().synchronize()  # once, as other streams will read them
        return self._tables[dtype]


def _on_stream(method: Any) -> Any:
    @functools.wraps(method)
    def queued(worker: CudaWorker, *args: Any) -> Any:
        with worker.current():
            return method(worker, *args)

    return queued


class CudaWorker:
    """The `Worker` of one call that has arrays on the GPU, and perhaps some on the host."""

    def __init__(self, gpu: Cuda, *, mixed: bool) -> None:
        self._gpu = gpu
        self._direct = gpu.aware and not mixed
        self._stream = cupy.cuda.get_current_stream(gpu.index)
        self._pinned: Array | None = None

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make the call's GPU and stream current: any later wait may advance this call."""
        with cupy.cuda.Device(self._gpu.index):
            previous = cupy.cuda.get_current_stream()
            self._stream.use()  # leaving "with stream" would undo the user's own use()
            try:
                yield
            finally:
                previous.use()

    @_on_stream
    def reserve(self, wire_bytes: int, scratch_bytes: int) -> Buffers:
        spare = self._gpu.spare[self._direct]
        buffers = spare.pop() if spare else None
        if buffers and (buffers.wire.size < wire_bytes or buffers.scratch.size < scratch_bytes):
            buffers.last_use.synchronize()  # before their memory returns to a pool
            buffers = None
        if buffers is None:
            allocate = cupy.empty if self._direct else cupyx.empty_pinned
            wire = allocate(max(wire_bytes, 1), np.uint8)
            buffers = Buffers(wire, cupy.empty(scratch_bytes, np.uint8))
        else:
            self._stream.wait_event(buffers.last_use)
        self._pinned = None if self._direct else buffers.wire
        return buffers

    def release(self, buffers: Buffers) -> None:
        buffers.last_use = self.fence()
        self._gpu.spare[self._direct].append(buffers)

    def view(self, buffer: Array, base: int, span: Span) -> Array:
        start = base + span.offset
        stop = start + math.prod(span.shape) * span.dtype.itemsize
        return buffer[start:stop].view(as_bits(span.dtype)).reshape(span.shape)

    def exposed(self, array: Array) -> Array | None:
        return _bits(array) if self._direct and array.flags.c_contiguous else None

    @_on_stream
    def copy(self, target: Array, source: Array) -> None:
        target, source = _bits(target), _bits(source)
        if not _on_host(source):
            if _on_host(target):
                self._download(target, source)
            elif (target.data.ptr, target.strides) != (source.data.ptr, source.strides) or (
                target.shape != source.shape
            ):
                cupy.copyto(target, source)
        elif _on_host(target):
            self._stream.synchronize()  # the GPU may still be reading the pinned buffer
            target[...] = source
        elif target.flags.c_contiguous and target.shape == source.shape:
            self._set(target, source)
        else:
            cupy.copyto(target, self._upload(source))

    @_on_stream
    def fill(self, target: Array, value: Any, dtype: DType) -> None:
        if _on_host(target):
            target[...] = value
        else:
            cupy.copyto(_bits(target), _bits(np.array(value, dtype))[()])  # fill() turns -0 into 0

    @_on_stream
    def reduce(self, target: Array, terms: Sequence[Array], reduction: Reduction) -> None:
        if reduction.dtype not in EXTENDED:
            self._reduce(target, terms, reduction)
            return
        most = max(target.size // _TABLE_SPLIT, 1 << 16)
        for at, shape in blocks(target.shape, block_shape(target.shape, most)):
            index = slices(at, shape)
            self._reduce(target[index], [term[index] for term in terms], reduction)

    @_on_stream
    def fence(self) -> Any:
        return self._stream.record(cupy.cuda.Event(disable_timing=True))

    def _reduce(self, target: Array, terms: Sequence[Array], reduction: Reduction) -> None:
        ufunc, dtype = getattr(cupy, UFUNCS[reduction.op]), reduction.dtype
        wide = accumulator(dtype)
        widened = (self._widened(term, dtype, wide) for term in terms)
        if len(terms) == 2 and reduction.divisor == 1 and wide == dtype and not _on_host(target):
            ufunc(*widened, out=target)
            return
        total = next(widened).copy()
        for term in widened:
            ufunc(total, term, out=total)
        if reduction.divisor != 1:
            cupy.true_divide(total, wide.type(reduction.divisor), out=total)
        self.copy(target, total if target.dtype == wide else self._gpu.cast(total, wide, dtype))

    def _widened(self, term: Array, dtype: DType, wide: DType) -> Array:
        """Bring a term, or a running total, to the GPU in the dtype of the accumulator."""
        term = self._upload(_bits(term)) if _on_host(term) else term
        return term if term.dtype == wide else self._gpu.cast(term, dtype, wide)

    def _upload(self, source: Array) -> Array:
        staged = cupy.empty(source.shape, source.dtype.newbyteorder("="))
        self._set(staged, source)
        return staged

    def _set(self, target: Array, source: Array) -> None:
        target.set(source.astype(target.dtype, copy=False))
        if not self._is_ours(source):
            self._stream.synchronize()  # the user's array may be pinned too, and soon change

    def _is_ours(self, array: Array) -> bool:
        return self._pinned is not None and np.may_share_memory(array, self._pinned)

    def _download(self, target: Array, source: Array) -> None:
        if self._is_ours(target):
            source.get(out=target, blocking=False)
        elif target.flags.c_contiguous and (target.shape, target.dtype) == (
            source.shape,
            source.dtype,
        ):
            source.get(out=target)
        else:
            target[...] = source.get()


def _on_host(array: Array) -> bool:
    return isinstance(array, np.ndarray)


def _bits(array: Array) -> Array:
    """See bfloat16 and float8 as integers, for which CuPy has every kernel."""
    if array.dtype in EXTENDED:
        return array.view(as_bits(array.dtype))
    if not array.dtype.isnative and array.dtype.newbyteorder("=") in EXTENDED:
        return array.view(
            f">u{array.dtype.itemsize}" if np.little_endian else f"<u{array.dtype.itemsize}"
        )
    return array

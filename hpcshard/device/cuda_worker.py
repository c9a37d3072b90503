"""The local work of a call on a GPU: a round's boxes as a few launches of boxes.cu.

A blocking call queues its work on the current stream, and a task on the tasks' stream, behind an
event of the current one. MPI and other ranks know nothing of streams, so a transport waits for a
`CudaWorker.fence` before it lets them at a buffer.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np

from ..layout.dtypes import DType
from ..plan.boxes import block_shape, blocks
from ..plan.regions import ALIGN, BoxOp, BoxOps, Region, slices
from ..plan.schedule import Schedule
from . import interpreter, kernels
from .base import Array, Buffers
from .card import Streams
from .cuda import Cuda, as_integers, bytes_in, dense
from .recipes import Recipe, Recipes, on_host
from .views import view_of

_CROSSING_BYTES = 1 << 20  # at a time, between the host and the GPU, where either is strided
_COLOUR = 0xFF3B7DD8


class Fence(NamedTuple):
    """A place in a stream."""

    gpu: Cuda
    event: Any

    @property
    def done(self) -> bool:
        """Whether all work before it is done."""
        return self.gpu.has_passed(self.event)


class CudaWorker:
    """The `Worker` of one call that has arrays on the GPU, and perhaps some on the host."""

    def __init__(self, gpu: Cuda, is_task: bool) -> None:
        self._gpu = gpu
        self._streams = Streams(gpu.task_stream) if is_task else gpu.users_streams()
        self._stream = self._streams.own
        self._mpi_sees_gpu = False
        self._wire: Array = None
        self._staging: Array = None
        self._round_bytes = 0
        self._busy = True  # with the user's own kernels, at first
        self._is_task = is_task
        self._earlier: list[Any] = []
        """The events that a task's work has to follow, until they are known to be over."""
        gpu.prepare_thread()
        self.follow_current_stream()

    def reserve(self, schedule: Schedule, mpi_sees_gpu: bool) -> Buffers:
        staging_bytes = 0 if mpi_sees_gpu else schedule.round_bytes
        sizes = [max(schedule.wire_bytes, ALIGN), schedule.scratch_bytes, staging_bytes]
        self._mpi_sees_gpu, spare = mpi_sees_gpu, self._gpu.spare[mpi_sees_gpu]
        try:  # another thread may take the last
            buffers: Buffers | None = spare.pop()
        except IndexError:
            buffers = None
        if buffers and not buffers.hold(*sizes):
            buffers.last_use.synchronize()  # before their memory is freed
            # They only grow, since pinning is slow.
            had = len(buffers.wire), len(buffers.scratch), len(buffers.staging)
            sizes, buffers = list(map(max, sizes, had)), None
        with self._current():
            if buffers is None:
                on_gpu = functools.partial(cupy.empty, dtype=np.uint8)
                wire = (
                    on_gpu(sizes[0]) if mpi_sees_gpu else bytes_in(cupy.cuda.PinnedMemory(sizes[0]))
                )
                buffers = Buffers(wire, *map(on_gpu, sizes[1:]))
            else:
                self._stream.wait_event(buffers.last_use)
        self._wire, self._staging, self._busy = buffers.wire, buffers.staging, True
        self._round_bytes = schedule.round_bytes
        return buffers

    def release(self, buffers: Buffers) -> None:
        buffers.last_use = self._event()
        self._gpu.spare[self._mpi_sees_gpu].append(buffers)

    def view(self, buffer: Array, region: Region) -> Array:
        return view_of(buffer, region, np if on_host(buffer) else cupy)

    def exposed(self, array: Array, mpi_sees_gpu: bool) -> Array | None:
        return as_integers(array) if mpi_sees_gpu and array.flags.c_contiguous else None

    def do(self, ops: BoxOps, buffers: Sequence[Array]) -> None:
        if not ops:
            return
        recipes = ops.on_gpu = ops.on_gpu or Recipes(ops)
        self._busy = True
        with self._current():
            # The staging buffer mirrors this round's half of the pinned buffer.
            half, staged = 0, {}
            for number in recipes.messages:
                if on_host(buffers[number]):
                    at = buffers[number].ctypes.data - self._wire.ctypes.data
                    half, staged[number] = divmod(at, self._round_bytes)
            recipe, addresses = recipes.find(ops, buffers, staged, self._staging)
            if recipe.with_host:
                self._do_with_host(recipe.with_host, buffers)
            self._launch(recipe, addresses, half * self._round_bytes)

    def follow_current_stream(self) -> None:
        if self._is_task:
            with self._gpu.current():
                event = cupy.cuda.Event(disable_timing=True)
                self._earlier.append(cupy.cuda.get_current_stream().record(event))

    def has_its_inputs(self) -> bool:
        while self._earlier and self._gpu.has_passed(self._earlier[-1]):
            self._earlier.pop()
        return not self._earlier

    def fence(self) -> Fence | None:
        was_busy, self._busy = self._busy, False
        return Fence(self._gpu, self._event()) if was_busy else None

    @contextlib.contextmanager
    def labelled(self, name: str) -> Iterator[None]:
        nvtx = cupy.cuda.nvtx
        # Tasks overlap, so their ranges cannot be pushed onto the thread's stack.
        started = nvtx.RangeStart(f"hpcshard.{name}", _COLOUR) if nvtx.available else None
        try:
            yield
        finally:
            if started is not None:
                nvtx.RangeEnd(started)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        """Make the call's GPU and stream current: any thread's wait may advance this call."""
        with self._gpu.current(self._streams):
            for event in self._earlier:
                self._stream.wait_event(event)
            yield

    def _event(self) -> Any:
        with self._current():
            return self._stream.record(cupy.cuda.Event(disable_timing=True))

    def _launch(self, recipe: Recipe, addresses: list[int], wire_offset: int) -> None:
        """Do the boxes that are on the GPU. Messages in pinned memory pass through a copy."""
        for part in recipe.uploads:
            self._staging[part].set(self._wire[wire_offset:][part])
        launches = recipe.launches(addresses)
        totals = cupy.empty(launches.spare_bytes, np.uint8) if launches.spare_bytes else None
        bases = np.array([*addresses, 0 if totals is None else totals.data.ptr], np.int64)
        for table in launches.tables:
            tables_of = self._gpu.float8_tables
            table.use_float8(tables_of(table.source)[0], tables_of(table.dtype)[1])
            kernels.launch("boxes.cu", table.variant, table.blocks, table.argument(bases))
        for part in recipe.downloads:
            self._staging[part].get(out=self._wire[wire_offset:][part], blocking=False)

    def _do_with_host(self, ops: Sequence[BoxOp], buffers: Sequence[Array]) -> None:
        """Do boxes that involve a host array of the call, one by one."""
        self._stream.synchronize()  # the GPU may still be reading the pinned buffer
        for op in ops:
            target, *terms = (self.view(buffers[r.buffer], r) for r in (op.target, *op.sources))
            if op.reduction:
                dtype = op.reduction.source or op.reduction.dtype
                terms = [term if on_host(term) else _on_host(term, dtype) for term in terms]
                total = target if on_host(target) else _like(target, op.reduction.dtype)
                interpreter.reduce(total, terms, op.reduction, op.value)
                if total is not target:
                    _copy_across(target, total)
            elif terms:
                _copy_across(target, terms[0])
            else:
                interpreter.interpret([op], buffers)


def _like(array: Array, dtype: DType) -> Array:
    """Make a host array for the values of a GPU array: a reduction's own, or wider totals."""
    return np.empty(array.shape, dtype if array.dtype.itemsize == dtype.itemsize else array.dtype)


def _on_host(term: Array, dtype: DType) -> Array:
    copy = _like(term, dtype)
    _copy_across(copy, term)
    return copy


def _copy_across(target: Array, source: Array) -> None:
    """Copy where one of the arrays is on the host or both are."""
    if not target.size:
        return
    target, source = as_integers(target), as_integers(source)
    if on_host(target) and on_host(source):
        interpreter.copy(target, source)
    elif 0 in source.strides and source.size > 1:  # what is broadcast crosses only once
        once = source[tuple(slice(None if step else 1) for step in source.strides)]
        target[...] = dense(once).get() if on_host(target) else _uploaded(once)
    elif target.flags.c_contiguous and source.flags.c_contiguous and target.dtype == source.dtype:
        source.get(out=target) if on_host(target) else _upload(target, source)
    else:
        block = block_shape(target.shape, _CROSSING_BYTES // target.dtype.itemsize)
        for box in blocks(target.shape, block):
            index = slices(*box)
            if on_host(target):
                target[index] = dense(source[index]).get()
            else:
                cupy.copyto(target[index], _uploaded(source[index]))


def _uploaded(source: Array) -> Array:
    copy = cupy.empty(source.shape, source.dtype.newbyteorder("="))
    _upload(copy, source.astype(copy.dtype, order="C", copy=False))
    return copy


def _upload(target: Array, source: Array) -> None:
    """CUDA may read the host array after ``set`` has returned, and so after it is freed."""
    target.set(source)
    cupy.cuda.get_current_stream().synchronize()

"""Arrays in host memory. The compiled core does the work on them, or else NumPy."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..layout.dtypes import DType, accumulator
from ..layout.values import Shape
from ..plan.regions import BoxOps, Region
from ..plan.schedule import Schedule
from ..runtime.compiled import CORE
from .base import Array, Buffers
from .conversions import conversion_tables
from .interpreter import interpret
from .views import view_of

_MOST_TABLES = 4  # for the same work, on arrays that lie in different ways


class Host:
    """The host, as both `Device` and `Worker`: its work is done when a method returns."""

    name = "cpu"
    xp: Any = np

    def __init__(self) -> None:
        self._spare: list[Buffers] = []

    def __reduce__(self) -> str:
        return "HOST"

    def current(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def storage(self, dtype: DType) -> DType:
        return dtype

    def computable(self, dtype: DType, ufunc: str | None = None) -> DType:
        return dtype

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return np.empty(shape, dtype)

    def cast(self, array: Array, dtype: DType, to: DType) -> Array:
        return array.astype(to, copy=False)

    def matmul(self, left: Array, right: Array, dtypes: tuple[DType, DType], to: DType) -> Array:
        wide = accumulator(to)
        product = np.matmul(left.astype(wide, copy=False), right.astype(wide, copy=False))
        return np.asarray(product).astype(to, copy=False)

    def reserve(self, schedule: Schedule, mpi_sees_gpu: bool) -> Buffers:
        wire_bytes, scratch_bytes = schedule.wire_bytes, schedule.scratch_bytes
        try:
            buffers = self._spare.pop()
            if buffers.hold(wire_bytes, scratch_bytes):
                return buffers
            del buffers
        except IndexError:
            pass
        return Buffers(np.empty(wire_bytes, np.uint8), np.empty(scratch_bytes, np.uint8))

    def release(self, buffers: Buffers) -> None:
        self._spare[:] = [buffers]

    def view(self, buffer: Array, region: Region) -> Array:
        return view_of(buffer, region)

    def exposed(self, array: Array, mpi_sees_gpu: bool) -> Array | None:
        return array if array.flags.c_contiguous and array.dtype.isnative else None

    def do(self, ops: BoxOps, buffers: Sequence[Array]) -> None:
        if CORE.module is None:
            interpret(ops, buffers)
        elif ops:
            tables = ops.on_host = ops.on_host or []
            table = fitting(tables, buffers) or keep(tables, bind([(ops, (), ())], buffers))
            if table.run(buffers):
                raise ValueError("an array that is written to is read-only")

    def follow_current_stream(self) -> None:
        pass

    def has_its_inputs(self) -> bool:
        return True

    def fence(self) -> None:
        return None

    def labelled(self, name: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


def bind(
    rounds: Iterable[Any],
    buffers: Sequence[Array],
    segment: Any = None,
    repeatable: bool = False,
    streams: bool | None = None,
) -> Any:
    """Make a table of the compiled core, for all buffers that lie as these do."""
    told = -1 if streams is None else streams
    return CORE.module.Table(rounds, buffers, segment, conversion_tables, repeatable, told)


def fitting(tables: list[Any], buffers: Sequence[Array]) -> Any:
    """Return the table that fits some buffers, or None."""
    for table in tables:
        if table.fits(buffers):
            return table
    return None


def keep(tables: list[Any], table: Any) -> Any:
    """Add a table to the last few, and return it."""
    tables[:] = table, *tables[: _MOST_TABLES - 1]
    return table


HOST = Host()

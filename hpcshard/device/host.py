"""Arrays in host memory, through NumPy."""

import contextlib
import contextvars
import functools
import io
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..layout.dtypes import UFUNCS, DType, accumulator
from ..layout.values import Shape
from ..plan.rounds.round import Combine, Slots
from ..plan.rounds.schedule import Schedule
from ..plan.steps import EndToEnd, Fill, Reduce, Reduction, Region, Span, Work
from .seam import Array, Buffers, Place, PlainArrays

_FEW_ELEMENTS = 2048
_SHORT_ROW = 1024  # bytes
# glibc copies runs that fit the L2 cache with a string instruction, which does not read the target
# first. Above that, and below a threshold that may be hundreds of MiB, it is up to a fifth slower.
_LONGEST_RUN = 256 << 10

_UFUNCS = {op: getattr(np, name) for op, name in UFUNCS.items()}

# An overflow that warned or raised would do so on one rank only. This is a cheap np.errstate.
_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")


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

    def view(self, buffer: Array, span: Span) -> Array:
        return np.ndarray(span.shape, span.dtype, buffer, span.offset)

    def exposed(self, array: Array) -> Array | None:
        return array if array.flags.c_contiguous and array.dtype.isnative else None

    def do(self, work: Work, arrays: Sequence[Array], places: Sequence[Place] = ()) -> None:
        if type(work) is EndToEnd and type(arrays) is PlainArrays:
            _copy_as_bytes(work, arrays)
            return
        op: Any
        for op in work:  # without a call for each operand, which small boxes would feel
            if type(op) is Reduce:
                terms = [self.locate(term, arrays, places) for term in op.terms]
                self.reduce(arrays[op.target.array][op.target.index], terms, op.reduction)
            elif type(op) is Fill:
                arrays[op.target.array][op.target.index] = op.value
            else:
                target, source = op
                if type(target) is Span:
                    if place := places[target.message]:
                        packed = np.ndarray(
                            target.shape, target.dtype, place[0], place[1] + target.offset
                        )
                        self.copy(packed, arrays[source.array][source.index])
                elif type(source) is not Span:
                    self.copy(
                        arrays[target.array][target.index], arrays[source.array][source.index]
                    )
                elif place := places[source.message]:
                    packed = np.ndarray(
                        source.shape, source.dtype, place[0], place[1] + source.offset
                    )
                    self.copy(arrays[target.array][target.index], packed)

    def do_on_board(self, work: Work, arrays: Sequence[Array], side: Array) -> None:
        """Do `BoardWork` on one side of its board."""
        if work.prepared is None:
            work.prepared = {}
        if (ops := work.prepared.get(id(side))) is None:
            ops = work.prepared[id(side)] = [_with_views(op, side) for op in work]
        for array, index, shape, part, slots, how in ops:
            tiles = arrays[array][index]
            if shape:
                tiles = tiles.reshape(shape)[part] if part else tiles.reshape(shape)
            if how is True:
                self.copy(slots, tiles)
            elif how is False:
                self.copy(tiles, slots)
            elif type(slots) is list:
                terms = [arrays[t[0]][t[1]] if type(t) is Region else t for t in slots]
                self.reduce(tiles, terms, how)
            else:
                _QUIET.copy().run(_reduce_stack, tiles, slots, how)

    def follow_current_stream(self) -> None:
        pass

    def has_its_inputs(self) -> bool:
        return True

    def fence(self) -> None:
        return None

    def labelled(self, name: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def locate(
        self, where: Region | Span, arrays: Sequence[Array], places: Sequence[Place]
    ) -> Array:
        """Return a region of an array, or a span of a message in host memory."""
        if isinstance(where, Region):
            return arrays[where.array][where.index]
        place: Any = places[where.message]
        return np.ndarray(where.shape, where.dtype, place[0], place[1] + where.offset)

    def copy(self, target: Array, source: Array) -> None:
        """Copy values of one dtype, with broadcasting."""
        if target.size > _FEW_ELEMENTS and target.shape == source.shape:
            if target.flags.c_contiguous and source.flags.c_contiguous:
                target, source = target.reshape(-1), source.reshape(-1)
                step = _LONGEST_RUN // target.itemsize
                for at in range(0, target.size, step):
                    target[at : at + step] = source[at : at + step]
                return
            rows = _as_rows(target.shape, target.strides, source.strides, target.itemsize)
            if rows is not None and target.dtype == source.dtype:
                target = target.reshape(rows[0]).view(rows[1])[..., 0]
                source = source.reshape(rows[0]).view(rows[1])[..., 0]
        target[...] = source  # NumPy does nothing if they are the same memory

    def reduce(self, target: Array, terms: Sequence[Array], reduction: Reduction) -> None:
        """Combine terms from first to last. The target may be one of them."""
        ufunc, wide = _UFUNCS[reduction.op], accumulator(reduction.dtype)
        if len(terms) == 2 and reduction.divisor == 1 and wide is reduction.dtype:
            _QUIET.copy().run(ufunc, terms[0], terms[1], out=target)
        else:
            _QUIET.copy().run(_accumulate, target, terms, ufunc, wide, reduction.divisor)


def _with_views(op: Any, side: Array) -> tuple[Any, ...]:
    """Flatten an op of a board: its tiles, its slots as arrays, and its direction or reduction."""

    def view(slots: Region | Slots) -> Any:
        if isinstance(slots, Region):
            return slots
        return np.ndarray(slots.shape, slots.dtype, side, slots.offset, slots.strides)

    if type(op) is not Combine:
        return *op.tiles, view(op.slots), op.to_board
    terms = view(op.terms) if isinstance(op.terms, Slots) else list(map(view, op.terms))
    return *op.target, (), (), terms, op.reduction


def _reduce_stack(target: Array, terms: Array, reduction: Reduction) -> None:
    """Combine the rows of ``terms`` from first to last, in one pass."""
    ufunc, wide = _UFUNCS[reduction.op], accumulator(reduction.dtype)
    is_final = wide is reduction.dtype and reduction.divisor == 1 and target.size > 1
    if target.size > 1:  # with its identity to start from, a sum of -0.0 would be 0.0
        total = ufunc.reduce(terms, 0, wide, target if is_final else None, initial=None)
    else:  # along its innermost axis NumPy adds in pairs
        total = ufunc.accumulate(terms, 0, wide)[-1]
    if not is_final:
        by = reduction.divisor
        target[...] = total if by == 1 else np.divide(total, by, dtype=wide)


def _copy_as_bytes(work: EndToEnd, arrays: PlainArrays) -> None:
    """Join or part small arrays in a third of the time that NumPy takes."""
    members = work.pick(arrays)
    if work.inward:
        joined = arrays.joined[work.flat] = io.BytesIO(b"".join(members))
        arrays[work.flat] = np.frombuffer(joined.getbuffer(), arrays[work.flat].dtype)
    else:
        arrays[work.flat] = None
        list(map(arrays.joined.pop(work.flat).readinto, members))


@functools.lru_cache(maxsize=256)
def _as_rows(shape: Shape, one: Shape, other: Shape, itemsize: int) -> tuple[Shape, DType] | None:
    """Where it is faster for two strides, give a shape and a dtype with one item per row.

    NumPy starts a loop for each row, which takes far longer than copying a few bytes. And between
    parts of one array, as in a halo, it goes through a temporary unless they have just one axis.
    """
    axes, nbytes = len(shape), itemsize
    while axes and (shape[axes - 1] == 1 or one[axes - 1] == other[axes - 1] == nbytes):
        axes -= 1
        nbytes *= shape[axes]
    outer = [(n, step) for n, step in zip(shape[:axes], one, strict=False) if n > 1]
    in_line = all(step == n * inner for (_, step), (n, inner) in itertools.pairwise(outer))
    if in_line and one == other and nbytes <= _LONGEST_RUN:
        rows: Shape = (-1,)
    elif itemsize < nbytes <= _SHORT_ROW:
        rows = shape[:axes]
    else:
        return None
    kind = "u" if nbytes in (1, 2, 4, 8) else "V"  # NumPy copies integers twice as fast
    return (*rows, nbytes // itemsize), np.dtype(f"{kind}{nbytes}")


def _accumulate(target: Array, terms: Sequence[Array], ufunc: Any, wide: DType, by: int) -> None:
    total, running = terms[0], np.empty(target.shape, wide)
    for term in terms[1:]:
        total = ufunc(total, term, out=running, dtype=wide)
    target[...] = total if by == 1 else np.divide(total, by, out=running, dtype=wide)


HOST = Host()

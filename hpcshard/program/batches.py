"""Batches: a Program's adjacent independent calls, merged into one."""

from __future__ import annotations

import io
import math
from collections import defaultdict
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from ..collectives.arrays import all_reduce_call
from ..device.arrays import copy_into
from ..device.host import HOST
from ..device.seam import Array
from ..device.selection import device_of, worker_for
from ..execute.call import Call
from ..execute.symbols import Recorded, Symbol
from ..plan.routes import SMALL
from ..plan.schedule import Leg
from ..plan.steps import Copy, Region, Span, Work
from ..plan.trees import RADIX

_LARGEST_IN_BUCKET = 32 << 10
_LARGEST_BUCKET = 1 << 20
_MOST_IN_BUCKETS = 8 << 20


def independent_prefix(entries: Sequence[Recorded]) -> int:
    """Count the calls at the start of a list that can run as one."""
    first = entries[0].call
    assert first is not None
    read: set[int] = set()
    written: set[int] = set()
    bucketed = 0
    for count, entry in enumerate(entries):
        reads, writes = {s.number for s in entry.operands}, {s.number for s in entry.written}
        bucketed += _nbytes(entry.operands[0]) if _suits_bucket(entry) else 0
        if (
            entry.call is None
            or (entry.call.channel, entry.call.budget) != (first.channel, first.budget)
            or reads & written
            or writes & read
            or bucketed > _MOST_IN_BUCKETS
        ):
            return count
        read |= reads
        written |= writes
    return len(entries)


class Batch:
    """Calls on one set of ranks that share one check and, where they are small, messages."""

    def __init__(self, entries: Sequence[Recorded]) -> None:
        self.entries = entries
        self.creating = [entry for entry in entries if entry.creates]
        self._alone = [entry for entry in entries if not _suits_bucket(entry)]
        self._buckets = _fill_buckets([entry for entry in entries if _suits_bucket(entry)])
        calls = [entry.call for entry in entries if entry.call]
        facts = {"operation": "Program.run", "the number of calls": str(len(calls))}
        for number, call in enumerate(calls, start=1):
            facts |= {f"{name} in call {number}": value for name, value in call.facts.items()}

        legs, first = [], 0
        parts = [(entry.call, len(entry.operands)) for entry in self._alone if entry.call]
        for call, count in parts + [(bucket.call, 2) for bucket in self._buckets]:
            legs += [Leg(leg.route, [first + k for k in leg.arrays]) for leg in call.legs]
            first += count
        budget = calls[0].budget if any(call.own_budget for call in calls) else None
        self.call = Call(facts, calls[0].channel, legs, budget)

    def gather(self, values: Sequence[Array], *, plain: bool) -> list[Array]:
        """Return the arrays of the merged call. ``plain`` says that inputs are rows of bytes."""
        arrays = []
        for entry in self._alone:
            operands = entry.arrays(values)
            arrays += entry.guard(operands) if entry.guard else operands
        for bucket in self._buckets:
            arrays += [bucket.pack(values, plain)] * 2
        return arrays

    def scatter(self, values: Sequence[Array]) -> None:
        """Hand out the results in the buckets."""
        for bucket in self._buckets:
            bucket.unpack(values)


class _Bucket:
    """Small all_reduces, laid end to end in one array.

    Terms are combined in the same order whoever owns an element, so no bit of a result changes.
    """

    def __init__(self, entries: Sequence[Recorded]) -> None:
        self._symbols = [entry.operands[0] for entry in entries]
        self._dtype = self._symbols[0].dtype
        self._size = sum(math.prod(symbol.shape) for symbol in self._symbols)
        # With a spare item, because itemgetter of one item gives no tuple.
        self._pick = itemgetter(*(symbol.number for symbol in self._symbols), 0)
        group, op, _ = _kind(entries[0])
        self.call = all_reduce_call(group, (self._size,), self._dtype, op)
        self._packed: io.BytesIO | Array = None
        self._packing, self._unpacking, offset = Work(), Work(), 0
        for number, symbol in enumerate(self._symbols):
            span, own = Span(offset, symbol.shape, self._dtype), Region(number, (...,))
            self._packing.append(Copy(span, own))
            self._unpacking.append(Copy(own, span))
            offset += _nbytes(symbol)

    def pack(self, values: Sequence[Array], plain: bool) -> Array:
        arrays = self._pick(values)[:-1]
        if plain:  # as bytes, a small array is copied in half the time that NumPy takes
            self._packed = io.BytesIO(b"".join(arrays))
            return np.frombuffer(self._packed.getbuffer(), self._dtype)
        on_gpu = not any(isinstance(array, np.ndarray) for array in arrays)
        flat = self._packed = (device_of(arrays[0]) if on_gpu else HOST).empty(
            (self._size,), self._dtype
        )
        self._copy(self._packing, arrays, flat)
        return flat

    def unpack(self, values: Sequence[Array]) -> None:
        arrays, packed, self._packed = self._pick(values)[:-1], self._packed, None
        if isinstance(packed, io.BytesIO):
            list(map(packed.readinto, arrays))
        else:
            self._copy(self._unpacking, arrays, packed)

    def _copy(self, work: Work, arrays: Sequence[Array], flat: Array) -> None:
        worker, place = worker_for(arrays), [(flat.view(np.uint8), 0)]
        if worker is HOST or not isinstance(flat, np.ndarray):
            worker.do(work, arrays, place)
            return
        for op in work:  # some arrays are on the host, and some on a GPU
            assert isinstance(op, Copy)
            copy_into(HOST.locate(op.target, arrays, place), HOST.locate(op.source, arrays, place))


def _fill_buckets(entries: Sequence[Recorded]) -> list[_Bucket]:
    buckets: list[list[Recorded]] = []
    newest: dict[Any, list[Recorded]] = {}
    room: dict[Any, int] = defaultdict(int)
    for entry in entries:
        kind, nbytes = _kind(entry), _nbytes(entry.operands[0])
        if kind not in newest or nbytes > room[kind]:
            buckets.append([])
            newest[kind], room[kind] = buckets[-1], _capacity(entry)
        newest[kind].append(entry)
        room[kind] -= nbytes
    return [_Bucket(bucket) for bucket in buckets]


def _kind(entry: Recorded) -> tuple[Any, str, Any]:
    assert entry.call is not None
    return entry.group, entry.call.facts["op"], entry.operands[0].dtype


def _capacity(entry: Recorded) -> int:
    """On a large group, small arrays are reduced up a tree; their bucket has to be as well."""
    assert entry.group is not None
    ranks = entry.group.size
    return _LARGEST_BUCKET if ranks <= RADIX else min(SMALL * ranks - 1, _LARGEST_BUCKET)


def _suits_bucket(entry: Recorded) -> bool:
    is_all_reduce = entry.call is not None and entry.call.name == "all_reduce"
    return is_all_reduce and _nbytes(entry.operands[0]) <= _LARGEST_IN_BUCKET


def _nbytes(symbol: Symbol) -> int:
    return math.prod(symbol.shape) * symbol.dtype.itemsize

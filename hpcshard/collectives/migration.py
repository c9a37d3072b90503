"""migrate: sending the rows of arrays, such as particles, to the ranks that they belong to."""

import functools
import math
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from ..device.array_checks import check_numpy
from ..device.arrays import as_array, as_data, copying, on_host
from ..device.base import Array, Worker
from ..device.host import HOST
from ..device.selection import device_of
from ..engine.all_to_all_v import Pieces
from ..engine.call import Call, Check
from ..engine.operation import Operation, submit
from ..engine.request import Request
from ..engine.symbols import Symbol
from ..engine.tracing import open_traces, tally_for
from ..engine.transport import wait_for_inputs
from ..layout.dtypes import DTYPES, NAMES, DType, is_supported
from ..layout.layout import Ints, Layout
from ..layout.mesh import ProcessMesh
from ..layout.placements import Partial, Placement, Replicate, Shard
from ..layout.values import Shape
from ..plan.regions import Region
from ..plan.reshard_plan import ReshardPlan, route_of
from ..plan.rounds import SHARED
from ..plan.stages import TensorRoute
from ..runtime.agreement import raise_on_all_ranks
from ..runtime.cache import cached
from ..runtime.hashes import hash_of, with_flags
from ..runtime.job import current_job
from ..runtime.segment import NO_DATA, Segment
from ..runtime.tasks import Steps, Task
from .exchanges import all_to_all_stage
from .groups import GroupLike, Members, as_members

T = TypeVar("T")

_NAME = "migrate"
_BYTES, _INT64 = DTYPES["uint8"], DTYPES["int64"]
_SMALL_BYTES = 4 << 20  # for larger results, the ranks first agree that all have the memory


def migrate(
    arrays: Array | Mapping[Any, Array],
    dest: Array,
    group: GroupLike = None,
    *,
    async_op: bool = False,
) -> Any:
    """Send row ``i`` of an array, or of each array in a dict, to rank ``dest[i]`` of the job.

    Collective over ``group``; other ranks get None. Ranks may have any number of rows. Structured
    dtypes, strings and dates travel as bytes.

    Returns:
        A new array, or a dict of them, with the rows that this rank was sent: ordered by the rank
        that they came from, and then as they were there. With ``async_op``, a `Task` that gives it.

    >>> rank, size = hs.get_rank(), hs.get_world_size()
    >>> ids = 12 * rank + np.arange(12)
    >>> arrived = hs.migrate({"id": ids, "x": ids / 2}, dest=ids % size)
    >>> assert arrived["id"].tolist() == list(range(rank, 12 * size, size))
    """
    members = as_members(group)
    if members.position < 0:
        return Task() if async_op else None
    keys = tuple(arrays) if type(arrays) is not np.ndarray and isinstance(arrays, Mapping) else None
    values = [arrays] if keys is None else list(arrays.values())
    return submit(_NAME, members, async_op, _operation, members, keys, values, dest)


_Column = tuple[str, DType, Shape]
"""What all ranks have to agree on about one array: its name, its dtype and the shape of a row."""


class _Prepared(NamedTuple):
    """What all migrations of the same arrays have in common."""

    members: Members
    columns: Sequence[_Column]
    row_bytes: int
    call_hash: bytes
    tell: Request
    """Transposes the counts."""
    bound: Request
    """Finds the largest totals, from which all ranks cut the same rounds."""


def _operation(members: Members, keys: Any, values: Sequence[Any], dest: Any) -> Operation:
    if type(dest) is Symbol or Symbol in map(type, values):
        raise TypeError("migrate cannot be recorded, since its results have no fixed shape")
    if keys == ():
        raise ValueError("migrate needs at least one array, but the dict is empty")
    dest, dtype = as_data(dest, "dest")
    if dest.ndim != 1 or (dest.size and dtype.kind not in "iu"):
        raise TypeError(
            f"dest must have one integer rank for each row, but it is {dtype} {dest.shape}"
        )
    dest = np.require(on_host(dest, dtype), np.int64, ["C", "A"]) if _needs_copy(dest) else dest
    columns, arrays, is_for_core = [], [], members.group.whole_segment is not None
    for name, value in [("arrays", values[0])] if keys is None else _by_name(keys, values):
        array, dtype = _as_rows(value, name, len(dest))
        columns.append((name, dtype, array.shape[1:]))
        arrays.append(array)
        is_for_core &= type(array) is np.ndarray
    migration = _Migration(_prepared(members, tuple(columns)), keys, dest)
    return Operation(migration, arrays if is_for_core else migration.split(arrays))


def _by_name(keys: Sequence[Any], values: Sequence[Any]) -> list[tuple[str, Any]]:
    """Put a dict's arrays in an order that is the same on all ranks."""
    return sorted(zip([f"arrays[{key!r}]" for key in keys], values, strict=True), key=itemgetter(0))


def _needs_copy(dest: Array) -> bool:
    return not (type(dest) is np.ndarray and dest.dtype == _INT64 and dest.flags.carray)


def _sorted_by_rank(dest: Ints, members: Members) -> tuple[Ints, Ints]:
    """Return the rows in the order of their destinations, and how many go to each sorted rank."""
    places = _place_of_each_rank(members).take(dest + 1, mode="clip")
    counts = np.bincount(places, minlength=members.size)
    if len(counts) > members.size:
        row = int(places.argmax())
        raise ValueError(
            f"dest[{row}] is {dest[row]}, which is not in the group of {members.label}"
        )
    return places.argsort(kind="stable"), counts


@cached
def _place_of_each_rank(members: Members) -> Ints:
    """Tabulate the places among the sorted members, from rank -1 on. Both ends mean "no member"."""
    ranks = members.group.members
    # NumPy sorts integers of up to 16 bits in linear time.
    table: Ints = np.full(ranks[-1] + 3, members.size, np.min_scalar_type(members.size))
    table[ranks + 1] = np.arange(members.size)
    return table


def _as_rows(thing: Any, name: str, count: int) -> tuple[Array, DType]:
    if isinstance(thing, np.ndarray) and not is_supported(thing.dtype):
        if thing.dtype.hasobject:
            raise TypeError(
                f"{name} is {thing.dtype}, whose values lie outside the array; "
                "use numbers, or strings of a fixed length"
            )
        if type(thing) is not np.recarray:
            check_numpy(thing, name)
        array, dtype = np.asarray(thing), thing.dtype
    else:
        array, dtype = as_array(thing, name)
    if array.shape[:1] != (count,):
        raise ValueError(f"dest is for {count} rows, but {name} has shape {array.shape}")
    return array, dtype


def _take(array: Array, order: Ints) -> Array:
    if isinstance(array, np.ndarray):
        return array.take(order, 0)
    device = device_of(array)
    with device.current():
        return device.xp.take(array, device.xp.asarray(order), axis=0)


class _Migration(Call):
    """The ranks tell each other how many rows will come, make room, and exchange them.

    Within one node they first try to do that in a single step, for which the core sorts the rows.
    """

    def __init__(self, prepared: _Prepared, keys: Any, dest: Ints) -> None:
        super().__init__(prepared.members.group, prepared.tell.signature)
        self._prepared, self._keys, self._dest = prepared, keys, dest
        self._is_split, self._leaving = False, -1

    def split(self, arrays: Sequence[Array]) -> list[Array]:
        """Return two operands for each array: the rows that leave, in order, and those that stay.

        The host picks the latter later, straight into the result. A GPU has to do it now, while
        the caller's stream is current.
        """
        order, self._counts = _sorted_by_rank(self._dest, self._prepared.members)
        first = int(self._counts[: self.group.position].sum())
        stop = first + int(self._counts[self.group.position])
        self._staying, leaving = order[first:stop], np.concatenate([order[:first], order[stop:]])
        self._is_split, operands = True, []
        for array in arrays:
            staying = array if isinstance(array, np.ndarray) else _take(array, self._staying)
            operands += [_take(array, leaving), staying]
        return operands

    def steps(self, arrays: Sequence[Array], result: T, worker: Worker, async_op: bool) -> Steps[T]:
        group, results = self.group, None
        if (segment := group.whole_segment) is not None:
            tally = tally_for(self.name, group) if open_traces else None
            flags = yield from self.agreed_flags(functools.partial(self._check, segment, arrays))
            if not flags & NO_DATA:
                results = segment.core.unpack_rows(arrays, self._dest, group.members)
            if results and tally:
                rows = self._leaving, len(results[0]) - len(self._dest) + self._leaving
                sent, received = (count * self._prepared.row_bytes for count in rows)
                tally.count(SHARED, sent, received, sent + received)
                tally.finish()
        if results is None:
            results = yield from self._in_rounds(arrays, worker, async_op)
        if self._keys is None:
            return cast(T, results[0])
        by_name = {
            name: rows for (name, _, _), rows in zip(self._prepared.columns, results, strict=True)
        }
        return cast(T, {key: by_name[f"arrays[{key!r}]"] for key in self._keys})

    def _check(self, segment: Segment, arrays: Sequence[Array]) -> Check:
        call_hash = self._prepared.call_hash
        if not self._is_split and len(self._dest) * self._prepared.row_bytes <= _SMALL_BYTES:
            self._leaving = segment.core.pack_rows(arrays, self._dest, self.group.members)
        return segment.compare(with_flags(call_hash, NO_DATA) if self._leaving < 0 else call_hash)

    def _in_rounds(
        self, arrays: Sequence[Array], worker: Worker, async_op: bool
    ) -> Steps[list[Array]]:
        group, (members, columns, _, _, tell, bound) = self.group, self._prepared
        try:
            arrays = arrays if self._is_split else self.split(arrays)
        except (ValueError, MemoryError) as error:
            yield from raise_on_all_ranks(group, self.name, error)
        sent, received = self._counts, np.empty_like(self._counts)
        yield from tell.steps([sent[None], received[:, None]], None, HOST, async_op)
        try:
            results = [
                device_of(staying).empty((int(received.sum()), *row), dtype)
                for (_, dtype, row), staying in zip(columns, arrays[1::2], strict=True)
            ]
        except MemoryError as error:
            yield from raise_on_all_ranks(group, self.name, error)
        worker.follow_current_stream()
        sent[group.position] = 0
        most_rows = np.array([sent.sum(), received.sum() - len(self._staying)])
        yield from bound.steps([most_rows, most_rows], None, HOST, async_op)
        yield from wait_for_inputs(worker)

        routes, ends, start = [], list[Array](), int(received[: group.position].sum())
        for k, (_, dtype, _) in enumerate(columns):
            (source, staying), target = arrays[2 * k : 2 * k + 2], results[k]
            own = target[start : start + len(self._staying)]
            if isinstance(staying, np.ndarray):
                staying.take(self._staying, 0, own, "clip")  # "raise" would buffer it
            else:
                worker.do(copying(own.shape, own.shape), [own, staying])
            if dtype not in NAMES:
                dtype, source, target = _BYTES, _bytes(source), _bytes(target)
            row = source.shape[1:]
            most_sent, most_received = (most_rows * math.prod(row)).tolist()
            pieces = self._pieces(0, row, sent), self._pieces(1, row, received)
            stage = all_to_all_stage(members, dtype, (most_sent, most_received), *pieces)
            routes.append(TensorRoute(stage.route(), (2 * k, 2 * k + 1)))
            ends += [source, target]
        request = Request(self.signature, group, routes)
        return (yield from request.steps(ends, results, worker, async_op))

    def _pieces(self, array: int, row: Shape, counts: Ints) -> Pieces:
        """Cut sorted rows by rank, and leave out this rank's."""
        ranks, starts = self.group.members, counts.cumsum() - counts
        return tuple(
            (
                int(ranks[k]),
                Region(array, (int(starts[k]), *[0] * len(row)), (int(counts[k]), *row)),
            )
            for k in np.flatnonzero(counts)
            if k != self.group.position
        )


def _bytes(array: Array) -> Array:
    """See a contiguous array's rows as bytes."""
    row_bytes = math.prod(array.shape[1:]) * array.itemsize
    return np.ndarray((len(array), row_bytes), _BYTES, array)


@cached
def _prepared(members: Members, columns: tuple[_Column, ...]) -> _Prepared:
    names = ", ".join(name for name, _, _ in columns)
    signature = {"operation": _NAME, "group": members.label, "arrays": names}
    for name, dtype, row in columns:
        signature |= {f"the dtype of {name}": str(dtype), f"the shape of a row of {name}": str(row)}
    mesh = ProcessMesh(members.group.members)

    def call(shape: Shape, before: Placement, after: Placement) -> Request:
        plan = ReshardPlan(Layout(shape, mesh, [before]), Layout(shape, mesh, [after]), "int64")
        routes = [TensorRoute(route_of(plan, current_job().nodes), (0, 1))]
        return Request(signature, members.group, routes, traced=False)

    row_bytes = sum(math.prod(row) * dtype.itemsize for _, dtype, row in columns)
    tell, bound = (
        call((members.size,) * 2, Shard(0), Shard(1)),
        call((2,), Partial("max"), Replicate()),
    )
    return _Prepared(members, columns, row_bytes, hash_of(signature), tell, bound)

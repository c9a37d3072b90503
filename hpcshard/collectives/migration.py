"""migrate: sending the rows of arrays, such as particles, to the ranks that they belong to."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from ..device.arrays import as_array, as_data, on_host
from ..device.host import HOST
from ..device.meaning import check_numpy
from ..device.seam import Array, Worker
from ..device.selection import device_of
from ..execute.call import Call, Procedure
from ..execute.operation import Operation, submit
from ..execute.symbols import has_symbols
from ..layout.dtypes import DTYPES, NAMES, DType, is_supported
from ..layout.layout import Ints, Layout
from ..layout.mesh import ProcessMesh
from ..layout.placements import Partial, Placement, Replicate, Shard
from ..layout.values import Shape
from ..plan.patterns import over_all
from ..plan.reshard_plan import ReshardPlan, route_of
from ..plan.rounds.schedule import Leg
from ..plan.steps import ALL_TO_ALL, Copy, Patch, Region, Route, Work
from ..plan.whole_arrays import WholeArrays
from ..runtime.agreement import object_to
from ..runtime.job import current_job
from ..runtime.tasks import Steps, Task
from ..transport.seam import wait_for_inputs
from .groups import Group, GroupLike, as_group

T = TypeVar("T")

_NAME = "migrate"
_BYTES = DTYPES["uint8"]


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
    """
    members = as_group(group)
    if members.position < 0:
        return Task() if async_op else None
    keys = tuple(arrays) if isinstance(arrays, Mapping) else None
    values = [arrays] if keys is None else list(arrays.values())
    return submit(_NAME, members, async_op, _operation, members, keys, values, dest)


class _Column(NamedTuple):
    """What all ranks have to agree on about one array."""

    name: str
    dtype: DType
    row: Shape


def _operation(group: Group, keys: Any, values: Sequence[Any], dest: Any) -> Operation:
    if has_symbols([values, dest]):
        raise TypeError("migrate cannot be recorded, since its results have no fixed shape")
    if keys == ():
        raise ValueError("migrate needs at least one array, but the dict is empty")
    names = ["arrays"] if keys is None else [f"arrays[{key!r}]" for key in keys]
    places = _places(dest, group)
    columns, arrays = [], []
    for name, value in zip(names, values, strict=True):
        array, dtype = _as_rows(value, name, len(places))
        columns.append(_Column(name, dtype, array.shape[1:]))
        arrays.append(array)
    migration = _Migration(group, keys, columns, places)
    return Operation(migration, [part for array in arrays for part in migration.split(array)])


def _places(dest: Any, group: Group) -> Ints:
    """Find each destination among the group's sorted ranks."""
    array, dtype = as_data(dest, "dest")
    if array.ndim != 1 or (array.size and dtype.kind not in "iu"):
        raise TypeError(
            f"dest must have one integer rank for each row, but it is {dtype} {array.shape}"
        )
    given, ranks = on_host(array, dtype).astype(np.int64, copy=False), _sorted_ranks(group)
    # NumPy sorts integers of up to 16 bits in linear time. Both ends of the table mean "no member".
    table = np.full(ranks[-1] + 3, group.size, np.min_scalar_type(group.size))
    table[ranks + 1] = np.arange(group.size)
    places: Ints = table.take(given + 1, mode="clip")
    if len(places) and places.max() == group.size:
        row = int(places.argmax())
        raise ValueError(f"dest[{row}] is {given[row]}, which is not in the group of {group.label}")
    return places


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
    device = device_of(array)
    with device.current():
        return device.xp.take(array, device.xp.asarray(order), axis=0)


class _Migration(Procedure):
    """The ranks tell each other how many rows will come, make room, and exchange them.

    Args:
        places: Which of the group's sorted ranks each row goes to.
    """

    def __init__(self, group: Group, keys: Any, columns: Sequence[_Column], places: Ints) -> None:
        self._tell, self._bound = _preparing_calls(group, tuple(sorted(columns)))
        super().__init__(group.channel, self._tell.facts)
        self._keys, self._columns, self._ranks = keys, columns, _sorted_ranks(group)
        self._pattern = over_all(ALL_TO_ALL, group.mesh)
        self._me = int(self._ranks.searchsorted(group.channel.rank))
        stays = places == self._me
        leaving, self._staying = np.flatnonzero(~stays), np.flatnonzero(stays)
        self._leaving = leaving[np.argsort(places[leaving], kind="stable")]
        self._sent = np.bincount(places[leaving], minlength=group.size)
        self._received = np.empty_like(self._sent)

    def split(self, array: Array) -> tuple[Array, Array]:
        """Return a column's two operands: the rows that leave, in order, and those that stay.

        The host picks the latter later, straight into the result. A GPU has to do it now, while
        the caller's stream is current.
        """
        staying = array if device_of(array) is HOST else _take(array, self._staying)
        return _take(array, self._leaving), staying

    def steps(self, arrays: Sequence[Array], result: T, worker: Worker, async_op: bool) -> Steps[T]:
        sent, received = self._sent, self._received
        yield from self._tell.steps([sent[None], received[:, None]], None, HOST, async_op)
        most_rows = np.array([sent.sum(), received.sum()])
        received[self._me] = len(self._staying)
        try:
            results = [
                device_of(staying).empty((int(received.sum()), *column.row), column.dtype)
                for column, staying in zip(self._columns, arrays[1::2], strict=True)
            ]
        except MemoryError as error:
            yield from object_to(self.channel, self.name, error)
        worker.follow_current_stream()
        yield from self._bound.steps([most_rows, most_rows], None, HOST, async_op)
        yield from wait_for_inputs(worker)
        for staying, target in zip(arrays[1::2], results, strict=True):
            self._keep(staying, target, worker)

        legs, parts = [], list[Array]()
        for column, source, target in sorted(zip(self._columns, arrays[::2], results, strict=True)):
            route, own = self._route(column.dtype, source, target, most_rows)
            legs.append(Leg(route, range(len(parts), len(parts) + len(own))))
            parts += own
        if self._keys is None:
            result = results[0]
        else:
            result = cast(T, dict(zip(self._keys, results, strict=True)))
        call = Call(self.facts, self.channel, legs)
        return (yield from call.steps(parts, result, worker, async_op))

    def _keep(self, staying: Array, result: Array, worker: Worker) -> None:
        """Put the rows that stay into their place in a column's result."""
        start = int(self._received[: self._me].sum())
        own = result[start : start + len(self._staying)]
        if device_of(staying) is HOST:
            staying.take(self._staying, axis=0, out=own, mode="clip")  # "raise" would buffer it
        else:
            worker.do(Work([Copy(Region(0, (...,)), Region(1, (...,)))]), [own, staying])

    def _route(
        self, dtype: DType, source: Array, target: Array, most_rows: Ints
    ) -> tuple[Route, list[Array]]:
        """Plan one column's way, and list its arrays: the outgoing parts, then the incoming."""
        if dtype not in NAMES:
            dtype, source, target = _BYTES, _bytes(source), _bytes(target)
        outgoing, incoming = self._parts(source, self._sent), self._parts(target, self._received)
        me = self.channel.rank
        sends = [(k, a.shape, rank) for k, (rank, a) in enumerate(outgoing.items()) if rank != me]
        receives: list[tuple[int, Shape, list[int | Patch]]] = [
            (k, a.shape, [rank])
            for k, (rank, a) in enumerate(incoming.items(), start=len(outgoing))
            if rank != me
        ]
        most_sent, most_received = (most_rows * math.prod(source.shape[1:])).tolist()
        stage = WholeArrays(dtype, (most_sent, most_received), sends, receives, None, self._pattern)
        return stage.route(), [*outgoing.values(), *incoming.values()]

    def _parts(self, array: Array, counts: Ints) -> dict[int, Array]:
        """Cut sorted rows by rank. This rank's part is always there, so that a call has arrays."""
        places = sorted({self._me, *np.flatnonzero(counts).tolist()})
        edges = itertools.pairwise(itertools.accumulate(counts[places].tolist(), initial=0))
        ranks = self._ranks[places].tolist()
        return {rank: array[start:stop] for rank, (start, stop) in zip(ranks, edges, strict=True)}


def _bytes(array: Array) -> Array:
    """See a contiguous array's rows as bytes."""
    row_bytes = math.prod(array.shape[1:]) * array.itemsize
    return np.ndarray((len(array), row_bytes), _BYTES, array)


@functools.lru_cache(maxsize=256)
def _sorted_ranks(group: Group) -> Ints:
    return np.sort(group.mesh.mesh)


@functools.lru_cache(maxsize=256)
def _preparing_calls(group: Group, columns: tuple[_Column, ...]) -> tuple[Call, Call]:
    """Prepare the transposition of the counts, and the search for the largest totals."""
    facts = {"operation": _NAME, "group": group.label, "arrays": ", ".join(c.name for c in columns)}
    for name, dtype, row in columns:
        facts |= {f"the dtype of {name}": str(dtype), f"the shape of a row of {name}": str(row)}
    mesh = ProcessMesh(_sorted_ranks(group))

    def call(shape: Shape, before: Placement, after: Placement) -> Call:
        plan = ReshardPlan(Layout(shape, mesh, [before]), Layout(shape, mesh, [after]), "int64")
        legs = [Leg(route_of(plan, current_job().nodes), (0, 1))]
        return Call(facts, group.channel, legs, traced=False)

    return call((group.size,) * 2, Shard(0), Shard(1)), call((2,), Partial("max"), Replicate())

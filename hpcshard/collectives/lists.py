"""Collectives on lists of arrays, with one entry for each rank of the group.

Entries may differ in shape. Each travels straight to its peer, or as part of a collective; on a
large group, the ``_tensor`` forms need fewer messages for small arrays.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from ..device.arrays import overlapping_pairs, same_view
from ..device.host import HOST
from ..device.seam import Array, Worker
from ..execute.call import Call, Procedure
from ..execute.operation import Operation
from ..layout.dtypes import DTYPES, NAMES, DType, check_op
from ..layout.placements import as_op
from ..layout.values import MOST_AXES, Shape
from ..plan.patterns import over_all
from ..plan.rounds.schedule import Leg
from ..plan.steps import ALL_GATHER, ALL_TO_ALL, Patch, Reduction
from ..plan.whole_arrays import WholeArrays, whole
from ..runtime.agreement import object_to
from ..runtime.tasks import Steps, Task
from .arrays import detached, operand
from .groups import Group, GroupLike, submit_to

T = TypeVar("T")
Shapes = tuple[Shape, ...]


def reduce_scatter(
    output: Array,
    input_list: Sequence[Array],
    op: str = "sum",
    group: GroupLike = None,
    *,
    async_op: bool = False,
) -> Task[None]:
    """Give the i-th rank of the group the reduction of all ranks' ``input_list[i]``."""
    return submit_to(group, "reduce_scatter", async_op, _reduce_scatter, output, input_list, op)


def all_gather(
    output_list: Sequence[Array], input: Array, group: GroupLike = None, *, async_op: bool = False
) -> Task[None]:
    """Put the input of the i-th rank of the group into every rank's ``output_list[i]``."""
    return submit_to(group, "all_gather", async_op, _all_gather, output_list, input)


def all_to_all(
    output_list: Sequence[Array],
    input_list: Sequence[Array],
    group: GroupLike = None,
    *,
    async_op: bool = False,
) -> Task[None]:
    """Put the i-th rank's ``input_list[j]`` into the j-th rank's ``output_list[i]``."""
    return submit_to(group, "all_to_all", async_op, _all_to_all, output_list, input_list)


def _reduce_scatter(group: Group, output: Any, input_list: Any, op: Any) -> Operation:
    output, dtype = operand(output, "output", writable=True)
    inputs, _ = _entries(input_list, "input_list", group, dtype)
    _check_own(group, inputs, "input_list", output, "output")
    check_op(op := as_op(op), dtype)
    call = _same_lists("reduce_scatter", group, tuple(a.shape for a in inputs), dtype, op)
    guard = functools.partial(_keep_apart, group.size, group.position, dtype)
    return Operation(call, [*inputs, output], None, [group.size], guard)


def _all_gather(group: Group, output_list: Any, input: Any) -> Operation:
    input, dtype = operand(input, "input")
    outputs, _ = _entries(output_list, "output_list", group, dtype)
    _check_own(group, outputs, "output_list", input, "input")
    call = _same_lists("all_gather", group, tuple(a.shape for a in outputs), dtype, None)
    guard = functools.partial(_keep_apart, 1, group.position, dtype)
    return Operation(call, [input, *outputs], None, range(1, group.size + 1), guard)


@functools.lru_cache(maxsize=256)
def _same_lists(operation: str, group: Group, shapes: Shapes, dtype: DType, op: str | None) -> Call:
    """Prepare an all_gather, or with ``op`` a reduce_scatter: all ranks know all shapes."""
    facts = {"operation": operation, "dtype": NAMES[dtype], "shapes": _listed(shapes)}
    facts |= {"group": group.label} | ({"op": op} if op else {})
    sizes, me = [math.prod(shape) for shape in shapes], group.position
    peers, own = _peers(group), shapes[me]
    if op is None:
        sends = [(0, own, rank) for _, rank in peers]
        receives = [(1 + k, shapes[k], [term]) for k, term in enumerate(_terms(group, 0, own))]
        traffic, pattern = (max(sizes) * group.size, sum(sizes)), over_all(ALL_GATHER, group.mesh)
        stage = WholeArrays(dtype, traffic, sends, receives, None, pattern)
    else:
        reduction = Reduction(op, dtype, group.size, group.size if op == "avg" else 1)
        sends = [(k, shapes[k], rank) for k, rank in peers]
        receives = [(group.size, own, _terms(group, me, own))]
        traffic, pattern = (sum(sizes), max(sizes)), over_all(ALL_TO_ALL, group.mesh)
        stage = WholeArrays(dtype, traffic, sends, receives, reduction, pattern)
    return Call(facts, group.channel, [Leg(stage.route(), range(group.size + 1))])


def _all_to_all(group: Group, output_list: Any, input_list: Any) -> Operation:
    inputs, dtype = _entries(input_list, "input_list", group)
    outputs, _ = _entries(output_list, "output_list", group, dtype)
    guard = functools.partial(_keep_apart, group.size, group.position, dtype)
    written = range(group.size, 2 * group.size)
    return Operation(_AllToAll(group, dtype), inputs + outputs, None, written, guard)


class _AllToAll(Procedure):
    """No rank knows all shapes, so each first tells the others what it sends, and its totals."""

    def __init__(self, group: Group, dtype: DType) -> None:
        super().__init__(group.channel, {"operation": "all_to_all", "group": group.label})
        self._group, self._dtype = group, dtype

    def steps(self, arrays: Sequence[Array], result: T, worker: Worker, async_op: bool) -> Steps[T]:
        group, count, shapes = self._group, self._group.size, tuple(a.shape for a in arrays)
        told = np.full((2 * count, 2 + MOST_AXES), -1, np.int64)
        told[:count, :2] = [sum(map(math.prod, part)) for part in (shapes[:count], shapes[count:])]
        for row, shape in zip(told, shapes[:count], strict=False):
            row[2 : 2 + len(shape)] = shape
        call = _exchange(group, (told[0].shape,) * 2 * count, DTYPES["int64"], None)
        yield from call.steps(list(told), None, HOST, async_op)
        for k, row in enumerate(told[count:, 2:].tolist() if group.are_checked else ()):
            if (sent := tuple(extent for extent in row if extent >= 0)) != shapes[count + k]:
                error = ValueError(
                    f"rank {group.mesh.process_ids[k]} sends shape {sent}, "
                    f"but output_list[{k}] has shape {shapes[count + k]}"
                )
                yield from object_to(self.channel, self.name, error)
        call = _exchange(group, shapes, self._dtype, tuple(told[count:, :2].max(axis=0).tolist()))
        return (yield from call.steps(arrays, result, worker, async_op))


@functools.lru_cache(maxsize=256)
def _exchange(group: Group, shapes: Shapes, dtype: DType, traffic: tuple[int, int] | None) -> Call:
    """Prepare an all_to_all; without ``traffic``, that of the shapes, which is alike on all."""
    count, me = group.size, group.position
    sends = [(k, shapes[k], rank) for k, rank in _peers(group)]
    terms = _terms(group, me, shapes[me])
    receives = [(count + k, shapes[count + k], [term]) for k, term in enumerate(terms)]
    each = count * math.prod(shapes[0])
    pattern = over_all(ALL_TO_ALL, group.mesh) if traffic else None
    stage = WholeArrays(dtype, traffic or (each, each), sends, receives, None, pattern)
    facts = {"operation": "all_to_all", "dtype": NAMES[dtype], "group": group.label}
    return Call(facts, group.channel, [Leg(stage.route(), range(2 * count))], traced=bool(traffic))


def _peers(group: Group) -> list[tuple[int, int]]:
    return [(k, rank) for k, rank in enumerate(group.mesh.process_ids) if k != group.position]


def _terms(group: Group, own_array: int, shape: Shape) -> list[int | Patch]:
    """List where each member's contribution comes from."""
    terms: list[int | Patch] = list(group.mesh.process_ids)
    terms[group.position] = whole(own_array, shape)
    return terms


def _entries(
    things: Any, what: str, group: Group, dtype: DType | None = None
) -> tuple[list[Array], DType]:
    if not isinstance(things, list | tuple):
        raise TypeError(f"{what} must be a list of arrays, not {type(things).__name__}")
    if len(things) != group.size:
        raise ValueError(
            f"{what} needs one array for each of {group.size} ranks, not {len(things)}"
        )
    writable = what == "output_list"
    pairs = [operand(thing, f"{what}[{k}]", writable=writable) for k, thing in enumerate(things)]
    dtype = pairs[0][1] if dtype is None else dtype
    for k, (_, found) in enumerate(pairs):
        if found != dtype:
            raise TypeError(f"all arrays need one dtype, but {what}[{k}] is {found}, not {dtype}")
    return [array for array, _ in pairs], dtype


def _check_own(group: Group, entries: list[Array], name: str, own: Array, own_name: str) -> None:
    if entries[group.position].shape != own.shape:
        raise ValueError(
            f"{own_name} has shape {own.shape}, "
            f"but {name}[{group.position}] has {entries[group.position].shape}"
        )


def _keep_apart(inputs: int, position: int, dtype: DType, arrays: list[Array]) -> list[Array]:
    """Copy the inputs that overlap an output, but for an own entry that is already in place."""
    own = min(position, inputs - 1), min(inputs + position, len(arrays) - 1)
    safe = list(arrays)
    for pair in overlapping_pairs(arrays):
        first, second = sorted(pair)
        if first >= inputs:
            raise ValueError("two entries of output_list share memory; is it [array] * n?")
        if second >= inputs and not (
            (first, second) == own and same_view(*(arrays[k] for k in own))
        ):
            safe[first] = detached(arrays[first], dtype)
    return safe


def _listed(shapes: Shapes) -> str:
    return f"{len(shapes)} times {shapes[0]}" if len(set(shapes)) == 1 else str(list(shapes))

"""Collectives on lists of arrays, with one entry for each rank of the group.

Entries may differ in shape. Each travels straight to its peer, or as part of a collective; on a
large group, the ``_tensor`` forms need fewer messages for small arrays.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..device.arrays import overlapping_pairs, same_view
from ..device.host import HOST
from ..device.seam import Array, Worker
from ..device.selection import worker_for
from ..execute.call import Call, refuse
from ..execute.symbols import Recorded, record
from ..layout.dtypes import DTYPES, NAMES, DType, check_op
from ..layout.placements import as_op
from ..layout.values import MOST_AXES, Shape
from ..plan.patterns import over_all
from ..plan.schedule import Leg
from ..plan.steps import ALL_GATHER, ALL_TO_ALL, Patch, Reduction
from ..plan.whole_arrays import WholeArrays, whole
from ..runtime.agreement import object_to
from ..runtime.job import current_job
from ..runtime.tasks import Steps, Task
from .arrays import Collective, detached, has_symbols, operand, perform
from .groups import Group, GroupLike, as_group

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
    return perform("reduce_scatter", _reduce_scatter, group, async_op, output, input_list, op)


def all_gather(
    output_list: Sequence[Array], input: Array, group: GroupLike = None, *, async_op: bool = False
) -> Task[None]:
    """Put the input of the i-th rank of the group into every rank's ``output_list[i]``."""
    return perform("all_gather", _all_gather, group, async_op, output_list, input)


def all_to_all(
    output_list: Sequence[Array],
    input_list: Sequence[Array],
    group: GroupLike = None,
    *,
    async_op: bool = False,
) -> Task[None]:
    """Put the i-th rank's ``input_list[j]`` into the j-th rank's ``output_list[i]``."""
    members = as_group(group)
    if members.position < 0:
        return Task()
    symbolic = has_symbols([output_list, input_list])
    try:
        inputs, dtype = _entries(input_list, "input_list", members)
        outputs, _ = _entries(output_list, "output_list", members, dtype)
    except Exception as error:
        if symbolic:
            raise
        refused: Task[None] = refuse("all_to_all", members.channel, error, async_op)
        return refused

    def start(arrays: list[Array]) -> Task[None]:
        arrays = _keep_apart(members.size, members.position, dtype, arrays)
        steps = _all_to_all(members, arrays, dtype, worker_for(arrays), async_op)
        return members.channel.start("all_to_all", steps)

    if symbolic:
        names = [", ".join(getattr(a, "name", "") for a in part) for part in (outputs, inputs)]
        text = f"all_to_all([{names[0]}], [{names[1]}]) over {members.label}"
        record(Recorded(text, inputs + outputs, outputs, start=start, group=members))
        return Task()
    task = start(inputs + outputs)
    if not async_op:
        task.wait()
    return task


def _reduce_scatter(group: Group, output: Any, input_list: Any, op: Any) -> Collective:
    output, dtype = operand(output, "output", writable=True)
    inputs, _ = _entries(input_list, "input_list", group, dtype)
    _check_own(group, inputs, "input_list", output, "output")
    check_op(op := as_op(op), dtype)
    call = _same_lists("reduce_scatter", group, tuple(a.shape for a in inputs), dtype, op)
    guard = functools.partial(_keep_apart, group.size, group.position, dtype)
    return Collective(call, [*inputs, output], [output], guard)


def _all_gather(group: Group, output_list: Any, input: Any) -> Collective:
    input, dtype = operand(input, "input")
    outputs, _ = _entries(output_list, "output_list", group, dtype)
    _check_own(group, outputs, "output_list", input, "input")
    call = _same_lists("all_gather", group, tuple(a.shape for a in outputs), dtype, None)
    guard = functools.partial(_keep_apart, 1, group.position, dtype)
    return Collective(call, [input, *outputs], outputs, guard)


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


def _all_to_all(
    group: Group, arrays: list[Array], dtype: DType, worker: Worker, async_op: bool
) -> Steps[None]:
    """No rank knows all shapes, so each first tells the others what it sends, and its totals."""
    count, shapes = group.size, tuple(array.shape for array in arrays)
    told = np.full((2 * count, 2 + MOST_AXES), -1, np.int64)
    told[:count, :2] = [sum(map(math.prod, part)) for part in (shapes[:count], shapes[count:])]
    for row, shape in zip(told, shapes[:count], strict=False):
        row[2 : 2 + len(shape)] = shape
    call = _exchange(group, (told[0].shape,) * 2 * count, DTYPES["int64"], None)
    yield from call.steps(list(told), None, HOST, async_op)
    for k, row in enumerate(told[count:, 2:].tolist() if current_job().checks else ()):
        sent = tuple(extent for extent in row if extent >= 0)
        if sent != shapes[count + k]:
            error = ValueError(
                f"rank {group.mesh.process_ids[k]} sends shape {sent}, "
                f"but output_list[{k}] has shape {shapes[count + k]}"
            )
            yield from object_to(group.channel, "all_to_all", error)
    traffic = tuple(told[count:, :2].max(axis=0).tolist())
    yield from _exchange(group, shapes, dtype, traffic).steps(arrays, None, worker, async_op)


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

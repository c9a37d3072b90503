"""Collectives on lists of arrays, with one entry for each rank of the group.

Entries may differ in shape. Each travels straight to its peer, or as part of a collective; on a
large group, the ``_single`` forms need fewer messages for small arrays.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

from ..device.arrays import overlapping_pairs, same_view
from ..device.seam import Array
from ..execute.call import Call
from ..execute.operation import Operation
from ..layout.dtypes import NAMES, DType, check_op
from ..layout.placements import as_op
from ..layout.values import Shape, as_int
from ..plan.patterns import over_all
from ..plan.rounds.schedule import Leg
from ..plan.steps import ALL_GATHER, ALL_TO_ALL, Patch, Reduction
from ..plan.whole_arrays import WholeArrays, whole
from ..runtime.tasks import Task
from .exchanges import Piece, Pieces, exchange
from .groups import Group, GroupLike, submit_to
from .operands import detached, either, operand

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
    output_list: Sequence[Array] | None = None,
    input: Array = None,
    group: GroupLike = None,
    *,
    async_op: bool = False,
    tensor_list: Sequence[Array] | None = None,
    tensor: Array = None,
) -> Task[None]:
    """Put the input of the i-th rank of the group into every rank's ``output_list[i]``."""
    output_list = either(output_list, tensor_list, "output_list and tensor_list")
    input = either(input, tensor, "input and tensor")
    return submit_to(group, "all_gather", async_op, _all_gather, output_list, input)


def all_to_all(
    output_list: Sequence[Array] | None = None,
    input_list: Sequence[Array] | None = None,
    group: GroupLike = None,
    *,
    async_op: bool = False,
    output_tensor_list: Sequence[Array] | None = None,
    input_tensor_list: Sequence[Array] | None = None,
) -> Task[None]:
    """Put the i-th rank's ``input_list[j]`` into the j-th rank's ``output_list[i]``."""
    output_list = either(output_list, output_tensor_list, "output_list and output_tensor_list")
    input_list = either(input_list, input_tensor_list, "input_list and input_tensor_list")
    return submit_to(group, "all_to_all", async_op, _all_to_all, output_list, input_list)


def gather(
    array: Array = None,
    gather_list: Sequence[Array] | None = None,
    dst: int | None = 0,
    group: GroupLike = None,
    *,
    async_op: bool = False,
    tensor: Array = None,
    group_dst: int | None = None,
) -> Task[None]:
    """Put the array of the i-th rank of the group into ``gather_list[i]``, which ``dst`` gives."""
    array = either(array, tensor, "array and tensor")
    return submit_to(group, "gather", async_op, _gather, array, gather_list, dst, group_dst)


def scatter(
    array: Array = None,
    scatter_list: Sequence[Array] | None = None,
    src: int | None = 0,
    group: GroupLike = None,
    *,
    async_op: bool = False,
    tensor: Array = None,
    group_src: int | None = None,
) -> Task[None]:
    """Fill the array of the i-th rank of the group with ``scatter_list[i]`` of rank ``src``."""
    array = either(array, tensor, "array and tensor")
    return submit_to(group, "scatter", async_op, _scatter, array, scatter_list, src, group_src)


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
    call = exchange("all_to_all", group, dtype, _pieces(inputs, 0), _pieces(outputs, group.size))
    return Operation(call, inputs + outputs, None, written, guard)


def _gather(group: Group, array: Any, gather_list: Any, dst: Any, place: Any) -> Operation:
    dst, own = _root(group, dst, "dst", place)
    array, dtype = operand(array, "array")
    outputs = _entries_of_root(gather_list, "gather_list", group, dtype, dst)
    sends = _pieces([array], 0, own)
    call = exchange("gather", group, dtype, sends, _pieces(outputs, 1), ("dst", dst))
    guard = functools.partial(_keep_apart, 1, own, dtype) if outputs else None
    return Operation(call, [array, *outputs], None, range(1, 1 + len(outputs)), guard)


def _scatter(group: Group, array: Any, scatter_list: Any, src: Any, place: Any) -> Operation:
    src, own = _root(group, src, "src", place)
    array, dtype = operand(array, "array", writable=True)
    inputs = _entries_of_root(scatter_list, "scatter_list", group, dtype, src)
    receives = _pieces([array], len(inputs), own)
    call = exchange("scatter", group, dtype, _pieces(inputs, 0), receives, ("src", src))
    guard = functools.partial(_keep_apart, len(inputs), own, dtype) if inputs else None
    return Operation(call, [*inputs, array], None, [len(inputs)], guard)


def _root(group: Group, rank: Any, what: str, place: Any) -> tuple[int, int]:
    """Return the root's rank in the job, by default 0, and its place in the group."""
    if rank is None or as_int(rank, what) == 0:  # the default, which gives way to a place
        rank = 0 if place is None else None
    root = group.member(rank, what, place)
    return root, group.place_of(root)


def _pieces(arrays: Sequence[Array], first: int, member: int = 0) -> Pieces:
    """Pair the members from ``member`` on with the call's arrays from ``first`` on."""
    return _pieces_of(tuple([array.shape for array in arrays]), first, member)


@functools.lru_cache(maxsize=256)
def _pieces_of(shapes: Shapes, first: int, member: int) -> Pieces:
    return tuple(Piece(member + k, whole(first + k, s), s) for k, s in enumerate(shapes))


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
    writable = what in ("output_list", "gather_list")
    pairs = [operand(thing, f"{what}[{k}]", writable=writable) for k, thing in enumerate(things)]
    dtype = pairs[0][1] if dtype is None else dtype
    for k, (_, found) in enumerate(pairs):
        if found != dtype:
            raise TypeError(f"all arrays need one dtype, but {what}[{k}] is {found}, not {dtype}")
    return [array for array, _ in pairs], dtype


def _entries_of_root(things: Any, what: str, group: Group, dtype: DType, root: int) -> list[Array]:
    if root == group.channel.rank:
        return _entries(things, what, group, dtype)[0]
    if things is not None and not (isinstance(things, list | tuple) and not things):
        raise ValueError(f"only rank {root} gives a {what}; on the other ranks, pass None")
    return []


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
            raise ValueError("two outputs share memory; is their list [array] * n?")
        if second >= inputs and not (
            (first, second) == own and same_view(*(arrays[k] for k in own))
        ):
            safe[first] = detached(arrays[first], dtype)
    return safe


def _listed(shapes: Shapes) -> str:
    return f"{len(shapes)} times {shapes[0]}" if len(set(shapes)) == 1 else str(list(shapes))

"""Collectives on lists of arrays, with one entry for each rank of the group.

Entries may differ in shape. Each travels straight to its peer, or as part of a collective; on a
large group, the ``_single`` forms need fewer messages for small arrays.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

from ..device.arrays import overlapping_pairs, same_view
from ..device.base import Array
from ..engine.all_to_all_v import Pieces
from ..engine.operation import Operation
from ..engine.request import Request
from ..layout.dtypes import NAMES, DType, check_op
from ..layout.placements import as_op
from ..layout.values import Shape, as_int
from ..plan.patterns import over_all
from ..plan.regions import Reduction, Region, whole
from ..plan.stages import ALL_GATHER, ALL_TO_ALL, TensorRoute
from ..plan.whole_arrays import WholeArrays
from ..runtime.cache import cached
from ..runtime.tasks import Task
from .exchanges import exchange
from .groups import GroupLike, Members, submit_to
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
    """Give the i-th rank of the group the reduction of all ranks' ``input_list[i]``.

    Collective over ``group``.

    >>> rank, size = hs.get_rank(), hs.get_world_size()
    >>> total = np.empty(1, int)
    >>> _ = hs.reduce_scatter(total, [np.array([10 * k]) for k in range(size)])
    >>> assert total == size * 10 * rank
    """
    args, arrays = (output, input_list, op), (*_items(input_list), output)
    return submit_to(group, "reduce_scatter", async_op, _reduce_scatter, args, arrays, op)


def all_gather(
    output_list: Sequence[Array] | None = None,
    input: Array = None,
    group: GroupLike = None,
    *,
    async_op: bool = False,
    tensor_list: Sequence[Array] | None = None,
    tensor: Array = None,
) -> Task[None]:
    """Put the input of the i-th rank of the group into every rank's ``output_list[i]``.

    Collective over ``group``.

    >>> rank, size = hs.get_rank(), hs.get_world_size()
    >>> pieces = [np.empty(k + 1, int) for k in range(size)]
    >>> _ = hs.all_gather(pieces, np.full(rank + 1, rank))
    >>> assert [piece.tolist() for piece in pieces] == [[k] * (k + 1) for k in range(size)]
    """
    output_list = either(output_list, tensor_list, "output_list and tensor_list")
    input = either(input, tensor, "input and tensor")
    args, arrays = (output_list, input), (input, *_items(output_list))
    return submit_to(group, "all_gather", async_op, _all_gather, args, arrays)


def all_to_all(
    output_list: Sequence[Array] | None = None,
    input_list: Sequence[Array] | None = None,
    group: GroupLike = None,
    *,
    async_op: bool = False,
    output_tensor_list: Sequence[Array] | None = None,
    input_tensor_list: Sequence[Array] | None = None,
) -> Task[None]:
    """Put the i-th rank's ``input_list[j]`` into the j-th rank's ``output_list[i]``.

    Collective over ``group``.

    >>> rank, size = hs.get_rank(), hs.get_world_size()
    >>> arrived = [np.empty(2, int) for _ in range(size)]
    >>> _ = hs.all_to_all(arrived, [np.array([rank, k]) for k in range(size)])
    >>> assert [pair.tolist() for pair in arrived] == [[k, rank] for k in range(size)]
    """
    output_list = either(output_list, output_tensor_list, "output_list and output_tensor_list")
    input_list = either(input_list, input_tensor_list, "input_list and input_tensor_list")
    args, inputs = (output_list, input_list), _items(input_list)
    arrays = *inputs, *_items(output_list)
    return submit_to(group, "all_to_all", async_op, _all_to_all, args, arrays, len(inputs))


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
    """Put the array of the i-th rank of the group into ``gather_list[i]``, which ``dst`` gives.

    Collective over ``group``.

    >>> rank, size = hs.get_rank(), hs.get_world_size()
    >>> pieces = [np.empty(1, int) for _ in range(size)] if rank == 0 else None
    >>> _ = hs.gather(np.array([rank]), pieces, dst=0)
    >>> assert rank > 0 or pieces == list(range(size))
    """
    array = either(array, tensor, "array and tensor")
    args, arrays = (array, gather_list, dst, group_dst), (array, *_items(gather_list))
    return submit_to(group, "gather", async_op, _gather, args, arrays, (dst, group_dst))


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
    """Fill the array of the i-th rank of the group with ``scatter_list[i]`` of rank ``src``.

    Collective over ``group``.

    >>> rank, size = hs.get_rank(), hs.get_world_size()
    >>> pieces = [np.array([10 * k]) for k in range(size)] if rank == 0 else None
    >>> mine = np.empty(1, int)
    >>> _ = hs.scatter(mine, pieces, src=0)
    >>> assert mine == 10 * rank
    """
    array = either(array, tensor, "array and tensor")
    args, arrays = (array, scatter_list, src, group_src), (*_items(scatter_list), array)
    return submit_to(group, "scatter", async_op, _scatter, args, arrays, (src, group_src))


def _items(things: Any) -> Sequence[Any]:
    """Return the arrays of a list. Any other thing gives what no repeated call takes."""
    return () if things is None else things if isinstance(things, (list, tuple)) else (None,)


def _reduce_scatter(members: Members, output: Any, input_list: Any, op: Any) -> Operation:
    output, dtype = operand(output, "output", writable=True)
    inputs, _ = _entries(input_list, "input_list", members, dtype)
    _check_own(members, inputs, "input_list", output, "output")
    check_op(op := as_op(op), dtype)
    call = _same_lists("reduce_scatter", members, tuple(a.shape for a in inputs), dtype, op)
    guard = functools.partial(_keep_apart, members.size, members.position, dtype)
    return Operation(call, [*inputs, output], None, [members.size], guard)


def _all_gather(members: Members, output_list: Any, input: Any) -> Operation:
    input, dtype = operand(input, "input")
    outputs, _ = _entries(output_list, "output_list", members, dtype)
    _check_own(members, outputs, "output_list", input, "input")
    call = _same_lists("all_gather", members, tuple(a.shape for a in outputs), dtype, None)
    guard = functools.partial(_keep_apart, 1, members.position, dtype)
    return Operation(call, [input, *outputs], None, range(1, members.size + 1), guard)


@cached
def _same_lists(
    operation: str, members: Members, shapes: Shapes, dtype: DType, op: str | None
) -> Request:
    """Prepare an all_gather, or with ``op`` a reduce_scatter: all ranks know all shapes."""
    signature = {"operation": operation, "dtype": NAMES[dtype], "shapes": _listed(shapes)}
    signature |= {"group": members.label} | ({"op": op} if op else {})
    sizes, me = [math.prod(shape) for shape in shapes], members.position
    peers, own = _peers(members), shapes[me]
    if op is None:
        sends, terms = [(whole(0, own), rank) for _, rank in peers], _terms(members, 0, own)
        receives = [(whole(1 + k, shapes[k]), [term]) for k, term in enumerate(terms)]
        traffic, pattern = (
            (max(sizes) * members.size, sum(sizes)),
            over_all(ALL_GATHER, members.mesh),
        )
        stage = WholeArrays(dtype, traffic, sends, receives, None, pattern)
    else:
        reduction = Reduction(op, dtype, members.size, members.size if op == "avg" else 1)
        sends = [(whole(k, shapes[k]), rank) for k, rank in peers]
        receives = [(whole(members.size, own), _terms(members, me, own))]
        traffic, pattern = (sum(sizes), max(sizes)), over_all(ALL_TO_ALL, members.mesh)
        stage = WholeArrays(dtype, traffic, sends, receives, reduction, pattern)
    return Request(signature, members.group, [TensorRoute(stage.route(), range(members.size + 1))])


def _all_to_all(members: Members, output_list: Any, input_list: Any) -> Operation:
    inputs, dtype = _entries(input_list, "input_list", members)
    outputs, _ = _entries(output_list, "output_list", members, dtype)
    guard = functools.partial(_keep_apart, members.size, members.position, dtype)
    written = range(members.size, 2 * members.size)
    pieces = _pieces(inputs, 0, members.ranks), _pieces(outputs, members.size, members.ranks)
    call = exchange("all_to_all", members, dtype, *pieces)
    return Operation(call, inputs + outputs, None, written, guard)


def _gather(members: Members, array: Any, gather_list: Any, dst: Any, place: Any) -> Operation:
    dst, own = _root(members, dst, "dst", place)
    array, dtype = operand(array, "array")
    outputs = _entries_of_root(gather_list, "gather_list", members, dtype, dst)
    pieces = _pieces([array], 0, [dst]), _pieces(outputs, 1, members.ranks)
    call = exchange("gather", members, dtype, *pieces, ("dst", dst))
    guard = functools.partial(_keep_apart, 1, own, dtype) if outputs else None
    return Operation(call, [array, *outputs], None, range(1, 1 + len(outputs)), guard)


def _scatter(members: Members, array: Any, scatter_list: Any, src: Any, place: Any) -> Operation:
    src, own = _root(members, src, "src", place)
    array, dtype = operand(array, "array", writable=True)
    inputs = _entries_of_root(scatter_list, "scatter_list", members, dtype, src)
    pieces = _pieces(inputs, 0, members.ranks), _pieces([array], len(inputs), [src])
    call = exchange("scatter", members, dtype, *pieces, ("src", src))
    guard = functools.partial(_keep_apart, len(inputs), own, dtype) if inputs else None
    return Operation(call, [*inputs, array], None, [len(inputs)], guard)


def _root(members: Members, rank: Any, what: str, place: Any) -> tuple[int, int]:
    """Return the root's rank in the job, by default 0, and its place in the group."""
    if rank is None or as_int(rank, what) == 0:  # the default, which gives way to a place
        rank = 0 if place is None else None
    root = members.member(rank, what, place)
    return root, members.place_of(root)


def _pieces(arrays: Sequence[Array], first: int, peers: Sequence[int]) -> Pieces:
    """Pair some peers with the call's arrays from ``first`` on."""
    return tuple([(peers[k], whole(first + k, array.shape)) for k, array in enumerate(arrays)])


def _peers(members: Members) -> list[tuple[int, int]]:
    return [(k, rank) for k, rank in enumerate(members.ranks) if k != members.position]


def _terms(members: Members, own_array: int, shape: Shape) -> list[int | Region]:
    """List where each member's contribution comes from."""
    terms: list[int | Region] = list(members.ranks)
    terms[members.position] = whole(own_array, shape)
    return terms


def _entries(
    things: Any, what: str, members: Members, dtype: DType | None = None
) -> tuple[list[Array], DType]:
    if not isinstance(things, list | tuple):
        raise TypeError(f"{what} must be a list of arrays, not {type(things).__name__}")
    if len(things) != members.size:
        raise ValueError(
            f"{what} needs one array for each of {members.size} ranks, not {len(things)}"
        )
    writable = what in ("output_list", "gather_list")
    pairs = [operand(thing, f"{what}[{k}]", writable=writable) for k, thing in enumerate(things)]
    dtype = pairs[0][1] if dtype is None else dtype
    for k, (_, found) in enumerate(pairs):
        if found != dtype:
            raise TypeError(f"all arrays need one dtype, but {what}[{k}] is {found}, not {dtype}")
    return [array for array, _ in pairs], dtype


def _entries_of_root(
    things: Any, what: str, members: Members, dtype: DType, root: int
) -> list[Array]:
    if root == members.group.rank:
        return _entries(things, what, members, dtype)[0]
    if things is not None and not (isinstance(things, list | tuple) and not things):
        raise ValueError(f"only rank {root} gives a {what}; on the other ranks, pass None")
    return []


def _check_own(
    members: Members, entries: list[Array], name: str, own: Array, own_name: str
) -> None:
    if entries[members.position].shape != own.shape:
        raise ValueError(
            f"{own_name} has shape {own.shape}, "
            f"but {name}[{members.position}] has {entries[members.position].shape}"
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

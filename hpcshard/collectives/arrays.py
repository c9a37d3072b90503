"""Collectives on plain arrays, with the arguments of torch.distributed.

Each is collective over ``group``: a mesh, an mpi4py communicator, or None for all ranks. Each
returns a `Task`, which is complete unless ``async_op`` is set. A rank outside the group returns at
once. ``src`` and ``dst`` are ranks of the job, not places in the group.
"""

from __future__ import annotations

import functools
from typing import Any

from ..device.arrays import as_array, copy_to, overlap, same_view
from ..device.seam import Array
from ..device.selection import device_of
from ..execute.call import Call
from ..execute.operation import Operation
from ..execute.symbols import Symbol
from ..layout.dtypes import NAMES, DType
from ..layout.layout import Layout
from ..layout.mesh import ProcessMesh
from ..layout.placements import Partial, Placement, Replicate, Shard, as_op
from ..layout.values import Shape
from ..plan.reshard_plan import ReshardPlan, route_of
from ..plan.rounds.schedule import Leg
from ..runtime.job import current_job
from ..runtime.tasks import Task
from .groups import Group, GroupLike, submit_to


def all_reduce(
    array: Array, op: str = "sum", group: GroupLike = None, *, async_op: bool = False
) -> Task[None]:
    """Replace ``array``, on every rank, with the reduction of all ranks' arrays."""
    return submit_to(group, "all_reduce", async_op, _all_reduce, array, op)


def reduce(
    array: Array, dst: int, op: str = "sum", group: GroupLike = None, *, async_op: bool = False
) -> Task[None]:
    """Replace ``array`` on rank ``dst`` with the reduction of all ranks' arrays."""
    return submit_to(group, "reduce", async_op, _reduce, array, dst, op)


def broadcast(
    array: Array, src: int, group: GroupLike = None, *, async_op: bool = False
) -> Task[None]:
    """Replace ``array``, on every rank, with that of rank ``src``."""
    return submit_to(group, "broadcast", async_op, _broadcast, array, src)


def reduce_scatter_tensor(
    output: Array, input: Array, op: str = "sum", group: GroupLike = None, *, async_op: bool = False
) -> Task[None]:
    """Reduce the inputs, and give the i-th of W ranks the i-th of W equal parts.

    For an output of shape ``(k, ...)`` the input is ``(W * k, ...)`` or ``(W, k, ...)``.
    """
    return submit_to(group, "reduce_scatter_tensor", async_op, _reduce_scatter, output, input, op)


def all_gather_into_tensor(
    output: Array, input: Array, group: GroupLike = None, *, async_op: bool = False
) -> Task[None]:
    """Join the inputs of all W ranks, on every rank.

    For an input of shape ``(k, ...)`` the output is ``(W * k, ...)`` or ``(W, k, ...)``.
    """
    return submit_to(group, "all_gather_into_tensor", async_op, _all_gather, output, input)


def barrier(group: GroupLike = None, *, async_op: bool = False) -> Task[None]:
    """Return once every rank of the group has called."""
    return submit_to(group, "barrier", async_op, lambda g: Operation(_barrier(g)))


def operand(thing: Any, what: str, *, writable: bool = False) -> tuple[Array, DType]:
    """Accept an array, or a Program's value that stands for one."""
    if type(thing) is not Symbol:
        return as_array(thing, what, writable=writable)
    if thing.layout is not None:
        raise TypeError(f"{what} must be a local array, but {thing!r} is a distributed tensor")
    return thing, thing.dtype


def detached(array: Array, dtype: DType) -> Array:
    """Copy an input that the call would overwrite before it has been read."""
    return copy_to(device_of(array), array, dtype)


def _all_reduce(group: Group, array: Any, op: Any) -> Operation:
    array, dtype = operand(array, "array", writable=True)
    call = _all_reduce_call(group, array.shape, dtype, op if type(op) is str else as_op(op))
    return Operation(call, [array], None, [0])


@functools.lru_cache(maxsize=1024)
def _all_reduce_call(group: Group, shape: Shape, dtype: DType, op: str) -> Call:
    return _call("all_reduce", group, shape, dtype, Partial(op), Replicate(), (0, 0))


def _reduce(group: Group, array: Any, dst: Any, op: Any) -> Operation:
    gets = (dst := group.member(dst, "dst")) == group.channel.rank
    array, dtype = operand(array, "array", writable=gets)
    call = _call("reduce", group, array.shape, dtype, Partial(op), dst, (0, 0))
    return Operation(call, [array], written=[0] if gets else [])


def _broadcast(group: Group, array: Any, src: Any) -> Operation:
    gets = (src := group.member(src, "src")) != group.channel.rank
    array, dtype = operand(array, "array", writable=gets)
    call = _call("broadcast", group, array.shape, dtype, src, Replicate(), (0, 0))
    return Operation(call, [array], written=[0] if gets else [])


def _reduce_scatter(group: Group, output: Any, input: Any, op: Any) -> Operation:
    part, whole, dtype = _part_and_whole(group, output, input, "output", "input")
    call = _call("reduce_scatter_tensor", group, whole.shape, dtype, Partial(op), Shard(0))
    return Operation(
        call, [whole, part], None, [1], functools.partial(_keep_apart, group, dtype, 1)
    )


def _all_gather(group: Group, output: Any, input: Any) -> Operation:
    part, whole, dtype = _part_and_whole(group, input, output, "input", "output")
    call = _call("all_gather_into_tensor", group, whole.shape, dtype, Shard(0), Replicate())
    return Operation(
        call, [part, whole], None, [1], functools.partial(_keep_apart, group, dtype, 0)
    )


def _part_and_whole(
    group: Group, part: Any, whole: Any, part_name: str, whole_name: str
) -> tuple[Array, Array, DType]:
    """Check the two shapes. The part comes back with the axes of the whole."""
    part, dtype = operand(part, part_name, writable=part_name == "output")
    whole, whole_dtype = operand(whole, whole_name, writable=whole_name == "output")
    if dtype != whole_dtype:
        raise TypeError(f"{part_name} is {dtype}, but {whole_name} is {whole_dtype}")
    stacked = group.size, *part.shape
    joined = (group.size * part.shape[0], *part.shape[1:]) if part.shape else stacked
    if whole.shape not in (stacked, joined):
        raise ValueError(
            f"on {group.size} ranks, {part_name} of shape {part.shape} needs {whole_name} of shape "
            f"{' or '.join(map(str, dict.fromkeys([joined, stacked])))}, not {whole.shape}"
        )
    return part[None] if whole.shape == stacked else part, whole, dtype


def _keep_apart(group: Group, dtype: DType, part_at: int, arrays: list[Array]) -> list[Array]:
    """Copy the input if it overlaps the output, unless the part is in its place in the whole."""
    part, whole = arrays[part_at], arrays[1 - part_at]
    if overlap(part, whole):
        start = group.position * len(part)
        if not same_view(part, whole[start : start + len(part)]):
            return [detached(arrays[0], dtype), arrays[1]]
    return arrays


@functools.lru_cache(maxsize=1024)
def _call(
    operation: str,
    group: Group,
    shape: Shape,
    dtype: DType,
    src: Placement | int,
    dst: Placement | int,
    arrays: tuple[int, int] = (0, 1),
) -> Call:
    """Prepare a collective as a reshard. Each end is a placement on the group, or one rank."""
    facts = {
        "operation": operation,
        "dtype": NAMES[dtype],
        "shape": str(shape),
        "group": group.label,
    }
    layouts = []
    for name, end in (("src", src), ("dst", dst)):
        if isinstance(end, int):
            facts[name] = str(end)
            layouts.append(Layout(shape, ProcessMesh([end]), []))
        else:
            layouts.append(Layout(shape, group.mesh, [end]))
    if isinstance(src, Partial):
        facts["op"] = src.op
    route = route_of(ReshardPlan(layouts[0], layouts[1], dtype), current_job().nodes)
    return Call(facts, group.channel, [Leg(route, arrays)])


@functools.lru_cache(maxsize=256)
def _barrier(group: Group) -> Call:
    return Call({"operation": "barrier"}, group.channel, [], checked=True)

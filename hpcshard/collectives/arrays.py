"""Collectives on plain arrays, with the arguments of torch.distributed.

Each is collective over ``group``: a mesh, an mpi4py communicator, or None for all ranks. Each
returns a `Task`, which is complete unless ``async_op`` is set. A rank outside the group returns at
once. ``src`` and ``dst`` are ranks of the job; ``group_src`` and ``group_dst`` are places in the
group. Where torch has another name for an array, such as ``tensor``, that keyword works too.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from ..device.arrays import overlap, same_view
from ..device.base import Array
from ..engine.operation import Operation
from ..engine.request import Request
from ..layout.dtypes import NAMES, DType
from ..layout.layout import Layout
from ..layout.mesh import ProcessMesh
from ..layout.placements import Partial, Placement, Replicate, Shard, as_op
from ..layout.values import Shape
from ..plan.reshard_plan import ReshardPlan, route_of
from ..plan.stages import TensorRoute
from ..runtime.cache import cached
from ..runtime.call_names import in_place_of
from ..runtime.job import current_job
from ..runtime.tasks import Task
from .groups import GroupLike, Members, submit_to
from .operands import detached, either, operand


def all_reduce(
    array: Array = None,
    op: str = "sum",
    group: GroupLike = None,
    *,
    async_op: bool = False,
    tensor: Array = None,
) -> Task[None]:
    """Replace ``array``, on every rank, with the reduction of all ranks' arrays.

    Collective over ``group``.

    >>> lowest = np.array([10 + hs.get_rank(), 20 + hs.get_rank()])
    >>> _ = hs.all_reduce(lowest, "min")
    >>> lowest
    array([10, 20])
    """
    array = array if tensor is None else either(array, tensor, "array and tensor")
    return submit_to(group, "all_reduce", async_op, _all_reduce, (array, op), (array,), op)


def reduce(
    array: Array = None,
    dst: int | None = None,
    op: str = "sum",
    group: GroupLike = None,
    *,
    async_op: bool = False,
    tensor: Array = None,
    group_dst: int | None = None,
) -> Task[None]:
    """Replace ``array`` on rank ``dst`` with the reduction of all ranks' arrays.

    Collective over ``group``. The other ranks' arrays stay as they were.

    >>> count = np.array(1)
    >>> _ = hs.reduce(count, dst=0)
    >>> assert count == (hs.get_world_size() if hs.get_rank() == 0 else 1)
    """
    array = either(array, tensor, "array and tensor")
    options = dst, group_dst, op
    return submit_to(group, "reduce", async_op, _reduce, (array, *options), (array,), options)


def broadcast(
    array: Array = None,
    src: int | None = None,
    group: GroupLike = None,
    *,
    async_op: bool = False,
    tensor: Array = None,
    group_src: int | None = None,
) -> Task[None]:
    """Replace ``array``, on every rank, with that of rank ``src``.

    Collective over ``group``.

    >>> settings = np.array([3, 5]) if hs.get_rank() == 0 else np.empty(2, int)
    >>> _ = hs.broadcast(settings, src=0)
    >>> settings
    array([3, 5])
    """
    array = either(array, tensor, "array and tensor")
    root = src, group_src
    return submit_to(group, "broadcast", async_op, _broadcast, (array, *root), (array,), root)


def reduce_scatter_single(
    output: Array, input: Array, op: str = "sum", group: GroupLike = None, *, async_op: bool = False
) -> Task[None]:
    """Reduce the inputs, and give the i-th of W ranks the i-th of W equal parts.

    Collective over ``group``. For an output of shape ``(k, ...)`` the input is ``(W * k, ...)`` or
    ``(W, k, ...)``.

    >>> rank, size = hs.get_rank(), hs.get_world_size()
    >>> part = np.empty(2, int)
    >>> _ = hs.reduce_scatter_single(part, np.arange(2 * size))
    >>> assert part.tolist() == [size * 2 * rank, size * (2 * rank + 1)]
    """
    name, args = "reduce_scatter_single", (output, input, op)
    return submit_to(group, name, async_op, _reduce_scatter, args, (input, output), op)


def all_gather_single(
    output: Array = None,
    input: Array = None,
    group: GroupLike = None,
    *,
    async_op: bool = False,
    output_tensor: Array = None,
    input_tensor: Array = None,
) -> Task[None]:
    """Join the inputs of all W ranks, on every rank.

    Collective over ``group``. For an input of shape ``(k, ...)`` the output is ``(W * k, ...)`` or
    ``(W, k, ...)``.

    >>> rank, size = hs.get_rank(), hs.get_world_size()
    >>> whole = np.empty((size, 2), int)
    >>> _ = hs.all_gather_single(whole, np.array([rank, 7]))
    >>> assert whole.tolist() == [[k, 7] for k in range(size)]
    """
    if output_tensor is not None or input_tensor is not None:
        output = either(output, output_tensor, "output and output_tensor")
        input = either(input, input_tensor, "input and input_tensor")
    name = "all_gather_single"
    return submit_to(group, name, async_op, _all_gather, (output, input), (input, output))


@in_place_of("reduce_scatter_single")
def reduce_scatter_tensor(
    output: Array, input: Array, op: str = "sum", group: GroupLike = None, *, async_op: bool = False
) -> Task[None]:
    """Do `reduce_scatter_single`, under torch's older name.

    Collective over ``group``.

    >>> rank, size = hs.get_rank(), hs.get_world_size()
    >>> part = np.empty(2, int)
    >>> _ = hs.reduce_scatter_tensor(part, np.arange(2 * size))
    >>> assert part.tolist() == [size * 2 * rank, size * (2 * rank + 1)]
    """
    return reduce_scatter_single(output, input, op, group, async_op=async_op)


@in_place_of("all_gather_single")
def all_gather_into_tensor(
    output: Array = None,
    input: Array = None,
    group: GroupLike = None,
    *,
    async_op: bool = False,
    output_tensor: Array = None,
    input_tensor: Array = None,
) -> Task[None]:
    """Do `all_gather_single`, under torch's older name.

    Collective over ``group``.

    >>> rank, size = hs.get_rank(), hs.get_world_size()
    >>> whole = np.empty((size, 2), int)
    >>> _ = hs.all_gather_into_tensor(whole, np.array([rank, 7]))
    >>> assert whole.tolist() == [[k, 7] for k in range(size)]
    """
    return all_gather_single(
        output,
        input,
        group,
        async_op=async_op,
        output_tensor=output_tensor,
        input_tensor=input_tensor,
    )


def barrier(
    group: GroupLike = None,
    *,
    async_op: bool = False,
    device_ids: Sequence[int] | None = None,
    timeout: timedelta | None = None,
) -> Task[None]:
    """Return once every rank of the group has called.

    Collective over ``group``. After ``timeout`` it raises TimeoutError; the barrier then stays
    under way, as a task does. ``device_ids`` is torch's and changes nothing, since a barrier needs
    no GPU.

    >>> if hs.get_rank() == 0:
    ...     np.save("input.npy", [1, 2])
    >>> _ = hs.barrier()
    >>> np.load("input.npy")
    array([1, 2])
    """
    if async_op or not isinstance(timeout, timedelta):
        return submit_to(group, "barrier", async_op, _barrier, (async_op, timeout), (), timeout)
    task = submit_to(group, "barrier", True, _barrier, (async_op, timeout), (), timeout)
    task.wait(timeout)
    return task


def all_reduce_for(name: str, array: Array, op: str, group: GroupLike) -> None:
    """Do an all_reduce that is part of another call, and matches only that call on other ranks."""
    submit_to(group, name, False, _all_reduce, (array, op, name), (array,), op)


def _barrier(members: Members, async_op: bool, timeout: Any) -> Operation:
    if timeout is not None and not isinstance(timeout, timedelta):
        raise TypeError(f"timeout must be a datetime.timedelta, not {timeout!r}")
    if timeout is not None and async_op:
        raise ValueError("only a blocking barrier takes a timeout; give it to the task's wait()")
    return Operation(_barrier_call(members))


def _all_reduce(members: Members, array: Any, op: Any, name: str = "all_reduce") -> Operation:
    array, dtype = operand(array, "array", writable=True)
    call = _all_reduce_call(name, members, array.shape, dtype, op if type(op) is str else as_op(op))
    return Operation(call, [array], None, [0])


@cached
def _all_reduce_call(name: str, members: Members, shape: Shape, dtype: DType, op: str) -> Request:
    return _call(name, members, shape, dtype, Partial(op), Replicate(), (0, 0))


def _reduce(members: Members, array: Any, dst: Any, place: Any, op: Any) -> Operation:
    gets = (dst := members.member(dst, "dst", place)) == members.group.rank
    array, dtype = operand(array, "array", writable=gets)
    call = _call("reduce", members, array.shape, dtype, Partial(op), dst, (0, 0))
    return Operation(call, [array], written=[0] if gets else [])


def _broadcast(members: Members, array: Any, src: Any, place: Any) -> Operation:
    gets = (src := members.member(src, "src", place)) != members.group.rank
    array, dtype = operand(array, "array", writable=gets)
    call = _call("broadcast", members, array.shape, dtype, src, Replicate(), (0, 0))
    return Operation(call, [array], written=[0] if gets else [])


def _reduce_scatter(members: Members, output: Any, input: Any, op: Any) -> Operation:
    part, whole, dtype = _part_and_whole(members, output, input, "output", "input")
    call = _call("reduce_scatter_single", members, whole.shape, dtype, Partial(op), Shard(0))
    return Operation(
        call, [whole, part], None, [1], functools.partial(_keep_apart, members, dtype, 1)
    )


def _all_gather(members: Members, output: Any, input: Any) -> Operation:
    part, whole, dtype = _part_and_whole(members, input, output, "input", "output")
    call = _call("all_gather_single", members, whole.shape, dtype, Shard(0), Replicate())
    return Operation(
        call, [part, whole], None, [1], functools.partial(_keep_apart, members, dtype, 0)
    )


def _part_and_whole(
    members: Members, part: Any, whole: Any, part_name: str, whole_name: str
) -> tuple[Array, Array, DType]:
    """Check the two shapes. The part comes back with the axes of the whole."""
    part, dtype = operand(part, part_name, writable=part_name == "output")
    whole, whole_dtype = operand(whole, whole_name, writable=whole_name == "output")
    if dtype != whole_dtype:
        raise TypeError(f"{part_name} is {dtype}, but {whole_name} is {whole_dtype}")
    stacked = members.size, *part.shape
    joined = (members.size * part.shape[0], *part.shape[1:]) if part.shape else stacked
    if whole.shape not in (stacked, joined):
        raise ValueError(
            f"on {members.size} ranks, {part_name} of shape {part.shape} needs {whole_name} "
            f"of shape {' or '.join(map(str, dict.fromkeys([joined, stacked])))}, not {whole.shape}"
        )
    return part[None] if whole.shape == stacked else part, whole, dtype


def _keep_apart(members: Members, dtype: DType, part_at: int, arrays: list[Array]) -> list[Array]:
    """Copy the input if it overlaps the output, unless the part is in its place in the whole."""
    part, whole = arrays[part_at], arrays[1 - part_at]
    if overlap(part, whole):
        start = members.position * len(part)
        if not same_view(part, whole[start : start + len(part)]):
            return [detached(arrays[0], dtype), arrays[1]]
    return arrays


@cached
def _call(
    operation: str,
    members: Members,
    shape: Shape,
    dtype: DType,
    src: Placement | int,
    dst: Placement | int,
    arrays: tuple[int, int] = (0, 1),
) -> Request:
    """Prepare a collective as a reshard. Each end is a placement on the group, or one rank."""
    signature = {
        "operation": operation,
        "dtype": NAMES[dtype],
        "shape": str(shape),
        "group": members.label,
    }
    layouts = []
    for name, end in (("src", src), ("dst", dst)):
        if isinstance(end, int):
            signature[name] = str(end)
            layouts.append(Layout(shape, ProcessMesh([end]), []))
        else:
            layouts.append(Layout(shape, members.mesh, [end]))
    if isinstance(src, Partial):
        signature["op"] = src.op
    route = route_of(ReshardPlan(layouts[0], layouts[1], dtype), current_job().nodes)
    return Request(signature, members.group, [TensorRoute(route, arrays)])


@cached
def _barrier_call(members: Members) -> Request:
    return Request({"operation": "barrier"}, members.group, [], checked=True)

"""hpcshard in the spelling of ``paddle.distributed``, for ``import hpcshard.paddle as dist``.

Arrays stand where Paddle has dense tensors. Arguments about NCCL and gradients are
accepted, and change nothing.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import numpy as np

from . import startup
from .checkpoint.state_dicts import load_state_dict, save_state_dict
from .collectives import arrays, groups, lists, point_to_point, splits
from .collectives.arrays import barrier
from .collectives.groups import GroupLike, get_rank
from .device.arrays import as_array, as_data
from .device.base import Array
from .device.selection import device_of
from .layout.dist_attr import DistAttr
from .layout.layout import Placements
from .layout.mesh import ProcessMesh, create_mesh, get_mesh, set_mesh
from .layout.mesh import RankGroup as Group
from .layout.placements import Partial, Placement, ReduceOp, Replicate, Shard
from .runtime.call_names import in_place_of
from .runtime.group import check_in_job
from .runtime.job import Job
from .runtime.tasks import Task
from .tensor import creation
from .tensor import reshard as resharding
from .tensor.dist_tensor import DistTensor

__all__ = [
    "DistAttr", "Partial", "Placement", "ProcessMesh", "ReduceOp", "ReduceType", "Replicate",
    "Shard", "all_gather", "all_reduce", "alltoall", "alltoall_single", "auto_parallel", "barrier",
    "broadcast", "dtensor_from_fn", "dtensor_from_local", "gather", "get_mesh", "get_rank",
    "get_world_size", "init_parallel_env", "irecv", "is_initialized", "isend", "load_state_dict",
    "new_group", "recv", "reduce", "reduce_scatter", "reshard", "save_state_dict", "scatter",
    "send", "set_mesh", "shard_tensor", "unshard_dtensor",
]  # fmt: skip

Mesh = ProcessMesh | DistAttr | None


class ReduceType(enum.StrEnum):
    """The reductions of `Partial`: plain values, of which nothing is collective.

    >>> import hpcshard.paddle as dist
    >>> dist.Partial(dist.ReduceType.kRedMax) == dist.Partial("max")
    True
    """

    kRedSum = "sum"
    kRedMax = "max"
    kRedMin = "min"
    kRedProd = "prod"
    kRedAvg = "avg"
    kRedAny = "any"
    kRedAll = "all"


def init_parallel_env(nccl_config: object = None) -> Group:
    """Start hpcshard, and return the group of all ranks.

    Collective over all ranks.

    >>> import hpcshard.paddle as dist
    >>> assert dist.init_parallel_env().nranks == dist.get_world_size()
    """
    startup.init()
    return new_group()


def is_initialized() -> bool:
    """Tell whether hpcshard has started.

    Not collective.

    >>> import hpcshard.paddle as dist
    >>> _ = dist.init_parallel_env()
    >>> dist.is_initialized()
    True
    """
    return Job.current is not None


def get_world_size(group: GroupLike = None) -> int:
    """Return the number of ranks in the job, or in a group (-1 outside it).

    Not collective.

    >>> import hpcshard.paddle as dist
    >>> assert dist.get_world_size(dist.new_group([0])) == (1 if dist.get_rank() == 0 else -1)
    """
    return groups.get_world_size(group) if get_rank(group) >= 0 else -1


def new_group(
    ranks: Iterable[int] | None = None,
    backend: str | None = None,
    timeout: timedelta = timedelta(minutes=30),
    nccl_comm_init_option: int = 0,
    nccl_config: object = None,
) -> Group:
    """Make a group of some ranks, in ascending order. Not collective.

    >>> import hpcshard.paddle as dist
    >>> dist.new_group([0]).ranks
    [0]
    """
    group = Group(sorted(range(get_world_size()) if ranks is None else ranks))
    check_in_job(group.process_ids[-1])
    return group


def shard_tensor(
    data: Any,
    mesh: Mesh = None,
    placements: Placements | None = None,
    dtype: Any = None,
    place: str | None = None,
    stop_gradient: bool | None = None,
    *,
    dist_attr: DistAttr | None = None,
) -> DistTensor:
    """Lay an array on a mesh. ``place`` is "cpu" or "gpu"; Python's floats become float32.

    Not collective: every rank passes the same ``data``.

    >>> import hpcshard.paddle as dist
    >>> mesh = dist.ProcessMesh(range(dist.get_world_size()))
    >>> dist.shard_tensor([0.5, 1.5], mesh, [dist.Shard(0)]).numpy()
    array([0.5, 1.5], dtype=float32)
    """
    target, device = _target(mesh, dist_attr), _device(place)
    is_python = isinstance(data, list | tuple) or type(data) in (float, complex)
    if dtype is None and not is_python:
        return creation.shard_tensor(data, target, placements, device=device)
    array, found = as_data(data, "data")
    if dtype is None:
        dtype = {"f": np.float32, "c": np.complex64}.get(found.kind, found)
    x = creation.empty(array.shape, target, placements, dtype=dtype, device=device)
    x[...] = data
    return x


def dtensor_from_fn(
    fn: Callable[..., Array],
    mesh: Mesh = None,
    placements: Any = None,
    *args: Any,
    dist_attr: DistAttr | None = None,
    **kwargs: Any,
) -> DistTensor:
    """Shard ``fn(*args, **kwargs)``, which each rank makes whole, as in Paddle.

    Not collective.

    >>> import hpcshard.paddle as dist
    >>> mesh = dist.ProcessMesh(range(dist.get_world_size()))
    >>> dist.dtensor_from_fn(np.arange, mesh, [dist.Shard(0)], 4).numpy()
    array([0, 1, 2, 3])
    """
    if isinstance(mesh, DistAttr) and placements is not None:  # then that is an argument of fn
        placements, args = None, (placements, *args)
    return shard_tensor(fn(*args, **kwargs), mesh, placements, dist_attr=dist_attr)


def dtensor_from_local(
    local_tensor: Array, mesh: ProcessMesh, placements: Placements
) -> DistTensor:
    """Make a tensor of the ranks' arrays, without copying them. Collective over the mesh.

    Paddle takes all pieces to have one shape. Here the ranks compare theirs, so they may be uneven.

    >>> import hpcshard.paddle as dist
    >>> mesh = dist.ProcessMesh(range(dist.get_world_size()))
    >>> x = dist.dtensor_from_local(np.array([dist.get_rank()]), mesh, [dist.Shard(0)])
    >>> assert x.numpy().tolist() == mesh.process_ids
    """
    return creation.dtensor_from_local(local_tensor, mesh, placements)


def reshard(
    dist_tensor: DistTensor,
    mesh: Mesh = None,
    placements: Placements | None = None,
    *,
    dist_attr: DistAttr | None = None,
) -> Any:
    """Move a tensor to a mesh and placements, or to a `DistAttr`.

    Collective over the ranks of both meshes.

    >>> import hpcshard.paddle as dist
    >>> mesh = dist.ProcessMesh(range(dist.get_world_size()))
    >>> x = dist.shard_tensor([1, 2, 3], mesh, [dist.Shard(0)])
    >>> dist.reshard(x, mesh, [dist.Replicate()])._local_value()
    array([1, 2, 3])
    """
    return resharding.reshard(dist_tensor, _target(mesh, dist_attr), placements)


def unshard_dtensor(dist_tensor: DistTensor) -> Array | None:
    """Return the whole array on the ranks of the tensor's mesh.

    Collective over those.

    >>> import hpcshard.paddle as dist
    >>> mesh = dist.ProcessMesh(range(dist.get_world_size()))
    >>> dist.unshard_dtensor(dist.shard_tensor([1, 2, 3], mesh, [dist.Shard(0)]))
    array([1, 2, 3])
    """
    return resharding.unshard_dtensor(dist_tensor)


def all_reduce(
    tensor: Array, op: str = ReduceOp.SUM, group: GroupLike = None, sync_op: bool = True
) -> Task[None]:
    """Reduce in place, on every rank.

    Collective over ``group``.

    >>> import hpcshard.paddle as dist
    >>> _ = dist.all_reduce(count := np.array(1))
    >>> assert count == dist.get_world_size()
    """
    return arrays.all_reduce(tensor, op, group, async_op=not sync_op)


def reduce(
    tensor: Array, dst: int, op: str = ReduceOp.SUM, group: GroupLike = None, sync_op: bool = True
) -> Task[None]:
    """Reduce in place, on rank ``dst``.

    Collective over ``group``.

    >>> import hpcshard.paddle as dist
    >>> _ = dist.reduce(count := np.array(1), dst=0)
    >>> assert count == (dist.get_world_size() if dist.get_rank() == 0 else 1)
    """
    return arrays.reduce(tensor, dst, op, group, async_op=not sync_op)


def broadcast(tensor: Array, src: int, group: GroupLike = None, sync_op: bool = True) -> Task[None]:
    """Give every rank the values of rank ``src``.

    Collective over ``group``.

    >>> import hpcshard.paddle as dist
    >>> _ = dist.broadcast(seed := np.array([7 + dist.get_rank()]), src=0)
    >>> seed
    array([7])
    """
    return arrays.broadcast(tensor, src, group, async_op=not sync_op)


@in_place_of("reduce_scatter_single")
def reduce_scatter(
    tensor: Array,
    tensor_list: Any,
    op: str = ReduceOp.SUM,
    group: GroupLike = None,
    sync_op: bool = True,
) -> Task[None]:
    """Give the i-th rank the reduction of the i-th entries of a list, or parts of one array.

    Collective over ``group``.

    >>> import hpcshard.paddle as dist
    >>> rank, size = dist.get_rank(), dist.get_world_size()
    >>> _ = dist.reduce_scatter(total := np.empty(1, int), np.arange(size))
    >>> assert total == size * rank
    """
    is_list = isinstance(tensor_list, list | tuple)
    call = lists.reduce_scatter if is_list else arrays.reduce_scatter_single
    return call(tensor, tensor_list, op, group, async_op=not sync_op)


@in_place_of("all_gather_single")
def all_gather(
    tensor_list: Any, tensor: Array, group: GroupLike = None, sync_op: bool = True
) -> Task[None]:
    """Gather into one array or into a list, which is filled with new arrays if it is empty.

    Collective over ``group``.

    >>> import hpcshard.paddle as dist
    >>> rank, size = dist.get_rank(), dist.get_world_size()
    >>> _ = dist.all_gather(pieces := [], np.array([rank]))
    >>> assert pieces == list(range(size))
    """
    if not isinstance(tensor_list, list | tuple):
        return arrays.all_gather_single(tensor_list, tensor, group, async_op=not sync_op)
    with _filling(tensor_list, [tensor] * get_world_size(group)) as outputs:
        return lists.all_gather(outputs, tensor, group, async_op=not sync_op)


@in_place_of("all_to_all")
def alltoall(
    out_tensor_list: list[Array],
    in_tensor_list: Sequence[Array],
    group: GroupLike = None,
    sync_op: bool = True,
) -> Task[None]:
    """Swap the entries of lists. An empty ``out_tensor_list`` gets arrays like the inputs.

    Collective over ``group``.

    >>> import hpcshard.paddle as dist
    >>> rank, size = dist.get_rank(), dist.get_world_size()
    >>> _ = dist.alltoall(arrived := [], [np.array([10 * rank + k]) for k in range(size)])
    >>> assert arrived == [10 * k + rank for k in range(size)]
    """
    with _filling(out_tensor_list, in_tensor_list if get_rank(group) >= 0 else []) as outputs:
        return lists.all_to_all(outputs, in_tensor_list, group, async_op=not sync_op)


@in_place_of("all_to_all_single")
def alltoall_single(
    out_tensor: Array,
    in_tensor: Array,
    in_split_sizes: Iterable[int] | None = None,
    out_split_sizes: Iterable[int] | None = None,
    group: GroupLike = None,
    sync_op: bool = True,
) -> Task[None]:
    """Swap the splits of two arrays. The sizes come in the opposite order to torch's.

    Collective over ``group``.

    >>> import hpcshard.paddle as dist
    >>> rank, size = dist.get_rank(), dist.get_world_size()
    >>> _ = dist.alltoall_single(arrived := np.empty(size, int), 10 * rank + np.arange(size))
    >>> assert arrived.tolist() == [10 * k + rank for k in range(size)]
    """
    sizes = out_split_sizes, in_split_sizes
    return splits.all_to_all_single(out_tensor, in_tensor, *sizes, group, async_op=not sync_op)


def gather(
    tensor: Array,
    gather_list: list[Array] | None = None,
    dst: int = 0,
    group: GroupLike = None,
    sync_op: bool = True,
) -> Task[None]:
    """Gather into the list of rank ``dst``, which is filled with new arrays if it is empty.

    Collective over ``group``.

    >>> import hpcshard.paddle as dist
    >>> rank, size = dist.get_rank(), dist.get_world_size()
    >>> _ = dist.gather(np.array([rank]), pieces := [], dst=0)
    >>> assert pieces == (list(range(size)) if rank == 0 else [])
    """
    wanted = gather_list if get_rank() == dst else None
    with _filling(wanted, [tensor] * get_world_size(group)) as outputs:
        return lists.gather(tensor, outputs, dst, group, async_op=not sync_op)


def scatter(
    tensor: Array,
    tensor_list: Sequence[Array] | None = None,
    src: int = 0,
    group: GroupLike = None,
    sync_op: bool = True,
) -> Task[None]:
    """Give the i-th rank the i-th entry of the list of rank ``src``.

    Collective over ``group``.

    >>> import hpcshard.paddle as dist
    >>> rank, size = dist.get_rank(), dist.get_world_size()
    >>> _ = dist.scatter(mine := np.empty(1, int), [np.array([k]) for k in range(size)], src=0)
    >>> assert mine == rank
    """
    inputs = tensor_list if get_rank() == src else None
    return lists.scatter(tensor, inputs, src, group, async_op=not sync_op)


def send(tensor: Array, dst: int = 0, group: GroupLike = None, sync_op: bool = True) -> Task[None]:
    """Send to rank ``dst``.

    Not collective: only the two ranks take part.

    >>> import hpcshard.paddle as dist
    >>> rank, size = dist.get_rank(), dist.get_world_size()
    >>> if size > 1 and rank == 0:
    ...     _ = dist.send(np.array([7]), dst=1)
    ... elif rank == 1:
    ...     _ = dist.recv(message := np.empty(1, int), src=0)
    ...     assert message == 7
    """
    return point_to_point.send(tensor, dst, group, async_op=not sync_op)


def recv(tensor: Array, src: int = 0, group: GroupLike = None, sync_op: bool = True) -> Task[None]:
    """Receive from rank ``src``.

    Not collective: only the two ranks take part.

    >>> import hpcshard.paddle as dist
    >>> rank, size = dist.get_rank(), dist.get_world_size()
    >>> if size > 1 and rank == 0:
    ...     _ = dist.send(np.array([7]), dst=1)
    ... elif rank == 1:
    ...     _ = dist.recv(message := np.empty(1, int), src=0)
    ...     assert message == 7
    """
    return point_to_point.recv(tensor, src, group, async_op=not sync_op)


@in_place_of("send")
def isend(tensor: Array, dst: int, group: GroupLike = None) -> Task[None]:
    """Start to send to rank ``dst``.

    Not collective: only the two ranks take part.

    >>> import hpcshard.paddle as dist
    >>> rank, size = dist.get_rank(), dist.get_world_size()
    >>> sending = dist.isend(np.array([rank]), dst=(rank + 1) % size)
    >>> dist.irecv(left := np.empty(1, int), src=(rank - 1) % size).wait()
    >>> sending.wait()
    >>> assert left == (rank - 1) % size
    """
    return point_to_point.send(tensor, dst, group, async_op=True)


@in_place_of("recv")
def irecv(tensor: Array, src: int | None = None, group: GroupLike = None) -> Task[None]:
    """Start to receive from rank ``src``.

    Not collective: only the two ranks take part.

    >>> import hpcshard.paddle as dist
    >>> rank, size = dist.get_rank(), dist.get_world_size()
    >>> sending = dist.isend(np.array([rank]), dst=(rank + 1) % size)
    >>> dist.irecv(left := np.empty(1, int), src=(rank - 1) % size).wait()
    >>> sending.wait()
    >>> assert left == (rank - 1) % size
    """
    return point_to_point.recv(tensor, src, group, async_op=True)


def _target(mesh: Mesh, dist_attr: DistAttr | None) -> Any:
    if (mesh is None) == (dist_attr is None):
        raise TypeError("give either a mesh and placements, or dist_attr")
    return dist_attr if mesh is None else mesh


def _device(place: Any) -> str | None:
    """Name the device of a place. Each rank has its own GPU, whichever number follows "gpu:"."""
    kinds = {None: None, "cpu": "cpu", "gpu": "cuda"}
    if (kind := place.partition(":")[0] if isinstance(place, str) else place) not in kinds:
        raise ValueError(f"place must be 'cpu', 'gpu', 'gpu:N' or None, not {place!r}")
    return kinds[kind]


@contextlib.contextmanager
def _filling(outputs: Any, likes: Iterable[Array]) -> Iterator[Any]:
    """Stand in for an empty list, which gets the new arrays if the call accepts them."""
    if not isinstance(outputs, list) or outputs:
        yield outputs
        return
    fresh = []
    with contextlib.suppress(TypeError, ValueError):  # the call refuses those too, on all ranks
        checked = [as_array(like, "tensor") for like in likes]
        fresh = [device_of(array).empty(array.shape, dtype) for array, dtype in checked]
    yield fresh
    outputs += fresh


auto_parallel = SimpleNamespace(
    create_mesh=lambda mesh_dims: create_mesh(mesh_dims),
    get_mesh=get_mesh,
    set_mesh=set_mesh,
    api=SimpleNamespace(dtensor_from_local=dtensor_from_local),
)
"""Paddle's submodule, as far as it is about meshes and `dtensor_from_local`."""

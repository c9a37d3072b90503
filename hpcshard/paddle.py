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
from .collectives import arrays, groups, lists, point_to_point, splits
from .collectives.arrays import barrier
from .collectives.groups import GroupLike, get_rank
from .device.arrays import as_array, as_data
from .device.base import Array
from .device.selection import device_of
from .layout.dist_attr import DistAttr
from .layout.layout import Placements
from .layout.mesh import ProcessMesh, create_mesh, get_mesh, set_mesh
from .layout.placements import Partial, Placement, ReduceOp, Replicate, Shard
from .runtime.group import check_in_job
from .runtime.job import Job
from .runtime.tasks import Task
from .tensor import creation
from .tensor import reshard as resharding
from .tensor.dist_tensor import DistTensor

__all__ = [
    "DistAttr", "Partial", "Placement", "ProcessMesh", "ReduceOp", "ReduceType", "Replicate",
    "Shard", "all_gather", "all_reduce", "alltoall", "alltoall_single", "auto_parallel", "barrier",
    "broadcast", "dtensor_from_fn", "gather", "get_mesh", "get_rank", "get_world_size",
    "init_parallel_env", "irecv", "is_initialized", "isend", "new_group", "recv", "reduce",
    "reduce_scatter", "reshard", "scatter", "send", "set_mesh", "shard_tensor", "unshard_dtensor",
]  # fmt: skip

Mesh = ProcessMesh | DistAttr | None


class ReduceType(enum.StrEnum):
    """The reductions of `Partial`."""

    kRedSum = "sum"
    kRedMax = "max"
    kRedMin = "min"
    kRedProd = "prod"
    kRedAvg = "avg"
    kRedAny = "any"
    kRedAll = "all"


class Group(ProcessMesh):
    """What `new_group` returns: a line of ranks, with the attributes of Paddle's groups."""

    ranks = ProcessMesh.process_ids
    nranks = ProcessMesh.size
    rank = property(get_rank, doc="This rank's place in the group, or -1.")

    @property
    def world_size(self) -> int:
        """The number of ranks, or -1 outside the group."""
        return get_world_size(self)

    def is_member(self) -> bool:
        """Tell whether this rank is in the group."""
        return get_rank(self) >= 0


def init_parallel_env(nccl_config: object = None) -> Group:
    """Start hpcshard, and return the group of all ranks."""
    startup.init()
    return new_group()


def is_initialized() -> bool:
    """Tell whether hpcshard has started."""
    return Job.current is not None


def get_world_size(group: GroupLike = None) -> int:
    """Return the number of ranks in the job, or in a group (-1 outside it)."""
    return groups.get_world_size(group) if get_rank(group) >= 0 else -1


def new_group(
    ranks: Iterable[int] | None = None,
    backend: str | None = None,
    timeout: timedelta = timedelta(minutes=30),
    nccl_comm_init_option: int = 0,
    nccl_config: object = None,
) -> Group:
    """Make a group of some ranks, in ascending order. No communication."""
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
    """Lay an array on a mesh. ``place`` is "cpu" or "gpu"; Python's floats become float32."""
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
    """Shard ``fn(*args, **kwargs)``, which each rank makes whole, as in Paddle."""
    if isinstance(mesh, DistAttr) and placements is not None:  # then that is an argument of fn
        placements, args = None, (placements, *args)
    return shard_tensor(fn(*args, **kwargs), mesh, placements, dist_attr=dist_attr)


def reshard(
    dist_tensor: DistTensor,
    mesh: Mesh = None,
    placements: Placements | None = None,
    *,
    dist_attr: DistAttr | None = None,
) -> Any:
    """Move a tensor to a mesh and placements, or to a `DistAttr`."""
    return resharding.reshard(dist_tensor, _target(mesh, dist_attr), placements)


def unshard_dtensor(dist_tensor: DistTensor) -> Array | None:
    """Return the whole array on the ranks of the tensor's mesh."""
    return resharding.unshard_dtensor(dist_tensor)


def all_reduce(
    tensor: Array, op: str = ReduceOp.SUM, group: GroupLike = None, sync_op: bool = True
) -> Task[None]:
    """Reduce in place, on every rank."""
    return arrays.all_reduce(tensor, op, group, async_op=not sync_op)


def reduce(
    tensor: Array, dst: int, op: str = ReduceOp.SUM, group: GroupLike = None, sync_op: bool = True
) -> Task[None]:
    """Reduce in place, on rank ``dst``."""
    return arrays.reduce(tensor, dst, op, group, async_op=not sync_op)


def broadcast(tensor: Array, src: int, group: GroupLike = None, sync_op: bool = True) -> Task[None]:
    """Give every rank the values of rank ``src``."""
    return arrays.broadcast(tensor, src, group, async_op=not sync_op)


def reduce_scatter(
    tensor: Array,
    tensor_list: Any,
    op: str = ReduceOp.SUM,
    group: GroupLike = None,
    sync_op: bool = True,
) -> Task[None]:
    """Give the i-th rank the reduction of the i-th entries of a list, or parts of one array."""
    is_list = isinstance(tensor_list, list | tuple)
    call = lists.reduce_scatter if is_list else arrays.reduce_scatter_tensor
    return call(tensor, tensor_list, op, group, async_op=not sync_op)


def all_gather(
    tensor_list: Any, tensor: Array, group: GroupLike = None, sync_op: bool = True
) -> Task[None]:
    """Gather into one array or into a list, which is filled with new arrays if it is empty."""
    if not isinstance(tensor_list, list | tuple):
        return arrays.all_gather_into_tensor(tensor_list, tensor, group, async_op=not sync_op)
    with _filling(tensor_list, [tensor] * get_world_size(group)) as outputs:
        return lists.all_gather(outputs, tensor, group, async_op=not sync_op)


def alltoall(
    out_tensor_list: list[Array],
    in_tensor_list: Sequence[Array],
    group: GroupLike = None,
    sync_op: bool = True,
) -> Task[None]:
    """Swap the entries of lists. An empty ``out_tensor_list`` gets arrays like the inputs."""
    with _filling(out_tensor_list, in_tensor_list if get_rank(group) >= 0 else []) as outputs:
        return lists.all_to_all(outputs, in_tensor_list, group, async_op=not sync_op)


def alltoall_single(
    out_tensor: Array,
    in_tensor: Array,
    in_split_sizes: Iterable[int] | None = None,
    out_split_sizes: Iterable[int] | None = None,
    group: GroupLike = None,
    sync_op: bool = True,
) -> Task[None]:
    """Swap the splits of two arrays. The sizes come in the opposite order to torch's."""
    sizes = out_split_sizes, in_split_sizes
    return splits.all_to_all_single(out_tensor, in_tensor, *sizes, group, async_op=not sync_op)


def gather(
    tensor: Array,
    gather_list: list[Array] | None = None,
    dst: int = 0,
    group: GroupLike = None,
    sync_op: bool = True,
) -> Task[None]:
    """Gather into the list of rank ``dst``, which is filled with new arrays if it is empty."""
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
    """Give the i-th rank the i-th entry of the list of rank ``src``."""
    inputs = tensor_list if get_rank() == src else None
    return lists.scatter(tensor, inputs, src, group, async_op=not sync_op)


def send(tensor: Array, dst: int = 0, group: GroupLike = None, sync_op: bool = True) -> Task[None]:
    """Send to rank ``dst``."""
    return point_to_point.send(tensor, dst, group, async_op=not sync_op)


def recv(tensor: Array, src: int = 0, group: GroupLike = None, sync_op: bool = True) -> Task[None]:
    """Receive from rank ``src``."""
    return point_to_point.recv(tensor, src, group, async_op=not sync_op)


def isend(tensor: Array, dst: int, group: GroupLike = None) -> Task[None]:
    """Start to send to rank ``dst``."""
    return point_to_point.send(tensor, dst, group, async_op=True)


def irecv(tensor: Array, src: int | None = None, group: GroupLike = None) -> Task[None]:
    """Start to receive from rank ``src``."""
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
    create_mesh=lambda mesh_dims: create_mesh(mesh_dims), get_mesh=get_mesh, set_mesh=set_mesh
)
"""Paddle's submodule, as far as it is about meshes."""

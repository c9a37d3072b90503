"""Moving tensors between layouts."""

from typing import Any

import numpy as np

from ..device.base import Array
from ..device.host import HOST
from ..device.torch_memory import tensors_by_owner
from ..engine.operation import Callers, collective_errors, is_immutable, submit
from ..engine.symbols import Symbol
from ..layout.dist_attr import DistAttr
from ..layout.layout import Layout, Placements
from ..layout.mesh import ProcessMesh
from ..layout.placements import Replicate
from ..layout.values import as_int
from ..plan.reshard_plan import ReshardPlan
from ..runtime.cache import CACHE
from ..runtime.group import check_in_job
from .dist_tensor import DistTensor, as_tensor, fields_of
from .handles import ALONE, ReshardCallers, as_tag
from .preparation import plan_for, prepared_plan, reshard_operation

Target = ProcessMesh | DistAttr | ReshardPlan | Layout


class _OneTensor(Callers):
    """The ranks of a `reshard_operation`, which are worked out only if it fails."""

    def recover(self, name: str, error: Exception, async_op: bool, build: Any) -> Any:
        _, x, mesh, placements, *options = build.args
        ranks = ReshardCallers({ALONE: (x, mesh, placements)}, *options[3:])
        return ranks.recover(name, error, async_op, build)


_ONE_TENSOR = _OneTensor([])
_recent = CACHE.recent.get


def reshard(
    x: DistTensor | Symbol | None,
    mesh: Target,
    placements: Placements | None = None,
    *,
    out: DistTensor | Symbol | Array | None = None,
    device: str | None = None,
    async_op: bool = False,
    max_buffer_bytes: int | None = None,
    tag: int = 0,
) -> Any:
    """Move a tensor to any layout on any mesh. Collective over the ranks of both meshes.

    Any other rank may call it too, and returns at once.

    Args:
        x: The tensor. Outside its mesh, a handle; with a plan, None will do.
        mesh: The new mesh; or, without ``placements``, a `DistAttr`, a `Layout` or a `ReshardPlan`.
        out: A tensor of the new layout to write into. It must not share memory with ``x``.
        device: Where the result lives; by default where ``out`` or ``x`` does.
        async_op: Return a `Task` at once, whose ``wait()`` gives the result.
        max_buffer_bytes: The most memory to use beyond input and output. By default 64 MiB, and
            256 MiB on GPUs.
        tag: Calls with different tags need no common order, even among the same ranks.

    Returns:
        A new `DistTensor`, or ``out``.

    >>> mesh = hs.create_mesh({"x": -1})
    >>> rows = hs.shard_tensor(np.arange(20).reshape(5, 4), mesh, [hs.Shard(0)])
    >>> columns = hs.reshard(rows, mesh, [hs.Shard(1)])
    >>> len(columns.local), np.array_equal(columns.numpy(), rows.numpy())
    (5, True)
    """
    # A call like an earlier one is one lookup, and one call into the core.
    key: Any = None
    known = None
    if type(x) is DistTensor and not (async_op or tensors_by_owner):
        source, layout, dtype, home = fields_of(x)
        listed = tuple(placements) if type(placements) is list else placements
        try:
            if home is HOST and device is None and max_buffer_bytes is None:
                known = _recent(key := (id(layout), dtype, mesh, listed, tag))
        except TypeError:
            key = None
    if known is not None:
        again, dst, shape, _ = known
        if type(out) is DistTensor:
            target, out_layout, out_dtype, out_home = fields_of(out)
            if (
                out_layout is dst
                and out_dtype is dtype
                and out_home is HOST
                and again((source, target))
            ):
                return out
        elif out is None and again(
            (source, target := None if shape is None else np.empty(shape, dtype))
        ):
            return DistTensor(target, dst, dtype, HOST)

    args = "reshard", x, mesh, placements, out, device, max_buffer_bytes, tag
    result = submit("reshard", _ONE_TENSOR, async_op, reshard_operation, *args)
    if key and layout and dtype is not None and is_immutable(key):
        plan = prepared_plan(plan_for(x, mesh, placements, max_buffer_bytes))
        if (call := plan.call("reshard", as_tag(tag))) and call.again:
            CACHE.put(key, (call.again, plan.dst, plan.shape, layout))  # which keeps its id
    return result


def move(name: str, x: DistTensor, mesh: ProcessMesh, placements: Placements | None) -> DistTensor:
    """Reshard on behalf of another operation, whose name errors then carry."""
    moved: DistTensor = submit(
        name, _ONE_TENSOR, False, reshard_operation, name, x, mesh, placements
    )
    return moved


def unshard_dtensor(x: DistTensor, *, dst: int | None = None) -> Array | None:
    """Return the whole array on the ranks of ``x``'s mesh, or on rank ``dst`` alone.

    Collective over the mesh, and ``dst``. Other ranks get None.

    >>> x = hs.shard_tensor(np.arange(5), hs.create_mesh({"x": -1}), [hs.Shard(0)])
    >>> hs.unshard_dtensor(x).tolist()
    [0, 1, 2, 3, 4]
    """
    with collective_errors("unshard_dtensor", ReshardCallers({ALONE: (x, None, None)})):
        x = as_tensor(x)
        mesh = x.mesh if dst is None else one_rank(dst, "dst")
    return move("unshard_dtensor", x, mesh, [Replicate()]).local


def one_rank(rank: Any, what: str) -> ProcessMesh:
    """Return the mesh of the one rank that an argument names."""
    check_in_job(rank := as_int(rank, what, least=0))
    return ProcessMesh([rank])

"""Moving tensors between layouts."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from ..device.arrays import overlapping_pairs
from ..device.base import Array
from ..device.host import HOST
from ..device.torch_memory import tensors_by_owner
from ..engine.operation import Callers, Operation, collective_errors, is_immutable, submit
from ..engine.symbols import Symbol, has_symbols
from ..layout.dist_attr import DistAttr
from ..layout.layout import Layout, Placements
from ..layout.mesh import ProcessMesh
from ..layout.placements import Replicate
from ..layout.values import as_int
from ..plan.reshard_plan import ReshardPlan, given_budget
from ..runtime.cache import CACHE
from ..runtime.group import check_in_job
from ..runtime.tasks import Task
from .dist_tensor import DistTensor, adopted, as_tensor, fields_of
from .handles import ALONE, ReshardCallers, as_tag, label
from .preparation import call_for_many, plan_for, prepared_plan, reshard_operation

K = TypeVar("K")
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


def reshard_many(
    tensors: Mapping[K, Any],
    targets: Mapping[K, Any],
    *,
    out: Mapping[K, DistTensor] | None = None,
    device: str | None = None,
    async_op: bool = False,
    max_buffer_bytes: int | None = None,
    tag: int = 0,
) -> Any:
    """Reshard several tensors in one call, in which small pieces share messages.

    Collective over the ranks of all the meshes. Each target is a ``(mesh, placements)`` pair, a
    `DistAttr`, a `Layout` or a plan. The result is a dict with the keys of ``tensors``. The other
    arguments are those of `reshard`.
    """
    if not all(isinstance(part, Mapping) for part in (tensors, targets, out or {})):
        error = TypeError("reshard_many takes a dict of tensors and dicts of their targets and out")
        return ReshardCallers({ALONE: (tensors, targets, None)}, tag).refuse(
            "reshard_many", error, async_op
        )
    pairs, outs = {key: _split_target(target) for key, target in targets.items()}, out or {}
    if has_symbols(tensors.values()):  # a Program merges adjacent calls itself
        options: dict[str, Any] = {
            "device": device,
            "max_buffer_bytes": max_buffer_bytes,
            "tag": tag,
        }
        values = {k: reshard(x, *pairs[k], out=outs.get(k), **options) for k, x in tensors.items()}
        return Task(values) if async_op else values

    def build() -> Operation:
        user_tag = as_tag(tag)
        if odd := (tensors.keys() ^ targets.keys()) | (outs.keys() - tensors.keys()):
            raise ValueError(
                f"tensors, targets and out need the same keys; see {sorted(map(repr, odd))}"
            )
        keys = sorted(tensors, key=repr)
        sources = {key: adopted(tensors[key]) for key in keys}
        plans = [plan_for(sources[key], *pairs[key], max_buffer_bytes) for key in keys]
        results, budgets = dict.fromkeys(tensors), tuple(map(given_budget, plans))
        arrays: list[Array] = []
        for key, plan in zip(keys, plans, strict=True):
            pair, results[key] = prepared_plan(plan).operands(sources[key], outs.get(key), device)
            arrays += pair
        if outs and any(a % 2 or b % 2 for a, b in overlapping_pairs(arrays)):
            raise ValueError("a tensor in out shares memory with another tensor of the call")
        named = tuple(zip(map(label, keys), plans, strict=True))
        call = call_for_many(named, budgets, user_tag) if keys else None
        return Operation(call, arrays, results, range(1, len(arrays), 2))

    moves = {k: (tensors.get(k, ...), *pairs.get(k, (None, None))) for k in {*tensors, *targets}}
    return submit("reshard_many", ReshardCallers(moves, tag), async_op, build)


def unshard_dtensor(x: DistTensor, *, dst: int | None = None) -> Array | None:
    """Return the whole array on the ranks of ``x``'s mesh, or on rank ``dst`` alone.

    Collective over the mesh, and ``dst``. Other ranks get None.
    """
    with collective_errors("unshard_dtensor", ReshardCallers({ALONE: (x, None, None)})):
        x = as_tensor(x)
        mesh = x.mesh if dst is None else one_rank(dst, "dst")
    return move("unshard_dtensor", x, mesh, [Replicate()]).local


def one_rank(rank: Any, what: str) -> ProcessMesh:
    """Return the mesh of the one rank that an argument names."""
    check_in_job(rank := as_int(rank, what, least=0))
    return ProcessMesh([rank])


def _split_target(target: Any) -> tuple[Any, Any]:
    """Turn a pair, or something that stands for a pair, into a mesh and placements."""
    is_pair = isinstance(target, tuple | list) and len(target) == 2
    return (target[0], target[1]) if is_pair else (target, None)

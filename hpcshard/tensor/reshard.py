"""Moving tensors between layouts."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, TypeVar

from ..device.arrays import overlapping_pairs
from ..device.seam import Array
from ..execute.symbols import Recorded, Symbol, record
from ..layout.dist_attr import DistAttr
from ..layout.layout import Layout, Placements
from ..layout.mesh import ProcessMesh
from ..layout.placements import Replicate, format_placements
from ..layout.values import as_int
from ..plan.reshard_plan import ReshardPlan, given_budget
from ..runtime.tasks import Task
from .dist_tensor import DistTensor, as_tensor
from .handles import launch, move, recover
from .preparation import ALONE, Moving, Ready, call_for_many, label, plan_for, prepare

K = TypeVar("K")
Target = ProcessMesh | DistAttr | ReshardPlan | Layout


def reshard(
    x: DistTensor | Symbol | None,
    mesh: Target,
    placements: Placements | None = None,
    *,
    out: DistTensor | Symbol | Array | None = None,
    device: str | None = None,
    async_op: bool = False,
    max_buffer_bytes: int | None = None,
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

    Returns:
        A new `DistTensor`, or ``out``.
    """
    if type(x) is Symbol or type(out) is Symbol:
        return _record(x, mesh, placements, out, device, async_op, max_buffer_bytes)
    arguments = "reshard", x, mesh, placements, out, device, max_buffer_bytes
    try:
        call, arrays, result = prepare(*arguments)
    except Exception as error:
        again = functools.partial(prepare, *arguments)
        return recover("reshard", {ALONE: (x, mesh, placements)}, again, error, async_op)
    if call is None:
        return Task(result) if async_op else result
    return call.run(arrays, result, async_op)


def reshard_many(
    tensors: Mapping[K, Any],
    targets: Mapping[K, Any],
    *,
    out: Mapping[K, DistTensor] | None = None,
    device: str | None = None,
    async_op: bool = False,
    max_buffer_bytes: int | None = None,
) -> Any:
    """Reshard several tensors in one call, in which small pieces share messages.

    Collective over the ranks of all the meshes. Each target is a ``(mesh, placements)`` pair, a
    `DistAttr`, a `Layout` or a plan. The result is a dict with the keys of ``tensors``.
    """
    if not (isinstance(tensors, Mapping) and isinstance(targets, Mapping)):
        raise TypeError("reshard_many takes a dict of tensors and a dict of their targets")
    if any(type(x) is Symbol for x in tensors.values()):  # a Program merges adjacent calls itself
        options: dict[str, Any] = {"device": device, "max_buffer_bytes": max_buffer_bytes}
        recorded = {
            n: reshard(x, *_split_target(targets[n]), out=(out or {}).get(n), **options)
            for n, x in tensors.items()
        }
        return Task(recorded) if async_op else recorded
    pairs = {name: _split_target(target) for name, target in targets.items()}
    moves = {n: (tensors.get(n, ...), *pairs.get(n, (None, None))) for n in {*tensors, *targets}}

    def prepare_all() -> Ready:
        if odd := (tensors.keys() ^ targets.keys()) | ((out or {}).keys() - tensors.keys()):
            raise ValueError(
                f"tensors, targets and out need the same keys; see {sorted(map(repr, odd))}"
            )
        names = sorted(tensors, key=repr)
        plans = [plan_for(tensors[name], *pairs[name], max_buffer_bytes) for name in names]
        results, arrays = dict.fromkeys(tensors), []
        for name, plan in zip(names, plans, strict=True):
            x = tensors[name]
            y = results[name] = Moving.of(plan, plan._has_default_budget).result(
                x, (out or {}).get(name), device
            )
            arrays += [None if x is None else x.local, y.local]
        if out and any(a % 2 or b % 2 for a, b in overlapping_pairs(arrays)):
            raise ValueError("a tensor in out shares memory with another tensor of the call")
        named = tuple(zip(map(label, names), plans, strict=True))
        call = call_for_many(named, tuple(map(given_budget, plans))) if names else None
        return call, arrays, results

    return launch("reshard_many", moves, prepare_all, async_op)


def unshard_dtensor(x: DistTensor, *, dst: int | None = None) -> Array | None:
    """Return the whole array on the ranks of ``x``'s mesh, or on rank ``dst`` alone.

    Collective over the mesh, and ``dst``. Other ranks get None.
    """
    mesh = as_tensor(x).mesh if dst is None else ProcessMesh([as_int(dst, "dst", least=0)])
    return move("unshard_dtensor", as_tensor(x), mesh, [Replicate()]).local


def _split_target(target: Any) -> tuple[Any, Any]:
    """Turn a pair, or something that stands for a pair, into a mesh and placements."""
    is_pair = isinstance(target, tuple | list) and len(target) == 2
    return (target[0], target[1]) if is_pair else (target, None)


def _record(
    x: Any, mesh: Any, placements: Any, out: Any, device: Any, async_op: bool, budget: int | None
) -> Any:
    if type(x) is not Symbol or device is not None:
        raise TypeError("a recorded reshard takes a Program's value as x, and no device")
    plan = plan_for(x, mesh, placements, budget)
    result = out
    if out is None:
        number = -1 - sum(entry.creates is not None for entry in x.record)
        result = Symbol(x.record, number, f"%{-number}", plan.dst.shape, plan.dtype, plan.dst)
    elif type(out) is Symbol and ((out.layout, out.dtype) != (plan.dst, plan.dtype) or out is x):
        raise ValueError(f"out is {out!r}, but it must be another {plan.dtype} {plan.dst}")
    text = f"reshard({x.name}) to {format_placements(plan.dst.placements)} on {plan.dst.mesh}"
    call = Moving.of(plan, plan._has_default_budget).call("reshard")
    created = result if out is None else None
    record(
        Recorded(
            f"{getattr(result, 'name', '')} = {text}", [x, result], [result], call, creates=created
        )
    )
    return Task(result) if async_op else result

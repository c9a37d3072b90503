"""Moving tensors between layouts."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from ..device.arrays import as_array, overlap, overlapping_pairs
from ..device.seam import Array
from ..device.selection import device_named, device_of, worker_for
from ..execute.call import Call, refuse
from ..layout.dist_attr import DistAttr
from ..layout.dtypes import DTYPES, NAMES, DType
from ..layout.layout import Ints, Layout, Placements, as_target, layout_of
from ..layout.mesh import ProcessMesh
from ..layout.placements import Replicate, format_placements, parse_placements
from ..layout.values import as_int
from ..plan.reshard_plan import ReshardPlan, as_budget, ranks_of, route_of
from ..plan.schedule import Leg
from ..runtime.agreement import ask, object_to
from ..runtime.channel import Channel, channel_among
from ..runtime.tasks import Steps, Task
from ..runtime.world import world
from .dist_tensor import DistTensor, UnknownTensorError, as_tensor, handle, is_known
from .symbols import Recorded, Symbol, record

K = TypeVar("K")
Target = ProcessMesh | DistAttr | ReshardPlan | Layout
Ready = tuple[Call | None, Sequence[Array], Any]
"""A call (None on a rank that takes no part), its arrays, and its result."""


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
        max_buffer_bytes: The most memory to use beyond input and output; 64 MiB by default.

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
        return recover("reshard", {"": (x, mesh, placements)}, again, error, async_op)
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
            n: reshard(x, *split_target(targets[n]), out=(out or {}).get(n), **options)
            for n, x in tensors.items()
        }
        return Task(recorded) if async_op else recorded
    pairs = {name: split_target(target) for name, target in targets.items()}
    moves = {
        repr(n): (tensors.get(n, ...), *pairs.get(n, (None, None))) for n in {*tensors, *targets}
    }

    def prepare_all() -> Ready:
        if odd := (tensors.keys() ^ targets.keys()) | ((out or {}).keys() - tensors.keys()):
            raise ValueError(
                f"tensors, targets and out need the same keys; see {sorted(map(repr, odd))}"
            )
        names = sorted(tensors, key=repr)
        plans = [_plan(tensors[name], *pairs[name], max_buffer_bytes) for name in names]
        results, arrays = dict.fromkeys(tensors), []
        for name, plan in zip(names, plans, strict=True):
            x = tensors[name]
            y = results[name] = _Moving.of(plan).result(x, (out or {}).get(name), device)
            arrays += [None if x is None else x.local, y.local]
        if out and any(a % 2 or b % 2 for a, b in overlapping_pairs(arrays)):
            raise ValueError("a tensor in out shares memory with another tensor of the call")
        call = _call_for_many(tuple(zip(map(repr, names), plans, strict=True))) if names else None
        return call, arrays, results

    return launch("reshard_many", moves, prepare_all, async_op)


def unshard_dtensor(x: DistTensor, *, dst: int | None = None) -> Array | None:
    """Return the whole array on the ranks of ``x``'s mesh, or on rank ``dst`` alone.

    Collective over the mesh, and ``dst``. Other ranks get None.
    """
    mesh = as_tensor(x).mesh if dst is None else ProcessMesh([as_int(dst, "dst", least=0)])
    return move("unshard_dtensor", as_tensor(x), mesh, [Replicate()]).local


def move(operation: str, x: DistTensor, mesh: Target, placements: Placements | None) -> DistTensor:
    """Reshard on behalf of another operation, whose name errors then carry."""
    again = functools.partial(prepare, operation, x, mesh, placements)
    moved: DistTensor = launch(operation, {"": (x, mesh, placements)}, again)
    return moved


def split_target(target: Any) -> tuple[Any, Any]:
    """Turn a pair, or something that stands for a pair, into a mesh and placements."""
    is_pair = isinstance(target, tuple | list) and len(target) == 2
    return (target[0], target[1]) if is_pair else (target, None)


def prepare(
    operation: str,
    x: Any,
    mesh: Any,
    placements: Any,
    out: Any = None,
    device: str | None = None,
    max_buffer_bytes: int | None = None,
) -> Ready:
    """Check this rank's arguments, and make its result."""
    moving = _Moving.of(_plan(x, mesh, placements, max_buffer_bytes))
    result = moving.result(x, out, device)
    return moving.call(operation), (None if x is None else x._local, result._local), result


def launch(
    operation: str, moves: Mapping[str, Any], ready: Callable[[], Ready], async_op: bool = False
) -> Any:
    """Prepare and run a call that moves each ``(tensor, mesh, placements)`` of ``moves``."""
    try:
        call, arrays, result = ready()
    except Exception as error:
        return recover(operation, moves, ready, error, async_op)
    if call is None:
        return Task(result) if async_op else result
    return call.run(arrays, result, async_op)


def recover(
    operation: str,
    moves: Mapping[str, Any],
    ready: Callable[[], Ready],
    error: Exception,
    async_op: bool,
) -> Any:
    """Go on from a failed preparation: learn what is unknown, or fail on all ranks."""
    if any(x is None and not isinstance(target, ReshardPlan) for x, target, _ in moves.values()):
        raise error  # this rank cannot know who else takes part
    ranks = _ranks_of_all([part for triple in moves.values() for part in triple[:2]])
    if isinstance(error, UnknownTensorError):
        channel = channel_among(ranks)
        if not channel.included and "" in moves:
            x, mesh, placements = moves[""]
            result = handle(*_place_of(mesh, placements), x._device)
            return Task(result) if async_op else result
        if channel.included:
            tensors = {name: x for name, (x, _, _) in moves.items() if isinstance(x, DistTensor)}
            return channel.call(operation, _learn(operation, channel, tensors, ready), async_op)
    return refuse(operation, ranks, error, async_op)


class _Moving:
    """What this rank needs to run a plan."""

    def __init__(self, plan: ReshardPlan) -> None:
        self.plan, self.src, self.dst, self.dtype = plan, plan.src, plan.dst, plan.dtype
        self.channel = channel_among(ranks_of(plan))
        self.holds = plan.src.local_shape(self.channel.rank) is not None
        self.shape = plan.dst.local_shape(self.channel.rank)
        self.call = functools.cache(self._prepare)

    @staticmethod
    @functools.lru_cache(maxsize=512)
    def of(plan: ReshardPlan) -> _Moving:
        return _Moving(plan)

    def _prepare(self, operation: str) -> Call | None:
        return _call(operation, self.channel, [("", self.plan)]) if self.channel.included else None

    def result(self, x: DistTensor | None, out: Any, device: str | None) -> DistTensor:
        if x is None and self.holds:
            raise TypeError("x is None, but this rank is in the plan's source mesh")
        if out is None:
            target = x._device if device is None and x is not None else device_named(device)
            local = None if self.shape is None else target.empty(self.shape, self.dtype)
            return DistTensor(local, self.dst, self.dtype, target)
        if type(out) is not DistTensor:
            out = self._wrap(out)
        if out._layout is not self.dst or out._dtype is not self.dtype:
            self._check(out)
        if device is not None and device_named(device) is not out._device:
            raise ValueError(f"out is on {out.device}, but device is {device!r}")
        if out._local is not None:
            as_array(out._local, "out", writable=True)
            if self.holds and overlap(x._local, out._local):  # type: ignore[union-attr]
                raise ValueError("out shares memory with x, but resharding does not work in place")
        result: DistTensor = out
        return result

    def _wrap(self, out: Any) -> DistTensor:
        array, dtype = as_array(out, "out")
        if array.shape != self.shape:
            raise ValueError(f"out has shape {array.shape}, but this rank's part is {self.shape}")
        return DistTensor(array, self.dst, dtype, device_of(array))

    def _check(self, out: DistTensor) -> None:
        if not is_known(out) and self.shape is None:
            return
        if out.layout != self.dst or out.dtype != self.dtype:
            raise ValueError(
                f"out is {out.dtype} {out.layout}, but the result is {self.dtype} {self.dst}"
            )
        out._layout, out._dtype = self.dst, self.dtype  # equal, and next time identical


def _plan(x: Any, mesh: Any, placements: Any, budget: int | None) -> ReshardPlan:
    if type(mesh) is not ReshardPlan:
        if x is None:
            raise TypeError(
                "x is None; outside its mesh pass a handle, such as from zeros, or a plan"
            )
        source = x if type(x) is Symbol else as_tensor(x)
        if source.layout is None:
            raise TypeError(
                f"reshard takes a tensor, but input {source!r} was declared without a Layout"
            )
        is_layout = isinstance(mesh, Layout) and placements is None
        dst = mesh if is_layout else layout_of(source.shape, mesh, placements)
        return _remembered_plan(source.layout, dst, source.dtype, as_budget(budget))
    if placements is not None or budget not in (None, mesh.max_buffer_bytes):
        raise TypeError("a plan has its own placements and max_buffer_bytes")
    if type(x) is DistTensor and x._layout is mesh._src and x._dtype is mesh._dtype:
        return mesh
    if x is None or (
        type(x) is not Symbol and not is_known(as_tensor(x)) and x.mesh == mesh.src.mesh
    ):
        return mesh
    if x.layout != mesh.src or x.dtype != mesh.dtype:
        raise ValueError(f"the plan is for {mesh.dtype} {mesh.src}, but x is {x.dtype} {x.layout}")
    if type(x) is DistTensor:
        x._layout, x._dtype = mesh.src, mesh.dtype  # equal, and next time identical
    return mesh


@functools.lru_cache(maxsize=512)
def _remembered_plan(src: Layout, dst: Layout, dtype: DType, budget: int) -> ReshardPlan:
    return ReshardPlan(src, dst, dtype, max_buffer_bytes=budget)


@functools.lru_cache(maxsize=32)
def _call_for_many(plans: tuple[tuple[str, ReshardPlan], ...]) -> Call | None:
    channel = channel_among(_ranks_of_all([plan for _, plan in plans]))
    return _call("reshard_many", channel, plans) if channel.included else None


def _call(operation: str, channel: Channel, plans: Sequence[tuple[str, ReshardPlan]]) -> Call:
    facts = {"operation": operation, "tensors": ", ".join(name for name, _ in plans)}
    for name, plan in plans:
        of = name and f" of {name}"
        facts |= {
            f"shape{of}": str(plan.src.shape),
            f"dtype{of}": NAMES[plan.dtype],
            f"source mesh{of}": str(plan.src.mesh),
            f"source placements{of}": format_placements(plan.src.placements),
            f"target mesh{of}": str(plan.dst.mesh),
            f"target placements{of}": format_placements(plan.dst.placements),
            f"max_buffer_bytes{of}": str(plan.max_buffer_bytes),
            f"ranks_per_node{of}": str(plan.ranks_per_node),
        }
    routes = {plan: route_of(plan, world().nodes) for plan in {plan for _, plan in plans}}
    legs = [Leg(routes[plan], (2 * k, 2 * k + 1)) for k, (_, plan) in enumerate(plans)]
    return Call(
        facts,
        channel,
        legs,
        min(plan.max_buffer_bytes for _, plan in plans),
        offer=lambda: _offer({name: (plan.src, plan.dtype) for name, plan in plans}),
        # Ranks outside a source may have to learn its shape, which they do in the check.
        checked=world().checks or any(plan.src.mesh.size < channel.size for _, plan in plans),
    )


def _offer(sources: Mapping[str, tuple[Layout, DType]]) -> str:
    return json.dumps(
        {
            name: [layout.shape, format_placements(layout.placements), NAMES[dtype]]
            for name, (layout, dtype) in sources.items()
        }
    )


def _learn(
    operation: str, channel: Channel, tensors: Mapping[str, DistTensor], ready: Callable[[], Ready]
) -> Steps[Any]:
    """Fill in handles from the ranks that know their tensors, then do the call."""
    mine = _offer({name: (x.layout, x.dtype) for name, x in tensors.items() if is_known(x)})
    offers = yield from ask(channel, operation, mine)
    try:
        for offer in offers:
            for name, (shape, placements, dtype) in json.loads(offer).items():
                if name in tensors and not is_known(x := tensors[name]):
                    x._layout = Layout(shape, x.mesh, parse_placements(placements))
                    x._dtype = DTYPES[dtype]
        call, arrays, result = ready()
    except Exception as error:
        yield from object_to(channel, operation, error)
    assert call is not None
    return (yield from call.steps(arrays, result, worker_for(arrays), settled=True))


def _place_of(mesh: Any, placements: Any) -> tuple[ProcessMesh, Placements]:
    return (mesh.mesh, mesh.placements) if isinstance(mesh, Layout) else as_target(mesh, placements)


def _ranks_of_all(things: Sequence[Any]) -> Ints:
    """List the ranks of all the meshes that some arguments name, whether or not they are valid."""
    meshes = set()
    for thing in things:
        if isinstance(thing, ReshardPlan):
            meshes |= {thing.src.mesh, thing.dst.mesh}
        elif isinstance(thing, ProcessMesh):
            meshes.add(thing)
        elif isinstance(thing, DistTensor | DistAttr | Layout):
            meshes.add(thing.mesh)
    return np.unique(np.concatenate([np.empty(0, np.int64), *(m.mesh.ravel() for m in meshes)]))


def _record(
    x: Any, mesh: Any, placements: Any, out: Any, device: Any, async_op: bool, budget: int | None
) -> Any:
    if type(x) is not Symbol or device is not None:
        raise TypeError("a recorded reshard takes a Program's value as x, and no device")
    plan = _plan(x, mesh, placements, budget)
    result = out
    if out is None:
        number = -1 - sum(entry.creates is not None for entry in x.record)
        result = Symbol(x.record, number, f"%{-number}", plan.dst.shape, plan.dtype, plan.dst)
    elif type(out) is Symbol and ((out.layout, out.dtype) != (plan.dst, plan.dtype) or out is x):
        raise ValueError(f"out is {out!r}, but it must be another {plan.dtype} {plan.dst}")
    text = f"reshard({x.name}) to {format_placements(plan.dst.placements)} on {plan.dst.mesh}"
    call = _Moving.of(plan).call("reshard")
    created = result if out is None else None
    record(
        Recorded(
            f"{getattr(result, 'name', '')} = {text}", [x, result], [result], call, creates=created
        )
    )
    return Task(result) if async_op else result

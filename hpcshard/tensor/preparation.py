"""Preparing a reshard on this rank: its plan, its result and its call."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..device.arrays import as_array, overlap
from ..device.seam import Array
from ..device.selection import device_named, device_of
from ..execute.call import Call
from ..execute.symbols import Symbol
from ..layout.dist_attr import DistAttr
from ..layout.dtypes import NAMES, DType
from ..layout.layout import Ints, Layout, layout_of
from ..layout.mesh import ProcessMesh
from ..layout.placements import format_placements
from ..plan.reshard_plan import ReshardPlan, as_budget, given_budget, ranks_of, route_of
from ..plan.schedule import Leg
from ..runtime.channel import Channel, channel_among
from ..runtime.job import current_job
from .dist_tensor import DistTensor, as_tensor, is_known

Ready = tuple[Call | None, Sequence[Array], Any]
"""A call (None on a rank that takes no part), its arrays, and its result."""

ALONE = object()
"""The key of the one tensor of a call that moves no others."""


def label(key: Any) -> str:
    """Name a tensor of a call, in the same way on all ranks."""
    return "" if key is ALONE else repr(key)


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
    plan = plan_for(x, mesh, placements, max_buffer_bytes)
    moving = Moving.of(plan, plan._has_default_budget)
    result = moving.result(x, out, device)
    return moving.call(operation), (None if x is None else x._local, result._local), result


class Moving:
    """What this rank needs to run a plan."""

    def __init__(self, plan: ReshardPlan) -> None:
        self.plan, self.src, self.dst, self.dtype = plan, plan.src, plan.dst, plan.dtype
        self.channel = channel_among(ranks_of(plan))
        self.holds = plan.src.local_shape(self.channel.rank) is not None
        self.shape = plan.dst.local_shape(self.channel.rank)
        self.call = functools.cache(self._prepare)

    @staticmethod
    @functools.lru_cache(maxsize=512)
    def of(plan: ReshardPlan, has_default_budget: bool) -> Moving:
        """Return the remembered preparation of a plan. Equal plans may differ in that one point."""
        return Moving(plan)

    def _prepare(self, operation: str) -> Call | None:
        return _call(operation, self.channel, [("", self.plan)]) if self.channel.included else None

    def result(self, x: DistTensor | None, out: Any, device: str | None) -> DistTensor:
        """Check ``out``, or make a new tensor."""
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


def plan_for(x: Any, mesh: Any, placements: Any, budget: int | None) -> ReshardPlan:
    """Return the plan that a reshard's arguments describe."""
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
        return _remembered_plan(
            source.layout, dst, source.dtype, None if budget is None else as_budget(budget)
        )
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
def _remembered_plan(src: Layout, dst: Layout, dtype: DType, budget: int | None) -> ReshardPlan:
    return ReshardPlan(src, dst, dtype, max_buffer_bytes=budget)


@functools.lru_cache(maxsize=32)
def call_for_many(
    plans: tuple[tuple[str, ReshardPlan], ...], budgets: tuple[int | None, ...]
) -> Call | None:
    """Prepare one call for several named plans; None on a rank that takes no part.

    ``budgets`` tells apart equal plans of which only one has the default.
    """
    channel = channel_among(ranks_of_all([plan for _, plan in plans]))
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
    routes = {plan: route_of(plan, current_job().nodes) for plan in {plan for _, plan in plans}}
    legs = [Leg(routes[plan], (2 * k, 2 * k + 1)) for k, (_, plan) in enumerate(plans)]
    budget = None
    if any(given_budget(plan) for _, plan in plans):
        budget = min(plan.max_buffer_bytes for _, plan in plans)
    return Call(
        facts,
        channel,
        legs,
        budget,
        offer=lambda: offer_of({name: (plan.src, plan.dtype) for name, plan in plans}),
        # Ranks outside a source may have to learn its shape, which they do in the check.
        checked=current_job().checks or any(plan.src.mesh.size < channel.size for _, plan in plans),
    )


def offer_of(sources: Mapping[str, tuple[Layout, DType]]) -> str:
    """Describe source tensors for ranks that hold only handles."""
    return json.dumps(
        {
            name: [layout.shape, format_placements(layout.placements), NAMES[dtype]]
            for name, (layout, dtype) in sources.items()
        }
    )


def ranks_of_all(things: Sequence[Any]) -> Ints:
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

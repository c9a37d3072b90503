"""Preparing a reshard on this rank: its plan, its result and its call."""

from collections.abc import Sequence
from typing import Any

from ..device.arrays import as_array, overlap
from ..device.base import Array
from ..device.selection import device_named, device_of
from ..engine.operation import Operation
from ..engine.request import Request
from ..engine.symbols import Symbol, new_symbol
from ..layout import pytorch
from ..layout.dtypes import NAMES, DType
from ..layout.layout import Layout, layout_of
from ..layout.placements import format_placements
from ..plan.reshard_plan import ReshardPlan, as_budget, given_budget, route_of
from ..plan.stages import TensorRoute
from ..plan.tables import ranks_of
from ..runtime.cache import cached
from ..runtime.group import Group, check_in_job, group_among
from ..runtime.job import current_job
from .dist_tensor import DistTensor, adopted, as_tensor, from_torch, home_of, is_known, lies_as
from .handles import as_tag, offer_of, ranks_of_all

NamedPlans = Sequence[tuple[str, ReshardPlan]]


def reshard_operation(
    name: str,
    x: Any,
    mesh: Any,
    placements: Any,
    out: Any = None,
    device: str | None = None,
    max_buffer_bytes: int | None = None,
    tag: Any = 0,
) -> Operation:
    """Check this rank's arguments, and make its result."""
    user_tag = tag if type(tag) is int and tag >= 0 else as_tag(tag)
    if type(x) is not Symbol and type(out) is not Symbol:
        x = adopted(x)
        prepared = prepared_plan(plan_for(x, mesh, placements, max_buffer_bytes))
        arrays, result = prepared.operands(x, out, device)
        return Operation(prepared.call(name, user_tag), arrays, result, (1,))
    if type(x) is not Symbol or device is not None:
        raise TypeError("a recorded reshard takes a Program's value as x, and no device")
    plan = plan_for(x, mesh, placements, max_buffer_bytes)
    if out is None:
        out = new_symbol(x.recording, plan.dst, plan.dtype)
    elif type(out) is Symbol and ((out.layout, out.dtype) != (plan.dst, plan.dtype) or out is x):
        raise ValueError(f"out is {out!r}, but it must be another {plan.dtype} {plan.dst}")
    return Operation(prepared_plan(plan).call(name, user_tag), (x, out), out, written=[1])


class LocalPlan:
    """What this rank needs to run a plan."""

    def __init__(self, plan: ReshardPlan) -> None:
        self.dst, self._dtype = plan.dst, plan.dtype
        ranks = ranks_of(plan.src, plan.dst)
        check_in_job(int(ranks[-1]))
        self._holds = plan.src.local_shape(current_job().rank) is not None
        self.shape = plan.dst.local_shape(current_job().rank)
        self._plan, self._ranks = plan, ranks

    @cached
    def call(self, name: str, user_tag: int) -> Request | None:
        """Return the request of an operation's name and tag; None on a rank that takes no part."""
        return request_for(name, group_among(self._ranks, user_tag), [("", self._plan)])

    def operands(self, x: Any, out: Any, device: str | None) -> tuple[Sequence[Array], Any]:
        """Return the local input and output, and the result: ``out``, or a new tensor."""
        source = None if x is None else x.local
        if x is None and self._holds:
            raise TypeError("x is None, but this rank is in the plan's source mesh")
        if out is None:
            target = home_of(x) if device is None and x is not None else device_named(device)
            local = None if self.shape is None else target.empty(self.shape, self._dtype)
            return (source, local), DistTensor(local, self.dst, self._dtype, target)
        result = out if type(out) is DistTensor else self._wrap(out)
        fits = lies_as(result, self.dst, self._dtype)
        if not fits and (self.shape is not None or is_known(result)):
            raise ValueError(
                f"out is {result.dtype} {result.layout}, but the result is {self._dtype} {self.dst}"
            )
        if device is not None and device_named(device) is not home_of(result):
            raise ValueError(f"out is on {result.device}, but device is {device!r}")
        if (local := result.local) is not None:
            as_array(local, "out", writable=True)
            if self._holds and overlap(source, local):
                raise ValueError("out shares memory with x, but resharding does not work in place")
        return (source, local), out if out is not result and pytorch.is_dtensor(out) else result

    def _wrap(self, out: Any) -> DistTensor:
        if pytorch.is_dtensor(out):
            return from_torch(out)
        array, dtype = as_array(out, "out")
        if array.shape != self.shape:
            raise ValueError(f"out has shape {array.shape}, but this rank's part is {self.shape}")
        return DistTensor(array, self.dst, dtype, device_of(array))


def prepared_plan(plan: ReshardPlan) -> LocalPlan:
    """Prepare a plan, unless it or an equal one has been prepared."""
    return _remembered_preparation(plan, given_budget(plan))


@cached
def _remembered_preparation(plan: ReshardPlan, budget: int | None) -> LocalPlan:
    """``budget`` tells apart equal plans of which only one has the default."""
    return LocalPlan(plan)


@cached
def call_for_many(
    plans: NamedPlans, budgets: tuple[int | None, ...], user_tag: int
) -> Request | None:
    """Prepare one call for several plans, in the way of `_remembered_preparation`."""
    return request_for("reshard_many", group_among(ranks_of_all(plans), user_tag), plans)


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
        budget = None if budget is None else as_budget(budget)
        return _remembered_plan(source.layout, dst, source.dtype, budget)
    if placements is not None or (budget is not None and budget != mesh.max_buffer_bytes):
        raise TypeError("a plan has its own placements and max_buffer_bytes")
    if x is None or (type(x) is DistTensor and lies_as(x, mesh._src, mesh.dtype)):
        return mesh
    if type(x) is Symbol:
        fits = (x.layout, x.dtype) == (mesh.src, mesh.dtype)
    else:
        fits = lies_as(as_tensor(x), mesh.src, mesh.dtype)
        fits = fits or (not is_known(x) and x.mesh == mesh.src.mesh)
    if not fits:
        raise ValueError(f"the plan is for {mesh.dtype} {mesh.src}, but x is {x.dtype} {x.layout}")
    return mesh


@cached
def _remembered_plan(src: Layout, dst: Layout, dtype: DType, budget: int | None) -> ReshardPlan:
    return ReshardPlan(src, dst, dtype, max_buffer_bytes=budget)


def request_for(
    operation: str, group: Group, plans: NamedPlans, dtypes: Sequence[Sequence[DType]] = ()
) -> Request | None:
    """Make the request of some plans; ``dtypes`` has each one's `TensorRoute.dtypes`."""
    if not group.included:
        return None
    job, distinct = current_job(), {plan for _, plan in plans}
    signature = {"operation": operation, "tensors": ", ".join(name for name, _ in plans)}
    for name, plan in plans:
        of = name and f" of {name}"
        signature |= {
            f"shape{of}": str(plan.src.shape),
            f"dtype{of}": NAMES[plan.dtype],
            f"source mesh{of}": str(plan.src.mesh),
            f"source placements{of}": format_placements(plan.src.placements),
            f"target mesh{of}": str(plan.dst.mesh),
            f"target placements{of}": format_placements(plan.dst.placements),
            f"max_buffer_bytes{of}": str(plan.max_buffer_bytes),
            f"ranks_per_node{of}": str(plan.ranks_per_node),
        }
    route_by_plan = {plan: route_of(plan, job.nodes) for plan in distinct}
    any_given = any(given_budget(plan) for _, plan in plans)
    routes = [
        TensorRoute(route_by_plan[plan], (2 * k, 2 * k + 1), dtypes=dtypes[k] if dtypes else ())
        for k, (_, plan) in enumerate(plans)
    ]
    budget = min(plan.max_buffer_bytes for plan in distinct) if any_given else None

    def offer() -> str:
        return offer_of({name: (plan.src, plan.dtype) for name, plan in plans})

    return Request(
        signature,
        group,
        routes,
        budget,
        offer=offer,
        # Ranks outside a source may have to learn its shape, which they do in the check.
        checked=job.checks or any(plan.src.mesh.size < group.size for plan in distinct),
    )

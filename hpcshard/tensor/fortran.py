"""Block-cyclic reshards between pieces in Fortran order, which is how ScaLAPACK keeps them.

Messages are in C order, so each value would be transposed twice, at several times the cost of
moving it. Where all ranks have Fortran order, they move the transposed tensor instead.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from ..device.seam import Array, Worker
from ..execute.call import Call
from ..layout.layout import Layout, cycles_of, pending_op
from ..layout.placements import Shard, on_axis
from ..plan.reshard_plan import ReshardPlan, route_of
from ..plan.rounds.schedule import Leg
from ..runtime.agreement import Facts, compare_stamps, digest_of, explain, stamp_of
from ..runtime.channel import Channel
from ..runtime.job import current_job
from ..runtime.process.abort import abort_if_others_wait
from ..runtime.tasks import Steps

T = TypeVar("T")

_SMALLEST = 256 << 10  # bytes for each rank; smaller calls may travel with their check
_IN_C_ORDER = 1


def may_gain_by_transposing(plan: ReshardPlan) -> bool:
    """Recognise a large block-cyclic plan without sums, whose order would follow the cuts."""
    src = plan.src
    return (
        bool(cycles_of(src) or cycles_of(plan.dst))
        and len(src.shape) > 1
        and pending_op(src) is None
        and math.prod(src.shape) * plan.dtype.itemsize > _SMALLEST * src.mesh.size
    )


class InEitherOrder(Call):
    """The call of some plans, in whose check the ranks tell each other how their arrays lie."""

    def __init__(
        self,
        facts: Facts,
        channel: Channel,
        legs: Sequence[Leg],
        budget: int | None,
        plans: Sequence[ReshardPlan],
        offer: Callable[[], str],
    ) -> None:
        super().__init__(facts, channel, legs, budget, offer=offer, checked=False)
        self._plans, self._digest = plans, digest_of(facts)

    def steps(self, arrays: Sequence[Array], result: T, worker: Worker, async_op: bool) -> Steps[T]:
        stamp = stamp_of(self._digest, _IN_C_ORDER if any(map(_is_in_c_order, arrays)) else 0)
        while (flags := (yield from self._compare(stamp))) is None:
            yield from explain(self.channel, self.facts, self._offer())
        if flags & _IN_C_ORDER:
            return (yield from super().steps(arrays, result, worker, async_op))
        arrays = [None if array is None else array.T for array in arrays]
        return (yield from self._transposed.steps(arrays, result, worker, async_op))

    def _compare(self, stamp: bytes) -> Steps[int | None]:
        try:
            return (yield from compare_stamps(self.channel, stamp))
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            abort_if_others_wait(f"{self.name} broke off", error)
            raise

    @functools.cached_property
    def _transposed(self) -> Call:
        legs = []
        for leg, plan in zip(self.legs, self._plans, strict=True):
            transposed = plan._between(_reversed(plan.src), _reversed(plan.dst))
            legs.append(leg._replace(route=route_of(transposed, current_job().nodes)))
        budget = self.budget if self.own_budget else None
        return Call(self.facts, self.channel, legs, budget, checked=False)


def _is_in_c_order(array: Array | None) -> bool:
    """Look at strides, not flags: a piece may be part of an array with a larger leading axis."""
    if array is None or min(array.shape[0], array.shape[-1]) < 2:
        return False
    return bool(abs(array.strides[0]) > abs(array.strides[-1]))


def _reversed(layout: Layout) -> Layout:
    last = len(layout.shape) - 1
    placements = [
        on_axis(p, last - p.dim) if isinstance(p, Shard) else p for p in layout.placements
    ]
    return Layout(layout.shape[::-1], layout.mesh, placements)

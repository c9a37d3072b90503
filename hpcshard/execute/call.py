"""Calls: the agreement check, then the rounds."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..device.seam import Array, Worker
from ..device.selection import worker_for
from ..device.views import add_views
from ..plan.cyclic.views import with_views
from ..plan.rounds.schedule import DEFAULT_BUDGET, Leg, Schedule
from ..plan.steps import COLLECTIVES, SHARED, bundle_limit, weight_of
from ..runtime.agreement import (
    FEW,
    ROOM,
    Facts,
    compare_stamps,
    digest_of,
    explain,
    mailbox_of,
    poll,
    stamp_of,
)
from ..runtime.channel import Channel
from ..runtime.job import current_job
from ..runtime.process.abort import abort_if_others_wait
from ..runtime.tasks import Steps, Task
from ..runtime.watch import NOTHING
from ..transport.negotiation import ON_GPU, Negotiator
from ..transport.seam import settle, wait_for_inputs
from ..transport.with_check import WithCheckByMail, WithCheckOnBoard, letter_bytes
from .executor import Executor
from .tracing import Tally, open_traces, tally_for

T = TypeVar("T")

_SHORT_TASK = 1 << 20  # bytes, which take no longer to move than a thread takes to wake


class Procedure(abc.ABC):
    """What the ranks of a channel do in a call, prepared for this rank and for any fitting arrays.

    Args:
        facts: What the ranks must agree on.
    """

    def __init__(self, channel: Channel, facts: Facts) -> None:
        self.name, self.channel, self.facts = facts["operation"], channel, facts

    def run(self, arrays: Sequence[Array], result: T, async_op: bool = False) -> T | Task[T]:
        """Run on arrays, and give back ``result``: at once as a Task, or when it is done."""
        channel = self.channel
        worker = worker_for(arrays, async_op)
        if not channel.is_open:  # which way a call takes depends on what the opening brings
            later: Steps[T] = _later(self.steps, arrays, result, worker, async_op)
            return channel.call(self.name, later, async_op)
        steps = self.steps(arrays, result, worker, async_op)
        if async_op:
            return channel.engine.start(self.name, channel.line, steps)
        return channel.engine.run(self.name, channel.line, steps)

    @abc.abstractmethod
    def steps(self, arrays: Sequence[Array], result: T, worker: Worker, async_op: bool) -> Steps[T]:
        """Do the call. The result of a task is ready on every CUDA stream at the end."""


class Call(Procedure):
    """The usual procedure: the check, the choice of transports, and the rounds of some routes.

    Args:
        budget: The memory that it may use; None is the default of the device that it runs on.
        offer: Gives what ranks that lack some of the facts need to know.
        checked: Whether to check; by default, unless HPCSHARD_CHECK=0.
        unasked: Whether it goes as plain messages, without first asking the peer about its arrays.
        traced: False for a step that prepares another call.
    """

    def __init__(
        self,
        facts: Facts,
        channel: Channel,
        legs: Sequence[Leg],
        budget: int | None = None,
        *,
        offer: Callable[[], str] = str,
        checked: bool | None = None,
        unasked: bool = False,
        traced: bool = True,
    ) -> None:
        super().__init__(channel, facts)
        job, self.legs = current_job(), legs
        self.budget, self.own_budget = budget or DEFAULT_BUDGET, budget is not None
        self._offer, self._unasked, self._traced = offer, unasked, traced
        self._checked = job.checks if checked is None else checked
        self._stamp = stamp_of(digest_of(facts))
        self._any_gpu = job.devices.any_gpu
        legs, self._views = with_views(legs, channel.rank)
        self._negotiator = Negotiator(channel, legs, self.budget, self.own_budget)

    def steps(self, arrays: Sequence[Array], result: T, worker: Worker, async_op: bool) -> Steps[T]:
        if self._views:
            arrays = add_views(arrays, self._views)
        tally = tally_for(self.name, self.channel) if open_traces and self._traced else None
        if not self._negotiates:
            return self._steps(arrays, result, worker, async_op, tally, None)
        steps = functools.partial(self._steps, arrays, result, worker, async_op, tally)
        return _holding(steps, worker.labelled(self.name))

    @property
    def schedule(self) -> Schedule:
        """This rank's rounds for host arrays, without collectives."""
        return self._negotiator.on_host.schedule

    def _steps(
        self,
        arrays: Sequence[Array],
        result: T,
        worker: Worker,
        async_op: bool,
        tally: Tally | None,
        held: contextlib.ExitStack | None,
    ) -> Steps[T]:
        """``held`` has what the transports set aside; it is None if there is nothing to choose."""
        channel, negotiator = self.channel, self._negotiator
        mine = negotiator.flags(arrays, async_op, held) if held else 0
        stamp = stamp_of(self._stamp, mine) if mine else self._stamp
        with_check = None if mine & ON_GPU else self._with_check
        while True:
            try:
                if with_check is not None:
                    flags = yield from with_check.exchange(arrays, stamp)
                elif self._checked:
                    flags = yield from compare_stamps(channel, stamp)
                else:
                    flags = (yield from poll(channel, mine)) if held and not self._unasked else 0
                if flags is not None:
                    done = 0  # rounds
                    if with_check is not None and not flags & ON_GPU:
                        with_check.unpack(arrays)
                        done = 1
                    if done or not held:
                        arrangement = negotiator.on_host
                    elif self._unasked:
                        arrangement = negotiator.without_asking(worker)
                    else:
                        arrangement = yield from negotiator.arrange(flags, worker, held)
                    if async_op:
                        yield from self._leave_to_the_thread(arrangement.schedule, worker)
                    if arrangement.schedule.rounds.count > done:
                        yield from Executor(arrangement, arrays, channel, worker, tally).run(done)
                    if async_op:
                        yield from settle(worker)
                    if tally:
                        if with_check and done:
                            tally.count(with_check.round, all_shared=with_check.shares_memory)
                        tally.finish()
                    return result
            except (Exception, KeyboardInterrupt, SystemExit) as error:
                # Peers are in the middle of the same messages, and cannot be told to stop.
                abort_if_others_wait(f"{self.name} broke off", error)
                raise
            yield from explain(channel, self.facts, self._offer())

    def _leave_to_the_thread(self, schedule: Schedule, worker: Worker) -> Steps[None]:
        """A rank whose peers are ahead never waits, and would do a whole task in its start."""
        if self.channel.engine.background and schedule.rounds.moved_bytes > _SHORT_TASK:
            yield NOTHING
        yield from wait_for_inputs(worker)

    @functools.cached_property
    def _negotiates(self) -> bool:
        return self._any_gpu or (
            self._negotiator.wants_collectives_on_host and not self._with_check
        )

    @functools.cached_property
    def _with_check(self) -> WithCheckOnBoard | WithCheckByMail | None:
        channel, negotiator = self.channel, self._negotiator
        by_mail = channel.size <= FEW and negotiator.preference != SHARED
        if not self._checked or not (channel.board or by_mail):
            return None
        if negotiator.wants_collectives_on_host:  # which are slower only for the smallest calls
            weight = sum(weight_of(stage) for leg in self.legs for stage in leg.route.stages)
            if negotiator.preference == COLLECTIVES or weight > bundle_limit(self.budget):
                return None
        opening = self.schedule.opening_bytes
        if opening is None or opening > (letter_bytes(channel) if channel.board else ROOM):
            return None
        first = next(iter(self.schedule.rounds))
        if channel.board:
            return WithCheckOnBoard(first, channel, channel.board)
        return WithCheckByMail(first, mailbox_of(channel))


def _later(steps: Callable[..., Steps[T]], *args: Any) -> Steps[T]:
    return (yield from steps(*args))


def _holding(steps: Callable[[contextlib.ExitStack], Steps[T]], label: Any) -> Steps[T]:
    with label, contextlib.ExitStack() as held:
        return (yield from steps(held))

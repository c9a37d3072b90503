"""Calls: the agreement check, then the rounds."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from ..device.host import HOST
from ..device.seam import Array, Worker
from ..device.selection import worker_for
from ..plan.schedule import DEFAULT_BUDGET, Leg
from ..plan.steps import COLLECTIVES, SHARED, Schedule, bundle_limit, weight_of
from ..runtime.abort import abort_if_others_wait
from ..runtime.agreement import (
    FEW,
    ROOM,
    Facts,
    compare_stamps,
    digest_of,
    explain,
    mailbox_of,
    object_to,
    poll,
    stamp_of,
)
from ..runtime.channel import Channel, channel_among
from ..runtime.job import current_job
from ..runtime.tasks import Steps, Task
from ..transport.negotiation import ON_GPU, Arrangement, Negotiator
from ..transport.seam import settle
from ..transport.with_check import WithCheck
from .executor import Executor
from .tracing import Tally, open_traces, tally_for

T = TypeVar("T")

_BREAKS = Exception, KeyboardInterrupt, SystemExit


class Call:
    """A communicating call, prepared for this rank and for any arrays of the right shapes.

    Args:
        facts: What the ranks must agree on.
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
        job = current_job()
        self.name = facts["operation"]
        self.facts, self.channel, self.legs = facts, channel, legs
        self.budget, self.own_budget = budget or DEFAULT_BUDGET, budget is not None
        self._offer, self._unasked, self._traced = offer, unasked, traced
        self._checked = job.checks if checked is None else checked
        self._stamp = stamp_of(digest_of(facts))
        self._any_gpu = job.devices.any_gpu
        self._negotiator = Negotiator(channel, legs, self.budget, self.own_budget)

    def run(self, arrays: Sequence[Array], result: T, async_op: bool = False) -> T | Task[T]:
        """Run on arrays, and give back ``result``: at once as a Task, or when it is done."""
        channel = self.channel
        steps = self.steps(arrays, result, worker_for(arrays), async_op)
        if async_op:
            return channel.engine.start(self.name, channel.line, steps)
        return channel.engine.run(self.name, channel.line, steps)

    def steps(
        self, arrays: Sequence[Array], result: T, worker: Worker, async_op: bool = False
    ) -> Steps[T]:
        """Do the call. The result of a task is ready on every CUDA stream at the end."""
        if open_traces and self._traced:
            tally, is_own = tally_for(self.name, self.channel)
            steps = self._negotiated(arrays, result, worker, async_op, tally)
            return _then(steps, tally.finish) if is_own else steps
        if self._negotiates:
            return self._negotiated(arrays, result, worker, async_op, None)
        return self._on_host(arrays, result)

    @property
    def schedule(self) -> Schedule:
        """This rank's rounds for host arrays, without collectives."""
        return self._negotiator.on_host.schedule

    def _on_host(self, arrays: Sequence[Array], result: T) -> Steps[T]:
        """Do a call about which there is nothing to negotiate. Small ones count microseconds."""
        with_check, arrangement = self._with_check, self._negotiator.on_host
        while True:
            try:
                if with_check is not None:
                    with_check.pack(arrays)
                    flags = yield from with_check.mailbox.exchange(self._stamp, with_check.letters)
                elif self._checked:
                    flags = yield from compare_stamps(self.channel, self._stamp)
                else:
                    flags = 0
                if flags is not None:
                    first = 0
                    if with_check is not None:
                        with_check.unpack(arrays)
                        first = 1
                    if len(arrangement.schedule.rounds) > first:
                        yield from Executor(arrangement, arrays, self.channel, HOST, None).run(
                            first
                        )
                    return result
            except _BREAKS as error:
                self._broke_off(error)
                raise
            yield from explain(self.channel, self.facts, self._offer())

    def _negotiated(
        self,
        arrays: Sequence[Array],
        result: T,
        worker: Worker,
        async_op: bool,
        tally: Tally | None,
    ) -> Steps[T]:
        while True:
            try:
                with worker.labelled(self.name), contextlib.ExitStack() as cleanup:
                    arrangement, first = yield from self._open(arrays, worker, async_op, cleanup)
                    if arrangement is not None:
                        if first and tally:
                            tally.count(arrangement.schedule.rounds[0])
                        if len(arrangement.schedule.rounds) > first:
                            executor = Executor(arrangement, arrays, self.channel, worker, tally)
                            yield from executor.run(first)
                        if async_op:
                            yield from settle(worker)
                        break
            except _BREAKS as error:
                self._broke_off(error)
                raise
            yield from explain(self.channel, self.facts, self._offer())
        if arrangement.warning:
            warnings.warn(
                "hpcshard cannot use CUDA IPC, so GPU arrays go as messages within a node too: "
                + arrangement.warning,
                RuntimeWarning,
                stacklevel=1,
            )
        return result

    def _open(
        self, arrays: Sequence[Array], worker: Worker, async_op: bool, cleanup: contextlib.ExitStack
    ) -> Steps[tuple[Arrangement | None, int]]:
        """Check and negotiate. Return the arrangement, if ranks agree, and its next round."""
        negotiator = self._negotiator
        if self._unasked:
            return negotiator.without_asking(worker), 0
        mine = negotiator.flags(arrays, async_op, cleanup) if self._negotiates else 0
        stamp, with_check = stamp_of(self._stamp, mine), None if mine & ON_GPU else self._with_check
        if with_check is not None:
            with_check.pack(arrays)
            flags = yield from with_check.mailbox.exchange(stamp, with_check.letters)
        elif self._checked:
            flags = yield from compare_stamps(self.channel, stamp)
        else:
            flags = (yield from poll(self.channel, mine)) if self._negotiates else 0
        if flags is None:
            return None, 0
        if with_check is not None and not flags & ON_GPU:
            with_check.unpack(arrays)
            return negotiator.on_host, 1
        if not self._negotiates:
            return negotiator.on_host, 0
        return (yield from negotiator.arrange(flags, worker, cleanup)), 0

    def _broke_off(self, error: BaseException) -> None:
        """Peers are in the middle of the same messages, and cannot be told to stop."""
        abort_if_others_wait(f"{self.name} broke off", error)

    @functools.cached_property
    def _negotiates(self) -> bool:
        return self._any_gpu or (
            self._negotiator.wants_collectives_on_host and not self._with_check
        )

    @functools.cached_property
    def _with_check(self) -> WithCheck | None:
        negotiator = self._negotiator
        if not self._checked or self.channel.size > FEW or negotiator.preference == SHARED:
            return None
        if negotiator.wants_collectives_on_host:  # which are slower only for the smallest calls
            weight = sum(weight_of(stage) for leg in self.legs for stage in leg.route.stages)
            if negotiator.preference == COLLECTIVES or weight > bundle_limit(self.budget):
                return None
        opening = self.schedule.opening_bytes
        if opening is None or opening > ROOM:
            return None
        return WithCheck(self.schedule.rounds[0], mailbox_of(self.channel))


def _then(steps: Steps[T], action: Callable[[], None]) -> Steps[T]:
    result = yield from steps
    action()
    return result


def refuse(
    operation: str, ranks: ArrayLike | Channel, error: Exception, async_op: bool = False
) -> Any:
    """Fail a call for which this rank's arguments are bad, on all the ranks that take part."""
    try:
        channel = ranks if isinstance(ranks, Channel) else channel_among(ranks)
    except (ValueError, IndexError):  # no ranks, or some that the job lacks: all can see that
        raise error from None
    if not channel.included or not current_job().checks:
        raise error
    return channel.call(operation, object_to(channel, operation, error), async_op)


@contextlib.contextmanager
def together(operation: str, ranks: ArrayLike | Channel) -> Iterator[None]:
    """Turn an error in the block into one on all ranks. A check among them must come next."""
    try:
        yield
    except Exception as error:
        refuse(operation, ranks, error)

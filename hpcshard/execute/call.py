"""Calls: the agreement check, then the rounds."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from ..device.seam import Array, Worker
from ..device.selection import worker_for
from ..plan.schedule import DEFAULT_BUDGET, DEVICE_PIECE, HOST_PIECE, Leg, schedule_of
from ..plan.steps import Schedule
from ..runtime.abort import abort_if_others_wait
from ..runtime.agreement import (
    FEW,
    ROOM,
    Facts,
    compare,
    digest_of,
    explain,
    mailbox_of,
    object_to,
)
from ..runtime.channel import Channel, channel_among
from ..runtime.job import current_job
from ..runtime.tasks import Steps, Task
from .executor import Executor, settle
from .ride import Ride

T = TypeVar("T")


class Call:
    """A communicating call, prepared for this rank and for any arrays of the right shapes.

    Args:
        facts: What the ranks must agree on.
        offer: Gives what ranks that lack some of the facts need to know.
        checked: Whether to check; by default, unless HPCSHARD_CHECK=0.
    """

    def __init__(
        self,
        facts: Facts,
        channel: Channel,
        legs: Sequence[Leg],
        budget: int = DEFAULT_BUDGET,
        *,
        offer: Callable[[], str] = str,
        checked: bool | None = None,
    ) -> None:
        self.name = facts["operation"]
        self.facts, self.channel, self.legs, self.budget = facts, channel, legs, budget
        self._offer = offer
        self._checked = current_job().checks if checked is None else checked
        self._digest = digest_of(facts)

    def run(self, arrays: Sequence[Array], result: T, async_op: bool = False) -> T | Task[T]:
        """Run on arrays, and give back ``result``: at once as a Task, or when it is done."""
        channel = self.channel
        steps = self.steps(arrays, result, worker_for(arrays), async_op)
        if async_op:
            return channel.engine.start(self.name, channel.line, steps)
        return channel.engine.run(self.name, channel.line, steps)

    def steps(
        self, arrays: Sequence[Array], result: T, worker: Worker, settled: bool = False
    ) -> Steps[T]:
        """Do the call. If ``settled``, the result is ready on every CUDA stream at the end."""
        ride = self._ride
        while True:
            try:
                if ride is None:
                    agreed = not self._checked or (yield from compare(self.channel, self._digest))
                else:
                    ride.pack(arrays)
                    agreed = yield from ride.mailbox.exchange(self._digest, ride.letters)
                    if agreed:
                        ride.unpack(arrays)
                if agreed:
                    first = 0 if ride is None else 1
                    if len(self.schedule.rounds) > first:
                        yield from Executor(self.schedule, arrays, self.channel, worker).run(first)
                    if settled:
                        yield from settle(worker)
                    return result
            except (Exception, KeyboardInterrupt, SystemExit) as error:
                # Peers are in the middle of the same messages, and cannot be told to stop.
                abort_if_others_wait(f"{self.name} broke off", error)
                raise
            yield from explain(self.channel, self.facts, self._offer())

    @functools.cached_property
    def schedule(self) -> Schedule:
        """This rank's rounds."""
        piece = DEVICE_PIECE if current_job().devices.any_gpu else HOST_PIECE
        return schedule_of(self.legs, self.channel.rank, self.channel.size, self.budget, piece)

    @functools.cached_property
    def _ride(self) -> Ride | None:
        opening = self.schedule.opening_bytes
        if opening is None or opening > ROOM or self.channel.size > FEW:
            return None
        if current_job().devices.any_gpu or not self._checked:
            return None
        return Ride(self.schedule.rounds[0], mailbox_of(self.channel))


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

"""Calls: what the ranks of a group do together, and the one way to repeat that quickly."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ..device.base import Array, Worker
from ..device.selection import worker_for
from ..runtime.agreement import raise_mismatch
from ..runtime.group import Group
from ..runtime.hashes import Signature
from ..runtime.process.abort import aborting
from ..runtime.scheduler import QueueName
from ..runtime.tasks import Steps, Task
from .tracing import open_traces

T = TypeVar("T")

Check = Steps[int | None]
"""Compares the ranks' hashes. It gives the flags of all, or None if the hashes differ."""

Again = Callable[[Sequence[Array]], bool]
"""Does a call on some arrays, in one call into the core; or else returns False."""

_Rest = Callable[[Sequence[Array], Check], Steps[None]]


class Call(abc.ABC):
    """What the ranks of a group do in a call, prepared for this rank and for any fitting arrays.

    Args:
        signature: What the ranks must agree on.
    """

    again: Again | None = None
    """Does the call as it was last done."""

    _repeated: Any = None

    def __init__(self, group: Group, signature: Signature) -> None:
        self.name, self.group, self.signature = signature["operation"], group, signature

    def run(self, arrays: Sequence[Array], result: T, async_op: bool = False) -> T | Task[T]:
        """Run on arrays, and give back ``result``: at once as a Task, or when it is done."""
        group, again = self.group, self.again
        if again and not (async_op or group.scheduler.monitor.forked) and again(arrays):
            return result
        steps = self.steps(arrays, result, worker_for(arrays, async_op), async_op)
        return group.call(self.name, steps, async_op)

    @abc.abstractmethod
    def steps(self, arrays: Sequence[Array], result: T, worker: Worker, async_op: bool) -> Steps[T]:
        """Do the call. The result of a task is ready on every CUDA stream at the end."""

    def resumed(self, arrays: Sequence[Array], check: Check) -> Steps[None]:
        """Do the rest of a call whose check `again` has begun."""
        raise NotImplementedError

    def offer(self) -> str:
        """Return what ranks that lack some of the signature need to know."""
        return ""

    def agreed_flags(self, check: Callable[[], Check], first: Check | None = None) -> Steps[int]:
        """Return the flags of all ranks once they pass a check, or else raise on all of them."""
        while True:
            with aborting(self.name):
                flags, first = (yield from first or check()), None
            if flags is not None:
                return flags
            yield from raise_mismatch(self.group, self.signature, self.offer())

    def repeat_with(self, table: Any, call_hash: bytes) -> None:
        """Set `again`, given a table that has done the whole call."""
        if table is not self._repeated:
            self.again = repeating(self.name, self.group, table, call_hash, self.resumed)
            self._repeated = table


def repeating(name: str, group: Group, table: Any, call_hash: bytes, rest: _Rest) -> Again:
    """Make the `Call.again` of a table that does a whole call. ``rest`` is as `Call.resumed`."""
    scheduler, repeat = group.scheduler, table.repeat
    queues, unfinished = scheduler.queues, scheduler.unfinished
    caller = _Repetition(name, group.queue_name, group, table, call_hash, rest)

    def again(arrays: Sequence[Array]) -> bool:
        if open_traces or (queues and not scheduler.may_skip_queue(caller.queue_name)):
            return False
        try:
            is_done: bool | None = repeat(arrays, caller, unfinished)
            if is_done is None:
                scheduler.wait_for_unfinished(arrays)
                return True
        except BaseException:
            scheduler.withdraw_unfinished(arrays)
            raise
        return is_done

    return again


@dataclass(slots=True)
class _Repetition:
    """What the scheduler needs to go on where the core has left a repeated call."""

    name: str
    queue_name: QueueName
    group: Group
    table: Any
    call_hash: bytes
    rest: _Rest

    def resumed(self, arrays: Sequence[Array], status: int) -> Steps[None]:
        segment = self.group.whole_segment
        assert segment is not None
        return self.rest(arrays, segment.run(self.table, arrays, self.call_hash, status))

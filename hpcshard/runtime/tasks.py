"""Tasks, and what they wait for.

A communicating call is a generator that yields whenever MPI is not done yet. No call waits
inside MPI for a rank that may not come, so one wait can advance every task, run signal handlers
and notice a dead peer.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Generator, Mapping, Sequence
from datetime import timedelta
from itertools import compress
from numbers import Real
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, cast

from .call_names import USERS_NAMES
from .clock import running_time

if TYPE_CHECKING:
    from .scheduler import QueueName, Scheduler

T = TypeVar("T")

Waiting = tuple[Sequence[Any], Sequence[int]]
"""MPI requests that are under way, and the peer of each; or one request, and all its peers."""

NOTHING: Waiting = (), ()
"""What a call yields while it waits for no other rank."""

Steps = Generator[Waiting, None, T]

let_others_run = ctypes.CDLL(None).sched_yield  # unlike os.sched_yield, it gives up the GIL


class Begun(NamedTuple):
    """A wait for peers that are known to be in the same call. It is no place to leave the call."""

    requests: Sequence[Any]
    peers: Sequence[int]


def begun(steps: Steps[T]) -> Steps[T]:
    """Mark all the waits of some steps as `Begun`."""
    last = marked = NOTHING
    try:
        while True:
            if (waiting := next(steps)) is not last:
                last, marked = waiting, Begun(*waiting)
            yield marked
    except StopIteration as stop:
        return cast(T, stop.value)


class Task(Generic[T]):
    """A call that may still be under way. Until it is done, leave its arrays alone.

    Its methods are not collective: each rank asks when it likes. If it fails, `wait` and
    `is_completed` raise its error. An error that neither has raised is printed at exit, and fails
    the job.

    >>> lowest = np.array([5 + hs.get_rank()])
    >>> task = hs.all_reduce(lowest, "min", async_op=True)
    >>> task.wait()
    >>> lowest
    array([5])
    """

    __slots__ = (
        "_after_interrupt",
        "_error",
        "_late",
        "_may_be_skipped",
        "_name",
        "_queue_name",
        "_result",
        "_scheduler",
        "_since",
        "_steps",
        "_users_names",
        "_waiting",
        "_withdrawn",
    )

    def __init__(self, result: T | None = None) -> None:
        self._steps: Steps[T] | None = None
        self._result = result
        self._error: Exception | None = None
        self._scheduler: Scheduler
        self._name: str
        self._users_names: Mapping[str, str]
        self._queue_name: QueueName
        self._waiting: Waiting
        self._since: float | None
        """When it was first seen to be stuck in that wait."""
        self._late: Sequence[int]
        """The peers that it was then waiting for, when it last looked."""
        self._after_interrupt: bool
        self._may_be_skipped: bool
        """Whether Ctrl-C has come since its start, and so may have kept a peer from starting it."""
        self._withdrawn = False

    def wait(self, timeout: float | timedelta | None = None) -> T:
        """Advance all tasks until this one is done; return its result, or raise its error.

        Not collective, but the other ranks have to start the call.

        Args:
            timeout: Seconds, or a timedelta, after which it raises TimeoutError. The task then
                goes on, and can be waited for again.

        >>> mesh = hs.create_mesh({"x": -1})
        >>> x = hs.shard_tensor(np.arange(4), mesh, [hs.Shard(0)])
        >>> hs.reshard(x, mesh, [hs.Replicate()], async_op=True).wait(timeout=60).local
        array([0, 1, 2, 3])
        """
        deadline = None if timeout is None else running_time() + _seconds(timeout)
        if not self._finish(deadline):
            raise TimeoutError(
                f"{self._name} has not ended within {_seconds(timeout):g} s, and is still under way"
            )
        if self._error is not None:
            raise self._take_error()
        return cast(T, self._result)

    def is_completed(self) -> bool:
        """Advance all tasks as far as they go without waiting; tell whether this one is done.

        Not collective. If it has failed, raise its error.

        >>> task = hs.barrier(async_op=True)
        >>> while not task.is_completed():
        ...     pass  # other work
        """
        is_done = self._test()
        if is_done and self._error is not None:
            raise self._take_error()
        return is_done

    def _test(self) -> bool:
        """Tell whether it has ended, well or badly, after what progress needs no waiting."""
        if self._steps is not None:
            self._scheduler.test(self)
        return self._steps is None

    def _finish(self, deadline: float | None) -> bool:
        """Wait for its end, or until `running_time` passes a deadline; tell whether it ended."""
        if self._steps is not None:
            self._scheduler.finish(self, deadline)
        return self._steps is None

    def _fail(self, error: Exception) -> None:
        """Keep the error, which fails the job at exit unless it is taken."""
        self._error = error
        if not self._withdrawn:  # else its caller has had an exception, and has no task to ask
            self._scheduler.failures[self] = (
                f"an asynchronous {self._name} failed, and was never waited for: {error}"
            )

    def _take_error(self) -> Exception:
        """Return the error of a failed task, which then counts as reported."""
        assert self._error is not None
        self._scheduler.failures.pop(self, None)
        return self._error

    def _step(self) -> bool:
        """Run until the next wait; tell whether the task is done."""
        assert self._steps is not None
        # While it is stuck its own code does not run, so that a signal's exception cannot end it.
        # All are asked, since a named message moves only then.
        if self._since:
            requests, peers = self._waiting
            pending = [not request.Get_status() for request in requests]
            if any(pending):
                self._late = peers if len(requests) == 1 else list(compress(peers, pending))
                return False
            self._late = ()
        outer = USERS_NAMES.set(self._users_names)
        try:
            waiting = next(self._steps)
        except StopIteration as stop:
            self._result = stop.value
        except Exception as error:
            self._fail(error)
        else:
            if waiting is not self._waiting:
                self._waiting, self._since = waiting, None
                self._scheduler._moves += 1
            return False
        finally:
            USERS_NAMES.reset(outer)
        self._steps = None
        return True


def _seconds(timeout: Any) -> float:
    if isinstance(timeout, timedelta):
        return timeout.total_seconds()
    if not isinstance(timeout, Real) or math.isnan(timeout):
        raise TypeError(f"timeout must be a number of seconds or a timedelta, not {timeout!r}")
    return float(timeout)

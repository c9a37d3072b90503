"""Tasks, and the loop that advances them.

A communicating call is a generator that yields whenever MPI is not done yet. No call waits
inside MPI for a rank that may not come, so one wait can advance every task, run signal handlers
and notice a dead peer.
"""

from __future__ import annotations

import ctypes
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from datetime import timedelta
from numbers import Real
from typing import Any, Generic, Protocol, TypeVar, cast

from .monitor import NOTHING, PeerMonitor, QueueName, Waiting

T = TypeVar("T")
Steps = Generator[Waiting, None, T]

_POLLS_BEFORE_YIELD = 20  # after that, a wait lets others have the core
_SPIN_FOR = 0.02  # seconds; a rank that has been stuck so long naps between polls
_SPIN_IN_BACKGROUND = 3e-4
_NAP, _LONGEST_NAP = 2e-5, 1e-3
_LOOK_EVERY = 0.05
_AT_BARRIER, _BESIDE_OTHERS = 5e-4, 5e-6  # seconds for which the core waits before it returns
_LINGER = 1.0  # seconds for which an idle thread sleeps before it ends

_let_others_run = ctypes.CDLL(None).sched_yield  # unlike os.sched_yield, it gives up the GIL


class Task(Generic[T]):
    """A call that may still be under way. Until it is done, leave its arrays alone.

    If it fails, `wait` and `is_completed` raise its error. An error that neither has raised is
    printed at exit, and fails the job.
    """

    __slots__ = (
        "_error",
        "_name",
        "_queue_name",
        "_result",
        "_scheduler",
        "_since",
        "_steps",
        "_waiting",
        "_withdrawn",
    )

    def __init__(self, result: T | None = None) -> None:
        self._steps: Steps[T] | None = None
        self._result = result
        self._error: Exception | None = None
        self._scheduler: Scheduler
        self._name: str
        self._queue_name: QueueName
        self._waiting: Waiting
        self._since: float | None
        self._withdrawn = False

    def wait(self, timeout: float | timedelta | None = None) -> T:
        """Advance all tasks until this one is done; return its result, or raise its error.

        Args:
            timeout: Seconds, or a timedelta, after which it raises TimeoutError. The task then
                goes on, and can be waited for again.
        """
        deadline = None if timeout is None else time.monotonic() + _seconds(timeout)
        if not self._finish(deadline):
            raise TimeoutError(
                f"{self._name} has not ended within {_seconds(timeout):g} s, and is still under way"
            )
        if self._error is not None:
            raise self._take_error()
        return cast(T, self._result)

    def is_completed(self) -> bool:
        """Advance all tasks as far as they go without waiting; tell whether this one is done.

        If it has failed, raise its error.
        """
        is_done = self._test()
        if is_done and self._error is not None:
            raise self._take_error()
        return is_done

    def _test(self) -> bool:
        """Tell whether it has ended, well or badly, after what progress needs no waiting."""
        if self._steps is not None:
            self._scheduler._poll(self, timed=False)
            _let_others_run()
        return self._steps is None

    def _finish(self, deadline: float | None) -> bool:
        """Wait for its end, or until `time.monotonic` passes a deadline; tell whether it ended."""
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
        if self._since and False in [request.Get_status() for request in self._waiting[0]]:
            return False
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
        self._steps = None
        return True


def _seconds(timeout: Any) -> float:
    if isinstance(timeout, timedelta):
        return timeout.total_seconds()
    if not isinstance(timeout, Real) or math.isnan(timeout):
        raise TypeError(f"timeout must be a number of seconds or a timedelta, not {timeout!r}")
    return float(timeout)


class _Queue(deque[Task[Any]]):
    """The tasks of one group. Whichever thread holds the lock advances them."""

    def __init__(self) -> None:
        super().__init__()
        self.lock = threading.RLock()


class _Roles(threading.local):
    """What the current thread is doing."""

    in_background = False
    is_waiting = False
    awaited: tuple[QueueName, ...] = ()


class Resumable(Protocol):
    """A call that begins outside the scheduler."""

    @property
    def name(self) -> str: ...

    @property
    def queue_name(self) -> QueueName: ...

    def resumed(self, arrays: Any, status: int) -> Steps[None]:
        """Do the rest of it."""


class Scheduler:
    """Runs tasks: those of one queue in the order of their start, and the queues side by side.

    Threads that wait advance them. With ``background``, a thread of its own does so while none
    waits.
    """

    def __init__(self, monitor: PeerMonitor, *, background: bool, shares_cores: bool) -> None:
        self.monitor = monitor
        self._first_polls = range(1 if shares_cores else _POLLS_BEFORE_YIELD)
        self.background, self.shares_cores = background, shares_cores
        self.prepare_thread: Callable[[], None] = lambda: None
        """What a new thread has to do before it advances tasks."""
        self.queues: dict[QueueName, _Queue] = {}
        self.awaited: list[QueueName] = []
        """The queues on which a thread is waiting, and so cannot leave before their first task."""
        self.failures: dict[Task[Any], str] = {}
        """Failed tasks whose errors nobody has seen. They must not pass for a successful job."""
        self.unfinished: list[tuple[Resumable, Any, int]] = []
        """Repeated calls that the core has had to leave, with their arrays and their status."""
        self._resumed: dict[int, Task[None]] = {}  # by the id of the arrays
        self._lock = threading.RLock()  # for the set of queues, the thread and the monitor
        self._thread: threading.Thread | None = None
        self._wanted = threading.Event()
        self._roles = _Roles()
        self._next_look = 0.0
        self._moves = 0  # how often any task has got further

    def start(self, name: str, queue_name: QueueName, steps: Steps[T]) -> Task[T]:
        """Queue a call and take its first steps, without blocking."""
        task = self._queued(name, queue_name, steps)
        if task._steps is not None:
            self._wake_thread()
        return task

    def run(self, name: str, queue_name: QueueName, steps: Steps[T]) -> T:
        """Start a call and wait for it."""
        if self.may_skip_queue(queue_name) and not (self.unfinished or self.monitor.forked):
            try:
                for _ in self._first_polls:
                    next(steps)
            except StopIteration as stop:
                result: T = stop.value
                return result
        task = self._queued(name, queue_name, steps)
        try:
            return task.wait()
        except BaseException:
            self._withdraw(task)
            raise

    def may_skip_queue(self, queue_name: QueueName) -> bool:
        """Tell whether a short call needs no Task: none is before it, or needs it to go on."""
        return not self.queues or (self.background and queue_name not in self.queues)

    def queue_unfinished(self) -> None:
        """Make tasks of the `unfinished` calls, so that no other call overtakes them."""
        with self._lock:
            while self.unfinished:
                call, arrays, status = self.unfinished[0]
                steps = call.resumed(arrays, status)
                self._resumed[id(arrays)] = self._appended(call.name, call.queue_name, steps)
                del self.unfinished[0]

    def wait_for_unfinished(self, arrays: Any) -> None:
        """Wait for the repeated call on these arrays."""
        self.queue_unfinished()
        self._resumed[id(arrays)].wait()
        del self._resumed[id(arrays)]

    def withdraw_unfinished(self, arrays: Any) -> None:
        """Note that the caller of a repeated call has had an exception."""
        self.queue_unfinished()
        if task := self._resumed.pop(id(arrays), None):
            self._withdraw(task)

    def patience(self) -> tuple[float, bool]:
        """Return the seconds for which the core may wait at a barrier, and whether it sleeps."""
        roles = self._roles
        if not roles.is_waiting:
            return 0.0, False
        return _AT_BARRIER if len(self.queues) < 2 else _BESIDE_OTHERS, roles.in_background

    def serve_in_background(self) -> None:
        """Prepare this thread to work beside the user's, to whom it leaves the core as it waits."""
        self._roles.in_background = True
        self.prepare_thread()

    def is_withdrawn(self, queue_name: QueueName) -> bool:
        """Tell whether the caller of a queue's first task has been interrupted, and has gone on."""
        queue = self.queues.get(queue_name)
        return bool(queue and queue[0]._withdrawn)

    def advance(self, but: QueueName | None = None) -> None:
        """Take every task as far as it goes without waiting, unless a thread is seeing to it.

        A signal handler also sees to the waits that it has interrupted, ``but`` for one queue.
        """
        self.monitor.refuse_in_child()
        for queue_name, queue in self.queues.copy().items():
            is_interrupted = queue_name != but and queue_name in self._roles.awaited
            if queue_name not in self.awaited or is_interrupted:
                self._advance(queue_name, queue, blocking=False)

    def _poll(self, task: Task[Any], *, timed: bool) -> None:
        """Advance every task, and now and then make sure that ``task`` can still finish."""
        self.advance(task._queue_name)
        queue = self.queues.get(task._queue_name)
        if queue is not None and task._queue_name in self.awaited:
            self._advance(task._queue_name, queue, blocking=timed)
        if task._steps is None or queue is None:
            return
        self.monitor.keep_mpi_going()
        now = time.monotonic()
        if now > self._next_look:
            try:  # as in _advance
                if queue.lock.acquire(blocking=False):
                    self._look_into(queue, now, timed)
            finally:
                try:  # noqa: SIM105
                    queue.lock.release()
                except RuntimeError:
                    pass

    def finish(self, task: Task[Any], deadline: float | None) -> None:
        """Poll until ``task`` is done, or until a deadline."""
        if deadline is not None:  # not as awaited: that lets the peers block, relying on this wait
            self._poll_until(task, deadline)
            return
        outer = self._roles.awaited
        try:
            self.awaited.append(task._queue_name)
            self._roles.awaited = *outer, task._queue_name
            self._poll_until(task, math.inf)
        finally:
            self._roles.awaited = outer
            self.awaited.remove(task._queue_name)
        if self.queues:
            self._wake_thread()

    def stop_thread(self) -> None:
        """From now on, advance tasks only in waits."""
        with self._lock:
            self.background, thread = False, self._thread
        self._wanted.set()
        if thread is not None:
            thread.join()

    def _queued(self, name: str, queue_name: QueueName, steps: Steps[T]) -> Task[T]:
        self.monitor.refuse_in_child()
        with self._lock:
            self.queue_unfinished()
            task = self._appended(name, queue_name, steps)
            queue = self.queues[queue_name]
        if len(queue) == 1:
            self._advance(queue_name, queue, blocking=False)
        return task

    def _appended(self, name: str, queue_name: QueueName, steps: Steps[T]) -> Task[T]:
        task: Task[T] = Task()
        task._scheduler, task._name, task._queue_name, task._steps = self, name, queue_name, steps
        task._waiting, task._since = NOTHING, None
        self.queues.setdefault(queue_name, _Queue()).append(task)
        return task

    def _withdraw(self, task: Task[Any]) -> None:
        """After an exception such as Ctrl-C the task stays queued, to keep in step."""
        task._withdrawn = True
        self.failures.pop(task, None)

    def _poll_until(self, task: Task[Any], deadline: float) -> None:
        was_waiting, self._roles.is_waiting = self._roles.is_waiting, True
        try:
            self._poll(task, timed=True)
            moves, since = -1, 0.0
            while task._steps is not None and (now := time.monotonic()) < deadline:
                if self._moves != moves:
                    moves, since = self._moves, now
                self._pause(now - since)
                self._poll(task, timed=True)
        finally:
            self._roles.is_waiting = was_waiting

    def _advance(self, queue_name: QueueName, queue: _Queue, *, blocking: bool) -> None:
        try:  # Ctrl-C can strike as acquire returns, and before any Python function's first line
            if not queue.lock.acquire(blocking):
                return
            while queue and queue[0]._step():
                queue.popleft()
                self._moves += 1
        finally:
            try:  # noqa: SIM105
                queue.lock.release()
            except RuntimeError:  # another thread has it
                pass
        if not queue:
            with self._lock:
                if not queue and self.queues.get(queue_name) is queue:
                    del self.queues[queue_name]

    def _look_into(self, queue: _Queue, now: float, timed: bool) -> None:
        with self._lock:
            self._next_look = now + _LOOK_EVERY
            if queue:
                head = queue[0]
                head._since = head._since or now
                stuck = now - head._since
                self.monitor.look_into(
                    head._name, head._queue_name[:3], head._waiting, stuck, timed=timed
                )

    def _pause(self, stuck: float) -> None:
        """Pass the time between two polls, when nothing has got further for so many seconds."""
        in_background = self._roles.in_background
        if stuck < (_SPIN_IN_BACKGROUND if in_background else _SPIN_FOR):
            _let_others_run()
        else:
            time.sleep(min(stuck / 8, _LONGEST_NAP) if in_background else _NAP)

    def _wake_thread(self) -> None:
        with self._lock:
            if not self.background:
                return
            self._wanted.set()
            if self._thread is None:
                thread = threading.Thread(target=self._serve, name="hpcshard tasks", daemon=True)
                try:
                    thread.start()
                except RuntimeError:  # at a limit of threads, or as Python exits
                    return
                self._thread = thread

    def _serve(self) -> None:
        self.serve_in_background()
        self._roles.is_waiting = True
        while True:
            self._wanted.clear()
            moves, since = -1, 0.0
            while self.background and self.queues and not self.awaited:
                self.advance()
                self.monitor.keep_mpi_going()
                if self._moves != moves:
                    moves, since = self._moves, time.monotonic()
                self._pause(time.monotonic() - since)
            if self.background:
                self._wanted.wait(_LINGER)
            with self._lock:
                if not (self.background and (self._wanted.is_set() or self.queues)):
                    self._thread = None
                    return

"""The scheduler: the one loop that advances tasks, and the one wait."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

from .call_names import USERS_NAMES, users_name
from .caller import users_line
from .clock import running_time
from .deadlocks import State
from .monitor import PeerMonitor, Wait
from .process.interrupts import INTERRUPTS, handles_interrupt
from .ranks import to_runs
from .tasks import NOTHING, Begun, Steps, Task, let_others_run

T = TypeVar("T")

QueueName = tuple[str, int]
"""A name that all ranks of a group know, and a number where this rank has several of that name."""

_POLLS_BEFORE_YIELD = 20  # after that, a wait lets others have the core
_SPIN_FOR = 0.02  # seconds; a rank that has been stuck so long naps between polls
_SPIN_IN_BACKGROUND = 3e-4
_NAP, _LONGEST_NAP = 2e-5, 1e-3
_FIRST_LOOK, _LOOK_EVERY = 0.005, 0.05
_AT_BARRIER, _BESIDE_OTHERS = 5e-4, 5e-6  # seconds for which the core waits before it returns
_LINGER = 1.0  # seconds for which an idle thread sleeps before it ends


class _Queue(deque[Task[Any]]):
    """The tasks of one group. Whichever thread holds the lock advances them."""

    def __init__(self) -> None:
        super().__init__()
        self.lock = threading.RLock()
        self.next_look = 0.0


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
        self._blocked: list[int] = []  # the threads that cannot make another call meanwhile
        self._moves = 0  # how often any task has got further

    def start(self, name: str, queue_name: QueueName, steps: Steps[T]) -> Task[T]:
        """Queue a call and take its first steps, without blocking."""
        with INTERRUPTS:
            task = self._queued(name, queue_name, steps)
            if task._steps is not None:
                self._wake_thread()
        return task

    def run(self, name: str, queue_name: QueueName, steps: Steps[T]) -> T:
        """Start a call and wait for it."""
        with INTERRUPTS:
            if self.queues and handles_interrupt():
                for task in self._tasks():
                    task._may_be_skipped = True
            if self.may_skip_queue(queue_name) and not (self.unfinished or self.monitor.forked):
                try:
                    for _ in self._first_polls:
                        next(steps)
                except StopIteration as stop:
                    result: T = stop.value
                    return result
            return self._wait_or_withdraw(self._queued(name, queue_name, steps))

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
        with INTERRUPTS:
            self.queue_unfinished()
            self._wait_or_withdraw(self._resumed.pop(id(arrays)))

    def withdraw_unfinished(self, arrays: Any) -> None:
        """Follow up an exception that came just as the core had left a repeated call."""
        with INTERRUPTS:
            has_begun = any(same is arrays and status > 1 for _, same, status in self.unfinished)
            self.queue_unfinished()
            if task := self._resumed.pop(id(arrays), None):
                self._withdraw(task)
                self.finish(task, None) if has_begun else self._wake_thread()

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
        """Tell whether the caller of a queue's first task has been interrupted."""
        queue = self.queues.get(queue_name)
        is_own = not queue or (len(queue) == 1 and queue_name in self._roles.awaited)
        return bool(queue and queue[0]._withdrawn) or (is_own and INTERRUPTS.is_due())

    def is_after_interrupt(self, queue_name: QueueName) -> bool:
        """Tell whether a queue's first call was made in the handler of a KeyboardInterrupt."""
        queue = self.queues.get(queue_name)
        return queue[0]._after_interrupt if queue else handles_interrupt()

    def withdraw_first(self, queue_name: QueueName) -> None:
        """Give up a queue's first task, if it has one. Its error then does not fail the job."""
        if queue := self.queues.get(queue_name):
            self._withdraw(queue[0])

    @contextlib.contextmanager
    def blocked(self) -> Iterator[None]:
        """Note that this thread waits, without a deadline, for a thread that makes calls."""
        self._blocked.append(threading.get_ident())
        try:
            yield
        finally:
            self._blocked.remove(threading.get_ident())

    def test(self, task: Task[Any], *, timed: bool = False) -> None:
        """Advance all tasks without waiting, and make sure that one of them can still finish."""
        with INTERRUPTS:
            self._poll(task, waits=False, timed=timed)
        let_others_run()

    def tasks_to_finish(self) -> list[Task[Any]]:
        """List the tasks for which a rank that exits has to wait."""
        return [
            task
            for task in self._tasks()
            if type(task._waiting) is Begun or not (task._withdrawn or task._may_be_skipped)
        ]

    def answer_on_exit(self, busy: list[QueueName]) -> None:
        """Tell waiting peers that this rank has exited, but not for queues that it still serves."""
        with self._lock:
            self.monitor.answer_on_exit({name for name, _ in busy})

    def look_into(self, wait: Wait, *, timed: bool) -> None:
        """Have the monitor report or end a wait that takes long."""
        with self._lock:
            self.monitor.look_into(wait, self._state, timed=timed)

    def advance(self, but: QueueName | None = None) -> None:
        """Take every task as far as it goes without waiting, unless a thread is seeing to it.

        A signal handler also sees to the waits that it has interrupted, ``but`` for one queue.
        """
        self.monitor.refuse_in_child()
        for queue_name, queue in self.queues.copy().items():
            is_interrupted = queue_name != but and queue_name in self._roles.awaited
            if queue_name not in self.awaited or is_interrupted:
                self._advance(queue_name, queue, blocking=False)

    def finish(self, task: Task[Any], deadline: float | None, *, withdraws: bool = False) -> None:
        """Poll until a task is done, or until a deadline.

        Args:
            withdraws: Whether the caller has no handle of it, and so gives it up on an exception.
        """
        roles, outer = self._roles, (self._roles.awaited, self._roles.is_waiting)
        with INTERRUPTS:
            try:
                roles.is_waiting = True
                if deadline is None:  # that lets the peers block, relying on this wait
                    self.awaited.append(task._queue_name)
                    self._blocked.append(threading.get_ident())
                    roles.awaited = *roles.awaited, task._queue_name
                self._poll_until(task, math.inf if deadline is None else deadline)
            except BaseException:
                if withdraws:
                    self._withdraw(task)
                raise
            finally:
                roles.awaited, roles.is_waiting = outer
                if deadline is None:
                    self._blocked.remove(threading.get_ident())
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

    def _tasks(self) -> list[Task[Any]]:
        return [task for queue in self.queues.copy().values() for task in list(queue)]

    def _appended(self, name: str, queue_name: QueueName, steps: Steps[T]) -> Task[T]:
        task: Task[T] = Task()
        task._scheduler, task._queue_name, task._steps = self, queue_name, steps
        task._name, task._users_names = users_name(name), USERS_NAMES.get()
        task._waiting, task._since, task._late = NOTHING, None, ()
        task._after_interrupt, task._may_be_skipped = handles_interrupt(), False
        self.queues.setdefault(queue_name, _Queue()).append(task)
        return task

    def _withdraw(self, task: Task[Any]) -> None:
        """After an exception such as Ctrl-C the task stays queued, to keep in step."""
        task._withdrawn = True
        self.failures.pop(task, None)

    def _wait_or_withdraw(self, task: Task[T]) -> T:
        if task._steps is not None:
            self.finish(task, None, withdraws=True)
        return task.wait()

    def _poll_until(self, task: Task[Any], deadline: float) -> None:
        moves, since = -1, 0.0
        self._poll(task, waits=True, timed=True)
        while task._steps is not None and (now := running_time()) < deadline:
            if self._moves != moves:
                moves, since = self._moves, now
            self._pause(now - since)
            self._poll(task, waits=True, timed=True)

    def _poll(self, task: Task[Any], *, waits: bool, timed: bool) -> None:
        """Advance every task, and now and then make sure that ``task`` can still finish."""
        self.advance(task._queue_name)
        queue = self.queues.get(task._queue_name)
        if queue is not None and task._queue_name in self.awaited:
            self._advance(task._queue_name, queue, blocking=waits)
        if task._steps is None or queue is None:
            return
        self.monitor.keep_mpi_going()
        now = running_time()
        queue.next_look = queue.next_look or now + _FIRST_LOOK
        for first in list(queue)[:1] if now > queue.next_look else ():
            queue.next_look, first._since = now + _LOOK_EVERY, first._since or now
            late, has_begun = first._late, type(first._waiting) is Begun
            call = task._name if first._withdrawn else first._name
            self.look_into(
                Wait(call, task._queue_name[0], first._since or now, late, has_begun), timed=timed
            )
            if late and waits and not has_begun:
                INTERRUPTS.raise_if_due()

    def _advance(self, queue_name: QueueName, queue: _Queue, *, blocking: bool) -> None:
        try:  # a signal's exception can come as acquire returns, or as any Python function begins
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

    def _state(self) -> State:
        firsts = [task for queue in self.queues.copy().values() for task in list(queue)[:1]]
        names = [task._queue_name[0] for task in firsts]
        free = [
            thread
            for thread in threading.enumerate()
            if thread.is_alive() and thread.ident not in self._blocked
            # Of our own threads, only those of saves start calls.
            if thread.name == "hpcshard save" or not thread.name.startswith("hpcshard ")
        ]
        return State(
            progress=self._moves,
            calls={name: task._name for name, task in zip(names, firsts, strict=True)},
            # Of two communicators with the same ranks, others cannot tell which is meant.
            late={
                name: to_runs(task._late)
                for name, task in zip(names, firsts, strict=True)
                if type(task._waiting) is not Begun and names.count(name) == 1
            },
            awaited=[name for name, _ in self.awaited[:]],
            is_blocked=not free,
            has_exited=self.monitor.has_exited,
            line=users_line(),
        )

    def _pause(self, stuck: float) -> None:
        """Pass the time between two polls, when nothing has got further for so many seconds."""
        in_background = self._roles.in_background
        if stuck < (_SPIN_IN_BACKGROUND if in_background else _SPIN_FOR):
            let_others_run()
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
            moves, since, next_look = -1, 0.0, 0.0
            while self.background and self.queues and not self.awaited:
                self.advance()
                self.monitor.keep_mpi_going()
                now = running_time()
                if self._moves != moves:
                    moves, since, next_look = self._moves, now, now + _LOOK_EVERY
                elif now > next_look:  # or a survey would take this rank for absent
                    next_look = now + _LOOK_EVERY
                    with self._lock:
                        self.monitor.answer(self._state)
                self._pause(now - since)
            if self.background:
                self._wanted.wait(_LINGER)
            with self._lock:
                if not (self.background and (self._wanted.is_set() or self.queues)):
                    self._thread = None
                    return

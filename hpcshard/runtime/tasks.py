"""Tasks, and the loop that advances them.

A communicating call is a generator that yields whenever MPI is not done yet. No call waits
inside MPI for a rank that may not come, so one wait can advance every task, run signal handlers
and notice a dead peer.
"""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Generator
from typing import Any, Generic, TypeVar, cast

from .watch import NOTHING, Line, Waiting, Watch

T = TypeVar("T")
Steps = Generator[Waiting, None, T]

_POLLS_BEFORE_YIELD = 20  # after that, ranks that share a core let each other run
_SPIN_FOR = 0.02  # seconds; a rank that has been stuck so long naps between polls
_NAP = 2e-5
_LOOK_EVERY = 0.05


class Task(Generic[T]):
    """A call that may still be under way. Until it is done, leave its arrays alone."""

    __slots__ = (
        "_engine",
        "_error",
        "_line",
        "_name",
        "_result",
        "_since",
        "_steps",
        "_waiting",
        "_withdrawn",
    )

    def __init__(self, result: T | None = None) -> None:
        self._steps: Steps[T] | None = None
        self._result = result
        self._error: Exception | None = None
        self._engine: Engine
        self._name: str
        self._line: Line
        self._waiting: Waiting
        self._since: float | None
        self._withdrawn = False

    def wait(self) -> T:
        """Advance all tasks until this one is done; return its result, or raise its error."""
        if self._steps is not None:
            self._engine.finish(self)
        if self._error is not None:
            raise self._error
        return cast(T, self._result)

    def is_completed(self) -> bool:
        """Advance all tasks as far as they go without waiting; tell whether this one is done."""
        if self._steps is not None:
            self._engine.poll(self, timed=False)
            os.sched_yield()
        return self._steps is None

    def _step(self) -> bool:
        """Run until the next wait; tell whether the task is done."""
        assert self._steps is not None
        # While it is stuck its own code does not run, so that a signal's exception cannot end it.
        if self._since and not all(request.Get_status() for request in self._waiting[0]):
            return False
        try:
            waiting = next(self._steps)
        except StopIteration as stop:
            self._result = stop.value
        except Exception as error:
            self._error = error
        else:
            if waiting is not self._waiting:
                self._waiting, self._since = waiting, None
                self._engine._moves += 1
            return False
        self._steps = None
        return True


class Engine:
    """Runs tasks: those on one line in the order of their start, and the lines side by side.

    The job's engine serves the user's calls. Each background save has one of its own, which
    sleeps between polls and leaves the core to the user's work.
    """

    def __init__(self, watch: Watch, *, background: bool = False) -> None:
        watch.refuse_in_child()
        self._watch = watch
        self.background = background
        self.queues: dict[Line, deque[Task[Any]]] = {}
        self.awaited: list[Line] = []
        """The lines on which a thread is waiting, and so cannot leave before their first task."""
        self._lock = threading.RLock()
        self._next_look = 0.0
        self._moves = 0  # how often any task has got further

    def start(self, name: str, line: Line, steps: Steps[T]) -> Task[T]:
        """Queue a call and take its first steps, without blocking."""
        self._watch.refuse_in_child()
        task: Task[T] = Task()
        task._engine, task._name, task._line, task._steps = self, name, line, steps
        task._waiting, task._since = NOTHING, None
        with self._lock:
            queue = self.queues.setdefault(line, deque())
            queue.append(task)
            if len(queue) == 1:
                self._advance(line)
        return task

    def run(self, name: str, line: Line, steps: Steps[T]) -> T:
        """Start a call and wait for it."""
        if not self.queues and not self._watch.forked:  # then a short call needs no Task
            try:
                for _ in range(_POLLS_BEFORE_YIELD):
                    next(steps)
            except StopIteration as stop:
                result: T = stop.value
                return result
        task = self.start(name, line, steps)
        try:
            return task.wait()
        except BaseException:  # such as Ctrl-C; the task stays queued, to keep in step
            task._withdrawn = True
            raise

    def is_withdrawn(self, line: Line) -> bool:
        """Tell whether the caller of a line's first task has been interrupted, and has gone on."""
        queue = self.queues.get(line)
        return bool(queue and queue[0]._withdrawn)

    def advance(self) -> None:
        """Take every task as far as it goes without waiting."""
        self._watch.refuse_in_child()
        with self._lock:
            for line in list(self.queues):
                self._advance(line)

    def poll(self, task: Task[Any], *, timed: bool) -> None:
        """Advance every task, and now and then make sure that ``task`` can still finish."""
        self.advance()
        now = time.monotonic()
        if task._steps is not None and now > self._next_look:
            self._next_look = now + _LOOK_EVERY
            with self._lock:
                if queue := self.queues.get(task._line):
                    head = queue[0]
                    head._since = head._since or now
                    stuck = now - head._since
                    self._watch.look_into(
                        head._name, head._line[:3], head._waiting, stuck, timed=timed
                    )

    def finish(self, task: Task[Any]) -> None:
        """Poll until ``task`` is done."""
        self.awaited.append(task._line)
        try:
            self._poll_until_done(task)
        finally:
            self.awaited.remove(task._line)

    def _poll_until_done(self, task: Task[Any]) -> None:
        moves, since = -1, 0.0
        while True:
            self.poll(task, timed=True)
            if task._steps is None:
                return
            if self._moves != moves:
                moves, since = self._moves, time.monotonic()
            if self.background or time.monotonic() > since + _SPIN_FOR:
                time.sleep(_NAP)
            else:
                os.sched_yield()

    def _advance(self, line: Line) -> None:
        queue = self.queues[line]
        while queue and queue[0]._step():
            queue.popleft()
        if not queue:
            del self.queues[line]

"""Saves that go on in a thread, and so commit whether or not the caller ever waits.

The thread is there because the disk blocks. Its calls are tasks like any other.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Callable

from ..runtime.clock import running_time
from ..runtime.group import SAVES, Group, group_among
from ..runtime.job import Job, current_job
from ..runtime.process.hooks import python_is_exiting
from ..runtime.process.interrupts import INTERRUPTS
from ..runtime.tasks import Task

Work = Callable[[Group, threading.Event], None]
"""A save. It sets the event once its file is created, and only the data are left to write."""

_PATIENCE = 2.0  # seconds


class BackgroundTask(Task[None]):
    """Work among the ranks of ``group``, on a group of its own, after earlier such work.

    It is done only if ``opening``, the ranks' check on ``group`` itself, passes.
    """

    def __init__(self, group: Group, opening: Task[bool], work: Work) -> None:
        super().__init__()
        job = self._job = current_job()
        self._scheduler, self._name, self.group_key = job.scheduler, "save", group.key
        self._process, self._writing = os.getpid(), threading.Event()
        self._overdue = running_time() + _PATIENCE
        self._earlier = job.last_saves.get(group.queue_name[0])
        own = background_group(group)
        self._thread = threading.Thread(
            target=self._run, args=(opening, work, own), name="hpcshard save"
        )
        job.last_saves[group.queue_name[0]] = self
        job.saves[self] = own.queue_name
        self._thread.start()

    def join(self, deadline: float | None = None) -> None:
        """Wait without raising. A forked child has nothing to wait for."""
        scheduler = self._scheduler
        with scheduler.blocked() if deadline is None else contextlib.nullcontext():
            while self._is_ours() and not self._test():
                if (left := math.inf if deadline is None else deadline - running_time()) <= 0:
                    return
                INTERRUPTS.raise_if_due()
                is_needed = scheduler.queues.keys() - scheduler.awaited and not scheduler.background
                self._thread.join(min(left, 1e-4 if is_needed else 0.1))

    def wait_until_writing(self) -> None:
        """Wait for the file's creation; but briefly, as other ranks may be waiting for this one."""
        while self._is_ours() and not self._test() and running_time() < self._overdue:
            if self._writing.wait(1e-4):
                return

    def report(self) -> None:
        """Wait, and raise the error unless it has been raised before."""
        self.join()
        if self._is_ours() and self in self._scheduler.failures:
            raise self.take_error()

    def take_error(self) -> Exception:
        """Return the error of a failed save, which then counts as reported."""
        return self._take_error()

    @INTERRUPTS
    def _test(self) -> bool:
        self._check_process()
        self._scheduler.advance()
        return not self._thread.is_alive()

    def _finish(self, deadline: float | None) -> bool:
        self._check_process()
        self.join(deadline)
        return not self._thread.is_alive()

    def _is_ours(self) -> bool:
        return os.getpid() == self._process

    def _check_process(self) -> None:
        if not self._is_ours():
            raise RuntimeError(
                f"this save goes on in process {self._process}, so its forked child cannot wait "
                "for it; wait before the fork"
            )

    def _run(self, opening: Task[bool], work: Work, group: Group) -> None:
        try:
            try:
                self._scheduler.serve_in_background()
                opening.wait()
            finally:  # whoever has joined the last save has then joined them all
                if self._earlier is not None:
                    with self._scheduler.blocked():
                        self._earlier._thread.join()
                    self._earlier = None
            work(group, self._writing)
        except Exception as error:
            self._fail(error)
        finally:
            del self._job.saves[self]


def background_group(group: Group) -> Group:
    """Return the second group among the same ranks, which asynchronous saves take."""
    return group_among(group.members, SAVES)


def can_use_a_thread() -> bool:
    """Tell whether MPI allows a thread, and Python will wait for it: not so in exit handlers."""
    return current_job().threads and not python_is_exiting()


def saves_under_way(group: Group) -> list[BackgroundTask]:
    """Return a group's unfinished saves, oldest first."""
    return [task for task in list(current_job().saves) if task.group_key == group.key]


def unreported_failures(group: Group) -> list[BackgroundTask]:
    """Return a group's failed saves whose error this rank has not raised, oldest first."""
    tasks = list(current_job().scheduler.failures)
    return [t for t in tasks if isinstance(t, BackgroundTask) and t.group_key == group.key]


def finish_background_work() -> None:
    """Wait for this rank's asynchronous saves, so that files are seen in the order of the calls."""
    for task in list(Job.current.last_saves.values()) if Job.current else ():
        task.join()

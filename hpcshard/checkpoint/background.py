"""Saves that go on in a thread, and so commit whether or not the caller ever waits.

The thread is there because the disk blocks. Its calls are tasks like any other.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Callable, Sequence

import numpy as np

from ..runtime.clock import running_time
from ..runtime.group import SAVES, Group, group_among
from ..runtime.job import Job, current_job
from ..runtime.process.hooks import python_is_exiting
from ..runtime.process.interrupts import INTERRUPTS
from ..runtime.tasks import Task
from ..storage.file_set import FileSet

Work = Callable[[Group, threading.Event], None]
"""A save. It sets the event once its file is created, and only the data are left to write."""

_PATIENCE = 2.0  # seconds
_MOST_PENDING = 2  # saves of one group, each with its snapshot


class BackgroundTask(Task[None]):
    """Work among the ranks of ``group``, on a group of its own, after earlier such work.

    It is done only if ``opening``, the ranks' check on ``group`` itself, passes.

    Args:
        files: What it changes; None if this rank's arguments are bad.
        after: Other groups' saves that have to end first.
    """

    def __init__(
        self,
        group: Group,
        opening: Task[bool],
        work: Work,
        files: FileSet | None,
        after: Sequence[BackgroundTask],
    ) -> None:
        super().__init__()
        job = self._job = current_job()
        self._scheduler, self._name, self.group_key = job.scheduler, "save", group.key
        self._process, self._writing = os.getpid(), threading.Event()
        self._overdue = running_time() + _PATIENCE
        self.files, self._members, own = files, group.members, background_group(group)
        self._earlier = [t for t, queue in job.saves.copy().items() if queue == own.queue_name]
        # Ranks may start two groups' saves in different orders, so one common rank decides.
        self._earlier += [
            t for t in after if np.intersect1d(t._members, group.members)[0] == job.rank
        ]
        self._thread = threading.Thread(
            target=self._run, args=(opening, work, own), name="hpcshard save"
        )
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
                with self._scheduler.blocked():
                    while self._earlier:
                        self._earlier.pop()._thread.join()
            work(group, self._writing)
        except Exception as error:
            self._withdrawn = opening._withdrawn  # the others have skipped it after Ctrl-C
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
    return [task for task in _all_saves() if task.group_key == group.key]


def unreported_failures(group: Group) -> list[BackgroundTask]:
    """Return a group's failed saves whose error this rank has not raised, oldest first."""
    tasks = list(current_job().scheduler.failures)
    return [t for t in tasks if isinstance(t, BackgroundTask) and t.group_key == group.key]


def wait_for_room(group: Group) -> None:
    """Wait until a group may take another snapshot, so that a slow disk does not fill the memory.

    Other groups' saves do not count, since their other ranks may be waiting for this call.
    """
    for task in saves_under_way(group)[: 1 - _MOST_PENDING]:
        task.join()


def other_saves_of(files: FileSet, group: Group | None) -> list[BackgroundTask]:
    """Return the unfinished saves that change any of some files, except those of ``group``."""
    others = [t for t in _all_saves() if group is None or t.group_key != group.key]
    return [task for task in others if task.files and task.files.overlaps(files)]


def finish_saves(files: FileSet, group: Group | None = None) -> None:
    """Wait for the saves of some files, so that these are seen in the order of the calls.

    A collective call also waits for all saves of its ``group``, which the other ranks have to start
    before they make it. Any further save may be one that they start only afterwards.
    """
    for task in (*(saves_under_way(group) if group else ()), *other_saves_of(files, group)):
        task.join()


def _all_saves() -> list[BackgroundTask]:
    return list(Job.current.saves) if Job.current else []

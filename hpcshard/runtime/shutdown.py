"""Leaving the job: finish what was started, and make sure that nobody waits for this rank."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
from typing import Any

from .cache import CACHE
from .clock import running_time
from .job import Job
from .monitor import AT_EXIT, Wait
from .process import hooks
from .process.abort import abort, flush_output, shared_world
from .process.forks import end_without_mpi

_GRACE = 3.0  # seconds that a failing rank gives the others to exit as well
_GRACE_TO_RESUME = 120.0  # after status 75, "try again": an abort would cost the job its requeue


def arrange_leaving(job: Job) -> None:
    """Make this rank's failure end the job, and have the job stop with Python or with MPI."""
    handler = _ExitHandler(job)
    job.at_stop.callback(handler.withdraw)


class _ExitHandler:
    """What a job has installed in its process, and the way out of it."""

    def __init__(self, job: Job) -> None:
        self._job, self._status, self._active = job, hooks.ExitStatus(), True
        self._ended: Any = None  # a request that is done when the program has ended on all ranks
        self._hooks = contextlib.ExitStack()
        # MPI deletes COMM_SELF's attributes first thing in Finalize.
        self._key = job.mpi.COMM_SELF.Create_keyval(delete_fn=lambda *_: self._leave())
        job.mpi.COMM_SELF.Set_attr(self._key, True)
        self._hooks.callback(atexit.unregister, atexit.register(self._at_exit))
        if hooks.python_is_exiting():
            hooks.AfterExitHandlers(self._at_exit)
        self._shared = shared_world() is not None
        if self._shared:
            self._hooks.enter_context(hooks.aborting_on_exceptions())
            self._hooks.enter_context(self._status.watching())
            hooks.before_threads_are_joined(self._at_end_of_program)
        os.register_at_fork(after_in_child=self._in_child)

    def withdraw(self) -> None:
        """Remove the hooks. Those that Python cannot remove do nothing from now on."""
        self._active = False
        self._hooks.close()

    def _in_child(self) -> None:
        if self._active:  # else the job has stopped, or this is a grandchild and inherits it all
            self.withdraw()
            self._job.monitor.forked = self._shared  # a lone process has nobody to confuse
            CACHE.clear()  # its repeated calls would go straight to the parent's shared memory
            end_without_mpi()

    def _at_end_of_program(self) -> None:
        """Keep a failure from waiting behind threads that may never end."""
        if not self._active:
            return
        started, self._ended = running_time(), self._job.monitor.comm.Ibarrier()
        while self._status.get() and _other_threads_live() and not self._ended.Test():
            self._abort_if_failed(running_time() - started)
            time.sleep(1e-3)

    def _at_exit(self) -> None:
        if self._active:
            self._job.mpi.COMM_SELF.Delete_attr(self._key)

    def _leave(self) -> None:
        """Serve unfinished tasks, then stay until every rank is on its way out."""
        job, started = self._job, running_time()
        scheduler, monitor, barrier = job.scheduler, job.monitor, None
        flush_output()
        scheduler.stop_thread()
        scheduler.queue_unfinished()
        monitor.has_exited = True
        if self._ended is None:
            self._ended = monitor.comm.Ibarrier()
        while barrier is None or not job.mpi.Request.Testall([self._ended, barrier]):
            scheduler.advance()
            needed = scheduler.tasks_to_finish()
            for task in needed[:1]:
                scheduler.test(task, timed=True)
            scheduler.answer_on_exit([*scheduler.queues.copy(), *job.saves.copy().values()])
            if barrier is None and not needed and not job.saves:
                barrier, wait = (
                    monitor.comm.Ibarrier(),
                    Wait("its exit", AT_EXIT, running_time(), ()),
                )
            if barrier is not None:
                scheduler.look_into(wait, timed=True)
            self._abort_if_failed(running_time() - started)
            if not needed:
                time.sleep(1e-3)
        scheduler.answer_on_exit([])
        for reason in scheduler.failures.values():
            abort(reason)
        job.stop(for_good=False)

    def _abort_if_failed(self, waited: float) -> None:
        status = self._status.get() if self._shared else 0
        if status and waited > (_GRACE_TO_RESUME if status == os.EX_TEMPFAIL else _GRACE):
            abort(f"it exited with status {status}", status)


def _other_threads_live() -> bool:
    return any(not t.daemon and t is not threading.main_thread() for t in threading.enumerate())

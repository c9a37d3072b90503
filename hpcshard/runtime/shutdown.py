"""Leaving the job: finish what was started, and make sure that nobody waits for this rank."""

import atexit
import time

from . import abort
from .job import Job

_GRACE = 3.0  # seconds that a failing rank gives the others to exit as well


def arrange_leaving(job: Job) -> None:
    """Have the job stop when Python exits, or when the user finalizes MPI."""
    abort.install_hooks(job.at_stop)
    # MPI deletes COMM_SELF's attributes first thing in Finalize.
    own = job.mpi.COMM_SELF
    key = own.Create_keyval(delete_fn=lambda *_: _leave(job))
    own.Set_attr(key, True)
    job.at_stop.callback(atexit.unregister, atexit.register(lambda: own.Delete_attr(key)))


def _leave(job: Job) -> None:
    """Serve unfinished tasks, then stay until every rank is on its way out."""
    deadline, queues = time.monotonic() + _GRACE, job.engine.queues
    barrier = None
    while barrier is None or not barrier.Test():
        for queue in list(queues.values()):
            if queue:
                queue[0].is_completed()
        job.watch.answer_on_exit({line[:3] for line in [*queues, *list(job.saves.values())]})
        if barrier is None and not queues and not job.saves:
            barrier = job.watch.comm.Ibarrier()
        if time.monotonic() > deadline:
            abort.abort_if_exit_is_a_failure()
        if not queues:
            time.sleep(1e-3)
    job.watch.answer_on_exit(())
    for reason in job.failed_saves.values():
        abort.abort(reason)
    job.stop(for_good=False)

"""Leaving the job: finish what was started, and make sure that nobody waits for this rank."""

import atexit
import time
from typing import Any

from . import abort, outboxes, watch
from .tasks import foreground
from .watch import Line
from .world import World, after_start, running

_GRACE = 3.0  # seconds that a failing rank gives the others to exit as well

background: dict[Any, Line] = {}
"""The background saves that are under way, and the line of each."""

uncollected: dict[Any, str] = {}
"""Those that have failed, until they are waited for. They must not pass for a successful job."""


def install() -> None:
    """Make a rank's failure end the job. A rank may fail before its first call, so do it early."""
    abort.install_hooks()
    atexit.register(_before_start_up)
    after_start.append(_arrange_leaving)


def _leave(job: World) -> None:
    """Serve unfinished tasks, then stay until every rank is on its way out."""
    deadline = time.monotonic() + _GRACE
    barrier = None
    while barrier is None or not barrier.Test():
        for queue in list(foreground.queues.values()):
            if queue:
                queue[0].is_completed()
        watch.answer_on_exit(
            {line[:3] for line in [*foreground.queues, *list(background.values())]}
        )
        if barrier is None and not foreground.queues and not background:
            barrier = job.control.Ibarrier()
        if time.monotonic() > deadline:
            abort.abort_if_exit_is_a_failure()
        if not foreground.queues:
            time.sleep(1e-3)
    watch.answer_on_exit(())
    for reason in uncollected.values():
        abort.abort(reason)
    outboxes.close()


def _before_start_up() -> None:
    """Without a communicator of ours, there is no telling whether the others are waiting."""
    if running() is None:
        abort.abort_if_exit_is_a_failure(after=_GRACE)


def _arrange_leaving(job: World) -> None:
    # MPI deletes COMM_SELF's attributes first thing in Finalize, should the user call it.
    own = job.mpi.COMM_SELF
    key = own.Create_keyval(delete_fn=lambda *_: _leave(job))
    own.Set_attr(key, True)
    atexit.register(lambda: job.mpi.Is_finalized() or own.Delete_attr(key))

"""Leaving the job: finish what was started, and make sure that nobody waits for this rank."""

import atexit
import sys
import threading
import time
from types import FrameType
from typing import Any, NoReturn

from . import outboxes, watch
from .abort import abort
from .tasks import foreground
from .watch import Line
from .world import World, after_start

_GRACE = 3.0  # seconds that a failing rank gives the others to exit as well

background: dict[Any, Line] = {}
"""The background saves that are under way, and the line of each."""

_exits: list[tuple[Any, FrameType, int]] = []
"""The latest status given, the program's outermost frame, and where that was then."""


def _leave(job: World) -> None:
    """Serve unfinished tasks, then stay until every rank is on its way out."""
    status = _failing_status()
    deadline = time.monotonic() + _GRACE
    barrier = None
    while barrier is None or not barrier.Test():
        for queue in list(foreground.queues.values()):
            if queue:
                queue[0].is_completed()
        watch.answer_on_exit({*foreground.queues, *list(background.values())})
        if barrier is None and not foreground.queues and not background:
            barrier = job.control.Ibarrier()
        if status and time.monotonic() > deadline:
            abort(f"it exited with status {status} while other ranks go on", status)
        if not foreground.queues:
            time.sleep(1e-3)
    watch.answer_on_exit(())
    outboxes.close()


def _failing_status() -> int:
    """Return the status that the program is ending with, if that is known."""
    if not _exits:
        return 0
    status, frame, position = _exits[0]
    if frame.f_lasti != position:  # the exit was caught, and the program went on
        return 0
    return status if isinstance(status, int) else int(status is not None)


def _note_exit(status: Any) -> None:
    if threading.current_thread() is threading.main_thread():
        frame = sys._getframe()
        while frame.f_back is not None:
            frame = frame.f_back
        _exits[:] = [(status, frame, frame.f_lasti)]


def _watch_exits() -> None:
    """Python does not show exit handlers the status, so note it where programs give it."""
    plain_exit = sys.exit

    def exit(status: Any = None, /) -> NoReturn:
        _note_exit(status)
        plain_exit(status)

    sys.exit = exit
    runner: Any = sys.modules.get("mpi4py.run")
    if runner is not None:  # "python -m mpi4py" aborts only after the exit handlers
        set_abort_status = runner.set_abort_status

        def note(status: Any) -> None:
            _note_exit(getattr(status, "code", status))
            set_abort_status(status)

        runner.set_abort_status = note


def _install(job: World) -> None:
    # MPI deletes COMM_SELF's attributes first thing in Finalize, should the user call it.
    own = job.mpi.COMM_SELF
    key = own.Create_keyval(delete_fn=lambda *_: _leave(job))
    own.Set_attr(key, True)
    atexit.register(lambda: job.mpi.Is_finalized() or own.Delete_attr(key))
    if job.size > 1:
        _watch_exits()


after_start.append(_install)

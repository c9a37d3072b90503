"""Leaving the job: finish what was started, and make sure that nobody waits for this rank."""

import atexit
import sys
import time
from typing import Any, NoReturn

from . import outboxes, watch
from .abort import abort
from .tasks import foreground
from .watch import Line
from .world import World, after_start

_GRACE = 3.0  # seconds that a failing rank gives the others to exit as well

background: dict[Any, Line] = {}
"""The background saves that are under way, and the line of each."""

_exits: list[SystemExit] = []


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
    """Return the status of the SystemExit that is ending the program, if there is one."""
    if not _exits or (trace := _exits[0].__traceback__) is None:
        return 0
    frame = trace.tb_frame
    if frame.f_back is not None or frame.f_lasti != trace.tb_lasti:
        return 0  # it was caught, and the program went on
    code = _exits[0].code
    return code if isinstance(code, int) else int(code is not None)


def _remember_exits() -> None:
    """Python does not show exit handlers the status, so note it where programs give it."""
    plain_exit = sys.exit

    def exit(status: Any = None, /) -> NoReturn:
        try:
            plain_exit(status)
        except SystemExit as leaving:
            _exits[:] = [leaving]
            raise

    sys.exit = exit
    runner: Any = sys.modules.get("mpi4py.run")
    if runner is not None:  # "python -m mpi4py" aborts only after the exit handlers
        set_abort_status = runner.set_abort_status

        def note(status: Any) -> None:
            if isinstance(status, SystemExit):
                _exits[:] = [status]
            set_abort_status(status)

        runner.set_abort_status = note


def _install(job: World) -> None:
    # MPI deletes COMM_SELF's attributes first thing in Finalize, should the user call it.
    own = job.mpi.COMM_SELF
    key = own.Create_keyval(delete_fn=lambda *_: _leave(job))
    own.Set_attr(key, True)
    atexit.register(lambda: job.mpi.Is_finalized() or own.Delete_attr(key))
    if job.size > 1:
        _remember_exits()


after_start.append(_install)

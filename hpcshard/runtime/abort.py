"""Ending the whole job when one rank cannot go on, so that the others do not wait for ever."""

import contextlib
import os
import sys
import threading
import time
import traceback
from types import TracebackType
from typing import Any, NoReturn

_TIME_TO_PRINT = 0.3  # launchers drop the output that they have not forwarded when a job aborts


def abort(reason: str, status: int = 1) -> NoReturn:
    """Print the reason with this process's rank, and end every process of the job."""
    job = _job()
    who = "" if job is None else f" rank {job.rank} of {job.size} aborts the job:"
    with contextlib.suppress(OSError, ValueError, AttributeError):  # a closed stream
        sys.stdout.flush()
    os.write(2, f"hpcshard:{who} {reason.rstrip()}\n".encode(errors="backslashreplace"))
    if job is not None:
        time.sleep(_TIME_TO_PRINT)
        job.Abort(status)
    os._exit(status)


def abort_if_others_wait(what: str, error: BaseException) -> None:
    """Abort with a traceback, unless this process is the whole job."""
    if _job() is not None:
        abort(f"{what}\n{''.join(traceback.format_exception(error))}")


def abort_if_exit_is_a_failure(after: float = 0) -> None:
    """In an exit handler, abort after so many seconds if the status is known not to be 0."""
    if _Exit.status and _job() is not None:
        time.sleep(after)
        abort(f"it exited with status {_Exit.status}", _Exit.status)


def install_hooks() -> None:
    """Make uncaught exceptions, in any thread, abort a job of several ranks; and watch exits."""
    previous, previous_in_thread = sys.excepthook, threading.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if previous is not sys.__excepthook__ or _job() is None:
            previous(kind, error, trace)
        abort_if_others_wait("uncaught exception", error)

    def hook_in_thread(args: threading.ExceptHookArgs) -> None:
        if args.exc_value is not None and args.exc_type is not SystemExit:
            name = args.thread.name if args.thread else "?"
            abort_if_others_wait(f"uncaught exception in thread {name}", args.exc_value)
        previous_in_thread(args)

    sys.excepthook, threading.excepthook = hook, hook_in_thread
    plain_exit = sys.exit

    def exit(status: Any = None, /) -> NoReturn:
        if _job() is None or threading.current_thread() is not threading.main_thread():
            plain_exit(status)
        raise _Exit(status)

    sys.exit = exit
    runner: Any = sys.modules.get("mpi4py.run")
    if runner is not None:  # "python -m mpi4py" aborts only after the exit handlers
        set_abort_status = runner.set_abort_status

        def note(status: Any) -> None:
            _Exit.note(getattr(status, "code", status))
            set_abort_status(status)

        runner.set_abort_status = note


class _Exit(SystemExit):
    """Python does not show exit handlers the status. This notes it when the interpreter asks."""

    status = 0

    @property
    def code(self) -> Any:  # type: ignore[override]
        if sys._getframe().f_back is None:  # no program is running any more, so none caught it
            self.note(self.args[0])
        return self.args[0]

    @classmethod
    def note(cls, code: Any) -> None:
        cls.status = code if isinstance(code, int) else int(code is not None)


def _job() -> Any:
    """Return COMM_WORLD if MPI is running on several ranks, else None."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized() or mpi.COMM_WORLD.size == 1:
        return None
    return mpi.COMM_WORLD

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


def install_hooks() -> None:
    """Make uncaught exceptions, in any thread, abort a job of several ranks."""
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


def _job() -> Any:
    """Return COMM_WORLD if MPI is running on several ranks, else None."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized() or mpi.COMM_WORLD.size == 1:
        return None
    return mpi.COMM_WORLD

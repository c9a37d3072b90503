"""Ending the whole job when one rank cannot go on, so that the others do not wait for ever."""

import contextlib
import os
import sys
import time
import traceback
from typing import Any, NoReturn

from ..call_names import users_name

_TIME_TO_PRINT = 0.3  # launchers drop the output that they have not forwarded when a job aborts


def abort(reason: str, status: int = 1) -> NoReturn:
    """Print the reason with this process's rank, and end every process of the job."""
    world = shared_world()
    who = "" if world is None else f" rank {world.rank} of {world.size} aborts the job:"
    flush_output()
    tell(f"{who} {reason}".strip())
    if world is not None:
        time.sleep(_TIME_TO_PRINT)
        world.Abort(status)
    os._exit(status)


def flush_output() -> None:
    """Write what the program has printed, since an abort by any rank would lose it."""
    with contextlib.suppress(OSError, ValueError, AttributeError):  # a closed stream
        sys.stdout.flush()


def abort_if_others_wait(what: str, error: BaseException) -> None:
    """Abort with a traceback, unless this process is the whole job."""
    if shared_world() is not None:
        abort(f"{what}\n{''.join(traceback.format_exception(error))}")


class aborting:
    """Ends the job if a block raises, since peers are in the middle of the same messages."""

    def __init__(self, what: str) -> None:
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if error is not None and kind is not GeneratorExit:
            abort_if_others_wait(f"{users_name(self._what)} broke off", error)


def tell(message: str) -> None:
    """Write to standard error in one piece, so that the lines of several ranks do not mix."""
    text = f"hpcshard: {message}\n".encode(errors="backslashreplace")
    with contextlib.suppress(OSError):
        os.write(2, text)
        uncaptured = getattr(sys.modules.get("pytest_hpcshard"), "stderr", 2)
        if not os.path.sameopenfile(uncaptured, 2):
            os.write(uncaptured, text)


def shared_world() -> Any:
    """Return COMM_WORLD if MPI is running on several ranks, else None."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized() or mpi.COMM_WORLD.size == 1:
        return None
    return mpi.COMM_WORLD

"""Ending the whole job when one rank cannot go on, so that the others do not wait for ever."""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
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


def abort_if_exit_is_a_failure() -> None:
    """In an exit handler, abort if the status is known not to be 0."""
    if _Exit.status and _job() is not None:
        abort(f"it exited with status {_Exit.status}", _Exit.status)


def install_hooks(at_stop: contextlib.ExitStack) -> None:
    """Make uncaught exceptions, in any thread, abort a job of several ranks; and watch exits."""

    def hook(previous: Any, kind: Any, error: BaseException, trace: Any) -> None:
        if previous is not sys.__excepthook__ or _job() is None:
            previous(kind, error, trace)
        abort_if_others_wait("uncaught exception", error)

    def hook_in_thread(previous: Any, args: threading.ExceptHookArgs) -> None:
        if args.exc_value is not None and args.exc_type is not SystemExit:
            name = args.thread.name if args.thread else "?"
            abort_if_others_wait(f"uncaught exception in thread {name}", args.exc_value)
        previous(args)

    def exit(previous: Any, status: Any = None) -> NoReturn:
        if _job() is None or threading.current_thread() is not threading.main_thread():
            previous(status)
        raise _Exit(status)

    def note(previous: Any, status: Any) -> None:
        _Exit.note(getattr(status, "code", status))
        previous(status)

    at_stop.enter_context(_wrapped(sys, "excepthook", hook))
    at_stop.enter_context(_wrapped(threading, "excepthook", hook_in_thread))
    at_stop.enter_context(_wrapped(sys, "exit", exit))
    if runner := sys.modules.get("mpi4py.run"):  # it aborts only after the exit handlers
        at_stop.enter_context(_wrapped(runner, "set_abort_status", note))


@contextlib.contextmanager
def _wrapped(module: Any, name: str, hook: Callable[..., None]) -> Iterator[None]:
    """Send a function's calls through ``hook``, which gets the function as its first argument."""
    previous, active = getattr(module, name), True

    def wrapper(*args: Any) -> Any:
        return hook(previous, *args) if active else previous(*args)

    setattr(module, name, wrapper)
    yield
    active = False
    if getattr(module, name) is wrapper:  # else someone has wrapped it in turn
        setattr(module, name, previous)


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

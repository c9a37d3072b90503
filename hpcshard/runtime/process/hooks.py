"""Python's hooks, through which a running job learns that this rank has failed."""

from __future__ import annotations

import atexit
import contextlib
import dis
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from .abort import abort_if_others_wait, shared_world


@contextlib.contextmanager
def aborting_on_exceptions() -> Iterator[None]:
    """Make uncaught exceptions, in any thread, abort a job of several ranks."""

    def in_main(previous: Any, kind: Any, error: BaseException, trace: Any) -> None:
        if previous is not sys.__excepthook__ or shared_world() is None:
            previous(kind, error, trace)
        abort_if_others_wait("uncaught exception", error)

    def in_thread(previous: Any, args: threading.ExceptHookArgs) -> None:
        if args.exc_value is not None and args.exc_type is not SystemExit:
            name = args.thread.name if args.thread else "?"
            abort_if_others_wait(f"uncaught exception in thread {name}", args.exc_value)
        previous(args)

    with _wrapped(sys, "excepthook", in_main), _wrapped(threading, "excepthook", in_thread):
        yield


class ExitStatus:
    """Works out the program's exit status, which Python does not tell exit handlers."""

    def __init__(self) -> None:
        running = sys._current_frames().get(threading.main_thread().ident or 0)
        frames = [frame for frame, _ in traceback.walk_stack(running)] if running else []
        self._program = frames[-1] if frames and not python_is_exiting() else None
        self._latest: SystemExit | None = None
        self._reported: int | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Take note of calls of ``sys.exit``, and of what ``python -m mpi4py`` sees."""
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(_wrapped(sys, "exit", self._exit))
            if runner := sys.modules.get("mpi4py.run"):  # it aborts only after the exit handlers
                hooks.enter_context(_wrapped(runner, "set_abort_status", self._report))
            yield
        self._program = self._latest = None  # frames keep the program's variables alive

    def get(self) -> int | None:
        """Return the status; None before the end, and after an exception not seen here."""
        if not python_is_exiting():
            return None
        if self._reported is not None:
            return self._reported
        if self._program is None or _last_instruction(self._program).startswith("RETURN"):
            return 0
        if self._latest is not None and _was_never_caught(self._latest):
            return _status_of(self._latest.code)
        return None

    def _exit(self, previous: Any, status: Any = None) -> None:
        try:
            previous(status)
        except SystemExit as error:
            if threading.current_thread() is threading.main_thread() and not python_is_exiting():
                self._latest = error
            raise

    def _report(self, previous: Any, status: Any) -> None:
        self._reported = _status_of(getattr(status, "code", status))
        previous(status)


def python_is_exiting() -> bool:
    """Tell whether the main program has ended."""
    return threading._SHUTTING_DOWN  # type: ignore[attr-defined,no-any-return]


def before_threads_are_joined(action: Callable[[], None]) -> None:
    """Run ``action`` when the main program ends. Exit handlers wait for all other threads first."""
    if not python_is_exiting():
        threading._register_atexit(action)  # type: ignore[attr-defined]


class AfterExitHandlers:
    """Runs an action after the last exit handler, even if it is made in one of them.

    Python does not call a handler that comes so late, but it does drop it together with the rest.
    """

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        atexit.register(id, self)

    def __del__(self) -> None:
        if python_is_exiting():  # multiprocessing drops the handlers as a worker starts
            self._action()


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


def _was_never_caught(error: SystemExit) -> bool:
    """A traceback begins at the last frame that handled its exception. Did that pass it on?"""
    trace = error.__traceback__
    assert trace is not None
    frame = trace.tb_frame
    passed_on = _last_instruction(frame).startswith(("RERAISE", "RAISE_VARARGS 0"))
    return passed_on or frame.f_lasti == trace.tb_lasti


def _last_instruction(frame: FrameType) -> str:
    operation, argument = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    return f"{dis.opname[operation]} {argument}"


def _status_of(code: Any) -> int:
    return code % 256 if isinstance(code, int) else int(code is not None)

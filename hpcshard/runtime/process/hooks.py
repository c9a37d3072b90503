"""Python's hooks, through which a running job learns that this rank has failed."""

from __future__ import annotations

import atexit
import contextlib
import dis
import functools
import sys
import threading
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

    with wrapped(sys, "excepthook", in_main), wrapped(threading, "excepthook", in_thread):
        yield


class ExitStatus:
    """Works out the program's exit status, which Python does not tell exit handlers."""

    def __init__(self) -> None:
        self._program = None if python_is_exiting() else _outermost_frame()
        self._latest: SystemExit | None = None
        self._reported: int | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Take note of calls of ``sys.exit``, and of what ``python -m mpi4py`` sees."""
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(wrapped(sys, "exit", self._exit))
            if runner := sys.modules.get("mpi4py.run"):  # it aborts only after the exit handlers
                hooks.enter_context(wrapped(runner, "set_abort_status", self._report))
            yield
        self._program = self._latest = None  # frames keep the program's variables alive

    def get(self) -> int | None:
        """Return the status; None before the end, and after an exception not seen here."""
        program, error = self._program, self._latest
        if program is None or program is _outermost_frame():
            return None if program else 0
        if self._reported is not None:
            return self._reported
        if _last_instruction(program).startswith("RETURN"):
            return 0
        if error and (trace := error.__traceback__):  # it begins at the last frame that saw it
            passed_on = _last_instruction(trace.tb_frame).startswith(("RERAISE", "RAISE_VARARGS 0"))
            if passed_on or trace.tb_frame.f_lasti == trace.tb_lasti:
                return _status_of(error.code)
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
    return not threading.main_thread().is_alive()


def before_threads_are_joined(action: Callable[[], None]) -> None:
    """Run ``action`` when the main program ends. Exit handlers wait for all other threads first."""
    with contextlib.suppress(RuntimeError):  # it has ended already
        # There is no public way. concurrent.futures takes this one too.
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
def wrapped(module: Any, name: str, hook: Callable[..., None]) -> Iterator[None]:
    """Send a function's calls through ``hook``, which gets the function as its first argument."""
    previous, active = getattr(module, name), True

    @functools.wraps(previous)
    def wrapper(*args: Any, **options: Any) -> Any:
        return hook(previous, *args, **options) if active else previous(*args, **options)

    setattr(module, name, wrapper)
    yield
    active = False
    if getattr(module, name) is wrapper:  # else someone has wrapped it in turn
        setattr(module, name, previous)


def _outermost_frame() -> FrameType | None:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and frame.f_back:
        frame = frame.f_back
    return frame


def _last_instruction(frame: FrameType) -> str:
    """Nothing else tells a frame that has returned from one that has passed an exception on."""
    operation, argument = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    return f"{dis.opname[operation]} {argument}"


def _status_of(code: Any) -> int:
    return code % 256 if isinstance(code, int) else int(code is not None)

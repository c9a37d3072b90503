"""Keeping multiprocessing's workers alive when a scheduler's stop signal reaches the whole job.

A handler would not do: torch's workers put in their own, and Python's are not told the sender. So
a worker is born with the signals blocked, and a thread takes each and looks at who has sent it.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from . import children
from .hooks import wrapped
from .library import start_only_on_request

STOP_SIGNALS = signal.SIGTERM, signal.SIGUSR1

_TIME_TO_END = 2.0  # seconds from terminate() until a worker that does not handle it is killed
_NO_MPI = "MPI4PY_RC_INITIALIZE"
_WAKE_UP = signal.SIGURG  # ignored by default, and of no use to Python programs

_hooks = contextlib.ExitStack()  # never closed: a fork server goes on blocking the signals
_signals: set[int] = set()
_rank_pid = os.getpid()
_worker_pid = 0


def protect_workers(numbers: Iterable[int] = STOP_SIGNALS) -> None:
    """Have later workers outlive these signals, whenever the rank handles them itself."""
    if not _signals:
        from multiprocessing import process, util

        _hooks.enter_context(wrapped(process.BaseProcess, "start", _start))
        _hooks.enter_context(wrapped(process.BaseProcess, "terminate", _terminate))
        _hooks.enter_context(wrapped(util, "spawnv_passfds", _spawn))
        util.register_after_fork(_hooks, lambda _: _become_worker(*_inheritance(os.getppid())))
    _signals.update(STOP_SIGNALS, numbers)


class _Inheritance(NamedTuple):
    """What a worker learns from the process that starts it."""

    parent: children.Parent | None
    signals: set[int]
    rank_pid: int
    parent_pid: int

    def __reduce__(self) -> Any:
        return _become_worker, tuple(self)


def _inheritance(parent_pid: int) -> _Inheritance:
    return _Inheritance(children.known, _signals, _rank_pid, parent_pid)


def _start(previous: Any, process: Any) -> None:
    process._hpcshard = _inheritance(os.getpid())  # unless it is forked, the worker unpickles it
    with _masked(signal.SIG_BLOCK):
        previous(process)


def _spawn(previous: Any, *args: Any) -> Any:
    """Start a new Python: a worker, the fork server or the resource tracker."""
    added = {}
    if (parent := children.known) is not None:
        added[children.VARIABLE] = " ".join(map(str, parent))
        if parent.world_size > 1 and _NO_MPI not in os.environ:
            added[_NO_MPI] = "false"  # for 'from mpi4py import MPI' in the main module
    os.environ.update(added)
    try:
        with _masked(signal.SIG_BLOCK):  # again, as starting the tracker has unblocked SIGTERM
            return previous(*args)
    finally:
        for name in added:
            os.environ.pop(name, None)


def _terminate(previous: Any, process: Any) -> None:
    """Also end a worker whose thread cannot run, since a runaway computation holds the GIL."""

    def kill() -> None:
        with contextlib.suppress(ValueError):  # it has been closed
            if process.exitcode is None and not _handles(process.pid, signal.SIGTERM):
                process.kill()

    previous(process)
    timer = threading.Timer(_TIME_TO_END, kill)
    timer.name, timer.daemon = "hpcshard terminate", True
    with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread in an exit handler
        timer.start()


def _become_worker(
    parent: children.Parent | None, signals: set[int], rank_pid: int, parent_pid: int
) -> None:
    global _rank_pid, _worker_pid
    if _worker_pid == os.getpid():  # a fork server's worker is both unpickled and forked
        return
    children.known, _rank_pid, _worker_pid = parent, rank_pid, os.getpid()
    if os.environ.pop(children.VARIABLE, None) and os.environ.get(_NO_MPI) == "false":
        del os.environ[_NO_MPI]  # programs that the worker runs may start an MPI of their own
    if parent is not None and parent.world_size > 1:
        start_only_on_request()
    protect_workers(signals)
    # The processes that a worker starts by other means have no thread to take the signals.
    _hooks.enter_context(wrapped(subprocess.Popen, "__init__", _unblocked))
    os.register_at_fork(after_in_child=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, _signals))
    signal.pthread_sigmask(signal.SIG_BLOCK, _signals)
    signal.signal(_WAKE_UP, lambda *_: None)
    args = set(_signals), {rank_pid, parent_pid, _worker_pid}
    threading.Thread(target=_take_signals, args=args, name="hpcshard signals", daemon=True).start()


def _unblocked(previous: Any, *args: Any, **options: Any) -> None:
    with _masked(signal.SIG_UNBLOCK):
        previous(*args, **options)


def _take_signals(numbers: set[int], family: set[int]) -> None:
    """Pass on the family's signals at once, and hold the scheduler's until the rank has ended."""
    held = None
    while True:
        info = signal.sigtimedwait(numbers, 1) if held else signal.sigwaitinfo(numbers)
        if info is None:
            if held and not os.path.exists(f"/proc/{_rank_pid}"):
                _deliver(held)
                held = None
        elif info.si_pid in family:
            # torch's handler tells its parent's signal from a crash by the sender, which is lost.
            in_loader = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
            if info.si_signo == signal.SIGTERM and in_loader and in_loader():
                os._exit(0)
            _deliver(info.si_signo)
        elif _handles(_rank_pid, info.si_signo) and not _has_own_handler(info.si_signo):
            held = info.si_signo
        else:
            _deliver(info.si_signo)


def _deliver(number: int) -> None:
    with _masked(signal.SIG_UNBLOCK, [number]):
        signal.raise_signal(number)
    # Python runs handlers in the main thread, which may be in a system call.
    signal.pthread_kill(threading.main_thread().ident or 0, _WAKE_UP)


def _has_own_handler(number: int) -> bool:
    handler = signal.getsignal(number)
    return callable(handler) and handler is not signal.default_int_handler


def _handles(pid: int, number: int) -> bool:
    """Tell whether a process is there, and has a handler for a signal."""
    try:
        caught = Path(f"/proc/{pid}/status").read_text().partition("SigCgt:")[2].split()
    except OSError:
        return False
    return not caught or bool(int(caught[0], 16) >> (number - 1) & 1)


@contextlib.contextmanager
def _masked(how: int, numbers: Iterable[int] = _signals) -> Iterator[None]:
    before = signal.pthread_sigmask(how, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

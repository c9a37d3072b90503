"""Catching the signals that ask a job to stop, and giving them back."""

from __future__ import annotations

import functools
import os
import signal
import threading
from collections.abc import Iterable
from types import FrameType
from typing import Any

from ..layout.values import as_int
from ..runtime.process.workers import protect_workers

_forking = threading.local()


class Listener:
    """A handler that notes signals, and passes them on to the handlers that were there before."""

    def __init__(self, numbers: Iterable[int]) -> None:
        self.heard: set[int] = set()
        self._closed = False
        self._previous: dict[int, Any] = {n: signal.getsignal(n) for n in _checked(numbers)}
        if self._previous:
            _watch_forks()
            protect_workers(self._previous)
        for number in self._previous:
            signal.signal(number, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.heard.add(number)
        previous = self._previous[number]
        if callable(previous) and previous is not signal.default_int_handler:
            previous(number, frame)

    def close(self) -> None:
        """Put the earlier handlers back. Listeners may close in any order; later handlers stay."""
        self._closed = True
        for number in self._previous:
            while isinstance(handler := signal.getsignal(number), Listener) and handler._closed:
                handler.give_back(number)

    def give_back(self, number: int) -> None:
        """Put the earlier handler of one signal back."""
        # None stands for a handler from outside Python, which cannot be put back.
        signal.signal(number, self._previous[number] or signal.SIG_DFL)


def signal_name(number: int) -> str:
    """Return a name such as "SIGTERM"."""
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"SIGRTMIN+{number - signal.SIGRTMIN}"


def _checked(signals: Any) -> list[int]:
    if isinstance(signals, str) or not isinstance(signals, Iterable):
        raise TypeError(f"signals must be a list, such as [signal.SIGTERM], not {signals!r}")
    numbers = [as_int(number, "each of signals") for number in signals]
    for number in numbers:
        if number not in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            raise ValueError(f"signals has {number}, which is no signal that a process can catch")
    if numbers and threading.current_thread() is not threading.main_thread():
        raise ValueError(
            "only the main thread can catch signals; make the manager there, or pass signals=()"
        )
    return numbers


@functools.cache
def _watch_forks() -> None:
    """Give the signals back in every forked child, which never asks whether it should stop.

    They are held back meanwhile: Python forgets those that a child catches before its hooks run,
    and a pool that ends at once terminates its workers as early as that.
    """
    os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_give_all_back)


def _listened_to() -> list[int]:
    return [n for n in signal.valid_signals() if isinstance(signal.getsignal(n), Listener)]


def _hold() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _listened_to())


def _release() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _give_all_back() -> None:
    for number in _listened_to():
        while isinstance(handler := signal.getsignal(number), Listener):
            handler.give_back(number)
    _release()

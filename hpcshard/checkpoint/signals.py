"""Catching the signals that ask a job to stop, and giving them back."""

from __future__ import annotations

import signal
from collections.abc import Iterable
from types import FrameType
from typing import Any


class Listener:
    """A handler that notes signals, and passes them on to the handlers that were there before."""

    def __init__(self, numbers: Iterable[int]) -> None:
        self.heard: set[int] = set()
        self._closed = False
        self._previous: dict[int, Any] = {number: signal.getsignal(number) for number in numbers}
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
                # None stands for a handler from outside Python, which cannot be put back.
                signal.signal(number, handler._previous[number] or signal.SIG_DFL)


def signal_name(number: int) -> str:
    """Return a name such as "SIGTERM"."""
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"SIGRTMIN+{number - signal.SIGRTMIN}"

"""Ctrl-C: holding it back until a call has come to a point at which the job can go on.

That is where the call still waits for the other ranks to begin, or else its end. The handler is
the user's own, and runs at once. Only the exception that it raises is put off.
"""

import _signal  # type: ignore[import-not-found]  # the wrappers in signal take 4 us each
import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from signal import SIGINT
from typing import Any

from .abort import abort, shared_world


class _Interrupts(contextlib.ContextDecorator):
    """Holds interrupts back within a block or a function. Blocks nest; other threads get none."""

    def __init__(self) -> None:
        self._main = threading.main_thread().ident
        self._depth, self._has_begun = 0, False
        self._pending: BaseException | None = None
        self._handler: Any = None

    def __enter__(self) -> None:
        if threading.get_ident() != self._main:
            return
        if not self._depth and callable(users := _signal.getsignal(SIGINT)):
            self._handler = functools.partial(self._catch, users)
            _signal.signal(SIGINT, self._handler)
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        if threading.get_ident() != self._main:
            return
        self._depth -= 1
        if self._depth:
            return
        self._has_begun = False
        try:
            if self._handler and _signal.getsignal(SIGINT) is self._handler:
                _signal.signal(SIGINT, self._handler.args[0])
        finally:
            pending, self._pending, self._handler = self._pending, None, None
        if pending is not None:
            raise pending from None

    def note_beginning(self) -> None:
        """All ranks are in the call now, and rely on this one until the outermost block ends."""
        self._has_begun |= bool(self._depth) and threading.get_ident() == self._main

    def is_due(self) -> bool:
        """Tell whether this thread has had an interrupt in a call that it may still leave."""
        return bool(self._pending) and not self._has_begun and threading.get_ident() == self._main

    def raise_if_due(self) -> None:
        """Mark a safe point."""
        if self.is_due():
            pending, self._pending = self._pending, None
            assert pending is not None
            raise pending

    def _catch(self, users: Callable[..., object], *args: object) -> None:
        try:
            users(*args)
        except BaseException as error:
            if self._handler is None or (self._pending and shared_world() is None):
                self._pending = None
                raise
            if self._pending:
                abort("it was interrupted twice within one call", 130)
            self._pending = error


INTERRUPTS = _Interrupts()


def handles_interrupt() -> bool:
    """Tell whether this thread is in the ``except`` or ``finally`` of a KeyboardInterrupt."""
    return isinstance(sys.exception(), KeyboardInterrupt)

"""Pointing at the user's line, from however deep in hpcshard."""

import contextlib
import os
import sys
import threading
import traceback
import warnings

import numpy as np

# A tensor's operators reach hpcshard through NumPy, and some calls through a decorator.
_INSIDE = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(np.__file__) + os.sep,
    contextlib.__file__,
)


def warn(message: str) -> None:
    """Issue a UserWarning from the nearest caller outside the package."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_INSIDE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def users_line() -> str:
    """Return " at file:line" of this thread or else of the main one, or "" if neither has one."""
    main = sys._current_frames().get(threading.main_thread().ident or 0)
    for start in filter(None, (sys._getframe(), main)):
        for frame, number in traceback.walk_stack(start):
            name = frame.f_code.co_filename
            if not name.startswith((*_INSIDE, threading.__file__)):
                return f" at {name if name.isprintable() else repr(name)}:{number}"
    return ""

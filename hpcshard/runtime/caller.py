"""Warnings that point at the user's line, however deep in hpcshard they arise."""

import os
import sys
import warnings

import numpy as np

# A tensor's operators reach hpcshard through NumPy.
_INSIDE = os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(np.__file__) + os.sep


def warn(message: str) -> None:
    """Issue a UserWarning from the nearest caller outside the package."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_INSIDE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)

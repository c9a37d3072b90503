"""Keeping the files of an abandoned run, under names that no reader looks for."""

import itertools
import os

from .draft import sync_folder


def aside_name(path: str) -> str:
    """Return ``PATH.superseded``; or, if that is taken, ``PATH.superseded-2`` and so on."""
    names = (f"{path}.superseded{f'-{k}' if k > 1 else ''}" for k in itertools.count(1))
    return next(itertools.filterfalse(os.path.lexists, names))


def set_aside(path: str) -> None:
    """Give a file its `aside_name`, durably."""
    os.rename(path, aside_name(path))
    sync_folder(os.path.dirname(path))

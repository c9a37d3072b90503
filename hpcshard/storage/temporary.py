"""The hidden files under which saves are written, and removing those of killed saves.

A writer holds a lock on its file, which the system drops when the process dies.
"""

import contextlib
import fcntl
import os
import re
import secrets
import time

from .disk.lustre import Striping, create_striped

TEMPORARY = ".tmp"

_ABANDONED_AFTER = 24 * 3600  # seconds without a write, where the file system has no locks


def create_temporary(target: str, striping: Striping | None) -> tuple[str, int]:
    """Make and lock a new hidden file beside ``target``. Return its path and its descriptor."""
    folder, prefix = os.path.dirname(target), _prefix(target)
    while True:
        path = os.path.join(folder, f"{prefix}{secrets.token_hex(6)}{TEMPORARY}")
        if striping:
            create_striped(path, striping)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | (0 if striping else os.O_EXCL), 0o666)
        with contextlib.suppress(OSError):  # the file system may have no locks
            # A shared one, as HDF5's readers take: the file is still locked when it gets its name.
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        if os.path.exists(path):  # before the lock, another job may have taken it for a leftover
            return path, descriptor
        os.close(descriptor)


def discard_temporary(path: str, descriptor: int, creator: int) -> None:
    """Close a hidden file, and remove it if it still has that name. A forked child only closes."""
    if os.getpid() == creator:
        with contextlib.suppress(OSError):
            os.unlink(path)
        with contextlib.suppress(OSError):  # closing would leave the lock with a forked child
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    with contextlib.suppress(OSError):
        os.close(descriptor)


def remove_leftovers(target: str) -> None:
    """Remove the hidden files of ``target`` that nobody is writing, as far as that is allowed."""
    ours = re.compile(re.escape(_prefix(target)) + "[0-9a-f]{12}" + re.escape(TEMPORARY))
    folder = os.path.dirname(target)
    with contextlib.suppress(OSError):
        for name in filter(ours.fullmatch, os.listdir(folder)):
            with contextlib.suppress(OSError):
                _remove_if_abandoned(os.path.join(folder, name))


def _prefix(target: str) -> str:
    """Start a name that is short and without colons, which some MPI libraries need."""
    stem = os.path.basename(target).encode("ascii", "ignore")[:64].decode().replace(":", "")
    return f".{stem}."


def _remove_if_abandoned(path: str) -> None:
    descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        if _is_abandoned(descriptor):
            os.unlink(path)
    finally:
        os.close(descriptor)


def _is_abandoned(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return time.time() - os.fstat(descriptor).st_mtime > _ABANDONED_AFTER
    return True

"""The hidden files under which saves are written, and removing those of killed saves.

A writer holds a lock on its file, which the system drops when the process dies. A lock takes a
descriptor, so the parts of a model have none: they are named after their index, and go with it.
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
        descriptor = _create(path, striping)
        with contextlib.suppress(OSError):  # the file system may have no locks
            # A shared one, as HDF5's readers take: the file is still locked when it gets its name.
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        if os.path.exists(path):  # before the lock, another job may have taken it for a leftover
            return path, descriptor
        os.close(descriptor)


def create_part(index: str, striping: Striping | None) -> tuple[str, int]:
    """Do the same for a file that the lock on the hidden file ``index`` protects."""
    path = f"{index.removesuffix(TEMPORARY)}-{secrets.token_hex(6)}{TEMPORARY}"
    return path, _create(path, striping)


def discard_temporary(path: str, creator: int) -> None:
    """Remove a hidden file if it still has that name, but not in a forked child."""
    if os.getpid() == creator:
        with contextlib.suppress(OSError):
            os.unlink(path)


def close_temporary(descriptor: int, creator: int) -> None:
    """Close a hidden file. A forked child leaves the lock alone."""
    if os.getpid() == creator:
        with contextlib.suppress(OSError):  # closing would leave the lock with a forked child
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    with contextlib.suppress(OSError):
        os.close(descriptor)


def remove_leftovers(target: str) -> None:
    """Remove the hidden files of ``target`` that nobody is writing, as far as that is allowed."""
    remove_leftovers_in(os.path.dirname(target), re.escape(_prefix(target)))


def remove_leftovers_in(folder: str, prefix: str) -> None:
    """Do the same for all hidden files whose names start with a regular expression."""
    ours = re.compile(f"({prefix}[0-9a-f]{{12}})(-[0-9a-f]{{12}})?{re.escape(TEMPORARY)}")
    with contextlib.suppress(OSError):
        matches = filter(None, map(ours.fullmatch, os.listdir(folder)))
        for match in sorted(matches, key=lambda match: bool(match[2])):  # the parts come last
            with contextlib.suppress(OSError):
                if not match[2]:
                    _remove_if_abandoned(os.path.join(folder, match[0]))
                elif not os.path.lexists(os.path.join(folder, match[1] + TEMPORARY)):
                    os.unlink(os.path.join(folder, match[0]))


def _create(path: str, striping: Striping | None) -> int:
    if striping:
        create_striped(path, striping)
    return os.open(path, os.O_RDWR | os.O_CREAT | (0 if striping else os.O_EXCL), 0o666)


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

"""Paths and descriptors, and the error that says why a file could not be used."""

import contextlib
import errno
import os
import re
import stat
from collections.abc import Iterator
from typing import Any

# A Path keeps only one of a URL's two slashes, so in that form just the usual schemes count.
_URL = re.compile(
    r"([a-z0-9]+::)*([a-z][a-z0-9+.-]*://"
    r"|(s3[an]?|gs|gcs|az|abfss?|wasbs?|adl|oss|r2|hdfs|dbfs|hf|https?|s?ftp|ssh|file):/)",
    re.IGNORECASE,
)


class CheckpointError(OSError):
    """A file is missing or damaged, or reading or writing it failed on some rank.

    All ranks of the collective call raise it, and the job can go on. A failed save has harmed no
    file.

    >>> try:
    ...     hs.load("missing.h5")
    ... except hs.CheckpointError as error:
    ...     print("no such file" in str(error))
    True
    """

    __module__ = "hpcshard"


def reason(error: Exception) -> str:
    """Say in a few words why a file could not be used."""
    if isinstance(error, CheckpointError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return error.strerror + (f": {error.filename!r}" if error.filename else "")
    return f"{type(error).__name__}: {error}"


@contextlib.contextmanager
def needing_extra(extra: str, kind: str) -> Iterator[None]:
    """Around the import of the library for some kind of file: say how to install it."""
    try:
        yield
    except ImportError as error:
        raise CheckpointError(
            f"it is {kind}, which needs pip install 'hpcshard[{extra}]' ({error})"
        ) from error


def as_path(path: Any) -> str:
    """Accept a path, and fix its meaning against later changes of directory."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path must be a string or a Path, not {type(path).__name__}")
    text = os.path.expanduser(os.fsdecode(path))
    if _URL.match(text):
        raise ValueError(
            f"{text!r} is a URL, but hpcshard reads and writes only mounted file systems; give a "
            "path that all ranks see, and copy the files with the store's own tool (for a local "
            "directory of that name, give its absolute path)"
        )
    return text if os.path.isabs(text) else os.path.join(os.getcwd(), text)


def open_shared(path: str, flags: int) -> int:
    """Open a file that another rank has made or seen."""
    try:
        return os.open(path, flags)
    except FileNotFoundError:
        raise CheckpointError(
            f"this rank does not see {path!r}; all ranks need the same file system"
        ) from None


def write_all(descriptor: int, data: Any, offset: int) -> None:
    """Write all the bytes of a buffer; one pwrite may stop short."""
    rest = memoryview(data)
    while rest.nbytes:
        done = os.pwrite(descriptor, rest, offset)
        if not done:
            raise OSError(errno.EIO, "the file system took no data")
        rest, offset = rest[done:], offset + done


def read_all(descriptor: int, buffer: Any, offset: int) -> None:
    """Fill a buffer of bytes."""
    rest = memoryview(buffer)
    while rest.nbytes:
        done = os.preadv(descriptor, [rest], offset)
        if not done:
            raise CheckpointError(f"it is truncated: it ends before byte {offset + rest.nbytes}")
        rest, offset = rest[done:], offset + done


def check_regular(path: str) -> int:
    """Refuse what is not a regular file, and return the permissions of one that is."""
    mode = os.stat(path).st_mode
    if not stat.S_ISREG(mode):
        raise CheckpointError(
            "it is a directory" if stat.S_ISDIR(mode) else "it is not a regular file"
        )
    return stat.S_IMODE(mode)

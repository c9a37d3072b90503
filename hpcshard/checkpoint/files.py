"""Writing a file so that a crash at any moment leaves the old one or the new one."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import secrets
import stat
from typing import Any, NamedTuple

from .errors import CheckpointError

TEMPORARY = ".tmp"


class Skeleton(NamedTuple):
    """A file without the data of its arrays."""

    size: int
    pieces: list[tuple[int, bytes]]
    """Metadata, and where they go."""
    offsets: list[int]
    """Where each array goes."""
    checksums: int | None
    """Where the checksums go, if the format has any."""


class Draft:
    """A new file under a temporary name, next to the one that it will replace. One rank has it."""

    def __init__(self, path: str) -> None:
        self._target = os.path.realpath(path)  # a rename would replace a link, not its target
        self._folder, name = os.path.split(self._target)
        self._mode = _mode_of(self._target)
        if not os.path.isdir(self._folder):
            raise CheckpointError(f"the directory {self._folder!r} does not exist")
        # Short and without colons, which some MPI libraries need.
        stem = name.encode("ascii", "ignore")[:64].decode().replace(":", "")
        self.path = os.path.join(self._folder, f".{stem}.{secrets.token_hex(6)}{TEMPORARY}")
        self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)

    def start(self, skeleton: Skeleton) -> None:
        """Write the metadata, and give the file its size."""
        disk = os.fstatvfs(self._descriptor)
        if disk.f_blocks and skeleton.size > (free := disk.f_bfree * disk.f_frsize):
            raise CheckpointError(f"it needs {skeleton.size} bytes, but the disk has {free} free")
        if self._mode is not None:  # as private as the old file, before any data arrive
            os.fchmod(self._descriptor, self._mode | stat.S_IRUSR | stat.S_IWUSR)
        os.ftruncate(self._descriptor, skeleton.size)
        # Reserved space is faster to write. posix_fallocate will not do: where the file system
        # cannot reserve, it writes zeros. A failure here shows again, and is reported, in a write.
        if reserve := getattr(ctypes.CDLL(None), "fallocate64", None):
            reserve(self._descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(skeleton.size))
        for offset, data in skeleton.pieces:
            self.write(data, offset)

    def write(self, data: Any, offset: int) -> None:
        """Write bytes."""
        write_all(self._descriptor, data, offset)

    def commit(self) -> None:
        """Give the file its name, for good. The other ranks must have synced their writes."""
        os.fsync(self._descriptor)
        os.replace(self.path, self._target)
        try:
            folder = os.open(self._folder, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
        except OSError as error:  # some file systems cannot sync a directory
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
                raise

    def close(self) -> None:
        """Let go of the file, and remove it unless it has been committed."""
        with contextlib.suppress(OSError):
            os.close(self._descriptor)
        with contextlib.suppress(OSError):
            os.unlink(self.path)


def as_path(path: Any) -> str:
    """Accept a path, and fix its meaning against later changes of directory."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path must be a string or a Path, not {type(path).__name__}")
    text = os.path.expanduser(os.fsdecode(path))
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


def _mode_of(path: str) -> int | None:
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(mode):
        raise CheckpointError(
            "it is a directory" if stat.S_ISDIR(mode) else "it is not a regular file"
        )
    return stat.S_IMODE(mode)

"""A new file under a hidden name, which takes its own name only when it is whole."""

import contextlib
import ctypes
import errno
import os
import stat
from collections.abc import Callable

from ..files import CheckpointError, check_regular, write_all
from ..temporary import (
    close_temporary,
    create_part,
    create_temporary,
    discard_temporary,
    remove_leftovers,
)
from .lustre import Striping

Pieces = list[tuple[int, bytes]]
"""Metadata, and where they go."""


class Draft(contextlib.ExitStack):
    """A hidden file that is to replace ``target``. Closing it before `commit` removes it.

    Args:
        index: The path of another draft, which is committed later and holds the lock for both.
        mode: The permissions to have, if there is no ``target`` yet to take them from.
    """

    def __init__(self, target: str, index: str | None = None, mode: int | None = None) -> None:
        super().__init__()
        self.target, self._index, self._mode = target, index, mode

    def create(
        self, striping: Striping | None = None, nbytes: int = 0, *, tidy: bool = True
    ) -> None:
        """Make the file, empty. On Lustre, with the default ``striping``, suit it to ``nbytes``.

        Args:
            tidy: Whether to list the directory for what killed saves of ``target`` have left.
        """
        folder, mode = os.path.dirname(self.target), self._mode
        with contextlib.suppress(FileNotFoundError):
            mode = check_regular(self.target)
        if not os.path.isdir(folder):
            raise CheckpointError(f"the directory {folder!r} does not exist")
        if tidy and not self._index:
            remove_leftovers(self.target)  # first, as their room may be needed
        self.path, self._descriptor = (create_part if self._index else create_temporary)(
            self._index or self.target, striping and striping.widened(nbytes)
        )
        self._open = self.enter_context(contextlib.ExitStack())
        self._open.callback(close_temporary, self._descriptor, os.getpid())
        self.callback(discard_temporary, self.path, os.getpid())
        if mode is not None:  # as private as the old file, before any data arrive
            os.fchmod(self._descriptor, mode | stat.S_IRUSR | stat.S_IWUSR)

    def reserve(self, size: int) -> None:
        """Give the empty file its size, or refuse if the disk has no room for it."""
        disk = os.fstatvfs(self._descriptor)
        if disk.f_blocks and size > (free := disk.f_bfree * disk.f_frsize):
            raise CheckpointError(f"it needs {size} bytes, but the disk has {free} free")
        self.resize(size)
        # Reserved space is faster to write. posix_fallocate will not do: where the file system
        # cannot reserve, it writes zeros. A failure here shows again, and is reported, in a write.
        if reserve := getattr(ctypes.CDLL(None), "fallocate64", None):
            reserve(self._descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))

    def resize(self, size: int) -> None:
        """Set the file's size."""
        os.ftruncate(self._descriptor, size)

    def write(self, pieces: Pieces) -> None:
        """Write metadata."""
        for offset, data in pieces:
            write_all(self._descriptor, data, offset)

    def sync(self) -> None:
        """Make what this process has written durable."""
        os.fsync(self._descriptor)

    def release(self) -> None:
        """Sync a part of an index and close it, since a process may open only so many files."""
        self.sync()
        self._open.close()

    def commit(self) -> None:
        """Give the file, which is synced, its name."""
        os.replace(self.path, self.target)
        sync_folder(os.path.dirname(self.target))


def sync_folder(folder: str) -> None:
    """Make the names in a directory durable."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            quietly(os.close, descriptor)
    except OSError as error:  # some file systems cannot sync a directory
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
            raise


def quietly(action: Callable[..., None], *arguments: object) -> None:
    """Tidy up, as far as the file system allows."""
    with contextlib.suppress(OSError):
        action(*arguments)

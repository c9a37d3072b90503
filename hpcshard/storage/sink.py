"""Writing a file so that a crash at any moment leaves the old one or the new one."""

import abc
import contextlib
import ctypes
import errno
import json
import os
import stat
from collections.abc import Callable

from .blocks import Block, Bytes, Location
from .contents import ArrayEntry, Contents
from .disk import BlockFile
from .files import CheckpointError, check_regular, write_all
from .temporary import create_temporary, discard_temporary, remove_leftovers

Pieces = list[tuple[int, bytes]]
"""Metadata, and where they go."""


class Sink(contextlib.ExitStack):
    """One process's part in writing a file. Making one refuses what the format cannot hold.

    One process calls `create`. All `open`, `encode` and `write` their blocks, and `finish`. The
    first then calls `commit`. Only the sink knows the size and the place of an encoded block, and
    what it notes of them reaches `commit`, so neither has to be known in advance.
    """

    suffix = ""
    arrays_only = False

    def __init__(self, path: str, contents: Contents) -> None:
        super().__init__()
        self.path, self.contents = path, contents
        self.locations: dict[str, Location] = {}

    def create(self) -> str:
        """Make the file under a temporary name, which closing removes. Return what `open` needs."""
        size, pieces, offsets = self._lay_out()
        self._target = os.path.realpath(self.path)  # a rename would replace a link, not its target
        folder = os.path.dirname(self._target)
        mode = None
        with contextlib.suppress(FileNotFoundError):
            mode = check_regular(self._target)
        if not os.path.isdir(folder):
            raise CheckpointError(f"the directory {folder!r} does not exist")
        remove_leftovers(self._target)  # first, as their room may be needed
        self.temporary, self._descriptor = create_temporary(self._target)
        self.callback(discard_temporary, self.temporary, self._descriptor, os.getpid())
        if mode is not None:  # as private as the old file, before any data arrive
            os.fchmod(self._descriptor, mode | stat.S_IRUSR | stat.S_IWUSR)
        _reserve(self._descriptor, size)
        for offset, data in pieces:
            write_all(self._descriptor, data, offset)
        return json.dumps([self.temporary, offsets])

    def open(self, created: str) -> None:
        """Open the file that some process has created."""
        self.temporary, offsets = json.loads(created)
        for entry, offset in zip(self.contents.arrays, offsets, strict=True):
            self.locations[entry.path] = Location(offset)
        self._file = BlockFile(self.temporary)
        self.callback(_quietly, self._file.close)

    def encode(self, entry: ArrayEntry, block: Block, data: Bytes) -> Bytes:
        """Return the bytes to store for a block."""
        return data

    def write(self, entry: ArrayEntry, block: Block, encoded: Bytes) -> None:
        """Store a block. Another thread may encode the next ones meanwhile."""
        self._file.write(encoded, self.locations[entry.path].offset_of(entry, block))

    def finish(self) -> bytes:
        """Make this process's writes durable, and return its notes on its blocks."""
        self._file.sync()
        self._file.close()
        return b""

    def commit(self, notes: bytes) -> None:
        """Complete the file from all processes' notes, joined in any order, and name it."""
        os.fsync(self._descriptor)
        os.replace(self.temporary, self._target)
        try:
            folder = os.open(os.path.dirname(self._target), os.O_RDONLY)
            self.callback(_quietly, os.close, folder)
            os.fsync(folder)
        except OSError as error:  # some file systems cannot sync a directory
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
                raise

    @abc.abstractmethod
    def _lay_out(self) -> tuple[int, Pieces, list[int]]:
        """Return the file's size, the metadata that are known by now, and each array's offset."""


def _reserve(descriptor: int, size: int) -> None:
    disk = os.fstatvfs(descriptor)
    if disk.f_blocks and size > (free := disk.f_bfree * disk.f_frsize):
        raise CheckpointError(f"it needs {size} bytes, but the disk has {free} free")
    os.ftruncate(descriptor, size)
    # Reserved space is faster to write. posix_fallocate will not do: where the file system
    # cannot reserve, it writes zeros. A failure here shows again, and is reported, in a write.
    if reserve := getattr(ctypes.CDLL(None), "fallocate64", None):
        reserve(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))


def _quietly(action: Callable[..., None], *arguments: object) -> None:
    with contextlib.suppress(OSError):
        action(*arguments)

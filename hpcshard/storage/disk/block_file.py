"""Getting one process's blocks onto the disk.

On a local disk, the whole pages of a large block bypass the page cache. That saves a copy, and
keeps a checkpoint from filling the job's memory with dirty pages. Network file systems keep their
cache, which is how they overlap requests.
"""

from __future__ import annotations

import contextlib
import errno
import mmap
import os

import numpy as np

from ..blocks import Bytes
from ..files import open_shared, write_all
from .lustre import STRIPE

PAGE = mmap.PAGESIZE
LARGE = 1 << 20
"""Bytes from which a block is worth a request to the disk of its own."""

_MOST_ENDS = (2 << 20) // PAGE
_HUGE_PAGE = 2 << 20
_HUGE_ARRAY = 32 * _HUGE_PAGE


def best_alignment(sizes: list[int]) -> int:
    """Choose where arrays of these sizes begin on a local disk, which likes round offsets."""
    mostly_huge = 2 * sum(size for size in sizes if size >= _HUGE_ARRAY) > sum(sizes)
    return _HUGE_PAGE if mostly_huge else PAGE


def block_memories(count: int, size: int) -> Bytes:
    """Make rows of memory in huge pages: the disk takes scattered small ones much more slowly."""
    pages = mmap.mmap(-1, count * size + 2 * _HUGE_PAGE, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # the system may have none
        pages.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(pages, np.uint8)
    return memory[-memory.ctypes.data % _HUGE_PAGE :][: count * size].reshape(count, size)


class BlockFile(contextlib.ExitStack):
    """A file that is open for writing blocks. No two may overlap, and only `sync` keeps them."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._cached = open_shared(path, os.O_WRONLY)
        self.callback(os.close, self._cached)
        self._uncached: int | None = None
        device = os.fstat(self._cached).st_dev
        if os.path.exists(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}"):
            with contextlib.suppress(OSError):
                self._uncached = os.open(path, os.O_WRONLY | os.O_DIRECT)
                self.callback(os.close, self._uncached)
        self._ends: list[tuple[bytes, int]] = []

    def write(self, data: Bytes, offset: int) -> None:
        """Write an array of bytes; fastest if it lies in its pages as it will in the file's."""
        if len(data) < LARGE:
            write_all(self._cached, data, offset)
        elif not self._write_uncached(data, offset):
            write_all(self._cached, data, offset)
            if hasattr(os, "posix_fadvise"):  # Linux starts writing now, not all at once in fsync
                os.posix_fadvise(self._cached, offset, len(data), os.POSIX_FADV_DONTNEED)

    def sync(self) -> None:
        """Make all that was written durable."""
        self._write_ends()
        os.fsync(self._cached)

    def _write_uncached(self, data: Bytes, offset: int) -> bool:
        if self._uncached is None or (data.ctypes.data - offset) % PAGE:
            return False
        start, stop = -offset % PAGE, len(data) - (offset + len(data)) % PAGE
        try:
            write_all(self._uncached, data[start:stop], offset + start)
        except OSError as error:
            if error.errno == errno.EINVAL:  # the disk's sectors are larger than a page
                return False
            raise
        # A write through the cache locks out all other ranks' writes, so the ends wait for company.
        ends = (data[:start].tobytes(), offset), (data[stop:].tobytes(), offset + stop)
        self._ends += [end for end in ends if end[0]]
        if len(self._ends) >= _MOST_ENDS:
            self._write_ends()
        return True

    def _write_ends(self) -> None:
        while self._ends:
            write_all(self._cached, *self._ends.pop())


class StripedFile(BlockFile):
    """A file on Lustre. Adjacent blocks are joined and cut anew, so that writes fill stripes."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._begun, self._begun_at = bytearray(), 0

    def write(self, data: Bytes, offset: int) -> None:
        if offset != self._begun_at + len(self._begun):
            self._write_begun()
        while len(data):
            piece = data[: STRIPE - offset % STRIPE]
            if len(piece) == STRIPE:
                super().write(piece, offset)
            else:
                self._begun_at = offset - len(self._begun)
                self._begun += piece.data
            data, offset = data[len(piece) :], offset + len(piece)
            if not offset % STRIPE:
                self._write_begun()

    def sync(self) -> None:
        self._write_begun()
        super().sync()

    def _write_begun(self) -> None:
        begun, self._begun = self._begun, bytearray()
        super().write(np.frombuffer(begun, np.uint8), self._begun_at)

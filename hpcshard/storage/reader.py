"""What the readers of all formats have in common."""

import abc
import contextlib
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ..layout.dtypes import as_bits
from ..plan.description import format_boxes
from ..plan.regions import slices
from .blocks import Block, Bytes, Location, blocks_of, raw_dtype
from .contents import BLOCK_BYTES, ArrayEntry, Contents
from .extras import Attributes
from .files import CheckpointError, open_shared, read_all
from .progress import progress_bar
from .strided import read_strided

CHANGED = "it changed while it was being read; try again"

_MOST_OPEN = 32  # an index may name thousands of files
_FAILURES = KeyError, OSError, RuntimeError, ValueError


class Reader(contextlib.ExitStack):
    """A file that is open for reading. It keeps to that file, even if another takes its name."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = path
        self.contents: Contents
        self.locations: dict[str, Location] = {}
        self.sizes: dict[str, int] = {}
        """Of the files that were scanned, by which other processes tell that theirs differ."""
        self.suits_mpio = False
        self.checksum_digests: list[int] = []
        self._files: dict[str, BinaryIO] = {}
        self._stamps: dict[str, tuple[int, int, int]] = {}

    @abc.abstractmethod
    def scan(self, file: BinaryIO, thorough: bool) -> None:
        """Find ``contents`` and ``locations``; if ``thorough``, by no shortcut."""

    def hold(self, path: str, file: BinaryIO | None = None) -> BinaryIO:
        """Return one of the files, which stays open: ``file``, if the caller has opened it."""
        if path not in self._files:
            if len(self._files) > _MOST_OPEN:
                self._files.popitem()[1].close()
            file = file or os.fdopen(open_shared(path, os.O_RDONLY), "rb")
            self._files[path] = self.enter_context(file)
            status = os.fstat(file.fileno())
            self._stamps.setdefault(path, _stamp(status))
            if self.sizes.setdefault(path, status.st_size) != status.st_size:
                raise CheckpointError(CHANGED)
        return self._files[path]

    def check_readable(self, entry: ArrayEntry) -> None:
        """Raise if the scan has shown that an array's data cannot be had."""
        if problem := self.locations[entry.path].problem:
            raise CheckpointError(f"the dataset {entry.path!r} {problem}")

    def read(self, entry: ArrayEntry, block: Block, data: Bytes, *, verify: bool = True) -> None:
        """Fill ``data`` with a block's bytes, which the entry's location can see as values."""
        self.check_readable(entry)
        try:
            sound = self._fill_and_verify(entry, block, data, verify)
        except _FAILURES as error:
            raise self._failure(entry, block, error) from error
        if not sound:
            self.check_unchanged()
            raise CheckpointError(f"{_named(entry, block)} is damaged: its checksum is wrong")

    def read_part(self, entry: ArrayEntry, ranges: Sequence[range], out: NDArray[Any]) -> None:
        """Fill ``out`` from rising indices on each axis of an array whose location has chunks."""
        self.check_readable(entry)
        try:
            self._fill_part(entry.path, ranges, out)
        except _FAILURES as error:
            box = Block(tuple(r[0] for r in ranges), tuple(r[-1] + 1 - r[0] for r in ranges))
            raise self._failure(entry, box, error) from error

    def part_bytes(self, path: str) -> int:
        """Say how much `read_part` is best asked for at a time, if it may write into a shard."""
        return 16 * BLOCK_BYTES  # zarr's threads, for one, decode a call's chunks side by side

    def takes_step(self, path: str, step: int, chunk: int) -> bool:
        """Tell whether `read_part` does better to skip indices than to read all in between."""
        return True

    def fingerprint(self, entry: ArrayEntry) -> object | None:
        """Return what is equal for arrays that are stored alike, if the format keeps checksums."""
        return None

    def find_damage(self) -> Iterator[tuple[str, str]]:
        """Read every block; yield the path and the problem of each that is not sound."""
        for path, problem in self.contents.refused.items():
            yield path, f"{path!r} cannot be read: {problem}"
        arrays = [e for e in self.contents.arrays if not self.locations[e.path].unwritten]
        with progress_bar(None, "verifying", self.path, sum(e.nbytes for e in arrays)) as advance:
            for entry in arrays:
                for block in self._stored_blocks(entry):
                    data = np.empty(math.prod(block.shape) * entry.dtype.itemsize, np.uint8)
                    try:
                        self.read(entry, block, data)
                    except CheckpointError as error:
                        yield entry.path, str(error)
                        if self.locations[entry.path].problem:
                            break
                    advance(data.nbytes)

    def check_not_replaced(self) -> None:
        """Raise unless whoever has opened the path since this reader did has got the same file."""
        if _stamp(os.stat(self.path)) != self._stamps[self.path]:
            raise CheckpointError(CHANGED)

    def check_unchanged(self) -> None:
        """Raise if the file has been written to, or one that it names written to or replaced."""
        for path, stamp in self._stamps.items():
            if _stamp(os.stat(self.hold(path).fileno() if path == self.path else path)) != stamp:
                raise CheckpointError(CHANGED)

    def _fill(self, entry: ArrayEntry, block: Block, data: Bytes) -> None:
        location = self.locations[entry.path]
        file = self.hold(location.file or self.path)
        read_all(file.fileno(), data, location.offset_of(entry, block))

    def _fill_part(self, path: str, ranges: Sequence[range], out: NDArray[Any]) -> None:
        location = self.locations[path]
        assert location.offset is not None and location.file_strides is not None
        descriptor, raw = self.hold(self.path).fileno(), raw_dtype(out.dtype, location.raw)
        out = out if raw.kind == out.dtype.kind else out.view(as_bits(out.dtype))
        read_strided(descriptor, location.offset, location.file_strides, raw, ranges, out)

    def _failure(self, entry: ArrayEntry, block: Block, error: Exception) -> CheckpointError:
        self.check_unchanged()
        return CheckpointError(f"reading {_named(entry, block)} failed: {error}")

    def _stored_blocks(self, entry: ArrayEntry) -> Iterable[Block]:
        return blocks_of(entry.shape, entry.block)

    def _fill_and_verify(self, entry: ArrayEntry, block: Block, data: Bytes, verify: bool) -> bool:
        """Return False if the block's checksum is wrong. Most formats have none."""
        self._fill(entry, block, data)
        return True


class LibraryReader(Reader):
    """Reads a format that its own library describes, and whose blocks are parts like any other."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.attributes: dict[str, Attributes] = {}
        """By the path of each array and group. Only the process that has scanned knows them."""

    def _fill(self, entry: ArrayEntry, block: Block, data: Bytes) -> None:
        ranges = [range(at, at + n) for at, n in zip(*block, strict=True)]
        self._fill_part(entry.path, ranges, self.locations[entry.path].values(entry, block, data))


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _named(entry: ArrayEntry, block: Block) -> str:
    return f"{entry.path!r}{format_boxes([slices(block.start, block.shape)])}"

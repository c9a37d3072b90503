"""Writing a file so that a crash at any moment leaves the old one or the new one."""

import abc
import contextlib
import json
import os
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from ..layout.dtypes import FLOAT32, DType
from .blocks import Block, Bytes, Location
from .contents import ArrayEntry, Contents, Entry
from .disk.block_file import BlockFile, StripedFile, best_alignment
from .disk.draft import Draft, Pieces, quietly
from .disk.lustre import STRIPE, default_striping
from .extras import Attribute, Extras

Blocks = list[tuple[ArrayEntry, Block, Bytes]]
Offset = int | list[int] | None
"""Where an array starts, or each of its blocks; None if that is not known yet."""


class Sink(contextlib.ExitStack):
    """One process's part in writing a file. Making one refuses what the format cannot hold.

    One process calls `create`. All `open`, `encode` and `write` their blocks, and `finish`. The
    first then calls `seal`, which gets what all have noted of their blocks, and `commit`.
    """

    takes: ClassVar[tuple[str, ...]] = ()
    """The fields of `Extras` that it uses."""
    arrays_only = True
    can_link = False
    follows_link = True
    """Whether to replace the target of a link, if the path is one, or the link itself."""
    removes_leftovers = True
    """Whether `create` lists the directory for what killed saves of the path have left."""
    widens: ClassVar[frozenset[DType]] = frozenset()
    """The narrow floats that the format lacks. They are stored as float32, which is exact."""

    def __init__(self, path: str, contents: Contents, extras: Extras) -> None:
        super().__init__()
        self.path, self.contents, self.extras = path, contents, extras
        self.locations: dict[str, Location] = {}
        self.links: dict[str, str] = {}
        """If it ``can_link``: for an array that is not written, the earlier one that it equals."""
        self._file: BlockFile | None = None
        self._mode: int | None = None  # of the files that it replaces under other names

    @staticmethod
    def holds(entry: Entry, name: str, attribute: Attribute) -> bool:
        """Tell whether the format has room for one of an item's attributes."""
        return False

    def create(self) -> str:
        """Make the file under a temporary name, which closing removes. Return what `open` needs."""
        target = os.path.realpath(self.path) if self.follows_link else self.path
        striping = default_striping(os.path.dirname(target))
        sizes = [self.stored(entry).nbytes for entry in self.contents.arrays]
        size, pieces, offsets = self._lay_out(STRIPE if striping else best_alignment(sizes))
        self._draft = self.enter_context(Draft(target, mode=self._mode))
        self._draft.create(striping, sum(sizes), tidy=self.removes_leftovers)
        self._draft.reserve(size)
        self._draft.write(pieces)
        return json.dumps([self._draft.path, offsets, bool(striping)])

    def open(self, created: str) -> None:
        """Open the file that some process has created."""
        temporary, offsets, self._on_lustre = json.loads(created)
        for entry, offset in zip(self.contents.arrays, offsets, strict=True):
            in_pieces = isinstance(offset, list)
            location = Location(offset[0], block_offsets=offset) if in_pieces else Location(offset)
            self.locations[entry.path] = location
        self._open_file(temporary)

    def stored(self, entry: ArrayEntry) -> ArrayEntry:
        """Describe an array as the file has it."""
        entry = self.extras.encoded(entry)
        return entry._replace(dtype=FLOAT32) if entry.dtype in self.widens else entry

    def encode(self, entry: ArrayEntry, block: Block, data: Bytes) -> Bytes:
        """Return what `write` is to get for a block."""
        return data

    def write(self, entry: ArrayEntry, block: Block, encoded: Bytes) -> None:
        """Store a block. Another thread may encode the next ones meanwhile."""
        assert self._file is not None
        # Converted only now, since the blocks that wait for the disk would be larger if widened.
        offset = self.locations[entry.path].offset_of(self.stored(entry), block)
        self._file.write(self._converted(entry, encoded), offset)

    def finish(self) -> bytes:
        """Make this process's writes durable, and return its notes on its blocks."""
        self._close_file()
        return b""

    def seal(self, notes: bytes) -> None:
        """Complete the file from all processes' notes, joined in any order."""
        self._draft.sync()

    def commit(self) -> None:
        """Give the file its name."""
        self._draft.commit()

    def _converted(self, entry: ArrayEntry, data: Bytes) -> Bytes:
        """Return the bytes that the file has for some values of an array."""
        encoder = self.extras.encoders.get(entry.path)
        if encoder is None and entry.dtype not in self.widens:
            return data
        values = data.view(entry.dtype)
        numbers = np.empty(len(values), self.stored(entry).dtype)
        if encoder is None:
            with np.errstate(invalid="ignore"):  # signalling NaNs
                numbers[...] = values
        else:
            encoder.encode(values, numbers)
        return numbers.view(np.uint8)

    def _open_file(self, temporary: str) -> None:
        self.temporary = temporary
        self._file = StripedFile(temporary) if self._on_lustre else BlockFile(temporary)
        self.callback(quietly, self._file.close)

    def _close_file(self) -> None:
        if self._file is not None:
            self._file.sync()
            self._file.close()

    @abc.abstractmethod
    def _lay_out(self, alignment: int) -> tuple[int, Pieces, Sequence[Offset]]:
        """Return the file's size, the metadata that are known by now, and each array's offset.

        Large arrays are best begun at multiples of ``alignment``.
        """


class CompressingSink(Sink):
    """A sink whose blocks get their places only when their sizes are known.

    Between `encode` and `write`, all processes `claim` room, and the first does `allot` it.
    """

    @abc.abstractmethod
    def claim(self, blocks: Blocks) -> bytes:
        """Say what room some encoded blocks need."""

    @abc.abstractmethod
    def allot(self, claims: bytes) -> str:
        """Find room for all processes' claims, joined in any order."""

    @abc.abstractmethod
    def accept(self, allotted: str) -> None:
        """Learn where the blocks of the last claim go."""

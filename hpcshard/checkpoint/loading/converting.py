"""Casting and decoding, block by block, on the rank that has read and verified the block."""

import math
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ...layout.dtypes import DType, accumulator
from ...storage.blocks import Block, Bytes, Location
from ...storage.contents import ArrayEntry
from ...storage.reader import Reader

Conversion = Callable[[NDArray[Any], NDArray[Any]], None]
"""Fills the second array from the first, which has a block's stored values."""


class ConvertingReader(Reader):
    """Shows some of another reader's arrays as if they were stored with other values."""

    def __init__(self, source: Reader) -> None:
        super().__init__(source.path)
        self.contents, self.locations = source.contents, dict(source.locations)
        self._source = source
        self._conversions: dict[str, tuple[ArrayEntry, Conversion]] = {}

    def scan(self, file: BinaryIO, thorough: bool) -> None:
        """The source has done that."""

    def convert(self, entry: ArrayEntry, dtype: DType, conversion: Conversion) -> ArrayEntry:
        """Have an array converted as it is read, and return the entry by which to read it."""
        self._conversions[entry.path] = entry, conversion
        self.locations[entry.path] = Location()
        return entry._replace(dtype=dtype)

    def read(self, entry: ArrayEntry, block: Block, data: Bytes, *, verify: bool = True) -> None:
        if entry.path not in self._conversions:
            return self._source.read(entry, block, data, verify=verify)
        stored, conversion = self._conversions[entry.path]
        raw = np.empty(math.prod(block.shape) * stored.dtype.itemsize, np.uint8)
        self._source.read(stored, block, raw, verify=verify)
        values = self._source.locations[entry.path].values(stored, block, raw)
        with np.errstate(all="ignore"):  # a warning would come on one rank only
            conversion(values, self.locations[entry.path].values(entry, block, data))


def cast(stored: NDArray[Any], out: NDArray[Any]) -> None:
    """Convert as ``astype`` does. Not all narrow floats convert to each other directly."""
    np.copyto(out, stored.astype(accumulator(stored.dtype), copy=False), casting="unsafe")

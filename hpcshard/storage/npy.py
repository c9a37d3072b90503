""".npy: one array, which is named after the file. Only this module knows of Fortran order."""

import math
import os
import warnings
from typing import BinaryIO

import numpy as np

from ..layout.dtypes import as_dtype, is_supported
from ..layout.values import as_shape
from .blocks import Location
from .contents import ContainerEntry, Contents, array_entry
from .files import CheckpointError
from .reader import Reader

_LARGEST_HEADER = 10_000


class NpyReader(Reader):
    """Reads a .npy file."""

    def scan(self, file: BinaryIO, thorough: bool) -> None:
        old = np.lib.format.read_magic(file)[0] == 1
        length = int.from_bytes(file.read(2 if old else 4), "little")
        if length > _LARGEST_HEADER:
            raise CheckpointError(f"its header has {length} bytes; the limit is {_LARGEST_HEADER}")
        file.seek(8)
        read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        with warnings.catch_warnings(action="ignore"):  # about headers that Python 2 wrote
            extents, fortran, raw = read(file)
        if not is_supported(raw):
            raise CheckpointError(f"its dtype, {raw}, is not one that tensors can have")
        shape, strides = as_shape(extents), None
        name = os.path.splitext(os.path.basename(self.path))[0]
        entry = array_entry(
            (name,), name, "tensor", shape[::-1] if fortran else shape, as_dtype(raw)
        )
        if (end := file.tell() + entry.nbytes) > (size := self.sizes[self.path]):
            raise CheckpointError(f"it is truncated: its data end at byte {end} of {size}")
        if fortran:  # the file has the transposed array in C order
            entry = entry._replace(shape=shape, block=entry.block[::-1])
            strides = [math.prod(shape[:axis]) * raw.itemsize for axis in range(len(shape))]
        self.contents = Contents("npy", [ContainerEntry((), ""), entry])
        self.locations[name] = Location(file.tell(), raw.str, strides or None)

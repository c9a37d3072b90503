""".npy: one array, which is named after the file. Only this module knows of Fortran order."""

import io
import math
import os
import warnings
from typing import BinaryIO

import numpy as np

from ..layout.dtypes import EXTENDED, as_dtype, is_supported
from ..layout.values import as_shape
from .blocks import Location, raw_dtype
from .contents import ContainerEntry, Contents, array_entry
from .disk.draft import Pieces
from .extras import Extras
from .files import CheckpointError
from .names import shown
from .reader import Reader
from .sink import Sink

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


class NpySink(Sink):
    """Writes a .npy file, in C order."""

    widens = EXTENDED

    def __init__(self, path: str, contents: Contents, extras: Extras) -> None:
        super().__init__(path, contents, extras)
        if len(arrays := contents.arrays) != 1:
            some = f", among them {shown(arrays[0].keys)}" if arrays else ""
            raise ValueError(
                f"a .npy file holds one array, but there are {len(arrays)}{some}; "
                "write a file for each, or end the name in .nc or .safetensors"
            )

    def _lay_out(self, alignment: int) -> tuple[int, Pieces, list[int]]:
        entry, header = self.stored(self.contents.arrays[0]), io.BytesIO()
        fields = {"descr": raw_dtype(entry.dtype).str, "fortran_order": False, "shape": entry.shape}
        np.lib.format.write_array_header_1_0(header, fields)
        return header.tell() + entry.nbytes, [(0, header.getvalue())], [header.tell()]

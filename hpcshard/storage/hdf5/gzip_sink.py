"""Compressed netCDF-4. Each block is one chunk, which the process that has it compresses.

The first process keeps the file's image open. It has HDF5 store a blank of each chunk's size, so
that HDF5 builds its own index, and tells the others where the blanks went.
"""

import json
import math
import zlib
from typing import Any

import numpy as np

from ...plan.regions import slices
from ..blocks import Block, Bytes
from ..contents import ArrayEntry, Contents
from ..disk.draft import Pieces
from ..extras import Extras
from ..sink import Blocks, CompressingSink, Offset
from .image import Maker, SparseImage, new_file
from .library import h5py
from .netcdf_sink import NetcdfSink
from .schema import Variable

_LEVEL = 4  # netCDF4-python's default
_PART_BYTES, _PROBE = 1 << 18, 1 << 14  # bytes
_NOISE = 0.98  # of its size, to which a probe must shrink
_ZLIB_HEADER, _LAST_BLOCK = b"\x78\x5e", b"\x03\x00"


class GzipSink(NetcdfSink, CompressingSink):
    """Writes variables through HDF5's shuffle and deflate filters, which every reader has."""

    def __init__(self, path: str, contents: Contents, extras: Extras) -> None:
        super().__init__(path, contents, extras)
        self._arrays = contents.arrays
        self._numbers = {entry.path: number for number, entry in enumerate(self._arrays)}
        self._claimed: list[tuple[int, int]] = []
        self._places: dict[tuple[int, int], int] = {}

    def encode(self, entry: ArrayEntry, block: Block, data: Bytes) -> Bytes:
        if not _is_chunked(entry):
            return data
        data, itemsize = self._converted(entry, data), self.stored(entry).dtype.itemsize
        if block.shape != entry.block:  # a chunk at the edge has the full shape too
            padded = np.zeros((*entry.block, itemsize), np.uint8)
            padded[slices((0,) * len(block.shape), block.shape)] = data.reshape(*block.shape, -1)
            data = padded
        planes = np.ascontiguousarray(data.reshape(-1, itemsize).T)
        return np.frombuffer(_deflated(planes.ravel()), np.uint8)

    def claim(self, blocks: Blocks) -> bytes:
        rows = [(*self._chunk(e, block), len(data)) for e, block, data in blocks if _is_chunked(e)]
        self._claimed = [row[:2] for row in rows]
        return np.array(rows, "<i8").tobytes()

    def allot(self, claims: bytes) -> str:
        places = {}
        for array, number, size in sorted(np.frombuffer(claims, "<i8").reshape(-1, 3).tolist()):
            entry = self._arrays[array]
            corner = np.multiply(np.unravel_index(number, entry.grid), entry.block).tolist()
            self._datasets[array].write_direct_chunk(tuple(corner), self._image.blank(size))
            places[f"{array} {number}"], length = self._image.skipped[-1]
            assert length == size
        return json.dumps(places)

    def accept(self, allotted: str) -> None:
        places = json.loads(allotted)
        for array, number in self._claimed:
            self._places[array, number] = places[f"{array} {number}"]

    def write(self, entry: ArrayEntry, block: Block, encoded: Bytes) -> None:
        if not _is_chunked(entry):
            return super().write(entry, block, encoded)
        assert self._file is not None
        self._file.write(encoded, self._places.pop(self._chunk(entry, block)))

    def seal(self, notes: bytes) -> None:
        self._hdf5.close()
        self._draft.resize(self._image.size)
        self._draft.write(self._image.around(self._holes(self._offsets, self._image)))
        super().seal(notes)

    def _chunk(self, entry: ArrayEntry, block: Block) -> tuple[int, int]:
        return self._numbers[entry.path], block.number_in(entry)

    def _lay_out(self, alignment: int) -> tuple[int, Pieces, list[Offset]]:
        self._image = SparseImage()
        self._hdf5 = self.enter_context(new_file(self._image, 1, track_order=True))
        self._datasets = self._declare(self._hdf5)
        self._offsets = [
            None if _is_chunked(variable.entry) else self._place(variable, dataset, self._image)
            for variable, dataset in zip(self._schema.variables, self._datasets, strict=True)
        ]
        return 0, [], self._offsets

    def _creation(self, maker: Maker, variable: Variable) -> Any:
        creation = super()._creation(maker, variable)
        if _is_chunked(variable.entry):
            creation.set_chunk(variable.entry.block)
            creation.set_alloc_time(h5py.h5d.ALLOC_TIME_INCR)
            creation.set_shuffle()
            creation.set_deflate(_LEVEL)
        return creation


def _deflated(planes: Bytes) -> bytes:
    """Make one zlib stream, part by part.

    The low bytes of floats are noise, in which deflate's search for repeats is slowest and finds
    none. So a part that begins like that is searched only for runs.
    """
    pieces = [_ZLIB_HEADER]
    for at in range(0, len(planes), _PART_BYTES):
        part = planes[at : at + _PART_BYTES].data
        is_noise = len(zlib.compress(part[:_PROBE], 1)) > _NOISE * _PROBE
        strategy = zlib.Z_RLE if is_noise else zlib.Z_DEFAULT_STRATEGY
        deflate = zlib.compressobj(_LEVEL, wbits=-zlib.MAX_WBITS, strategy=strategy)
        pieces += [deflate.compress(part), deflate.flush(zlib.Z_SYNC_FLUSH)]
    return b"".join([*pieces, _LAST_BLOCK, zlib.adler32(planes.data).to_bytes(4)])


def _is_chunked(entry: ArrayEntry) -> bool:
    return math.prod(entry.shape) > 1

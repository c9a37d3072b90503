"""The table of formats, and the choice of one: by a file's content, or by a new file's name."""

import contextlib
import json
import os
from typing import BinaryIO

from .blocks import Location
from .classic import CLASSIC, ClassicReader
from .contents import Contents
from .extras import Extras
from .files import CheckpointError, check_regular, reason
from .hdf5.foreign import Datasets, Hdf5Reader
from .hdf5.gzip_sink import GzipSink
from .hdf5.native import NativeReader, NativeSink
from .hdf5.netcdf_sink import NetcdfSink
from .names import RESERVED
from .npy import NpyReader, NpySink
from .reader import Reader
from .sink import Sink
from .weights.folders import file_in
from .weights.index import IndexSink, SingleFileSink
from .weights.model_files import INDEX_SUFFIX
from .weights.safetensors import IndexReader, SafetensorsReader
from .zarr.reader import METADATA, ZARR, ZarrReader, metadata_in

READERS: dict[str, type[Reader]] = {
    "hpcshard": NativeReader,
    "hdf5": Hdf5Reader,
    CLASSIC: ClassicReader,
    ZARR: ZarrReader,
    "npy": NpyReader,
    "safetensors": SafetensorsReader,
    "safetensors index": IndexReader,
}
EXPORTS: dict[str, type[Sink]] = {
    **dict.fromkeys((".nc", ".nc4", ".h5", ".hdf5"), NetcdfSink),
    ".npy": NpySink,
    ".safetensors": SingleFileSink,
    INDEX_SUFFIX: IndexSink,
}
"""The formats for other programs, by the end of a new file's name."""

_HDF5 = b"\x89HDF\r\n\x1a\n"
_OTHERS = {
    b"PK\x03\x04": "it is a zip archive, as .npz and PyTorch files are; unpack or convert it",
    b"\x1f\x8b": "it is compressed with gzip; unpack it",
    b"version https://git-lfs": "it is a Git LFS pointer; fetch the data with 'git lfs pull'",
    _HDF5[:4]: "its HDF5 signature is damaged; was it copied in text mode?",
}


def export_suffix(path: str) -> str:
    """Return the key of `EXPORTS` that a new file's name ends in, or nothing."""
    return next(filter(path.lower().endswith, EXPORTS), "")


def sink_for(path: str) -> type[Sink]:
    """Return the sink with which `save` writes a file of some name."""
    return SingleFileSink if export_suffix(path) == ".safetensors" else NativeSink


def exporting_sink(path: str, contents: Contents, extras: Extras) -> Sink:
    """Make the sink with which `export` writes a file of some name."""
    kind = GzipSink if extras.compression else EXPORTS[export_suffix(path)]
    return kind(path, contents, extras)


def open_reader(path: str, *, thorough: bool = False) -> Reader:
    """Open a file and scan it. Any fault is a CheckpointError with only the reason."""
    try:
        check_regular(path := metadata_in(path) or file_in(path))
        with contextlib.ExitStack() as on_failure:
            file = on_failure.enter_context(open(path, "rb"))
            reader = on_failure.enter_context(READERS[_recognise(file, path)](path))
            file.seek(0)
            reader.scan(reader.hold(path, file), thorough)
            on_failure.pop_all()
        return reader
    except FileNotFoundError as error:
        raise CheckpointError("there is no such file") from error
    except (CheckpointError, PermissionError) as error:
        raise CheckpointError(reason(error)) from error
    except Exception as error:  # parsers meet damage in many ways
        raise CheckpointError(f"it is damaged or unreadable ({reason(error)})") from error


def reading(path: str, *, thorough: bool = False) -> Reader:
    """Open a file outside any job, with the path in the error."""
    try:
        return open_reader(path, thorough=thorough)
    except CheckpointError as error:
        raise CheckpointError(f"cannot read {path!r}: {error}") from error


def reader_to_text(reader: Reader) -> str:
    """Write what a reader's scan has found, so that other processes need none."""
    found = reader.locations, reader.sizes, reader.suits_mpio, reader.checksum_digests
    return json.dumps([reader.contents.to_record(), *found], ensure_ascii=False)


def reader_from_text(path: str, text: str) -> Reader:
    """Make a reader like the one that `reader_to_text` was given. It holds no file yet."""
    record, locations, *found = json.loads(text)
    reader = READERS[record["format"]](path)
    reader.contents = Contents.from_record(record)
    reader.locations = {name: Location(*fields) for name, fields in locations.items()}
    reader.sizes, reader.suits_mpio, reader.checksum_digests = found
    return reader


def _recognise(file: BinaryIO, path: str) -> str:
    head = file.read(64)
    if os.path.basename(path) in METADATA:
        return ZARR
    if head.startswith((b"CDF\x01", b"CDF\x02", b"CDF\x05")):
        return CLASSIC
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        return "safetensors"
    if _has_hdf5_signature(file):
        with Datasets(path) as datasets:
            return "hpcshard" if RESERVED in datasets.file else "hdf5"
    if head.decode(json.detect_encoding(head), "ignore").lstrip().startswith("{"):
        return "safetensors index"
    if head[8:9] == b"{" and b"\0" in head[:8]:  # a damaged length; text has no NUL
        return "safetensors"
    known = (text for magic, text in _OTHERS.items() if head.startswith(magic))
    unknown = "it is not HDF5, netCDF, safetensors or .npy, or its first bytes are damaged"
    raise CheckpointError(next(known, unknown) if head else "it is empty")


def _has_hdf5_signature(file: BinaryIO) -> bool:
    """Look at the start, and after a user block, whose size is a power of two."""
    offset, size = 0, os.fstat(file.fileno()).st_size
    while offset < size:
        file.seek(offset)
        if file.read(len(_HDF5)) == _HDF5:
            return True
        offset = max(2 * offset, 512)
    return False

"""Recognising a file by its content, and reading its table of contents."""

from __future__ import annotations

import json
import os
import stat
from typing import BinaryIO

from . import foreign, native, safetensors
from .contents import Contents
from .drivers import open_hdf5
from .errors import CheckpointError, reason
from .names import RESERVED

_HDF5 = b"\x89HDF\r\n\x1a\n"
_OTHERS = {
    b"CDF": "it is classic netCDF; convert it with 'nccopy -k netCDF-4'",
    b"PK\x03\x04": "it is a zip archive, as .npz and PyTorch files are; unpack or convert it",
    b"\x1f\x8b": "it is compressed with gzip; unpack it",
    b"version https://git-lfs": "it is a Git LFS pointer; fetch the data with 'git lfs pull'",
    _HDF5[:4]: "its HDF5 signature is damaged; was it copied in text mode?",
}


def read_contents(path: str, *, thorough: bool = False) -> Contents:
    """Read a file's table of contents. Any fault is a CheckpointError with only the reason."""
    try:
        return _read(path, thorough)
    except FileNotFoundError as error:
        raise CheckpointError("there is no such file") from error
    except (CheckpointError, PermissionError) as error:
        raise CheckpointError(reason(error)) from error
    except Exception as error:  # parsers meet damage in many ways
        raise CheckpointError(f"it is damaged or unreadable ({reason(error)})") from error


def contents_of(path: str, *, thorough: bool = False) -> Contents:
    """Read a file's table of contents outside any job, with the path in the error."""
    try:
        return read_contents(path, thorough=thorough)
    except CheckpointError as error:
        raise CheckpointError(f"cannot read {path!r}: {error}") from error


def _read(path: str, thorough: bool) -> Contents:
    mode = os.stat(path).st_mode
    if not stat.S_ISREG(mode):
        raise CheckpointError(
            "it is a directory" if stat.S_ISDIR(mode) else "it is not a regular file"
        )
    with open(path, "rb") as file:
        head = file.read(64)
        if head.startswith(b"\x93NUMPY"):
            return foreign.read_npy(path)
        if head[8:9] == b"{" and head[4:8] == bytes(4):
            return safetensors.read(path)
        is_hdf5 = _has_hdf5_signature(file)
    if is_hdf5:
        with open_hdf5(path) as hdf5:
            return (
                native.read(hdf5, thorough=thorough)
                if RESERVED in hdf5
                else foreign.read_hdf5(hdf5)
            )
    if head.decode(json.detect_encoding(head), "ignore").lstrip().startswith("{"):
        return safetensors.read_index(path)
    if head[8:9] == b"{" and b"\0" in head[:8]:  # a damaged length; text has no NUL
        return safetensors.read(path)
    known = (text for magic, text in _OTHERS.items() if head.startswith(magic))
    unknown = "it is not HDF5, netCDF-4, safetensors or .npy, or its first bytes are damaged"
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

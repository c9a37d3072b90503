"""Compression filters that HDF5 gets from plugins, such as zstd, Blosc and LZ4."""

import contextlib
import importlib
from collections.abc import Sequence
from typing import Any

from .library import h5py

_FIRST_PLUGIN = 256  # HDF5 keeps the lower numbers for its own filters
_NAMES = {307: "bzip2", 32001: "blosc", 32004: "lz4", 32008: "bitshuffle", 32015: "zstd"}


def plugin_filters(plist: Any) -> set[int]:
    """Return the numbers of those of a dataset's filters that are no part of HDF5."""
    numbers = {plist.get_filter(k)[0] for k in range(plist.get_nfilters())}
    return {number for number in numbers if number >= _FIRST_PLUGIN}


def provide_filters(numbers: Sequence[int]) -> str | None:
    """Give this process some filters. If one stays missing, say what to do."""
    if not all(map(h5py.h5z.filter_avail, numbers)):
        with contextlib.suppress(ImportError):  # it is an extra
            importlib.import_module("hdf5plugin")  # which registers its filters
    for number in numbers:
        if not h5py.h5z.filter_avail(number):
            name = f" ({_NAMES[number]})" if number in _NAMES else ""
            return (
                f"it needs the HDF5 filter {number}{name}; the usual ones come with "
                "pip install hdf5plugin, and others are found through HDF5_PLUGIN_PATH"
            )
    return None

"""Opening a store's arrays and groups. This is the one module that imports zarr."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.abc.store import RangeByteRequest
from zarr.core.buffer.cpu import NDBuffer
from zarr.storage import LocalStore

_BLOSC_HEADER = 16  # bytes, of which the last 4 give the size of the whole


class _CheckedStore(LocalStore):
    """Refuses the truncated chunks that zarr would take for missing ones, or read past."""

    declared_size: Callable[[NDArray[np.uint8]], int] | None = None
    """Finds in a chunk's first bytes how long it has to be."""

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        found = await super().get(key, prototype, byte_range)
        if found is None:
            if os.path.lexists(self.root / key):
                raise OSError(f"{key!r} is there, but is no file or a link that leads nowhere")
            return None
        least = 1
        if isinstance(byte_range, RangeByteRequest):
            least = byte_range.end - byte_range.start
        elif byte_range is None and self.declared_size:
            least = self.declared_size(found.as_numpy_array().view(np.uint8))
        if len(found) < least:
            raise OSError(f"its file {key!r} is truncated")
        return found


def open_node(folder: str, version: Any, *, is_array: bool) -> Any:
    """Open an array or a group by its own metadata, since consolidated ones may be out of date."""
    store = _CheckedStore(folder, read_only=True)
    with warnings.catch_warnings(action="ignore"):  # of what other libraries might not read
        if not is_array:
            return zarr.open_group(store, mode="r", zarr_format=version, use_consolidated=False)
        array: Any = zarr.open_array(store, mode="r", zarr_format=version)
    last = array.metadata.codecs[-1] if version == 3 else array.metadata.compressor
    if "Blosc" in type(last).__name__:
        store.declared_size = _blosc_size
    elif array.shards and last.to_dict()["configuration"].get("index_location") == "start":
        count = math.prod(array.shards) // math.prod(array.chunks)
        store.declared_size = lambda data: _shard_size(data, count)
    return array


def read_into(array: Any, ranges: Sequence[range], out: NDArray[Any]) -> None:
    """Read some elements of an array, without a copy in between."""
    if ranges:
        index = tuple(slice(r.start, r.stop, r.step) for r in ranges)
        array.get_basic_selection(index, out=NDBuffer.from_numpy_array(out))
    else:
        out[...] = array[...]


def _blosc_size(data: NDArray[np.uint8]) -> int:
    """Blosc trusts this size, and decodes whatever follows a shorter chunk in memory."""
    return max(int.from_bytes(data[12:_BLOSC_HEADER].tobytes(), "little"), _BLOSC_HEADER)


def _shard_size(data: NDArray[np.uint8], count: int) -> int:
    """An index at a shard's start outlives a truncation, unlike one at its end."""
    if len(data) < 16 * count:
        return 16 * count
    places = data[: 16 * count].view("<u8").reshape(count, 2)
    return int(places[places[:, 0] != np.iinfo(np.uint64).max].sum(axis=1).max(initial=0))

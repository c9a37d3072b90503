"""hpcshard's own format: an ordinary HDF5 file, described in docs/format.rst."""

from __future__ import annotations

import functools
import io
import itertools
import os
from typing import Any

import numpy as np
import xxhash

from ..layout.layout import Ints
from ..plan.reshard_plan import ReshardPlan, plan_from, ranks_of, route_of
from .blocks import block_count
from .contents import Contents, Entry
from .errors import CheckpointError
from .files import Skeleton
from .names import RESERVED

VERSION = 1

_MOST_RANKS_IN_TABLE = 256
_FEW_ARRAYS = 256
_PAGE = 4096


def lay_out(contents: Contents) -> Skeleton:
    """Build a file's metadata in memory, with room for the arrays and their checksums."""
    import h5py

    image = _SparseImage()
    with h5py.File(
        image,
        "w",
        libver=("v108", "v108"),  # from then on HDF5's metadata have checksums, and may be large
        alignment_threshold=1 << 16,
        alignment_interval=_PAGE,
    ) as file:
        writer = _Writer(file)
        for entry in contents.arrays:
            attrs = contents.attributes(entry)
            entry.node["offset"] = writer.dataset(entry.path, entry.shape, entry.raw_dtype, attrs)
        own = file.create_group(RESERVED)
        own.attrs["version"] = VERSION
        count = sum(map(block_count, contents.arrays))
        checksums = writer.dataset(f"{RESERVED}/checksums", (count,), np.dtype("<u8"), {})
        size = writer.dataset(f"{RESERVED}/size", (), np.dtype("<u8"), {})
        manifest = contents.to_text().encode(errors="surrogatepass")
        dataset = own.create_dataset("manifest", data=np.frombuffer(manifest, np.uint8))
        dataset.attrs["xxh3"] = np.uint64(xxhash.xxh3_64_intdigest(manifest))
        for entry in contents.entries:
            if (
                entry.kind == "plan"
                and (table := _transfers(plan_from(entry.node["value"]))) is not None
            ):
                dataset = own.create_dataset(f"plans/{entry.path}", data=table)
                dataset.attrs["columns"] = np.bytes_("stage, sender, receiver, start..., shape...")
    offsets = [entry.node["offset"] for entry in contents.arrays]
    image.seek(size)
    image.write(image.size.to_bytes(8, "little"))
    pieces = image.around([(entry.node["offset"], entry.nbytes) for entry in contents.arrays])
    return Skeleton(image.size, pieces, offsets, checksums if count else None)


def read(file: Any, *, thorough: bool) -> Contents:
    """Read the table of contents of an open checkpoint; if ``thorough``, check every dataset."""
    own = file[RESERVED]
    if (version := own.attrs["version"]) != VERSION:
        raise CheckpointError(
            f"it has format version {version}, but this hpcshard reads up to {VERSION}; upgrade it"
        )
    size = os.path.getsize(file.filename)
    if own["manifest"].nbytes > size * 1000 or own["checksums"].nbytes > size:
        raise CheckpointError("its table of contents is larger than the file")
    manifest = own["manifest"][()].tobytes()
    if xxhash.xxh3_64_intdigest(manifest) != own["manifest"].attrs["xxh3"]:
        raise CheckpointError(f"its table of contents, /{RESERVED}/manifest, is damaged")
    contents = Contents.from_text(manifest.decode(errors="surrogatepass"))
    arrays, checksums = contents.arrays, own["checksums"][()].tolist()
    ends = [0, *itertools.accumulate(map(block_count, arrays))]
    if ends[-1] != len(checksums):
        raise CheckpointError(f"it has {len(checksums)} checksums for {ends[-1]} blocks")
    for entry, (first, stop) in zip(arrays, itertools.pairwise(ends), strict=True):
        entry.node["checksums"] = checksums[first:stop]
    # Opening thousands of datasets is slow, so the manifest has their offsets. Those hold unless
    # a tool such as h5repack or h5py has changed the file.
    if thorough or len(arrays) <= _FEW_ARRAYS or own["size"][()] != size:
        for entry in arrays:
            _locate(file, entry)
    return contents


def _locate(file: Any, entry: Entry) -> None:
    """Note where an array's dataset is now, or the problem that reading it is to raise."""
    from h5py import h5d

    try:
        dataset = h5d.open(file.id, entry.path.encode())
        if dataset.shape != entry.shape or not dataset.get_type().equal(_type(entry.raw_dtype)):
            entry.node["problem"] = "is not as it was saved"
        entry.node["offset"] = dataset.get_offset()  # None if it has been chunked
    except (KeyError, OSError, RuntimeError, ValueError):
        entry.node["problem"] = "is damaged or missing"


class _Writer:
    """Creates datasets whose place is fixed at once. h5py's high level is several times slower."""

    def __init__(self, file: Any) -> None:
        from h5py import h5d, h5p, h5s, h5t

        self._file = file.id
        self._scalar = h5s.create(h5s.SCALAR)
        self._space = functools.cache(h5s.create_simple)
        self._link = h5p.create(h5p.LINK_CREATE)
        self._link.set_create_intermediate_group(True)
        self._link.set_char_encoding(h5t.CSET_UTF8)
        self._creation = h5p.create(h5p.DATASET_CREATE)
        self._creation.set_alloc_time(h5d.ALLOC_TIME_EARLY)
        self._creation.set_fill_time(h5d.FILL_TIME_NEVER)
        self._creation.set_obj_track_times(False)

    def dataset(self, path: str, shape: tuple[int, ...], dtype: Any, attrs: dict[str, str]) -> int:
        from h5py import h5a, h5d

        space = self._space(shape) if shape else self._scalar
        dataset = h5d.create(
            self._file, path.encode(), _type(dtype), space, self._creation, self._link
        )
        for name, text in attrs.items():
            value, kind = _attribute(text)
            h5a.create(dataset, name.encode(), kind, self._scalar).write(value, kind)
        return int(dataset.get_offset() or 0)


@functools.lru_cache(maxsize=64)
def _type(dtype: Any) -> Any:
    from h5py import h5t

    return h5t.py_create(dtype, logical=True)


@functools.lru_cache(maxsize=256)
def _attribute(text: str) -> tuple[Any, Any]:
    value = np.array(text.encode())  # of fixed length, so that HDF5's checksums cover it
    return value, _type(value.dtype)


@functools.lru_cache(maxsize=16)
def _transfers(plan: ReshardPlan) -> Ints | None:
    """Tabulate who sends which box to whom, for people and tools. Loading does not read it."""
    if len(ranks := ranks_of(plan)) > _MOST_RANKS_IN_TABLE:
        return None
    rows = [
        [number, rank, box.peer, *box.name[-1], *box.shape]
        for number, stage in enumerate(route_of(plan, None).stages)
        for rank in ranks.tolist()
        for box in stage.transfers(rank)[0]
    ]
    return np.array(rows, np.int64).reshape(len(rows), 3 + 2 * len(plan.src.shape))


class _SparseImage(io.RawIOBase):
    """A file in memory that keeps only the pages written to.

    HDF5 recovers badly from a failed write, so it never gets to make one.
    """

    def __init__(self) -> None:
        self.size = self._at = 0
        self._pages: dict[int, bytearray] = {}

    def around(self, holes: list[tuple[int, int]]) -> list[tuple[int, bytes]]:
        """Return the bytes between some ranges, each given as offset and length.

        On NFS, zeros that one node has cached would later replace what another has written there.
        """
        pieces, self._at = [], 0
        for start, length in [*sorted(hole for hole in holes if hole[1]), (self.size, 0)]:
            if start > self._at:
                pieces.append((self._at, self.read(start - self._at)))
            self._at = start + length
        return pieces

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self.size)[whence]
        return self._at

    def tell(self) -> int:
        return self._at

    def truncate(self, size: int | None = None) -> int:
        self.size = self._at if size is None else size
        return self.size

    def write(self, data: Any) -> int:
        done = self._transfer(memoryview(data), writing=True)
        self.size = max(self.size, self._at)
        return done

    def readinto(self, buffer: Any) -> int:
        return self._transfer(memoryview(buffer), writing=False)

    def _transfer(self, data: memoryview, *, writing: bool) -> int:
        data, done = data.cast("B"), 0
        while done < len(data):
            number, start = divmod(self._at + done, _PAGE)
            count = min(_PAGE - start, len(data) - done)
            page = self._pages.get(number) or bytearray(_PAGE)
            if writing:
                page[start : start + count] = data[done : done + count]
                self._pages[number] = page
            else:
                data[done : done + count] = page[start : start + count]
            done += count
        self._at += done
        return done

"""hpcshard's own format: an ordinary HDF5 file, described in docs/format.rst."""

import functools
import io
import json
import os
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest as checksum

from ...layout.layout import Ints
from ...plan.reshard_plan import ReshardPlan, plan_from, route_of
from ...plan.tables import ranks_of
from ..blocks import Block, Bytes, Location, raw_dtype
from ..contents import ArrayEntry, Contents, ValueEntry, dataset_attributes
from ..files import CheckpointError, write_all
from ..names import RESERVED
from ..reader import CHANGED
from ..sink import Pieces, Sink
from .filters import plugin_filters, provide_filters
from .foreign import Datasets, Hdf5Reader
from .library import h5py

VERSION = 1

_MOST_RANKS_IN_TABLE = 256
_COLUMNS = "stage, sender, receiver, start..., shape..."
_FEW_ARRAYS = 256
_PAGE = 4096
_CHECKSUMS = f"{RESERVED}/checksums"
_CHECKSUMS_AT_ONCE = 512
_UINT64 = np.dtype("<u8")


class NativeReader(Hdf5Reader):
    """Reads a checkpoint. A process reads the checksums of its own blocks, a few at a time."""

    _checksums: tuple[int, list[int]] = -1, []

    def _scan(self, file: Any, thorough: bool) -> None:
        own, size = file[RESERVED], self.sizes[self.path]
        if (version := own.attrs["version"]) != VERSION:
            known = f"this hpcshard reads up to {VERSION}"
            raise CheckpointError(f"it has format version {version}, but {known}; upgrade it")
        stored, table = own["manifest"], own["checksums"]
        filters = sorted(plugin_filters(table.id.get_create_plist()))  # if it was repacked
        provide_filters([*filters, *plugin_filters(stored.id.get_create_plist())])
        if stored.nbytes > size * 1000 or table.nbytes > size:
            raise CheckpointError("its table of contents is larger than the file")
        manifest = stored[()].tobytes()
        if checksum(manifest) != stored.attrs["xxh3"]:
            raise CheckpointError(f"its table of contents, /{RESERVED}/manifest, is damaged")
        record = json.loads(manifest.decode(errors="surrogatepass"))
        self.contents, checksums = Contents.from_record(record), table[()].astype(_UINT64)
        if (count := self.contents.block_numbers[1]) != len(checksums):
            raise CheckpointError(f"it has {len(checksums)} checksums for {count} blocks")
        for at in range(0, count, _CHECKSUMS_AT_ONCE):
            self.checksum_digests.append(checksum(checksums[at : at + _CHECKSUMS_AT_ONCE].data))
        # Opening thousands of datasets is slow, so the manifest has their offsets. Those hold
        # unless a tool such as h5repack or h5py has changed the file.
        arrays = self.contents.arrays
        if thorough or len(arrays) <= _FEW_ARRAYS or own["size"][()] != size:
            self.locations = {entry.path: _locate(file, entry) for entry in arrays}
        else:
            placed = (e for e in record["entries"] if "offset" in e)
            self.locations = {e["path"]: Location(e["offset"]) for e in placed}
        self.locations[_CHECKSUMS] = Location(table.id.get_offset(), filters=filters)

    def _is_sound(self, entry: ArrayEntry, block: Block, data: Bytes) -> bool:
        firsts, count = self.contents.block_numbers
        number, at = divmod(firsts[entry.path] + block.number_in(entry), _CHECKSUMS_AT_ONCE)
        if number != self._checksums[0]:
            start = number * _CHECKSUMS_AT_ONCE
            found = np.empty(min(_CHECKSUMS_AT_ONCE, count - start), _UINT64)
            table = ArrayEntry((), _CHECKSUMS, "array", (count,), _UINT64, (_CHECKSUMS_AT_ONCE,))
            self._fill(table, Block((start,), found.shape), found.view(np.uint8))
            if checksum(found.data) != self.checksum_digests[number]:  # a node's cache may be stale
                raise CheckpointError(CHANGED)
            self._checksums = number, found.tolist()
        return checksum(data.data) == self._checksums[1][at]


class NativeSink(Sink):
    """Writes a checkpoint. Its notes are pairs of a block's number in the file and its checksum."""

    def __init__(self, path: str, contents: Contents) -> None:
        super().__init__(path, contents)
        self._firsts, self._count = contents.block_numbers
        self._notes: list[tuple[int, int]] = []
        self._datasets: Datasets | None = None

    def open_parallel(self, comm: Any) -> Datasets:
        """Write through parallel HDF5, until that is closed."""
        self._datasets = Datasets(self.temporary, "r+", comm)
        return self._datasets

    def encode(self, entry: ArrayEntry, block: Block, data: Bytes) -> Bytes:
        number = self._firsts[entry.path] + block.number_in(entry)
        self._notes.append((number, checksum(data.data)))
        return data

    def write(self, entry: ArrayEntry, block: Block, encoded: Bytes) -> None:
        if self._datasets is None:
            super().write(entry, block, encoded)
        else:  # independently: a collective write that fails on one rank hangs the rest
            dataset, *spaces = self._datasets.select(entry.path, block)
            dataset.write(*spaces, np.ndarray(block.shape, raw_dtype(entry.dtype), encoded))

    def finish(self) -> bytes:
        super().finish()
        return np.array(self._notes, _UINT64).tobytes()

    def commit(self, notes: bytes) -> None:
        numbers, values = np.frombuffer(notes, _UINT64).reshape(-1, 2).T
        checksums = np.zeros(self._count, _UINT64)
        checksums[numbers] = values
        write_all(self._descriptor, checksums.tobytes(), self._checksums_at)
        super().commit(notes)

    def _lay_out(self) -> tuple[int, Pieces, list[int]]:
        image, record, holes, plans = _SparseImage(), self.contents.to_record(), [], []
        with h5py.File(
            image,
            "w",
            libver=("v108", "v108"),  # from then on metadata have checksums, and may be large
            alignment_threshold=1 << 16,
            alignment_interval=_PAGE,
        ) as file:
            maker = _DatasetMaker(file)
            for entry, fields in zip(self.contents.entries, record["entries"], strict=True):
                if isinstance(entry, ArrayEntry):
                    attrs, raw = dataset_attributes(entry), raw_dtype(entry.dtype)
                    fields["offset"] = maker.dataset(entry.path, entry.shape, raw, attrs)
                    holes.append((fields["offset"], entry.nbytes))
                elif isinstance(entry, ValueEntry) and entry.kind == "plan":
                    plans.append(entry)
            own = file.create_group(RESERVED)
            own.attrs["version"] = VERSION
            self._checksums_at = maker.dataset(_CHECKSUMS, (self._count,), _UINT64, {})
            holes.append((self._checksums_at, self._count * _UINT64.itemsize))
            size_at = maker.dataset(f"{RESERVED}/size", (), _UINT64, {})
            manifest = json.dumps(record, ensure_ascii=False).encode(errors="surrogatepass")
            dataset = own.create_dataset("manifest", data=np.frombuffer(manifest, np.uint8))
            dataset.attrs["xxh3"] = np.uint64(checksum(manifest))
            for plan in plans:
                if (table := _transfers(plan_from(plan.value))) is not None:
                    dataset = own.create_dataset(f"plans/{plan.path}", data=table)
                    dataset.attrs["columns"] = np.bytes_(_COLUMNS)
        image.seek(size_at)
        image.write(image.size.to_bytes(8, "little"))
        return image.size, image.around(holes), [offset for offset, _ in holes[:-1]]


def _locate(file: Any, entry: ArrayEntry) -> Location:
    """Find where an array's dataset is now, or the problem that reading it is to raise."""
    try:
        dataset = h5py.h5d.open(file.id, entry.path.encode())
        if (dataset.shape, dataset.get_type()) != (entry.shape, _type(raw_dtype(entry.dtype))):
            return Location(problem="is not as it was saved")
        if (offset := dataset.get_offset()) is not None:
            return Location(offset)
        return Location(filters=sorted(plugin_filters(dataset.get_create_plist())))  # repacked
    except (KeyError, OSError, RuntimeError, ValueError):
        return Location(problem="is damaged or missing")


class _DatasetMaker:
    """Creates datasets whose place is fixed at once. h5py's high level is several times slower."""

    def __init__(self, file: Any) -> None:
        h5d, h5p, h5s, h5t = h5py.h5d, h5py.h5p, h5py.h5s, h5py.h5t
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
        space = self._space(shape) if shape else self._scalar
        dataset = h5py.h5d.create(
            self._file, path.encode(), _type(dtype), space, self._creation, self._link
        )
        for name, text in attrs.items():
            value, kind = _attribute(text)
            h5py.h5a.create(dataset, name.encode(), kind, self._scalar).write(value, kind)
        return int(dataset.get_offset() or 0)


@functools.lru_cache(maxsize=64)
def _type(dtype: Any) -> Any:
    return h5py.h5t.py_create(dtype, logical=True)


@functools.lru_cache(maxsize=256)
def _attribute(text: str) -> tuple[Any, Any]:
    value = np.array(text.encode())  # of fixed length, so that HDF5's checksums cover it
    return value, _type(value.dtype)


@functools.lru_cache(maxsize=16)
def _transfers(plan: ReshardPlan) -> Ints | None:
    """Tabulate who sends which box to whom, for people and tools. Loading does not read it."""
    if len(ranks := ranks_of(plan.src, plan.dst)) > _MOST_RANKS_IN_TABLE:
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

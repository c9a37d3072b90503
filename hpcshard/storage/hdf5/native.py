"""hpcshard's own format: an ordinary HDF5 file, described in docs/format.rst."""

import functools
import json
import math
from typing import Any

import numpy as np
from xxhash import xxh3_64
from xxhash import xxh3_64_intdigest as checksum

from ...layout.layout import Ints, cycles_of
from ...plan.reshard_plan import ReshardPlan, plan_from, route_of
from ...plan.tables import ranks_of
from ..blocks import Block, Bytes, Location, raw_dtype
from ..contents import ArrayEntry, Contents, Entry, ValueEntry, dataset_attributes
from ..disk.draft import Pieces
from ..extras import TEXT, Attribute, Extras
from ..files import CheckpointError, read_all
from ..names import RESERVED
from ..reader import CHANGED
from ..sink import Sink
from .attributes import labels_of
from .filters import plugin_filters, provide_filters
from .foreign import Datasets, Hdf5Reader
from .image import Maker, SparseImage, hdf5_type, new_file
from .library import h5py

VERSION = 1

_MOST_RANKS_IN_TABLE = 256
_COLUMNS = "stage, sender, receiver, start..., shape..."
_FEW_ARRAYS = 32
_CHECKSUMS = f"{RESERVED}/checksums"
_CHECKSUMS_AT_ONCE = 512
_HASHED_AT_ONCE = 512 << 10  # bytes, which are still in the core's own cache after their read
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
        if "dims" not in record and (self.contents.attr_dtypes or self.contents.attrs):
            self._find_dims(file)
        self.locations[_CHECKSUMS] = Location(table.id.get_offset(), filters=filters)

    def _find_dims(self, file: Any) -> None:
        """Read the dimension names of a converted file whose manifest lacks them."""
        for entry in self.contents.arrays:
            dataset = file.get(entry.path)
            if isinstance(dataset, h5py.Dataset) and any(labels := labels_of(dataset)):
                self.contents.dims[entry.path] = labels

    def fingerprint(self, entry: ArrayEntry) -> object:
        blocks = range(math.prod(entry.grid))
        return entry.shape, entry.dtype, entry.block, [self._checksum(entry, k) for k in blocks]

    def _fill_and_verify(self, entry: ArrayEntry, block: Block, data: Bytes, verify: bool) -> bool:
        location = self.locations[entry.path]
        if not verify or location.offset is None or self._parallel:
            self._fill(entry, block, data)
            return not verify or checksum(data.data) == self._checksum(
                entry, block.number_in(entry)
            )
        file, start, state = self.hold(self.path), location.offset_of(entry, block), xxh3_64()
        for at in range(0, len(data), _HASHED_AT_ONCE):
            read_all(file.fileno(), piece := data[at : at + _HASHED_AT_ONCE].data, start + at)
            state.update(piece)
        return state.intdigest() == self._checksum(entry, block.number_in(entry))

    def _checksum(self, entry: ArrayEntry, block_number: int) -> int:
        firsts, count = self.contents.block_numbers
        number, at = divmod(firsts[entry.path] + block_number, _CHECKSUMS_AT_ONCE)
        if number != self._checksums[0]:
            start = number * _CHECKSUMS_AT_ONCE
            found = np.empty(min(_CHECKSUMS_AT_ONCE, count - start), _UINT64)
            table = ArrayEntry((), _CHECKSUMS, "array", (count,), _UINT64, (_CHECKSUMS_AT_ONCE,))
            self._fill(table, Block((start,), found.shape), found.view(np.uint8))
            if checksum(found.data) != self.checksum_digests[number]:  # a node's cache may be stale
                raise CheckpointError(CHANGED)
            self._checksums = number, found.tolist()
        return self._checksums[1][at]


class NativeSink(Sink):
    """Writes a checkpoint. Its notes are pairs of a block's number in the file and its checksum."""

    takes, arrays_only, can_link = ("dims", "attrs"), False, True

    def __init__(self, path: str, contents: Contents, extras: Extras) -> None:
        super().__init__(path, contents, extras)
        self._firsts, self._count = contents.block_numbers
        self._notes: list[tuple[int, int]] = []
        self._datasets: Datasets | None = None

    @staticmethod
    def holds(entry: Entry, name: str, attribute: Attribute) -> bool:
        return not isinstance(entry, ArrayEntry) or name not in dataset_attributes(entry)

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

    def seal(self, notes: bytes) -> None:
        numbers, values = np.frombuffer(notes, _UINT64).reshape(-1, 2).T
        checksums = np.zeros(self._count, _UINT64)
        checksums[numbers] = values
        for entry in (entry for entry in self.contents.arrays if entry.path in self.links):
            blocks = np.arange(math.prod(entry.grid))
            to, source = self._firsts[entry.path], self._firsts[self.links[entry.path]]
            checksums[to + blocks] = checksums[source + blocks]
        self._draft.write([(self._checksums_at, checksums.tobytes())])
        super().seal(notes)

    def _lay_out(self, alignment: int) -> tuple[int, Pieces, list[int]]:
        image, record, holes, plans = SparseImage(), self.contents.to_record(), [], []
        with new_file(image, alignment) as file:
            maker = Maker(file)
            for entry, fields in zip(self.contents.entries, record["entries"], strict=True):
                if isinstance(entry, ArrayEntry):
                    fields["offset"] = self._dataset(maker, entry)
                    holes.append((fields["offset"], entry.nbytes))
                elif isinstance(entry, ValueEntry) and entry.kind == "plan":
                    plans.append(entry)
                elif attrs := self.extras.attrs.get(entry.path):
                    maker.annotate(file.require_group(entry.path or "/").id, attrs)
            own = file.create_group(RESERVED)
            own.attrs["version"] = VERSION
            table = maker.dataset(_CHECKSUMS, (self._count,), hdf5_type(_UINT64))
            self._checksums_at = table.get_offset() or 0
            holes.append((self._checksums_at, self._count * _UINT64.itemsize))
            size_at = maker.dataset(f"{RESERVED}/size", (), hdf5_type(_UINT64)).get_offset()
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

    def _dataset(self, maker: Maker, entry: ArrayEntry) -> int:
        """Create an array's dataset, and return its offset."""
        if entry.path in self.links:
            first = self.links[entry.path].encode()
            maker.file.links.create_hard(entry.path.encode(), maker.file, first, lcpl=maker.link)
            return int(h5py.h5d.open(maker.file, first).get_offset())
        dataset = maker.dataset(entry.path, entry.shape, hdf5_type(raw_dtype(entry.dtype)))
        own = {name: Attribute(TEXT, text) for name, text in dataset_attributes(entry).items()}
        maker.annotate(dataset, self.extras.attrs.get(entry.path, {}) | own)
        for axis, name in enumerate(self.extras.dims.get(entry.path, ())):
            h5py.h5ds.set_label(dataset, axis, name.encode(errors="surrogateescape"))
        return int(dataset.get_offset() or 0)


def _locate(file: Any, entry: ArrayEntry) -> Location:
    """Find where an array's dataset is now, or the problem that reading it is to raise."""
    try:
        dataset = h5py.h5d.open(file.id, entry.path.encode())
        if (dataset.shape, dataset.get_type()) != (entry.shape, hdf5_type(raw_dtype(entry.dtype))):
            return Location(problem="is not as it was saved")
        if (offset := dataset.get_offset()) is not None:
            return Location(offset)
        return Location(filters=sorted(plugin_filters(dataset.get_create_plist())))  # repacked
    except (KeyError, OSError, RuntimeError, ValueError):
        return Location(problem="is damaged or missing")


@functools.lru_cache(maxsize=16)
def _transfers(plan: ReshardPlan) -> Ints | None:
    """Tabulate who sends which box to whom, for people and tools. Loading does not read it."""
    if len(ranks := ranks_of(plan.src, plan.dst)) > _MOST_RANKS_IN_TABLE:
        return None
    if cycles_of(plan.src) or cycles_of(plan.dst):  # their transfers are no boxes of the array
        return None
    rows = [
        [number, rank, box.peer, *box.name[-1], *box.source.shape]
        for number, stage in enumerate(route_of(plan, None).stages)
        for rank in ranks.tolist()
        for box in stage.transfers(rank)[0]
    ]
    return np.array(rows, np.int64).reshape(len(rows), 3 + 2 * len(plan.src.shape))

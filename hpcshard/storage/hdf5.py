"""HDF5 and netCDF-4 files that other programs wrote, and blocks that go through HDF5."""

import contextlib
import math
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from ..layout.dtypes import DTYPES, EXTENDED, as_bits, as_dtype, is_supported
from ..layout.values import as_shape
from ..plan.boxes import block_shape
from .blocks import Block, Bytes, Location, raw_dtype
from .contents import BLOCK_BYTES, DEEPEST, ArrayEntry, ContainerEntry, Contents, Keys, array_entry
from .files import CheckpointError
from .reader import Reader

_LONGEST_MPIO_NAME = 200  # Open MPI derives longer names from it, and crashes if they overflow
_WORTH_OPENING = 1 << 20  # bytes; opening a smaller dataset takes longer than reading it
_LARGEST_ATTRIBUTE = 1 << 16
_MOST_NAMES = 8  # of one group, since links to links multiply
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"


class _LazyH5py:
    """h5py, imported at its first use: a parallel build starts MPI when it is imported."""

    def __getattr__(self, name: str) -> Any:
        import h5py

        return getattr(h5py, name)


h5py = _LazyH5py()


class Datasets(contextlib.ExitStack):
    """The blocks of an HDF5 file. With ``comm``, all its ranks open and close it together."""

    def __init__(self, path: str, mode: str = "r", comm: Any = None) -> None:
        super().__init__()
        self._latest: tuple[ArrayEntry, Any] | None = None
        self.file = self.enter_context(_open_file(path, mode, comm))

    def select(self, entry: ArrayEntry, block: Block) -> tuple[Any, Any, Any]:
        """Return a block's dataset, and its spaces in memory and in the file."""
        if self._latest is None or self._latest[0] is not entry:
            name = entry.path.encode(errors="surrogateescape")
            self._latest = entry, h5py.h5d.open(self.file.id, name)
        dataset = self._latest[1]
        if block.shape == entry.shape:
            return dataset, h5py.h5s.ALL, h5py.h5s.ALL
        stored = dataset.get_space()
        stored.select_hyperslab(block.start, block.shape)
        return dataset, h5py.h5s.create_simple(block.shape), stored


class Hdf5Reader(Reader):
    """Reads the numeric datasets of a file, nested as its groups are."""

    _datasets: Datasets | None = None
    _parallel = False
    small_at_offsets = False
    """Whether small arrays bypass parallel HDF5."""

    def scan(self, file: BinaryIO, thorough: bool) -> None:
        # MPICH takes what precedes a colon for a driver.
        name = os.fsencode(os.path.basename(self.path))
        self.suits_mpio = ":" not in self.path and len(name) <= _LONGEST_MPIO_NAME
        # While it is open here without locks, the user's code could not open it with them.
        with self._open() as datasets:
            self._scan(datasets.file, thorough)

    def open_parallel(self, comm: Any) -> Datasets:
        """Read through parallel HDF5, until that is closed."""
        self._datasets, self._parallel = Datasets(self.path, "r", comm), True
        return self._datasets

    def _fill(self, entry: ArrayEntry, block: Block, data: Bytes) -> None:
        location = self.locations[entry.path]
        small = self.small_at_offsets and entry.nbytes < _WORTH_OPENING
        if location.offset is not None and (small or not self._parallel):
            return super()._fill(entry, block, data)
        self._datasets = self._datasets or self.enter_context(self._open())
        dataset, *spaces = self._datasets.select(entry, block)
        dataset.read(*spaces, np.ndarray(block.shape, raw_dtype(entry.dtype, location.raw), data))

    @contextlib.contextmanager
    def _open(self) -> Iterator[Datasets]:
        """Open the file anew, as HDF5 needs its name to follow links."""
        self.check_not_replaced()  # or HDF5 might call its successor damaged
        with Datasets(self.path) as datasets:
            self.check_not_replaced()
            yield datasets

    def _scan(self, file: Any, thorough: bool) -> None:
        self.contents = Contents("hdf5")
        self._visit(file, (), [], Counter())

    def _visit(self, group: Any, keys: Keys, above: list[Any], seen: Counter[Any]) -> None:
        if len(keys) > DEEPEST:
            raise CheckpointError(f"its groups are nested more than {DEEPEST} levels deep")
        seen[group.id] += 1
        self.contents.entries.append(ContainerEntry(keys, "/".join(map(str, keys))))
        for name in group.id:
            inner = (*keys, name.decode(errors="surrogateescape"))
            path = "/".join(map(str, inner))
            try:
                found = h5py.h5o.open(group.id, name)
            except (KeyError, OSError, RuntimeError):
                if group.id.links.get_info(name).type == h5py.h5l.TYPE_HARD:
                    raise
                self.contents.skipped.append(f"{path!r} (a link that leads nowhere)")
                continue
            if found.fileno != group.id.fileno:  # MPI opens files together, but ranks read apart
                self.suits_mpio = False
            if isinstance(found, h5py.h5d.DatasetID):
                self._add_dataset(h5py.Dataset(found), inner, path)
            elif isinstance(found, h5py.h5g.GroupID):
                if found in (*above, group.id) or seen[found] >= _MOST_NAMES:
                    self.contents.skipped.append(f"{path!r} (another name of a group)")
                else:
                    self._visit(h5py.Group(found), inner, [*above, group.id], seen)

    def _add_dataset(self, dataset: Any, keys: Keys, path: str) -> None:
        attrs = _attributes(dataset)
        if str(attrs.get("NAME", "")).startswith(_BARE_DIMENSION):
            return
        try:
            raw = dataset.dtype
        except (TypeError, ValueError):  # HDF5 has types that NumPy lacks
            raw = np.dtype(object)
        if dataset.shape is None or not is_supported(raw):
            self.contents.skipped.append(f"{path!r} (not numeric)")
            return
        shape, dtype = as_shape(dataset.shape), as_dtype(raw)
        tagged = DTYPES.get(str(attrs.get("dtype")), dtype)
        if tagged in EXTENDED and raw == as_bits(tagged):
            dtype = tagged
        offset = dataset.id.get_offset() if dataset.id.get_storage_size() else None
        if offset is not None and offset + dataset.nbytes > os.path.getsize(dataset.file.filename):
            raise CheckpointError(f"the data of {path!r} end after the file does")
        entry, problem = array_entry(keys, path, "tensor", shape, dtype), None
        if elsewhere := dataset.is_virtual or dataset.external:
            self.suits_mpio = False
            if missing := dataset.is_virtual and _missing_source(dataset):
                problem = f"is virtual, and its source {missing!r} is missing"
        if chunks := dataset.chunks:  # whole chunks, so that each is decompressed once
            grid = entry._replace(block=chunks).grid
            most = BLOCK_BYTES // (math.prod(chunks) * dtype.itemsize)
            axes = zip(block_shape(grid, most), chunks, shape, strict=True)
            entry = entry._replace(block=tuple(max(min(n * c, e), 1) for n, c, e in axes))
        self.contents.entries.append(entry._replace(attrs=attrs))
        unwritten = not elsewhere and not dataset.id.get_storage_size()
        self.locations[path] = Location(
            raw=as_bits(dtype).str, problem=problem, unwritten=unwritten
        )


def _open_file(path: str, mode: str, comm: Any) -> Any:
    if comm is not None:
        return h5py.File(path, mode, driver="mpio", comm=comm, libver=("v108", "v108"))
    try:
        return h5py.File(path, mode, locking=False)  # the file system may have no locks
    except OSError:
        with contextlib.suppress(OSError):  # this process may have it open already, with locks
            return h5py.File(path, mode)
        raise


def has_parallel_hdf5() -> bool:
    """Tell whether h5py was built with MPI."""
    return bool(h5py.get_config().mpi)


def hdf5_version() -> str:
    """Name h5py's version, and that of its HDF5."""
    return f"h5py {h5py.__version__}, HDF5 {h5py.version.hdf5_version}"


def _missing_source(dataset: Any) -> str | None:
    """Name a file that a virtual dataset needs and lacks. HDF5 would read that part as zeros."""
    here = os.path.dirname(dataset.file.filename)
    for name in {source.file_name for source in dataset.virtual_sources()} - {"."}:
        places = name, os.path.join(here, name), os.path.join(here, os.path.basename(name))
        if not ("%" in name or "HDF5_VDS_PREFIX" in os.environ or any(map(os.path.exists, places))):
            return str(name)
    return None


def _attributes(dataset: Any) -> dict[str, Any]:
    """Read those attributes that are small and made of numbers or text."""
    found = {}
    for name in dataset.attrs:
        try:
            if dataset.attrs.get_id(name).get_storage_size() <= _LARGEST_ATTRIBUTE:
                found[os.fsdecode(name)] = _plain(np.asarray(dataset.attrs[name]).tolist())
        except (OSError, RuntimeError, TypeError, ValueError):
            continue
    return found


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if not isinstance(value, str | int | float):
        raise TypeError
    return value

"""HDF5 and netCDF-4 files that other programs wrote, and blocks that go through HDF5."""

import contextlib
import math
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ...layout.dtypes import as_bits
from ...plan.boxes import block_shape
from ...plan.regions import slices
from ..blocks import Block, Bytes, blocks_of, raw_dtype
from ..contents import BLOCK_BYTES, ArrayEntry
from ..files import CheckpointError
from ..reader import Reader
from .external_data import mapped_boxes
from .filters import provide_filters
from .hierarchy import Hierarchy
from .library import h5py

_LONGEST_MPIO_NAME = 200  # Open MPI derives longer names from it, and crashes if they overflow
_WORTH_OPENING = 1 << 20  # bytes; opening a smaller dataset takes longer than reading it
_SPARE_DESCRIPTORS = 16  # more than other threads may close during a read


class Datasets(contextlib.ExitStack):
    """The blocks of an HDF5 file. With ``comm``, all its ranks open and close it together."""

    def __init__(self, path: str, mode: str = "r", comm: Any = None) -> None:
        super().__init__()
        self._latest: tuple[str, Any] | None = None
        self.file = self.enter_context(_open_file(path, mode, comm))

    def dataset(self, name: str) -> Any:
        """Open a dataset, and keep it open until another is asked for."""
        if self._latest is None or self._latest[0] != name:
            self._latest = name, h5py.h5d.open(self.file.id, name.encode(errors="surrogateescape"))
        return self._latest[1]

    def select(self, name: str, block: Block) -> tuple[Any, Any, Any]:
        """Return a dataset, and the spaces in memory and in the file of what it has of a block."""
        dataset = self.dataset(name)
        stored = dataset.get_space()
        if block.shape == stored.shape and not any(block.start):
            return dataset, h5py.h5s.ALL, h5py.h5s.ALL
        memory, part = h5py.h5s.create_simple(block.shape), block.within(stored.shape)
        memory.select_hyperslab((0,) * len(part.shape), part.shape)
        stored.select_hyperslab(part.start, part.shape)
        return dataset, memory, stored

    def read_virtual(self, name: str, block: Block, values: Any) -> None:
        """Read a block of a virtual dataset, in as small parts as its sources need.

        HDF5 keeps each source open with the dataset, and gives fill values if it cannot open one.
        """
        dataset, *spaces = self.select(name, block)
        dataset.read(*spaces, values)
        try:
            with contextlib.ExitStack() as opened:
                for _ in range(_SPARE_DESCRIPTORS):
                    opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
            return
        except OSError as error:
            self._latest = dataset = None
            if values.size <= 1:
                raise CheckpointError("it has too many source files; raise 'ulimit -n'") from error
        for part in blocks_of(block.shape, block_shape(block.shape, values.size // 2)):
            start = tuple(map(operator.add, block.start, part.start))
            self.read_virtual(name, Block(start, part.shape), values[slices(*part)])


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
        values = np.ndarray(block.shape, raw_dtype(entry.dtype, location.raw), data)
        if location.offset is None:
            data.fill(0)  # with fill off, HDF5 does not touch what was never written
        if location.extent is not None:
            for axis, length in enumerate(block.within(location.extent).shape):
                padding = np.moveaxis(values, axis, 0)[length:]
                padding[...] = np.frombuffer(bytes.fromhex(location.fill), values.dtype)
            if 0 in block.within(location.extent).shape:
                return
        dataset, *spaces = self._opened().select(location.name or entry.path, block)
        if location.extent is None and block.within(dataset.shape) != block:
            raise CheckpointError(f"it has shrunk to {dataset.shape}")
        with _filtered(location.filters):
            if location.virtual:
                del dataset  # or its sources could not be closed
                self._opened().read_virtual(location.name or entry.path, block, values)
            else:
                dataset.read(*spaces, values)

    def part_bytes(self, path: str) -> int:
        # HDF5 itself may need a buffer of that size.
        return super().part_bytes(path) if self._is_at_offset(path) else BLOCK_BYTES

    def takes_step(self, path: str, step: int, chunk: int) -> bool:
        # Within a chunk, HDF5 may make a system call for each element.
        return step >= chunk or self._is_at_offset(path)

    def _is_at_offset(self, path: str) -> bool:
        return self.locations[path].file_strides is not None and not self._parallel

    def _fill_part(self, path: str, ranges: Sequence[range], out: NDArray[Any]) -> None:
        if self._is_at_offset(path):
            self.check_not_replaced()  # as for the datasets that HDF5 reads
            return super()._fill_part(path, ranges, out)
        location = self.locations[path]
        dataset = self._opened().dataset(location.name or path)
        stored, memory = dataset.get_space(), h5py.h5s.ALL
        if any(r[-1] >= n for r, n in zip(ranges, stored.shape, strict=True)):
            raise CheckpointError(f"it has shrunk to {stored.shape}")
        if ranges:
            starts, steps = zip(*((r.start, r.step) for r in ranges), strict=True)
            stored.select_hyperslab(starts, out.shape, steps)
            memory = h5py.h5s.create_simple(out.shape)
        values = out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)
        numbers = values.view(as_bits(out.dtype))
        if location.offset is None and _may_leave_gaps(dataset):
            numbers.fill(0)
        with _filtered(location.filters):
            dataset.read(memory, stored, numbers)
        if values is not out:
            out[...] = values

    def _stored_blocks(self, entry: ArrayEntry) -> Iterable[Block]:
        """Leave out what a sparse dataset only declares, which may be petabytes."""
        location, count = self.locations[entry.path], math.prod(entry.grid)
        if count <= 1 or location.problem or self.contents.format != "hdf5":
            return super()._stored_blocks(entry)
        dataset = self._opened().dataset(location.name or entry.path)
        plist, boxes = dataset.get_create_plist(), None
        if plist.get_layout() == h5py.h5d.CHUNKED and (chunks := dataset.get_num_chunks()) < count:
            corners = (dataset.get_chunk_info(k).chunk_offset for k in range(chunks))
            boxes = [Block(at, plist.get_chunk()).within(entry.shape) for at in corners]
        elif plist.get_layout() == h5py.h5d.VIRTUAL and (mapped := mapped_boxes(plist)) is not None:
            boxes = [Block(lo, tuple((np.subtract(hi, lo) + 1).tolist())) for lo, hi in mapped]
        if boxes is None or sum(math.prod(box.shape) for box in boxes) >= math.prod(entry.shape):
            return super()._stored_blocks(entry)
        return (block for box in boxes for block in blocks_of(box.shape, entry.block, box.start))

    def _opened(self) -> Datasets:
        self._datasets = self._datasets or self.enter_context(self._open())
        return self._datasets

    @contextlib.contextmanager
    def _open(self) -> Iterator[Datasets]:
        """Open the file anew, as HDF5 needs its name to follow links."""
        self.check_not_replaced()  # or HDF5 might call its successor damaged
        with Datasets(self.path) as datasets:
            self.check_not_replaced()
            yield datasets

    def _scan(self, file: Any, thorough: bool) -> None:
        found = Hierarchy(file)
        self.contents, self.locations = found.contents, found.locations
        if found.refers_to_others:  # MPI opens files together, but ranks read apart
            self.suits_mpio = False


def _may_leave_gaps(dataset: Any) -> bool:
    """With fill off, HDF5 does not touch what was never written."""
    plist, h5d = dataset.get_create_plist(), h5py.h5d
    is_off = plist.get_fill_time() == h5d.FILL_TIME_NEVER
    return bool(is_off or plist.fill_value_defined() == h5d.FILL_VALUE_UNDEFINED)


@contextlib.contextmanager
def _filtered(filters: Sequence[int]) -> Iterator[None]:
    """Read through some plugins; if that fails and one is missing, say so."""
    advice = provide_filters(filters)
    try:
        yield
    except OSError as error:
        if advice is None:
            raise
        raise CheckpointError(advice) from error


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

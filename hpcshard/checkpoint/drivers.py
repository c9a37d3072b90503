"""Reading and writing single blocks: straight at their offsets, or through HDF5."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any

import numpy as np
import xxhash

from ..plan.description import format_boxes
from ..runtime.cartesian import cartesian_comm
from .blocks import Block, offset_of
from .contents import Entry
from .errors import CheckpointError, Crew
from .files import open_shared, read_all
from .outlet import Outlet

DRIVERS = "auto", "direct", "mpio"

_WORTH_OPENING = 1 << 20  # bytes; opening a smaller dataset takes longer than reading it
_LONGEST_MPIO_NAME = 200  # Open MPI derives longer names from it, and crashes if they overflow


class Driver:
    """One rank's access to the blocks of a file. With ``hdf5`` given, all goes through that."""

    def __init__(self, path: str, hdf5: Any = None) -> None:
        self._path, self._hdf5, self.parallel = path, hdf5, hdf5 is not None
        self.small_directly = False
        """Whether to read small arrays at their offsets even so."""
        self._descriptors: dict[str, int] = {}
        self._dataset: tuple[Entry, Any] | None = None
        self._cleanup = contextlib.ExitStack()

    def read(self, entry: Entry, block: Block, data: Any, *, verify: bool = True) -> None:
        """Fill a contiguous array with a block as it is stored."""
        if "problem" in entry.node:
            raise CheckpointError(f"the dataset {entry.path!r} {entry.node['problem']}")
        try:
            small = self.small_directly and entry.nbytes < _WORTH_OPENING
            if (self.parallel and not small) or entry.node.get("offset") is None:
                self._open(entry).read(*self._spaces(entry, block), data)
            else:
                descriptor = self._descriptor(entry.node.get("file", self._path))
                read_all(descriptor, as_bytes(data), offset_of(entry, block))
        except (OSError, RuntimeError) as error:
            raise CheckpointError(f"reading {_named(entry, block)} failed: {error}") from error
        checksums = entry.node.get("checksums")
        if verify and checksums and checksum(data) != checksums[block.number]:
            raise CheckpointError(f"{_named(entry, block)} is damaged: its checksum is wrong")

    def write(self, entry: Entry, block: Block, data: Any) -> None:
        """Write a block from a contiguous array."""
        if self.parallel:  # independently: a collective write that fails on one rank hangs the rest
            self._open(entry).write(*self._spaces(entry, block), data)
        else:
            self._outlet.write(as_bytes(data), offset_of(entry, block))

    def sync(self) -> None:
        """Make this rank's writes durable."""
        self._outlet.sync()

    def finish(self, crew: Crew) -> None:
        """Close the files, on all ranks of a crew."""
        if self.parallel:  # closing blocks, so first meet where a missing rank can be noticed
            with contextlib.suppress(CheckpointError):
                crew.check()
        with crew.attempt():
            self.close()

    def close(self) -> None:
        """Close the files."""
        self._dataset = None
        with self._cleanup as stack:
            while self._descriptors:
                stack.callback(os.close, self._descriptors.popitem()[1])
            if self._hdf5 is not None:
                hdf5, self._hdf5, self.parallel = self._hdf5, None, False
                hdf5.close()

    @functools.cached_property
    def _outlet(self) -> Outlet:
        return self._cleanup.enter_context(contextlib.closing(Outlet(self._path)))

    def _descriptor(self, path: str) -> int:
        if path not in self._descriptors:
            if len(self._descriptors) > 32:  # an index may name thousands of files
                os.close(self._descriptors.popitem()[1])
            self._descriptors[path] = open_shared(path, os.O_RDONLY)
        return self._descriptors[path]

    def _open(self, entry: Entry) -> Any:
        from h5py import h5d

        if self._hdf5 is None:
            self._hdf5 = open_hdf5(self._path)
        if self._dataset is None or self._dataset[0] is not entry:
            name = entry.path.encode(errors="surrogateescape")
            self._dataset = entry, h5d.open(self._hdf5.id, name)
        return self._dataset[1]

    def _spaces(self, entry: Entry, block: Block) -> tuple[Any, Any]:
        from h5py import h5s

        if block.shape == entry.shape:
            return h5s.ALL, h5s.ALL
        stored = self._open(entry).get_space()
        stored.select_hyperslab(block.start, block.shape)
        return h5s.create_simple(block.shape), stored


def parallel_driver(crew: Crew, path: str, mode: str) -> Driver:
    """Open a file with parallel HDF5, on all ranks of a crew."""
    import h5py

    with crew.attempt():  # an open that fails on some ranks only would hang the others
        os.close(open_shared(path, os.O_RDONLY if mode == "r" else os.O_RDWR))
    crew.check()
    members = crew.channel.members.tolist()
    comm = cartesian_comm([len(members)], members, "of parallel HDF5")
    crew.check()
    with crew.attempt():
        return Driver(
            path, h5py.File(path, mode, driver="mpio", comm=comm, libver=("v108", "v108"))
        )
    return Driver(path)


def check_driver(driver: str) -> None:
    """Refuse a driver that does not exist here."""
    if driver not in DRIVERS:
        raise ValueError(f"driver must be one of {', '.join(DRIVERS)}, not {driver!r}")
    if driver == "mpio" and not has_parallel_hdf5():
        raise ValueError("driver 'mpio' needs h5py built with MPI; 'direct' works with any h5py")


def has_parallel_hdf5() -> bool:
    """Tell whether h5py was built with MPI."""
    import h5py

    return bool(h5py.get_config().mpi)


def hdf5_version() -> str:
    """Name h5py's version, and that of its HDF5."""
    import h5py

    return f"h5py {h5py.__version__}, HDF5 {h5py.version.hdf5_version}"


def suits_mpio(path: str) -> bool:
    """Tell whether MPI can open a path; MPICH takes what precedes a colon for a driver."""
    return ":" not in path and len(os.fsencode(os.path.basename(path))) <= _LONGEST_MPIO_NAME


def open_hdf5(path: str) -> Any:
    """Open an HDF5 file for reading, whether or not the file system has locks."""
    import h5py

    try:
        return h5py.File(path, "r", locking=False)
    except OSError:
        with contextlib.suppress(OSError):  # this process may have it open already, with locks
            return h5py.File(path, "r")
        raise


def checksum(data: Any) -> int:
    """Hash the bytes of a contiguous array."""
    return xxhash.xxh3_64_intdigest(as_bytes(data))


def as_bytes(data: Any) -> Any:
    """See a contiguous array as a row of bytes."""
    return data.reshape(-1).view(np.uint8)


def _named(entry: Entry, block: Block) -> str:
    return f"{entry.path!r}{format_boxes([block.box])}"

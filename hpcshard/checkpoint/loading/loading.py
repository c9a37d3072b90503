"""One load: each block is read once in the whole job, verified, and sent where it belongs."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from ...collectives.groups import GroupLike, as_members
from ...device.arrays import as_torch
from ...device.base import Array, Device
from ...device.host import HOST
from ...device.selection import device_named
from ...device.torch_memory import mark_written
from ...engine.operation import Callers, prepare_on_all_ranks
from ...engine.tracing import as_one_call
from ...layout.layout import Layout, check_dtype
from ...layout.mesh import ProcessMesh
from ...layout.values import Shape
from ...plan.description import format_bytes
from ...storage.contents import ArrayEntry, Entry, Keys, ValueEntry
from ...storage.file_set import files_read
from ...storage.files import CheckpointError, as_path
from ...storage.formats import open_reader, reader_from_text, reader_to_text
from ...storage.hdf5.foreign import Hdf5Reader, has_parallel_hdf5
from ...storage.progress import progress_bar
from ...tensor.dist_tensor import DistTensor
from ...tensor.dtensors import cut_by_torch
from ..background import finish_saves
from ..copies import joined
from ..merging import Merger
from ..moving.block_moves import Part, Selection
from ..moving.ranks import FileRanks, check_driver
from ..moving.transfer import read_selected
from ..state import assemble, value_of
from .choosing import Selector, chosen, shape_of, unreadable
from .converting import ConvertingReader
from .decoding import Packing, packing_of
from .narrowing import NarrowingReader
from .rules import Place, naming, replanned
from .selecting import Select
from .ties import read_tied


class Loading(contextlib.ExitStack):
    """One call that reads a file: `open` it, name the targets inside `agreed`, then `fill` them."""

    def __init__(
        self, operation: str, group: GroupLike, *, decode: bool = True, select: Any = None
    ) -> None:
        super().__init__()
        self.operation, self.members = operation, as_members(group)
        self.has_begun = False
        """Whether targets may have changed."""
        self.decode, self.select = decode, select
        self._wanted: dict[Keys, tuple[ArrayEntry, Selection]] = {}
        self._dtensors: set[Keys] = set()
        self._leaves: dict[Keys, Any] = {}
        self._arrays: dict[Keys, Array] = {}
        self._meshes: set[ProcessMesh] = set()
        self._room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def open(self, path: Any, driver: str) -> bool:
        """Have one rank read the table of contents for all. False on a rank outside the group."""
        if self.members.position < 0:
            return False

        def prepare() -> None:
            check_driver(driver)
            self._select = Select(self.select)
            self.ranks = FileRanks(self.members.group, "load", as_path(path))
            finish_saves(files_read(self.ranks.path), self.members.group)

        def scan() -> str:
            self.reader = self.enter_context(open_reader(ranks.path))
            text = reader_to_text(self.reader) if ranks.group.size > 1 else ""
            return f"{self.reader.path}\0{text}"  # of a folder, it has chosen a file

        self.prepare_on_all_ranks(
            prepare,
            lambda: {"path": self.ranks.path, "driver": driver, "select": str(self._select)},
        )
        ranks, self._driver = self.ranks, driver
        self.enter_context(as_one_call(self.operation, ranks.group))
        file, _, text = ranks.from_leader(scan).partition("\0")
        if not ranks.leads:
            self.reader = self.enter_context(reader_from_text(file, text))
        with ranks.collective_errors():
            self.reader.hold(file)
        ranks.check()
        with (
            ranks.collective_errors()
        ):  # now that all hold a file, it is the same one if this passes
            self.reader.check_not_replaced()
        self.contents = self._select.applied(self.reader.contents)
        self._stored = {entry.path: entry for entry in self.reader.contents.arrays}
        if driver == "mpio" and not self.reader.suits_mpio:
            raise ValueError(
                "driver 'mpio' reads only HDF5 files that refer to no others, with short names "
                "and no colon; use 'auto'"
            )
        return True

    def prepare_on_all_ranks(
        self, prepare: Callable[[], Any], signature: Callable[[], dict[str, str]] = dict
    ) -> Any:
        """Run this rank's preparation, and go on only if it succeeded on all."""
        ranks = Callers(self.members.group, always_checked=True)
        return prepare_on_all_ranks(self.operation, ranks, lambda: (prepare(), signature()))

    def choose(self, patterns: list[str] | None) -> tuple[list[Entry], set[Keys]]:
        """Do `chosen`, unless the patterns ask for something that cannot be read."""
        self.refuse(unreadable(self.contents, patterns))
        return chosen(self.contents, patterns)

    def refuse(self, paths: list[str]) -> None:
        """Raise if there are any of these paths, which are wanted but cannot be read."""
        for path in paths:
            mend = "mend the file, or " if path in self.contents.refused else ""
            raise CheckpointError(
                f"cannot load {path!r} of {self.ranks.path!r}: {self.contents.unread[path]}; "
                f"{mend}load the rest with keys"
            )

    def packing(self, entry: ArrayEntry) -> Packing | None:
        """Tell how this load decodes an array, unless its stored numbers are taken as they are."""
        return packing_of(self.contents, self._stored[entry.path]) if self.decode else None

    def decoded(self, entry: Entry) -> Entry:
        """Give an entry the dtype in which it will arrive."""
        if isinstance(entry, ArrayEntry) and (packing := self.packing(entry)):
            return entry._replace(dtype=packing.decoded)
        return entry

    def new_tensor(
        self, entry: ArrayEntry, selection: Selection, place: Place, device: Device
    ) -> None:
        """Ask for a stored array as a new tensor."""
        layout = place.layout
        check_dtype(layout, entry.dtype)
        if layout.mesh not in self._meshes:
            if not np.isin(layout.mesh.mesh, self.members.mesh.mesh).all():
                saved = layout == entry.layout
                raise ValueError(
                    f"{entry.path!r} {'was saved on' if saved else 'is to go on'} the mesh "
                    f"{layout.mesh}, but this load has only {self.members.label}; "
                    "pass a mesh of those, as in load(path, mesh)"
                )
            self._meshes.add(layout.mesh)
        shape = layout.local_shape(self.members.group.rank)
        local = None if shape is None else self._allocate(entry, shape, device)
        self._leaves[entry.keys] = DistTensor(local, layout, entry.dtype, device)
        self.want(entry, selection, local, layout, by_torch=place.device_mesh is not None)

    def new_dtensor(
        self, entry: ArrayEntry, selection: Selection, place: Place, device: str | None
    ) -> None:
        """Ask for a stored array as a DTensor, by default on the device of its DeviceMesh."""
        with naming(entry):
            place = place._replace(layout=cut_by_torch(place.layout))
        target = device_named(device or place.device_mesh.device_type)
        self.new_tensor(entry, selection, place, target)
        with naming(entry):
            self._leaves[entry.keys] = self._leaves[entry.keys].to_torch(place.device_mesh)

    def new_torch_tensor(self, entry: ArrayEntry, selection: Selection, device: Device) -> None:
        """Ask for a stored array as a plain torch tensor."""
        array = self._allocate(entry, shape_of(selection), device)
        with naming(entry):
            self._leaves[entry.keys] = as_torch(array, entry.dtype)
        self.want(entry, selection, array, None)

    def new_plain(self, entry: Entry, select: Selector, mesh: ProcessMesh | None) -> None:
        """Ask for anything but a tensor; a plan is carried over to ``mesh``."""
        if isinstance(entry, ArrayEntry):
            selection = select(entry)
            array = self._leaves[entry.keys] = self._allocate(entry, shape_of(selection), HOST)
            self.want(entry, selection, array, None)
        elif isinstance(entry, ValueEntry):
            value = value_of(entry)
            self._leaves[entry.keys] = replanned(value, mesh) if entry.kind == "plan" else value

    def want(
        self,
        entry: ArrayEntry,
        part: Selection,
        array: Any,
        layout: Layout | None,
        *,
        by_torch: bool = False,
    ) -> None:
        """Ask for a stored array to be put into this rank's part of a tensor, or a whole array.

        The entry may have other keys and another dtype than the stored one of its path.
        """
        self._select.check_fits(entry.path)
        keys = self._stored[entry.path].keys
        self._arrays[keys] = array
        wanted = entry._replace(keys=keys, shape=shape_of(part), layout=layout, attrs=None)
        self._wanted[keys] = wanted, part
        if by_torch:
            self._dtensors.add(keys)

    def fill(self, *, verify: bool, progress: bool | None, in_place: bool) -> None:
        """Read what any rank has asked for.

        If ``in_place``, targets may share memory, and no damaged block reaches one.
        """
        ranks, reader = self.ranks, self.reader
        narrow = NarrowingReader(reader, self.members.group.rank)
        source = ConvertingReader(narrow)
        parts = self._parts(narrow, source, in_place)
        with ranks.collective_errors():
            for part in parts:
                if part.nbytes:
                    reader.check_readable(part.entry)
        ranks.check()
        total = sum(part.nbytes for part in parts)
        parallel = self._driver != "direct" and reader.suits_mpio and has_parallel_hdf5()
        bar = progress_bar(ranks.leads and progress, "loading", ranks.path, total)
        with bar as advance, contextlib.ExitStack() as stack:
            if parallel and isinstance(reader, Hdf5Reader):
                reader.small_at_offsets = self._driver == "auto"
                stack.enter_context(ranks.parallel_hdf5(reader.open_parallel))
                with ranks.collective_errors():
                    reader.check_not_replaced()

            def read(some: list[Part]) -> None:
                with ranks.collective_errors():
                    own = [part for part in some if part.entry.path in narrow.own]
                    narrow.read_own(source, own, self._arrays, advance)
                selected = [p for p in some if p.entry.path not in narrow.own], self._arrays
                read_selected(ranks, source, selected, advance, verify=verify, careful=in_place)

            def fingerprint(part: Part) -> object | None:
                entry = self._stored[part.entry.path]
                is_as_stored = not self.packing(entry) and not self.select
                return reader.fingerprint(entry) if verify and is_as_stored else None

            self.has_begun = True
            if in_place:
                mark_written(self._arrays.values(), self.operation)
            with source.checking(ranks):
                arrays = self._arrays
                read(read_tied(ranks, parts, arrays, read, fingerprint) if in_place else parts)
        self.check_unchanged()

    def check_unchanged(self) -> None:
        """After all ranks' reads, raise on all unless these were of one version of the file."""
        with self.ranks.collective_errors():
            self.reader.check_unchanged()
        self.ranks.check()

    def assemble(self, entries: list[Entry]) -> Any:
        """Build the first of some entries, from the rest."""
        return assemble(entries, self._leaves, self.members.position, self.members.size)

    def _parts(
        self, narrow: NarrowingReader, source: ConvertingReader, in_place: bool
    ) -> list[Part]:
        """Merge what all ranks have asked for, and have it cut out and converted for them."""
        merger, parts, stored = Merger(), [], {e.keys: e for e in self._stored.values()}
        mine = [entry for entry, _ in self._wanted.values()]
        for wanted in joined(self.ranks, mine, self._dtensors):
            merger.add(wanted, self._wanted[wanted.keys][1])
        for keys, part in merger.merge(self.ranks).items():
            assert isinstance(part, Part)
            entry, dtype = stored[keys], part.entry.dtype
            packing, picks = self.packing(entry), self._select.picks(entry.path, part.selection)
            # A library that fails may leave anything behind, and a read at an offset does not.
            is_safe = not in_place or self.reader.locations[entry.path].file_strides is not None
            on_host = isinstance(self._arrays.get(keys), np.ndarray)
            direct = is_safe and on_host and packing is None and dtype == entry.dtype
            part = narrow.narrow(part._replace(entry=entry), picks, direct=direct)
            entry = source.convert(part.entry, packing, dtype, part.selection)
            parts.append(part._replace(entry=entry))
        return parts

    def _allocate(self, entry: ArrayEntry, shape: Shape, device: Device) -> Array:
        array = device.empty(shape, entry.dtype)
        if device is HOST:
            self._room -= array.nbytes
        if self._room < 0:  # the pages are only promised; the kernel would kill us for using them
            raise MemoryError(
                f"with {format_bytes(array.nbytes)} of {entry.path!r}, this rank's share exceeds "
                "the node's memory; shard it with placements, or narrow it with keys, select "
                "or index"
            )
        return array

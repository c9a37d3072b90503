"""Loading: each block is read once in the whole job, verified, and sent where it belongs."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ...collectives.groups import GroupLike, as_group
from ...device.host import HOST
from ...device.seam import Array, Device
from ...device.selection import device_named
from ...execute.operation import Ranks, agreed
from ...execute.tracing import as_one_call
from ...layout.dist_attr import DistAttr
from ...layout.layout import Layout, check_dtype
from ...layout.mesh import ProcessMesh
from ...layout.values import Shape
from ...plan.description import format_bytes
from ...storage.contents import STRINGS, ArrayEntry, ContainerEntry, Entry, Info, Keys, ValueEntry
from ...storage.files import CheckpointError, as_path
from ...storage.formats import open_reader, reader_from_text, reader_to_text, reading
from ...storage.hdf5.foreign import Hdf5Reader, has_parallel_hdf5
from ...storage.progress import progress_bar
from ...tensor.dist_tensor import DistTensor
from ..background import finish_background_work
from ..merging import Merger
from ..ranks import FileRanks, check_driver
from ..state import assemble, value_of
from ..transfer import read_portion
from ..waves import Part, Selection
from .rules import Placer, Selector, as_patterns, asked_among, chosen, replanned, shape_of
from .ties import read_tied

_MOST_SKIPPED_SHOWN = 20


def load(
    path: Any,
    mesh: ProcessMesh | DistAttr | None = None,
    placements: Any = None,
    *,
    keys: Iterable[str] | None = None,
    index: Mapping[str, Any] | None = None,
    device: str | None = None,
    group: GroupLike = None,
    verify: bool = True,
    driver: str = "auto",
    progress: bool | None = None,
) -> Any:
    """Read a checkpoint, or an HDF5, netCDF-4, safetensors or .npy file. Collective over ``group``.

    Without a mesh, tensors get their saved layouts. With one, placements carry over to it by
    dimension name. What other programs wrote is replicated unless a rule says otherwise.

    Args:
        placements: Rules: a dict from glob patterns, of which the first match wins, or a function
            of ``(path, info)``. A rule gives placements, ``(mesh, placements)``, a `DistAttr`, or
            None for the default. One rule alone applies to every tensor.
        keys: Glob patterns of what to load; ``*`` crosses ``/``.
        index: A dict from glob patterns to the slices to load.
        verify: Whether to check each block's checksum.
        driver: "direct", "mpio", or "auto" for parallel HDF5 where h5py has it.
        progress: Whether to show a bar; by default, for long work on a terminal.
    """
    loading = Loading("load", group)

    def prepare() -> list[Entry]:
        entries, _ = loading.choose(as_patterns(keys))
        select, target = Selector(loading.contents, index), device_named(device)
        place = Placer(loading.contents, loading.group.mesh, mesh, placements)
        for entry in entries:
            if isinstance(entry, ArrayEntry) and entry.kind == "tensor":
                selection = select(entry)
                loading.new_tensor(entry, selection, place(entry, selection), target)
            else:
                loading.new_plain(entry, select, place.mesh)
        return entries

    with loading:
        if not loading.open(path, driver):
            return None
        entries = loading.agreed(prepare)
        loading.fill(verify=verify, progress=progress, in_place=False)
    if (skipped := loading.contents.skipped) and keys is None:
        names = ", ".join(skipped[:_MOST_SKIPPED_SHOWN])
        if len(skipped) > _MOST_SKIPPED_SHOWN:
            names += f" and {len(skipped) - _MOST_SKIPPED_SHOWN} more"
        warnings.warn(f"{os.fspath(path)!r}: skipped {names}", stacklevel=2)
    return loading.assemble(entries)


def read_metadata(path: Any) -> dict[str, Info]:
    """Describe the tensors and arrays of any file that `load` reads, by path. It needs no MPI.

    Each description has ``shape``, ``dtype``, ``layout`` and ``attrs``.
    """
    finish_background_work()
    with reading(as_path(path)) as reader:
        contents = reader.contents
    return {e.path: contents.info(e) for e in contents.arrays if e.kind not in STRINGS}


class Loading(contextlib.ExitStack):
    """One call that reads a file: `open` it, name the targets inside `agreed`, then `fill` them."""

    def __init__(self, operation: str, group: GroupLike) -> None:
        super().__init__()
        self.operation, self.group = operation, as_group(group)
        self.has_begun = False
        """Whether targets may have changed."""
        self._merger = Merger()
        self._leaves: dict[Keys, Any] = {}
        self._arrays: dict[Keys, Array] = {}
        self._meshes: set[ProcessMesh] = set()
        self._room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def open(self, path: Any, driver: str) -> bool:
        """Have one rank read the table of contents for all. False on a rank outside the group."""
        if self.group.position < 0:
            return False
        finish_background_work()

        def prepare() -> None:
            check_driver(driver)
            self.ranks = FileRanks(self.group.channel, "load", as_path(path))

        def scan() -> str:
            self.reader = self.enter_context(open_reader(ranks.path))
            return reader_to_text(self.reader) if ranks.channel.size > 1 else ""

        self.agreed(prepare, lambda: {"path": self.ranks.path, "driver": driver})
        ranks, self._driver = self.ranks, driver
        self.enter_context(as_one_call(self.operation, ranks.channel))
        text = ranks.from_leader(scan)
        if not ranks.leads:
            self.reader = self.enter_context(reader_from_text(ranks.path, text))
        with ranks.attempt():
            self.reader.hold(ranks.path)
        ranks.check()
        with ranks.attempt():  # now that all hold a file, it is the same one if this passes
            self.reader.check_not_replaced()
        self.contents = self.reader.contents
        if driver == "mpio" and not self.reader.suits_mpio:
            raise ValueError(
                "driver 'mpio' reads only HDF5 files that refer to no others, with short names "
                "and no colon; use 'auto'"
            )
        return True

    def agreed(self, prepare: Callable[[], Any], facts: Callable[[], dict[str, str]] = dict) -> Any:
        """Run this rank's preparation, and go on only if it succeeded on all."""
        ranks = Ranks(self.group.channel, always_checked=True)
        return agreed(self.operation, ranks, lambda: (prepare(), facts()))

    def choose(self, patterns: list[str] | None) -> tuple[list[Entry], set[Keys]]:
        """Do `chosen`, unless the patterns ask for something that must not be opened."""
        refused = self.contents.refused
        for entry in asked_among(patterns, [ContainerEntry((path,), path) for path in refused]):
            raise CheckpointError(
                f"cannot load {entry.path!r} of {self.ranks.path!r}: {refused[entry.path]}; "
                "mend the file, or load the rest with keys"
            )
        return chosen(self.contents, patterns)

    def new_tensor(
        self, entry: ArrayEntry, selection: Selection, layout: Layout, device: Device
    ) -> None:
        """Ask for a stored array as a new tensor."""
        check_dtype(layout, entry.dtype)
        if layout.mesh not in self._meshes:
            if not np.isin(layout.mesh.mesh, self.group.mesh.mesh).all():
                saved = layout == entry.layout
                raise ValueError(
                    f"{entry.path!r} {'was saved on' if saved else 'is to go on'} the mesh "
                    f"{layout.mesh}, but this load has only {self.group.label}; "
                    "pass a mesh of those, as in load(path, mesh)"
                )
            self._meshes.add(layout.mesh)
        shape = layout.local_shape(self.group.channel.rank)
        local = None if shape is None else self._allocate(entry, shape, device)
        self._leaves[entry.keys] = DistTensor(local, layout, entry.dtype, device)
        self.want(entry, selection, local, layout)

    def new_plain(self, entry: Entry, select: Selector, mesh: ProcessMesh | None) -> None:
        """Ask for anything but a tensor; a plan is carried over to ``mesh``."""
        if isinstance(entry, ArrayEntry):
            selection = select(entry)
            array = self._leaves[entry.keys] = self._allocate(entry, shape_of(selection), HOST)
            self.want(entry, selection, array, None)
        elif isinstance(entry, ValueEntry):
            value = value_of(entry)
            self._leaves[entry.keys] = replanned(value, mesh) if entry.kind == "plan" else value

    def want(self, entry: ArrayEntry, part: Selection, array: Any, layout: Layout | None) -> None:
        """Ask for a stored array to be put into this rank's part of a tensor, or a whole array."""
        self._arrays[entry.keys] = array
        self._merger.add(entry._replace(shape=shape_of(part), layout=layout, attrs=None), part)

    def fill(self, *, verify: bool, progress: bool | None, in_place: bool) -> None:
        """Read what any rank has asked for.

        If ``in_place``, targets may share memory, and no damaged block reaches one.
        """
        ranks, reader, stored = self.ranks, self.reader, {e.keys: e for e in self.contents.arrays}
        items = self._merger.merge(ranks).items()
        parts = [Part(stored[k], p.selection, p.layout) for k, p in items if isinstance(p, Part)]
        with ranks.attempt():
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
                with ranks.attempt():
                    reader.check_not_replaced()

            def read(some: list[Part]) -> None:
                portion = some, self._arrays
                read_portion(ranks, reader, portion, advance, verify=verify, careful=in_place)

            self.has_begun = True
            read(read_tied(ranks, parts, self._arrays, read) if in_place else parts)
        self.check_unchanged()

    def check_unchanged(self) -> None:
        """After all ranks' reads, raise on all unless these were of one version of the file."""
        with self.ranks.attempt():
            self.reader.check_unchanged()
        self.ranks.check()

    def assemble(self, entries: list[Entry]) -> Any:
        """Build the first of some entries, from the rest."""
        return assemble(entries, self._leaves, self.group.position, self.group.size)

    def _allocate(self, entry: ArrayEntry, shape: Shape, device: Device) -> Array:
        array = device.empty(shape, entry.dtype)
        if device is HOST:
            self._room -= array.nbytes
        if self._room < 0:  # the pages are only promised; the kernel would kill us for using them
            raise MemoryError(
                f"with {format_bytes(array.nbytes)} of {entry.path!r}, this rank's share exceeds "
                "the node's memory; shard it with placements, or narrow it with keys or index"
            )
        return array

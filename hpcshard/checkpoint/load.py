"""Loading: each block is read once in the whole job, verified, and sent where it belongs."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ..device.host import HOST
from ..device.seam import Array, Device
from ..device.selection import device_named
from ..layout.dist_attr import DistAttr
from ..layout.dtypes import NAMES, DType
from ..layout.layout import Layout, check_dtype
from ..layout.mesh import ProcessMesh
from ..layout.values import Shape
from ..plan.description import format_bytes
from ..runtime.agreement import agree, object_to
from ..tensor.dist_tensor import DistTensor
from ..tensor.groups import GroupLike, as_group
from .background import finish_background_work
from .blocks import Selection, waves_in
from .contents import ARRAYS, CONTAINERS, Contents, Entry, Info, Keys, array_node
from .drivers import Driver, check_driver, has_parallel_hdf5, parallel_driver, suits_mpio
from .errors import Crew
from .files import as_path
from .formats import contents_of, read_contents
from .progress import Progress
from .rules import Placer, Selector, chosen, replanned, shape_of
from .state import assemble, value_of
from .transfer import read_waves
from .union import Union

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
    if not loading.open(path, driver):
        return None

    def prepare() -> list[Entry]:
        entries = chosen(loading.contents, keys)
        select, target = Selector(loading.contents, index), device_named(device)
        place = Placer(loading.contents, loading.group.mesh, mesh, placements)
        for entry in entries:
            if entry.kind == "tensor":
                selection = select(entry)
                loading.new_tensor(entry, selection, place(entry, selection), target)
            else:
                loading.new_plain(entry, select, place.mesh)
        return entries

    entries = loading.agreed(prepare)
    loading.fill(verify=verify, progress=progress, careful=False)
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
    contents = contents_of(as_path(path))
    return {entry.path: contents.info(entry) for entry in contents.arrays}


class Loading:
    """One call that reads a file: `open` it, name the targets inside `agreed`, then `fill` them."""

    def __init__(self, operation: str, group: GroupLike) -> None:
        self.operation, self.group = operation, as_group(group)
        self.contents: Contents
        self._union = Union()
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
            self._crew = Crew(self.group.channel, "load", as_path(path))

        self.agreed(prepare, lambda: {"path": self._crew.path, "driver": driver})
        crew, text = self._crew, ""
        if crew.leads:
            with crew.attempt():
                self.contents = read_contents(crew.path)
                text = self.contents.to_text() if crew.channel.size > 1 else ""
        text = crew.announce(text)
        if not crew.leads:
            self.contents = Contents.from_text(text)
        self._driver = driver
        # Parallel HDF5 opens linked files collectively, but ranks read different blocks.
        possible = self.contents.format in ("hpcshard", "hdf5") and suits_mpio(crew.path)
        possible = possible and "several_files" not in self.contents.entries[0].node
        if driver == "mpio" and not possible:
            raise ValueError(
                "driver 'mpio' reads only HDF5 files that refer to no others, with short names "
                "and no colon; use 'auto'"
            )
        self._parallel = possible and driver != "direct" and has_parallel_hdf5()
        return True

    def agreed(self, prepare: Callable[[], Any], facts: Callable[[], dict[str, str]] = dict) -> Any:
        """Run this rank's preparation, and go on only if it succeeded on all."""
        channel = self.group.channel
        try:
            result = prepare()
        except Exception as error:
            channel.run(self.operation, object_to(channel, self.operation, error))
        channel.run(self.operation, agree(channel, {"operation": self.operation, **facts()}))
        return result

    def new_tensor(
        self, entry: Entry, selection: Selection, layout: Layout, device: Device
    ) -> None:
        """Ask for a stored array as a new tensor."""
        check_dtype(layout, entry.dtype)
        if layout.mesh not in self._meshes:
            if not np.isin(layout.mesh.mesh, self.group.mesh.mesh).all():
                saved = layout == self.contents.layout(entry.node)
                raise ValueError(
                    f"{entry.path!r} {'was saved on' if saved else 'is to go on'} the mesh "
                    f"{layout.mesh}, but this load has only {self.group.label}; "
                    "pass a mesh of those, as in load(path, mesh)"
                )
            self._meshes.add(layout.mesh)
        shape = layout.local_shape(self.group.channel.rank)
        local = None if shape is None else self._allocate(entry, shape, entry.dtype, device)
        self._leaves[entry.keys] = DistTensor(local, layout, entry.dtype, device)
        self.want(entry, selection, local, layout)

    def new_plain(self, entry: Entry, select: Selector, mesh: ProcessMesh | None) -> None:
        """Ask for anything but a tensor; a plan is carried over to ``mesh``."""
        if entry.kind in ARRAYS:
            selection = select(entry)
            array = self._leaves[entry.keys] = self._allocate(
                entry, shape_of(selection), entry.dtype, HOST
            )
            self.want(entry, selection, array)
        elif entry.kind not in CONTAINERS:
            value = value_of(entry.node)
            self._leaves[entry.keys] = replanned(value, mesh) if entry.kind == "plan" else value

    def want(
        self, entry: Entry, selection: Selection, array: Array | None, layout: Layout | None = None
    ) -> None:
        """Ask for a stored array to be put into this rank's part of a tensor, or a whole array."""
        self._arrays[entry.keys] = array
        if layout is None:
            node = array_node("array", shape_of(selection), NAMES[entry.dtype])
            self._union.add(entry.keys, node, selection)
        else:
            self._union.add_tensor(entry.keys, layout, entry.dtype, selection)

    def fill(self, *, verify: bool, progress: bool | None, careful: bool) -> None:
        """Read what any rank has asked for. If ``careful``, no damaged block reaches a target."""
        crew, stored = self._crew, {entry.keys: entry for entry in self.contents.arrays}
        jobs = [
            (stored[keys], selection, layout)
            for keys, (_, layout, selection) in self._union.pool(crew).items()
            if layout
        ]
        waves = ((job[0], wave) for turn, job in enumerate(jobs) for wave in waves_in(*job, turn))
        total = sum(math.prod(layout.shape) * entry.dtype.itemsize for entry, _, layout in jobs)
        driver = parallel_driver(crew, crew.path, "r") if self._parallel else Driver(crew.path)
        driver.small_directly = self._driver == "auto"
        bar = Progress(crew.leads and progress, "loading", crew.path, total)
        try:
            read_waves(crew, driver, waves, self._arrays, bar, verify=verify, careful=careful)
        finally:
            driver.finish(crew)
            bar.close()
        crew.check()

    def assemble(self, entries: list[Entry]) -> Any:
        """Build the first of some entries, from the rest."""
        for entry in entries:
            if entry.kind == "scalar":
                self._leaves[entry.keys] = self._leaves[entry.keys][()]
        return assemble(entries, self._leaves, self.group.position, self.group.size)

    def _allocate(self, entry: Entry, shape: Shape, dtype: DType, device: Device) -> Array:
        array = device.empty(shape, dtype)
        if device is HOST:
            self._room -= array.nbytes
        if self._room < 0:  # the pages are only promised; the kernel would kill us for using them
            raise MemoryError(
                f"with {format_bytes(array.nbytes)} of {entry.path!r}, this rank's share exceeds "
                "the node's memory; shard it with placements, or narrow it with keys or index"
            )
        return array

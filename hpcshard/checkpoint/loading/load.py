"""Loading a file as a new state."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...collectives.groups import GroupLike
from ...device.base import Device
from ...device.host import HOST
from ...device.selection import device_named
from ...layout.dist_attr import DistAttr
from ...layout.mesh import ProcessMesh
from ...layout.values import listed
from ...runtime.caller import warn
from ...runtime.process.interrupts import INTERRUPTS
from ...storage.contents import STRINGS, ArrayEntry, Entry
from ...storage.file_set import files_read
from ...storage.files import as_path
from ...storage.formats import reading
from ..background import finish_saves
from ..moving.block_moves import Selection
from .choosing import Selector, as_patterns, asked_paths
from .loading import Loading
from .metadata import Describer, Info
from .rules import Placer, check_torch_can_hold, without_foreign_sections


@INTERRUPTS
def load(
    path: Any,
    mesh: ProcessMesh | DistAttr | None = None,
    placements: Any = None,
    *,
    keys: Iterable[str] | None = None,
    index: Mapping[str, Any] | None = None,
    select: Mapping[str, Any] | None = None,
    split: Mapping[str, str | Sequence[str]] | None = None,
    device: str | None = None,
    group: GroupLike = None,
    verify: bool = True,
    driver: str = "auto",
    progress: bool | None = None,
    decode: bool = True,
    like: str | None = None,
) -> Any:
    """Read a checkpoint; an HDF5, netCDF, safetensors or .npy file; a Zarr store; or a model.

    Collective over ``group``.

    Without a mesh, tensors get their saved layouts. With one, placements carry over to it by
    dimension name. What other programs wrote is replicated unless a rule says otherwise.

    >>> _ = hs.export("sea.nc", {"t": np.arange(24.0).reshape(4, 6)}, dims=("time", "lon"))
    >>> mesh = hs.create_mesh({"x": -1})
    >>> t = hs.load("sea.nc", mesh, select={"time": -1}, split={"lon": "x"})["t"]
    >>> t.shape, t.placements == [hs.Shard(0)], t.sum().item()
    ((6,), True, 123.0)

    Args:
        placements: Rules: a dict from glob patterns, of which the first match wins, or a function
            of ``(path, info)``. A rule gives placements, ``(mesh, placements)``, a `DistAttr`, or
            None for the default. One rule alone applies to every tensor.
        keys: Glob patterns of what to load; ``*`` crosses ``/``.
        index: A dict from glob patterns to the slices to load.
        select: As xarray's ``isel``: a dict from dimension names to an integer, a slice, or a list
            of integers or bools, for each array that has that dimension. It applies first.
        split: In place of ``placements``: a dict from the file's dimensions to the mesh's, such as
            ``{"lat": "y", "lon": "x"}``. Tensors are replicated along the rest of the mesh.
        verify: Whether to check each block's checksum.
        driver: "direct", "mpio", or "auto" for parallel HDF5 where h5py has it.
        progress: Whether to show a bar; by default, for long work on a terminal.
        decode: Whether netCDF variables get the values and dtypes that xarray gives them, by
            ``scale_factor``, ``add_offset`` and ``_Unsigned``, with NaN for fill values. Times stay
            numbers. False gives the stored numbers. What `save` wrote is never decoded.
        like: With "torch", plain arrays and tensors that have neither a saved layout nor a rule
            come whole, as torch tensors. Tensors that go on a DeviceMesh come as DTensors.
    """
    loading, skipped = Loading("load", group, decode=decode, select=select), list[str]()

    def prepare() -> list[Entry]:
        if like not in (None, "torch"):
            raise ValueError(f"like must be 'torch' or None, not {like!r}")
        patterns, why = as_patterns(keys), loading.contents.skipped
        entries, _ = loading.choose(patterns)
        skipped.extend(f"{name!r} ({why[name]})" for name in asked_paths(patterns, why))
        part_of, target = Selector(loading.contents, index), device_named(device)
        placer = Placer(loading.contents, loading.members.mesh, mesh, placements, split)
        for entry in map(loading.decoded, entries):
            if like and isinstance(entry, ArrayEntry) and entry.kind == "array":
                loading.new_torch_tensor(entry, part_of(entry), HOST)
            elif isinstance(entry, ArrayEntry) and entry.kind == "tensor":
                new_tensor(entry, part_of(entry), placer, target)
            else:
                loading.new_plain(entry, part_of, placer.mesh)
        return entries

    def new_tensor(entry: ArrayEntry, part: Selection, placer: Placer, target: Device) -> None:
        rule = placer.rule(entry)
        if like and rule is None and entry.layout is None:
            return loading.new_torch_tensor(entry, part, target if device else HOST)
        place = placer.place(entry, part, rule)
        if like and place.device_mesh is not None:
            if rule is None:
                place = place._replace(layout=without_foreign_sections(place.layout))
            else:
                check_torch_can_hold(entry, place.layout)
            return loading.new_dtensor(entry, part, place, device)
        loading.new_tensor(entry, part, place, target)

    with loading:
        if not loading.open(path, driver):
            return None
        entries = loading.prepare_on_all_ranks(prepare, lambda: {"decode": str(bool(decode))})
        loading.fill(verify=verify, progress=progress, in_place=False)
    if skipped:
        warn(f"{os.fspath(path)!r}: skipped {listed(skipped)}")
    return loading.assemble(entries)


def read_metadata(path: Any) -> dict[str, Info]:
    """Describe the tensors and arrays of any file that `load` reads, by path.

    It is not collective, and needs no MPI.
    Each description has the ``shape`` and ``dtype`` that `load` gives, the saved ``layout``, and
    ``dims``, ``attrs`` and ``encoding`` as xarray has them and as `export` takes them.

    >>> _ = hs.export("air.nc", {"t": np.zeros((4, 6))}, dims=("lat", "lon"))
    >>> info = hs.read_metadata("air.nc")["t"]
    >>> info.shape, info.dims
    ((4, 6), ('lat', 'lon'))
    """
    finish_saves(files_read(path := as_path(path)))
    with reading(path) as reader:
        contents = reader.contents
    describe = Describer(contents)
    return {e.path: describe(e) for e in contents.arrays if e.kind not in STRINGS}

"""Exporting arrays: all ranks write a file that other programs read."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...collectives.groups import GroupLike, as_members
from ...plan.boxes import block_shape
from ...runtime.tasks import Task
from ...storage.contents import BLOCK_BYTES, Contents
from ...storage.extras import Extras
from ...storage.files import as_path
from ...storage.formats import export_suffix, exporting_sink
from ...storage.sink import Sink
from ..moving.block_moves import Part
from ..moving.ranks import FileRanks
from ..moving.transfer import WriteOptions
from ..writing import SaveRequest, submit_save
from .arguments import Request, is_one_array, request_of, state_of
from .labels import extras_of


def export(
    path: Any,
    arrays: Any,
    *,
    dims: Mapping[str, Sequence[str]] | Sequence[str] | None = None,
    coords: Mapping[str, Any] | None = None,
    attrs: Mapping[str, Mapping[str, Any]] | None = None,
    encoding: Mapping[str, Mapping[str, Any]] | None = None,
    first: str | Iterable[str] = (),
    compression: str | None = None,
    max_file_bytes: int | None = None,
    group: GroupLike = None,
    async_op: bool = False,
    progress: bool | None = None,
) -> Task[None]:
    """Write arrays for other programs, in the format that the file's name gives.

    Collective over ``group``. As with `save`, all ranks write at once in bounded memory, and the
    file appears whole or not at all. In safetensors it replaces the model of that name, whether
    that was one file or an index of several.

    Args:
        path: Ends in ``.nc`` or ``.h5`` for netCDF-4, ``.npy``, ``.safetensors``, or
            ``.safetensors.index.json`` for several files as Hugging Face lays them out.
        arrays: Nested dicts of tensors, arrays and numbers; or a single one, named after the file.
        dims: For names or patterns, the names of the axes: ``{"u": ("y", "x")}``.
        coords: For the name of a dimension, its values.
        attrs: For names or patterns, dicts of attributes. ``"/"`` is the file.
        encoding: For names or patterns, how values are stored: ``{"*": {"dtype": "bfloat16"}}``.
            For netCDF-4 also ``scale_factor``, ``add_offset`` and ``_FillValue``, as in xarray.
            A value that does not fit is a `CheckpointError`.
        first: Patterns of the arrays whose replicas may differ. The first rank's are stored.
        compression: "gzip", which all ranks do; for netCDF-4.
        max_file_bytes: The most data in each file of an index; by default 5 GB.
        async_op: Copy the arrays, then write them in the background.
        progress: Whether to show a bar; by default, for long work on a terminal.

    >>> u = hs.random((4, 6), hs.create_mesh({"x": -1}), [hs.Shard(0)], seed=0)
    >>> _ = hs.export("u.nc", {"u": u}, dims=("y", "x"), attrs={"u": {"units": "m/s"}})
    >>> hs.read_metadata("u.nc")["u"].attrs
    {'units': 'm/s'}
    """

    def make() -> SaveRequest:
        target = as_path(path)
        request = request_of(dims, coords, attrs, encoding, compression, max_file_bytes)
        request.check_suits(target)
        stem = target[: -len(export_suffix(target))]
        named = {os.path.basename(stem): arrays} if is_one_array(arrays) else arrays
        state = state_of(named, request.coords)
        options = WriteOptions(progress=None if progress is None else bool(progress))
        arrange = functools.partial(_arrange, request)
        return SaveRequest(state, target, request.signature(), arrange, options, first=first)

    return submit_save("export", as_members(group), async_op, make)


def _arrange(
    request: Request, ranks: FileRanks, contents: Contents, parts: list[Part]
) -> tuple[Sink, list[Part]]:
    if "safetensors" in export_suffix(ranks.path):
        contents.attrs["format"] = "pt"  # transformers refuses a file that names no framework
    return sink_of(ranks.path, contents, extras_of(request, contents, strict=True), parts)


def sink_of(
    path: str, contents: Contents, extras: Extras, parts: list[Part]
) -> tuple[Sink, list[Part]]:
    """Make the sink for the parts' entries, with smaller blocks where an encoder widens them."""
    resized = {}
    for part in parts:
        entry, itemsize = part.entry, extras.encoded(part.entry).dtype.itemsize
        if itemsize > entry.dtype.itemsize:
            entry = entry._replace(block=block_shape(entry.shape, BLOCK_BYTES // itemsize))
        resized[entry.keys] = part._replace(entry=entry)
    contents.entries = [resized[e.keys].entry if e.keys in resized else e for e in contents.entries]
    return exporting_sink(path, contents, extras), list(resized.values())

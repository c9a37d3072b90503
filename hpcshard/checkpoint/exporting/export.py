"""Exporting arrays: all ranks write a file that other programs read."""

import functools
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from ...collectives.groups import GroupLike, as_group
from ...runtime.tasks import Task
from ...storage.contents import Contents
from ...storage.files import as_path
from ...storage.formats import export_suffix, exporting_sink
from ...storage.sink import Sink
from ...storage.weights.index import INDEX_SUFFIX
from ..moving.ranks import FileRanks
from ..moving.transfer import WriteOptions
from ..moving.waves import Part
from ..writing import Order, submit_order
from .arguments import Request, is_one_array, request_of, state_of
from .labels import extras_of


def export(
    path: Any,
    arrays: Any,
    *,
    dims: Mapping[str, Sequence[str]] | Sequence[str] | None = None,
    coords: Mapping[str, Any] | None = None,
    attrs: Mapping[str, Mapping[str, Any]] | None = None,
    compression: str | None = None,
    max_file_bytes: int | None = None,
    group: GroupLike = None,
    async_op: bool = False,
    progress: bool | None = None,
) -> Task[None]:
    """Write arrays for other programs, in the format that the file's name gives.

    Collective over ``group``. As with `save`, all ranks write at once in bounded memory, and the
    file appears whole or not at all.

    Args:
        path: Ends in ``.nc`` or ``.h5`` for netCDF-4, ``.npy``, ``.safetensors``, or
            ``.safetensors.index.json`` for several files as Hugging Face lays them out.
        arrays: Nested dicts of tensors, arrays and numbers; or a single one, named after the file.
        dims: For names or patterns, the names of the axes: ``{"u": ("y", "x")}``.
        coords: For the name of a dimension, its values.
        attrs: For names or patterns, dicts of attributes. ``"/"`` is the file.
        compression: "gzip", which all ranks do; for netCDF-4.
        max_file_bytes: The most data in each file of an index; by default 5 GB.
        async_op: Copy the arrays, then write them in the background.
        progress: Whether to show a bar; by default, for long work on a terminal.
    """

    def order() -> Order:
        target = as_path(path)
        request = request_of(dims, coords, attrs, compression, max_file_bytes)
        request.check_suits(target)
        suffix = export_suffix(target)
        stem = target[: -len(suffix)]
        named = {os.path.basename(stem): arrays} if is_one_array(arrays) else arrays
        state = state_of(named, request.coords)
        if suffix == INDEX_SUFFIX:
            _warn_of_single_file(f"{stem}.safetensors")
        options = WriteOptions(progress=None if progress is None else bool(progress))
        return Order(state, target, request.facts(), functools.partial(_arrange, request), options)

    return submit_order("export", as_group(group), async_op, order)


def _arrange(
    request: Request, ranks: FileRanks, contents: Contents, parts: list[Part]
) -> tuple[Sink, list[Part]]:
    if "safetensors" in export_suffix(ranks.path):
        contents.attrs["format"] = "pt"  # transformers refuses a file that names no framework
    return exporting_sink(ranks.path, contents, extras_of(request, contents, strict=True)), parts


def _warn_of_single_file(path: str) -> None:
    if os.path.exists(path):
        warnings.warn(
            f"{path!r} lies beside the index that is being exported, and transformers would load "
            "that file instead; remove it, or export to another directory",
            stacklevel=5,
        )

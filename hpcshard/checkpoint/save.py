"""Saving a state: all ranks write one file at once."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from typing import Any

from ..collectives.groups import GroupLike, as_group
from ..runtime.tasks import Task
from ..storage.contents import Contents
from ..storage.extras import Extras
from ..storage.files import as_path
from ..storage.formats import export_suffix, sink_for
from ..storage.hdf5.native import NativeSink
from ..storage.sink import Sink
from .moving.ranks import FileRanks, check_driver
from .moving.transfer import WriteOptions
from .moving.waves import Part
from .writing import Order, submit_order

_OTHER_FORMATS = ".npy", ".npz", ".json", ".nc", ".nc4", ".zarr", ".pt", ".pth", ".pkl", ".pdparams"


def save(
    path: Any,
    state: Any,
    *,
    group: GroupLike = None,
    async_op: bool = False,
    driver: str = "auto",
    progress: bool | None = None,
) -> Task[None]:
    """Write a state to one HDF5 file, or to safetensors if the name ends so.

    Collective over ``group``. The file appears whole or not at all; until then, an older one of
    that name stays as it was. If an earlier asynchronous save has failed unnoticed, this raises
    its error instead.

    Args:
        state: Nested dicts, lists and tuples of tensors, plans, meshes, arrays, numbers, strings,
            bytes, None and `PerRank`. The file holds the union of all ranks' keys. A plain value
            must be equal wherever it is given.
        async_op: Copy the state, then write it in the background. It commits without ``wait()``.
        driver: "direct" (which "auto" means), or "mpio" for parallel HDF5.
        progress: Whether to show a bar; by default, for long work on a terminal.
    """
    return save_with(WriteOptions(driver, progress), path, state, group, async_op)


def save_with(
    options: WriteOptions,
    path: Any,
    state: Any,
    group: GroupLike,
    async_op: bool,
    on_success: Callable[[], None] = lambda: None,
) -> Task[None]:
    """Do `save`. All ranks call ``on_success`` once the file is committed."""

    def order() -> Order:
        target = as_path(path)
        checked = _checked(options, target, async_op)
        _warn_of_name(target)
        return Order(state, target, {"driver": options.driver}, _arrange, checked, on_success)

    return submit_order("save", as_group(group), async_op, order)


def _arrange(ranks: FileRanks, contents: Contents, parts: list[Part]) -> tuple[Sink, list[Part]]:
    return sink_for(ranks.path)(ranks.path, contents, Extras()), parts


def _checked(options: WriteOptions, path: str, async_op: bool) -> WriteOptions:
    check_driver(options.driver)
    if options.driver == "mpio" and sink_for(path) is not NativeSink:
        raise ValueError("driver 'mpio' writes HDF5, not safetensors")
    if options.driver == "mpio" and async_op:
        raise ValueError("an asynchronous save needs driver 'direct': h5py would hold the GIL")
    return options._replace(progress=None if options.progress is None else bool(options.progress))


def _warn_of_name(path: str) -> None:
    if (suffix := os.path.splitext(path)[1].lower()) in _OTHER_FORMATS:
        exported = export_suffix(path)
        advice = "hpcshard.export writes .nc, .npy and safetensors for other programs"
        warnings.warn(
            f"{path!r} will be an HDF5 checkpoint whatever its name, not what other programs "
            f"expect of a {exported or suffix} file; "
            f"{'hpcshard.export writes that format' if exported else advice}. "
            "End a checkpoint's name in .h5",
            stacklevel=6,
        )

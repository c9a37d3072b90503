"""Saving a state: all ranks write one file at once."""

from __future__ import annotations

import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import xxhash

from ..collectives.groups import Group, GroupLike, as_group
from ..device.arrays import as_data, on_host, snapshot
from ..device.seam import Array
from ..execute.operation import Ranks, agreed, together
from ..execute.tracing import as_one_call
from ..layout.layout import Layout, pending_op
from ..layout.placements import resolved
from ..plan.steps import slices
from ..runtime.channel import Channel
from ..runtime.tasks import Task
from ..storage.blocks import blocks_of
from ..storage.contents import ArrayEntry, Contents, Entry, Keys, array_entry
from ..storage.files import as_path
from ..storage.formats import sink_for
from ..storage.hdf5.native import NativeSink
from ..storage.names import paths_of, shown
from ..tensor.dist_tensor import DistTensor
from .background import (
    BackgroundTask,
    Work,
    background_channel,
    can_use_a_thread,
    finish_background_work,
    saves_under_way,
)
from .merging import Merger
from .opening import open_save
from .ranks import FileRanks, check_driver
from .state import has_data, long_string, value_entry, walk
from .transfer import Portion, WriteOptions, write_file
from .waves import Part, everything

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
    members = as_group(group)
    if members.position < 0:
        return Task()
    channel = members.channel
    with together("save", Ranks(channel, always_checked=True)):
        async_op = bool(async_op)
    in_background = async_op and can_use_a_thread()
    for earlier in saves_under_way(channel):  # all failures but those of the disk show by then
        earlier.wait_until_writing()
    work: Work
    try:
        path = as_path(path)
        options = _checked(options, path, async_op)
        _warn_of_name(path)
        taken = _taken(state, members, copy=in_background)
        work = functools.partial(_write, path, options, *taken, on_success)
    except Exception as error:
        work = functools.partial(_refuse, error)
    if in_background:
        return BackgroundTask(channel, open_save(channel, async_op, in_background=True), work)
    finish_background_work()
    open_save(channel, async_op, in_background=False)
    # Though this rank has no thread for an asynchronous save, the others may.
    work(background_channel(channel) if async_op else channel, threading.Event())
    return Task()


def _checked(options: WriteOptions, path: str, async_op: bool) -> WriteOptions:
    check_driver(options.driver)
    if options.driver == "mpio" and sink_for(path) is not NativeSink:
        raise ValueError("driver 'mpio' writes HDF5, not safetensors")
    if options.driver == "mpio" and async_op:
        raise ValueError("an asynchronous save needs driver 'direct': h5py would hold the GIL")
    return options._replace(progress=None if options.progress is None else bool(options.progress))


def _warn_of_name(path: str) -> None:
    if (suffix := os.path.splitext(path)[1].lower()) in _OTHER_FORMATS:
        warnings.warn(
            f"{path!r} will be an HDF5 checkpoint whatever its name, not what other programs "
            f"expect of a {suffix} file; end the name in .h5, or in .safetensors for that format. "
            "For any other, gather with unshard_dtensor and write with that format's library",
            stacklevel=4,
        )


def _taken(state: Any, group: Group, *, copy: bool) -> tuple[list[Entry], dict[Keys, Array]]:
    """Check this rank's state and note what it holds now."""
    entries, arrays = [], {}
    for keys, item in walk(state, group.position, group.size):
        try:
            if not isinstance(item, DistTensor) or item.local is not None:
                entry, array = _described(keys, item)
                entries.append(entry)
                if isinstance(entry, ArrayEntry):
                    arrays[keys] = array
        except (TypeError, ValueError) as error:
            raise type(error)(f"{shown(keys)}: {error}") from None
    if copy:
        copies = snapshot([(arrays[e.keys], e.dtype) for e in entries if isinstance(e, ArrayEntry)])
        arrays = dict(zip(arrays, copies, strict=True))
    return entries, arrays


def _described(keys: Keys, item: Any) -> tuple[Entry, Array | None]:
    if isinstance(item, DistTensor):
        return array_entry(keys, "", "tensor", item.shape, item.dtype, item.layout), item.local
    if has_data(item) or (isinstance(item, np.generic) and not isinstance(item, str | bytes)):
        (array, dtype), kind = as_data(item, "an array"), "array" if has_data(item) else "scalar"
        return array_entry(keys, "", kind, array.shape, dtype), array
    if stored := long_string(item):
        kind, array = stored
        return array_entry(keys, "", kind, array.shape, array.dtype), array
    return item if isinstance(item, Entry) else value_entry(keys, item), None


def _write(
    path: str,
    options: WriteOptions,
    mine: list[Entry],
    arrays: dict[Keys, Array],
    on_success: Callable[[], None],
    channel: Channel,
    writing: threading.Event,
) -> None:
    """Do the collective part."""
    facts = {"path": path, "driver": options.driver}
    agreed("save", Ranks(channel, always_checked=True), lambda: (None, facts))
    ranks, merger = FileRanks(channel, "save", path), Merger()
    with ranks.attempt():
        for entry in mine:
            merger.add(entry, digest=_hash(entry, arrays))
    items, contents, parts = merger.merge(ranks), Contents("hpcshard"), []
    for (keys, item), name in zip(items.items(), paths_of(list(items)), strict=True):
        if isinstance(item, Part):
            entry, layout = item.entry._replace(keys=keys, path=name), item.layout
            if pending_op(layout):  # it is stored as its value
                stored = Layout(layout.shape, layout.mesh, resolved(layout.placements))
                entry = entry._replace(layout=stored)
            parts.append(Part(entry, everything(entry.shape), layout))
        else:
            entry = item._replace(keys=keys, path=name)
        contents.entries.append(entry)

    def portions() -> Iterator[Portion]:
        writing.set()  # the data are first asked for when the file has been created
        yield parts, arrays

    try:
        with as_one_call("save", channel):
            write_file(ranks, contents, portions(), options)
    finally:
        arrays.clear()
    on_success()


def _refuse(error: Exception, channel: Channel, writing: threading.Event) -> None:
    Ranks(channel, always_checked=True).refuse("save", error)


def _hash(entry: Entry, arrays: dict[Keys, Array]) -> str:
    """Hash a plain array's values, whatever its strides, byte order and device."""
    if not isinstance(entry, ArrayEntry) or entry.layout is not None:
        return ""
    state = xxhash.xxh3_128()
    for at, shape in blocks_of(entry.shape, entry.block):
        part = on_host(arrays[entry.keys][slices(at, shape)], entry.dtype)
        state.update(np.ascontiguousarray(part, entry.dtype).view(np.uint8).data)
    return state.hexdigest()

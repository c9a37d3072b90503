"""Saving a state: all ranks write one file at once."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import xxhash

from ..device.arrays import as_data, copy_to, on_host
from ..device.host import HOST
from ..device.seam import Array
from ..layout.dtypes import NAMES, DType
from ..layout.layout import Layout, pending_op
from ..layout.placements import format_placements
from ..plan.boxes import block_shape, blocks
from ..plan.steps import slices
from ..runtime.agreement import agree, object_to
from ..runtime.channel import Channel
from ..runtime.job import current_job
from ..runtime.tasks import Task
from ..tensor.dist_tensor import DistTensor
from ..tensor.elementwise import resolved
from ..tensor.groups import Group, GroupLike, as_group
from .background import BackgroundTask, finish_background_work
from .blocks import waves_out
from .contents import BLOCK_BYTES, Contents, Entry, Keys, array_node
from .drivers import as_bytes, check_driver
from .errors import Crew
from .files import as_path
from .names import paths_of, shown
from .state import has_data, value_node, walk
from .transfer import write_waves
from .union import Union
from .writing import Hooks, Writer, is_safetensors, write_file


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
    that name stays as it was.

    Args:
        state: Nested dicts, lists and tuples of tensors, plans, meshes, arrays, numbers, strings,
            bytes, None and `PerRank`. The file holds the union of all ranks' keys. A plain value
            must be equal wherever it is given.
        async_op: Copy the state, then write it in the background. It commits without ``wait()``.
        driver: "direct" (which "auto" means), or "mpio" for parallel HDF5.
        progress: Whether to show a bar; by default, for long work on a terminal.
    """
    return save_with_hooks(
        path, state, group=group, async_op=async_op, driver=driver, progress=progress
    )


def save_with_hooks(
    path: Any,
    state: Any,
    hooks: Hooks | None = None,
    *,
    group: GroupLike = None,
    async_op: bool = False,
    driver: str = "auto",
    progress: bool | None = None,
) -> Task[None]:
    """Do `save`."""
    members = as_group(group)
    if members.position < 0:
        return Task()
    in_background = async_op and current_job().threads
    work: Callable[[Channel], None]
    try:
        saving = _Saving(as_path(path), driver, progress, hooks)
        if async_op and driver == "mpio":
            raise ValueError("an asynchronous save needs driver 'direct': h5py would hold the GIL")
        saving.take(state, members, copy=in_background)
        work = saving.run
    except Exception as error:
        work = functools.partial(_refuse, error)
    if in_background:
        return BackgroundTask(members.channel, work)
    finish_background_work()
    work(members.channel)
    return Task()


class _Saving:
    def __init__(self, path: str, driver: str, progress: bool | None, hooks: Hooks | None) -> None:
        check_driver(driver)
        self._path, self._driver, self._progress, self._hooks = path, driver, progress, hooks
        if is_safetensors(path) and driver == "mpio":
            raise ValueError("driver 'mpio' writes HDF5, not safetensors")
        self._union = Union()
        self._arrays: dict[Keys, Array] = {}
        self._items: list[tuple[Keys, Any]] = []

    def take(self, state: Any, group: Group, *, copy: bool) -> None:
        """Check this rank's state and note what it holds now."""
        for keys, item in walk(state, group.position, group.size):
            try:
                self._take(keys, item, copy)
            except (TypeError, ValueError) as error:
                raise type(error)(f"{shown(keys)}: {error}") from None

    def run(self, channel: Channel) -> None:
        """Do the collective part."""
        facts = {"operation": "save", "path": self._path, "driver": self._driver}
        channel.run("save", agree(channel, facts))
        crew = Crew(channel, "save", self._path)
        with crew.attempt():
            self._describe()
        items = self._union.pool(crew)
        contents, jobs = Contents("hpcshard", [], self._union.meshes), []
        for (keys, (node, layout, _)), path in zip(
            items.items(), paths_of(list(items)), strict=True
        ):
            node = node.copy()
            node.pop("hash", None)
            if layout and pending_op(layout):  # it is stored as its value
                node["placements"] = format_placements(resolved(layout.placements))
            contents.entries.append(Entry(keys, path, node))
            jobs += [(contents.entries[-1], layout)] if layout else []
        try:
            fill, parallel = functools.partial(self._fill, jobs), self._driver == "mpio"
            write_file(
                crew, contents, fill, parallel=parallel, progress=self._progress, hooks=self._hooks
            )
        finally:
            self._arrays.clear()

    def _take(self, keys: Keys, item: Any, copy: bool) -> None:
        if isinstance(item, DistTensor):
            if item.local is None:
                return
            array, dtype, what = item.local, item.dtype, item.layout
        elif has_data(item) or (isinstance(item, np.generic) and not isinstance(item, str | bytes)):
            array, dtype = as_data(item, "an array")
            what = "array" if has_data(item) else "scalar"  # type: ignore[assignment]
        else:
            self._items.append((keys, item if isinstance(item, dict) else value_node(item)))
            return
        self._arrays[keys] = copy_to(HOST, array, dtype) if copy else array
        self._items.append((keys, (what, dtype)))

    def _describe(self) -> None:
        for keys, item in self._items:
            if isinstance(item, dict):
                self._union.add(keys, item)
            elif isinstance(item[0], Layout):
                self._union.add_tensor(keys, *item)
            else:
                (kind, dtype), array = item, self._arrays[keys]
                node = array_node(kind, array.shape, NAMES[dtype], hash=_hash(array, dtype))
                self._union.add(keys, node)

    def _fill(self, jobs: list[tuple[Entry, Layout]], writer: Writer) -> None:
        waves = (
            (entry, wave)
            for turn, (entry, layout) in enumerate(jobs)
            for wave in waves_out(entry, layout, turn)
        )
        write_waves(writer, waves, self._arrays)


def _refuse(error: Exception, channel: Channel) -> None:
    channel.run("save", object_to(channel, "save", error))


def _hash(array: Array, dtype: DType) -> str:
    """Hash an array's values, whatever its strides, byte order and device."""
    state = xxhash.xxh3_128()
    for at, shape in blocks(array.shape, block_shape(array.shape, BLOCK_BYTES // dtype.itemsize)):
        part = on_host(array[slices(at, shape)], dtype)
        state.update(as_bytes(np.ascontiguousarray(part, dtype)))
    return state.hexdigest()

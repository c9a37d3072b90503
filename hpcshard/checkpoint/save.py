"""Saving a state: all ranks write one file at once."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from ..collectives.groups import GroupLike, as_members
from ..runtime.tasks import Task
from ..storage.contents import Contents
from ..storage.extras import Extras
from ..storage.files import as_path
from ..storage.formats import export_suffix, sink_for
from ..storage.hdf5.native import NativeSink
from ..storage.sink import Sink
from .moving.block_moves import Part
from .moving.ranks import FileRanks, check_driver
from .moving.transfer import WriteOptions
from .writing import SaveRequest, submit_save

_OTHER_FORMATS = (
    *(".npy", ".npz", ".nc", ".nc4", ".cdf", ".netcdf", ".zarr", ".mat", ".csv", ".json"),
    *(".pt", ".pth", ".pkl", ".pickle", ".pdparams", ".pdopt", ".onnx", ".gguf", ".zip", ".gz"),
)


def save(
    path: Any,
    state: Any,
    *,
    first: str | Iterable[str] = (),
    group: GroupLike = None,
    async_op: bool = False,
    driver: str = "auto",
    progress: bool | None = None,
) -> Task[None]:
    """Write a state to one HDF5 file, or to safetensors if the name ends so.

    Collective over ``group``. The file appears whole or not at all; until then, an older one of
    that name stays as it was. If an earlier asynchronous save has failed unnoticed, this one is
    written, and then raises that error.

    Args:
        path: A name that promises another format, such as ``x.npy``, is refused; see `export`.
        state: Nested dicts, lists and tuples of tensors, plans, meshes, arrays, numbers, strings,
            bytes, None and `PerRank`. An object with ``state_dict`` and ``load_state_dict``, such
            as a `TorchState`, stands for what the first gives. The file holds the union of all
            ranks' keys. A plain value must be equal wherever it is given, and so must the replicas
            of a tensor.
        first: Patterns of the keys whose replicas may differ, such as ``"*.running_*"`` for
            BatchNorm's statistics. The first rank's value is stored.
        async_op: Copy the state, then write it in the background. It commits without ``wait()``.
        driver: "direct" (which "auto" means), or "mpio" for parallel HDF5.
        progress: Whether to show a bar; by default, for long work on a terminal.

    >>> x = hs.shard_tensor(np.arange(6), hs.create_mesh({"x": -1}), [hs.Shard(0)])
    >>> hs.save("state.h5", {"x": x, "step": 7}, async_op=True).wait()
    >>> hs.read_metadata("state.h5")["x"].shape
    (6,)
    """
    return submit_save(
        "save",
        as_members(group),
        async_op,
        lambda: save_order(path, state, WriteOptions(driver, progress), async_op, first),
    )


def save_order(
    path: Any, state: Any, options: WriteOptions, async_op: bool, first: Any
) -> SaveRequest:
    """Check this rank's arguments of `save`."""
    target = as_path(path).rstrip(os.sep) or os.sep  # the format goes by the file's real name
    check_checkpoint_name(target)
    checked = _checked(options, target, async_op)
    return SaveRequest(state, target, {"driver": options.driver}, _arrange, checked, first=first)


def _arrange(ranks: FileRanks, contents: Contents, parts: list[Part]) -> tuple[Sink, list[Part]]:
    return sink_for(ranks.path)(ranks.path, contents, Extras()), parts


def _checked(options: WriteOptions, path: str, async_op: bool) -> WriteOptions:
    check_driver(options.driver)
    if options.driver == "mpio" and sink_for(path) is not NativeSink:
        raise ValueError("driver 'mpio' writes HDF5, not safetensors")
    if options.driver == "mpio" and async_op:
        raise ValueError("an asynchronous save needs driver 'direct': h5py would hold the GIL")
    return options._replace(progress=None if options.progress is None else bool(options.progress))


def check_checkpoint_name(path: str) -> None:
    """Refuse to write an HDF5 checkpoint under a name that promises another format."""
    if (suffix := os.path.splitext(path)[1].lower()) in _OTHER_FORMATS:
        exported = export_suffix(path)
        formats = "that format" if exported else ".nc, .npy and safetensors for other programs"
        raise ValueError(
            f"a checkpoint is an HDF5 file, but the name {path!r} promises a {exported or suffix} "
            f"file; end the name in .h5, or use hpcshard.export, which writes {formats}"
        )

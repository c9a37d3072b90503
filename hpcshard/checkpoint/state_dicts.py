"""Paddle's save_state_dict and load_state_dict: a directory with one file for each unique_id."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..collectives.groups import GroupLike, Members, as_members
from ..engine.operation import Callers, prepare_on_all_ranks
from ..layout.mesh import ProcessMesh
from ..layout.values import as_int
from ..runtime.call_names import in_place_of
from ..runtime.process.interrupts import INTERRUPTS
from ..storage.file_set import FileSet
from ..storage.files import CheckpointError, as_path
from .background import finish_saves
from .loading.load_into import load_into
from .moving.ranks import FileRanks
from .moving.transfer import WriteOptions
from .save import save_order
from .state import PerRank
from .writing import SaveRequest, submit_save

_NAME = re.compile(r"(0|[1-9]\d*)\.(h5|safetensors)", re.ASCII)
_PADDLES_NAME = re.compile(r"\d+_\d+\.(distcp|safetensors)|\d+\.metadata")

_Slots = dict[str, tuple[Any, Any]]
"""By dotted name, the dict that has an item, and its key there."""
_Begun = tuple[FileRanks, _Slots, int | None, int]
"""The ranks at work on the directory, the items, the unique_id and the coordinator."""


@INTERRUPTS
def save_state_dict(
    state_dict: Mapping[str, Any],
    path: Any,
    process_group: GroupLike = None,
    coordinator_rank: int = 0,
    unique_id: int | None = None,
    async_save: bool = False,
    safetensors: bool = False,
    save_replicas: bool = False,
) -> None:
    """Write a dict of tensors into the directory ``path``. Collective over ``process_group``.

    Nested keys are joined with dots. The file is hpcshard's, and Paddle cannot load it.

    Args:
        coordinator_rank: The rank whose plain arrays are stored, if it is in the group. Of a
            tensor's replicas, the first is stored.
        unique_id: The version to write. By default the highest one is replaced.
        async_save: Write in the background. A later save or load waits for that.
        safetensors: Write ``0.safetensors`` and so on, in place of ``0.h5``.
        save_replicas: Refuse replicas that differ, since the file has room for only one.

    >>> import hpcshard.paddle as dist
    >>> mesh = dist.ProcessMesh(range(dist.get_world_size()))
    >>> dist.save_state_dict({"w": dist.shard_tensor([1, 2, 3], mesh, [dist.Shard(0)])}, "model")
    >>> hs.load("model/0.h5")["w"].numpy()
    array([1, 2, 3])
    """
    name, members = "save_state_dict", as_members(process_group)
    if members.position < 0:
        return
    ranks, slots, number, coordinator = _begin(
        name, members, state_dict, path, unique_id, coordinator_rank, safetensors
    )
    suffix = ".safetensors" if safetensors else ".h5"

    def choose() -> str:
        os.makedirs(ranks.path, exist_ok=True)
        return str(max(_versions(ranks.path), default=0) if number is None else number)

    file = os.path.join(ranks.path, ranks.from_leader(choose) + suffix)
    if members.place_of(coordinator) > 0:  # a save stores the values of its group's first rank
        members = Members(
            ProcessMesh(sorted(members.ranks, key=lambda rank: rank != coordinator)), members.group
        )

    def request() -> SaveRequest:
        first = () if save_replicas else "*"
        return save_order(file, _flat(slots), WriteOptions(), async_save, first)

    submit_save(name, members, async_save, request)


@INTERRUPTS
@in_place_of("load", "load_into")
def load_state_dict(
    state_dict: dict[str, Any],
    path: Any,
    process_group: GroupLike = None,
    coordinator_rank: int = 0,
    unique_id: int | None = None,
    offload: bool = False,
    mw_name_compatibility: bool = True,
    aoa_config: dict[str, list[str]] | None = None,
    safetensors: bool = False,
    worker_groups: list[Any] | None = None,
    comm_method: str = "broadcast",
) -> None:
    """Fill a dict's tensors in place, in their own layouts. Collective over ``process_group``.

    The file must have each of them, in its shape and dtype, and may have more. ``path`` is a
    directory of `save_state_dict`, or else anything that `hpcshard.load_into` reads.

    Args:
        unique_id: The version to read; by default the highest.
        aoa_config: It is refused. The other arguments say how Paddle works, and change nothing.

    >>> import hpcshard.paddle as dist
    >>> dist.save_state_dict({"w": np.arange(3)}, "model")
    >>> mesh = dist.ProcessMesh(range(dist.get_world_size()))
    >>> w = dist.shard_tensor([0, 0, 0], mesh, [dist.Shard(0)])
    >>> dist.load_state_dict({"w": w}, "model")
    >>> w.numpy()
    array([0, 1, 2])
    """
    members = as_members(process_group)
    if members.position < 0:
        return
    ranks, slots, number, _ = _begin(
        "load_state_dict", members, state_dict, path, unique_id, 0, safetensors, aoa_config
    )
    file = ranks.from_leader(lambda: _file_to_load(ranks.path, number, bool(safetensors)))
    before = _flat(slots)
    try:
        loaded = load_into(file, dict(before), strict="targets", group=process_group)
    except ValueError as error:
        error.add_note(
            f"For options such as strict and cast, call hpcshard.load_into({file!r}, ...)."
        )
        raise
    for name, value in loaded.items():
        if value is not before[name]:
            holder, key = slots[name]
            holder[key] = value


def _begin(
    name: str,
    members: Members,
    state_dict: Any,
    path: Any,
    unique_id: Any,
    coordinator_rank: Any,
    safetensors: Any,
    aoa_config: Any = None,
) -> _Begun:
    """Check all ranks' arguments, after the saves that might change the directory."""

    def check() -> tuple[_Begun, dict[str, str]]:
        if aoa_config is not None:
            raise ValueError("aoa_config is not supported; use hpcshard.load_into with rename=")
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a dict, not {type(state_dict).__name__}")
        number = None if unique_id is None else as_int(unique_id, "unique_id", least=0)
        coordinator = as_int(coordinator_rank, "coordinator_rank", least=0)
        folder, slots = as_path(path), _slots(state_dict)
        finish_saves(FileSet(os.path.join(folder, "0.h5"), _NAME), members.group)
        signature = {"path": folder, "unique_id": str(number), "coordinator_rank": str(coordinator)}
        signature["safetensors"] = str(bool(safetensors))
        return (FileRanks(members.group, name, folder), slots, number, coordinator), signature

    return prepare_on_all_ranks(name, Callers(members.group, always_checked=True), check)


def _slots(state_dict: Mapping[str, Any]) -> _Slots:
    def leaves(holder: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any, Any]]:
        for key, item in holder.items():
            if isinstance(item, Mapping):
                yield from leaves(item, f"{prefix}{key}.")
            else:
                yield f"{prefix}{key}", holder, key

    slots: _Slots = {}
    for name, holder, key in leaves(state_dict, ""):
        if name in slots:
            raise ValueError(f"keys are joined with dots, so two items are {name!r}; rename one")
        if isinstance(holder[key], PerRank):
            raise TypeError(f"{name!r} is a PerRank, which needs hpcshard.save and load_into")
        slots[name] = holder, key
    return slots


def _flat(slots: _Slots) -> dict[str, Any]:
    return {name: holder[key] for name, (holder, key) in slots.items()}


def _versions(folder: str) -> list[int]:
    return [int(found[1]) for found in map(_NAME.fullmatch, _names_in(folder)) if found]


def _names_in(folder: str) -> list[str]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return os.listdir(folder)
    return []


def _file_to_load(path: str, number: int | None, safetensors: bool) -> str:
    """Choose a version. ``safetensors`` decides only if that was saved in both formats."""
    versions, names = _versions(path), _names_in(path)
    if not versions and any(map(_PADDLES_NAME.fullmatch, names)):
        raise CheckpointError(
            "Paddle itself wrote it, and hpcshard reads no pickles; load it with Paddle, and pass "
            "each tensor's numpy() to hpcshard.save"
        )
    if number is None and not versions:
        return path
    if (number := max(versions) if number is None else number) not in versions:
        raise CheckpointError(f"it has no unique_id {number}, only {sorted(set(versions))}")
    forms = [name for name in (f"{number}.h5", f"{number}.safetensors") if name in names]
    return os.path.join(path, forms[-1 if safetensors else 0])

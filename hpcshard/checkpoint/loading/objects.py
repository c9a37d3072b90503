"""Loading into objects with ``state_dict`` and ``load_state_dict``.

An object's state dict may lack what it has after some steps, and its containers may be its own. So
a load fills a template: plain containers in the form of the file's, around the object's arrays.
"""

from __future__ import annotations

import copy
import math
from collections import UserDict
from collections.abc import Mapping
from typing import Any

from ...layout import pytorch
from ...plan.reshard_plan import ReshardPlan
from ...storage.contents import ArrayEntry, ContainerEntry, Entry, Keys
from ...storage.names import shown
from ...tensor.dist_tensor import DistTensor
from ..state import PerRank, StateDicts, as_key, fields_of, has_data, is_stateful, walk
from ..torch_state import TorchState, TorchStateDict, resume_without_drawing
from .loading import Loading
from .tree import Tree

LACKING = object()
"""In a template, a key that only the file has. The object gets it, unless it is another rank's."""


class Objects:
    """The objects in one rank's state. None of them is changed before `load`.

    Args:
        keeps: Whether an object keeps the plain values of its own that the file lacks.
        adds: Whether it gets the keys that only the file has.
    """

    def __init__(
        self, loading: Loading, tree: Tree, dicts: StateDicts, *, keeps: bool, adds: bool
    ) -> None:
        self._members, self._tree, self._dicts = loading.members, tree, dicts
        self._keeps, self._adds = keeps, adds
        self.templates: dict[tuple[Keys, int], Any] = {}
        """By the place and the id of each object that gets anything."""
        self.optional: list[Entry] = []
        """What no rank need take: the ranks' own states in a TorchState."""
        self._filled: list[tuple[Keys, Any, Any]] = []

    def template(self, item: Any, keys: Keys) -> Any:
        """Make what is to be filled for an object. None stands for whatever the file has there."""
        given, entry = self._dicts.of(item, keys), self._tree.by_keys.get(keys)
        if entry and (
            (entry.kind == "per_rank") != isinstance(given, PerRank)
            or (isinstance(given, Mapping) and entry.kind != "dict")
        ):
            found, advice = entry.kind, ""
            if found == "per_rank":
                found, advice = "PerRank", "; wrap it in hpcshard.PerRank, as when it was saved"
            raise ValueError(
                f"{shown(keys)} is a {type(item).__name__} whose state_dict() is a "
                f"{type(given).__name__}, but a {found} in the file{advice}"
            )
        if isinstance(item, TorchStateDict):
            return self._torch_template(item, keys, entry)
        if isinstance(given, Mapping) and not is_stateful(given):
            is_module = pytorch.is_instance(item, "torch.nn", "Module")
            return self._dict(given, keys, is_module=is_module, keeps=self._keeps)
        return self._shaped(given, keys)

    def note_filled(self, item: Any, keys: Keys, template: Any) -> None:
        """Keep an object's filled template for `load`. Inner objects come before outer ones."""
        self._filled.append((keys, item, template))

    def load(self) -> None:
        """Have the objects load; a TorchState last, as the others may draw random numbers."""
        for keys, item, new in sorted(self._filled, key=lambda f: isinstance(f[1], TorchState)):
            try:
                item.load_state_dict(_like(self._dicts.of(item, keys), new))
            except Exception as error:
                error.add_note(
                    f"The load_state_dict of {shown(keys)} raised this. The rest of the state "
                    "may have been loaded."
                )
                raise
            resume_without_drawing(item)

    def _torch_template(self, item: TorchStateDict, keys: Keys, entry: Entry | None) -> Any:
        tree, has_own = self._tree, False
        if isinstance(ranks := tree.by_keys.get((*keys, "ranks")), ContainerEntry):
            self.optional += tree.subtree(ranks)
            own = *ranks.keys, self._members.position
            has_own = ranks.length == self._members.size and own in tree.by_keys
        targets = item.targets(tree.outline(entry) if entry else {}, has_own=has_own)
        return targets | {"model": self._dict(targets["model"], (*keys, "model"), is_module=True)}

    def _shaped(self, item: Any, keys: Keys) -> Any:
        entry = self._tree.by_keys.get(keys)
        if has_data(item):
            return None if _is_placeholder(item, entry) else item
        if is_stateful(item) or not isinstance(item, Mapping | list | tuple | PerRank):
            return item
        is_asked = keys in self._tree.asked
        if isinstance(item, PerRank):
            inner = *keys, self._members.position
            return PerRank(self._shaped(item.value, inner)) if item._own else item
        if is_asked and not _holds_targets(item):
            return None
        if isinstance(item, Mapping):
            return self._dict(item, keys)
        if fields_of(item):  # it is matched by name
            return item
        items = [self._shaped(child, (*keys, k)) for k, child in enumerate(item)]
        if is_asked and isinstance(entry, ContainerEntry) and entry.kind in ("list", "tuple"):
            while len(items) > entry.length and not _holds_targets(items[-1]):
                items.pop()
            items += [None] * (entry.length - len(items))
        return items

    def _dict(
        self, item: Mapping[Any, Any], keys: Keys, *, is_module: bool = False, keeps: bool = False
    ) -> dict[Any, Any]:
        """Give a dict the file's keys, in their order. It keeps those that have to be filled."""
        own = {as_key(key, keys): key for key in item}
        shaped = {key: self._shaped(item[key], (*keys, name)) for name, key in own.items()}
        if is_module or hasattr(item, "_metadata"):  # a module takes just the keys that it gives
            return shaped
        template = {}
        for name in (child.keys[-1] for child in self._tree.children[keys]):
            if name in own:
                template[own[name]] = shaped.pop(own[name])
            elif self._adds:
                template[name] = LACKING
        keeps = keeps or keys not in self._tree.asked
        return template | {key: v for key, v in shaped.items() if keeps or _holds_targets(v)}


def _holds_targets(item: Any) -> bool:
    leaves = (leaf for _, leaf in walk([item], 0, 1))
    return any(has_data(x) or is_stateful(x) or isinstance(x, ReshardPlan) for x in leaves)


def _is_placeholder(item: Any, entry: Entry | None) -> bool:
    """Tell whether an array is empty only because its object has had nothing to keep yet."""
    if (
        isinstance(item, DistTensor)
        or pytorch.is_dtensor(item)
        or not isinstance(entry, ArrayEntry)
    ):
        return False
    return not math.prod(shape := tuple(getattr(item, "shape", ()))) and shape != entry.shape


def _like(old: Any, new: Any) -> Any:
    """Give the containers of a filled template the types that the object had there."""
    if new is old:
        return new
    if isinstance(new, dict):
        olds = old if isinstance(old, Mapping) else {}
        result = copy.copy(old) if isinstance(old, dict | UserDict) else type(new)()
        result.clear()
        for key, value in new.items():
            if value is not LACKING:
                result[key] = _like(olds.get(key), value)
        return result
    if isinstance(new, list | tuple) and isinstance(old, list | tuple):
        items = [_like(old[k] if k < len(old) else None, value) for k, value in enumerate(new)]
        if not fields_of(old):
            return type(old)(items)
        return old._make(items) if len(items) == len(old) else tuple(items)  # type: ignore[union-attr]
    if isinstance(new, PerRank) and isinstance(old, PerRank) and new._own and old._own:
        new._own[0] = _like(old.value, new.value)
    return new

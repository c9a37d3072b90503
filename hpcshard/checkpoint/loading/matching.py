"""Pairing the items of a state with the entries of a file, and checking that they fit."""

from __future__ import annotations

import difflib
import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...layout import pytorch
from ...plan.reshard_plan import ReshardPlan
from ...storage.contents import (
    DEEPEST,
    STRINGS,
    ArrayEntry,
    ContainerEntry,
    Entry,
    Keys,
    ValueEntry,
)
from ...storage.names import plain, shown
from ..state import PerRank, as_key, fields_of, has_data, value_of, walk
from .choosing import Selector, as_patterns, asked_among, chosen, shape_of
from .claims import Claims
from .loading import Loading
from .renaming import renamed
from .scales import Scales
from .targets import target_of, untied


class Match:
    """A state whose arrays the loading has been asked to fill. Making one changes nothing."""

    def __init__(
        self,
        loading: Loading,
        state: Any,
        keys: Any,
        index: Any,
        *,
        strict: bool,
        cast: bool,
        rename: Any,
    ) -> None:
        self._loading, self._strict, self._cast = loading, strict, cast
        next(walk(state, 0, 1))  # refuses what is not a container
        if rename is not None:
            items = dict(walk(state, loading.members.position, loading.members.size))
            loading.contents = renamed(loading.contents, rename, items)
        patterns = as_patterns(keys)
        self._entries, self._asked = (
            loading.choose(patterns) if strict or patterns else chosen(loading.contents, patterns)
        )
        self._select = Selector(loading.contents, index)
        self._by_keys = {entry.keys: entry for entry in self._entries}
        self._stored = {entry.keys: entry for entry in loading.contents.entries}
        self._children: dict[Keys, list[Entry]] = defaultdict(list)
        for entry in self._entries[1:]:
            self._children[entry.keys[:-1]].append(entry)
        self._claims = Claims()
        self._absent: dict[Keys, Any] = {}
        self._filled: list[Any] = []
        self._slots: dict[tuple[int, Any], tuple[Any, Keys]] = {}
        self.replaced: dict[Keys, list[Entry]] = {}
        self._visit(state, ())
        self._check_absent(patterns)

    def check_claims(self) -> None:
        """Raise or warn, on all ranks, of what the states together do not get of the file."""
        self._claims.check(self._loading, self._entries, strict=self._strict)

    def updated(self, item: Any, keys: Keys) -> Any:
        """Set the plain values in an item; dicts and lists change in place."""
        if keys in self.replaced:
            new = self._loading.assemble(self.replaced[keys])
            if not (isinstance(item, list) and isinstance(new, list)):
                return new
            item[:] = new
        elif isinstance(item, PerRank) and item._own:
            item._own[0] = self.updated(item.value, (*keys, self._loading.members.position))
        elif isinstance(item, Mapping | list):
            for key, child, inner in self._items(item, keys):
                if (new := self.updated(child, inner)) is not child:
                    item[key] = new  # type: ignore[index]
        elif isinstance(item, tuple):
            items = [self.updated(child, inner) for _, child, inner in self._items(item, keys)]
            if any(new is not old for new, old in zip(items, item, strict=True)):
                return item._make(items) if hasattr(item, "_make") else tuple(items)
        return item

    def _check_absent(self, patterns: list[str] | None) -> None:
        """Refuse or note the items that are asked for, but that the file lacks."""
        entries = [ContainerEntry(keys, shown(keys)[1:-1]) for keys in self._absent]
        absent = [(entry, self._absent[entry.keys]) for entry in asked_among(patterns, entries)]
        contents = self._loading.contents
        unreadable = contents.refused.keys() | contents.unsupported
        for entry in untied(absent, self._filled):
            names = list(map(plain, entry.keys))
            paths = [".".join(names), *("/".join(names[: n + 1]) for n in range(len(names)))]
            self._loading.refuse([path for path in paths if path in unreadable])
            if self._strict:
                raise ValueError(
                    f"the file has no {shown(entry.keys)}; pass strict=False to leave it as it is"
                    f"{self._hint(entry)}"
                )
            if _holds_arrays(self._absent[entry.keys]):
                self._claims.unfilled.append(shown(entry.keys))

    def _visit(self, item: Any, keys: Keys) -> dict[Keys, Any]:
        """Match an item. Return the old values in it for whose sake its container must be set."""
        if len(keys) > DEEPEST:
            raise ValueError(f"a state has at most {DEEPEST} levels")
        entry = self._entry_at(keys)
        if entry is not None and has_data(item):
            self._fill(item, entry)
        elif self._goes_into(item, entry):
            return self._visit_items(item, keys, entry)
        elif entry is not None:
            self._replace(item, keys, entry)
            if not (isinstance(item, list) and entry.kind == "list"):
                return {keys: item}
            self._check_slot(item, slice(None), list(item), keys, {keys: item})
        else:
            self._absent[keys] = item
        return {}

    def _visit_items(self, container: Any, keys: Keys, entry: Entry | None) -> dict[Keys, Any]:
        is_mapping, rebuilt = isinstance(container, Mapping), dict[Keys, Any]()
        if is_mapping and not container and isinstance(entry, ContainerEntry):
            self._claims.empty.append(entry.path)
        for key, child, inner in self._items(container, keys):
            replacements = self._visit(child, inner)
            if isinstance(container, tuple):
                rebuilt |= replacements
            elif replacements:
                self._check_slot(container, key, child, inner, replacements)
            elif is_mapping and self._is_taken(inner) and _is_a_copy(child, container[key]):
                raise TypeError(
                    f"{shown(inner)} cannot be filled: its {type(container).__name__} hands out "
                    "copies; use a dict of arrays"
                )
        return rebuilt

    def _is_taken(self, keys: Keys) -> bool:
        return (entry := self._entry_at(keys)) is not None and entry.path in self._claims.taken

    def _entry_at(self, keys: Keys) -> Entry | None:
        if keys not in self._by_keys and self._loading.contents.format == "safetensors":
            keys = (".".join(map(plain, keys)),)  # as save names them
        return self._by_keys.get(keys)

    def _check_slot(
        self, container: Any, key: Any, old: Any, keys: Keys, replacements: dict[Keys, Any]
    ) -> None:
        """Make sure that a place in a container can be set, and is not to be set to two values."""
        slot = id(container), None if isinstance(key, slice) else key
        _, other = self._slots.setdefault(slot, (container, keys))
        if other != keys and self._values(other) != self._values(keys):
            raise ValueError(
                f"{shown(other)} and {shown(keys)} are one place in the state, but differ in the "
                f"file; give each a {type(container).__name__} of its own"
            )
        if isinstance(container, PerRank):
            return
        try:
            container[key] = old  # only an attempt shows it: some frozen classes derive from dict
        except Exception as error:
            for inner, value in replacements.items():
                if not _has_value(self.replaced.pop(inner)[0], value):
                    raise TypeError(
                        f"{shown(inner)} cannot be set, since a {type(container).__name__} does "
                        f"not allow it ({error}); use a dict or a list, or leave it out with keys"
                    ) from error

    def _values(self, keys: Keys) -> list[Any]:
        """Describe what the file has at a place, so that two places can be compared."""
        entries = self._subtree(self._by_keys[keys]) if keys in self._by_keys else []
        return [(entry.keys[len(keys) :], entry[2:]) for entry in entries]

    def _goes_into(self, item: Any, entry: Entry | None) -> bool:
        """Tell whether an item is matched part by part, rather than replaced as one value."""
        stored = (entry.kind, entry.length) if isinstance(entry, ContainerEntry) else None
        if isinstance(item, PerRank):
            if not item._own or stored != ("per_rank", self._loading.members.size):
                return False
        elif not isinstance(item, list | tuple):
            return isinstance(item, Mapping)
        elif stored in (("list", len(item)), ("tuple", len(item))) or self._by_name(item, entry):
            return True
        if entry and (
            entry.keys not in self._asked or any(e.kind == "tensor" for e in self._subtree(entry))
        ):
            return True
        return _holds_arrays(item)

    def _by_name(self, item: Any, entry: Entry | None) -> dict[str, Any]:
        """Return the file's key for each field of a named tuple, if the file has names too."""
        names = fields_of(item)
        if not names or not isinstance(entry, ContainerEntry):
            return {}
        if not entry.fields and not any((*entry.keys, name) in self._stored for name in names):
            return {}
        places = {name: k for k, name in enumerate(entry.fields)}
        return {name: places.get(name, name) for name in names}

    def _items(self, container: Any, keys: Keys) -> list[tuple[Any, Any, Keys]]:
        """List a container's keys and items, each with its keys in the file."""
        if isinstance(container, PerRank):
            return [(0, container.value, (*keys, self._loading.members.position))]
        if isinstance(container, Mapping):
            return [(key, item, (*keys, as_key(key, keys))) for key, item in container.items()]
        places = list(self._by_name(container, self._stored.get(keys)).values())
        return [(k, item, (*keys, places[k] if places else k)) for k, item in enumerate(container)]

    def _fill(self, item: Any, entry: Entry) -> None:
        if not isinstance(entry, ArrayEntry) or entry.kind in STRINGS:
            raise ValueError(
                f"{entry.path!r} is an array in the state, but a {entry.kind} in the file"
            )
        if entry.path in self._claims.taken:
            raise ValueError(f"two arrays of the state have the name {entry.path!r}; rename one")
        self._claims.taken.add(entry.path)
        if (target := target_of(item, entry)) is None:
            return
        array, shape, dtype, layout = target
        selection = self._select(entry)
        packing = self._loading.packing(entry)
        found = packing.decoded if packing else entry.dtype
        castable = shape == shape_of(selection) and (dtype.kind == "c" or found.kind != "c")
        if not castable or (dtype != found and not self._cast):
            advice = "; cast=True converts it" if castable else ""
            if packing and castable:
                advice += f", and decode=False gives its stored {entry.dtype} numbers"
            raise ValueError(
                f"{entry.path!r} is {dtype} {shape} in the state, but {found} "
                f"{shape_of(selection)} in the file{advice}"
            )
        if dtype != found and not packing:
            self._claims.scales |= dict.fromkeys(self._scales.of(entry, dtype), entry.path)
        self._filled.append(array)
        wanted = entry._replace(dtype=dtype)
        self._loading.want(wanted, selection, array, layout, by_torch=pytorch.is_dtensor(item))

    @functools.cached_property
    def _scales(self) -> Scales:
        contents = self._loading.reader.contents
        numbers = [e for e in contents.entries if e.kind in ("tensor", "array", "scalar", "float")]
        return Scales([*(entry.path for entry in numbers), *contents.unsupported])

    def _hint(self, absent: Entry) -> str:
        """Point to an item of the file that has nearly the name of one that it lacks."""
        paths = [e.path for e in self._entries[1:5000] if e.path not in self._claims.taken]
        near = difflib.get_close_matches(absent.path, paths, 1)
        return f", or rename if it is the file's {near[0]!r}" if near else ""

    def _replace(self, item: Any, keys: Keys, entry: Entry) -> None:
        if isinstance(item, PerRank) != (entry.kind == "per_rank") and item is not None:
            raise ValueError(f"{entry.path!r} is a PerRank in only one of the state and the file")
        self._check_nothing_to_fill(item, keys, entry)
        # A plan that the state has for its own mesh must not turn into one for the saved mesh.
        mesh = item.src.mesh if isinstance(item, ReshardPlan) else None
        self.replaced[keys] = self._subtree(entry)
        for inner in self.replaced[keys]:
            if (
                isinstance(inner, ArrayEntry)
                and inner.kind == "tensor"
                and (inner.shape or inner.layout)
            ):
                raise ValueError(
                    f"{inner.path!r} is a tensor in the file, so the state needs a tensor or an "
                    f"array there, not {type(item).__name__}"
                )
            self._claims.taken.add(inner.path)
            self._loading.new_plain(self._loading.decoded(inner), self._select, mesh)

    def _check_nothing_to_fill(self, item: Any, keys: Keys, entry: Entry) -> None:
        """Refuse to replace an item whose arrays the program would go on using as they are."""
        if not isinstance(entry, ContainerEntry):
            return
        if isinstance(item, PerRank):
            has_arrays = any(e.kind in ("array", "tensor") for e in self._subtree(entry))
            if not (item._own and has_arrays and _holds_arrays(item)):
                return
            if self._strict:
                raise ValueError(
                    f"{shown(keys)} is a PerRank with an array to fill, but {entry.length} ranks "
                    f"saved it and {self._loading.members.size} load it; put PerRank(None) there "
                    "and choose from its .values, or leave it out with keys"
                )
            self._claims.unfilled.append(f"{shown(keys)} (saved by {entry.length} ranks)")
        elif hasattr(item, "load_state_dict") or any(
            map(has_data, getattr(item, "__dict__", {}).values())
        ):
            raise TypeError(
                f"{shown(keys)} is a {type(item).__name__}, which load_into cannot fill; give a "
                "dict of its arrays, such as its state_dict()"
            )

    def _subtree(self, entry: Entry) -> list[Entry]:
        return [entry, *(e for child in self._children[entry.keys] for e in self._subtree(child))]


def _holds_arrays(item: Any) -> bool:
    return any(has_data(inner) for _, inner in walk([item], 0, 1))


def _is_a_copy(first: Any, second: Any) -> bool:
    """Tell whether two look-ups of one key gave arrays with different memory."""
    return (
        isinstance(first, np.ndarray) and first.size > 0 and not np.may_share_memory(first, second)
    )


def _has_value(entry: Entry, value: Any) -> bool:
    if not isinstance(entry, ValueEntry):
        return False
    stored = value_of(entry)
    return type(stored) is type(value) and bool(stored == value)

"""Pairing the items of a state with the entries of a file, and checking that they fit."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...storage.contents import (
    DEEPEST,
    ContainerEntry,
    Entry,
    Keys,
    ValueEntry,
)
from ...storage.names import plain, shown
from ..state import (
    PerRank,
    StateDicts,
    as_key,
    fields_of,
    has_data,
    is_stateful,
    value_of,
    walk,
)
from .choosing import Selector, as_patterns, asked_among, chosen
from .claims import Claims, Strict
from .loading import Loading
from .objects import LACKING, Objects
from .renaming import renamed
from .slots import ALL, Slots
from .targets import untied
from .tree import Tree
from .wanting import Wants


class Match:
    """A state whose arrays the loading has been asked to fill. Making one changes nothing."""

    def __init__(
        self,
        loading: Loading,
        state: Any,
        keys: Any,
        index: Any,
        *,
        strict: Strict,
        cast: bool,
        rename: Any,
    ) -> None:
        self._loading, self._strict = loading, strict
        next(walk(state, 0, 1))  # refuses what is not a container
        dicts, members, indices = StateDicts(), loading.members, dict[Keys, Any]()
        if rename is not None:
            items = dict(walk(state, members.position, members.size, dicts.of))
            loading.contents, indices = renamed(loading.contents, rename, items)
        patterns, contents = as_patterns(keys), loading.contents
        wants_all = strict is True or patterns
        tree = Tree(*(loading.choose(patterns) if wants_all else chosen(contents, patterns)))
        self._tree, self._claims = tree, Claims()
        select = Selector(contents, index)
        self._wants = Wants(loading, tree, self._claims, select, indices, cast=cast)
        adds = strict is True or contents.format == "hpcshard"
        self._objects = Objects(loading, tree, dicts, keeps=not strict, adds=adds)
        self._owner: Any = None
        """The object whose template is being matched."""
        self._lacking: list[tuple[Entry, Any]] = []
        self._met: set[str] = set()
        self._stored = {entry.keys: entry for entry in contents.entries}
        self._absent: dict[Keys, Any] = {}
        self._slots = Slots(tree)
        self._apart: set[Keys] = set()
        """The places that get a list of their own, instead of one that an earlier place has."""
        self.replaced: dict[Keys, list[Entry]] = {}
        self._visit(state, ())
        self._slots.check()
        self._claims.taken.update(entry.path for entry in self._objects.optional)
        self._check_absent(patterns)

    def take_lacking(self) -> None:
        """Ask for what objects lack, unless other pipeline stages have it. Collective."""
        ranks = self._loading.ranks
        if not (lacking := ranks.pool({entry.path: "" for entry, _ in self._lacking})):
            return
        theirs = ranks.pool(dict.fromkeys(self._met.intersection(lacking), ""))

        def take() -> None:
            for entry, owner in self._lacking:
                if entry.path not in theirs:
                    self.replaced[entry.keys] = self._tree.subtree(entry)
                    self._wants.replace(None, self.replaced[entry.keys], owner)

        self._loading.prepare_on_all_ranks(take)

    def check_claims(self) -> None:
        """Raise or warn, on all ranks, of what the states together do not get of the file."""
        self._claims.check(self._loading, self._tree.entries, strict=self._strict)

    def finish(self, state: Any) -> Any:
        """After the reading, set the plain values, have the objects load, and return the state."""
        if self.replaced or self._objects.templates:
            state = self.updated(state, ())
        self._objects.load()
        return state

    def updated(self, item: Any, keys: Keys) -> Any:
        """Set the plain values in an item; dicts and lists change in place."""
        if is_stateful(item):
            if (place := (keys, id(item))) in self._objects.templates:
                template = self.updated(self._objects.templates[place], keys)
                self._objects.note_filled(item, keys, template)
        elif keys in self.replaced:
            new = self._loading.assemble(self.replaced[keys])
            if keys in self._apart or not (isinstance(item, list) and isinstance(new, list)):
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
        for entry in untied(absent, self._wants.filled):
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
        if entry is not None:
            if item is LACKING:
                self._lacking.append((entry, self._owner))
                return {}
            self._met.add(entry.path)
        if is_stateful(item):
            self._visit_object(item, keys, entry)
        elif entry is not None and self._wants.fill_with_rows(item, entry):
            self.replaced[keys] = [entry]
            return {keys: item}
        elif entry is not None and has_data(item):
            self._wants.fill(item, entry)
        elif entry is not None and self._needs_its_own_list(item, keys):
            self._replace(item, keys, entry)
            self._apart.add(keys)
            return {keys: item}
        elif self._goes_into(item, entry):
            if isinstance(item, list):
                self._slots.note(item, ALL, keys, is_set=False)
            return self._visit_items(item, keys, entry)
        elif entry is not None and isinstance(item, PerRank) and _holds_objects(item):
            self._go_without(keys, entry)
        elif entry is not None:
            self._replace(item, keys, entry)
            if not (isinstance(item, list) and entry.kind == "list"):
                return {keys: item}
            self._slots.note(item, ALL, keys, is_set=True)
            self._check_can_be_set(item, ALL, list(item), {keys: item})
        else:
            self._absent[keys] = item
        return {}

    def _visit_object(self, item: Any, keys: Keys, entry: Entry | None) -> None:
        """An object that gets nothing is not even asked for its state, which may start workers."""
        if entry is None and self._loading.contents.format != "safetensors":  # its keys are flat
            self._absent[keys] = item
            return
        outer, self._owner, taken = self._owner, item, len(self._claims.taken)
        self._visit(template := self._objects.template(item, keys), keys)
        self._owner = outer
        if entry is not None or len(self._claims.taken) > taken:
            self._objects.templates[keys, id(item)] = template

    def _go_without(self, keys: Keys, entry: Entry) -> None:
        """Refuse or note objects in a PerRank for which the file has no state of this rank's."""
        if not isinstance(entry, ContainerEntry) or entry.kind != "per_rank":
            raise ValueError(f"{entry.path!r} is a PerRank in only one of the state and the file")
        if self._strict:
            raise ValueError(
                f"{shown(keys)} has each rank's own state, such as a loader's position, but "
                f"{entry.length} ranks saved it and {self._loading.members.size} load it. To go on "
                "without it, leave it out of the state and pass strict='targets', which checks "
                "all the rest; or pass strict=False, which leaves it as it is, with a warning"
            )
        self._claims.unfilled.append(f"{shown(keys)} (saved by {entry.length} ranks)")

    def _visit_items(self, container: Any, keys: Keys, entry: Entry | None) -> dict[Keys, Any]:
        is_mapping, rebuilt = isinstance(container, Mapping), dict[Keys, Any]()
        if is_mapping and not container and isinstance(entry, ContainerEntry):
            self._claims.empty.append(entry.path)
        for key, child, inner in self._items(container, keys):
            replacements = self._visit(child, inner)
            if self._owner is not None and type(container) is dict:
                continue  # a template's own, which can be set
            if isinstance(container, tuple):
                rebuilt |= replacements
                continue
            self._slots.note(container, key, inner, is_set=bool(replacements))
            if replacements:
                self._check_can_be_set(container, key, child, replacements)
            elif is_mapping and self._is_taken(inner) and _is_a_copy(child, container[key]):
                raise TypeError(
                    f"{shown(inner)} cannot be filled: its {type(container).__name__} hands out "
                    "copies; use a dict of arrays"
                )
        return rebuilt

    def _is_taken(self, keys: Keys) -> bool:
        return (entry := self._entry_at(keys)) is not None and entry.path in self._claims.taken

    def _entry_at(self, keys: Keys) -> Entry | None:
        if keys not in self._tree.by_keys and self._loading.contents.format == "safetensors":
            keys = (".".join(map(plain, keys)),)  # as save names them
        return self._tree.by_keys.get(keys)

    def _needs_its_own_list(self, item: Any, keys: Keys) -> bool:
        """torch's SequentialLR, for one, shares a list with whichever scheduler is active."""
        return (
            isinstance(item, list)
            and keys in self._tree.asked
            and self._slots.is_taken(item, keys)
            and not _holds_arrays(item)
        )

    def _check_can_be_set(
        self, container: Any, key: Any, old: Any, replacements: dict[Keys, Any]
    ) -> None:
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

    def _goes_into(self, item: Any, entry: Entry | None) -> bool:
        """Tell whether an item is matched part by part, rather than replaced as one value."""
        stored = (entry.kind, entry.length) if isinstance(entry, ContainerEntry) else None
        if isinstance(item, PerRank):
            if not item._own or stored != ("per_rank", self._loading.members.size):
                return False
            if self._owner is not None:  # each rank then reads only its own
                return True
        elif not isinstance(item, list | tuple):
            return isinstance(item, Mapping)
        elif stored in (("list", len(item)), ("tuple", len(item))) or self._by_name(item, entry):
            return True
        if entry and (
            entry.keys not in self._tree.asked
            or any(e.kind == "tensor" for e in self._tree.subtree(entry))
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

    def _hint(self, absent: Entry) -> str:
        """Point to an item of the file that has nearly the name of one that it lacks."""
        paths = [e.path for e in self._tree.entries[1:5000] if e.path not in self._claims.taken]
        near = difflib.get_close_matches(absent.path, paths, 1)
        return f", or rename if it is the file's {near[0]!r}" if near else ""

    def _replace(self, item: Any, keys: Keys, entry: Entry) -> None:
        if isinstance(item, PerRank) != (entry.kind == "per_rank") and item is not None:
            raise ValueError(f"{entry.path!r} is a PerRank in only one of the state and the file")
        self._check_nothing_to_fill(item, keys, entry)
        self.replaced[keys] = self._tree.subtree(entry)
        self._wants.replace(item, self.replaced[keys], self._owner)

    def _check_nothing_to_fill(self, item: Any, keys: Keys, entry: Entry) -> None:
        """Refuse to replace an item whose arrays the program would go on using as they are."""
        if not isinstance(entry, ContainerEntry):
            return
        if isinstance(item, PerRank):
            has_arrays = any(e.kind in ("array", "tensor") for e in self._tree.subtree(entry))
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
                "dict of its arrays, or give it state_dict and load_state_dict"
            )


def _holds_arrays(item: Any) -> bool:
    """An object with a state counts, as it too must be filled in place."""
    return any(has_data(inner) or is_stateful(inner) for _, inner in walk([item], 0, 1))


def _holds_objects(item: Any) -> bool:
    return any(is_stateful(inner) for _, inner in walk([item], 0, 1))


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

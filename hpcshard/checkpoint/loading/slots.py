"""The slots of a state's containers, of which one may be reached by several keys."""

from collections import defaultdict
from typing import Any

from ...storage.contents import Keys
from ...storage.names import shown
from .tree import Tree

ALL = slice(None)
"""As a key, all items of a list."""

_Slot = tuple[int, Any]


class Slots:
    """Makes sure that no slot is set to two values, or at the cost of another place's value."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._containers: dict[int, Any] = {}
        self._places: dict[_Slot, list[Keys]] = defaultdict(list)
        self._set: dict[_Slot, None] = {}

    def note(self, container: Any, key: Any, keys: Keys, *, is_set: bool) -> None:
        """Note that ``container[key]`` is at ``keys`` in the file, if the load has that entry."""
        if keys in self._tree.by_keys:
            self._containers[id(container)] = container
            self._places[slot := _slot(container, key)].append(keys)
            if is_set:
                self._set[slot] = None

    def is_taken(self, items: list[Any], keys: Keys) -> bool:
        """Tell whether an earlier place has this very list, and other values in the file."""
        places = self._places.get(_slot(items, ALL))
        return places is not None and self._values(places[0]) != self._values(keys)

    def check(self) -> None:
        """Raise if the places of a slot that is to be set differ in the file."""
        for slot in self._set:
            first, *others = self._places[slot]
            for other in others:
                if self._values(first) != self._values(other):
                    kind = type(self._containers[slot[0]]).__name__
                    raise ValueError(
                        f"{shown(first)} and {shown(other)} are one place in the state, but "
                        f"differ in the file; give each a {kind} of its own"
                    )

    def _values(self, keys: Keys) -> list[Any]:
        entries = self._tree.subtree(self._tree.by_keys[keys])
        return [(entry.keys[len(keys) :], entry[2:]) for entry in entries]


def _slot(container: Any, key: Any) -> _Slot:
    return id(container), None if key is ALL else key

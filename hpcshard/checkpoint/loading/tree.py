"""The entries that a load has chosen of a file, as a tree."""

from collections import defaultdict
from typing import Any

from ...storage.contents import ContainerEntry, Entry, Keys, ValueEntry
from ..state import value_of


class Tree:
    """Some entries, parents first.

    Args:
        asked: The keys of those that are wanted whole. The others only lead to them.
    """

    def __init__(self, entries: list[Entry], asked: set[Keys]) -> None:
        self.entries, self.asked = entries, asked
        self.by_keys = {entry.keys: entry for entry in entries}
        self.children: dict[Keys, list[Entry]] = defaultdict(list)
        for entry in entries[1:]:
            self.children[entry.keys[:-1]].append(entry)

    def subtree(self, entry: Entry) -> list[Entry]:
        """List an entry and all within it."""
        return [entry, *(e for child in self.children[entry.keys] for e in self.subtree(child))]

    def outline(self, entry: Entry) -> Any:
        """Build an item without reading: each array, and each PerRank, comes as its entry."""
        if isinstance(entry, ValueEntry):
            return value_of(entry)
        if not isinstance(entry, ContainerEntry) or entry.kind == "per_rank":
            return entry
        items = {child.keys[-1]: self.outline(child) for child in self.children[entry.keys]}
        if entry.kind not in ("list", "tuple") or len(items) < entry.length:
            return items
        return (list if entry.kind == "list" else tuple)(items[k] for k in range(len(items)))

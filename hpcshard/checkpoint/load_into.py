"""Loading into a state that exists already."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from ..collectives.groups import GroupLike
from ..device.arrays import as_array
from ..plan.reshard_plan import ReshardPlan
from ..storage.contents import DEEPEST, ArrayEntry, ContainerEntry, Entry, Keys
from ..storage.files import CheckpointError
from ..storage.names import matches, plain, shown
from ..tensor.dist_tensor import DistTensor
from .load import Loading
from .rules import Selector, chosen, shape_of
from .state import PerRank, as_key, has_data, walk


def load_into(
    path: Any,
    state: Any,
    *,
    strict: bool = True,
    keys: Iterable[str] | None = None,
    index: Mapping[str, Any] | None = None,
    group: GroupLike = None,
    verify: bool = True,
    driver: str = "auto",
    progress: bool | None = None,
) -> Any:
    """Fill a state's tensors and arrays in place, set its plain values, and return it.

    Collective over ``group``. Tensors keep their layouts, whatever the saved ones were. A wrong
    key, shape or dtype raises before anything changes. Damage shows only as the file is read, so
    it may leave arrays partly filled. The other options are those of `load`.

    Args:
        strict: Whether the file and the ranks' states, taken together, must have the same keys.
    """
    with Loading("load_into", group) as loading:
        if not loading.open(path, driver):
            return state
        match: _Match = loading.agreed(
            lambda: _Match(loading, state, keys, index, strict), lambda: {"strict": str(strict)}
        )
        if strict:
            match.check_all_claimed()
        try:
            loading.fill(verify=verify, progress=progress, careful=True)
        except CheckpointError as error:
            message = f"{error}; the state's arrays may be partly overwritten"
            raise CheckpointError(message) from error
    return match.updated(state, ()) if match.replaced else state


class _Match:
    """Pairs the items of a state with the entries of a file."""

    def __init__(self, loading: Loading, state: Any, keys: Any, index: Any, strict: bool) -> None:
        self._loading, self._strict = loading, strict
        self._patterns = None if keys is None else [keys] if isinstance(keys, str) else list(keys)
        self._entries = chosen(loading.contents, self._patterns)
        self._select = Selector(loading.contents, index)
        self._by_keys = {entry.keys: entry for entry in self._entries}
        self._children: dict[Keys, list[Entry]] = defaultdict(list)
        for entry in self._entries[1:]:
            self._children[entry.keys[:-1]].append(entry)
        self._claimed: set[Keys] = set()
        self.replaced: dict[Keys, list[Entry]] = {}
        next(walk(state, 0, 1))  # refuses what is not a container
        self._visit(state, ())

    def check_all_claimed(self) -> None:
        """Raise on all ranks if the file has something that no rank's state has."""
        leaves = [entry for entry in self._entries if not isinstance(entry, ContainerEntry)]
        left = [k for k, entry in enumerate(leaves) if entry.keys not in self._claimed]
        answers = self._loading.ranks.pool({"left": json.dumps(left)})["left"]
        if unclaimed := sorted(set(left).intersection(*map(json.loads, answers))):
            names = ", ".join(repr(leaves[k].path) for k in unclaimed[:5])
            raise ValueError(
                f"the file has {len(unclaimed)} items that the state lacks, such as {names}; "
                "pass strict=False or keys to leave them"
            )

    def updated(self, item: Any, keys: Keys) -> Any:
        """Set the plain values in an item; dicts and lists change in place."""
        if keys in self.replaced:
            new = self._loading.assemble(self.replaced[keys])
            if not (isinstance(item, list) and isinstance(new, list)):
                return new
            item[:] = new
        elif isinstance(item, PerRank) and item._own:
            item._own[0] = self.updated(item.value, (*keys, self._loading.group.position))
        elif isinstance(item, Mapping | list):
            for key, child in list(self._items(item)):
                if (new := self.updated(child, (*keys, as_key(key, keys)))) is not child:
                    item[key] = new  # type: ignore[index]
        elif isinstance(item, tuple):
            items = [self.updated(child, (*keys, k)) for k, child in enumerate(item)]
            if any(new is not old for new, old in zip(items, item, strict=True)):
                return item._make(items) if hasattr(item, "_make") else tuple(items)
        return item

    def _visit(self, item: Any, keys: Keys) -> None:
        if len(keys) > DEEPEST:
            raise ValueError(f"a state has at most {DEEPEST} levels")
        entry = self._by_keys.get(keys)
        if entry is None and self._loading.contents.format == "safetensors":  # as save names them
            entry = self._by_keys.get((".".join(map(plain, keys)),))
        if entry is not None and has_data(item):
            self._fill(item, entry)
        elif self._goes_into(item, entry):
            for key, child in self._items(item):
                self._visit(child, (*keys, as_key(key, keys)))
        elif entry is not None:
            self._replace(item, keys, entry)
        elif self._strict and self._is_asked_for(ContainerEntry(keys, shown(keys)[1:-1])):
            raise ValueError(
                f"the file has no {shown(keys)}; pass strict=False to leave it as it is"
            )

    def _is_asked_for(self, entry: Entry) -> bool:
        return self._patterns is None or any(matches(p, entry) for p in self._patterns)

    def _goes_into(self, item: Any, entry: Entry | None) -> bool:
        """Tell whether an item is matched part by part, rather than replaced as one value."""
        stored = (entry.kind, entry.length) if isinstance(entry, ContainerEntry) else None
        if isinstance(item, PerRank):
            if not item._own or stored != ("per_rank", self._loading.group.size):
                return False
        elif not isinstance(item, list | tuple):
            return isinstance(item, Mapping)
        elif stored in (("list", len(item)), ("tuple", len(item))):
            return True
        if entry and (
            not self._is_asked_for(entry) or any(e.kind == "tensor" for e in self._subtree(entry))
        ):
            return True
        return any(has_data(inner) for _, inner in walk(item, 0, 1))

    def _items(self, container: Any) -> Iterable[tuple[Any, Any]]:
        if isinstance(container, PerRank):
            return [(self._loading.group.position, container.value)]
        return container.items() if isinstance(container, Mapping) else enumerate(container)

    def _fill(self, item: Any, entry: Entry) -> None:
        if not isinstance(entry, ArrayEntry):
            raise ValueError(
                f"{entry.path!r} is an array in the state, but a {entry.kind} in the file"
            )
        self._claimed.add(entry.keys)
        tensor = item if isinstance(item, DistTensor) else None
        if tensor is not None and tensor.local is None:
            return
        array, dtype = as_array(
            item if tensor is None else tensor.local, repr(entry.path), writable=True
        )
        shape, dtype = (array.shape, dtype) if tensor is None else (tensor.shape, tensor.dtype)
        selection = self._select(entry)
        if shape != shape_of(selection) or dtype != entry.dtype:
            raise ValueError(
                f"{entry.path!r} is {dtype} {shape} in the state, "
                f"but {entry.dtype} {shape_of(selection)} in the file"
            )
        self._loading.want(entry, selection, array, None if tensor is None else tensor.layout)

    def _replace(self, item: Any, keys: Keys, entry: Entry) -> None:
        if isinstance(item, PerRank) != (entry.kind == "per_rank") and item is not None:
            raise ValueError(f"{entry.path!r} is a PerRank in only one of the state and the file")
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
            self._claimed.add(inner.keys)
            self._loading.new_plain(inner, self._select, mesh)

    def _subtree(self, entry: Entry) -> list[Entry]:
        return [entry, *(e for child in self._children[entry.keys] for e in self._subtree(child))]

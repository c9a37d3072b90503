"""Taking one rank's state for a save: what it holds now, as entries and arrays."""

from typing import Any, NamedTuple

import numpy as np

from ..collectives.groups import Members
from ..device.arrays import as_data, snapshot
from ..device.base import Array
from ..layout import pytorch
from ..storage.contents import ArrayEntry, Entry, Keys, array_entry
from ..storage.names import shown
from ..tensor.dist_tensor import DistTensor, adopted
from .state import StateDicts, has_data, long_string, value_entry, walk
from .tied import own_ties
from .torch_state import TorchState, TorchStateDict


class Taken(NamedTuple):
    """One rank's state."""

    entries: list[Entry]
    arrays: dict[Keys, Array]
    dtensors: set[Keys]
    buffers: dict[Keys, Keys]
    """For the place of this rank's own copy of a model's buffer, that in the model."""
    ties: dict[Keys, Keys]
    """For the place of a large array, the first place that has the same memory."""


def take(state: Any, members: Members, *, copy: bool) -> Taken:
    """Check a state and note what it holds. With ``copy``, it may change afterwards."""
    entries, arrays, dtensors, buffers, ties = taken = Taken([], {}, set(), {}, {})
    dicts, objects = StateDicts(), set[Keys]()

    def expand_others(item: Any, keys: Keys) -> Any:
        return {} if isinstance(item, TorchState | TorchStateDict) else dicts.of(item, keys)

    def expand(item: Any, keys: Keys) -> Any:
        objects.add(keys)
        if isinstance(item, TorchStateDict):
            buffers.update(item.own_buffers(keys, members.position))
        return dicts.of(item, keys)

    # torch's generators are read last, since a loader draws from them for its first state_dict.
    for _ in walk(state, members.position, members.size, expand_others):
        pass
    for keys, item in walk(state, members.position, members.size, expand):
        if pytorch.is_dtensor(item):
            dtensors.add(keys)
        try:
            item = adopted(item)
            if isinstance(item, DistTensor) and item.local is None:
                continue
            entry, array = _described(keys, item)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{shown(keys)}: {error}") from None
        if isinstance(entry, ArrayEntry):
            arrays[keys] = array
            if pytorch.is_tensor(item) and any(keys[:n] in objects for n in range(len(keys) + 1)):
                entry = entry._replace(by_torch=True)
        entries.append(entry)
    ties.update(own_ties([entry for entry in entries if entry.keys not in buffers], arrays))
    if copy:
        again = ties | buffers
        wanted = [e for e in entries if isinstance(e, ArrayEntry) and e.keys not in again]
        copies = snapshot([(arrays[e.keys], e.dtype) for e in wanted])
        arrays.update(zip((e.keys for e in wanted), copies, strict=True))
        for keys, first in again.items():
            arrays[keys] = arrays[first]
    return taken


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

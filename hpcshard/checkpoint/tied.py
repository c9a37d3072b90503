"""Large arrays that a state has under several keys, as tied weights. A save takes them once."""

import json
from collections.abc import Mapping, Sequence

from ..device.arrays import overlapping_pairs, same_view
from ..device.base import Array
from ..runtime.ranks import from_runs
from ..storage.contents import ArrayEntry, Entry, Keys, key_texts, keys_from
from .moving.block_moves import Part
from .moving.ranks import FileRanks

_WORTH_A_LINK = 1 << 20  # bytes


def own_ties(entries: Sequence[Entry], arrays: Mapping[Keys, Array]) -> dict[Keys, Keys]:
    """For each array that is the very memory of an earlier one on this rank, give the first."""
    large = [e for e in entries if isinstance(e, ArrayEntry) and e.nbytes >= _WORTH_A_LINK]
    parts, ties = [arrays[entry.keys] for entry in large], dict[Keys, Keys]()
    for first, later in sorted(map(sorted, overlapping_pairs(parts))):
        if large[first].dtype == large[later].dtype and same_view(parts[first], parts[later]):
            ties.setdefault(large[later].keys, large[first].keys)
    return ties


def common_ties(
    ranks: FileRanks, parts: Sequence[Part], mine: Mapping[Keys, Keys]
) -> dict[str, str]:
    """Keep the ties that hold on all ranks that have any of the array, by path. Collective."""
    told = {json.dumps(key_texts(k)): json.dumps(key_texts(first)) for k, first in mine.items()}
    by_keys, ties = {part.entry.keys: part for part in parts}, {}
    for question, answers in ranks.pool(told).items():
        (answer, runs), *others = answers.items()
        later, first = (by_keys.get(keys_from(json.loads(text))) for text in (question, answer))
        if others or later is None or first is None:
            continue
        silent = set(later.layout.mesh.process_ids).difference(from_runs(runs))
        is_alike = later.entry[2:] == first.entry[2:] and later.layout == first.layout
        if is_alike and all(0 in (later.layout.local_shape(rank) or ()) for rank in silent):
            ties[later.entry.path] = first.entry.path
    return {later: first for later, first in ties.items() if first not in ties}

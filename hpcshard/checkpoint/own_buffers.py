"""A model's buffers, which a file keeps for each rank only if the ranks' values differ."""

import json
from collections.abc import Mapping, Sequence

from ..device.base import Array
from ..storage.contents import ArrayEntry, Entry, Keys, key_texts, keys_from
from .moving.ranks import FileRanks
from .replicas import checksum_of


def without_equal_buffers(
    ranks: FileRanks,
    entries: Sequence[Entry],
    arrays: dict[Keys, Array],
    buffers: Mapping[Keys, Keys],
) -> tuple[list[Entry], set[Keys]]:
    """Drop this rank's own copy of the buffers that are equal on all ranks. Collective.

    Return the entries that are left, and the places in the model of the buffers that differ.

    Args:
        buffers: For the place of each own copy, that in the model.
    """
    mine = {}
    with ranks.collective_errors():
        for entry in entries:
            if entry.keys in buffers and isinstance(entry, ArrayEntry):
                checksum = checksum_of(arrays[entry.keys], entry.dtype)
                question = json.dumps(key_texts(buffers[entry.keys]))
                mine[question] = f"{entry.shape} {entry.dtype.str} {checksum}"
    answers = ranks.pool(mine)
    differing = {keys_from(json.loads(q)) for q, texts in answers.items() if len(texts) > 1}
    dropped = {own for own, in_model in buffers.items() if in_model not in differing}
    for keys in dropped:
        arrays.pop(keys, None)
    return [entry for entry in entries if entry.keys not in dropped], differing

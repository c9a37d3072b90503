"""Targets that share memory, as tied weights do. They can take only values that agree there."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np
import xxhash

from ...device.arrays import copy_into, copy_to, on_host, overlapping_pairs, same_view
from ...device.base import Array
from ...device.host import HOST
from ...plan.boxes import block_shape
from ...plan.regions import slices
from ...storage.blocks import blocks_of
from ...storage.contents import BLOCK_BYTES, Keys
from ..moving.block_moves import Part
from ..moving.ranks import FileRanks


def read_tied(
    ranks: FileRanks,
    parts: list[Part],
    arrays: Mapping[Keys, Array],
    read: Callable[[list[Part]], None],
    fingerprint: Callable[[Part], object | None],
) -> list[Part]:
    """Read the parts whose targets overlap on any rank, and return the others. Collective.

    Those that overlap are read in turns. If a later one changes an earlier one, all ranks put the
    old values back and raise. Of parts that are known to be equal, only the first is read.
    """
    targets = [arrays.get(part.entry.keys) for part in parts]
    pairs = _pooled(ranks, overlapping_pairs(targets))
    if not pairs:
        return parts
    repeats = _repeats(ranks, pairs, parts, targets, fingerprint)
    pairs = [pair for pair in pairs if repeats.isdisjoint(pair)]
    turns = _turns(pairs)
    mine = {k: array for k in turns if (array := targets[k]) is not None}
    again = {b for a, b in pairs if a in mine and b in mine and same_view(mine[a], mine[b])}
    old: dict[int, Array] = {}
    with ranks.collective_errors():
        old = {k: copy_to(HOST, mine[k], parts[k].entry.dtype) for k in mine.keys() - again}
    ranks.check()
    digests: dict[int, bytes] = {}
    for turn in range(max(turns.values(), default=-1) + 1):
        now = {k for k in turns if turns[k] == turn}
        read([parts[k] for k in sorted(now)])
        changed = {k for k in digests if _digest(mine[k], parts[k]) != digests[k]}
        suspects = [p for p in pairs if changed.intersection(p) and now.intersection(p)]
        if clashes := _pooled(ranks, suspects):
            for k, values in old.items():
                copy_into(mine[k], values)
            first, second = (parts[k].entry.path for k in clashes[0])
            raise ValueError(
                f"{first!r} and {second!r} share memory in the state, but differ in the file; "
                "give each an array of its own, or load only one of them with keys"
            )
        digests |= {k: _digest(mine[k], parts[k]) for k in now if k in mine}
    return [part for k, part in enumerate(parts) if k not in turns and k not in repeats]


def _repeats(
    ranks: FileRanks,
    pairs: list[tuple[int, int]],
    parts: list[Part],
    targets: list[Array | None],
    fingerprint: Callable[[Part], object | None],
) -> set[int]:
    """Find the parts that would put an earlier one's values in the same places, on all ranks."""

    def are_twins(a: int, b: int) -> bool:
        first, second, one, other = parts[a], parts[b], targets[a], targets[b]
        if first[1:] != second[1:] or first.entry.dtype != second.entry.dtype:
            return False
        if one is not None and other is not None and one.size and not same_view(one, other):
            return False
        return (mark := fingerprint(first)) is not None and mark == fingerprint(second)

    doubted = pairs
    with ranks.collective_errors():
        doubted = [pair for pair in pairs if not are_twins(*pair)]
    return {second for _, second in set(pairs).difference(_pooled(ranks, doubted))}


def _pooled(ranks: FileRanks, pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return the pairs that any rank has, sorted, and each with its lower number first."""
    texts = ranks.pool({"pairs": json.dumps(pairs)})["pairs"]
    return sorted({(min(pair), max(pair)) for text in texts for pair in json.loads(text)})


def _turns(pairs: list[tuple[int, int]]) -> dict[int, int]:
    """Give each number the first turn that none of its partners has."""
    earlier = defaultdict(list)
    for first, second in pairs:
        earlier[second].append(first)
    turns: dict[int, int] = {}
    for number in sorted({k for pair in pairs for k in pair}):
        taken = {turns[k] for k in earlier[number]}
        turns[number] = min(set(range(len(taken) + 1)) - taken)
    return turns


def _digest(array: Array, part: Part) -> bytes:
    state, dtype = xxhash.xxh3_128(), part.entry.dtype
    for block in blocks_of(array.shape, block_shape(array.shape, BLOCK_BYTES // dtype.itemsize)):
        values = on_host(array[slices(*block)], dtype)
        state.update(np.ascontiguousarray(values).view(np.uint8).data)
    return state.digest()

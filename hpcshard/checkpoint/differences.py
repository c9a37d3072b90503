"""What a save does where ranks give different values for one key: refuse, or store the first's."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from typing import Any

from ..collectives.groups import Members
from ..device.base import Array
from ..runtime.agreement import RankError
from ..runtime.ranks import Runs, name_ranks
from ..storage.contents import BLOCK_BYTES, STRINGS, ContainerEntry, Entry, Keys
from ..storage.names import Finder, paths_of, plain, shown
from .copies import COPIES
from .merging import Difference, Merger, plain_advice
from .moving.block_moves import Part
from .moving.ranks import FileRanks
from .replicas import Comparison, replicated_dims

_MOST_PATTERNS_SHOWN = 8


class Differences:
    """Merges the ranks' entries, and sees to it that the file drops no value without an error.

    Args:
        patterns: They name the items of which the first rank's value is wanted.
        is_last: Store the first rank's value of all that differs, and leave the error for
            `raise_deferred`, since the job has no time for another save.
    """

    def __init__(
        self, ranks: FileRanks, members: Members, patterns: Sequence[str], *, is_last: bool
    ) -> None:
        self._ranks, self._members, self._patterns, self._is_last = (
            ranks,
            members,
            patterns,
            is_last,
        )
        self._found: dict[Keys, Difference] = {}
        self._comparison: Comparison | None = None

    def merge(
        self, mine: Iterable[Entry], arrays: dict[Keys, Array], kept_apart: Set[Keys]
    ) -> dict[Keys, Entry | Part]:
        """Return the items to write, and drop from ``arrays`` what is not stored. Collective.

        Replicas are compared now if they are small, and else by `advance` and `check`.

        Args:
            kept_apart: The items that may differ, since the file has each rank's elsewhere.
        """
        ranks, merger = self._ranks, Merger(self._members.mesh)
        with ranks.collective_errors():
            for entry in mine:
                merger.add(entry)
        self._all_keys = merger.collect(ranks)
        first = _named_by(self._patterns, self._all_keys).union(kept_apart)
        conflicts = merger.settle(ranks.operation)
        self._found = {keys: found for keys, found in conflicts.items() if keys not in first}
        self._refuse_if_any()
        items = merger.items(ranks, first | conflicts.keys())
        self._parts = {keys: item for keys, item in items.items() if isinstance(item, Part)}
        self._comparison = Comparison(ranks, self._parts, arrays)
        if self._is_last or self._comparison.nbytes <= BLOCK_BYTES:
            self.check()
        if self._found:
            items = merger.items(ranks, first | self._found.keys())
        for keys in (first | self._found.keys()) & self._parts.keys():
            part = items[keys]
            if isinstance(part, Part) and ranks.group.rank not in part.layout.mesh:
                arrays.pop(keys, None)  # it may even have another shape or dtype
        return items

    @property
    def drops_values(self) -> bool:
        """After `merge`, whether a job's last save stores the first rank's values unasked."""
        return bool(self._found)

    def advance(self, fraction: float) -> None:
        """Keep up with the writing, of which this fraction is done."""
        if self._comparison is not None:
            self._comparison.advance(fraction)

    def check(self) -> None:
        """Finish comparing the replicas, and raise on all ranks if they differ. Collective."""
        comparison, self._comparison = self._comparison, None
        if comparison is not None:
            for keys, runs in comparison.finish().items():
                self._found[keys] = _described(self._ranks.operation, keys, self._parts[keys], runs)
            self._refuse_if_any()

    def raise_deferred(self) -> None:
        """Raise the error that a job's last save has put off until its file was committed."""
        if self._found:
            raise RankError(
                f"{self._message()}. As the job is stopping, {self._ranks.path!r} has been "
                "written all the same, with the first rank's values"
            )

    def _refuse_if_any(self) -> None:
        if self._found and not self._is_last:
            raise RankError(self._message())

    def _message(self) -> str:
        text, advice = next(iter(self._found.values()))
        if others := len(self._found) - 1:
            text += f"; {others} more {'item differs' if others == 1 else 'items differ'} too"
        patterns = list(map(repr, [*self._patterns, *_patterns_for(self._found, self._all_keys)]))
        if len(patterns) > _MOST_PATTERNS_SHOWN:
            patterns[:-_MOST_PATTERNS_SHOWN] = ["..."]
        return (
            f"{self._ranks.operation}: {text}. To store only the first rank's values, which load "
            f"on any number of ranks, pass first=[{', '.join(patterns)}]. To keep those of all "
            f"ranks, {advice}"
        )


def as_first(first: Any) -> list[str]:
    """Accept ``first``: one pattern, or any collection of them."""
    if first is None or isinstance(first, str):
        return [] if first is None else [str.__str__(first)]
    patterns = list(first) if isinstance(first, Iterable) else [first]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(
                f"first takes patterns of keys, such as ['*.running_*'], but it has {pattern!r}"
            )
    return sorted(set(map(str.__str__, patterns)))


def _named_by(patterns: Sequence[str], all_keys: Sequence[Keys]) -> set[Keys]:
    if not patterns:
        return set()
    finder = Finder(list(map(ContainerEntry, all_keys, paths_of(all_keys))))
    return {keys for pattern in patterns for keys in finder.find(pattern)}


def _patterns_for(differing: Iterable[Keys], all_keys: Iterable[Keys]) -> list[str]:
    """Name some items briefly: by the end of their names, where that names no other item."""

    def ending(keys: Keys) -> str:
        return re.sub(r"(?s).*(?=[./])", "*", name(keys), count=1)

    def name(keys: Keys) -> str:
        return "/".join(map(plain, keys))

    counts, totals = Counter(map(ending, differing)), Counter(map(ending, all_keys))
    shared = {end for end, count in counts.items() if 1 < count == totals[end]}
    return list(dict.fromkeys(ending(k) if ending(k) in shared else name(k) for k in differing))


def _described(operation: str, keys: Keys, part: Part, runs: Runs) -> Difference:
    """Say how the replicas of an array differ."""
    layout, unlike = part.layout, f"the values on {name_ranks(runs)} are not those"
    if part.entry.layout is None:
        what = f"a long {part.entry.kind}" if part.entry.kind in STRINGS else "a plain array"
        return Difference(
            f"ranks disagree on {shown(keys)}: it is {what} whose replicas differ: {unlike} on "
            f"rank {layout.mesh.process_ids[0]}",
            plain_advice(operation, part.entry),
        )
    names = [layout.mesh.dim_names[dim] for dim in replicated_dims(layout)]
    if COPIES in names:
        return Difference(
            f"{shown(keys)} is a DTensor on each of several meshes, and these replicas differ: "
            f"{unlike} on the first mesh",
            f"give each a key of its own, or {operation} with one mesh as the group",
        )
    return Difference(
        f"ranks disagree on {shown(keys)}: it is {layout}, but its replicas differ: {unlike} on "
        "the first rank that holds the same part",
        f"give it a Shard, not Replicate, along {' and '.join(map(repr, names))} too",
    )

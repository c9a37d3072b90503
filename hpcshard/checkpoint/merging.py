"""Merging the items that the ranks give, each perhaps only its own."""

import functools
import json
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

from ..layout.layout import Layout
from ..layout.mesh import ProcessMesh
from ..runtime.agreement import RankError, list_differences
from ..runtime.ranks import Runs, from_runs, name_ranks, to_runs
from ..storage.contents import (
    STRINGS,
    ArrayEntry,
    Codec,
    Entry,
    Keys,
    ValueEntry,
    key_texts,
    keys_from,
)
from ..storage.names import shown
from .moving.block_moves import Part, Selection
from .moving.ranks import FileRanks
from .replicas import first_replicas
from .state import value_summary


class Difference(NamedTuple):
    """How the ranks' values of an item differ, and how a file could keep them all."""

    text: str
    advice: str


class Merger:
    """This rank's items, to be merged with those of the others.

    Args:
        order: The ranks in the order that says which is the first; by default, the job's.
    """

    def __init__(self, order: ProcessMesh | None = None) -> None:
        self._order = order
        self._mine: dict[Keys, str] = {}
        self._texts: dict[Any, str] = {}
        self._codec = Codec({})
        self._versions: dict[Keys, dict[str, Runs]] = {}

    def add(self, entry: Entry, selection: Selection = ()) -> None:
        """Give an item; in a load, with the part that is wanted."""
        case = (entry[2:], selection) if isinstance(entry, ArrayEntry) else entry.keys
        if case not in self._texts:
            index = [s if isinstance(s, int) else (s.start, s.stop, s.step) for s in selection]
            self._texts[case] = _text(self._codec.encode(entry) | {"index": index})
        self._mine[entry.keys] = self._texts[case]

    def merge(self, ranks: FileRanks) -> dict[Keys, Entry | Part]:
        """Collect all ranks' items, or raise on all if they have different versions of one."""
        self.collect(ranks)
        for text, advice in self.settle(ranks.operation).values():
            raise RankError(f"{ranks.operation}: {text}; to keep them apart, {advice}")
        return self.items(ranks)

    def collect(self, ranks: FileRanks) -> list[Keys]:
        """Learn all ranks' versions of all items, and return their keys. Collective."""
        self._versions = self._answers(ranks)
        return list(self._versions)

    def settle(self, operation: str) -> dict[Keys, Difference]:
        """Keep the first rank's version of each item, and say how the others differed.

        What only other versions of a container hold, such as the end of a longer list, is dropped.
        """
        conflicts, winners = {}, dict[Keys, set[int]]()
        for keys, texts in list(self._versions.items()):
            if keys and (ranks := winners.get(keys[:-1])) is not None:
                winners[keys] = ranks
                texts = {t: runs for t, runs in texts.items() if ranks & set(from_runs(runs))}
            if len(texts) > 1 and all(json.loads(text)["kind"] == "dict" for text in texts):
                texts = {(text := min(texts, key=len)): texts[text]}  # only some are Counters
            if len(texts) > 1:
                conflicts[keys] = self._conflict(operation, keys, texts)
                text = min(texts, key=lambda text: self._first_of(texts[text]))
                texts, winners[keys] = {text: texts[text]}, set(from_runs(texts[text]))
            self._versions[keys] = texts
            if not texts:
                del self._versions[keys]
        return conflicts

    def items(self, ranks: FileRanks, first: Set[Keys] = frozenset()) -> dict[Keys, Entry | Part]:
        """Make the settled items. Those that are alike share a nameless one.

        The parts of the arrays in ``first`` lie only on the first of their replicas.
        """
        make = functools.cache(functools.partial(self._item, ranks))
        items = {}
        for keys, texts in self._versions.items():
            ((text, runs),) = texts.items()
            items[keys], problem = make(text, tuple(map(tuple, runs)), keys in first)
            if problem:
                raise RankError(f"{ranks.operation}: {shown(keys)} {problem}")
        return items

    def _answers(self, ranks: FileRanks) -> dict[Keys, dict[str, Runs]]:
        questions, meshes = [key_texts(keys) for keys in self._mine], self._codec.meshes
        if ranks.all_have(_text(questions) + "".join(self._mine.values())):  # as in most states
            everyone = to_runs(ranks.group.members.tolist())
            return {keys: {text: everyone} for keys, text in self._mine.items()}
        mine = dict(zip(map(_text, questions), self._mine.values(), strict=True))
        answers = ranks.pool(mine | {name: _text(mesh) for name, mesh in meshes.items()})
        meshes.update({q: json.loads(*texts) for q, texts in answers.items() if q[0] != "["})
        items = {keys_from(json.loads(q)): texts for q, texts in answers.items() if q[0] == "["}
        places: dict[Keys, int] = {}

        def way(keys: Keys) -> list[int]:
            return [places.setdefault(keys[:n], len(places)) for n in range(len(keys) + 1)]

        return {keys: items[keys] for keys in sorted(items, key=way)}  # each after its parent

    def _item(
        self, ranks: FileRanks, text: str, runs: Any, only_first: bool
    ) -> tuple[Entry | Part, str]:
        """Make an item, and say what is missing of it."""
        entry = self._codec.decode((), "", record := json.loads(text))
        selection = tuple(s if isinstance(s, int) else range(*s) for s in record["index"])
        if not isinstance(entry, ArrayEntry):
            return entry, ""
        if entry.layout is None:  # a plain array is replicated on the ranks that gave it
            mesh = ProcessMesh([self._first_of(runs)[1]]) if only_first else _mesh_of(runs)
            return Part(entry, selection, Layout(entry.shape, mesh, [])), ""
        layout = first_replicas(entry.layout) if only_first else entry.layout
        missing = set(layout.mesh.process_ids).difference(from_runs(runs))
        outside = missing and missing.difference(ranks.group.members.tolist())
        why = "is not in the group of this call" if outside else "did not give it"
        problem = f"has a part on {name_ranks(to_runs(outside or missing))}, which {why}"
        return Part(entry, selection, layout), problem if missing else ""

    def _first_of(self, runs: Runs) -> tuple[int, int]:
        """Return the place in the order, and the job's rank, of the first of some ranks."""
        return min((self._places.get(rank, rank), rank) for rank in from_runs(runs))

    @functools.cached_property
    def _places(self) -> dict[int, int]:
        ranks = [] if self._order is None else self._order.process_ids
        return {rank: place for place, rank in enumerate(ranks)}

    def _conflict(self, operation: str, keys: Keys, texts: Mapping[str, Runs]) -> Difference:
        entries = [self._codec.decode(keys, "", json.loads(text)) for text in texts]
        summaries = list(map(_summary, entries))
        if len(set(summaries)) < len(summaries):
            summaries = [f"{text} (version {k})" for k, text in enumerate(summaries, start=1)]
        advice = plain_advice(operation, entries[0])
        if any(isinstance(entry, ArrayEntry) and entry.layout for entry in entries):
            advice = "give the different tensors different keys, or use different groups"
        differences = list_differences(dict(zip(summaries, texts.values(), strict=True)))
        return Difference(f"ranks disagree on {shown(keys)}: {differences}", advice)


def plain_advice(operation: str, entry: Entry) -> str:
    """Say how a file can keep each rank's own value of something that is no tensor."""
    join = "join the ranks' parts into a tensor with hpcshard.dtensor_from_local"
    wrap = "wrap it in hpcshard.PerRank, which gives them back only to the same number of ranks"
    if operation == "export":  # which takes no PerRank
        return join
    return f"{join}; or {wrap}" if entry.kind == "array" else wrap


def _summary(entry: Entry) -> str:
    if isinstance(entry, ArrayEntry):
        if entry.kind in STRINGS:
            return f"a long {entry.kind}"
        return f"{entry.dtype} {entry.layout or entry.shape}"
    if isinstance(entry, ValueEntry):
        return value_summary(entry)
    if entry.fields:
        return f"a tuple of {', '.join(entry.fields)}"
    return "a dict" if entry.kind == "dict" else f"a {entry.kind} of {entry.length}"


@functools.lru_cache(maxsize=64)
def _mesh_of(runs: Any) -> ProcessMesh:
    return ProcessMesh(from_runs(runs))


_text = json.JSONEncoder(ensure_ascii=False).encode

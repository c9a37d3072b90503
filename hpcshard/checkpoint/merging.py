"""Merging the items that the ranks give, each perhaps only its own."""

import functools
import json
from collections.abc import Mapping
from typing import Any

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
from .moving.ranks import FileRanks
from .moving.waves import Part, Selection
from .state import value_summary


class Merger:
    """This rank's items, to be merged with those of the others."""

    def __init__(self) -> None:
        self._mine: dict[Keys, str] = {}
        self._texts: dict[Any, str] = {}
        self._codec = Codec({})

    def add(self, entry: Entry, selection: Selection = (), digest: str = "") -> None:
        """Give an item: in a load with the part that is wanted, in a save with its data's hash."""
        case = (entry[2:], selection, digest) if isinstance(entry, ArrayEntry) else entry.keys
        if case not in self._texts:
            index = [s if isinstance(s, int) else (s.start, s.stop, s.step) for s in selection]
            self._texts[case] = _text(self._codec.encode(entry) | {"index": index, "hash": digest})
        self._mine[entry.keys] = self._texts[case]

    def merge(self, ranks: FileRanks) -> dict[Keys, Entry | Part]:
        """Collect all ranks' items, or raise on all. Those that are alike share a nameless one."""
        make = functools.cache(functools.partial(self._item, ranks))
        items = {}
        for keys, texts in self._answers(ranks).items():
            if len(texts) > 1:
                raise RankError(
                    f"{ranks.operation}: {self._conflict(ranks.operation, keys, texts)}"
                )
            ((text, runs),) = texts.items()
            items[keys], problem = make(text, tuple(map(tuple, runs)))
            if problem:
                raise RankError(f"{ranks.operation}: {shown(keys)} {problem}")
        return items

    def _answers(self, ranks: FileRanks) -> dict[Keys, dict[str, Runs]]:
        questions, meshes = [key_texts(keys) for keys in self._mine], self._codec.meshes
        if ranks.all_have(_text(questions) + "".join(self._mine.values())):  # as in most states
            everyone = to_runs(ranks.channel.members.tolist())
            return {keys: {text: everyone} for keys, text in self._mine.items()}
        mine = dict(zip(map(_text, questions), self._mine.values(), strict=True))
        answers = ranks.pool(mine | {name: _text(mesh) for name, mesh in meshes.items()})
        meshes.update({q: json.loads(*texts) for q, texts in answers.items() if q[0] != "["})
        items = {keys_from(json.loads(q)): texts for q, texts in answers.items() if q[0] == "["}
        places: dict[Keys, int] = {}

        def way(keys: Keys) -> list[int]:
            return [places.setdefault(keys[:n], len(places)) for n in range(len(keys) + 1)]

        return {keys: items[keys] for keys in sorted(items, key=way)}  # each after its parent

    def _item(self, ranks: FileRanks, text: str, runs: Any) -> tuple[Entry | Part, str]:
        """Make an item, and say what is missing of it."""
        entry = self._codec.decode((), "", record := json.loads(text))
        selection = tuple(s if isinstance(s, int) else range(*s) for s in record["index"])
        if not isinstance(entry, ArrayEntry):
            return entry, ""
        if entry.layout is None:  # a plain array is replicated on the ranks that gave it
            return Part(entry, selection, Layout(entry.shape, _mesh_of(runs), [])), ""
        missing = set(entry.layout.mesh.process_ids).difference(from_runs(runs))
        outside = missing and missing.difference(ranks.channel.members.tolist())
        why = "is not in the group of this call" if outside else "did not give it"
        problem = f"has a part on {name_ranks(to_runs(outside or missing))}, which {why}"
        return Part(entry, selection, entry.layout), problem if missing else ""

    def _conflict(self, operation: str, keys: Keys, texts: Mapping[str, Runs]) -> str:
        entries = [self._codec.decode(keys, "", json.loads(text)) for text in texts]
        summaries = list(map(_summary, entries))
        if len(set(summaries)) < len(summaries):
            summaries = [f"{text} (version {k})" for k, text in enumerate(summaries, start=1)]
        advice = "wrap a value that differs from rank to rank in hpcshard.PerRank"
        if operation == "export":  # which takes no PerRank
            advice = "join the ranks' parts into a tensor with hpcshard.dtensor_from_local"
        if any(isinstance(entry, ArrayEntry) and entry.layout for entry in entries):
            advice = (
                "tensors on different meshes need different keys, or calls with different groups"
            )
        differences = list_differences(dict(zip(summaries, texts.values(), strict=True)))
        return f"ranks disagree on {shown(keys)}: {differences}; {advice}"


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

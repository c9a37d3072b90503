"""Pooling the items that the ranks give, each perhaps only its own."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..layout.dtypes import NAMES, DType
from ..layout.layout import Layout
from ..layout.mesh import ProcessMesh
from ..layout.records import Record
from ..runtime.agreement import RankError, list_differences
from ..runtime.ranks import Runs, from_runs, name_ranks, to_runs
from .blocks import Selection
from .contents import ARRAYS, CONTAINERS, Contents, Keys, array_node, key_texts, keys_from
from .errors import Crew
from .names import shown
from .state import value_summary


class Item(NamedTuple):
    """What all the ranks that gave an item say of it. Items that are alike share one."""

    node: Record
    layout: Layout | None
    """How an array lies; a plain one is replicated on the ranks that gave it."""
    selection: Selection
    """In a load, the part of the stored array that is wanted."""


class Union:
    """This rank's items, to be pooled with those of the others."""

    def __init__(self) -> None:
        self._mine: dict[Keys, str] = {}
        self._tensors: dict[Any, str] = {}
        self._known = Contents("hpcshard", [])
        self.meshes = self._known.meshes
        """The records of the tensors' meshes, by the names that their nodes use."""

    def add(self, keys: Keys, node: Record, selection: Selection = ()) -> None:
        """Give an item."""
        index = [s if isinstance(s, int) else (s.start, s.stop, s.step) for s in selection]
        self._mine[keys] = _text(node | {"index": index})

    def add_tensor(
        self, keys: Keys, layout: Layout, dtype: DType, selection: Selection = ()
    ) -> None:
        """Give a distributed tensor."""
        if (text := self._tensors.get((layout, dtype, selection))) is None:
            node = array_node("tensor", layout.shape, NAMES[dtype], **self._known.record(layout))
            self.add(keys, node, selection)
            text = self._tensors[layout, dtype, selection] = self._mine[keys]
        self._mine[keys] = text

    def pool(self, crew: Crew) -> dict[Keys, Item]:
        """Collect all ranks' items. All raise if they differ on one, or a part is missing."""
        make = functools.cache(functools.partial(self._item, crew))
        items = {}
        for keys, texts in self._answers(crew).items():
            if len(texts) > 1:
                raise RankError(f"{crew.operation}: {self._conflict(keys, texts)}")
            ((text, runs),) = texts.items()
            items[keys], problem = make(text, tuple(map(tuple, runs)))
            if problem:
                raise RankError(f"{crew.operation}: {shown(keys)} {problem}")
        return items

    def _answers(self, crew: Crew) -> dict[Keys, dict[str, Runs]]:
        questions = [key_texts(keys) for keys in self._mine]
        if crew.alike(_text(questions) + "".join(self._mine.values())):  # as most states are
            everyone = to_runs(crew.channel.members.tolist())
            return {keys: {text: everyone} for keys, text in self._mine.items()}
        mine = dict(zip(map(_text, questions), self._mine.values(), strict=True))
        answers = crew.confer(mine | {name: _text(mesh) for name, mesh in self.meshes.items()})
        self.meshes.update({q: json.loads(*texts) for q, texts in answers.items() if q[0] != "["})
        items = {keys_from(json.loads(q)): texts for q, texts in answers.items() if q[0] == "["}
        places: dict[Keys, int] = {}

        def way(keys: Keys) -> list[int]:
            return [places.setdefault(keys[:n], len(places)) for n in range(len(keys) + 1)]

        return {keys: items[keys] for keys in sorted(items, key=way)}  # each after its parent

    def _item(self, crew: Crew, text: str, runs: Any) -> tuple[Item, str]:
        """Make an item, and say what is missing of it."""
        node = json.loads(text)
        selection = tuple(s if isinstance(s, int) else range(*s) for s in node.pop("index"))
        if (layout := self._known.layout(node)) is None:
            layout = Layout(node["shape"], _mesh_of(runs), []) if node["kind"] in ARRAYS else None
            return Item(node, layout, selection), ""
        missing = set(layout.mesh.process_ids).difference(from_runs(runs))
        outside = missing and missing.difference(crew.channel.members.tolist())
        why = "is not in the group of this call" if outside else "did not give it"
        problem = f"has a part on {name_ranks(to_runs(outside or missing))}, which {why}"
        return Item(node, layout, selection), problem if missing else ""

    def _conflict(self, keys: Keys, texts: Mapping[str, Runs]) -> str:
        nodes = [json.loads(text) for text in texts]
        summaries = [self._summary(node) for node in nodes]
        if len(set(summaries)) < len(summaries):
            summaries = [f"{text} (version {k})" for k, text in enumerate(summaries, start=1)]
        advice = "wrap a value that differs from rank to rank in hpcshard.PerRank"
        if any("mesh" in node for node in nodes):
            advice = (
                "tensors on different meshes need different keys, or calls with different groups"
            )
        differences = list_differences(dict(zip(summaries, texts.values(), strict=True)))
        return f"ranks disagree on {shown(keys)}: {differences}; {advice}"

    def _summary(self, node: Record) -> str:
        if node["kind"] in ARRAYS:
            return f"{node['dtype']} {self._known.layout(node) or tuple(node['shape'])}"
        if node["kind"] in CONTAINERS:
            return f"a {node['kind']}" + (f" of {node['length']}" if "length" in node else "")
        return value_summary(node)


@functools.lru_cache(maxsize=64)
def _mesh_of(runs: Any) -> ProcessMesh:
    return ProcessMesh(from_runs(runs))


_text = json.JSONEncoder(ensure_ascii=False).encode

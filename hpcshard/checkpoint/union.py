"""Pooling the items that the ranks give, each perhaps only its own, into one table of contents."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from typing import Any

import xxhash

from ..layout.dtypes import NAMES, DType
from ..layout.layout import Layout, Placements
from ..layout.mesh import ProcessMesh
from ..layout.placements import format_placements
from ..layout.records import Record, mesh_record
from ..runtime.agreement import RankError, list_differences
from ..runtime.ranks import Runs, from_runs, name_ranks, to_runs
from .contents import ARRAYS, CONTAINERS, Contents, Entry, Keys, array_node, key_texts, keys_from
from .errors import Crew
from .names import paths_of, shown
from .state import value_of

_LONGEST_SHOWN = 60


class Union:
    """This rank's items; after `pool`, everyone's."""

    def __init__(self) -> None:
        self._mine: dict[str, str] = {}
        self._givers: dict[Keys, Runs] = {}
        self._tensors: dict[Any, str] = {}

    def add(self, keys: Keys, node: Record) -> None:
        """Give an item."""
        self._mine[_text(key_texts(keys))] = _text(node)

    def add_tensor(self, keys: Keys, layout: Layout, dtype: DType, index: Any = None) -> None:
        """Give a distributed tensor; in a load, with the ``index`` of the part that it takes."""
        if (layout, dtype, index) not in self._tensors:
            record = _text(mesh_record(layout.mesh))
            name = xxhash.xxh3_64_hexdigest(record.encode(errors="surrogatepass"))
            self._mine[name] = record
            placements = format_placements(layout.placements)
            node = array_node(
                "tensor", layout.shape, NAMES[dtype], mesh=name, placements=placements
            )
            self._tensors[layout, dtype, index] = _text(
                node if index is None else node | {"index": index}
            )
        self._mine[_text(key_texts(keys))] = self._tensors[layout, dtype, index]

    def pool(self, crew: Crew) -> Contents:
        """Collect all ranks' items. All raise if they differ on one, or a part is missing."""
        answers = crew.confer(self._mine)
        meshes = {name: json.loads(*texts) for name, texts in answers.items() if name[0] != "["}
        contents = Contents("hpcshard", [], meshes)
        items = {keys_from(json.loads(q)): texts for q, texts in answers.items() if q[0] == "["}
        for (keys, texts), path in zip(items.items(), paths_of(list(items)), strict=True):
            if len(texts) > 1:
                raise RankError(f"{crew.operation}: {_conflict(keys, texts, contents)}")
            ((text, runs),) = texts.items()
            contents.entries.append(Entry(keys, path, json.loads(text)))
            self._givers[keys] = runs
        checked = set()
        for keys, _, node in contents.arrays:
            runs = self._givers[keys]
            if "mesh" in node and (case := (node["mesh"], str(runs))) not in checked:
                checked.add(case)
                _check_givers(crew, keys, self.layout(contents, Entry(keys, "", node)).mesh, runs)
        return contents

    def layout(self, contents: Contents, entry: Entry) -> Layout:
        """Return how an array lies: a plain one is replicated on the ranks that gave it."""
        runs = tuple(map(tuple, self._givers[entry.keys]))
        return contents.layout(entry.node) or _replicated(entry.shape, runs)


@functools.lru_cache(maxsize=256)
def _replicated(shape: tuple[int, ...], runs: Any) -> Layout:
    nowhere: Placements = []
    return Layout(shape, ProcessMesh(from_runs(runs)), nowhere)


def _check_givers(crew: Crew, keys: Keys, mesh: ProcessMesh, runs: Runs) -> None:
    if missing := set(mesh.process_ids).difference(from_runs(runs)):
        outside = missing.difference(crew.channel.members.tolist())
        problem = "is not in the group of this call" if outside else "did not give it"
        raise RankError(
            f"{crew.operation}: {shown(keys)} has a part on "
            f"{name_ranks(to_runs(outside or missing))}, which {problem}"
        )


def _conflict(keys: Keys, texts: Mapping[str, Runs], contents: Contents) -> str:
    nodes = [json.loads(text) for text in texts]
    summaries = [_summary(node, contents) for node in nodes]
    if len(set(summaries)) < len(summaries):
        summaries = [f"{text} (version {k})" for k, text in enumerate(summaries, start=1)]
    advice = "wrap a value that differs from rank to rank in hpcshard.PerRank"
    if any("mesh" in node for node in nodes):
        advice = "tensors on different meshes need different keys, or calls with different groups"
    differences = list_differences(dict(zip(summaries, texts.values(), strict=True)))
    return f"ranks disagree on {shown(keys)}: {differences}; {advice}"


def _summary(node: Record, contents: Contents) -> str:
    if node["kind"] in ARRAYS:
        return f"{node['dtype']} {contents.layout(node) or tuple(node['shape'])}"
    if node["kind"] in CONTAINERS:
        return f"a {node['kind']}" + (f" of {node['length']}" if "length" in node else "")
    if len(str(node["value"])) > _LONGEST_SHOWN:
        return f"a long {node['kind']}"
    return repr(value_of(node))


_text = json.JSONEncoder(ensure_ascii=False).encode

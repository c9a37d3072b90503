"""Tensors of which torch keeps a copy on each of several meshes.

Under FSDP2 with tensor parallelism, a weight that is not parallel lies on ``mesh["dp"]``, which is
another mesh for each place along "tp". Such copies become one tensor, replicated along one more
mesh dimension.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Callable, Sequence, Set

import numpy as np
import xxhash

from ..layout.layout import Layout, layout_of
from ..layout.mesh import ProcessMesh
from ..layout.placements import Replicate
from ..layout.records import mesh_from
from ..runtime.agreement import RankError
from ..runtime.pooling import Answers
from ..storage.contents import ArrayEntry, Codec, Entry, Keys, key_texts
from ..storage.names import shown
from .moving.ranks import FileRanks

COPIES = "(copies)"
"""The name of that dimension."""


def joined(
    ranks: FileRanks,
    entries: Sequence[Entry],
    dtensors: Set[Keys],
    digest: Callable[[ArrayEntry], str] | None = None,
) -> list[Entry]:
    """Give each copy among this rank's entries the layout of all. Collective.

    Args:
        dtensors: The keys of the entries that lie on DeviceMeshes. Only those may be copies.
        digest: Hashes this rank's part of a tensor, if the copies have to be equal.
    """
    codec, size = Codec({}), ranks.channel.size
    theirs = [e for e in entries if isinstance(e, ArrayEntry) and e.keys in dtensors]
    mine = {json.dumps(key_texts(e.keys)): e for e in theirs if _layout(e).mesh.size < size}
    if ranks.all_have(str(bool(mine))) and not mine:
        return list(entries)
    names = {question: codec.encode(entry)["mesh"] for question, entry in mine.items()}
    answers = ranks.pool(names | {name: json.dumps(mesh) for name, mesh in codec.meshes.items()})
    stacked = functools.cache(functools.partial(_stacked, answers))
    copies = {}
    for question, entry in mine.items():
        if mesh := stacked(frozenset(answers[question])):
            placements = [Replicate(), *_layout(entry).placements]
            copies[entry.keys] = entry._replace(layout=layout_of(entry.shape, mesh, placements))
    if digest is not None:
        _check_equal(ranks, list(copies.values()), digest)
    return [copies.get(entry.keys, entry) for entry in entries]


def _stacked(answers: Answers, names: frozenset[str]) -> ProcessMesh | None:
    """Stack several meshes, unless they differ in form or have ranks in common."""
    meshes = [mesh_from(json.loads(*answers[name])) for name in names]
    if len(meshes) == 1 or len({(*mesh.shape, *mesh.dim_names) for mesh in meshes}) > 1:
        return None
    ids = np.stack(sorted((mesh.mesh for mesh in meshes), key=np.min))
    if len(np.unique(ids)) < ids.size:
        return None
    return ProcessMesh(ids, [COPIES, *meshes[0].dim_names])


def _check_equal(
    ranks: FileRanks, copies: list[ArrayEntry], digest: Callable[[ArrayEntry], str]
) -> None:
    """Compare each part with its copies: all of a mesh's at once, and one by one if they differ."""
    digests: dict[str, dict[str, str]] = defaultdict(dict)
    with ranks.attempt():
        for entry in copies:
            mesh = _layout(entry).mesh
            _, *place = mesh.coordinate() or (0,)
            digests[f"{place} of {mesh}"][shown(entry.keys)] = digest(entry)
    summaries = {
        place: xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())
        for place, parts in digests.items()
    }
    differing = [place for place, texts in ranks.pool(summaries).items() if len(texts) > 1]
    if differing:
        answers = ranks.pool(digests[min(differing)])
        for name in sorted(name for name, texts in answers.items() if len(texts) > 1):
            raise RankError(
                f"{ranks.operation}: {name} is a DTensor on each of several meshes, and their "
                "values differ, but the file has one place for it; give each a key of its own, "
                "or save with one mesh as the group"
            )


def _layout(entry: ArrayEntry) -> Layout:
    assert entry.layout is not None
    return entry.layout

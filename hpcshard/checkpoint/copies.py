"""Tensors of which torch keeps a copy on each of several meshes.

Under FSDP2 with tensor parallelism, a weight that is not parallel lies on ``mesh["dp"]``, which is
another mesh for each place along "tp". Such copies become one tensor, replicated along one more
mesh dimension.
"""

import functools
import json
from collections.abc import Sequence, Set

import numpy as np

from ..layout.layout import Layout, layout_of
from ..layout.mesh import ProcessMesh
from ..layout.placements import Replicate
from ..layout.records import mesh_from
from ..runtime.answers import Answers
from ..storage.contents import ArrayEntry, Codec, Entry, Keys, key_texts
from .moving.ranks import FileRanks

COPIES = "(copies)"
"""The name of that dimension."""


def joined(ranks: FileRanks, entries: Sequence[Entry], dtensors: Set[Keys]) -> list[Entry]:
    """Give each copy among this rank's entries the layout of all. Collective.

    Args:
        dtensors: The keys of the entries that lie on DeviceMeshes. Only those may be copies.
    """
    codec, size = Codec({}), ranks.group.size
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


def _layout(entry: ArrayEntry) -> Layout:
    assert entry.layout is not None
    return entry.layout

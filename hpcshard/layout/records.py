"""Meshes and layouts as plain JSON values, for files and for messages between ranks."""

import math
from typing import Any

import numpy as np

from .layout import Layout
from .mesh import MOST_RANKS, ProcessMesh
from .placements import format_placements, parse_placements
from .values import as_extents

Record = dict[str, Any]


def mesh_record(mesh: ProcessMesh) -> Record:
    """Describe a mesh; ``ranks`` lists ``[start, stop]`` runs in row-major order."""
    ids = mesh.mesh.ravel()
    breaks = np.flatnonzero(np.diff(ids) != 1)
    runs = np.column_stack([ids[np.append(0, breaks + 1)], ids[np.append(breaks, -1)] + 1])
    return {"shape": mesh.shape, "dim_names": mesh.dim_names, "ranks": runs.tolist()}


def mesh_from(record: Record) -> ProcessMesh:
    """Rebuild a mesh from its record."""
    shape = as_extents(record["shape"], "a mesh's shape")
    size = sum(max(stop - start, 0) for start, stop in record["ranks"])
    if not size == math.prod(shape) <= MOST_RANKS:
        raise ValueError(f"a mesh of shape {shape} cannot have {size} ranks")
    ids = np.concatenate([np.arange(start, stop) for start, stop in record["ranks"]])
    return ProcessMesh(ids.reshape(shape), record["dim_names"])


def layout_record(layout: Layout) -> Record:
    """Describe a layout."""
    return {
        "shape": list(layout.shape),
        "placements": format_placements(layout.placements),
        "mesh": mesh_record(layout.mesh),
    }


def layout_from(record: Record) -> Layout:
    """Rebuild a layout from its record."""
    placements = parse_placements(record["placements"])
    return Layout(record["shape"], mesh_from(record["mesh"]), placements)

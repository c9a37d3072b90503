"""Cartesian communicators for users' own MPI calls, and for parallel HDF5."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from .agreement import agree_to_begin
from .group import group_among
from .job import current_job
from .process.interrupts import INTERRUPTS

if TYPE_CHECKING:
    from mpi4py.MPI import Cartcomm


@INTERRUPTS
def cartesian_comm(shape: Sequence[int], ranks: Sequence[int], label: str) -> Cartcomm | None:
    """Return the communicator of a grid of ranks, or None on other ranks.

    The first call for a grid is collective over its ranks.
    """
    communicators, key = current_job().communicators, (tuple(shape), tuple(ranks))
    if communicators.lent.get(key):  # false also if the user has freed it
        return communicators.lent[key]
    group = group_among(ranks)
    if not group.included:
        return None
    group.run("mesh.comm", agree_to_begin(group, {"operation": "mesh.comm", "mesh": label}))
    communicators.lent[key] = communicators.create(np.reshape(ranks, shape), group.creation_tag)
    return communicators.lent[key]

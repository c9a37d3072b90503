"""Real cartesian communicators, for users' own MPI calls and for parallel HDF5."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from .agreement import agree
from .channel import channel_among
from .world import world

if TYPE_CHECKING:
    from mpi4py.MPI import Cartcomm

_CREATE_TAG = 0

# Never freed: that is collective, and ranks drop their meshes at different times.
_made: dict[tuple[tuple[int, ...], tuple[int, ...]], Cartcomm] = {}


def cartesian_comm(shape: Sequence[int], ranks: Sequence[int], label: str) -> Cartcomm | None:
    """Return the communicator of a grid of ranks, or None on other ranks.

    The first call for a grid is collective over its ranks.
    """
    key = tuple(shape), tuple(ranks)
    if _made.get(key):  # false also if the user has freed it
        return _made[key]
    channel = channel_among(ranks)
    if not channel.included:
        return None
    # Create_group blocks, and for ever if the ranks list the group in different orders.
    channel.run("mesh.comm", agree(channel, {"operation": "mesh.comm", "mesh": label}))
    parent = world().control
    everyone = parent.Get_group()
    group = everyone.Incl(ranks)
    flat = parent.Create_group(group, _CREATE_TAG)
    _made[key] = flat.Create_cart(shape, reorder=False)
    flat.Free()
    group.Free()
    everyone.Free()
    return _made[key]

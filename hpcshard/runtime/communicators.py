"""Cartesian communicators: making them, and keeping a bounded number.

Making one blocks, and for ever if the ranks list it in different orders. So the caller first has
its members agree.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Collection, Hashable, Mapping
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from mpi4py.MPI import Cartcomm, Intracomm

Grid = NDArray[np.int64]
"""Ranks of the job, in the shape and order of a communicator."""

_Kept: TypeAlias = "dict[Hashable, Cartcomm | None]"

MOST_IN_ALL = 256
"""MPICH has about 2,000 for the whole process."""

MOST_PER_GROUP = 32


class Communicators:
    """This rank's cartesian communicators.

    Those for collectives belong to one group, whose calls come in one order on all members.
    So all members find, make and drop them alike, with no word about it.
    """

    def __init__(self, parent: Intracomm) -> None:
        self.parent = parent
        self.lent: dict[Hashable, Cartcomm] = {}
        """Those that users hold. Ranks drop their meshes at different times, so they stay."""
        self.right_to_block = threading.Lock()
        """Held by the one call that may block in MPI. Two threads could block in either order."""
        self._are_used_up = False
        self._by_group: dict[Hashable, _Kept] = {}

    def create(self, grid: Grid, tag: int) -> Cartcomm:
        """Make the communicator of a grid that includes this rank. It blocks."""
        everyone = self.parent.Get_group()
        group = everyone.Incl(grid.ravel().tolist())
        with contextlib.ExitStack() as used:
            used.callback(everyone.Free)
            used.callback(group.Free)
            used.callback((flat := self.parent.Create_group(group, tag)).Free)
            return flat.Create_cart(grid.shape, reorder=False)

    def find(self, group: Hashable, names: Collection[Hashable]) -> _Kept | None:
        """Return a group's communicators if it has all of these, which count as just used."""
        kept = self._by_group.get(group, {})
        for name in names:
            if name in kept:
                kept[name] = kept.pop(name)
        return kept if all(name in kept for name in names) else None

    def have_room_for(self, count: int) -> bool:
        """Tell whether this rank may make so many more."""
        total = sum(map(len, list(self._by_group.values())))
        return not self._are_used_up and count <= MOST_PER_GROUP and total + count <= MOST_IN_ALL

    def add(self, group: Hashable, tag: int, grids: Mapping[Hashable, Grid | None]) -> _Kept:
        """Make those that a group lacks, and drop its oldest. A rank outside one has no grid.

        If MPI has no more to give, some are left out, and this rank asks for none again.
        """
        kept = self._by_group.setdefault(group, {})
        for name, grid in grids.items():
            try:
                if name not in kept:
                    kept[name] = None if grid is None else self.create(grid, tag)
            except RuntimeError:  # as MPI's exceptions are
                self._are_used_up = True
        while len(kept) > MOST_PER_GROUP:
            if oldest := kept.pop(next(iter(kept))):
                oldest.Free()
        return kept

    def drop(self, group: Hashable) -> None:
        """Free those of a group. All its members have to."""
        for comm in self._by_group.pop(group, {}).values():
            if comm:
                comm.Free()

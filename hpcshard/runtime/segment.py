"""Shared segments: the memory through which the members of a group on one node exchange data.

The compiled core runs the rounds and their barriers. This module maps the memory, and does the
waits that are too long for the core.
"""

import os
from collections.abc import Sequence
from typing import Any

from .compiled import CORE
from .scheduler import Scheduler
from .tasks import Begun, Steps, Waiting

DONE, MISFIT, BUSY, DISAGREE, STOPPED = 0, -1, -2, -3, -4
"""What a run of the core returns, unless it is waiting."""

NO_DATA = 1
"""The flag of a rank that has sent no data with its check. No rank's arrays are then written."""


def round_bytes(size: int) -> int:
    """Return what each of so many ranks may write for one barrier.

    Half a MiB stays in the cache. On a large node it is more, or each peer's part would be tiny.
    """
    return max(512 << 10, size << 14)


def half_bytes(size: int) -> int:
    """Return `round_bytes`, and room for aligning the messages."""
    return round_bytes(size) * 9 // 8


def create_memory(token: int, size: int) -> int:
    """Return a descriptor of new memory. It has no name, so no kill can leave it behind."""
    return int(CORE.module.create_memory(_name(token), size, half_bytes(size)))


class Segment:
    """One rank's mapping of a segment.

    Args:
        address: The process that has made the memory, its descriptor there, and its token.
    """

    def __init__(
        self, address: Sequence[int], ranks: Sequence[int], rank: int, scheduler: Scheduler
    ) -> None:
        self.places = {peer: place for place, peer in enumerate(ranks)}
        self._ranks, self._scheduler = ranks, scheduler
        path = f"/proc/{address[0]}/fd/{address[1]}"
        if _name(address[2]) not in os.readlink(path):  # in another container, another process
            raise FileNotFoundError(path)
        with open(path, "r+b") as file:
            sizes = len(ranks), half_bytes(len(ranks))
            self.core = CORE.module.Segment(
                file.fileno(), *sizes, self.places[rank], scheduler.shares_cores
            )
        self._arrivals = [_Arrival(self.core, place) for place in range(len(ranks))]
        self._barrier = CORE.module.Table([((),) * 5], (), self.core, None)

    def compare(self, call_hash: bytes) -> Steps[int | None]:
        """Pass a barrier without data. Return as `run` does."""
        return self.run(self._barrier, (), call_hash)

    def run(
        self, table: Any, arrays: Sequence[Any], call_hash: bytes | None, status: int | None = None
    ) -> Steps[int | None]:
        """Run a table, or go on from the ``status`` of a run that has begun.

        With a hash, return the flags of all ranks, or None if their hashes differ.
        """
        patience = self._scheduler.patience
        if status is None:
            status = table.run(arrays, call_hash, 0, *patience())
        while (position := status) > 0:
            waiting: Waiting = self._arrivals, self._ranks
            if call_hash and position > 1:
                waiting = Begun(*waiting)
            while status == position:
                yield waiting
                status = table.run(arrays, call_hash, position, *patience())
        if status in (DONE, STOPPED):
            return self.core.flags() if call_hash else 0
        if status == DISAGREE and call_hash:
            return None
        raise RuntimeError(_FAULTS[status])


_FAULTS = {
    MISFIT: "an array has changed its shape or dtype, or is read-only now, in the middle of a call",
    BUSY: "two calls on one group are under way at once; give each thread a tag of its own",
    DISAGREE: "the ranks are in different calls",
}


class _Arrival:
    """Looks like an MPI request, to those who ask for whom a call is waiting."""

    def __init__(self, core: Any, place: int) -> None:
        self._core, self._place = core, place

    def Get_status(self) -> bool:
        return bool(self._core.has_entered(self._place))


def _name(token: int) -> str:
    return f"hpcshard-{token:016x}"

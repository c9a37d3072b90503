"""Shared memory: the compiled core runs the whole loop over the rounds, without the GIL.

In a round each rank packs its messages into its half of the group's segment and enters a barrier.
Once past it, each copies or reduces straight from its peers' halves.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from ..device.host import bind, fitting, keep
from ..plan.rounds import SHARED, Round
from ..plan.schedule import Rounds
from ..runtime.group import Group
from ..runtime.segment import NO_DATA
from ..runtime.tasks import Steps
from .transport import Transport, Workspace

MOST_REPEATED_ARRAYS = 64
"""For a repeated call the core compares each array's memory with that of all others."""

_OPS_AT_ONCE = 1024  # of rounds that are too many to keep
_BOUND_PER_PLANNED = 4  # so many operations fit in a table where the planner keeps one


class SharedMemory(Transport):
    """Carries what stays within each node."""

    table: Any = None
    """The one that has all the rounds, once they have run."""

    def __init__(self, group: Group, workspace: Workspace, streams: bool | None) -> None:
        super().__init__(group, workspace)
        self._streams = streams

    def carry(self, rounds: Rounds) -> Steps[None]:
        yield from self.carry_with_check(rounds, None)

    def carry_with_check(self, rounds: Rounds, call_hash: bytes | None) -> Steps[int | None]:
        """Compare the hashes at the first barrier. Return as `Segment.run` does."""
        segment, buffers = self.group.segment, self.workspace.buffers
        flags: int | None = 0
        for table in self._tables(rounds):
            if segment is None:  # this rank is alone on its node
                table.run(buffers)
            elif call_hash is None:
                yield from segment.run(table, buffers, None)
            else:
                flags, call_hash = (yield from segment.run(table, buffers, call_hash)), None
                if flags is None or flags & NO_DATA:
                    break
        return flags

    def _tables(self, rounds: Rounds) -> Iterator[Any]:
        buffers, core = self.workspace.buffers, self.group.segment and self.group.segment.core
        if rounds.ops <= _BOUND_PER_PLANNED * self.workspace.schedule.most_ops:
            self.table = fitting(rounds.tables, buffers)
            if self.table is None:
                is_repeatable = len(buffers) <= MOST_REPEATED_ARRAYS
                table = bind(self._for_core(rounds), buffers, core, is_repeatable, self._streams)
                self.table = keep(rounds.tables, table)
            yield self.table
            return
        some, ops = [], 0
        for now in rounds:
            some.append(now)
            if (ops := ops + 1 + now.ops) >= _OPS_AT_ONCE:
                yield bind(self._for_core(some), buffers, core, streams=self._streams)
                some, ops = [], 0
        yield bind(self._for_core(some), buffers, core, streams=self._streams)

    def _for_core(self, rounds: Iterable[Round]) -> Iterator[tuple[Any, ...]]:
        places = self.group.segment.places if self.group.segment else {}
        for now in rounds:
            sides = (now.sends, now.receives) if now.choice.transport == SHARED else ()
            messages = [[(places[m.peer], m.offset, m.nbytes) for m in side] for side in sides]
            yield now.pack, now.local, now.unpack, *messages

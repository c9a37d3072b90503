"""The transport that hands each round to one of MPI's collectives, on a cartesian communicator."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from ..device.base import Array
from ..plan.rounds import LARGEST_MESSAGE, Message, Round
from ..plan.stages import ALL_GATHER, ALL_TO_ALL, BROADCAST, Pattern
from ..runtime.group import Group
from ..runtime.job import current_job
from ..runtime.tasks import Begun
from .transport import Exchange, Transport, Workspace, run_in_array

_METHODS = {
    ALL_TO_ALL: ("Alltoallv", "Ialltoallv"),
    ALL_GATHER: ("Allgatherv", "Iallgatherv"),
    BROADCAST: ("Bcast", "Ibcast"),
}


class SubMesh(NamedTuple):
    """This rank's communicator for a pattern, and the place of each rank of the job in it."""

    comm: Any
    places: Mapping[int, int]


def name_of(pattern: Pattern) -> Hashable:
    """Name the communicator that a pattern runs on."""
    return pattern.mesh, pattern.dims


class Collectives(Transport):
    """MPI moves bytes, from and into the arrays themselves where they lie as it needs them.

    Args:
        sub_meshes: By `name_of`, for the patterns that this rank takes part in.
        blocking: Whether to use the blocking forms. All members must be blocked in this call.
    """

    def __init__(
        self,
        group: Group,
        workspace: Workspace,
        sub_meshes: Mapping[Hashable, SubMesh],
        blocking: bool,
    ) -> None:
        super().__init__(group, workspace)
        self._sub_meshes, self._blocking = sub_meshes, blocking

    def prepare(self, exchange: Exchange) -> None:
        now, pattern = exchange.round, exchange.round.choice.pattern
        assert pattern is not None
        if (sub_mesh := self._sub_meshes.get(name_of(pattern))) is None:
            return
        if now.prepared is None:
            now.prepared = [
                _Side(part, self.workspace.buffers, sub_mesh) for part in self._sides(now, pattern)
            ]
        packed, buffers = zip(*(self._buffer(side, exchange) for side in now.prepared), strict=True)
        exchange.messages = [
            exchange.buffer[m.offset : m.offset + m.nbytes] if is_packed else None
            for messages, is_packed in ((now.sends, packed[0]), (now.receives, packed[-1]))
            for m in messages
        ]
        if pattern.kind == ALL_TO_ALL:
            exchange.payloads = list(buffers)
        elif pattern.root is None:
            exchange.payloads = [current_job().mpi.IN_PLACE, buffers[0]]
        else:
            exchange.payloads = [(buffers[0][0], self.group.byte), sub_mesh.places[pattern.root]]

    def start(self, exchange: Exchange) -> None:
        pattern = exchange.round.choice.pattern
        assert pattern is not None
        if (sub_mesh := self._sub_meshes.get(name_of(pattern))) is None:
            return
        blocking, non_blocking = _METHODS[pattern.kind]
        if self._blocking:
            getattr(sub_mesh.comm, blocking)(*exchange.payloads)
        else:
            request = getattr(sub_mesh.comm, non_blocking)(*exchange.payloads)
            peers = [rank for rank in sub_mesh.places if rank != self.group.rank]
            exchange.waiting = Begun([request], peers)

    def _sides(self, now: Round, pattern: Pattern) -> list[list[Message]]:
        """List the messages in each buffer of a collective. Only an all-to-all has two."""
        if pattern.kind == ALL_TO_ALL:
            return [now.sends, now.receives]
        own = [message._replace(peer=self.group.rank) for message in now.sends[:1]]
        if pattern.kind == ALL_GATHER:
            own = [message._replace(regions=now.own) for message in own]
        return [own + now.receives]

    def _buffer(self, side: _Side, exchange: Exchange) -> tuple[bool, list[Any]]:
        """Tell if some messages are packed, and give MPI's buffer, counts and displacements."""
        if not any(side.counts):  # Open MPI takes two buffers at one address for MPI_IN_PLACE
            return False, [memoryview(bytearray(1))[:0], side.counts, side.counts, self.group.byte]
        if side.in_array is not None:
            start, stop, displacements = side.in_array
            if (data := self.bytes_of_array(side.array, start, stop)) is not None:
                return False, [data, side.counts, displacements, self.group.byte]
        start, stop, displacements = side.packed
        assert stop <= len(exchange.buffer)
        data = exchange.buffer[start:stop]
        return True, [data, side.counts, displacements, self.group.byte]


class _Side:
    """How some messages lie in the round's buffer; and in one array, if they are runs of that."""

    def __init__(self, messages: list[Message], arrays: Sequence[Array], sub_mesh: SubMesh) -> None:
        self._messages, self._places = messages, sub_mesh.places
        self.counts = self._by_member([message.nbytes for message in messages])
        self.packed = self._lay_out([message.offset for message in messages])
        self.in_array = None
        runs = [run for message in messages if (run := run_in_array(message, arrays))]
        if len(runs) == len(messages) and len({array for array, _ in runs}) == 1:
            self.array = runs[0][0]
            start, stop, displacements = self._lay_out([start for _, start in runs])
            if stop - start <= LARGEST_MESSAGE:
                self.in_array = start, stop, displacements

    def _lay_out(self, starts: list[int]) -> tuple[int, int, list[int]]:
        """Return the range of bytes that holds the messages, and where each lies within it."""
        ends = [at + message.nbytes for at, message in zip(starts, self._messages, strict=True)]
        first = min(starts, default=0)
        return first, max(ends, default=0), self._by_member([at - first for at in starts])

    def _by_member(self, numbers: list[int]) -> list[int]:
        listed = [0] * len(self._places)
        for message, number in zip(self._messages, numbers, strict=True):
            listed[self._places[message.peer]] = number
        return listed

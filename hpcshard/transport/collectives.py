"""The transport that hands each round to one of MPI's collectives, on a cartesian communicator."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from ..device.seam import Array, Place, Worker
from ..plan.rounds.lockstep import LARGEST_WHOLE
from ..plan.rounds.round import Message, Round
from ..plan.steps import ALL_GATHER, ALL_TO_ALL, BROADCAST, Pattern
from ..runtime.channel import Channel
from ..runtime.job import current_job
from ..runtime.watch import InCollective
from .seam import Delivery, Transport, run_in_array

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
        channel: Channel,
        worker: Worker,
        arrays: Sequence[Array],
        sub_meshes: Mapping[Hashable, SubMesh],
        blocking: bool,
    ) -> None:
        super().__init__(channel, worker, arrays)
        self._sub_meshes, self._blocking = sub_meshes, blocking

    def prepare(self, delivery: Delivery) -> None:
        now, pattern = delivery.round, delivery.round.way.pattern
        assert pattern is not None
        if (sub_mesh := self._sub_meshes.get(name_of(pattern))) is None:
            return
        if now.prepared is None:
            now.prepared = [
                _Side(part, self.arrays, sub_mesh) for part in self._sides(now, pattern)
            ]
        places, buffers = zip(*(self._buffer(side, delivery) for side in now.prepared), strict=True)
        delivery.outgoing = [places[0]] * len(now.sends)
        delivery.incoming = [places[-1]] * len(now.receives)
        if pattern.kind == ALL_TO_ALL:
            delivery.payloads = list(buffers)
        elif pattern.root is None:
            delivery.payloads = [current_job().mpi.IN_PLACE, buffers[0]]
        else:
            delivery.payloads = [(buffers[0][0], self.channel.byte), sub_mesh.places[pattern.root]]

    def start(self, delivery: Delivery) -> None:
        pattern = delivery.round.way.pattern
        assert pattern is not None
        if (sub_mesh := self._sub_meshes.get(name_of(pattern))) is None:
            return
        blocking, non_blocking = _METHODS[pattern.kind]
        if self._blocking:
            getattr(sub_mesh.comm, blocking)(*delivery.payloads)
        else:
            request = getattr(sub_mesh.comm, non_blocking)(*delivery.payloads)
            peers = [rank for rank in sub_mesh.places if rank != self.channel.rank]
            delivery.waiting = InCollective([request], peers)

    def _sides(self, now: Round, pattern: Pattern) -> list[list[Message]]:
        """List the messages in each buffer of a collective. Only an all-to-all has two."""
        if pattern.kind == ALL_TO_ALL:
            return [now.sends, now.receives]
        own = [message._replace(peer=self.channel.rank) for message in now.sends[:1]]
        if pattern.kind == ALL_GATHER:
            own = [message._replace(regions=now.own) for message in own]
        return [own + now.receives]

    def _buffer(self, side: _Side, delivery: Delivery) -> tuple[Place, list[Any]]:
        """Return where some messages lie, and MPI's buffer, counts and displacements for them."""
        if not any(side.counts):  # Open MPI takes two buffers at one address for MPI_IN_PLACE
            return None, [memoryview(bytearray(1))[:0], side.counts, side.counts, self.channel.byte]
        if side.in_array is not None:
            start, stop, displacements = side.in_array
            if (data := self.bytes_of_array(side.array, start, stop)) is not None:
                return None, [data, side.counts, displacements, self.channel.byte]
        start, stop, displacements = side.packed
        assert stop <= len(delivery.buffer)
        data = delivery.buffer[start:stop]
        return (delivery.buffer, 0), [data, side.counts, displacements, self.channel.byte]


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
            if stop - start <= LARGEST_WHOLE:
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

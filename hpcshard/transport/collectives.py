"""The transport that hands each round to one of MPI's collectives, on a cartesian communicator."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from ..device.seam import Array, Place, Worker
from ..plan.lockstep import LARGEST_WHOLE
from ..plan.steps import ALL_GATHER, ALL_TO_ALL, BROADCAST, Message, Pattern
from ..runtime.channel import Channel
from ..runtime.job import current_job
from ..runtime.watch import InCollective
from .seam import Delivery, Transport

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
        blocking: Whether all members are known to be blocked in this call.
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
        if pattern.kind == ALL_TO_ALL:
            packed, sent = self._lay_out(delivery, now.sends, sub_mesh)
            unpacked, received = self._lay_out(delivery, now.receives, sub_mesh)
            delivery.payloads = [sent, received]
        elif pattern.kind == ALL_GATHER:
            own = [m._replace(peer=self.channel.rank, regions=now.own) for m in now.sends[:1]]
            packed, gathered = self._lay_out(delivery, own + now.receives, sub_mesh)
            unpacked, delivery.payloads = packed, [current_job().mpi.IN_PLACE, gathered]
        else:
            assert pattern.root is not None
            packed, (data, *_) = self._lay_out(delivery, now.sends[:1] + now.receives, sub_mesh)
            unpacked = packed
            delivery.payloads = [(data, self.channel.byte), sub_mesh.places[pattern.root]]
        delivery.outgoing = [packed] * len(now.sends)
        delivery.incoming = [unpacked] * len(now.receives)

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

    def _lay_out(
        self, delivery: Delivery, messages: Sequence[Message], sub_mesh: SubMesh
    ) -> tuple[Place, list[Any]]:
        """Return where messages lie, and MPI's buffer, counts and displacements for them."""
        place: Place = None
        if found := self._in_one_array(messages):
            number, starts = found
        else:
            place, starts = (delivery.buffer, 0), [message.offset for message in messages]
        first = min(starts, default=0)
        end = max((s + m.nbytes for s, m in zip(starts, messages, strict=True)), default=0)
        assert found or end <= len(delivery.buffer)
        data = self.bytes_of_array(number, first, end) if found else delivery.buffer[first:end]
        counts, displacements = [0] * len(sub_mesh.places), [0] * len(sub_mesh.places)
        for start, message in zip(starts, messages, strict=True):
            member = sub_mesh.places[message.peer]
            counts[member], displacements[member] = message.nbytes, start - first
        return place, [data, counts, displacements, self.channel.byte]

    def _in_one_array(self, messages: Sequence[Message]) -> tuple[int, list[int]] | None:
        """If all messages are runs of one array, within MPI's reach, say where they start."""
        numbers, starts, end = set(), [], 0
        for message in messages:
            if (run := self.run_in_array(message)) is None:
                return None
            numbers.add(run[0])
            starts.append(run[1])
            end = max(end, run[1] + message.nbytes)
        if len(numbers) != 1 or end - min(starts) > LARGEST_WHOLE:
            return None
        return numbers.pop(), starts

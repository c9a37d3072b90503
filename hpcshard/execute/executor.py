"""Running the rounds of a schedule. MPI moves bytes; a worker packs, unpacks and reduces them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..device.seam import Array, Worker
from ..plan.steps import Copy, Fill, Message, Region, Round, Schedule
from ..runtime.channel import Channel
from ..runtime.job import current_job
from ..runtime.tasks import Steps
from ..runtime.watch import Waiting

_NOTHING: Waiting = (), ()


class _Flight(NamedTuple):
    """A round whose messages are under way."""

    round: Round
    base: int
    """Where its buffer starts."""
    waiting: Waiting
    statuses: list[Any]
    in_place: list[bool]
    """Whether each message is received right where it belongs."""


class Executor:
    """One run of a schedule. Each round starts before the last has landed, in the other buffer."""

    def __init__(
        self, schedule: Schedule, arrays: Sequence[Array], channel: Channel, worker: Worker
    ) -> None:
        self._schedule, self._channel, self._worker = schedule, channel, worker
        self._outboxes = (
            None if current_job().devices.any_gpu else current_job().transports.outboxes
        )
        wire_bytes = schedule.round_bytes * min(len(schedule.rounds), 2)
        self._buffers = worker.reserve(wire_bytes, schedule.scratch_bytes)
        self._wire = self._buffers.wire
        self._arrays = arrays
        if schedule.scratch:
            scratch = [worker.view(self._buffers.scratch, 0, span) for span in schedule.scratch]
            self._arrays = [*arrays[: schedule.arrays], *scratch]

    def run(self, first: int = 0) -> Steps[None]:
        """Run the rounds from number ``first`` on."""
        flight = None
        for number, now in enumerate(self._schedule.rounds[first:]):
            if flight and now.barrier:
                yield from self._land(flight)
                flight = None
            base = number % 2 * self._schedule.round_bytes
            outgoing = [self._pack(message, base) for message in now.sends]
            # MPI ignores streams: what it sends must be complete, and what it overwrites read.
            if (outgoing or now.receives) and (fence := self._worker.fence()) is not None:
                while not fence.done:
                    if flight:
                        self._channel.test_all(flight.waiting[0])
                    yield _NOTHING
            started = self._post(now, base, outgoing)
            _do_locally(now.meanwhile, self._arrays, self._worker)
            if flight:
                yield from self._land(flight)
            flight = started
        if flight:
            yield from self._land(flight)
        self._worker.release(self._buffers)

    def _pack(self, message: Message, base: int) -> Any:
        """Return what MPI is to send: the array itself, a packed copy, or a notice of one."""
        if (own := self._exposed(message)) is not None:
            return own
        shared = self._outboxes
        room = shared and shared.take(message.peer, message.nbytes)
        buffer, start = (room[0], room[1] - message.offset) if room else (self._wire, base)
        for where, span in message.pieces:
            assert where is not None
            packed = self._worker.view(buffer, start, span)
            self._worker.copy(packed, self._arrays[where.array][where.index])
        if shared and room:
            shared.sync()
            return room[2]
        return self._bytes(message, base)

    def _post(self, now: Round, base: int, outgoing: list[Any]) -> _Flight:
        channel = self._channel
        peers = [message.peer for message in now.sends]
        requests = list(map(channel.send, outgoing, peers))
        in_place = []
        for message in now.receives:
            own = self._exposed(message)
            in_place.append(own is not None)
            peers.append(message.peer)
            requests.append(
                channel.receive(self._bytes(message, base) if own is None else own, message.peer)
            )
        return _Flight(now, base, (requests, peers), [], in_place)

    def _land(self, flight: _Flight) -> Steps[None]:
        now, base, waiting, statuses, in_place = flight
        worker, arrays, shared = self._worker, self._arrays, self._outboxes
        while not self._channel.test_all(waiting[0], statuses):
            yield waiting
        terms, borrowed = {}, []
        for k, message in enumerate(now.receives):
            buffer, start = self._wire, base
            length = statuses[len(now.sends) + k].count if shared else message.nbytes
            if shared and length < message.nbytes:
                buffer, start = shared.open(message.peer, length)
                start -= message.offset
                borrowed.append((message.peer, length, message.nbytes))
            elif in_place[k]:
                continue
            for where, span in message.pieces:
                if where is None:
                    terms[span.offset] = worker.view(buffer, start, span)
                else:
                    worker.copy(arrays[where.array][where.index], worker.view(buffer, start, span))
        for target, places, reduction in now.afterwards:
            operands = [
                arrays[place.array][place.index]
                if isinstance(place, Region)
                else terms[place.offset]
                for place in places
            ]
            worker.reduce(arrays[target.array][target.index], operands, reduction)
        for slots in borrowed:
            assert shared is not None
            shared.give_back(*slots)

    def _exposed(self, message: Message) -> Array | None:
        """Return the array of a message of one piece, if MPI can use it as it is."""
        where = message.pieces[0][0]
        if where is None or len(message.pieces) > 1:
            return None
        return self._worker.exposed(self._arrays[where.array][where.index])

    def _bytes(self, message: Message, base: int) -> Array:
        return self._wire[base + message.offset : base + message.offset + message.nbytes]


def _do_locally(ops: Sequence[Copy | Fill], arrays: Sequence[Array], worker: Worker) -> None:
    """Do copies and fills, in order."""
    for op in ops:
        target = arrays[op.target.array][op.target.index]
        if isinstance(op, Copy):
            worker.copy(target, arrays[op.source.array][op.source.index])
        else:
            worker.fill(target, op.value, op.dtype)


def settle(worker: Worker) -> Steps[None]:
    """Wait until the work that has been queued on a GPU is done."""
    fence = worker.fence()
    while fence is not None and not fence.done:
        yield _NOTHING

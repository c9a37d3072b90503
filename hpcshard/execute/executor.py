"""Running the rounds of a schedule. MPI moves bytes; a worker packs, unpacks and reduces them."""

from collections.abc import Sequence
from typing import NamedTuple

from ..device.seam import Array, Worker
from ..plan.steps import Copy, Fill, Message, Reduce, Region, Round, Schedule
from ..runtime.channel import Channel
from ..runtime.tasks import Steps
from ..runtime.watch import Waiting

_NOTHING: Waiting = (), ()


class _Flight(NamedTuple):
    """A round whose messages are under way."""

    waiting: Waiting
    unpacks: list[tuple[Array, Array]]
    reductions: list[Reduce]
    base: int


class Executor:
    """One run of a schedule. Each round starts before the last has landed, in the other buffer."""

    def __init__(
        self, schedule: Schedule, arrays: Sequence[Array], channel: Channel, worker: Worker
    ) -> None:
        self._schedule, self._channel, self._worker = schedule, channel, worker
        wire_bytes = schedule.round_bytes * min(len(schedule.rounds), 2)
        self._buffers = worker.reserve(wire_bytes, schedule.scratch_bytes)
        self._wire = self._buffers.wire
        scratch = [worker.view(self._buffers.scratch, 0, span) for span in schedule.scratch]
        self._arrays = [*arrays[: schedule.arrays], *scratch]

    def run(self, first: int = 0) -> Steps[None]:
        """Run the rounds from number ``first`` on."""
        flight = None
        for number, now in enumerate(self._schedule.rounds[first:]):
            if flight and now.barrier:
                yield from self._land(flight)
                flight = None
            started = yield from self._start(now, number % 2 * self._schedule.round_bytes, flight)
            if flight:
                yield from self._land(flight)
            flight = started
        if flight:
            yield from self._land(flight)
        self._worker.release(self._buffers)

    def _start(self, now: Round, base: int, flight: _Flight | None) -> Steps[_Flight]:
        channel, worker = self._channel, self._worker
        packs: list[tuple[Array, Array]] = []
        unpacks: list[tuple[Array, Array]] = []
        outgoing = [self._buffer(message, base, packs) for message in now.sends]
        incoming = [self._buffer(message, base, unpacks) for message in now.receives]
        for place, packed in packs:
            worker.copy(packed, place)
        # MPI ignores streams: what it sends must be complete, and what it overwrites read.
        if (outgoing or incoming) and (fence := worker.fence()) is not None:
            while not fence.done:
                if flight:
                    channel.test_all(flight.waiting[0])
                yield _NOTHING
        peers = [message.peer for message in now.sends + now.receives]
        requests = list(map(channel.send, outgoing, peers))
        requests += map(channel.receive, incoming, peers[len(outgoing) :])
        do_locally(now.meanwhile, self._arrays, worker)
        return _Flight((requests, peers), unpacks, now.afterwards, base)

    def _land(self, flight: _Flight) -> Steps[None]:
        worker, arrays = self._worker, self._arrays
        yield from self._channel.wait(flight.waiting)
        for place, packed in flight.unpacks:
            worker.copy(place, packed)
        for target, terms, reduction in flight.reductions:
            operands = [
                arrays[term.array][term.index]
                if isinstance(term, Region)
                else worker.view(self._wire, flight.base, term)
                for term in terms
            ]
            worker.reduce(arrays[target.array][target.index], operands, reduction)

    def _buffer(self, message: Message, base: int, copies: list[tuple[Array, Array]]) -> Array:
        """Return the memory that MPI gets for a message, and note the copies that this takes."""
        for where, span in message.pieces:
            if where is not None:
                place = self._arrays[where.array][where.index]
                if len(message.pieces) == 1 and (own := self._worker.exposed(place)) is not None:
                    return own
                copies.append((place, self._worker.view(self._wire, base, span)))
        return self._wire[base + message.offset : base + message.offset + message.nbytes]


def do_locally(ops: Sequence[Copy | Fill], arrays: Sequence[Array], worker: Worker) -> None:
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

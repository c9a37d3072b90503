"""Running the rounds of a schedule. Transports move bytes; a worker packs, unpacks and reduces."""

import itertools
from collections.abc import Sequence

from ..device.seam import Array, PlainArrays, Worker
from ..runtime.channel import Channel
from ..runtime.tasks import Steps
from ..runtime.watch import NOTHING
from ..transport.negotiation import Arrangement
from ..transport.on_board import carry_on_board
from ..transport.seam import Delivery, Transport
from .tracing import Tally


class Executor:
    """One run of a schedule. Where it may, a round starts before the last has landed."""

    def __init__(
        self,
        arrangement: Arrangement,
        arrays: Sequence[Array],
        channel: Channel,
        worker: Worker,
        tally: Tally | None,
    ) -> None:
        schedule = arrangement.schedule
        self._arrangement, self._channel, self._worker = arrangement, channel, worker
        self._tally = tally
        self._buffers = worker.reserve(schedule, arrangement.mpi_sees_gpu)
        self._arrays = arrays
        if schedule.scratch:
            scratch = [worker.view(self._buffers.scratch, span) for span in schedule.scratch]
            together = [*arrays[: schedule.arrays], *scratch]
            self._arrays = PlainArrays(together) if type(arrays) is PlainArrays else together

    def run(self, first: int = 0) -> Steps[None]:
        """Run the rounds from number ``first`` on."""
        schedule, worker, arrays = self._arrangement.schedule, self._worker, self._arrays
        size, wire = schedule.round_bytes, self._buffers.wire
        halves = wire[:size], wire[size : 2 * size]
        under_way: tuple[Transport, Delivery] | None = None
        transport: Transport | None = None
        name, board = "", self._channel.board
        for number, now in enumerate(itertools.islice(schedule.rounds, first, None)):
            is_local = not (now.sends or now.receives or now.way.pattern)
            if under_way and (now.barrier or is_local or not under_way[0].overlaps):
                yield from self._land(*under_way)
                under_way = None
            if now.way.board and board:
                yield from carry_on_board(now, board, arrays)
                if self._tally:
                    self._tally.count(now)
                continue
            if is_local:
                for work in filter(None, (now.before, now.meanwhile, now.afterwards)):
                    worker.do(work, arrays, [(self._buffers.scratch, 0)])
                continue
            if now.way.transport != name:
                if transport:
                    yield from transport.finish()
                name = now.way.transport
                transport = self._arrangement.transport(name, self._channel, worker, arrays)
            assert transport is not None
            delivery = Delivery(now, halves[number % 2], [], [], [])
            transport.prepare(delivery)
            worker.do(now.before, arrays, delivery.outgoing)
            # Peers ignore streams: what they read must be complete, and what they overwrite read.
            if (fence := worker.fence()) is not None:
                while not fence.done:
                    if under_way:
                        self._channel.test_all(under_way[1].waiting[0])
                    yield NOTHING
            transport.start(delivery)
            if now.meanwhile:
                worker.do(now.meanwhile, arrays)
            if under_way:
                yield from self._land(*under_way)
            under_way = transport, delivery
        if under_way:
            yield from self._land(*under_way)
        if transport:
            yield from transport.finish()
        worker.release(self._buffers)

    def _land(self, transport: Transport, delivery: Delivery) -> Steps[None]:
        while not transport.landed(delivery):
            yield delivery.waiting
        self._worker.do(delivery.round.afterwards, self._arrays, delivery.incoming)
        transport.close(delivery)
        if self._tally:
            self._tally.count(delivery.round, delivery.shared_bytes)

"""The shared transport on GPUs: ranks of a node read each other's outboxes, through CUDA IPC.

A round is packed into one half of the room that the call has claimed. When that is done, each
reader gets a notice of where its message lies, and its kernel reads it straight into place or into
a reduction. The reader's receipt follows its next wait for the GPU, so a round costs one wait.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..device.seam import Array, Place, Worker
from ..plan.rounds.round import Message
from ..runtime.channel import Channel
from ..runtime.tasks import Steps
from ..runtime.watch import Waiting
from .gpu_outboxes import GpuOutboxes
from .messages import Messages
from .seam import Delivery, settle


class SharedGpu(Messages):
    """Messages to peers that are near go through the outbox, and others through MPI.

    Args:
        halves: Where the rounds are packed in the own outbox, in turn.
    """

    overlaps = False  # the GPU's own queue overlaps a round's unpacking with the next one's packing

    def __init__(
        self,
        channel: Channel,
        worker: Worker,
        arrays: Sequence[Array],
        outboxes: GpuOutboxes,
        halves: tuple[int, int],
    ) -> None:
        super().__init__(channel, worker, arrays)
        self._blocks, self._halves = outboxes.blocks, halves
        self._notices: dict[int, Array] = {}
        self._owed: list[int] = []
        """The peers whose outboxes this rank's GPU may still be reading."""
        self._expected: Waiting = [], []
        """The receipts for the last round."""

    def outgoing(self, delivery: Delivery, message: Message) -> tuple[Place, Any]:
        if message.peer not in delivery.round.way.near:
            return super().outgoing(delivery, message)
        delivery.shared_bytes += message.nbytes
        start = self._halves[0]
        return (self._blocks.own, start), np.array(start + message.offset, np.int64)

    def incoming(self, delivery: Delivery, message: Message) -> tuple[Place, Any]:
        if message.peer not in delivery.round.way.near:
            return super().incoming(delivery, message)
        delivery.shared_bytes += message.nbytes
        self._notices[message.peer] = np.empty((), np.int64)
        return None, self._notices[message.peer]

    def start(self, delivery: Delivery) -> None:
        # Both ends of a pair post in one order: a round's notice, its receipt, the next notice.
        earlier_requests, earlier_peers = self._exchange_receipts()
        super().start(delivery)
        requests, peers = delivery.waiting
        # The next round is packed where the last one was read, so this one lands only after that.
        delivery.waiting = [*requests, *earlier_requests], [*peers, *earlier_peers]
        self._halves = self._halves[::-1]

    def landed(self, delivery: Delivery) -> bool:
        if not super().landed(delivery):
            return False
        for number, message in enumerate(delivery.round.receives):
            if (notice := self._notices.pop(message.peer, None)) is not None:
                delivery.incoming[number] = self._blocks.peers[message.peer], int(notice)
                self._owed.append(message.peer)
        readers = [m.peer for m in delivery.round.sends if m.peer in delivery.round.way.near]
        self._expected = [self.channel.receive(bytearray(), peer) for peer in readers], readers
        return True

    def finish(self) -> Steps[None]:
        if self._owed:
            yield from settle(self.worker)
        yield from self.channel.wait(self._exchange_receipts())

    def _exchange_receipts(self) -> Waiting:
        """Send the receipts that are owed. The GPU must be known to have finished reading."""
        owed, (requests, readers) = self._owed, self._expected
        self._owed, self._expected = [], ([], [])
        return [*(self.channel.send(b"", peer) for peer in owed), *requests], [*owed, *readers]

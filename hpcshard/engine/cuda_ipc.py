"""CUDA IPC: the ranks of a node read each other's send buffers on the GPU.

A round is packed into one half of the room that the call has claimed. When that is done, each
reader is sent where its message lies, and its kernel reads it straight into place or into a
reduction. The reader acknowledges that after its next wait for the GPU, so a round costs one wait.
"""

from typing import Any

import numpy as np

from ..device.base import Array
from ..plan.rounds import Message
from ..runtime.group import Group
from ..runtime.tasks import Steps, Waiting
from .ipc_buffers import IpcBuffers
from .messages import Messages
from .transport import Exchange, Workspace, settle


class CudaIpc(Messages):
    """Messages to peers that are near go through the send buffer, and others through MPI.

    Args:
        halves: Where the rounds are packed in this rank's send buffer, in turn.
    """

    overlaps = False  # the GPU's own queue overlaps a round's unpacking with the next one's packing

    def __init__(
        self, group: Group, workspace: Workspace, buffers: IpcBuffers, halves: tuple[int, int]
    ) -> None:
        super().__init__(group, workspace)
        self._blocks, self._halves = buffers.blocks, halves
        self._owed: list[int] = []
        """The peers whose buffers this rank's GPU may still be reading."""
        self._expected: Waiting = [], []
        """The acknowledgements of the last round."""

    def place(self, exchange: Exchange, number: int, message: Message) -> tuple[Array, Any]:
        if message.peer not in exchange.round.choice.near:
            return super().place(exchange, number, message)
        if number >= len(exchange.round.sends):
            return None, np.empty((), np.int64)
        start = self._halves[0] + message.offset
        return self._blocks.own[start : start + message.nbytes], np.array(start, np.int64)

    def start(self, exchange: Exchange) -> None:
        # Both ends of a pair post in one order: an offset, its acknowledgement, the next offset.
        earlier_requests, earlier_peers = self._acknowledge()
        super().start(exchange)
        requests, peers = exchange.waiting
        # The next round is packed where the last one was read, so this one ends only after that.
        exchange.waiting = [*requests, *earlier_requests], [*peers, *earlier_peers]
        self._halves = self._halves[::-1]

    def test(self, exchange: Exchange) -> bool:
        if not super().test(exchange):
            return False
        now = exchange.round
        for number, message in enumerate(now.receives, start=len(now.sends)):
            if message.peer in now.choice.near:
                block, start = self._blocks.peers[message.peer], int(exchange.payloads[number])
                exchange.messages[number] = block[start : start + message.nbytes]
                self._owed.append(message.peer)
        readers = [message.peer for message in now.sends if message.peer in now.choice.near]
        self._expected = [self.group.receive(bytearray(), peer) for peer in readers], readers
        return True

    def finish(self) -> Steps[None]:
        if self._owed:
            yield from settle(self.workspace.worker)
        yield from self.group.wait(self._acknowledge())

    def _acknowledge(self) -> Waiting:
        """Send what is owed. The GPU must be known to have finished reading."""
        owed, (requests, readers) = self._owed, self._expected
        self._owed, self._expected = [], ([], [])
        return [*(self.group.send(b"", peer) for peer in owed), *requests], [*owed, *readers]

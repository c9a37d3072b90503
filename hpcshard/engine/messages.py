"""MPI's messages, which carry anything: an Isend and an Irecv for each, in batches."""

from typing import Any

from ..device.base import Array
from ..plan.batches import batches_of
from ..plan.rounds import Message
from ..plan.schedule import Rounds
from ..runtime.eager import eager_buffers_of
from ..runtime.segment import NO_DATA
from ..runtime.tasks import Steps
from .transport import Exchange, Transport, run_in_array


class Messages(Transport):
    """Sends a message from the array itself where it can, and else from the round's buffer."""

    def prepare(self, exchange: Exchange) -> None:
        now = exchange.round
        if now.prepared is None:
            runs = [run_in_array(m, self.workspace.buffers) for m in now.sends + now.receives]
            now.prepared = batches_of(now, self.group.rank), runs
        exchange.batches = now.prepared[0][::-1]
        for number, message in enumerate(now.sends + now.receives):
            packed, payload = self.place(exchange, number, message)
            exchange.messages.append(packed)
            exchange.payloads.append(payload)

    def place(self, exchange: Exchange, number: int, message: Message) -> tuple[Array, Any]:
        """Return where a message is packed, if it is, and what MPI is given for it."""
        if run := exchange.round.prepared[1][number]:
            in_array = self.bytes_of_array(run[0], run[1], run[1] + message.nbytes)
            if in_array is not None:
                return None, in_array
        packed = exchange.buffer[message.offset : message.offset + message.nbytes]
        assert len(packed) == message.nbytes
        return packed, packed

    def start(self, exchange: Exchange) -> None:
        # No message of the next round may overtake one that is not posted yet.
        self.overlaps = type(self).overlaps and len(exchange.batches) == 1
        self._post_a_batch(exchange)

    def test(self, exchange: Exchange) -> bool:
        while self.group.test_all(exchange.waiting[0]):
            exchange.batches.pop()
            if not exchange.batches:
                return True
            self._post_a_batch(exchange)
        return False

    def _post_a_batch(self, exchange: Exchange) -> None:
        """Receives come first, so that fewer messages arrive unexpected."""
        group, now, (receives, sends) = self.group, exchange.round, exchange.batches[-1]
        requests, peers = [], []
        for number in receives:
            peers.append(peer := now.receives[number].peer)
            requests.append(group.receive(exchange.payloads[len(now.sends) + number], peer))
        for number in sends:
            peers.append(peer := now.sends[number].peer)
            requests.append(group.send(exchange.payloads[number], peer))
        exchange.waiting = requests, peers


class EagerMessages(Transport):
    """Sends a small call's first round behind the call hashes, so that it synchronises once."""

    def carry_with_check(self, rounds: Rounds, call_hash: bytes) -> Steps[int | None]:
        """Return the flags of all ranks, or None if their hashes differ."""
        (now,), eager = rounds, eager_buffers_of(self.group)
        if now.prepared is None:
            # Messages that have one offset are the same bytes, and are packed once.
            buffers = {m.offset: k for k, m in reversed(list(enumerate(now.sends)))}
            sends = eager.sends({m.peer: (buffers[m.offset], m.nbytes) for m in now.sends})
            incoming = [eager.incoming[message.peer] for message in now.receives]
            now.prepared = sends, eager.outgoing[: len(now.sends)] + incoming
        sends, messages = now.prepared
        self.workspace.do(now.pack, messages)
        flags = yield from eager.exchange(call_hash, sends)
        if flags is not None and not flags & NO_DATA:
            self.workspace.do(now.local, ())
            self.workspace.do(now.unpack, messages)
        return flags

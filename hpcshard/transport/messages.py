"""The transport that carries anything: an Isend and an Irecv for each message."""

from typing import Any

from ..device.seam import Array, Place
from ..plan.rounds.round import Message
from .seam import Delivery, Transport, run_in_array


class Messages(Transport):
    """Sends a message from the array itself where it can, and else from the round's buffer."""

    def prepare(self, delivery: Delivery) -> None:
        for message in delivery.round.sends:
            place, payload = self.outgoing(delivery, message)
            delivery.outgoing.append(place)
            delivery.payloads.append(payload)

    def start(self, delivery: Delivery) -> None:
        channel = self.channel
        peers = [message.peer for message in delivery.round.sends]
        requests = list(map(channel.send, delivery.payloads, peers))
        for message in delivery.round.receives:
            place, room = self.incoming(delivery, message)
            delivery.incoming.append(place)
            peers.append(message.peer)
            requests.append(channel.receive(room, message.peer))
        delivery.waiting = requests, peers

    def outgoing(self, delivery: Delivery, message: Message) -> tuple[Place, Any]:
        """Return where to pack a message, and what MPI is to send."""
        own = self.exposed(delivery, message)
        return self.in_buffer(delivery, message) if own is None else (None, own)

    incoming = outgoing
    """Return where to unpack a message from, and what MPI is to receive into."""

    def in_buffer(self, delivery: Delivery, message: Message) -> tuple[Place, Array]:
        """Return a message's place in the round's buffer, and its bytes there."""
        stop = message.offset + message.nbytes
        assert stop <= len(delivery.buffer)
        return (delivery.buffer, 0), delivery.buffer[message.offset : stop]

    def exposed(self, delivery: Delivery, message: Message) -> Array | None:
        """Return the part of an array that a message is, if MPI can use it as it is."""
        if len(message.regions) == 1:
            array, index = message.regions[0]
            return self.worker.exposed(self.arrays[array][index])
        # Only rounds in step cut a box into runs, which may take several regions.
        run = run_in_array(message, self.arrays) if delivery.round.way.in_step else None
        return None if run is None else self.bytes_of_array(*run, run[1] + message.nbytes)

"""The transport that carries anything: an Isend and an Irecv for each message, in batches."""

from typing import Any

from ..device.seam import Array, Place
from ..plan.rounds.batches import batches_of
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
        now, rooms = delivery.round, []
        for message in now.receives:
            place, room = self.incoming(delivery, message)
            delivery.incoming.append(place)
            rooms.append(room)
        if now.prepared is None:
            now.prepared = batches_of(now, self.channel.rank)
        delivery.batches, delivery.rooms = now.prepared[::-1], rooms
        # No message of the next round may overtake one that is not posted yet.
        self.overlaps = type(self).overlaps and len(now.prepared) == 1
        self._post_a_batch(delivery)

    def landed(self, delivery: Delivery) -> bool:
        while self.batch_has_landed(delivery):
            delivery.batches.pop()
            if not delivery.batches:
                return True
            self._post_a_batch(delivery)
        return False

    def batch_has_landed(self, delivery: Delivery) -> bool:
        """Tell whether the messages that are posted, the last of ``batches``, are done."""
        done: bool = self.channel.test_all(delivery.waiting[0])
        return done

    def _post_a_batch(self, delivery: Delivery) -> None:
        """Receives come first, so that fewer messages arrive unexpected."""
        channel, now, (receives, sends) = self.channel, delivery.round, delivery.batches[-1]
        requests, peers = [], []
        for number in receives:
            peers.append(peer := now.receives[number].peer)
            requests.append(channel.receive(delivery.rooms[number], peer))
        for number in sends:
            peers.append(peer := now.sends[number].peer)
            requests.append(channel.send(delivery.payloads[number], peer))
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

"""The shared transport on the host: memory through which the ranks of a node hand over pieces.

A packed piece that goes through MPI is copied three times; through here, twice. The sender packs
into free slots of its own outbox, and sends a notice in place of the data. If too few are free it
sends the data as usual, so nobody ever waits for a slot.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..device.seam import Array, Place, Worker
from ..plan.rounds.round import Message
from ..runtime.channel import Channel
from ..runtime.job import Job
from .messages import Messages
from .seam import Delivery

SLOTS = 64
SLOT_BYTES = 64 << 10
"""Smaller messages gain nothing."""

_MOST_BYTES = 1 << 20
_HEADER = 4096  # one flag for each slot, set by its owner and cleared by its reader
_NOTICES = [bytes(slot) for slot in range(SLOTS)]  # the length of each is its first slot's number


class SharedHost(Messages):
    """Packs into the outbox what would else be packed into the round's buffer."""

    def __init__(
        self, channel: Channel, worker: Worker, arrays: Sequence[Array], outboxes: HostOutboxes
    ) -> None:
        super().__init__(channel, worker, arrays)
        self._outboxes = outboxes
        self._statuses: list[Any] = []
        self._borrowed: list[tuple[int, int, int]] = []

    def outgoing(self, delivery: Delivery, message: Message) -> tuple[Place, Any]:
        own = self.exposed(delivery, message)
        to_pack = own is None or self._outboxes.insisting
        if to_pack and (room := self._outboxes.take(message.peer, message.nbytes)):
            outbox, start, notice = room
            delivery.shared_bytes += message.nbytes
            return (outbox, start - message.offset), notice
        return self.in_buffer(delivery, message) if own is None else (None, own)

    def start(self, delivery: Delivery) -> None:
        if delivery.shared_bytes:
            self._outboxes.sync()
        super().start(delivery)

    def batch_has_landed(self, delivery: Delivery) -> bool:
        if not self.channel.test_all(delivery.waiting[0], self._statuses):
            return False
        for number, status in zip(delivery.batches[-1][0], self._statuses, strict=False):
            message = delivery.round.receives[number]
            if (length := status.count) < message.nbytes:
                outbox, start = self._outboxes.open(message.peer, length)
                delivery.incoming[number] = outbox, start - message.offset
                delivery.shared_bytes += message.nbytes
                self._borrowed.append((message.peer, length, message.nbytes))
        return True

    def close(self, delivery: Delivery) -> None:
        while self._borrowed:
            self._outboxes.give_back(*self._borrowed.pop())


class HostOutboxes:
    """The outboxes of all ranks of this node.

    Args:
        insisting: Whether to use them also where MPI would be as fast.
    """

    def __init__(self, job: Job, insisting: bool) -> None:
        self.insisting = insisting
        self._least_bytes = SLOTS if insisting else SLOT_BYTES  # a message is longer than a notice
        size = _HEADER + SLOTS * SLOT_BYTES
        self._window = job.mpi.Win.Allocate_shared(size, 1, comm=job.node)
        self._window.Lock_all(job.mpi.MODE_NOCHECK)
        self._lock = threading.Lock()
        self._flags: dict[int, memoryview] = {}
        self._slots: dict[int, Any] = {}
        for place, rank in enumerate(job.ranks_of(job.node)):
            memory = np.frombuffer(self._window.Shared_query(place)[0], np.uint8, size)
            self._flags[rank] = memory.data[:SLOTS]
            self._slots[rank] = memory[_HEADER:]
        self._own_flags, self._own_slots = self._flags[job.rank], self._slots[job.rank]
        self._own_flags[:] = bytes(SLOTS)
        self.sync = self._window.Sync
        """Orders this rank's reads and writes of the slots against its notices and flags."""

    def take(self, peer: int, nbytes: int) -> tuple[Any, int, bytes] | None:
        """Claim room for a message; return the outbox, the place in it and the notice, or None."""
        if not self._least_bytes <= nbytes <= _MOST_BYTES or peer not in self._slots:
            return None
        count = -(-nbytes // SLOT_BYTES)
        with self._lock:
            first = self._own_flags.tobytes().find(bytes(count))
            if first < 0:
                return None
            self._own_flags[first : first + count] = b"\1" * count
        self.sync()
        return self._own_slots, first * SLOT_BYTES, _NOTICES[first]

    def open(self, peer: int, first: int) -> tuple[Any, int]:
        """Return the outbox, and the place in it, that a peer's notice points to."""
        self.sync()
        return self._slots[peer], first * SLOT_BYTES

    def give_back(self, peer: int, first: int, nbytes: int) -> None:
        """Let a peer use a message's slots again."""
        self.sync()
        count = -(-nbytes // SLOT_BYTES)
        self._flags[peer][first : first + count] = bytes(count)

    def close(self) -> None:
        """Free the shared memory. Collective over the node."""
        self._window.Unlock_all()
        self._window.Free()


def open_outboxes(job: Job, insisting: bool) -> HostOutboxes | None:
    """Make the node's outboxes, if all its ranks can. Collective over the node."""
    try:  # touching shared memory that a small /dev/shm cannot back would kill the process
        room = os.statvfs("/dev/shm")
        fits = room.f_bavail * room.f_frsize > 4 * job.node.size * SLOTS * SLOT_BYTES
    except OSError:
        fits = False
    if job.node.size > 1 and job.node.allreduce(fits, job.mpi.LAND):
        with contextlib.suppress(job.mpi.Exception):  # an MPI set up without shared windows
            return HostOutboxes(job, insisting)
    return None

"""Shared memory through which the ranks of one node hand each other packed pieces.

A packed piece that goes through MPI is copied three times; through here, twice. The sender packs
into a free slot of its own outbox, and sends a notice in place of the data. If no slot is free it
sends the data as usual, so nobody ever waits for a slot.
"""

from __future__ import annotations

import os
import threading
from typing import Any

import numpy as np

from . import environment
from .world import World, after_start

SLOTS = 4
SLOT_BYTES = 1 << 20
LEAST_BYTES = 64 << 10
"""Smaller messages gain nothing. A notice, whose length is its slot's number, is smaller still."""

_HEADER = 4096  # one flag for each slot, set by its owner and cleared by its reader
_NOTICES = [bytes(slot) for slot in range(SLOTS)]

current: Outboxes | None = None


class Outboxes:
    """The outboxes of all ranks of this node."""

    def __init__(self, job: World) -> None:
        size = _HEADER + SLOTS * SLOT_BYTES
        self._window = job.mpi.Win.Allocate_shared(size, 1, comm=job.node)
        self._window.Lock_all(job.mpi.MODE_NOCHECK)
        self._lock = threading.Lock()
        self._flags: dict[int, memoryview] = {}
        self._slots: dict[int, list[Any]] = {}
        for place, rank in enumerate(job.ranks_of(job.node)):
            memory = np.frombuffer(self._window.Shared_query(place)[0], np.uint8, size)
            self._flags[rank] = memory.data[:SLOTS]
            self._slots[rank] = list(memory[_HEADER:].reshape(SLOTS, SLOT_BYTES))
        self._own_flags, self._own_slots = self._flags[job.rank], self._slots[job.rank]
        self._own_flags[:] = bytes(SLOTS)
        self.sync = self._window.Sync
        """Orders this rank's reads and writes of the slots against its notices and flags."""

    def may_carry(self, peer: int, nbytes: int) -> bool:
        """Tell, in the same way at both ends, whether a message might come as a notice."""
        return LEAST_BYTES <= nbytes <= SLOT_BYTES and peer in self._slots

    def take(self) -> tuple[Any, bytes] | None:
        """Claim a slot; return its memory and its notice, or None if all are in use."""
        with self._lock:
            slot = self._own_flags.tobytes().find(0)
            if slot < 0:
                return None
            self._own_flags[slot] = 1
        self.sync()
        return self._own_slots[slot], _NOTICES[slot]

    def open(self, peer: int, slot: int) -> Any:
        """Return the memory that a peer's notice points to."""
        self.sync()
        return self._slots[peer][slot]

    def give_back(self, peer: int, slot: int) -> None:
        """Let a peer use its slot again."""
        self.sync()
        self._flags[peer][slot] = 0


def close() -> None:
    """Free the shared memory. Collective over all ranks."""
    global current
    if current is not None:
        window, current = current._window, None
        window.Unlock_all()
        window.Free()


def _open(job: World) -> None:
    global current
    try:  # touching shared memory that a small /dev/shm cannot back would kill the process
        room = os.statvfs("/dev/shm")
        fits = room.f_bavail * room.f_frsize > 4 * job.node.size * SLOTS * SLOT_BYTES
    except OSError:
        fits = False
    wanted = fits and environment.flag("HPCSHARD_SHARED_MEMORY") is not False
    if job.node.size > 1 and job.node.allreduce(wanted, job.mpi.LAND):
        try:
            current = Outboxes(job)
        except job.mpi.Exception:  # an MPI that is set up without shared windows
            current = None


after_start.append(_open)

"""Boards: memory in which the ranks of a group on one node meet, in one step whatever their number.

A board has two sides, which meetings use in turn. Before a meeting the ranks write on its side,
and after it they read. Whoever comes to write on a side again has been to a meeting in between, so
all have finished reading it.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..watch import Waiting

STAMP_BYTES = 16
"""What each rank shows at a check: a digest, and one byte of flags."""

ROOM = 512 << 10
"""The bytes of data for each rank on a side. More would not stay in the cache."""

PITCH = ROOM + 320
"""From one rank's room to the next. An odd number of cache lines spreads them over the cache."""

_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC
_MARKS = 255
_LOOKS = range(24)  # together they take about as long as a turn of the engine's loop


class Board:
    """One rank's view of a board, at a ``position`` among the ``members``."""

    def __init__(self, memory: mmap.mmap, members: Sequence[int], position: int) -> None:
        count = len(members)
        self.side = 0
        """The side of the next meeting."""
        self.sides = tuple(np.frombuffer(memory, np.uint8, offset=_head(count)).reshape(2, -1))
        """The rooms of all ranks, end to end, on each side."""
        self._memory, self._members, self._position, self._count = memory, members, position, count
        starts = 0, _head(count) // 2
        self._stamps = [slice(at, at + count * STAMP_BYTES) for at in starts]
        own = [at + position * STAMP_BYTES for at in starts]
        self._own_stamps = [slice(at, at + STAMP_BYTES) for at in own]
        self._marks = [slice(part.stop, part.stop + count) for part in self._stamps]
        self._all_marked = [bytes([1 + mark]) * count for mark in range(_MARKS)]
        self._meetings = 0
        self._watched, self._complete = self._marks[0], bytes(count)
        self._arrivals = [_Arrival(self, place) for place in range(count)]
        # Giving up a lock and taking it again is a memory barrier, and one that keeps the GIL.
        self._barrier = threading.Lock()
        self._barrier.acquire()

    def arrive(self, stamp: bytes = b"") -> Waiting:
        """Come to the next meeting, with all that this rank has written on its side."""
        side, memory = self.side, self._memory
        if stamp:
            memory[self._own_stamps[side]] = stamp
        self._watched = self._marks[side]
        self._complete = self._all_marked[self._meetings % _MARKS]
        self._meetings += 1
        self.side = 1 - side
        self._barrier.release()
        self._barrier.acquire()
        memory[self._watched.start + self._position] = self._complete[0]
        return self._arrivals, self._members

    def all_have_arrived(self) -> bool:
        """Tell whether the meeting is complete, or is within microseconds. Then read its side."""
        memory, watched, complete = self._memory, self._watched, self._complete
        for _ in _LOOKS:
            if memory[watched] == complete:
                self._barrier.release()
                self._barrier.acquire()
                return True
        return False

    def has_arrived(self, position: int) -> bool:
        """Tell whether one rank has come to the meeting."""
        return self._memory[self._watched][position] == self._complete[0]

    def stamps_other_than(self, stamp: bytes) -> Sequence[bytes]:
        """List the stamps at the last meeting that differ from this one, once each."""
        shown = self._memory[self._stamps[1 - self.side]]
        if shown == stamp * self._count:
            return ()
        return list(set(np.frombuffer(shown, f"V{STAMP_BYTES}").tolist()) - {stamp})


class _Arrival:
    """Looks like an MPI request, to those who ask for whom a call is waiting."""

    def __init__(self, board: Any, position: int) -> None:
        self._board, self._position = board, position

    def Get_status(self) -> bool:
        return bool(self._board.has_arrived(self._position))


def create_memory(token: int, count: int) -> int:
    """Make the memory of a board for so many ranks, and return its descriptor.

    It has no name in any file system, so it goes with its last process, however that ends.
    """
    # conda-forge's Pythons lack os.memfd_create, since they are built for older C libraries.
    descriptor: int = ctypes.CDLL(None).memfd_create(_name(token).encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError("memfd_create failed")
    try:
        os.ftruncate(descriptor, _head(count) + 2 * count * PITCH)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def map_memory(process: int, descriptor: int, token: int) -> mmap.mmap:
    """Map what `create_memory` has made in a process of this node."""
    path = f"/proc/{process}/fd/{descriptor}"
    if _name(token) not in os.readlink(path):  # in another container the number is someone else's
        raise FileNotFoundError(path)
    with open(path, "r+b") as file:
        return mmap.mmap(file.fileno(), 0)


def _name(token: int) -> str:
    return f"hpcshard-{token:016x}"


def _head(count: int) -> int:
    """Return the size of the stamps and marks of both sides, each in pages of its own."""
    return 2 * -(-count * (STAMP_BYTES + 1) // mmap.PAGESIZE) * mmap.PAGESIZE

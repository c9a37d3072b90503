"""Messages that are matched by a name of any length, for groups that have no tag of their own.

All of them share one tag, and each follows a header with its group's name and its length. A rank
reads a peer's headers while it expects something from that peer. A message that nobody has asked
for yet is put aside, so that it never holds up those behind it.
"""

from __future__ import annotations

import struct
import threading
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_HEADER = struct.Struct("16sq")


class NamedMessages:
    """Has the ``Isend`` and ``Irecv`` of a communicator, with a group's name for the tag."""

    def __init__(self, mpi: Any, comm: Intracomm) -> None:
        self.mpi, self.comm = mpi, comm
        self.lock = threading.RLock()
        self._inboxes: dict[int, _Inbox] = {}

    def Isend(self, message: tuple[Any, Any], peer: int, name: bytes) -> _Request:
        """Start sending a pair of a buffer and a datatype."""
        header = _HEADER.pack(name, self.mpi.buffer(message[0]).nbytes)
        with self.lock:  # no other thread's header may come between the two
            return _Request(self, [self.comm.Isend(part, peer) for part in (header, message)])

    def Irecv(self, message: tuple[Any, Any], peer: int, name: bytes) -> _Request:
        """Start receiving into a pair of a buffer and a datatype."""
        with self.lock:
            if peer not in self._inboxes:
                self._inboxes[peer] = _Inbox(self, peer)
            return self._inboxes[peer].expect(name, message)

    def test_all(self, requests: Sequence[Any], statuses: list[Any] | None = None) -> bool:
        """Do as ``Request.Testall``, for MPI's requests too. A status has only a count."""
        done = [request.Test() for request in requests]
        if statuses is not None:
            statuses[:] = requests
        return all(done)


class _Request:
    """MPI's requests for one message; for a receive, None until its header has come."""

    def __init__(self, messages: NamedMessages, parts: list[Any] | None, count: int = 0) -> None:
        self._messages, self.parts, self.count = messages, parts, count
        self.inbox: _Inbox | None = None
        self.target: Any = None
        self.aside: bytearray | None = None
        """Where the message arrives, if it was there before its receive."""

    def Test(self) -> bool:
        mpi = self._messages.mpi
        with self._messages.lock:
            if self.inbox is not None:
                self.inbox.read_headers()
            if self.parts is None or not mpi.Request.Testall(self.parts):
                return False
            if self.aside is not None:  # MPI can copy into a GPU's memory too
                comm = self._messages.comm
                comm.Sendrecv(self.aside, comm.rank, 0, self.target, comm.rank, 0)
            self.aside = self.target = None
        return True

    Get_status = Test


class _Inbox:
    """One peer's messages that have no receive yet, and the receives that have no message."""

    def __init__(self, messages: NamedMessages, peer: int) -> None:
        self._messages, self._peer = messages, peer
        self._header = bytearray(_HEADER.size)
        self._next_header: Any = None
        self._early: dict[bytes, deque[_Request]] = {}
        self._expected: dict[bytes, deque[_Request]] = {}

    def expect(self, name: bytes, target: Any) -> _Request:
        request = _take(self._early, name)
        if request is None:
            request = _Request(self._messages, None)
            self._expected.setdefault(name, deque()).append(request)
        request.inbox, request.target = self, target
        self.read_headers()
        return request

    def read_headers(self) -> None:
        comm = self._messages.comm
        while self._expected:
            if self._next_header is None:
                self._next_header = comm.Irecv(self._header, self._peer, 0)
            if not self._next_header.Test():
                return
            self._next_header = None
            name, count = _HEADER.unpack(self._header)
            if request := _take(self._expected, name):
                request.parts, request.count = [comm.Irecv(request.target, self._peer, 0)], count
            else:
                aside = bytearray(count)
                request = _Request(self._messages, [comm.Irecv(aside, self._peer, 0)], count)
                request.aside = aside
                self._early.setdefault(name, deque()).append(request)


def _take(queues: dict[bytes, deque[_Request]], name: bytes) -> _Request | None:
    if name not in queues:
        return None
    request = queues[name].popleft()
    if not queues[name]:
        del queues[name]
    return request

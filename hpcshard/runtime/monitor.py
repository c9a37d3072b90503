"""Telling a slow rank from one that will never come.

A rank that has waited a while asks its peers, once, to tell it when they exit. A peer reads such
questions only on its way out, so a healthy job pays nothing for them.
"""

from __future__ import annotations

import time
from collections.abc import Container, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .process.abort import abort
from .ranks import name_ranks, to_runs

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

QueueName = tuple[int, ...]
"""Names a queue of tasks. It starts with three numbers that both ends know."""

Waiting = tuple[Sequence[Any], Sequence[int]]
"""MPI requests that are under way, and the peer of each."""

NOTHING: Waiting = (), ()
"""What a call yields while it waits for no other rank."""

_ASK, _GONE = 1, 2  # tags
_PATIENCE = 1.0  # seconds before asking, and for the last messages of an exited peer to arrive


class InCollective(NamedTuple):
    """A wait for one of MPI's collectives, which all peers are known to have begun.

    A rank exits only after its tasks, so a peer that has exited has done its part.
    """

    requests: Sequence[Any]
    peers: Sequence[int]


class PeerMonitor:
    """This rank's questions about exits, and its answers, on a communicator of their own."""

    def __init__(self, comm: Intracomm, timeout: float | None) -> None:
        self.comm, self._timeout = comm, timeout
        self.forked = False
        """Whether this process is only a forked child of the rank."""
        self._asked: set[tuple[int, QueueName]] = set()
        self._gone: dict[tuple[int, QueueName], float] = {}
        self._questions: list[tuple[int, QueueName]] = []
        self._notices: list[Any] = []  # requests, which keep their buffers alive

    def refuse_in_child(self) -> None:
        """Keep a forked child from sending and receiving in its parent's name."""
        if self.forked:
            raise RuntimeError(
                "a forked child of a rank cannot make communicating calls or wait for them; "
                "make the call in the rank itself, and hand the child plain arrays"
            )

    def keep_mpi_going(self) -> None:
        """Let MPI work on whatever is under way, the user's own messages too."""
        self.comm.Iprobe(tag=_GONE)

    def look_into(
        self, name: str, queue_name: QueueName, waiting: Waiting, seconds: float, *, timed: bool
    ) -> None:
        """Abort if a call, stuck for so many seconds, waits for an exited rank or has timed out."""
        limit = self._timeout if timed else None
        if seconds < min(_PATIENCE, limit or _PATIENCE):
            return
        if isinstance(waiting, InCollective):
            peers = set(waiting.peers)
        else:
            pairs = zip(*waiting, strict=True)
            peers = {peer for request, peer in pairs if not request.Get_status()}
            self._abort_if_gone(name, queue_name, peers)
        if peers and limit and seconds > limit:
            abort(
                f"{name} has waited HPCSHARD_TIMEOUT={limit:g} s for {name_ranks(to_runs(peers))}; "
                "a rank skipped the call, or disagrees on who takes part"
            )

    def answer_on_exit(self, busy: Container[QueueName]) -> None:
        """Tell those who asked that this rank has exited, but not for queues it still serves."""
        self._read(_GONE)
        questions = self._questions + self._read(_ASK)
        for peer, queue_name in questions:
            if queue_name not in busy:
                self._post(_GONE, peer, queue_name)
        self._questions = [
            (peer, queue_name) for peer, queue_name in questions if queue_name in busy
        ]
        self._notices = [request for request in self._notices if not request.Test()]

    def _abort_if_gone(self, name: str, queue_name: QueueName, peers: set[int]) -> None:
        now = time.monotonic()
        for notice in self._read(_GONE):
            self._gone[notice] = now
        for peer in peers:
            if now - self._gone.get((peer, queue_name), now) > _PATIENCE:
                abort(f"{name} waits for rank {peer}, which has exited")
            if (peer, queue_name) not in self._asked:
                self._asked.add((peer, queue_name))
                self._post(_ASK, peer, queue_name)

    def _post(self, tag: int, peer: int, queue_name: QueueName) -> None:
        notice = np.array([self.comm.rank, *queue_name], np.int64)
        self._notices.append(self.comm.Isend(notice, peer, tag))

    def _read(self, tag: int) -> list[tuple[int, QueueName]]:
        found: list[tuple[int, QueueName]] = []
        notice = np.empty(4, np.int64)
        while (message := self.comm.Improbe(tag=tag)) is not None:
            message.Recv(notice)
            peer, *queue_name = notice.tolist()
            found.append((peer, tuple(queue_name)))
        return found

"""Channels: ordered streams of messages among a set of ranks, with no communicator of their own.

Making a communicator blocks, and MPI has few of them. So channels share one, and each is known by
a digest of its members. Calls on a channel run one after another, and the first opens it.
"""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from .job import current_job
from .links.board import Board
from .links.opening import MOST_BOARDS, Link
from .process.abort import abort_if_others_wait
from .tasks import Steps, Task
from .watch import Line, Waiting

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

T = TypeVar("T")

SAVES = -1
"""The lane of asynchronous saves. Those from 0 up are the users' tags."""


class Channel:
    """One rank's end of a channel.

    Args:
        key: Tells the channel from all others, also after this object has been dropped.
        tag: Of MPI; or while ``comm`` is the job's envelopes, the channel's digest.
        most_boards: It gets a board only if no member has so many yet.
    """

    def __init__(
        self,
        members: NDArray[np.int64],
        line: Line,
        key: Hashable,
        comm: Any,
        tag: int | bytes,
        most_boards: int = 0,
    ) -> None:
        job = self._job = current_job()
        self.members = members
        self.size = len(members)
        self.rank = job.rank
        self.position = int(np.searchsorted(members, job.rank))
        self.included = self.position < self.size and members[self.position] == job.rank
        self.line, self.key, self.tag, self.engine = line, key, tag, job.engine
        self.comm = self.incoming = comm
        """Where messages leave and arrive. These differ only between send and recv."""
        self.places: dict[int, int] = {}
        """The ranks of the job in ``comm``, where they differ."""
        self.byte = job.mpi.BYTE
        self.test_all = comm.test_all if comm is job.envelopes else job.mpi.Request.Testall
        self.board: Board | None = None
        self.mailbox: Any = None  # the agreement check's buffers, made on first use
        self._most_boards = most_boards
        self.is_open = comm is not job.envelopes and not most_boards

    @property
    def creation_tag(self) -> int:
        """The tag under which its members make communicators."""
        return self.tag if isinstance(self.tag, int) else 0

    def start(self, name: str, steps: Steps[T]) -> Task[T]:
        """Start a call on this channel, after those started before it."""
        return self.engine.start(name, self.line, steps if self.is_open else self._opening(steps))

    def run(self, name: str, steps: Steps[T]) -> T:
        """Start a call and wait for it."""
        return self.engine.run(name, self.line, steps if self.is_open else self._opening(steps))

    def call(self, name: str, steps: Steps[T], async_op: bool) -> T | Task[T]:
        """Start a call, and wait for it unless ``async_op``."""
        return self.start(name, steps) if async_op else self.run(name, steps)

    def send(self, buffer: Any, peer: int) -> Any:
        """Start sending the bytes of a contiguous buffer."""
        return self.comm.Isend((buffer, self.byte), self.places.get(peer, peer), self.tag)

    def receive(self, buffer: Any, peer: int) -> Any:
        """Start receiving at most as many bytes as a contiguous buffer holds."""
        return self.incoming.Irecv((buffer, self.byte), self.places.get(peer, peer), self.tag)

    def wait(self, waiting: Waiting) -> Steps[None]:
        """Yield until the requests are done."""
        while not self.test_all(waiting[0]):
            yield waiting

    def partners(self) -> Iterator[tuple[int, int]]:
        """Yield whom to tell and whom to hear. After step k a rank has heard of 2**k others."""
        for step in range((self.size - 1).bit_length()):
            ahead, behind = (self.position + (1 << step)) % self.size, self.position - (1 << step)
            yield int(self.members[ahead]), int(self.members[behind])

    def adopt(self, link: Link) -> None:
        """Go on as the members have agreed."""
        if link.tag is not None:
            self.comm = self.incoming = self._job.groups
            self.tag, self.test_all = link.tag, self._job.mpi.Request.Testall
        self.board, self.is_open = link.board, True

    def _opening(self, steps: Steps[T]) -> Steps[T]:
        if not self.is_open:  # an earlier task may have opened it since
            links, nodes, name = self._job.links, self._job.nodes, self.tag
            tag = board = None
            try:
                if isinstance(name, bytes):
                    tag = yield from links.agree_on_tag(self, name)
                on_one_node = nodes is None or not np.ptp(nodes[self.members])
                if links.with_boards and self._most_boards and self.size > 1 and on_one_node:
                    board = yield from links.agree_on_board(self, self._most_boards)
                self.adopt(link := Link(tag, board))
                if isinstance(name, bytes):
                    links.by_name[name] = link
            except (Exception, KeyboardInterrupt, SystemExit) as error:
                # Peers would take the messages of a second opening for the rest of this one.
                abort_if_others_wait("the first call on a group broke off", error)
                raise
        return (yield from steps)


def channel_among(ranks: ArrayLike, lane: int = 0) -> Channel:
    """Return a channel of a set of ranks, which need not include this one. Each lane is another."""
    job = current_job()
    members = np.unique(np.asarray(ranks, np.int64))
    check_in_job(int(members[-1]))
    name = xxhash.xxh3_128_digest(members.tobytes() + f" {lane}".encode())
    with job.channels_lock:
        channel = job.channels.get(name)
        if channel is None:
            line = -1, int.from_bytes(name[:8], signed=True), int.from_bytes(name[8:], signed=True)
            # A program may use any number of lanes, so they leave boards for the plain groups.
            most_boards = {0: MOST_BOARDS, SAVES: 0}.get(lane, MOST_BOARDS // 2)
            channel = Channel(members, line, name, job.envelopes, name, most_boards)
            if link := job.links.by_name.get(name):
                channel.adopt(link)
            job.channels[name] = channel
    return channel


def channel_like(comm: Intracomm, ranks: Sequence[int]) -> Channel:
    """Make a channel on a duplicate of a user's communicator. Collective over it, without blocking.

    As in MPI, calls on two communicators need no common order, even among the same ranks.
    """
    current_job().watch.refuse_in_child()
    job, among, (duplicate, request) = current_job(), channel_among(ranks), comm.Idup()
    line = *among.line, next(job.serial_numbers)
    channel = Channel(among.members, line, line, duplicate, 0, MOST_BOARDS // 2)
    channel.places = {rank: place for place, rank in enumerate(ranks)}
    duplicated = channel.wait(([request], [ranks[0]]))
    job.engine.start("the first call on a communicator", line, duplicated)
    return channel


def channel_with(peer: int, tag: int, *, sending: bool) -> Channel:
    """Return the channel of ``send`` or ``recv``, on which arrays go one way and replies back."""
    job = current_job()
    if tag > job.max_tag:
        raise ValueError(f"this MPI has tags up to {job.max_tag}, but tag is {tag}")
    # A rank's receive from itself must not queue behind the send that waits for it.
    line = (job.rank, peer, tag) if sending else (-2 if peer == job.rank else peer, job.rank, tag)
    outgoing, incoming = (job.pairs, job.replies) if sending else (job.replies, job.pairs)
    channel = Channel(np.unique([job.rank, peer]), line, line, outgoing, tag)
    channel.incoming = incoming
    return channel


def check_in_job(rank: int) -> None:
    """Refuse a mesh whose highest rank this job does not have."""
    size = current_job().size
    if rank >= size:
        launcher = "srun" if "SLURM_JOB_ID" in os.environ else "mpiexec"
        raise ValueError(
            f"the mesh includes rank {rank}, but this job has only {size} rank{'s' * (size > 1)}; "
            f"use a smaller mesh, or start with {launcher} -n {rank + 1}"
        )

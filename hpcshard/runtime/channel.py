"""Channels: ordered streams of messages among a set of ranks, with no communicator of their own.

Making a communicator blocks, and MPI has few of them. A channel costs nothing: it is a tag, hashed
from its members, on one private communicator. Calls on a tag run one after another.
"""

from __future__ import annotations

import os
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from .job import current_job
from .tasks import Engine, Steps, Task
from .watch import Line, Waiting

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

T = TypeVar("T")


class Channel:
    """One rank's end of a channel."""

    def __init__(
        self, members: NDArray[np.int64], comm: Intracomm, line: Line, engine: Engine, key: Hashable
    ) -> None:
        job = current_job()
        self.members = members
        self.size = len(members)
        self.rank = job.rank
        self.position = int(np.searchsorted(members, job.rank))
        self.included = self.position < self.size and members[self.position] == job.rank
        self.line, self.tag, self.engine = line, line[2], engine
        self.key = key
        """Tells the channel from all others, also after this object has been dropped."""
        self.comm = self.incoming = comm
        """Where messages leave and arrive. These differ only between send and recv."""
        self.places: dict[int, int] = {}
        """The ranks of the job in ``comm``, where they differ."""
        self.byte = job.mpi.BYTE
        self.test_all = job.mpi.Request.Testall
        self.mailbox: Any = None  # the agreement check's buffers, made on first use

    def start(self, name: str, steps: Steps[T]) -> Task[T]:
        """Start a call on this channel, after those started before it."""
        return self.engine.start(name, self.line, steps)

    def run(self, name: str, steps: Steps[T]) -> T:
        """Start a call and wait for it."""
        return self.engine.run(name, self.line, steps)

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


def channel_among(ranks: ArrayLike, background: Engine | None = None) -> Channel:
    """Return the channel of a set of ranks, which need not include this one.

    With the engine of a background save, it is a second channel among the same ranks.
    """
    job = current_job()
    members = np.unique(np.asarray(ranks, np.int64))
    check_in_job(int(members[-1]))
    key = xxhash.xxh3_128_digest(members.tobytes())
    tag = int.from_bytes(key) % (job.max_tag // 2) * 2
    if background:
        return Channel(members, job.groups, (-1, -1, tag + 1), background, (key, "background"))
    channel = job.channels.get(key)
    if channel is None:
        channel = job.channels[key] = Channel(members, job.groups, (-1, -1, tag), job.engine, key)
    return channel


def channel_like(comm: Intracomm, ranks: Sequence[int]) -> Channel:
    """Make a channel on a duplicate of a user's communicator. Collective over it, without blocking.

    As in MPI, calls on two communicators need no common order, even among the same ranks.
    """
    current_job().watch.refuse_in_child()
    job, among, (duplicate, request) = current_job(), channel_among(ranks), comm.Idup()
    line = *among.line, next(job.serial_numbers)
    channel = Channel(among.members, duplicate, line, job.engine, line)
    channel.places = {rank: place for place, rank in enumerate(ranks)}
    channel.start("the first call on a communicator", channel.wait(([request], [ranks[0]])))
    return channel


def channel_with(peer: int, tag: int, *, sending: bool) -> Channel:
    """Return the channel of ``send`` or ``recv``, on which arrays go one way and replies back."""
    job = current_job()
    if tag > job.max_tag:
        raise ValueError(f"this MPI has tags up to {job.max_tag}, but tag is {tag}")
    # A rank's receive from itself must not queue behind the send that waits for it.
    line = (job.rank, peer, tag) if sending else (-2 if peer == job.rank else peer, job.rank, tag)
    outgoing, incoming = (job.pairs, job.replies) if sending else (job.replies, job.pairs)
    channel = Channel(np.unique([job.rank, peer]), outgoing, line, job.engine, line)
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

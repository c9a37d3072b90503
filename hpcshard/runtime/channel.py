"""Channels: ordered streams of messages among a set of ranks, with no communicator of their own.

Making a communicator blocks, and MPI has few of them. A channel costs nothing: it is a tag, hashed
from its members, on one private communicator. Calls on a tag run one after another.
"""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from .tasks import Engine, Steps, Task, foreground
from .watch import Line, Waiting
from .world import world

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

T = TypeVar("T")

_channels: weakref.WeakValueDictionary[bytes, Channel] = weakref.WeakValueDictionary()
_duplicates = itertools.count()


class Channel:
    """One rank's end of a channel."""

    def __init__(
        self, members: NDArray[np.int64], comm: Intracomm, line: Line, engine: Engine
    ) -> None:
        job = world()
        self.members = members
        self.size = len(members)
        self.rank = job.rank
        self.position = int(np.searchsorted(members, job.rank))
        self.included = self.position < self.size and members[self.position] == job.rank
        self.comm, self.line, self.tag, self.engine = comm, line, line[2], engine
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
        return self.comm.Irecv((buffer, self.byte), self.places.get(peer, peer), self.tag)

    def wait(self, waiting: Waiting) -> Steps[None]:
        """Yield until the requests are done."""
        while not self.test_all(waiting[0]):
            yield waiting


def channel_among(ranks: ArrayLike, engine: Engine = foreground) -> Channel:
    """Return the channel of a set of ranks, which need not include this one."""
    job = world()
    members = np.unique(np.asarray(ranks, np.int64))
    check_in_job(int(members[-1]))
    key = xxhash.xxh3_128_digest(members.tobytes())
    channel = None if engine.background else _channels.get(key)
    if channel is None:
        tag = int.from_bytes(key) % (job.max_tag // 2) * 2 + engine.background
        channel = Channel(members, job.groups, (-1, -1, tag), engine)
        if not engine.background:
            _channels[key] = channel
    return channel


def channel_like(comm: Intracomm, ranks: Sequence[int]) -> Channel:
    """Make a channel on a duplicate of a user's communicator. Collective over it, without blocking.

    As in MPI, calls on two communicators need no common order, even among the same ranks.
    """
    among, (duplicate, request) = channel_among(ranks), comm.Idup()
    channel = Channel(among.members, duplicate, (*among.line, next(_duplicates)), foreground)
    channel.places = {rank: place for place, rank in enumerate(ranks)}
    channel.start("the first call on a communicator", channel.wait(([request], [ranks[0]])))
    return channel


def channel_with(peer: int, tag: int, *, sending: bool) -> Channel:
    """Return the one-way channel of ``send`` or ``recv``. Its only member is the peer."""
    job = world()
    if tag > job.max_tag:
        raise ValueError(f"this MPI has tags up to {job.max_tag}, but tag is {tag}")
    # A rank's receive from itself must not queue behind the send that waits for it.
    line = (job.rank, peer, tag) if sending else (-2 if peer == job.rank else peer, job.rank, tag)
    return Channel(np.array([peer], np.int64), job.pairs, line, foreground)


def check_in_job(rank: int) -> None:
    """Refuse a mesh whose highest rank this job does not have."""
    size = world().size
    if rank >= size:
        launch = "srun" if "SLURM_JOB_ID" in os.environ else "mpiexec"
        raise ValueError(
            f"the mesh includes rank {rank}, but this job has only {size} rank{'s' * (size > 1)}; "
            f"use a smaller mesh, or start with {launch} -n {rank + 1}"
        )

"""Groups: a set of ranks with their tag, their shared memory and their queue of tasks.

Making a communicator blocks, and MPI has few of them. So groups share one, and each is known by
a hash of its members. Calls on a group run one after another, and the first opens it.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from .cache import CACHE
from .job import current_job
from .opening import MOST_SEGMENTS, Opened
from .process.abort import aborting
from .scheduler import QueueName
from .segment import Segment
from .tasks import Steps, Task, Waiting

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

T = TypeVar("T")

SAVES = -1
"""The user tag of asynchronous saves. Those from 0 up are the users' own."""

_COMMUNICATORS = -2  # the user tag after which the groups of communicators are named
_TAGS_WITH_SEGMENTS = 16  # of send and recv, where a program may use a new tag for each message


class Group:
    """One rank's view of a group.

    Args:
        members: Ranks of the job, sorted.
        key: Tells the group from all others, also after this object has been dropped.
        tag: MPI's; or while ``comm`` is the job's named messages, the hash of the members.
        most_segments: It gets shared memory only if no member has so many segments yet.
    """

    def __init__(
        self,
        members: NDArray[np.int64],
        queue_name: QueueName,
        key: Hashable,
        comm: Any,
        tag: int | bytes,
        most_segments: int,
    ) -> None:
        job = self._job = current_job()
        self.members, self.size, self.rank = members, len(members), job.rank
        self.position = int(np.searchsorted(members, job.rank))
        self.included = self.position < self.size and members[self.position] == job.rank
        self.queue_name, self.key, self.tag, self.scheduler = queue_name, key, tag, job.scheduler
        self.comm = self.incoming = comm
        """Where messages leave and arrive. These differ only between send and recv."""
        self.byte = job.mpi.BYTE
        self.test_all = comm.test_all if comm is job.named_messages else job.mpi.Request.Testall
        self.has_segments = False
        """Whether the members on each node share memory."""
        self.segment: Segment | None = None
        """That of this node, if it has other members."""
        self.whole_segment: Segment | None = None
        """The same, if all members are on this node."""
        self.eager_buffers: Any = None  # made by the first check that needs them
        self._most_segments, job.monitor.members[queue_name[0]] = most_segments, members
        self.is_open = comm is not job.named_messages and not most_segments
        if most_segments and (opened := job.openings.by_key.get(key)):
            self._adopt(opened)

    @functools.cached_property
    def near(self) -> list[int]:
        """The members on this rank's node."""
        nodes, members = self._job.nodes, self.members
        return list(
            (members if nodes is None else members[nodes[members] == nodes[self.rank]]).tolist()
        )

    @functools.cached_property
    def most_near(self) -> int:
        """The most other members that any member has on its node."""
        nodes = self._job.nodes
        return (self.size if nodes is None else int(np.bincount(nodes[self.members]).max())) - 1

    @property
    def creation_tag(self) -> int:
        """The tag under which its members make communicators."""
        return self.tag if isinstance(self.tag, int) else 0

    def start(self, name: str, steps: Steps[T]) -> Task[T]:
        """Start a call on this group, after those started before it."""
        return self.scheduler.start(name, self.queue_name, self.after_opening(steps))

    def run(self, name: str, steps: Steps[T]) -> T:
        """Start a call and wait for it."""
        return self.scheduler.run(name, self.queue_name, self.after_opening(steps))

    def call(self, name: str, steps: Steps[T], async_op: bool) -> T | Task[T]:
        """Start a call, and wait for it unless ``async_op``."""
        return self.start(name, steps) if async_op else self.run(name, steps)

    def after_opening(self, steps: Steps[T]) -> Steps[T]:
        """Put the opening of the group before some steps, unless it has been done."""
        return steps if self.is_open else self._opening(steps)

    def send(self, buffer: Any, peer: int) -> Any:
        """Start sending the bytes of a contiguous buffer."""
        return self.comm.Isend((buffer, self.byte), peer, self.tag)

    def receive(self, buffer: Any, peer: int) -> Any:
        """Start receiving at most as many bytes as a contiguous buffer holds."""
        return self.incoming.Irecv((buffer, self.byte), peer, self.tag)

    def wait(self, waiting: Waiting) -> Steps[None]:
        """Yield until the requests are done."""
        while not self.test_all(waiting[0]):
            yield waiting

    def partners(self, among: Any) -> Iterator[tuple[int, int]]:
        """Yield whom of some members to tell and to hear. After k steps all have heard of 2**k."""
        count, position = len(among), int(np.searchsorted(among, self.rank))
        for step in range((count - 1).bit_length()):
            yield int(among[(position + (1 << step)) % count]), int(among[position - (1 << step)])

    def free(self) -> None:
        """Give back all that a group of `group_like` holds, after its tasks. Collective."""
        self.scheduler.run("freeing a communicator", self.queue_name, self.wait(((), ())))
        CACHE.clear()
        self._job.communicators.drop(self.key)
        self._job.openings.close(self.key)

    def _adopt(self, opened: Opened) -> None:
        if opened.tag is not None:
            self.comm = self.incoming = self._job.comm
            self.tag, self.test_all = opened.tag, self._job.mpi.Request.Testall
        self.has_segments, self.segment = opened.has_segments, opened.segment
        self.whole_segment = self.segment if len(self.near) == self.size else None
        self.is_open = True

    def _opening(self, steps: Steps[T]) -> Steps[T]:
        if not self.is_open:  # an earlier task may have opened it since
            # Peers would take the messages of a second opening for the rest of this one.
            with aborting("the first call on a group"):
                openings = self._job.openings
                known = openings.by_key.get(self.key)
                self._adopt(known or (yield from openings.open(self, self._most_segments)))
        return (yield from steps)


def group_among(ranks: ArrayLike, user_tag: int = 0) -> Group:
    """Return the group of some ranks, which need not include this one. Each tag is another."""
    job = current_job()
    members = np.unique(np.asarray(ranks, np.int64))
    check_in_job(int(members[-1]))
    name = xxhash.xxh3_128_digest(members.tobytes() + f" {user_tag}".encode())
    with job.groups_lock:
        group = job.groups.get(name)
        if group is None:
            queue = name.hex(), 0
            # A program may use any number of tags, so they leave segments for the plain groups.
            most = MOST_SEGMENTS if user_tag in (0, SAVES) else MOST_SEGMENTS // 2
            group = job.groups[name] = Group(members, queue, name, job.named_messages, name, most)
    return group


def group_like(comm: Intracomm, ranks: Sequence[int]) -> Group:
    """Make the group of a user's communicator. Collective over it, without blocking.

    As in MPI, calls on two communicators need no common order, even among the same ranks. So the
    first rank draws a name for it. A duplicate would do too, but ``Idup`` can stall beside others.
    """
    job, among = current_job(), group_among(ranks, _COMMUNICATORS)
    job.monitor.refuse_in_child()
    queue, name = (among.queue_name[0], next(job.serial_numbers)), bytearray(os.urandom(16))
    group = Group(among.members, queue, queue, job.named_messages, b"", MOST_SEGMENTS // 2)

    waiting = [comm.Ibcast(name)], [rank for rank in ranks if rank != job.rank]

    def naming() -> Steps[None]:
        yield from group.wait(waiting)
        group.tag = bytes(name)

    job.scheduler.start("the first call on a communicator", queue, naming())
    job.scheduler.withdraw_first(queue)  # only a call that follows it has to be matched
    return group


def group_with(peer: int, tag: int, *, sending: bool, shared: bool = False) -> Group:
    """Return the group of ``send`` or ``recv``, in which arrays go one way and replies back.

    Args:
        shared: Whether it is to have shared memory. Its calls then wait for both ranks.
    """
    job = current_job()
    if tag > job.max_tag:
        raise ValueError(f"this MPI has tags up to {job.max_tag}, but tag is {tag}")
    # A rank's receive from itself must not queue behind the send that waits for it.
    source, target = (job.rank, peer) if sending else (peer, job.rank)
    queue = f"{source} to {target} with tag {tag}", int(sending)
    outgoing, incoming = (job.pairs, job.replies) if sending else (job.replies, job.pairs)
    most = MOST_SEGMENTS // 2 if shared and tag < _TAGS_WITH_SEGMENTS else 0
    group = Group(np.unique([job.rank, peer]), queue, queue, outgoing, tag, most)
    group.incoming = incoming
    return group


def check_in_job(rank: int) -> None:
    """Refuse a mesh whose highest rank this job does not have."""
    size = current_job().size
    if rank >= size:
        launcher = "srun" if "SLURM_JOB_ID" in os.environ else "mpiexec"
        raise ValueError(
            f"the mesh includes rank {rank}, but this job has only {size} rank{'s' * (size > 1)}; "
            f"use a smaller mesh, or start with {launcher} -n {rank + 1}"
        )

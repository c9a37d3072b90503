"""The Job: all that this process knows and holds as one rank among others."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .cache import CACHE
from .clock import running_time
from .communicators import Communicators
from .monitor import PeerMonitor
from .named_messages import NamedMessages
from .opening import Openings
from .process import abort, environment
from .scheduler import QueueName, Scheduler

if TYPE_CHECKING:
    from mpi4py.MPI import Comm, Intracomm

    from .group import Group


class Job:
    """The ranks of the job, the private communicators that they talk on, and what is under way.

    Making one is collective over ``comm``. `hpcshard.startup` does it, and adds the upper layers.
    """

    current: Job | None = None
    start: Callable[[], Job]
    """Starts the job with default settings, for a first call that implies `init`."""

    def __init__(self, mpi: Any, comm: Intracomm, background: bool) -> None:
        self.mpi = mpi
        self.user_comm = comm
        self.rank: int = comm.rank
        self.size: int = comm.size
        wants_checks = environment.flag("HPCSHARD_CHECK") is not False
        self.timeout = environment.timeout()
        self.max_tag: int = mpi.COMM_WORLD.Get_attr(mpi.TAG_UB)
        self.threads: bool = mpi.Query_thread() == mpi.THREAD_MULTIPLE

        self.comm = self._duplicate(comm)  # calls on a set of ranks; the tag names the set
        self.pairs = self.comm.Dup()  # from send to recv; the tag is the user's
        self.replies = self.comm.Dup()  # from recv back to send
        self.named_messages = NamedMessages(mpi, self.comm.Dup())  # for sets that have no tag
        self.node = self.comm.Split_type(mpi.COMM_TYPE_SHARED, key=self.rank)
        self.communicators = Communicators(self.comm.Dup())
        self.monitor = PeerMonitor(self.comm.Dup(), mpi.Status, self.timeout)

        # mpi4py's first allreduce on a communicator blocks with the GIL, and would stop all tasks.
        comm.allreduce(0)

        self.local_rank: int = self.node.rank
        leaders, checks = self.gather(self.node.bcast(self.rank), wants_checks).T
        self.nodes: NDArray[np.int64] | None = leaders.copy() if leaders.any() else None
        """A number for each rank's node; None if the job has one node."""
        self.checks = bool(checks.any())  # a check that some ranks skip would hang the others

        self.scheduler = Scheduler(
            self.monitor,
            background=background and self.threads,
            shares_cores=self.node.size > (os.cpu_count() or 1),
        )
        self.openings = Openings(self.max_tag + 1)
        self.groups_lock = threading.RLock()
        self.groups: weakref.WeakValueDictionary[bytes, Group] = weakref.WeakValueDictionary()
        self.serial_numbers = itertools.count()
        self.saves: dict[Any, QueueName] = {}
        """The background saves that are under way, and the queue of each."""
        self.at_stop = contextlib.ExitStack()
        """What the upper layers have to give back."""

    def stop(self, *, for_good: bool) -> None:
        """Give back shared memory and GPU memory. Collective.

        Unless ``for_good`` the communicators stay, and users' exit handlers can still send on them.
        """
        self.scheduler.stop_thread()
        CACHE.clear()
        self.at_stop.close()
        if for_good:
            own = self.pairs, self.replies, self.node, self.communicators.parent, self.monitor.comm
            for comm in (*own, self.named_messages.comm, self.comm):
                comm.Free()

    def gather(self, *numbers: int) -> NDArray[np.int64]:
        """Collect a row of numbers from every rank. It blocks, so it is for start-up only."""
        table = np.empty((self.size, len(numbers)), np.int64)
        self.comm.Allgather(np.array(numbers, np.int64), table)
        return table

    def ranks_of(self, comm: Comm) -> list[int]:
        """Translate the ranks of a communicator into ranks of the job."""
        theirs, ours = comm.Get_group(), self.comm.Get_group()
        ranks = list(theirs.Translate_ranks(None, ours))
        theirs.Free()
        ours.Free()
        if self.mpi.UNDEFINED in ranks:
            raise ValueError("group has processes outside the communicator given to hpcshard.init")
        return ranks

    def _duplicate(self, comm: Intracomm) -> Intracomm:
        copy, request = comm.Idup()
        started = running_time()
        while not request.Test():
            if self.timeout and running_time() - started > self.timeout:
                abort.abort(
                    f"start-up waited HPCSHARD_TIMEOUT={self.timeout:g} s for the other ranks; "
                    "if some begin with a call that others skip, call hpcshard.init() on all first"
                )
            time.sleep(1e-4)
        return copy


def current_job() -> Job:
    """Return the job, and start it if need be."""
    return Job.current or Job.start()

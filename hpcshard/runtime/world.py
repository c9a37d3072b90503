"""Starting MPI, and what every rank then knows about the job."""

from __future__ import annotations

import ctypes
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from . import abort, environment

if TYPE_CHECKING:
    from mpi4py.MPI import Comm, Intracomm

before_start: list[Callable[[], None]] = []
"""Run before ``MPI_Init``. Later layers register here, since any call may imply start-up."""

after_start: list[Callable[[World], None]] = []
"""Run on all ranks, in order, once the world exists."""

_world: World | None = None


class World:
    """The ranks of the job, and the private communicators that hpcshard talks on."""

    def __init__(self, mpi: Any, comm: Intracomm) -> None:
        self.mpi = mpi
        self.user_comm = comm
        self.rank: int = comm.rank
        self.size: int = comm.size
        self.checks = environment.flag("HPCSHARD_CHECK") is not False
        self.timeout = environment.timeout()

        self.groups = self._duplicate(comm)  # calls on a set of ranks; the tag names the set
        self.pairs = self.groups.Dup()  # send and recv; the tag is the user's
        self.control = self.groups.Dup()  # notices of exit, and the making of communicators
        self.max_tag: int = mpi.COMM_WORLD.Get_attr(mpi.TAG_UB)
        self.threads: bool = mpi.Query_thread() == mpi.THREAD_MULTIPLE

        self.node = self.groups.Split_type(mpi.COMM_TYPE_SHARED, key=self.rank)
        self.local_rank: int = self.node.rank
        leaders, checks = self.gather(self.node.bcast(self.rank), self.checks).T
        self.nodes: NDArray[np.int64] | None = leaders.copy() if leaders.any() else None
        """A number for each rank's node; None if the job has one node."""
        self.checks = bool(checks.any())  # a check that some ranks skip would hang the others

    def gather(self, *numbers: int) -> NDArray[np.int64]:
        """Collect a row of numbers from every rank. It blocks, so it is for start-up only."""
        table = np.empty((self.size, len(numbers)), np.int64)
        self.groups.Allgather(np.array(numbers, np.int64), table)
        return table

    def ask_library(self, function: str) -> int | None:
        """Call an optional C function of the MPI library that takes nothing and returns an int."""
        found = getattr(ctypes.CDLL(self.mpi.__file__), function, None)
        return None if found is None else int(found())

    def ranks_of(self, comm: Comm) -> list[int]:
        """Translate the ranks of a communicator into ranks of the job."""
        theirs, ours = comm.Get_group(), self.groups.Get_group()
        ranks = list(theirs.Translate_ranks(None, ours))
        theirs.Free()
        ours.Free()
        if self.mpi.UNDEFINED in ranks:
            raise ValueError("group has processes outside the communicator given to hpcshard.init")
        return ranks

    def _duplicate(self, comm: Intracomm) -> Intracomm:
        copy, request = comm.Idup()
        started = time.monotonic()
        while not request.Test():
            if self.timeout and time.monotonic() - started > self.timeout:
                abort.abort(
                    f"start-up waited HPCSHARD_TIMEOUT={self.timeout:g} s for the other ranks; "
                    "if some begin with a call that others skip, call hpcshard.init() on all first"
                )
            time.sleep(1e-4)
        return copy


def start(comm: Intracomm | None = None) -> World:
    """Start the world, or return it if it is running. Collective over ``comm`` the first time."""
    global _world
    if comm is not None and not is_communicator(comm):
        raise TypeError(f"comm must be an mpi4py intracommunicator, not {comm!r}")
    if _world is not None:
        if comm is not None and _world.ranks_of(comm) != list(range(_world.size)):
            raise RuntimeError(
                "hpcshard is already running on another communicator; "
                "call init(comm) before any other hpcshard function"
            )
        return _world
    for prepare in before_start:
        prepare()
    mpi = load_mpi()
    environment.check_launcher(mpi.COMM_WORLD.size, library_name())
    _world = World(mpi, mpi.COMM_WORLD if comm is None else comm)
    for finish in after_start:
        finish(_world)
    return _world


def world() -> World:
    """Return the world, and start it if need be."""
    return _world or start()


def running() -> World | None:
    """Return the world if it has been started."""
    return _world


def start_only_on_request() -> None:
    """Keep parallel h5py from starting MPI when it is imported; a login node may forbid that."""
    import mpi4py

    mpi4py.rc.initialize, mpi4py.rc.finalize = False, True


def load_mpi() -> Any:
    """Import ``mpi4py.MPI`` and make sure that MPI is initialised."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            "mpi4py found no MPI library: load your site's MPI module, or run 'pip install mpich'"
        ) from error
    if MPI.Is_finalized():
        raise RuntimeError("MPI has been finalized, so hpcshard cannot start")
    if not MPI.Is_initialized():
        MPI.Init_thread()
    return MPI


def library_name() -> str:
    """Name the MPI library and its version."""
    name, version = load_mpi().get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


def is_communicator(thing: object) -> bool:
    """Tell whether ``thing`` is a live mpi4py intracommunicator, without starting MPI."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and isinstance(thing, mpi.Intracomm) and bool(thing)

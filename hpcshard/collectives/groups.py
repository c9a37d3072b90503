"""Groups: the ranks of a collective, in order."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ..device.torch_memory import tensors_by_owner
from ..engine.call import Again
from ..engine.operation import Callers, Operation, submit
from ..layout import pytorch
from ..layout.mesh import ProcessMesh, as_mesh, label_ids
from ..layout.values import as_int
from ..runtime.cache import CACHE, cached
from ..runtime.call_names import users_name
from ..runtime.group import Group, group_among, group_like
from ..runtime.job import Job, current_job
from ..runtime.process.children import Parent, parent
from ..runtime.process.library import is_communicator
from ..runtime.tasks import Task

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

GroupLike: TypeAlias = "ProcessMesh | Intracomm | None"

_DONE: Task[None] = Task()
_NO_ARRAY = np.empty(0)
_recent = CACHE.recent.get


class Members(Callers):
    """Ranks in a row: a mesh in row-major order, or a communicator's."""

    def __init__(self, mesh: ProcessMesh, group: Group) -> None:
        super().__init__(group)
        self.mesh = ProcessMesh(mesh.mesh.ravel())
        self.size, self.ranks = mesh.size, mesh.process_ids
        self.place_of = functools.lru_cache(maxsize=256)(
            functools.partial(self.mesh.get_rank_by_dim_and_process_id, 0)
        )
        """Gives the place of a rank of the job, or -1."""
        self.position = self.place_of(self.group.rank)
        """This rank's place, or -1 if it is not a member."""
        self.label = label_ids(self.mesh).partition(" of ")[2]

    def member(self, rank: Any, what: str, place: Any = None) -> int:
        """Return the job's rank of a member, given as that or, by ``group_src``, as its place."""
        if place is not None:
            if rank is not None:
                raise TypeError(f"give {what}, a rank of the job, or group_{what}, but not both")
            if not 0 <= (place := as_int(place, f"group_{what}")) < self.size:
                raise ValueError(
                    f"group_{what} must be a place among the group's {self.size} ranks, "
                    f"but it is {place}"
                )
            return int(self.mesh.mesh[place])
        rank = as_int(rank, what)
        if self.place_of(rank) < 0:
            raise ValueError(
                f"{what} is rank {rank} of the job, which is not in the group of {self.label}"
            )
        return int(rank)


def as_members(group: GroupLike) -> Members:
    """Resolve the ``group`` argument; None means all ranks."""
    if group is None:
        return _everyone()
    if isinstance(group, ProcessMesh):
        return _of_mesh(group)
    if pytorch.is_device_mesh(group):
        return _of_mesh(as_mesh(group))
    if pytorch.is_process_group(group):
        return _of_mesh(ProcessMesh(pytorch.ranks_of(group)))
    job = current_job()
    if isinstance(group, job.mpi.Comm) and not group:
        raise ValueError("group is COMM_NULL; only the members of a communicator can call on it")
    if isinstance(group, job.mpi.Comm) and group == job.user_comm:
        return _everyone()
    if not is_communicator(group):
        raise TypeError(
            "group must be a mesh, such as mesh['dp'], an mpi4py intracommunicator or None, "
            f"not {group!r}"
        )
    found = group.Get_attr(_attribute())
    if not isinstance(found, Members):
        ranks = job.ranks_of(group)
        found = Members(ProcessMesh(ranks), group_like(group, ranks))
        group.Set_attr(_attribute(), found)
    return found


def submit_to(
    group: GroupLike,
    name: str,
    async_op: bool,
    build: Callable[..., Operation],
    args: tuple[Any, ...],
    arrays: tuple[Any, ...],
    options: Any = None,
    bind: Callable[[Members, tuple[Any, ...], Any], Again | None] | None = None,
) -> Task[None]:
    """Submit a collective, built from its members and ``args``, unless this rank is outside.

    Args:
        arrays: Those among ``args``, in the order in which the operation has them.
        options: Stands for the rest of ``args``. A call like an earlier one is not built again.
        bind: Lets the core check a call with new ``options`` and bind it, if it is a usual one.
    """
    members = None if group is None else as_members(group)
    try:
        first = arrays[0] if arrays else _NO_ARRAY
        key: Any = name, members, first.shape, first.dtype, options
        again = _recent(key)
    except Exception:  # an argument that the checks below will name
        key = again = None
    if again is not None and not (async_op or tensors_by_owner) and again(arrays):
        return _DONE
    members = members or _everyone()
    if members.position < 0:
        return _DONE
    if bind and key and not (async_op or tensors_by_owner):
        again = bind(members, arrays, options)
        if again and again(arrays):
            # Keeping the tables of options that never recur would double the time of a call.
            CACHE.put(key, again if key in CACHE.recent else None)
            return _DONE
    name = users_name(name)
    return submit(name, members, async_op, build, members, *args, key=key, given=arrays) or _DONE


def get_rank(group: GroupLike = None) -> int:
    """Return this process's rank in the job, or its place in a group (-1 outside it).

    Not collective.

    >>> backwards = hs.ProcessMesh(range(hs.get_world_size())[::-1])
    >>> assert hs.get_rank(backwards) == hs.get_world_size() - 1 - hs.get_rank()
    """
    return _position_and_size(group)[0]


def get_world_size(group: GroupLike = None) -> int:
    """Return the number of ranks in the job, or in a group.

    Not collective.

    >>> hs.get_world_size(hs.ProcessMesh([0]))
    1
    """
    return _position_and_size(group)[1]


def get_local_rank() -> int:
    """Return this process's place among the job's ranks on its node.

    Not collective.

    >>> assert 0 <= hs.get_local_rank() <= hs.get_rank()
    """
    return _job_or_parent().local_rank


def _position_and_size(group: GroupLike) -> tuple[int, int]:
    job = _job_or_parent()
    if group is None:
        return job.rank, job.size
    if isinstance(job, Parent) and isinstance(group, ProcessMesh):  # a child can make no Group
        ranks = group.process_ids
        return ranks.index(job.rank) if job.rank in ranks else -1, len(ranks)
    members = look_at(group)
    return members.position, members.size


def _job_or_parent() -> Job | Parent:
    return Job.current or parent() or current_job()


def look_at(group: Any) -> Members:
    """Resolve a group without communication; a communicator's first `as_members` is collective."""
    if group is not None and is_communicator(group):
        return as_members(ProcessMesh(current_job().ranks_of(group)))
    return as_members(group)


@cached
def _everyone() -> Members:
    return _of_mesh(ProcessMesh(np.arange(current_job().size)))


@cached
def _of_mesh(mesh: ProcessMesh) -> Members:
    return Members(mesh, group_among(mesh.mesh))


@functools.cache
def _attribute() -> int:
    """Return the key under which communicators remember their group, for as long as they live."""

    def free(comm: Any, key: int, members: Members) -> None:
        members.group.free()

    return int(current_job().mpi.Comm.Create_keyval(delete_fn=free))

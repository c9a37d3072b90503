"""Agreeing on how one run of a request travels, and setting up the transports for it.

What may differ by rank and by run is a flag. Each rank adds its flags to the check, and learns
which of them any rank has raised. All decisions follow from that, never from what one rank sees.
"""

import contextlib
import functools
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..device.base import Array, Worker
from ..device.host import HOST
from ..device.selection import current_devices
from ..plan.joining import with_small_ones_joined
from ..plan.rounds import COLLECTIVES, CUDA_IPC, EAGER, SHARED, Choice
from ..plan.schedule import Policy, Schedule, by_messages
from ..plan.stages import Pattern, TensorRoute, bundle_limit, weight_of
from ..runtime.agreement import allreduce_flags
from ..runtime.clock import running_time
from ..runtime.eager import EAGER_BYTES, MOST_EAGER_RANKS
from ..runtime.group import Group
from ..runtime.job import current_job
from ..runtime.segment import NO_DATA
from ..runtime.tasks import NOTHING, Steps
from .choice import AUTO, GPU_BUDGET, Chooser, Conditions
from .collectives import SubMesh, name_of
from .ipc_buffers import LARGEST_DEFAULT
from .settings import current_settings

ON_GPU, ON_HOST, FORTRAN_ORDER, C_ORDER = 2, 4, 8, 16
STRIDED, OWN_BUDGET, IS_TASK, HAS_TIMEOUT, NO_ROOM = 32, 64, 128, 256, 512
MAY_LEAVE = 1024
"""This rank may go on with other things before the call is over, so none may block for it."""

UNPREPARED = STRIDED | MAY_LEAVE
"""What a rank has in place of `Negotiation.call_flags` if it has sent data with its check."""

# A blocking call may take the whole send buffer, and a task half. In a crowd, less will do.
_IPC_SHARES = 1, 2, 8
_TIME_TO_WAIT = 0.05  # seconds
_WORTH_TRANSPOSING = 512 << 10  # bytes


class Agreed(NamedTuple):
    """All that one run needs beside its arrays."""

    schedule: Schedule
    mpi_sees_gpu: bool = False
    sub_meshes: Mapping[Hashable, SubMesh] = {}
    blocking: bool = False
    ipc_halves: tuple[int, int] = 0, 0
    """The room that the run has in the GPU's send buffer."""


class Negotiation:
    """Leads from the flags of a run to its schedule, and keeps the schedules that it has needed.

    Args:
        own_budget: Whether the user chose ``budget``. If not, it is larger on GPUs.
    """

    def __init__(
        self, group: Group, routes: Sequence[TensorRoute], budget: int, own_budget: bool
    ) -> None:
        self._job, self._devices, self._settings = (
            current_job(),
            current_devices(),
            current_settings(),
        )
        self._group, self._routes = group, with_small_ones_joined(routes)
        self._host_budget, self._own_budget = budget, own_budget
        self._stages = [stage for member in self._routes for stage in member.route.stages]
        self.weight = sum(map(weight_of, self._stages))
        """A bound on the bytes that any rank handles."""
        self._converts = any(member.dtypes for member in routes)
        self._has_right_to_block = False
        self._time_to_wait = _TIME_TO_WAIT if self._job.scheduler.background else 0.0
        self._choosers: dict[Conditions, Chooser] = {}
        self._schedules: dict[Conditions, Schedule] = {}
        self._places: dict[Hashable, dict[int, int]] = {}

    @property
    def moves_data(self) -> bool:
        """Whether any rank may send anything."""
        return any(any(stage.load) for stage in self._stages)

    @property
    def has_options(self) -> bool:
        """Whether flags can change how the data travel."""
        return self._devices.any_gpu or self._has_patterns

    def array_flags(self, arrays: Sequence[Array]) -> int:
        """Return the flags that every check has, also one that the core repeats.

        They have NO_DATA if the arrays do not suit the schedule `with_check`.
        """
        flags = ON_HOST if self._devices.gpu is None else 0
        for kind in set(map(type, arrays)) - {type(None)} if self._devices.gpu else ():
            flags |= ON_HOST if issubclass(kind, np.ndarray) else ON_GPU | NO_DATA
        for array in arrays if self.weight > _WORTH_TRANSPOSING else ():
            if array is not None and array.ndim > 1 and min(array.shape[0], array.shape[-1]) > 1:
                # Strides tell, not flags: a piece may be part of an array with a longer first axis.
                first, last = abs(array.strides[0]), abs(array.strides[-1])
                flags |= FORTRAN_ORDER if 0 < first < last else C_ORDER
        return flags | NO_DATA if _is_transposed(flags) else flags

    def call_flags(self, arrays: Sequence[Array], is_task: bool, held: contextlib.ExitStack) -> int:
        """Return the flags that matter only to MPI and GPUs; add to ``held`` what is set aside."""
        flags = OWN_BUDGET * self._own_budget | HAS_TIMEOUT * bool(self._job.timeout)
        flags |= STRIDED * self._converts
        for array in map(arrays.__getitem__, self._not_joined):
            if array is not None and not (array.flags.c_contiguous and array.dtype.isnative):
                flags |= STRIDED
        if is_task:
            return flags | IS_TASK | MAY_LEAVE
        return (
            flags if self._has_patterns and self._take_right_to_block(held) else flags | MAY_LEAVE
        )

    def with_check(self) -> Schedule | None:
        """Return the schedule for host arrays whose first rounds go with the check, if any."""
        group, budget = self._group, self._host_budget
        if group.whole_segment is not None:
            chooser = self._chooser(Conditions(budget, segments=True))
            return self._new_schedule(chooser.routes, chooser.policy._replace(check=chooser.shared))
        is_small = group.size <= MOST_EAGER_RANKS and self.weight <= bundle_limit(budget)
        preference = self._settings.preference
        if (
            not is_small
            or preference == COLLECTIVES
            or (preference == SHARED and group.has_segments)
        ):
            return None
        policy = by_messages(budget, group.size)._replace(check=Choice(EAGER, 0, EAGER_BYTES))
        schedule = self._new_schedule(self._routes, policy)
        return schedule if schedule.carries_check else None

    def on_host(self) -> Agreed:
        """Settle a run on host arrays without collectives, which needs no flags."""
        return Agreed(
            self._schedule(Conditions(self._host_budget, segments=self._group.has_segments))
        )

    def without_asking(self, worker: Worker) -> Agreed:
        """Settle a run in a way that is the same whatever the other ranks' arrays are like."""
        if not self._devices.any_gpu:
            return self.on_host()
        schedule = self._schedule(Conditions(self._host_budget, any_on_gpu=True))
        return Agreed(schedule, self._devices.aware and worker is not HOST)

    def agree(self, flags: int, worker: Worker, held: contextlib.ExitStack) -> Steps[Agreed]:
        """Settle a run, given the flags of all ranks. Collective."""
        all_on_gpu = flags & (ON_GPU | ON_HOST) == ON_GPU
        mpi_sees_gpu = all_on_gpu and self._devices.aware
        may_block = not flags & (MAY_LEAVE | HAS_TIMEOUT)
        if mpi_sees_gpu:  # under smcuda, Alltoallv takes 500 times as long as Ialltoallv
            blocking = not self._devices.aware_without_blocking
        else:
            blocking = may_block and self._settings.blocking_is_faster
        conditions = Conditions(
            GPU_BUDGET if all_on_gpu and not flags & OWN_BUDGET else self._host_budget,
            any_on_gpu=bool(flags & ON_GPU),
            all_on_gpu=all_on_gpu,
            mpi_sees_gpu=mpi_sees_gpu,
            dense=not flags & STRIDED,
            collectives=self._has_patterns and (may_block or not blocking),
            segments=self._group.has_segments and not flags & ON_GPU,
            transposed=_is_transposed(flags),
        )
        sub_meshes = yield from self._find_sub_meshes(conditions, flags, held)
        conditions, halves = conditions._replace(collectives=sub_meshes is not None), (0, 0)
        if all_on_gpu:
            conditions, halves = yield from self._claim_ipc(conditions, flags, worker, held)
        return Agreed(self._schedule(conditions), mpi_sees_gpu, sub_meshes or {}, blocking, halves)

    @functools.cached_property
    def _not_joined(self) -> set[int]:
        return {k for member in self._routes if not member.joined for k in member.arrays}

    @functools.cached_property
    def _has_patterns(self) -> bool:
        """Whether collectives are worth a thought."""
        preference, spans_nodes = (
            self._settings.preference,
            len(self._group.near) < self._group.size,
        )
        if preference == COLLECTIVES or (
            preference == AUTO and (spans_nodes or self._devices.aware)
        ):
            return any(member.route.with_patterns() for member in self._routes)
        return False

    def _take_right_to_block(self, held: contextlib.ExitStack) -> bool:
        """Make this the one call that may block this rank in MPI, unless another is."""
        self._has_right_to_block = self._job.communicators.right_to_block.acquire(blocking=False)
        if self._has_right_to_block:
            held.callback(self._give_up_right_to_block)
        return self._has_right_to_block

    def _give_up_right_to_block(self) -> None:
        self._has_right_to_block = False
        self._job.communicators.right_to_block.release()

    def _find_sub_meshes(
        self, conditions: Conditions, flags: int, held: contextlib.ExitStack
    ) -> Steps[dict[Hashable, SubMesh] | None]:
        """Find or make the communicators of the collectives; None if there are none to be had."""
        group, communicators = self._group, self._job.communicators
        patterns: dict[Hashable, Pattern] = {}
        for choice in self._chooser(conditions).choices if conditions.collectives else ():
            if choice.pattern and choice.transport == COLLECTIVES:
                patterns[name_of(choice.pattern)] = choice.pattern
        if not patterns:
            return None
        comms = communicators.find(group.key, patterns)
        if comms is None:
            # Making them blocks. A task may do that too, once all its ranks are waiting for it.
            if flags & IS_TASK:
                yield from self._give_time_to_wait()
            is_awaited = group.queue_name in group.scheduler.awaited
            stays = self._has_right_to_block or (is_awaited and self._take_right_to_block(held))
            mine = 0 if stays else MAY_LEAVE
            if not communicators.have_room_for(len(patterns)):
                mine |= NO_ROOM
            if (yield from allreduce_flags(group, mine)):
                return None
            grids = {name: pattern.grid(group.rank) for name, pattern in patterns.items()}
            comms = communicators.add(group.key, group.creation_tag, grids)
            if (yield from allreduce_flags(group, not comms.keys() >= patterns.keys())):
                communicators.drop(group.key)
                return None
        for name in patterns.keys() - self._places.keys():
            grid = patterns[name].grid(group.rank)
            ranks = [] if grid is None else grid.ravel().tolist()
            self._places[name] = {rank: place for place, rank in enumerate(ranks)}
        return {name: SubMesh(comms[name], self._places[name]) for name in patterns if comms[name]}

    def _give_time_to_wait(self) -> Steps[None]:
        """Creating a communicator blocks, so it is only safe while the user is in ``wait()``."""
        group, deadline = self._group, running_time() + self._time_to_wait
        self._time_to_wait = 0.0
        yield NOTHING
        while group.queue_name not in group.scheduler.awaited and running_time() < deadline:
            yield NOTHING

    def _claim_ipc(
        self, conditions: Conditions, flags: int, worker: Worker, held: contextlib.ExitStack
    ) -> Steps[tuple[Conditions, tuple[int, int]]]:
        """Have all ranks claim room in their GPUs' send buffers, or none."""
        group, buffers = self._group, self._settings.ipc_buffers
        if buffers is None or not group.most_near:
            return conditions, (0, 0)
        hoped_for = self._chooser(conditions._replace(ipc_bytes=LARGEST_DEFAULT // 2))
        if not any(choice.transport == CUDA_IPC for choice in hoped_for.choices):
            return conditions, (0, 0)
        size, failure = yield from buffers.connect(group, worker)
        if failure:  # only at the end, as the user may have made warnings into errors
            text = f"hpcshard cannot use CUDA IPC, so GPU arrays go as messages: {failure}"
            held.callback(warnings.warn, text, RuntimeWarning)
        for share in _IPC_SHARES[1 if flags & IS_TASK else 0 :] if size else ():
            tried = conditions._replace(ipc_bytes=size // 2 // share)
            schedule = self._schedule(tried)
            room = buffers.claim(schedule.shared_bytes * min(schedule.count, 2))
            lacking = yield from allreduce_flags(group, NO_ROOM if room is None else 0)
            if room is not None and lacking:
                buffers.give_back(room)
            elif room is not None:
                held.callback(buffers.give_back, room)
                return tried, (room.start, room.stop - schedule.shared_bytes)
        return conditions, (0, 0)

    def _chooser(self, conditions: Conditions) -> Chooser:
        if conditions not in self._choosers:
            group, preference = self._group, self._settings.preference
            self._choosers[conditions] = Chooser(
                self._routes, conditions, preference, self._job.nodes, group.members, group.rank
            )
        return self._choosers[conditions]

    def _schedule(self, conditions: Conditions) -> Schedule:
        if conditions not in self._schedules:
            chooser = self._chooser(conditions)
            self._schedules[conditions] = self._new_schedule(chooser.routes, chooser.policy)
        return self._schedules[conditions]

    def _new_schedule(self, routes: Sequence[TensorRoute], policy: Policy) -> Schedule:
        return Schedule(routes, self._group.rank, self._group.size, self._host_budget, policy)


def _is_transposed(flags: int) -> bool:
    """Messages in C order would transpose each value of arrays in Fortran order twice."""
    return flags & (FORTRAN_ORDER | C_ORDER) == FORTRAN_ORDER

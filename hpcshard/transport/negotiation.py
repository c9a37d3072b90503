"""Settling the terms of a run among its ranks, and setting up the transports that they lead to.

Each rank adds a few flags to the check, and learns which of them any rank has raised.
"""

import contextlib
import functools
import time
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..device.host import HOST
from ..device.seam import Array, Worker
from ..plan.rounds.coalescing import coalesced
from ..plan.rounds.schedule import Leg, Schedule, schedule_of
from ..plan.steps import COLLECTIVES, SHARED
from ..runtime.agreement import poll
from ..runtime.channel import Channel
from ..runtime.job import current_job
from ..runtime.tasks import Steps
from ..runtime.watch import NOTHING
from .choice import AUTO, GPU_BUDGET, Choice, Terms, neighbours
from .collectives import Collectives, SubMesh, name_of
from .gpu_outboxes import LARGEST_DEFAULT
from .messages import Messages
from .seam import Transport
from .shared_gpu import SharedGpu
from .shared_host import SharedHost

ON_GPU = 1
ON_HOST = 2
STRIDED = 4
OWN_BUDGET = 8
IS_TASK = 16
MAY_LEAVE = 32
"""This rank may go on with other things before the call is over, so none may block for it."""
HAS_TIMEOUT = 64
NO_ROOM = 128

# A blocking call may take the whole outbox; a task leaves half to others. In a crowd, less will do.
_OUTBOX_SHARES = 1, 2, 8
_PATIENCE = 0.05  # seconds


@dataclass
class Arrangement:
    """All that one run of a call needs beside its arrays."""

    schedule: Schedule
    mpi_sees_gpu: bool = False
    sub_meshes: dict[Hashable, SubMesh] = field(default_factory=dict)
    blocking: bool = False
    halves: tuple[int, int] | None = None
    """The room that the run has in the GPU's outbox."""

    def transport(
        self, name: str, channel: Channel, worker: Worker, arrays: Sequence[Array]
    ) -> Transport:
        """Make the transport of a name, for one run."""
        job = current_job()
        if name == COLLECTIVES:
            return Collectives(channel, worker, arrays, self.sub_meshes, self.blocking)
        if name == SHARED and self.halves and job.transports.gpu_outboxes:
            return SharedGpu(channel, worker, arrays, job.transports.gpu_outboxes, self.halves)
        if name == SHARED and job.transports.host_outboxes:
            return SharedHost(channel, worker, arrays, job.transports.host_outboxes)
        return Messages(channel, worker, arrays)


class Negotiator:
    """Finds the arrangement for each run of one call, and keeps the schedules that it has needed.

    Args:
        own_budget: Whether the user chose ``budget``. If not, it is larger on GPUs.
    """

    def __init__(
        self, channel: Channel, legs: Sequence[Leg], budget: int, own_budget: bool
    ) -> None:
        job = self._job = current_job()
        self._channel, self._legs, self._host_budget = channel, coalesced(legs), budget
        self._not_joined = {k for leg in self._legs if not leg.joined for k in leg.arrays}
        self._own_budget = own_budget
        self.preference = job.transports.preference
        self._has_right_to_block = False
        self._patience = _PATIENCE if job.engine.background else 0.0
        self._choices: dict[Terms, Choice] = {}
        self._schedules: dict[Terms, Schedule] = {}
        self._places: dict[Hashable, dict[int, int]] = {}

    @functools.cached_property
    def on_host(self) -> Arrangement:
        """The arrangement for host arrays without collectives, which needs no negotiation."""
        assert self._channel.is_open
        terms = Terms(self._host_budget, board=self._channel.board is not None)
        return Arrangement(self._schedule(terms))

    @functools.cached_property
    def wants_collectives_on_host(self) -> bool:
        """Whether any stage would go as a collective if all arrays were on the host."""
        if self.preference == AUTO and self._job.nodes is None:
            return False
        terms = Terms(self._host_budget, collectives=self._has_patterns)
        return any(way.pattern for way in self._choice(terms).ways)

    def flags(self, arrays: Sequence[Array], async_op: bool, held: contextlib.ExitStack) -> int:
        """Return this rank's flags for a run, and add to ``held`` what it sets aside."""
        flags = ON_HOST if self._job.devices.gpu is None else 0
        for kind in set(map(type, arrays)) - {type(None)}:
            flags |= ON_HOST if issubclass(kind, np.ndarray) else ON_GPU
        for array in map(arrays.__getitem__, self._not_joined):
            if array is not None and not (array.flags.c_contiguous and array.dtype.isnative):
                flags |= STRIDED
        if self._own_budget:
            flags |= OWN_BUDGET
        if self._job.timeout:
            flags |= HAS_TIMEOUT
        if async_op:
            return flags | IS_TASK | MAY_LEAVE
        return (
            flags if self._has_patterns and self._take_right_to_block(held) else flags | MAY_LEAVE
        )

    def without_asking(self, worker: Worker) -> Arrangement:
        """Arrange a run as messages that are the same whatever the peer's arrays are like."""
        devices = self._job.devices
        if not devices.any_gpu:
            return self.on_host
        schedule = self._schedule(Terms(self._host_budget, any_on_gpu=True))
        return Arrangement(schedule, mpi_sees_gpu=devices.aware and worker is not HOST)

    def arrange(self, flags: int, worker: Worker, held: contextlib.ExitStack) -> Steps[Arrangement]:
        """Arrange a run, given the flags of all ranks. Collective."""
        devices = self._job.devices
        all_on_gpu = flags & (ON_GPU | ON_HOST) == ON_GPU
        mpi_sees_gpu = all_on_gpu and devices.aware
        may_block = not flags & (MAY_LEAVE | HAS_TIMEOUT)
        if mpi_sees_gpu:  # under smcuda, Alltoallv takes 500 times as long as Ialltoallv
            blocking = not devices.aware_without_blocking
        else:
            blocking = may_block and self._job.transports.blocking_is_faster
        terms = Terms(
            GPU_BUDGET if all_on_gpu and not flags & OWN_BUDGET else self._host_budget,
            any_on_gpu=bool(flags & ON_GPU),
            all_on_gpu=all_on_gpu,
            mpi_sees_gpu=mpi_sees_gpu,
            dense=not flags & STRIDED,
            collectives=self._has_patterns and (may_block or not blocking),
        )
        sub_meshes = yield from self._find_sub_meshes(terms, flags, held)
        terms = terms._replace(collectives=sub_meshes is not None)
        if not (terms.any_on_gpu or terms.collectives):
            return self.on_host
        halves = None
        if all_on_gpu:
            terms, halves = yield from self._claim_outboxes(terms, flags, worker, held)
        schedule = self._schedule(terms)
        return Arrangement(schedule, mpi_sees_gpu, sub_meshes or {}, blocking, halves)

    @functools.cached_property
    def _has_patterns(self) -> bool:
        """Whether collectives are worth a thought."""
        job = self._job
        worth = self.preference == AUTO and (job.nodes is not None or job.devices.aware)
        if not (worth or self.preference == COLLECTIVES):
            return False
        return any(leg.route.with_patterns() for leg in self._legs)

    @functools.cached_property
    def _has_neighbours(self) -> bool:
        nodes, members = self._job.nodes, self._channel.members
        return (1 if nodes is None else len(np.unique(nodes[members]))) < len(members)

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
        self, terms: Terms, flags: int, held: contextlib.ExitStack
    ) -> Steps[dict[Hashable, SubMesh] | None]:
        """Find or make the communicators of the collectives; None if there are none to be had."""
        channel, communicators = self._channel, self._job.communicators
        ways = self._choice(terms).ways if terms.collectives else []
        patterns = {name_of(way.pattern): way.pattern for way in ways if way.pattern}
        if not patterns:
            return None
        comms = communicators.find(channel.key, patterns)
        if comms is None:
            # Making them blocks. A task may do that too, once all its ranks are waiting for it.
            if flags & IS_TASK:
                yield from self._give_time_to_wait()
            is_awaited = channel.line in channel.engine.awaited
            stays = self._has_right_to_block or (is_awaited and self._take_right_to_block(held))
            mine = 0 if stays else MAY_LEAVE
            if not communicators.have_room_for(len(patterns)):
                mine |= NO_ROOM
            if (yield from poll(channel, mine)):
                return None
            grids = {name: pattern.grid(channel.rank) for name, pattern in patterns.items()}
            comms = communicators.add(channel.key, channel.creation_tag, grids)
        for name in patterns.keys() - self._places.keys():
            grid = patterns[name].grid(channel.rank)
            ranks = [] if grid is None else grid.ravel().tolist()
            self._places[name] = {rank: place for place, rank in enumerate(ranks)}
        return {name: SubMesh(comms[name], self._places[name]) for name in patterns if comms[name]}

    def _give_time_to_wait(self) -> Steps[None]:
        """In the first run, let the caller get to ``wait()`` before a thread takes the task on."""
        channel, deadline = self._channel, time.monotonic() + self._patience
        self._patience = 0.0
        yield NOTHING
        while channel.line not in channel.engine.awaited and time.monotonic() < deadline:
            yield NOTHING

    def _claim_outboxes(
        self, terms: Terms, flags: int, worker: Worker, held: contextlib.ExitStack
    ) -> Steps[tuple[Terms, tuple[int, int] | None]]:
        """Have all ranks claim room in their outboxes, or none."""
        channel, outboxes = self._channel, self._job.transports.gpu_outboxes
        if outboxes is None or not self._has_neighbours:
            return terms, None
        hoped_for = self._choice(terms._replace(outbox_bytes=LARGEST_DEFAULT // 2))
        if not any(way.outbox_bytes for way in hoped_for.ways):
            return terms, None
        near = neighbours(channel.members, self._job.nodes, channel.rank)
        size, failure = yield from outboxes.connect(channel, near, worker)
        if failure:  # only at the end, as the user may have made warnings into errors
            text = f"hpcshard cannot use CUDA IPC, so GPU arrays go as messages: {failure}"
            held.callback(warnings.warn, text, RuntimeWarning)
        for share in _OUTBOX_SHARES[1 if flags & IS_TASK else 0 :] if size else ():
            tried = terms._replace(outbox_bytes=size // 2 // share)
            schedule = self._schedule(tried)
            half, count = schedule.outbox_bytes, min(len(schedule.rounds), 2)
            room = outboxes.claim(half * count)
            lacking = yield from poll(channel, NO_ROOM if room is None else 0)
            if room is not None and lacking:
                outboxes.give_back(room)
            elif room is not None:
                held.callback(outboxes.give_back, room)
                return tried, (room.start, room.stop - half)
        return terms, None

    def _choice(self, terms: Terms) -> Choice:
        if terms not in self._choices:
            channel = self._channel
            self._choices[terms] = Choice(
                self._legs, terms, self.preference, self._job.nodes, channel.members, channel.rank
            )
        return self._choices[terms]

    def _schedule(self, terms: Terms) -> Schedule:
        if terms not in self._schedules:
            choice, channel = self._choice(terms), self._channel
            self._schedules[terms] = schedule_of(
                choice.legs, channel.rank, channel.size, self._host_budget, choice.policy
            )
        return self._schedules[terms]

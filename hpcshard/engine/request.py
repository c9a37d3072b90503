"""Requests: prepared calls that can be started again and again, like MPI's persistent ones."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

from ..device.base import Array, Worker
from ..device.host import HOST
from ..plan.rounds import COLLECTIVES, CUDA_IPC, SHARED
from ..plan.schedule import Rounds, Schedule
from ..plan.stages import DEFAULT_BUDGET, TensorRoute
from ..runtime.agreement import allreduce_flags, compare_hashes
from ..runtime.group import Group
from ..runtime.hashes import Signature, hash_of, with_flags
from ..runtime.job import current_job
from ..runtime.process.abort import aborting
from ..runtime.segment import NO_DATA
from ..runtime.tasks import NOTHING, Steps, begun
from .call import Call, Check
from .collectives import Collectives
from .cuda_ipc import CudaIpc
from .messages import EagerMessages, Messages
from .negotiation import UNPREPARED, Agreed, Negotiation
from .settings import current_settings
from .shared_memory import MOST_REPEATED_ARRAYS, SharedMemory
from .tracing import Tally, open_traces, tally_for
from .transport import Transport, Workspace, settle, wait_for_inputs

T = TypeVar("T")

_SHORT_TASK = 1 << 20  # bytes, which take no longer to move than a thread takes to wake


class Request(Call):
    """The usual call: the check, the choice of transports, and the rounds of some routes.

    Args:
        budget: The memory that it may use; None is the default of the device that it runs on.
        offer: Gives what ranks that lack some of the signature need to know.
        checked: Whether to check; by default, unless HPCSHARD_CHECK=0.
        unasked: Whether it goes as plain messages, without first asking the peer about its arrays.
        traced: False for a step that prepares another call.
        streams: Whether host results are written past the cache; by default, large ones are.
    """

    def __init__(
        self,
        signature: Signature,
        group: Group,
        routes: Sequence[TensorRoute],
        budget: int | None = None,
        *,
        offer: Callable[[], str] = str,
        checked: bool | None = None,
        unasked: bool = False,
        traced: bool = True,
        streams: bool | None = None,
    ) -> None:
        super().__init__(group, signature)
        self.routes, self.budget, self.own_budget = routes, budget or DEFAULT_BUDGET, bool(budget)
        self._offer, self._unasked, self._traced = offer, unasked, traced
        self._wants_check = current_job().checks if checked is None else checked
        self._hash, self._streams = hash_of(signature), streams
        self._negotiation = Negotiation(group, routes, self.budget, self.own_budget)

    def steps(self, arrays: Sequence[Array], result: T, worker: Worker, async_op: bool) -> Steps[T]:
        tally = tally_for(self.name, self.group) if open_traces and self._traced else None
        return self._steps(_Run(arrays, worker, async_op, tally), result)

    def resumed(self, arrays: Sequence[Array], check: Check) -> Steps[None]:
        return self._steps(_Run(arrays, HOST, False, None), None, check)

    def offer(self) -> str:
        return self._offer()

    @property
    def schedule(self) -> Schedule:
        """This rank's rounds for host arrays, without collectives. The group has to be open."""
        return self._with_check or self._negotiation.on_host().schedule

    def _steps(self, run: _Run, result: T, check: Check | None = None) -> Steps[T]:
        negotiation = self._negotiation
        # A rank whose peers are ahead never waits, and would do a whole task in its start.
        if run.is_task and self.group.scheduler.background and negotiation.weight > _SHORT_TASK:
            yield NOTHING
        with run.worker.labelled(self.name), run.held:
            flags = yield from self.agreed_flags(functools.partial(self._check, run), check)
            with aborting(self.name):
                rest = self._rest(run, flags)
                yield from begun(rest) if self._asks_for_flags else rest
        return result

    def _check(self, run: _Run) -> Check:
        """Host arrays take their first rounds along, so that a small call synchronises once."""
        group, negotiation = self.group, self._negotiation
        if run.flags is None:
            run.flags = negotiation.array_flags(run.arrays)
            if not run.flags & NO_DATA and self._with_check is not None:
                run.flags |= UNPREPARED
            elif self._asks_for_flags:
                run.flags |= NO_DATA | negotiation.call_flags(run.arrays, run.is_task, run.held)
            else:
                return NO_DATA
        call_hash = with_flags(self._hash, run.flags)
        if run.flags & NO_DATA:
            if self._is_checked:
                return (yield from compare_hashes(group, call_hash))
            return (yield from allreduce_flags(group, run.flags))
        schedule = self._with_check
        assert schedule is not None
        first, run.workspace = schedule.parts[0], Workspace(schedule, run.arrays, HOST)
        if first.transport != SHARED:
            return (
                yield from EagerMessages(group, run.workspace).carry_with_check(first, call_hash)
            )
        transport = SharedMemory(group, run.workspace, self._streams)
        flags = yield from transport.carry_with_check(first, call_hash)
        if transport.table and not schedule.scratch and len(run.arrays) <= MOST_REPEATED_ARRAYS:
            self.repeat_with(transport.table, call_hash)
        return flags

    def _rest(self, run: _Run, flags: int) -> Steps[None]:
        """Run the rounds that have not gone with the check."""
        if not flags & NO_DATA:
            assert self._with_check is not None
            agreed, done = Agreed(self._with_check), 1
        elif self._asks_for_flags:
            agreed, done = (yield from self._negotiation.agree(flags, run.worker, run.held)), 0
        else:
            agreed, done = self._negotiation.without_asking(run.worker), 0
        schedule, workspace = agreed.schedule, run.workspace if done else None
        if run.is_task:
            yield from wait_for_inputs(run.worker)
        for rounds in schedule.parts[done:]:
            workspace = workspace or Workspace(
                schedule, run.arrays, run.worker, agreed.mpi_sees_gpu
            )
            yield from self._transport(rounds, agreed, workspace).carry(rounds)
        if workspace:
            workspace.release()
        if run.is_task:
            yield from settle(run.worker)
        if run.tally:
            for part in schedule.parts:
                run.tally.count(
                    part.transport, part.bytes_sent, part.bytes_received, part.bytes_near
                )
            run.tally.finish()

    def _transport(self, rounds: Rounds, agreed: Agreed, workspace: Workspace) -> Transport:
        if rounds.transport == SHARED:
            return SharedMemory(self.group, workspace, self._streams)
        if rounds.transport == COLLECTIVES:
            return Collectives(self.group, workspace, agreed.sub_meshes, agreed.blocking)
        if rounds.transport == CUDA_IPC:
            buffers = current_settings().ipc_buffers
            assert buffers is not None
            return CudaIpc(self.group, workspace, buffers, agreed.ipc_halves)
        return Messages(self.group, workspace)

    # These depend on what the opening of the group brings.

    @functools.cached_property
    def _is_checked(self) -> bool:
        """Ranks that exchange data in one segment pass a barrier anyway, so the check is free."""
        return self._wants_check or bool(self.group.whole_segment and self._negotiation.moves_data)

    @functools.cached_property
    def _asks_for_flags(self) -> bool:
        return self._is_checked or (self._negotiation.has_options and not self._unasked)

    @functools.cached_property
    def _with_check(self) -> Schedule | None:
        return self._negotiation.with_check() if self._is_checked else None


class _Run:
    """One start of a request."""

    def __init__(
        self, arrays: Sequence[Array], worker: Worker, is_task: bool, tally: Tally | None
    ) -> None:
        self.arrays, self.worker, self.is_task, self.tally = arrays, worker, is_task, tally
        self.held = contextlib.ExitStack()
        """What has been set aside for it."""
        self.flags: int | None = None
        """This rank's."""
        self.workspace: Workspace | None = None
        """That of the rounds which went with the check."""

"""The one loop that runs rounds, and what it asks of a transport."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..device.base import Array, Worker
from ..plan.regions import BoxOps, packed_strides
from ..plan.rounds import COLLECTIVES, Message, Round
from ..plan.schedule import Rounds, Schedule
from ..runtime.group import Group
from ..runtime.tasks import NOTHING, Steps, Waiting


class Workspace:
    """The memory of one run of a schedule.

    Args:
        mpi_sees_gpu: Whether MPI is given GPU memory.
    """

    def __init__(
        self,
        schedule: Schedule,
        arrays: Sequence[Array],
        worker: Worker,
        mpi_sees_gpu: bool = False,
    ) -> None:
        self.schedule, self.worker, self.buffers = schedule, worker, arrays
        """``buffers`` has the call's arrays, and then the scratch arrays."""
        self.mpi_sees_gpu, self._borrowed = mpi_sees_gpu, None
        self.halves: Sequence[Array] = (None, None)
        """The bytes that MPI sees. Rounds use them in turn."""
        if schedule.round_bytes or schedule.scratch:
            borrowed = self._borrowed = worker.reserve(schedule, mpi_sees_gpu)
            size = schedule.round_bytes
            self.halves = borrowed.wire[:size], borrowed.wire[size : 2 * size]
            if schedule.scratch:
                scratch = [worker.view(borrowed.scratch, region) for region in schedule.scratch]
                self.buffers = [*arrays[: schedule.arrays], *scratch]

    def do(self, ops: BoxOps, messages: Sequence[Array]) -> None:
        """Do some of a round's operations, given the bytes of each of its messages."""
        if ops:
            self.worker.do(ops, [*self.buffers, *reversed(messages)])

    def release(self) -> None:
        """Give back what was borrowed."""
        if self._borrowed is not None:
            self.worker.release(self._borrowed)


@dataclass(slots=True)
class Exchange:
    """One round's messages on their way."""

    round: Round
    buffer: Array
    messages: list[Array] = field(default_factory=list)
    """Where each is packed, sends before receives. None if MPI uses one of the call's arrays."""
    payloads: list[Any] = field(default_factory=list)
    """What MPI is given."""
    waiting: Waiting = NOTHING
    batches: list[Any] = field(default_factory=list)
    """The messages that are not done yet, in reverse order."""


class Transport:
    """Carries some rounds of one run of a call. By itself it does only their local work."""

    overlaps = True
    """Whether a round may be packed and started before the last one is complete."""

    def __init__(self, group: Group, workspace: Workspace) -> None:
        self.group, self.workspace = group, workspace

    def carry(self, rounds: Rounds) -> Steps[None]:
        """For each round: pack, start the exchange, work meanwhile, wait for it and unpack."""
        workspace, worker = self.workspace, self.workspace.worker
        under_way: Exchange | None = None
        for number, now in enumerate(rounds):
            is_local = not (now.sends or now.receives or now.choice.transport == COLLECTIVES)
            if under_way and (now.depends or is_local or not self.overlaps):
                yield from self._complete(under_way)
                under_way = None
            if is_local:
                for ops in now.pack, now.local, now.unpack:
                    workspace.do(ops, ())
                continue
            exchange = Exchange(now, workspace.halves[number % 2])
            self.prepare(exchange)
            workspace.do(now.pack, exchange.messages)
            # Peers ignore streams: what they read must be complete, and what they overwrite read.
            if (fence := worker.fence()) is not None:
                while not fence.done:
                    if under_way:
                        self.group.test_all(under_way.waiting[0])
                    yield NOTHING
            self.start(exchange)
            workspace.do(now.local, ())
            if under_way:
                yield from self._complete(under_way)
            under_way = exchange
        if under_way:
            yield from self._complete(under_way)
        yield from self.finish()

    def prepare(self, exchange: Exchange) -> None:
        """Say where each message lies, in ``messages``."""
        raise NotImplementedError

    def start(self, exchange: Exchange) -> None:
        """Start the transfers."""
        raise NotImplementedError

    def test(self, exchange: Exchange) -> bool:
        """Tell whether the transfers are complete."""
        done: bool = self.group.test_all(exchange.waiting[0])
        return done

    def finish(self) -> Steps[None]:
        """Settle all with the peers, after the last round."""
        yield from ()

    def bytes_of_array(self, number: int, start: int, stop: int) -> Array | None:
        """Return some bytes of one of the call's arrays, if MPI can use that as it is."""
        workspace = self.workspace
        whole = workspace.worker.exposed(workspace.buffers[number], workspace.mpi_sees_gpu)
        return None if whole is None else whole.reshape(-1).view(np.uint8)[start:stop]

    def _complete(self, exchange: Exchange) -> Steps[None]:
        while not self.test(exchange):
            yield exchange.waiting
        self.workspace.do(exchange.round.unpack, exchange.messages)


def settle(worker: Worker) -> Steps[None]:
    """Wait until the work that has been queued on a GPU is done."""
    fence = worker.fence()
    while fence is not None and not fence.done:
        yield NOTHING


def wait_for_inputs(worker: Worker) -> Steps[None]:
    """Wait on the host for the user's stream, so that the other tasks can go on meanwhile."""
    while not worker.has_its_inputs():
        yield NOTHING


def run_in_array(message: Message, buffers: Sequence[Array]) -> tuple[int, int] | None:
    """If a message is one run of an array in C order, return the array and the run's first byte."""
    numbers = {region.buffer for region in message.regions}
    if len(numbers) != 1:
        return None
    array, runs = buffers[min(numbers)], list[range]()
    for region in message.regions:
        offset, strides = region.place_in(packed_strides(array.shape, array.dtype.itemsize))
        dense = packed_strides(region.shape, array.dtype.itemsize)
        if any(n > 1 and a != b for n, a, b in zip(region.shape, strides, dense, strict=True)):
            return None
        if runs and runs[-1].stop != offset:
            return None
        runs.append(range(offset, offset + math.prod(region.shape) * array.dtype.itemsize))
    return (min(numbers), runs[0].start) if sum(map(len, runs)) == message.nbytes else None

"""What the executor may ask of a transport."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..device.seam import Array, Place, Worker
from ..plan.rounds.batches import Batch
from ..plan.rounds.round import Message, Round
from ..runtime.channel import Channel
from ..runtime.tasks import Steps
from ..runtime.watch import NOTHING, Waiting


@dataclass(slots=True)
class Delivery:
    """One round on its way."""

    round: Round
    buffer: Array
    """The round's bytes, in memory that MPI may see."""
    outgoing: list[Place]
    incoming: list[Place]
    payloads: list[Any]
    """What MPI is to be given."""
    waiting: Waiting = NOTHING
    shared_bytes: int = 0
    """How many of its bytes go past MPI, through an outbox."""
    rooms: Sequence[Any] = ()
    """What MPI is to receive into."""
    batches: list[Batch] = field(default_factory=list)
    """The messages that are not done yet, in reverse order."""


class Transport:
    """Carries the rounds of one run of a call.

    For each round the executor calls `prepare`, packs, waits for the packing and calls `start`.
    Once the round has `landed` it unpacks, and calls `close`.
    """

    overlaps = True
    """Whether a round may be packed and started before the last one has landed."""

    def __init__(self, channel: Channel, worker: Worker, arrays: Sequence[Array]) -> None:
        self.channel, self.worker, self.arrays = channel, worker, arrays

    def prepare(self, delivery: Delivery) -> None:
        """Say where each message is to be packed, in ``outgoing``."""

    def start(self, delivery: Delivery) -> None:
        """Start the transfers."""

    def landed(self, delivery: Delivery) -> bool:
        """Tell whether the transfers are over. If so, ``incoming`` says where the messages are."""
        done: bool = self.channel.test_all(delivery.waiting[0])
        return done

    def close(self, delivery: Delivery) -> None:
        """Let go of a round whose unpacking has been started."""

    def finish(self) -> Steps[None]:
        """Settle all with the peers, before another transport's round or the end of the call."""
        yield from ()

    def bytes_of_array(self, number: int, start: int, stop: int) -> Array | None:
        """Return some bytes of one of the call's arrays, if MPI can use that as it is."""
        whole = self.worker.exposed(self.arrays[number])
        return None if whole is None else whole.reshape(-1).view(np.uint8)[start:stop]


def settle(worker: Worker) -> Steps[None]:
    """Wait until the work that has been queued on a GPU is done."""
    fence = worker.fence()
    while fence is not None and not fence.done:
        yield NOTHING


def wait_for_inputs(worker: Worker) -> Steps[None]:
    """Wait on the host for the user's stream, so that the other tasks can go on meanwhile."""
    while not worker.has_its_inputs():
        yield NOTHING


def run_in_array(message: Message, arrays: Sequence[Array]) -> tuple[int, int] | None:
    """If a message is one run of an array in C order, return the array and the run's first byte."""
    if not message.regions:
        return None
    number, runs = message.regions[0].array, []
    if any(region.array != number for region in message.regions):
        return None
    for region in message.regions:
        first = last = 0
        parts = region.index[: arrays[number].ndim]
        for extent, part in zip(arrays[number].shape, parts, strict=True):
            first, last = first * extent + part.start, last * extent + part.stop - 1
        if last + 1 - first != math.prod(part.stop - part.start for part in parts):
            return None
        runs.append(range(first, last + 1))
    if any(one.stop != other.start for one, other in itertools.pairwise(runs)):
        return None
    return number, runs[0].start * arrays[number].dtype.itemsize

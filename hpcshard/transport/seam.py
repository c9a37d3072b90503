"""What the executor may ask of a transport."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from ..device.seam import Array, Place, Worker
from ..plan.steps import Message, Round
from ..runtime.channel import Channel
from ..runtime.tasks import Steps
from ..runtime.watch import NOTHING, Waiting


@dataclass(slots=True)
class Delivery:
    """One round on its way."""

    round: Round
    buffer: Array
    """The round's bytes, in memory that MPI may see."""
    outgoing: list[Place] = field(default_factory=list)
    incoming: list[Place] = field(default_factory=list)
    payloads: list[Any] = field(default_factory=list)
    """What MPI is to be given."""
    waiting: Waiting = NOTHING
    shared_bytes: int = 0
    """How many of its bytes go past MPI, through an outbox."""


class Transport:
    """Carries the rounds of one run of a call.

    For each round the executor calls `prepare`, packs, waits for the packing and calls `start`.
    Once the round has `landed` it unpacks, and calls `close`.
    """

    overlaps: ClassVar[bool] = True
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

    def run_in_array(self, message: Message) -> tuple[int, int] | None:
        """If MPI can use a message where it lies, return the array's number and the first byte."""
        if not message.regions or any(r.array != message.regions[0].array for r in message.regions):
            return None
        array = self.arrays[message.regions[0].array]
        if self.worker.exposed(array) is None:
            return None
        runs = [_run_of(array.shape, region.index) for region in message.regions]
        first = end = runs[0][0]
        for start, stop, count in runs:
            if start != end or stop - start != count:
                return None
            end = stop
        return message.regions[0].array, first * array.dtype.itemsize

    def bytes_of_array(self, number: int, start: int, stop: int) -> Array:
        """Return some bytes of an array that MPI can use as it is."""
        whole: Any = self.worker.exposed(self.arrays[number])
        return whole.reshape(-1).view(np.uint8)[start:stop]


def settle(worker: Worker) -> Steps[None]:
    """Wait until the work that has been queued on a GPU is done."""
    fence = worker.fence()
    while fence is not None and not fence.done:
        yield NOTHING


def _run_of(shape: Sequence[int], index: Sequence[Any]) -> tuple[int, int, int]:
    """Return where a box starts and ends in its array's C order, and how many elements it has."""
    first = last = 0
    for extent, part in zip(shape, index, strict=False):
        first, last = first * extent + part.start, last * extent + part.stop - 1
    return first, last + 1, math.prod(part.stop - part.start for part in index[: len(shape)])

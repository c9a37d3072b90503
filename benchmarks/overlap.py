"""How much of a task's time is hidden behind a sleep, and behind work of the same length."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

import numpy as np

import hpcshard as hs

from .harness import RANK, SIZE, WORLD, Row, race, verify

ALONE, BESIDE, BOTH = "the call alone", "the other thing alone", "both"


def overlap() -> Iterator[Row]:
    """A 64 MiB all_reduce. The ratio is the share of its time that is hidden."""
    array = np.ones(16 << 20, np.float32)
    hs.all_reduce(array, async_op=True).wait()
    verify("a task", array, np.full(array.shape, SIZE))

    def call() -> None:
        hs.all_reduce(array, "max")

    def hidden(case: str, other: Callable[[], object]) -> Row:
        def both() -> None:
            task = hs.all_reduce(array, "max", async_op=True)
            other()
            task.wait()

        seconds = race({ALONE: call, BESIDE: other, BOTH: both}, 21)
        saved = seconds[ALONE] + seconds[BESIDE] - seconds[BOTH]
        most = min(seconds[ALONE], seconds[BESIDE])  # the machine's speed drifts
        return Row(f"64 MiB all_reduce {case}", "the time hidden", most, saved)

    length = race({ALONE: call}, 5)[ALONE]
    yield hidden("beside a sleep of twice its length", lambda: time.sleep(2 * length))
    with _a_core_to_spare() as computing:
        length = race({ALONE: call}, 5)[ALONE]
        yield hidden("beside NumPy", computing(_work_of(length)))


def _work_of(seconds: float) -> Callable[[], None]:
    """Give arithmetic that takes so much CPU time, in passes of about a millisecond."""
    values = np.linspace(0, 1, 100_000)
    result = np.empty_like(values)

    def work() -> None:
        end = time.thread_time() + seconds
        while time.thread_time() < end:
            np.sin(values, result)

    return work


@contextlib.contextmanager
def _a_core_to_spare() -> Iterator[Callable[[Callable[[], None]], Callable[[], None]]]:
    """Give a wrapper for the work. Without two cores for each rank, only rank 0 does it.

    It then has the first core to itself, and all communication is kept to the others.
    """
    own = os.sched_getaffinity(0)
    cores = sorted(set().union(*WORLD.allgather(own)))
    if WORLD.allreduce(len(own) > 1) == SIZE and len(cores) >= 2 * SIZE:
        yield lambda work: work
        return

    def pin_all_threads(allowed: set[int]) -> None:
        for thread in threading.enumerate():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.native_id, allowed)

    def on_the_first_core(work: Callable[[], None]) -> None:
        os.sched_setaffinity(0, cores[:1])
        work()
        os.sched_setaffinity(0, cores[1:] or cores)

    pin_all_threads(set(cores[1:] or cores))
    yield lambda work: lambda: None if RANK else on_the_first_core(work)
    pin_all_threads(own)

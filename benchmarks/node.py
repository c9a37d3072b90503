"""A rank's own work in a call, by group size: ``mpiexec -n 32 python -m benchmarks.node``.

Waits are left out, so the figures mean the same when ranks share cores.
"""

import contextlib
import os
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np

import hpcshard as hs
from hpcshard.device import host
from hpcshard.plan.description import format_table
from hpcshard.runtime.channel import Channel
from hpcshard.runtime.job import current_job
from hpcshard.runtime.links.board import Board

from .harness import PLACEMENTS, RANK, SIZE, WORLD

CASES = ("S0", "S1"), ("S0", "R"), ("P", "S0"), ("P", "R")
GROUPS = [size for size in (2, 8, 16, 32) if size <= SIZE]
COUNTED = {
    host.Host.copy.__code__: "NumPy",
    host.Host.reduce.__code__: "NumPy",
    host._reduce_stack.__code__: "NumPy",
    Channel.send.__code__: "MPI",
    Channel.receive.__code__: "MPI",
    Board.arrive.__code__: "rounds",
}


def prepared(size: int, side: int, before: str, after: str) -> Callable[[], object]:
    """Give a reshard of a square float32 array among the first so many ranks."""
    mesh = hs.ProcessMesh(range(size))
    x, out = (hs.zeros((side, side), mesh, [PLACEMENTS[p]], device="cpu") for p in (before, after))
    plan = hs.plan_reshard(x.layout, out.layout, x.dtype)
    return lambda: hs.reshard(x, plan, out=out)


@contextlib.contextmanager
def waits_apart() -> Iterator[list[float]]:
    """Have blocking calls wait outside any trace, and list the CPU time that each wait takes."""
    waits: list[float] = []

    def run(name: str, line: Any, steps: Any) -> None:
        for requests, _ in steps:
            started, tracer = time.thread_time(), sys.gettrace()
            sys.settrace(None)
            wait_for(requests)
            sys.settrace(tracer)
            waits.append(time.thread_time() - started)

    def wait_for(requests: Any) -> None:
        while not all(request.Get_status() for request in requests):
            os.sched_yield()

    with mock.patch.object(current_job().engine, "run", run):
        yield waits


def counts_of(call: Callable[[], object]) -> Counter[str]:
    """Count a call's rounds, lines of Python, copies or reductions by NumPy, and MPI's requests."""
    counts: Counter[str] = Counter()

    def tracer(frame: Any, event: str, argument: Any) -> Any:
        if event == "call" and frame.f_code in COUNTED:
            counts[COUNTED[frame.f_code]] += 1
        counts["lines"] += event == "line" and "hpcshard" in frame.f_globals["__name__"]
        return None if frame.f_code is Board.all_have_arrived.__code__ else tracer

    call(), call()  # a round is bound to each side of a board when it first comes there
    with waits_apart():
        sys.settrace(tracer)
        call()
        sys.settrace(None)
    return counts


def cpu_seconds(call: Callable[[], object], calls: int) -> float:
    """Return the median CPU time of a call, without its waits."""
    times = []
    with waits_apart() as waits:
        for _ in range(calls):
            waits.clear()
            started = time.thread_time()
            call()
            times.append(time.thread_time() - started - sum(waits))
    return statistics.median(times)


def most_per_round(size: int, call: Callable[[], object]) -> dict[str, float]:
    """Give all ranks the largest of each count per round, among the first so many."""
    counts = counts_of(call) if size > RANK else Counter()
    names = "lines", "NumPy", "MPI"
    numbers = np.array([counts[name] / (counts["rounds"] or 1) for name in names])
    hs.all_reduce(numbers, "max")
    return dict(zip(names, numbers.tolist(), strict=True))


def main() -> None:
    table = [["case", *(f"{size} ranks" for size in GROUPS)]]
    for side in 64, 67, 512, 515:
        for before, after in CASES:
            table.append([f"{side} x {side}, {before} to {after}"])
            for size in GROUPS:
                call = prepared(size, side, before, after)
                counts = most_per_round(size, call)
                seconds = cpu_seconds(call, 21) if size > RANK else 0
                request = WORLD.Ibarrier()
                while not request.Test():
                    time.sleep(1e-3)
                seconds = statistics.median(WORLD.allgather(seconds)[:size])
                numbers = " / ".join(f"{count:.0f}" for count in counts.values())
                table[-1].append(f"{1e6 * seconds:.0f} us, {numbers}")
    if RANK == 0:
        print("CPU time per call; per round, lines of Python / NumPy's passes / MPI's requests")
        print(format_table(table))


if __name__ == "__main__":
    main()

"""Timing contenders in turn, and collecting the ratios."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from mpi4py import MPI

import hpcshard as hs

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
MESH = hs.ProcessMesh(range(SIZE), ["x"])
PLACEMENTS = {"S0": hs.Shard(0), "S1": hs.Shard(1), "R": hs.Replicate(), "P": hs.Partial()}
OURS = "hpcshard"
SIZES = (8, 41, 200), (64, 41, 200), (512, 101, 1), (4096, 11, 1)
"""Sides of square float32 arrays of 256 B, 16 KiB, 1 MiB and 64 MiB, with rounds and calls."""


@dataclass
class Row:
    """One comparison."""

    case: str
    peer: str
    ours: float
    theirs: float
    unit: str = "s"


def race(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int = 21,
    calls: int = 1,
    prepare: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    """Return each contender's seconds per call: the median over rounds, of the slowest rank.

    They take turns within each round, so that a drift of the machine hits all alike. The first
    round is a warm-up. ``prepare`` runs, untimed, before each turn.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    order = list(contenders.items())
    for _ in range(rounds + 1):
        order.append(order.pop(0))
        for name, run in order:
            prepare()
            hs.barrier()
            started = time.perf_counter()
            for _ in range(calls):
                run()
            elapsed = np.array((time.perf_counter() - started) / calls)
            hs.all_reduce(elapsed, "max")
            times[name].append(float(elapsed))
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def rewriting(array: np.ndarray) -> Callable[[], None]:
    """Give a ``prepare`` that writes an input, as a program would. Else peers keep it cached."""
    return functools.partial(np.copyto, array, array.copy())


def rows(case: str, seconds: Mapping[str, float]) -> list[Row]:
    """Compare hpcshard with each of the others that took part in a race."""
    return [Row(case, peer, seconds[OURS], time) for peer, time in seconds.items() if peer != OURS]


def pattern(shape: tuple[int, ...], placement: str, dtype: str = "float32") -> hs.DistTensor:
    """Make a host tensor whose values show their place; the terms of a Partial are all equal."""

    def values(*index: np.ndarray) -> np.ndarray:
        return sum((i * (7 * k + 1) % 251).astype(dtype) for k, i in enumerate(index))

    place = PLACEMENTS["R" if placement == "P" else placement]
    x = hs.fromfunction(values, MESH, [place], shape, device="cpu")
    return hs.dtensor_from_local(x.local, MESH, [PLACEMENTS[placement]], shape=shape)


def verify(name: str, found: object, expected: np.ndarray) -> None:
    """Refuse to report the time of a wrong result."""
    if not np.array_equal(np.asarray(found).reshape(expected.shape), expected):
        raise AssertionError(f"{name} gave a wrong result on rank {RANK}")

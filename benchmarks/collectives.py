"""Collectives on plain arrays, beside the mpi4py call for each."""

import functools
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from mpi4py import MPI

import hpcshard as hs
from hpcshard.plan.description import format_bytes

from .harness import OURS, RANK, SIZE, SIZES, WORLD, Row, race, rewriting, rows, verify


def collectives() -> Iterator[Row]:
    """Those that match the four reshards, on float32 arrays of 256 bytes to 64 MiB."""
    for side, rounds, calls in SIZES:
        yield from _basic(-(-side * side // SIZE**2) * SIZE**2, rounds, calls)


def _basic(length: int, rounds: int, calls: int) -> Iterator[Row]:
    whole, part = _values(length), _values(length // SIZE)
    gathered, scattered = np.empty_like(whole), np.empty_like(part)
    cases = [
        ("all_to_all_single", "Alltoall", part, scattered),
        ("all_gather_single", "Allgather", part, gathered),
        ("reduce_scatter_single", "Reduce_scatter_block", whole, scattered),
    ]
    size = format_bytes(4 * length)
    for name, peer, input, output in cases:
        contenders = {
            OURS: functools.partial(getattr(hs, name), output, input),
            peer: functools.partial(getattr(WORLD, peer), input, output),
        }
        _compare(contenders, output)
        yield from rows(f"{name}, {size}", race(contenders, rounds, calls, rewriting(input)))

    contenders = {
        OURS: functools.partial(hs.all_reduce, whole),
        "Allreduce": functools.partial(WORLD.Allreduce, MPI.IN_PLACE, whole),
    }
    _compare(contenders, whole)
    whole[...] = 0  # other values would grow from call to call
    yield from rows(f"all_reduce, {size}", race(contenders, rounds, calls, rewriting(whole)))


def exchanges() -> Iterator[Row]:
    """16 KiB in all, where each rank knows only the shapes of its own pieces."""
    length = -(-4096 // SIZE**2) * SIZE**2
    whole, part = _values(length), _values(length // SIZE)
    parts, root = list(whole.reshape(SIZE, -1)) if RANK == 0 else None, whole if RANK == 0 else None
    cases = {
        "gather": (
            lambda: hs.gather(part, parts),
            "Gather",
            lambda: WORLD.Gather(part, root),
            whole if RANK == 0 else np.empty(0),
        ),
        "scatter": (
            lambda: hs.scatter(part, parts),
            "Scatter",
            lambda: WORLD.Scatter(root, part),
            part,
        ),
    }
    for name, (ours, peer, theirs, result) in cases.items():
        _compare(contenders := {OURS: ours, peer: theirs}, result)
        yield from rows(f"{name}, 16 KiB", race(contenders, 41, 100))
    yield from _with_splits(length // SIZE, kinds=1)
    yield from _with_splits(length // SIZE, kinds=5000)


def _with_splits(length: int, kinds: int) -> list[Row]:
    """An all_to_all_single whose splits are the same each time, or have never been seen."""
    rng, count = np.random.default_rng(0), 100 * 22
    cases = []
    for _ in range(min(kinds, count)):
        table = rng.multinomial(length, [1 / SIZE] * SIZE, SIZE) + rng.integers(0, 99, (SIZE, SIZE))
        sent, received = table[RANK].tolist(), table[:, RANK].tolist()
        cases.append((np.empty(sum(received), np.float32), _values(sum(sent)), received, sent))
    turns = {OURS: 0, "Alltoallv": 0}

    def ours() -> None:
        turns[OURS] += 1
        output, input, received, sent = cases[turns[OURS] % len(cases)]
        hs.all_to_all_single(output, input, received, sent)

    def theirs() -> None:
        turns["Alltoallv"] += 1
        output, input, received, sent = cases[turns["Alltoallv"] % len(cases)]
        WORLD.Alltoallv([input, sent], [output, received])

    _compare(contenders := {OURS: ours, "Alltoallv": theirs}, cases[1 % len(cases)][0])
    seconds = race(contenders, 20, 100)
    return rows(f"all_to_all_single, 16 KiB, {'new' if kinds > 1 else 'same'} splits", seconds)


def _compare(contenders: Mapping[str, Callable[[], object]], result: np.ndarray) -> None:
    """Refuse calls that give different results."""
    found = []
    for run in contenders.values():
        result[...] = RANK + 1
        run()
        found.append(result.copy())
    verify(OURS, *found)


def _values(length: int) -> np.ndarray:
    return ((np.arange(length) + 7 * RANK) % 251).astype(np.float32)

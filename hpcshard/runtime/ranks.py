"""Sets of ranks as sorted runs, which stay short in messages to ranks and to people."""

from collections.abc import Iterable

Runs = list[list[int]]
"""Sorted, disjoint ``[start, stop]`` pairs; ``stop`` is excluded."""

_MOST_RUNS_SHOWN = 8


def to_runs(ranks: Iterable[int]) -> Runs:
    """Compress ranks, given in any order."""
    return join_runs([[rank, rank + 1] for rank in ranks])


def join_runs(runs: Runs) -> Runs:
    """Sort runs, and merge those that touch."""
    joined: Runs = []
    for start, stop in sorted(runs):
        if joined and start <= joined[-1][1]:
            joined[-1][1] = max(joined[-1][1], stop)
        else:
            joined.append([start, stop])
    return joined


def from_runs(runs: Runs) -> list[int]:
    """List the ranks of runs."""
    return [rank for start, stop in runs for rank in range(start, stop)]


def name_ranks(runs: Runs) -> str:
    """Write runs for people.

    >>> name_ranks([[0, 3], [5, 6]]), name_ranks([[3, 4]])
    ('ranks 0-2, 5', 'rank 3')
    """
    count = sum(stop - start for start, stop in runs)
    words = [str(a) if b == a + 1 else f"{a}-{b - 1}" for a, b in runs[:_MOST_RUNS_SHOWN]]
    more = f", ... ({count} in all)" if len(runs) > _MOST_RUNS_SHOWN else ""
    return f"rank{'s' * (count != 1)} {', '.join(words)}{more}"

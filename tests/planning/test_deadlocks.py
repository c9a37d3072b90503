"""Which states of the ranks are a certain deadlock."""

import pytest

from hpcshard.runtime.deadlocks import deadlocked, describe
from hpcshard.runtime.ranks import to_runs


def waits(is_blocked=True, tasks=(), **late):
    """The state of a rank whose threads wait in some queues, for some peers in each."""
    return {
        "progress": 0,
        "calls": dict.fromkeys([*late, *tasks], "barrier"),
        "late": {queue: to_runs(peers) for queue, peers in late.items()},
        "awaited": list(late),
        "is_blocked": is_blocked,
        "has_exited": not late,
        "line": "",
    }


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        ({0: waits(a=[1]), 1: waits(b=[0])}, {0, 1}),
        ({0: waits(a=[1]), 1: waits()}, {0}),
        ({0: waits(a=[1]), 1: waits(a=[2]), 2: waits(b=[0])}, {0, 1, 2}),
        ({0: waits(a=[1, 9]), 1: waits(b=[0]), 2: waits(c=[9])}, {0, 1}),
        ({0: waits(a=[1]), 1: waits(a=[0])}, set()),
        ({0: waits(a=[1]), 1: waits(b=[9])}, set()),
        ({0: waits(a=[1]), 1: waits(False, b=[0])}, set()),
        ({0: waits(a=[1]), 1: waits(b=[0], c=[9])}, set()),
        ({0: waits(a=[1]), 1: waits(tasks="a", b=[0])}, set()),
        ({0: waits(a=[1]), 1: waits(tasks="a")}, set()),
    ],
    ids=[
        "two calls",
        "an exit",
        "through a peer in the same call",
        "beside a slow rank",
        "a slow transfer",
        "a slow rank",
        "a free thread",
        "a thread whose wait can end",
        "a task",
        "a task at exit",
    ],
)
def test_only_what_can_never_end_is_a_deadlock(states, expected):
    assert deadlocked(states) == expected


def test_a_long_pipeline_and_its_short_report():
    states = {rank: waits(**{str(rank): [rank + 1]}) for rank in range(20_000)}
    assert not deadlocked(states)
    states[20_000] = waits(last=[0])
    assert deadlocked(states) == set(states) and describe(states, states).count("\n") == 9

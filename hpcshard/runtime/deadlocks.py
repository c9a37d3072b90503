"""Who waits for whom: finding a certain deadlock in the states of the ranks, and saying so."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import TypedDict

from .ranks import Runs, from_runs, name_ranks, to_runs

_MOST_LINES = 8


class State(TypedDict):
    """What a rank that is waiting says of itself. Queues go by a name that all their ranks know."""

    progress: int
    """It changes whenever a call gets further."""
    calls: dict[str, str]
    """The first call of each queue."""
    late: dict[str, Runs]
    """The peers that it waits for there, unless these are known to have begun the call."""
    awaited: list[str]
    """The queues on which its threads wait."""
    is_blocked: bool
    """Whether it has no thread that could make another call meanwhile."""
    has_exited: bool
    line: str
    """Where in the user's program it is."""


States = Mapping[int, State]
"""By rank. One that is busy outside hpcshard has none."""


def absent_by_queue(states: States) -> dict[str, set[int]]:
    """Find, for each queue, the ranks that are waited for and have no call in it."""
    absent: dict[str, set[int]] = defaultdict(set)
    for state in states.values():
        for queue, late in state["late"].items():
            absent[queue] |= {rank for rank in from_runs(late) if not has_come(states, rank, queue)}
    return absent


def has_come(states: States, rank: int, queue: str) -> bool:
    """Tell whether a rank has a call in a queue."""
    return rank in states and queue in states[rank]["calls"]


def deadlocked(states: States) -> set[int]:
    """Return the ranks whose waits can never end, whatever the other ranks do.

    A call can end if all who are absent from it can come. A rank can come if it is not blocked, or
    if a call that it waits for can end.
    """
    blocked = {rank for rank, state in states.items() if state["is_blocked"] and state["awaited"]}
    exited = {rank for rank, state in states.items() if state["has_exited"]}
    blocked -= exited
    unable = blocked | exited
    lacking = {queue: ranks & unable for queue, ranks in absent_by_queue(states).items()}
    needed_in, waiting_in, free = defaultdict(list), defaultdict(list), []
    for queue, ranks in lacking.items():
        for rank in ranks:
            needed_in[rank].append(queue)
    for rank in blocked:
        for queue in states[rank]["awaited"]:
            waiting_in[queue].append(rank)
            if not (lacking.get(queue) and states[rank]["late"].get(queue)):
                free.append(rank)
    for rank in free:  # which grows meanwhile
        if rank in blocked:
            blocked.remove(rank)
            for queue in needed_in[rank]:
                lacking[queue].remove(rank)
                free += [] if lacking[queue] else waiting_in[queue]
    return blocked


def describe(states: States, ranks: Collection[int]) -> str:
    """Say what some ranks are doing, in one line for those that do the same."""
    absent, alike = absent_by_queue(states), defaultdict(list)
    names = {queue: name_ranks(to_runs(some)) for queue, some in absent.items() if some}
    for rank in sorted(ranks):
        state = states.get(rank)
        if state and state["has_exited"]:
            doing = "exited"
        elif state and state["awaited"] and (queue := state["awaited"][0]) in state["calls"]:
            doing = f"waiting in {state['calls'][queue]}{state['line']}"
            doing += f", for {names[queue]}" if queue in names else ""
        else:
            doing = "busy outside hpcshard, or stopped"
        alike[doing].append(rank)
    lines = [f"\n  {name_ranks(to_runs(some))}: {doing}" for doing, some in alike.items()]
    return "".join(lines[:_MOST_LINES]) + "\n  ..." * (len(lines) > _MOST_LINES)

"""How many of a round's messages are under way at once. Networks abort when there are too many."""

from collections.abc import Sequence

from .rounds import RING, Message, Round

MOST_OPEN = 32
"""The requests of one round. Two rounds may overlap."""

Batch = tuple[Sequence[int], Sequence[int]]
"""The numbers of some receives of a round, and of some sends."""


def batches_of(now: Round, rank: int) -> list[Batch]:
    """Cut a round into batches, each of which is posted when the last is done.

    Both ends of a message order it by the distance from its sender to its receiver. So the first
    unfinished message of the job is always posted at both ends, and there is no deadlock.
    """
    if len(now.sends) + len(now.receives) <= MOST_OPEN:
        return [(range(len(now.receives)), range(len(now.sends)))]

    def by_distance(messages: list[Message], sign: int) -> dict[int, int]:
        return {sign * (m.peer - rank) % RING: number for number, m in enumerate(messages)}

    receives, sends = by_distance(now.receives, -1), by_distance(now.sends, 1)
    assert len(receives) + len(sends) == len(now.receives) + len(now.sends)
    batches: list[tuple[list[int], list[int]]] = [([], [])]
    for distance in sorted(receives.keys() | sends.keys()):
        if sum(map(len, batches[-1])) > MOST_OPEN - 2:
            batches.append(([], []))
        for numbers, messages in zip(batches[-1], (receives, sends), strict=True):
            numbers += [messages[distance]] if distance in messages else []
    return list(batches)

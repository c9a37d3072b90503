"""Shipments: the calls that move joined waves between the arrays and a file's blocks."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ...execute.call import Call
from ...plan.rounds.schedule import Leg
from .ranks import FileRanks
from .waves import Part, Waves, joined_waves

_BUDGET = 32 << 20  # the rest of the default 64 MiB is for the blocks
_MOST_AHEAD, _MOST_KEPT = 256, 2048  # in the units of `Shipment.weight`


class Shipment(NamedTuple):
    """Some waves, and the call whose operands are the two ends of each in turn."""

    waves: Waves
    call: Call

    @property
    def weight(self) -> int:
        """Its rounds and rows of tables, which take memory."""
        return len(self.call.schedule.rounds) + len(self.waves) * self.call.channel.size


def plan_reading(ranks: FileRanks, parts: Sequence[Part]) -> Iterator[Shipment]:
    """Plan the way from the blocks."""
    return _planned(ranks, joined_waves(parts, outward=False), _MOST_AHEAD)


def plan_writing(ranks: FileRanks, parts: Sequence[Part], ahead: int) -> Iterator[Shipment]:
    """Plan the way to the blocks, at most ``ahead`` shipments at a time.

    Planning costs as much as copying, and a job saves the same arrays again and again. So the last
    plans are kept, unless they are large.
    """
    case: Any = tuple((part.entry._replace(attrs=None), *part[1:]) for part in parts)
    if kept := _kept(ranks.channel, ranks.operation, case):
        yield from kept
        return
    plan, weight = [], 0
    for shipment in _planned(ranks, joined_waves(parts, outward=True), ahead):
        weight += shipment.weight
        if weight <= _MOST_KEPT:
            plan.append(shipment)
        yield shipment
    if weight <= _MOST_KEPT:
        kept.extend(plan)


@functools.lru_cache(maxsize=2)  # a checkpoint, and the output
def _kept(*case: Any) -> list[Shipment]:
    return []


def _planned(ranks: FileRanks, joined: Iterable[Waves], most: int) -> Iterator[Shipment]:
    """Plan several shipments in a row: between two blocks, in cold caches, it takes far longer."""
    ahead: list[Shipment] = []
    known: dict[tuple[int, ...], Call] = {}  # a model's layers are alike; a call keeps its routes
    weight_ahead = weight_known = 0
    for waves in joined:
        if (routes := tuple(id(wave.route) for _, wave in waves)) not in known:
            if weight_known >= _MOST_AHEAD:
                known, weight_known = {}, 0
            legs = [Leg(wave.route, (2 * k, 2 * k + 1)) for k, (_, wave) in enumerate(waves)]
            facts = {"operation": ranks.operation}
            known[routes] = Call(facts, ranks.channel, legs, _BUDGET, checked=False)
            weight_known += Shipment(waves, known[routes]).weight
        ahead.append(Shipment(waves, known[routes]))
        weight_ahead += ahead[-1].weight
        if weight_ahead >= _MOST_AHEAD or len(ahead) >= most:
            yield from ahead
            ahead, weight_ahead = [], 0
    yield from ahead

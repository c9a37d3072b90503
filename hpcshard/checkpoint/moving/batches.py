"""Plans the reshards between tensors and file blocks, at most 4 MiB per rank at a time."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ...engine.request import Request
from ...plan.stages import TensorRoute
from .block_moves import BlockMoves, Part
from .ordering import ordered_moves
from .ranks import FileRanks

_BUDGET = 32 << 20  # the rest of the default 64 MiB is for the blocks
_MOST_AHEAD, _MOST_KEPT = 256, 2048  # in the units of `BlockBatch.weight`


class BlockBatch(NamedTuple):
    """Some moves, and the call whose operands are the two ends of each in turn."""

    moves: BlockMoves
    call: Request

    @property
    def weight(self) -> int:
        """Its rounds and rows of tables, which take memory."""
        return self.call.schedule.count + len(self.moves) * self.call.group.size


def plan_reading(ranks: FileRanks, parts: Sequence[Part]) -> Iterator[BlockBatch]:
    """Plan the way from the blocks."""
    return _planned(ranks, ordered_moves(parts, outward=False), _MOST_AHEAD, streams=True)


def plan_writing(ranks: FileRanks, parts: Sequence[Part], ahead: int) -> Iterator[BlockBatch]:
    """Plan the way to the blocks, at most ``ahead`` batches at a time.

    Planning costs as much as copying, and a job saves the same arrays again and again. So the last
    plans are kept, unless they are large.
    """
    case: Any = tuple((part.entry._replace(attrs=None), *part[1:]) for part in parts)
    if kept := _kept(ranks.group, ranks.operation, case):
        yield from kept
        return
    plan, weight = [], 0
    for batch in _planned(ranks, ordered_moves(parts, outward=True), ahead, streams=False):
        weight += batch.weight
        if weight <= _MOST_KEPT:
            plan.append(batch)
        yield batch
    if weight <= _MOST_KEPT:
        kept.extend(plan)


@functools.lru_cache(maxsize=2)  # a checkpoint, and the output
def _kept(*case: Any) -> list[BlockBatch]:
    return []


def _planned(
    ranks: FileRanks, joined: Iterable[BlockMoves], most: int, *, streams: bool
) -> Iterator[BlockBatch]:
    """Plan several batches in a row: between two blocks, in cold caches, it takes far longer.

    With ``streams`` results go past the cache. That suits a load's, but a save's are hashed next.
    """
    ahead: list[BlockBatch] = []
    known: dict[
        tuple[int, ...], Request
    ] = {}  # a model's layers are alike; a call keeps its routes
    weight_ahead = weight_known = 0
    for moves in joined:
        if (ids := tuple(id(move.route) for _, move in moves)) not in known:
            if weight_known >= _MOST_KEPT:
                known, weight_known = {}, 0
            routes = [
                TensorRoute(move.route, (2 * k, 2 * k + 1)) for k, (_, move) in enumerate(moves)
            ]
            signature = {"operation": ranks.operation}
            known[ids] = Request(
                signature, ranks.group, routes, _BUDGET, checked=False, streams=streams
            )
            weight_known += BlockBatch(moves, known[ids]).weight
        ahead.append(BlockBatch(moves, known[ids]))
        weight_ahead += ahead[-1].weight
        if weight_ahead >= _MOST_AHEAD or len(ahead) >= most:
            yield from ahead
            ahead, weight_ahead = [], 0
    yield from ahead

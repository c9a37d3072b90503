"""Which transport carries which stage: a pure function of what the ranks have agreed on."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..layout.layout import Ints
from ..plan.rounds.lockstep import LARGEST_WHOLE
from ..plan.rounds.round import Way
from ..plan.rounds.schedule import Leg, Policy
from ..plan.rounds.streaming import LARGEST_ROUND, PIECE_BYTES
from ..plan.rounds.tiling import tile_of
from ..plan.steps import (
    ALL_GATHER,
    ALL_TO_ALL,
    COLLECTIVES,
    MESSAGES,
    SHARED,
    Pattern,
    Route,
    Stage,
    bytes_of,
)
from ..plan.trees import NODE, RADIX

AUTO = "auto"
PREFERENCES = AUTO, COLLECTIVES, SHARED, MESSAGES
GPU_BUDGET = 256 << 20

_LARGEST_TILE_OF_FEW = 256 << 10


class Terms(NamedTuple):
    """What all ranks of a call know about one run of it."""

    budget: int
    any_on_gpu: bool = False
    all_on_gpu: bool = False
    mpi_sees_gpu: bool = False
    dense: bool = False
    """Whether all arrays are C-contiguous, in native byte order."""
    collectives: bool = False
    """Whether MPI's collectives can be used."""
    outbox_bytes: int = 0
    """What a round may pack into a GPU's outbox; 0 without CUDA IPC."""
    board: bool = False
    """Whether the ranks have a board, and all arrays are on the host."""


class Choice:
    """The routes of a call under some terms, and the way of each stage.

    Args:
        nodes: The node of each rank of the job; None if it has one.
        members: The ranks of the call.
    """

    def __init__(
        self,
        legs: Sequence[Leg],
        terms: Terms,
        preference: str,
        nodes: Ints | None,
        members: Ints,
        rank: int,
    ) -> None:
        self.terms, self._preference, self._nodes = terms, preference, nodes
        self._near = frozenset(neighbours(members, nodes, rank) if terms.outbox_bytes else ())
        self._board = tuple(members.tolist()) if terms.board else ()
        self._on_several_nodes = nodes is not None and len(np.unique(nodes[members])) > 1
        self._crosses_nodes = functools.cache(functools.partial(_crosses_nodes, nodes))
        # Two rounds overlap. A GPU needs no temporaries, which leaves an eighth for scratch arrays.
        share = terms.budget * 7 // 16 if terms.all_on_gpu else terms.budget // 4
        self._buffer_bytes = max(min(share, LARGEST_ROUND), 1)
        self.legs = [leg._replace(route=self._route(leg.route)) for leg in legs]

    @property
    def policy(self) -> Policy:
        """What the schedule has to follow."""
        if not self.terms.any_on_gpu:
            return Policy(self.way)
        return Policy(self.way, min(self._buffer_bytes, self.terms.outbox_bytes or LARGEST_ROUND))

    @functools.cached_property
    def ways(self) -> list[Way]:
        """The ways that the call's stages take, in the same order on all ranks."""
        return list(dict.fromkeys(self.way(s) for leg in self.legs for s in leg.route.stages))

    def way(self, stage: Stage) -> Way:
        """Say how a stage travels."""
        terms, pattern, buffer_bytes = self.terms, stage.pattern, self._buffer_bytes
        if self._suits_the_board(stage):
            return Way(SHARED, in_step=True, board=self._board)
        if pattern and self._suits_a_collective(stage):
            if not terms.any_on_gpu:  # what is packed should stay in the cache
                peers = pattern.size - 1
                buffer_bytes = min(buffer_bytes, 2 * PIECE_BYTES * peers)
            whole = self._goes_whole(stage, buffer_bytes) and _within_reach(stage)
            return Way(COLLECTIVES, whole, True, pattern, buffer_bytes)
        if not terms.any_on_gpu:
            if self._preference == SHARED:
                return Way(SHARED)
            return Way(SHARED if self._preference == AUTO else MESSAGES, whole=stage.contiguous)
        whole = self._goes_whole(stage, buffer_bytes)
        if not terms.outbox_bytes or (whole and self._preference == AUTO):
            return Way(MESSAGES, whole, True, None, buffer_bytes)
        needs_buffer = self._crosses_nodes(pattern) if pattern else self._on_several_nodes
        buffer_bytes = buffer_bytes if needs_buffer else 0
        return Way(SHARED, False, True, None, buffer_bytes, terms.outbox_bytes, self._near)

    def _route(self, route: Route) -> Route:
        """Take the route with patterns if a collective carries it, or shared memory all of it."""
        terms = self.terms
        has_use = terms.collectives or terms.outbox_bytes or terms.board
        other = route.with_patterns() if has_use else None
        if other is None:
            return route
        if any(map(self._suits_a_collective, other.stages)):
            return other
        if all(map(self._suits_the_board, other.stages)):
            return other
        crossing = any(self._crosses_nodes(stage.pattern) for stage in other.stages)
        return other if self.terms.outbox_bytes and not crossing else route

    def _suits_the_board(self, stage: Stage) -> bool:
        tile = tile_of(stage) if self.terms.board else None
        if tile is None or stage.pattern is None:
            return False
        # Between two or three ranks a stream has few messages, and its ranks wait less.
        return stage.pattern.size > 3 or bytes_of(tile, stage.dtype) <= _LARGEST_TILE_OF_FEW

    def _suits_a_collective(self, stage: Stage) -> bool:
        pattern = stage.pattern
        if pattern is None or not self.terms.collectives:
            return False
        if self._preference == COLLECTIVES:
            return True
        if self._crosses_nodes(pattern):
            # Inside a collective a rank may have all others for peers, with all requests open.
            is_crowded = pattern.kind == ALL_TO_ALL and pattern.size > NODE
            return not (is_crowded or _repeats_on_a_node(self._nodes, pattern))
        # MPI then reads the peers' arrays themselves, which saves the pass through an outbox.
        whole = self.terms.mpi_sees_gpu and self._goes_whole(stage, self._buffer_bytes)
        return whole and _within_reach(stage)

    def _goes_whole(self, stage: Stage, buffer_bytes: int) -> bool:
        """Tell whether a stage that would take several rounds can do without a buffer."""
        terms = self.terms
        return (
            terms.dense
            and (terms.mpi_sees_gpu or not terms.any_on_gpu)
            and stage.reduction is None
            and sum(stage.load) * stage.dtype.itemsize > buffer_bytes
            and stage.surely_contiguous
        )


def neighbours(members: Ints, nodes: Ints | None, rank: int) -> list[int]:
    """List the other members that are on a rank's node."""
    near = members if nodes is None else members[nodes[members] == nodes[rank]]
    return [peer for peer in near.tolist() if peer != rank]


def _within_reach(stage: Stage) -> bool:
    """Tell whether a collective's displacements reach through the whole arrays."""
    sent, wanted = stage.traffic
    largest = max(sent, wanted) if stage.pattern and stage.pattern.kind == ALL_TO_ALL else wanted
    return largest * stage.dtype.itemsize <= LARGEST_WHOLE


def _crosses_nodes(nodes: Ints | None, pattern: Pattern | None) -> bool:
    if nodes is None or pattern is None:
        return nodes is not None
    return bool(np.ptp(nodes[pattern.mesh.mesh], axis=pattern.dims).any())


def _repeats_on_a_node(nodes: Ints | None, pattern: Pattern) -> bool:
    """Tell whether several ranks would each bring the same values into one node."""
    assert nodes is not None
    placed = nodes[pattern.mesh.mesh]
    gathered = pattern.dims if pattern.kind == ALL_GATHER and pattern.size > RADIX else ()
    dims = *pattern.replicated, *gathered
    return any((np.diff(np.sort(placed, dim), axis=dim) == 0).any() for dim in dims)

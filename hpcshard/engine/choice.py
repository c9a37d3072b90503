"""Which transport carries which stage: a pure function of what the ranks have agreed on."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..layout.layout import Ints
from ..plan.patterns import over_all
from ..plan.rounds import COLLECTIVES, CUDA_IPC, LARGEST_MESSAGE, LOCAL, MESSAGES, SHARED, Choice
from ..plan.schedule import LARGEST_ROUND, Policy, host_buffer_bytes
from ..plan.stages import ALL_GATHER, ALL_TO_ALL, Pattern, Route, Stage, TensorRoute, bundle_limit
from ..plan.trees import NODE
from ..runtime.segment import round_bytes

AUTO = "auto"
PREFERENCES = AUTO, COLLECTIVES, SHARED, MESSAGES
GPU_BUDGET = 256 << 20


class Conditions(NamedTuple):
    """What all ranks of a call know about one run of it."""

    budget: int
    any_on_gpu: bool = False
    all_on_gpu: bool = False
    mpi_sees_gpu: bool = False
    dense: bool = False
    """Whether all arrays are C-contiguous, in native byte order."""
    collectives: bool = False
    """Whether MPI's collectives can be used."""
    ipc_bytes: int = 0
    """What a round may pack into a GPU's send buffer; 0 without CUDA IPC."""
    segments: bool = False
    """Whether the ranks of each node share memory, and all arrays are on the host."""
    transposed: bool = False
    """Whether the arrays are in Fortran order."""


class Chooser:
    """The routes of a call under some conditions, and the transports of each stage.

    Args:
        nodes: The node of each rank of the job; None if it has one.
        members: The ranks of the call.
    """

    def __init__(
        self,
        routes: Sequence[TensorRoute],
        conditions: Conditions,
        preference: str,
        nodes: Ints | None,
        members: Ints,
        rank: int,
    ) -> None:
        self._conditions, self._preference = conditions, preference
        placed = np.zeros_like(members) if nodes is None else nodes[members]
        self._nodes = nodes if np.ptp(placed) else None
        self._near = frozenset(members[placed == placed[members.searchsorted(rank)]].tolist())
        counts, budget = np.bincount(placed), conditions.budget
        fullest = int(counts.max())
        # All nodes cut their rounds alike, so these have to fit the smallest segment.
        smallest = int(counts.min(where=counts > 1, initial=fullest))
        shared_bytes = max(min(round_bytes(smallest), budget // 4), 1)
        self.shared = Choice(SHARED, 0, shared_bytes, self._near, fullest - 1)
        self._buffer_bytes = host_buffer_bytes(budget, len(members))
        if conditions.any_on_gpu:
            # Two rounds overlap. A GPU needs no temporaries, which leaves an eighth for scratch.
            share = budget * 7 // 16 if conditions.all_on_gpu else budget // 4
            self._buffer_bytes = max(min(share, LARGEST_ROUND), 1)
        self._crosses_nodes = functools.cache(functools.partial(_crosses_nodes, self._nodes))
        taken: dict[int, Route] = {}
        for member in routes:
            if id(member.route) not in taken:
                taken[id(member.route)] = self._route(member.route)
        self.routes = [member._replace(route=taken[id(member.route)]) for member in routes]
        self._stages = [stage for route in taken.values() for stage in route.stages]
        self._choices = {id(stage): self._choose(stage) for stage in self._stages}

    @property
    def policy(self) -> Policy:
        """What the schedule has to follow."""
        conditions, bundle = self._conditions, bundle_limit(self._conditions.budget)
        if conditions.any_on_gpu:
            bundle = min(self._buffer_bytes, conditions.ipc_bytes or LARGEST_ROUND)
        choices = self._choices
        return Policy(
            lambda s: choices[id(s)], bundle, conditions.any_on_gpu, conditions.transposed
        )

    @functools.cached_property
    def choices(self) -> list[Choice]:
        """Those of all stages, in the same order on all ranks."""
        return list(dict.fromkeys(choice for some in self._choices.values() for choice in some))

    def _choose(self, stage: Stage) -> Sequence[Choice]:
        conditions, stays = self._conditions, self._stays_on_its_nodes(stage)
        if not (conditions.any_on_gpu or any(stage.load)):
            return [LOCAL]
        # A gather's bound counts what it packs once, which holds only in a round of its own kind.
        is_packed_once = stage.pattern and stage.pattern.kind != ALL_TO_ALL
        shared = self.shared._replace(pattern=stage.pattern if is_packed_once else None)
        if conditions.segments and stays:
            return [shared]
        by_mpi = Choice(MESSAGES, self._buffer_bytes, direct=self._is_direct(stage))
        if self._suits_a_collective(stage):
            direct = by_mpi.direct and _within_reach(stage)
            by_mpi = Choice(COLLECTIVES, self._buffer_bytes, pattern=stage.pattern, direct=direct)
        elif conditions.ipc_bytes and not (by_mpi.direct and self._preference == AUTO):
            buffer_bytes = 0 if stays else self._buffer_bytes
            return [Choice(CUDA_IPC, buffer_bytes, conditions.ipc_bytes, self._near)]
        # The terms of a sum have to arrive together, but copies within a node can go by themselves.
        is_divisible = not by_mpi.pattern or by_mpi.pattern.kind == ALL_TO_ALL
        if conditions.segments and stage.reduction is None and is_divisible:
            return [by_mpi._replace(near=self._near), shared]
        return [by_mpi]

    def _route(self, route: Route) -> Route:
        """Take the route with patterns, unless the general one sends less between nodes."""
        conditions = self._conditions
        can_share = conditions.segments or conditions.ipc_bytes
        other = route.with_patterns() if conditions.collectives or can_share else None
        if other is None:
            return route
        patterns = [stage.pattern for stage in other.stages if stage.pattern]
        if not any(map(self._crosses_nodes, patterns)):
            return other if can_share or any(map(self._suits_a_collective, other.stages)) else route
        if not conditions.collectives:
            return route
        repeats = any(_repeats_on_a_node(self._nodes, pattern) for pattern in patterns)
        if self._preference != AUTO or not (repeats or route.scratch):
            return other if any(map(self._suits_a_collective, other.stages)) else route
        # Its stages have no pattern of their own, but any transfers on a mesh are an all-to-all.
        pattern = route.mesh and over_all(ALL_TO_ALL, route.mesh)
        stages: Any = route.stages
        return (
            replace(route, stages=[replace(s, pattern=pattern) for s in stages])
            if pattern
            else route
        )

    def _stays_on_its_nodes(self, stage: Stage) -> bool:
        if self._nodes is None or (stage.pattern and not self._crosses_nodes(stage.pattern)):
            return True
        return stage.stays_within(self._nodes)

    def _suits_a_collective(self, stage: Stage) -> bool:
        pattern = stage.pattern
        if pattern is None or not self._conditions.collectives:
            return False
        if self._preference == COLLECTIVES:
            return True
        if not self._stays_on_its_nodes(stage):
            # Inside a collective a rank may have all others for peers, with all requests open.
            return pattern.kind != ALL_TO_ALL or pattern.size <= NODE
        # MPI then reads the peers' arrays themselves, which saves the pass through a send buffer.
        return self._conditions.mpi_sees_gpu and self._is_direct(stage) and _within_reach(stage)

    def _is_direct(self, stage: Stage) -> bool:
        """Tell whether a stage that would take several rounds can do without a buffer."""
        conditions = self._conditions
        return (
            conditions.dense
            and (conditions.mpi_sees_gpu or not conditions.any_on_gpu)
            and stage.reduction is None
            and sum(stage.load) * stage.dtype.itemsize > self._buffer_bytes
            and stage.contiguous
        )


def _within_reach(stage: Stage) -> bool:
    """Tell whether a collective's displacements reach through the whole arrays."""
    sent, wanted = stage.traffic
    largest = max(sent, wanted) if stage.pattern and stage.pattern.kind == ALL_TO_ALL else wanted
    return largest * stage.dtype.itemsize <= LARGEST_MESSAGE


def _crosses_nodes(nodes: Ints | None, pattern: Pattern) -> bool:
    return nodes is not None and bool(np.ptp(nodes[pattern.mesh.mesh], axis=pattern.dims).any())


def _repeats_on_a_node(nodes: Ints | None, pattern: Pattern) -> bool:
    """Tell whether several ranks would each bring the same values into one node."""
    assert nodes is not None
    placed = nodes[pattern.mesh.mesh]
    dims = *pattern.replicated, *(pattern.dims if pattern.kind == ALL_GATHER else ())
    return any((np.diff(np.sort(placed, dim), axis=dim) == 0).any() for dim in dims)

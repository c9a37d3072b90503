"""Cutting one rank's transfers into rounds that fit a memory budget.

Small routes are bundled, and share one message per peer. Large stages are cut by `streaming` on the
host, and by `lockstep` for a GPU or a collective. On a board, `tiling` cuts all regular stages.

On the host the budget has four equal parts: the buffers of the two rounds that overlap, scratch
arrays, and the temporaries of a reduction.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...layout.dtypes import DType
from ...layout.values import Shape
from ..steps import (
    ALIGN,
    Copy,
    EndToEnd,
    LocalSteps,
    Span,
    Stage,
    aligned,
    bundle_limit,
    bytes_of,
    weight_of,
)
from ..steps import Leg as Leg
from .lockstep import Bound, InStep
from .round import Round, Way
from .streaming import Stream
from .tiling import Tiled

DEFAULT_BUDGET = 64 << 20

_SMALLEST_ALLOWANCE = 8 << 20  # bytes for a schedule itself, which else may take the budget again
_BYTES_PER_BOX = 2048


class Rounds:
    """The rounds of a schedule, of which only so many boxes are kept.

    The others are made anew in each run: under a small budget they would outweigh the arrays.
    """

    def __init__(self, most_boxes: int) -> None:
        self.buffer_bytes = self.outbox_bytes = 0
        """The most that any round needs."""
        self.moved_bytes = 0
        """What all rounds send and receive."""
        self._room, self.count = most_boxes, 0
        self._parts: list[Iterable[Round]] = []

    def add(self, part: Iterable[Round]) -> None:
        """Append rounds that can be gone through again."""
        kept: list[Round] | None = []
        for now in part:
            self.count += 1
            self.moved_bytes += sum(message.nbytes for message in now.sends + now.receives)
            self._room -= 1 + len(now.before) + len(now.meanwhile) + len(now.afterwards)
            self.outbox_bytes = max(self.outbox_bytes, now.outbox_bytes)
            if not (now.way.in_step and now.way.whole):
                self.buffer_bytes = max(self.buffer_bytes, now.nbytes)
            if kept is not None and (self._room >= 0 or not kept):  # a single round always stays
                kept.append(now)
            else:
                kept = None
        self._parts.append(part if kept is None else kept)

    def __iter__(self) -> Iterator[Round]:
        return itertools.chain.from_iterable(self._parts)

    def __len__(self) -> int:
        return self.count


@dataclass(frozen=True)
class Schedule:
    """All that one rank does in a call."""

    rounds: Rounds
    arrays: int
    """How many arrays the call has."""
    scratch: list[Span]
    """Extra arrays, numbered after the call's own, as they lie in one scratch buffer."""
    round_bytes: int
    scratch_bytes: int
    outbox_bytes: int
    """The most that a round packs for peers that read it on the GPU."""
    opening_bytes: int | None
    """If the first round has one message per peer on all ranks: a bound on the largest.

    It is 0 if that round is on a board.
    """

    @functools.cached_property
    def wire_bytes(self) -> int:
        """The size of the buffers of the rounds that may overlap."""
        return self.round_bytes * min(len(self.rounds), 2)


class Policy(NamedTuple):
    """What the transports ask of a schedule. All ranks of a call need the same."""

    way: Callable[[Stage], Way] = lambda stage: Way(whole=stage.contiguous)
    gpu_bundle_bytes: int | None = None
    """If any rank works on a GPU: the weight of the routes that may share a round."""


ON_HOST = Policy()


def schedule_of(
    legs: Sequence[Leg], rank: int, ranks: int, budget: int, policy: Policy = ON_HOST
) -> Schedule:
    """Schedule independent routes for one of so many ranks."""
    arrays = 1 + max((max(leg.arrays) for leg in legs), default=-1)
    builder = _Builder(rank, budget, policy, arrays)
    limit = bundle_limit(budget) if policy.gpu_bundle_bytes is None else policy.gpu_bundle_bytes
    for bundle in _bundles(legs, limit - 2 * ALIGN * ranks, budget // 8):
        builder.add(bundle)
    rounds, scratch = builder.rounds, builder.scratch
    return Schedule(
        rounds,
        arrays,
        scratch,
        round_bytes=aligned(rounds.buffer_bytes),
        scratch_bytes=max((s.offset + bytes_of(s.shape, s.dtype) for s in scratch), default=0),
        outbox_bytes=aligned(rounds.outbox_bytes),
        opening_bytes=builder.opening_bytes,
    )


def _bundles(legs: Sequence[Leg], most_weight: int, most_scratch: int) -> Iterator[list[Leg]]:
    """Group consecutive routes that fit into one round together."""
    bundle: list[Leg] = []
    total_weight = total_scratch = 0
    for leg in legs:
        scratch = sum(aligned(bytes_of(*array)) for array in leg.route.scratch)
        scratch += aligned(sum(bytes_of(how.shape, how.dtype) for how in leg.joined))
        weight = scratch + max(map(weight_of, leg.route.stages), default=0)
        total_weight, total_scratch = total_weight + weight, total_scratch + scratch
        if bundle and (total_weight > most_weight or total_scratch > most_scratch):
            yield bundle
            bundle, total_weight, total_scratch = [], weight, scratch
        bundle.append(leg)
    if bundle:
        yield bundle


class _Builder:
    def __init__(self, rank: int, budget: int, policy: Policy, arrays: int) -> None:
        self.rounds = Rounds(max(budget, _SMALLEST_ALLOWANCE) // _BYTES_PER_BOX)
        self.scratch: list[Span] = []
        self.opening_bytes: int | None = None
        self._rank, self._budget, self._policy, self._arrays = rank, budget, policy, arrays
        self._scratch_used = 0
        self._at_start = True

    def add(self, bundle: list[Leg]) -> None:
        self._scratch_used = 0
        parting: list[Round] = []
        routes = [(leg.route, self._number_arrays(leg, parting)) for leg in bundle]
        self._add_local([(route.begin, arrays) for route, arrays in routes if route.begin])
        for depth in range(max(len(route.stages) for route, _ in routes)):
            by_way: dict[Way, list[Bound]] = defaultdict(list)
            for route, arrays in routes:
                for stage in route.stages[depth : depth + 1]:
                    by_way[self._policy.way(stage)].append((stage, arrays))
            self._add_stages(by_way)
        self._add_local([(route.finish, arrays) for route, arrays in routes if route.finish])
        self.rounds.add(parting)

    def _add_stages(self, by_way: dict[Way, list[Bound]]) -> None:
        """Add stages that do not depend on each other."""
        small: list[Bound] = []
        for way, stages in by_way.items():
            if way.board:
                self.rounds.add(Tiled(stages, self._rank, way, self._budget))
                self.opening_bytes = 0 if self._at_start else self.opening_bytes
                self._at_start = False
            elif way.in_step:
                self.rounds.add(InStep(stages, self._rank, way, self._budget))
                self._at_start = False
            elif weight_of(stages[0][0]) > bundle_limit(self._budget):
                new_scratch = self._scratch_for_a_stage
                self.rounds.add(Stream(*stages[0], self._rank, way, self._budget, new_scratch))
            else:
                small += stages
                small_way = way
        if small:
            self.rounds.add(InStep(small, self._rank, small_way, self._budget))
            if self._at_start:
                self.opening_bytes = sum(s.traffic[1] * s.dtype.itemsize for s, _ in small)
        self._at_start = False

    def _add_local(self, work: list[tuple[LocalSteps, list[int]]]) -> None:
        """Add rounds without messages."""
        on_gpu = self._policy.gpu_bundle_bytes is not None
        renumbered = [
            [[_renumbered(op, arrays) for op in step] for step in steps(self._rank, on_gpu)]
            for steps, arrays in work
        ]
        for steps_together in itertools.zip_longest(*renumbered, fillvalue=[]):
            now = Round(Way(), barrier=True)
            now.meanwhile += itertools.chain(*steps_together)
            if now.meanwhile:
                self.rounds.add([now])
        self._at_start = self._at_start and not work

    def _number_arrays(self, leg: Leg, parting: list[Round]) -> list[int]:
        """A route's scratch arrays are -1, -2, and so on: the end of this list, backwards."""
        own = [self._join(leg, parting)] * 2 if leg.joined else leg.arrays
        return [*own, *reversed([self._scratch_for_the_bundle(*s) for s in leg.route.scratch])]

    def _join(self, leg: Leg, parting: list[Round]) -> int:
        """Lay a leg's inputs end to end in a scratch array, from which its outputs come later."""
        mesh, dtype = leg.joined[0].mesh, leg.joined[0].dtype
        sizes = [bytes_of(how.shape, dtype) for how in leg.joined]
        starts = itertools.accumulate(sizes, initial=self._scratch_used)
        spans = [Span(at, how.shape, dtype) for at, how in zip(starts, leg.joined, strict=False)]
        flat = self._scratch_for_the_bundle((sum(sizes) // dtype.itemsize,), dtype)
        if self._rank in mesh:
            inward = EndToEnd(leg.arrays[::2], spans, flat, inward=True)
            outward = EndToEnd(leg.arrays[1::2], spans, flat, inward=False)
            self.rounds.add([Round(Way(), barrier=True, meanwhile=inward)])
            parting.append(Round(Way(), barrier=True, meanwhile=outward))
        self._at_start = False
        return flat

    def _scratch_for_the_bundle(self, shape: Shape, dtype: DType) -> int:
        number = self._scratch_for_a_stage(shape, dtype)
        self._scratch_used += aligned(bytes_of(shape, dtype))
        return number

    def _scratch_for_a_stage(self, shape: Shape, dtype: DType) -> int:
        """Add a scratch array after those of the bundle, and return its number."""
        self.scratch.append(Span(self._scratch_used, shape, dtype))
        return self._arrays + len(self.scratch) - 1


def _renumbered(op: Any, arrays: Sequence[int]) -> Any:
    op = op._replace(target=op.target._replace(array=arrays[op.target.array]))
    if type(op) is not Copy:
        return op
    source: Any = op.source
    return op._replace(source=source._replace(array=arrays[source.array]))

"""The Schedule: one rank's rounds for all the routes of a call.

Small routes are bundled, and share one message per peer. On the host, the budget has a quarter for
each of the two rounds that overlap, an eighth for scratch arrays, and the rest for the temporaries
of NumPy, where it stands in for the compiled core.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..layout.dtypes import DType
from ..layout.values import Shape
from .converting import Converting
from .regions import ALIGN, BoxOp, BoxOps, Region, aligned, bytes_of, packed_strides, whole
from .rounds import EAGER, LOCAL, MESSAGES, SHARED, Choice, Cut, NumberedStage, Round, demands_of
from .stages import LocalSteps, Stage, TensorRoute, bundle_limit, weight_of

LARGEST_ROUND = 1 << 28
"""Bytes, whatever the budget."""

_CACHED_BYTES = 1 << 20  # what is packed for one peer on the host should stay in the cache
_SMALLEST_ALLOWANCE = 8 << 20  # bytes for a schedule itself, which else may take the budget again
_BYTES_PER_OP = 2048


class Policy(NamedTuple):
    """What the transports ask of a schedule. It has to mean the same on all ranks of a call."""

    choices: Callable[[Stage], Sequence[Choice]]
    """Gives the transports that carry a stage between them, in order."""
    bundle_bytes: int
    """The weight of the routes that may share a round."""
    on_gpu: bool = False
    transposed: bool = False
    """Whether boxes are packed in Fortran order."""
    check: Choice | None = None
    """The transport that can take the first round along with the check."""


def host_buffer_bytes(budget: int, ranks: int) -> int:
    """Return the most that a round of MPI's messages sends and receives among so many ranks."""
    return max(min(budget // 4, LARGEST_ROUND, 2 * _CACHED_BYTES * max(ranks - 1, 1)), 1)


def by_messages(budget: int, ranks: int) -> Policy:
    """Return the policy for host arrays and no other transport."""
    choices = [Choice(MESSAGES, host_buffer_bytes(budget, ranks))]
    return Policy(lambda stage: choices, bundle_limit(budget))


class Rounds:
    """Consecutive rounds that one transport carries."""

    def __init__(self, transport: str) -> None:
        self.transport = transport
        self.ops = 0
        self.bytes_sent = self.bytes_received = self.bytes_near = 0
        """The last counts, in both directions, what goes past MPI."""
        self.tables: list[Any] = []
        """What the transport has bound them to, for the next run."""
        self._parts: list[Iterable[Round]] = []

    def __iter__(self) -> Iterator[Round]:
        return itertools.chain.from_iterable(self._parts)


class Schedule:
    """All that one of so many ``ranks`` does in a call with independent routes.

    It keeps only so many operations. The other rounds are made anew in each run, because under a
    small budget they would outweigh the arrays.
    """

    def __init__(
        self, routes: Sequence[TensorRoute], rank: int, ranks: int, budget: int, policy: Policy
    ) -> None:
        self.parts: list[Rounds] = []
        self.count = 0
        """The number of rounds."""
        self.arrays = 1 + max((max(route.arrays) for route in routes), default=-1)
        self.scratch: list[Region] = []
        """More arrays, numbered after the call's own, as they lie in one scratch buffer."""
        self.scratch_bytes = self.round_bytes = self.shared_bytes = 0
        """The last two are the most that a round needs of its buffer, and for near ranks."""
        self.carries_check = False
        """Whether its first round goes with the check. That round changes no array before it."""
        self.most_ops = max(budget, _SMALLEST_ALLOWANCE) // _BYTES_PER_OP
        self._room, self._rank, self._budget, self._policy = self.most_ops, rank, budget, policy
        self._check, self._scratch_used = policy.check, 0
        for bundle in _bundles(routes, policy.bundle_bytes - 2 * ALIGN * ranks, budget // 8):
            self._add_bundle(bundle)
        self._settle_check(None, ())

    def __iter__(self) -> Iterator[Round]:
        return itertools.chain.from_iterable(self.parts)

    @property
    def wire_bytes(self) -> int:
        """The size of the buffers of the rounds that may overlap."""
        return self.round_bytes * min(self.count, 2)

    def _add_bundle(self, bundle: list[TensorRoute]) -> None:
        self._scratch_used, parting = 0, BoxOps()
        routes = [(member.route, self._number_buffers(member, parting)) for member in bundle]
        dtypes: dict[int, DType] = {}
        for member, (route, buffers) in zip(bundle, routes, strict=True):
            if member.dtypes:
                scratch = [dtype for _, dtype in reversed(route.scratch)]
                dtypes |= zip(buffers, [*member.dtypes, *scratch], strict=True)
        self._add_local([(route.begin, buffers) for route, buffers in routes if route.begin])
        by_depth: dict[int, dict[Choice, list[NumberedStage]]] = defaultdict(dict)
        for route, buffers in routes:
            depth = 0
            for stage in route.stages:
                depth += not stage.concurrent
                for choice in self._policy.choices(stage):
                    by_depth[depth].setdefault(choice, []).append((stage, buffers))
        for depth in sorted(by_depth):
            for choice, stages in by_depth[depth].items():
                for batch in _batches(stages, choice):
                    chosen = self._settle_check(choice, batch) or choice
                    how = {"transposed": self._policy.transposed, "on_gpu": self._policy.on_gpu}
                    cut = Cut(batch, chosen, self._rank, self._budget, **how)
                    rounds = Converting(cut, dtypes) if dtypes else cut
                    self._add(rounds, None if chosen is LOCAL else chosen.transport)
        self._add_local([(route.finish, buffers) for route, buffers in routes if route.finish])
        if parting:
            self._add([Round(LOCAL, local=parting)])

    def _settle_check(self, first: Choice | None, stages: Sequence[NumberedStage]) -> Choice | None:
        """Before the first work, decide if it goes with the check. Return an eager choice if so."""
        check, self._check = self._check, None
        if check is not None and check.transport == SHARED:
            self.carries_check = True
            if first is None or first.transport != SHARED:
                self._add([Round(check)], SHARED)
        elif check is not None and first is not None:
            largest = sum(stage.traffic[1] * stage.dtype.itemsize for stage, _ in stages)
            is_one_round = sum(demands_of(stage, first) for stage, _ in stages) <= 1
            self.carries_check = is_one_round and largest <= check.shared_bytes
            return first._replace(transport=EAGER) if self.carries_check else None
        return None

    def _add(self, rounds: Iterable[Round], transport: str | None = None) -> None:
        """Append rounds that can be gone through again. Local ones join the last transport's."""
        last = self.parts[-1].transport if self.parts else None
        if last in (None, EAGER) or transport not in (None, last):
            self.parts.append(Rounds(transport or MESSAGES))
        part = self.parts[-1]
        kept: list[Round] | None = []
        for now in rounds:
            self.count += 1
            self._room -= 1 + now.ops
            part.ops += 1 + now.ops
            part.bytes_sent += sum(message.nbytes for message in now.sends)
            part.bytes_received += sum(message.nbytes for message in now.receives)
            messages, near = (*now.sends, *now.receives), now.choice.near
            part.bytes_near += sum(message.nbytes for message in messages if message.peer in near)
            self.shared_bytes = max(self.shared_bytes, aligned(now.shared_bytes))
            if not now.choice.direct and transport != EAGER:
                self.round_bytes = max(self.round_bytes, aligned(now.buffer_bytes))
            if kept is not None and (self._room >= 0 or not kept):  # a single round always stays
                kept.append(now)
            else:
                kept = None
        part._parts.append(rounds if kept is None else kept)

    def _add_local(self, work: list[tuple[LocalSteps, list[int]]]) -> None:
        if work:
            self._settle_check(None, ())
        renumbered = [
            [
                [_renumbered(op, buffers) for op in step]
                for step in make(self._rank, self._policy.on_gpu)
            ]
            for make, buffers in work
        ]
        for steps in itertools.zip_longest(*renumbered, fillvalue=[]):
            if ops := BoxOps(itertools.chain(*steps)):
                self._add([Round(LOCAL, local=ops)])

    def _number_buffers(self, member: TensorRoute, parting: BoxOps) -> list[int]:
        """A route's scratch arrays are -1, -2, and so on: the end of this list, backwards."""
        own = [self._join(member, parting)] * 2 if member.joined else member.arrays
        return [*own, *reversed([self._new_scratch(*array) for array in member.route.scratch])]

    def _join(self, member: TensorRoute, parting: BoxOps) -> int:
        """Lay some inputs end to end in a scratch array, from which their outputs come later."""
        self._settle_check(None, ())
        first, joining = member.joined[0], BoxOps()
        length = (
            sum(bytes_of(how.shape, how.dtype) for how in member.joined) // first.dtype.itemsize
        )
        flat, start = self._new_scratch((length,), first.dtype), 0
        for number, how in enumerate(member.joined if self._rank in first.mesh else ()):
            along = tuple((0, step) for step in packed_strides(how.shape, 1))
            place = Region(flat, (start,), how.shape, along)
            source, target = member.arrays[2 * number : 2 * number + 2]
            joining.append(BoxOp(place, [whole(source, how.shape)]))
            parting.append(BoxOp(whole(target, how.shape), [place]))
            start += bytes_of(how.shape, how.dtype) // how.dtype.itemsize
        self._add([Round(LOCAL, local=joining)])
        return flat

    def _new_scratch(self, shape: Shape, dtype: DType) -> int:
        """Add a scratch array after those of the bundle, and return its number."""
        self.scratch.append(Region(0, (self._scratch_used,), shape, None, dtype))
        self._scratch_used += aligned(bytes_of(shape, dtype))
        self.scratch_bytes = max(self.scratch_bytes, self._scratch_used)
        return self.arrays + len(self.scratch) - 1


def _bundles(
    routes: Sequence[TensorRoute], most_weight: int, most_scratch: int
) -> Iterator[list[TensorRoute]]:
    """Group consecutive routes that fit into one round of messages together."""
    bundle: list[TensorRoute] = []
    total_weight = total_scratch = 0
    for member in routes:
        scratch = sum(aligned(bytes_of(*array)) for array in member.route.scratch)
        scratch += aligned(sum(bytes_of(how.shape, how.dtype) for how in member.joined))
        weight = scratch + max(map(weight_of, member.route.stages), default=0)
        total_weight, total_scratch = total_weight + weight, total_scratch + scratch
        if bundle and (total_weight > most_weight or total_scratch > most_scratch):
            yield bundle
            bundle, total_weight, total_scratch = [], weight, scratch
        bundle.append(member)
    if bundle:
        yield bundle


def _batches(stages: list[NumberedStage], choice: Choice) -> Iterator[list[NumberedStage]]:
    """Group stages that fit one round of a transport, so that small boxes are not cut."""
    batch: list[NumberedStage] = []
    total = 0.0
    for member in stages:
        total += (own := demands_of(member[0], choice))
        if batch and total > 1 and not member[0].concurrent:
            yield batch
            batch, total = [], own
        batch.append(member)
    yield batch


def _renumbered(op: BoxOp, buffers: Sequence[int]) -> BoxOp:
    sources = [source.renumbered(buffers) for source in op.sources]
    return op._replace(target=op.target.renumbered(buffers), sources=sources)

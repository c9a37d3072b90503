"""Cutting stages into rounds. There is one way: round k has the k-th part of every transfer.

All ranks work out the same number of rounds from bounds that they all know, and take the rounds in
the same order. In a round, a rank sends at most one message to each peer. So no order of arrival
can deadlock.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

from ..layout.dtypes import DType
from .boxes import run_of
from .regions import ALIGN, BoxOp, BoxOps, Region, aligned, bytes_of
from .stages import ALL_GATHER, MANY_TERMS, Name, Pattern, Stage, bundle_limit, weight_of

COLLECTIVES, MESSAGES, EAGER, SHARED, CUDA_IPC = "collectives", "messages", "eager", "shared", "ipc"
NO_TRANSPORT = "none"

LARGEST_MESSAGE = 3 << 29
"""Bytes; MPI's counts and displacements have to stay below 2 GiB."""

CACHE_LINE = 64

RING = 1 << 32
"""Any number above all ranks, for distances from one rank up to another."""

_OWN = -1  # in place of the sender of a term that this rank has. A rank may also send to itself.
_LARGE_PART = 4096  # elements, from which parts start at aligned addresses


class Choice(NamedTuple):
    """Which transport carries a stage, and so how the stage is cut into rounds."""

    transport: str
    buffer_bytes: int = 0
    """The most that a round sends and receives through its buffer. 0 is no limit."""
    shared_bytes: int = 0
    """The most that a round packs for the peers that are ``near``."""
    near: frozenset[int] = frozenset()
    """The ranks that read this rank's memory, itself included.

    Shared memory carries only their transfers, and MPI only the others. CUDA IPC carries both.
    """
    most_near: int = 0
    """The most other ranks that are near to any one rank."""
    pattern: Pattern | None = None
    """The collective that the rounds are."""
    direct: bool = False
    """Whether MPI is sure to be given the arrays themselves, so that no buffer is needed."""

    def carries(self, peer: int) -> bool:
        """Tell whether its rounds have the transfers with a peer."""
        return self.transport == CUDA_IPC or (peer in self.near) == (self.transport == SHARED)


LOCAL = Choice(NO_TRANSPORT)
"""For rounds in which no rank has anything to send."""


class Message(NamedTuple):
    """Bytes that go to a peer or come from it."""

    peer: int
    offset: int
    """Where they lie in the round's buffer, or in the memory that near ranks read."""
    nbytes: int
    regions: list[Region]
    """What is packed or unpacked. Terms have none, since they are reduced where they arrive."""


@dataclass(slots=True)
class Round:
    """Operations that pack, an exchange of messages, and operations that unpack and reduce.

    Buffer -1 of the operations is the first message, -2 the next, and so on, sends before receives.
    """

    choice: Choice
    depends: bool = True
    """Whether the round before must be over. Otherwise the two may overlap."""
    pack: BoxOps = field(default_factory=BoxOps)
    local: BoxOps = field(default_factory=BoxOps)
    """What can be done while the messages are under way."""
    unpack: BoxOps = field(default_factory=BoxOps)
    sends: list[Message] = field(default_factory=list)
    receives: list[Message] = field(default_factory=list)
    buffer_bytes: int = 0
    shared_bytes: int = 0
    own: list[Region] = field(default_factory=list)
    """In an all-gather, where the boxes that this rank sends lie among those that it receives."""
    prepared: Any = None
    """What a transport has worked out about it, for the next run."""

    @property
    def ops(self) -> int:
        """The number of its operations."""
        return len(self.pack) + len(self.local) + len(self.unpack)

    def make_room(self, peer: int, nbytes: int, *, sending: bool) -> int:
        """Return the offset of a new message."""
        if peer not in self.choice.near:
            offset = aligned(self.buffer_bytes)
            self.buffer_bytes = offset + nbytes
        elif sending:
            offset = aligned(self.shared_bytes, CACHE_LINE)
            self.shared_bytes = offset + nbytes
        else:
            offset = 0  # the sender says where it is
        return offset


NumberedStage = tuple[Stage, Sequence[int]]
"""A stage, and which of the call's buffers each array of its route is."""


def demands_of(stage: Stage, choice: Choice) -> float:
    """Return how many rounds a stage fills. That is a fraction for a small one."""
    packed, received = stage.load
    limits = [(packed + received, choice.buffer_bytes)]
    if choice.transport == SHARED:
        limits = [(min(packed, choice.most_near * stage.per_pair[0]), choice.shared_bytes)]
    elif choice.transport == CUDA_IPC:
        limits.append((packed, choice.shared_bytes))
    elif choice.direct:
        limits = [(max(packed, received), LARGEST_MESSAGE)]
    size = stage.dtype.itemsize
    return max((count * size / max(most, size) for count, most in limits if most), default=0)


class Cut:
    """One rank's rounds for independent stages. They are made anew each time they are asked for.

    Args:
        transposed: Whether boxes are packed in Fortran order.
        on_gpu: If not, a part may be a tenth larger than its share, to end with a whole row. It
            then has fewer boxes.
    """

    def __init__(
        self,
        stages: Sequence[NumberedStage],
        choice: Choice,
        rank: int,
        budget: int,
        *,
        transposed: bool,
        on_gpu: bool,
    ) -> None:
        self._choice, self._rank, self._on_gpu = choice, rank, on_gpu
        self._count = max(math.ceil(sum(demands_of(stage, choice) for stage, _ in stages)), 1)
        self._sends: list[_Transfer] = []
        self._receives: list[_Transfer] = []
        # With the widest values first, all are aligned without gaps.
        for stage, buffers in sorted(stages, key=lambda pair: -pair[0].dtype.itemsize):
            self._add(stage, buffers, budget, transposed)

    def __iter__(self) -> Iterator[Round]:
        for number in range(self._count):
            now = Round(self._choice, depends=not number)
            self._add_sends(now, number)
            self._add_receives(now, number)
            yield now

    def _add(self, stage: Stage, buffers: Sequence[int], budget: int, transposed: bool) -> None:
        """Join a stage's boxes into transfers: one for each peer, or for each list of senders."""

        def placed(region: Region) -> Region:
            return (region.transposed() if transposed else region).renumbered(buffers)

        rank, reduces, carries = self._rank, stage.reduction is not None, self._choice.carries
        rotates = is_added_from_own_term(stage, budget)
        outgoing, incoming = stage.transfers(rank)
        key: Any
        sends: dict[Any, _Transfer] = {}
        for name, source, peer in sorted(outgoing, key=itemgetter(0)):
            if carries(peer):
                key = peer, reduces and name[:-1]
                sends.setdefault(key, _Transfer(stage, [peer], name)).add([placed(source)])
        receives: dict[Any, _Transfer] = {}
        for name, target, terms, subtracted in sorted(incoming, key=itemgetter(0)):
            senders = [term if isinstance(term, int) else rank for term in terms]
            if reduces and rotates:
                order = sorted(range(len(terms)), key=lambda k: (rank - senders[k]) % RING)
                senders, terms = [senders[k] for k in order], tuple(terms[k] for k in order)
            regions = [placed(r) for r in (target, *terms) if not isinstance(r, int)]
            peers = [term if isinstance(term, int) else _OWN for term in terms]
            # The root of a broadcast has its array in place, and that may be read-only.
            if reduces or (carries(senders[0]) and regions[1:] != regions[:1]):
                key = name[:-1] if reduces else peers[0]
                receives.setdefault(key, _Transfer(stage, peers, name, subtracted)).add(regions)
        self._sends += sends.values()
        self._receives += receives.values()

    def _add_sends(self, now: Round, number: int) -> None:
        by_peer: dict[int, list[tuple[Region, DType]]] = defaultdict(list)
        for transfer in self._sends:
            for (source,) in transfer.part(number, self._count, not self._on_gpu):
                by_peer[transfer.peers[0]].append((source, transfer.dtype))
        last: dict[bool, tuple[Any, Message]] = {}
        # Start with the next rank, so that not all send to the same one first.
        for peer in sorted(by_peer, key=lambda peer: (peer - self._rank) % RING):
            boxes, is_near = by_peer[peer], peer in self._choice.near
            if is_near in last and last[is_near][0] == boxes:  # packed once, and read by several
                now.sends.append(last[is_near][1]._replace(peer=peer))
                continue
            nbytes, buffer = 0, ~len(now.sends)
            for source, dtype in boxes:
                now.pack.append(
                    BoxOp(Region(buffer, (nbytes,), source.shape, None, dtype), (source,))
                )
                nbytes += bytes_of(source.shape, dtype)
            offset = now.make_room(peer, nbytes, sending=True)
            now.sends.append(Message(peer, offset, nbytes, [source for source, _ in boxes]))
            last[is_near] = boxes, now.sends[-1]

    def _add_receives(self, now: Round, number: int) -> None:
        choice = self._choice
        # An all-gather finds the own part in place. On a GPU, its copy shares the packing's launch.
        copies = now.pack if choice.transport == COLLECTIVES or self._on_gpu else now.local
        buffers: dict[int, int] = {}
        sizes: dict[int, int] = defaultdict(int)
        targets: dict[int, list[Region]] = defaultdict(list)
        for transfer in self._receives:
            dtype, reduction = transfer.dtype, transfer.reduction
            boxes = [*transfer.part(number, self._count, not self._on_gpu)]
            sources: list[list[Region]] = [[] for _ in boxes]
            own = 0
            for peer in transfer.peers:  # a peer that has several terms packs one after the other
                own += peer == _OWN
                for box, terms in zip(boxes, sources, strict=True):
                    if peer == _OWN:
                        terms.append(box[own])
                        continue
                    buffer = buffers.setdefault(peer, ~(len(now.sends) + len(buffers)))
                    terms.append(Region(buffer, (sizes[peer],), box[0].shape, None, dtype))
                    sizes[peer] += bytes_of(box[0].shape, dtype)
            for (target, *_), terms in zip(boxes, sources, strict=True):
                if reduction is None:
                    targets[transfer.peers[0]].append(target)
                is_own_copy = reduction is None and transfer.peers[0] == _OWN
                (copies if is_own_copy else now.unpack).append(BoxOp(target, terms, reduction))
        for peer, nbytes in sizes.items():
            offset = now.make_room(peer, nbytes, sending=False)
            now.receives.append(Message(peer, offset, nbytes, targets[peer]))
        if choice.pattern and choice.pattern.kind == ALL_GATHER and now.sends:
            now.own = targets[_OWN] or now.sends[0].regions


def is_added_from_own_term(stage: Stage, budget: int) -> bool:
    """Tell whether each rank adds its own term first, and then those of the ranks before it."""
    many = stage.reduction is not None and stage.reduction.terms > MANY_TERMS
    return many and weight_of(stage) > bundle_limit(budget)


class _Transfer:
    """Boxes that go to one peer, or come from the same peers. Both ends cut them alike."""

    def __init__(self, stage: Stage, peers: list[int], first: Name, subtracted: int = 0) -> None:
        self.dtype, self.reduction, self.peers = stage.dtype, stage.reduction, peers
        if self.reduction and subtracted:
            self.reduction = self.reduction._replace(subtracted=subtracted)
        self._boxes: list[list[Region]] = []  # each is one box, as it lies in some arrays
        self._starts = [0]
        # A sum in sections has many transfers with one peer. If they all rounded their parts alike,
        # one round would get the odd element of each. The name's first item differs by receiver.
        self._phase = hash(first[1:]) if stage.reduction else 0

    def add(self, regions: list[Region]) -> None:
        self._boxes.append(regions)
        self._starts.append(self._starts[-1] + math.prod(regions[0].shape))

    def part(self, number: int, count: int, by_rows: bool) -> Iterator[list[Region]]:
        """Lay the boxes' elements end to end, and yield the boxes of one of so many equal runs."""
        if count == 1:
            yield from self._boxes
            return
        starts, size = self._starts, self._starts[-1]
        unit = ALIGN if size // count >= _LARGE_PART else 1
        phase = self._phase % count
        start, stop = ((k * size + phase) // count // unit * unit for k in (number, number + 1))
        if by_rows:
            start, stop = (self._start_of_row(at, size // count // 10) for at in (start, stop))
        stop = size if number == count - 1 else stop
        for k in itertools.count(bisect.bisect_right(starts, start) - 1):
            if starts[k] >= stop:
                return
            run = max(start - starts[k], 0), min(stop, starts[k + 1]) - starts[k]
            for at, shape in run_of(self._boxes[k][0].shape, *run):
                yield [region.part(at, shape) for region in self._boxes[k]]

    def _start_of_row(self, position: int, longest: int) -> int:
        """Go back to where the largest row, plane or the like begins that is not too long."""
        k = min(bisect.bisect_right(self._starts, position), len(self._boxes)) - 1
        length = 1
        for extent in reversed(self._boxes[k][0].shape):
            if length * extent > longest:
                break
            length *= extent
        return position - (position - self._starts[k]) % length

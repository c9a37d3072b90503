"""The vocabulary of plans: one rank's transfers, and the rounds that the executor runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from ..layout.dtypes import DType
from ..layout.values import Shape
from .boxes import Point

# What a rank has to do, before any thought of memory.

Name = tuple[Any, ...]
"""Identifies a transfer in the same way at both ends. It starts with the transfer's turn."""


class Patch(NamedTuple):
    """Where a box starts in one of this rank's arrays."""

    array: int
    start: Point


class Outgoing(NamedTuple):
    """A box to send."""

    name: Name
    shape: Shape
    source: Patch
    peer: int


class Incoming(NamedTuple):
    """A box to obtain: from one rank, or as the reduction of one term from each of several."""

    name: Name
    shape: Shape
    target: Patch
    terms: tuple[int | Patch, ...]
    """The rank that sends each term, or where this rank has it."""


class Reduction(NamedTuple):
    """How terms are combined: by ``op``, then divided, as suits values of ``dtype``."""

    op: str
    dtype: DType
    terms: int
    divisor: int = 1


class Stage(Protocol):
    """Transfers that do not depend on each other. All ranks see the same attributes."""

    @property
    def dtype(self) -> DType:
        """The dtype that travels."""

    @property
    def reduction(self) -> Reduction | None:
        """None if boxes are only copied."""

    @property
    def traffic(self) -> tuple[int, int]:
        """Upper bounds on the elements that a rank sends in all, and that it gets from one peer."""

    @property
    def contiguous(self) -> bool:
        """Whether boxes are likely to need no packing at either end."""

    def transfers(self, rank: int) -> tuple[list[Outgoing], list[Incoming]]:
        """List what a rank sends and obtains."""


@dataclass(frozen=True)
class Route:
    """A whole data movement: stages that run one after another."""

    stages: Sequence[Stage]
    scratch: Sequence[tuple[Shape, DType]] = ()
    begin: Callable[[int], list[Copy | Fill]] | None = None
    """Gives a rank's local work before the first stage."""
    finish: Callable[[int], list[Copy | Fill]] = lambda rank: []
    """Gives a rank's local work after the last stage."""


# The same, cut into rounds.


class Region(NamedTuple):
    """A box of one of the call's arrays."""

    array: int
    index: tuple[Any, ...]  # type: ignore[assignment]


class Span(NamedTuple):
    """A box that lies packed in the round's buffer."""

    offset: int
    shape: Shape
    dtype: DType


class Message(NamedTuple):
    """Bytes of the round's buffer that go to a peer or come from it."""

    peer: int
    offset: int
    nbytes: int
    pieces: list[tuple[Region | None, Span]]
    """What is packed or unpacked. Terms have no region: a `Reduce` reads them where they are."""


class Copy(NamedTuple):
    """A local copy, which broadcasts."""

    target: Region
    source: Region


class Fill(NamedTuple):
    """Setting a region to one value of ``dtype``."""

    target: Region
    value: Any
    dtype: DType


class Reduce(NamedTuple):
    """Combining terms, in the order given."""

    target: Region
    terms: list[Region | Span]
    reduction: Reduction


@dataclass(slots=True)
class Round:
    """Messages that are under way together, and the work that goes with them."""

    barrier: bool = False
    """Whether the round before must be over; otherwise the two overlap."""
    sends: list[Message] = field(default_factory=list)
    receives: list[Message] = field(default_factory=list)
    meanwhile: list[Copy | Fill] = field(default_factory=list)
    afterwards: list[Reduce] = field(default_factory=list)
    nbytes: int = 0


@dataclass(frozen=True)
class Schedule:
    """All that one rank does in a call."""

    rounds: list[Round]
    arrays: int
    """How many arrays the call has."""
    scratch: list[Span]
    """Extra arrays, numbered after the call's own, as they lie in one scratch buffer."""
    round_bytes: int
    scratch_bytes: int
    opening_bytes: int | None
    """If the first round has one message per peer on all ranks: a bound on the largest."""


def region(array: int, start: Point, shape: Shape) -> Region:
    """Make a region."""
    return Region(array, slices(start, shape))


@functools.lru_cache(maxsize=256)
def slices(start: Point, shape: Shape) -> tuple[Any, ...]:
    """Return the index of a box. That of a 0-d array is ``...``, so as to get a view."""
    return tuple([slice(at, at + n) for at, n in zip(start, shape, strict=True)]) or (...,)

"""The vocabulary of plans: one rank's transfers, and its local work."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from operator import add, itemgetter
from typing import Any, NamedTuple, Protocol

from ..layout.dtypes import DType, accumulator
from ..layout.layout import Ints
from ..layout.mesh import ProcessMesh
from ..layout.values import Shape
from .boxes import Point

ALL_TO_ALL, ALL_GATHER, BROADCAST = "all-to-all", "all-gather", "broadcast"
COLLECTIVES, SHARED, MESSAGES = "collectives", "shared", "messages"

ALIGN = 16
"""The widest access of a GPU thread, and the largest element, in bytes."""

LONG = 16
"""A streamed reduction of more terms adds them as they come, instead of holding them all."""

SMALL = 8192
"""A message of fewer bytes costs mostly latency, so it pays to send fewer."""

_LARGEST_BUNDLE = 2 << 20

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


class Pattern(NamedTuple):
    """Says that a stage is one collective in each sub-mesh along some dimensions of a mesh."""

    kind: str
    mesh: ProcessMesh
    dims: tuple[int, ...]
    root: int | None = None
    """The rank that broadcasts."""
    replicated: tuple[int, ...] = ()
    """The dimensions along which sub-meshes all move the same values."""

    @property
    def size(self) -> int:
        """The number of ranks in a sub-mesh."""
        return math.prod(self.mesh.shape[dim] for dim in self.dims)

    def grid(self, rank: int) -> Ints | None:
        """Return the sub-mesh that a rank is in, or None outside the mesh."""
        coordinate = self.mesh.coordinate(rank)
        if coordinate is None:
            return None
        index = [slice(None) if dim in self.dims else at for dim, at in enumerate(coordinate)]
        return self.mesh.mesh[tuple(index)]


class Stage(Protocol):
    """Transfers that do not depend on each other. All ranks see the same attributes."""

    @property
    def dtype(self) -> DType:
        """The dtype that travels."""

    @property
    def reduction(self) -> Reduction | None:
        """None if boxes are only copied."""

    @property
    def pattern(self) -> Pattern | None:
        """None if the transfers are not known to be those of a collective."""

    @property
    def traffic(self) -> tuple[int, int]:
        """Upper bounds on the elements that a rank sends in all, and that it gets from one peer."""

    @property
    def load(self) -> tuple[int, int]:
        """Upper bounds on the elements that a rank packs, and that it gets from all its peers."""

    @property
    def contiguous(self) -> bool:
        """Whether boxes are likely to need no packing at either end."""

    @property
    def surely_contiguous(self) -> bool:
        """Whether, in C-contiguous arrays, each message is one run of memory at both ends."""

    def transfers(self, rank: int) -> tuple[list[Outgoing], list[Incoming]]:
        """List what a rank sends and obtains."""


LocalSteps = Callable[[int, bool], list[list["Copy | Fill"]]]
"""Gives a rank's local work as steps, each of independent boxes; for a GPU, as few as can be."""


class Elementwise(NamedTuple):
    """Says that a route treats each element alike on all ranks of a mesh: an all-reduce."""

    kind: Hashable
    """Equal for routes that differ only in their shape."""
    mesh: ProcessMesh
    shape: Shape
    dtype: DType
    of_length: Callable[[int], Route]


@dataclass(frozen=True)
class Route:
    """A whole data movement: stages that run one after another."""

    stages: Sequence[Stage]
    scratch: Sequence[tuple[Shape, DType]] = ()
    begin: LocalSteps | None = None
    finish: LocalSteps | None = None
    with_patterns: Callable[[], Route | None] = lambda: None
    """Gives the same movement, to the bit, as stages that all have patterns, if it can."""
    elementwise: Elementwise | None = None


class Leg(NamedTuple):
    """A route, and which of the call's arrays each of its arrays is."""

    route: Route
    arrays: Sequence[int]
    joined: Sequence[Elementwise] = ()
    """If given, the route moves these end to end, and ``arrays`` has their inputs and outputs."""


def weight_of(stage: Stage) -> int:
    """Bound the bytes that any rank needs to run a stage in one round."""
    sent, wanted = stage.traffic
    if stage.reduction is None:
        return (sent + wanted) * stage.dtype.itemsize
    return (sent + wanted * stage.reduction.terms) * accumulator(stage.dtype).itemsize


def bundle_limit(budget: int) -> int:
    """Return the greatest weight of a stage that always runs in one round."""
    return min(budget // 4, _LARGEST_BUNDLE)


# What it does with its own memory.


class Region(NamedTuple):
    """A box of one of the call's arrays."""

    array: int
    index: tuple[Any, ...]  # type: ignore[assignment]


class Span(NamedTuple):
    """A box that lies packed in a buffer."""

    offset: int
    shape: Shape
    dtype: DType
    message: int = 0
    """Which of its round's sends, or which of its receives, it is part of."""


class Copy(NamedTuple):
    """A local copy, which broadcasts."""

    target: Region | Span
    source: Region | Span


class Fill(NamedTuple):
    """Setting a region to one value of ``dtype``."""

    target: Region
    value: Any
    dtype: DType


class Reduce(NamedTuple):
    """Combining terms, in the order given. The target may be one of them."""

    target: Region
    terms: list[Region | Span]
    reduction: Reduction


class Work(list[Copy | Fill | Reduce]):
    """Boxes that a worker does in one call. On a GPU they run at once, so none may need another."""

    prepared: Any = None
    """What a worker has worked out about them, for the next run."""


class EndToEnd(Work):
    """Copies of whole arrays to or from scratch array ``flat``. Its buffer is message 0."""

    def __init__(
        self, numbers: Sequence[int], spans: Sequence[Span], flat: int, inward: bool
    ) -> None:
        wholes = [Region(number, (...,)) for number in numbers]
        super().__init__(map(Copy, spans, wholes) if inward else map(Copy, wholes, spans))
        self.flat, self.inward, self.pick = flat, inward, picker(numbers)


def region(array: int, start: Point, shape: Shape) -> Region:
    """Make a region."""
    return Region(array, slices(start, shape))


def region_at(patch: Patch, arrays: Sequence[int], shape: Shape, at: Point | None = None) -> Region:
    """Return a box ``at`` some place in a patch, given the numbers of a route's arrays."""
    start = patch.start if at is None else tuple(map(add, patch.start, at))
    return region(arrays[patch.array], start, shape)


@functools.lru_cache(maxsize=256)
def slices(start: Point, shape: Shape) -> tuple[Any, ...]:
    """Return the index of a box. That of a 0-d array is ``...``, so as to get a view."""
    return tuple([slice(at, at + n) for at, n in zip(start, shape, strict=True)]) or (...,)


def picker(numbers: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Return the quickest way to take some items from a list."""
    return itemgetter(*numbers) if len(numbers) > 1 else lambda items: [items[k] for k in numbers]


def bytes_of(shape: Shape, dtype: DType) -> int:
    """Return the size of a packed box."""
    return math.prod(shape) * dtype.itemsize


def aligned(nbytes: int, to: int = ALIGN) -> int:
    """Round up."""
    return -(-nbytes // to) * to

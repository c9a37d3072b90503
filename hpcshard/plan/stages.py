"""Stages and routes: what a rank has to send and obtain, before any thought of memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ..layout.dtypes import DType, accumulator
from ..layout.layout import Ints
from ..layout.mesh import ProcessMesh
from ..layout.values import Shape
from .regions import BoxOp, Reduction, Region

ALL_TO_ALL, ALL_GATHER, BROADCAST = "all-to-all", "all-gather", "broadcast"

DEFAULT_BUDGET = 64 << 20

MANY_TERMS = 16
"""In a large reduction of more terms, each rank adds them starting from its own."""

SMALL_BYTES = 8192
"""A smaller message costs mostly latency, so it pays to send fewer."""

_LARGEST_BUNDLE = 2 << 20

Name = tuple[Any, ...]
"""Identifies a box in the same way at both ends.

Boxes whose names differ only in the last item have their terms from the same ranks.
"""


class Outgoing(NamedTuple):
    """A box to send."""

    name: Name
    source: Region
    peer: int


class Incoming(NamedTuple):
    """A box to obtain: from one rank, or as the reduction of one term from each of several."""

    name: Name
    target: Region
    terms: tuple[int | Region, ...]
    """The rank that sends each term, or where this rank has it.

    A rank that has several sends them in this order, under names that differ before the last item.
    """
    subtracted: int = 0
    """So many of the last terms are subtracted."""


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
    def concurrent(self) -> bool:
        """Whether it is independent of the stage before it, and shares that one's rounds."""

    @property
    def traffic(self) -> tuple[int, int]:
        """Upper bounds on the elements that a rank sends in all, and that it gets from one peer."""

    @property
    def load(self) -> tuple[int, int]:
        """Upper bounds on the elements that a rank packs, and that it gets from all its peers."""

    @property
    def per_pair(self) -> tuple[int, int]:
        """Upper bounds on the elements and the reduced boxes that go from one rank to another."""

    @property
    def contiguous(self) -> bool:
        """Whether, in C-contiguous arrays, each message is one run of memory at both ends."""

    def stays_within(self, nodes: Ints) -> bool:
        """Tell whether it is certain that no transfer leaves its node."""

    def transfers(self, rank: int) -> tuple[list[Outgoing], list[Incoming]]:
        """List what a rank sends and obtains."""


LocalSteps = Callable[[int, bool], list[list[BoxOp]]]
"""Gives a rank's local work as steps, each of independent boxes; for a GPU, as few as can be."""


class AllReduce(NamedTuple):
    """Says that a route treats each element alike on all ranks of a mesh."""

    kind: Hashable
    """Equal for routes that differ only in their shape."""
    mesh: ProcessMesh
    shape: Shape
    dtype: DType
    of_length: Callable[[int], Route]


@dataclass(frozen=True)
class Route:
    """A whole data movement: stages that run one after another, and local work around them."""

    stages: Sequence[Stage]
    scratch: Sequence[tuple[Shape, DType]] = ()
    begin: LocalSteps | None = None
    finish: LocalSteps | None = None
    with_patterns: Callable[[], Route | None] = lambda: None
    """Gives the same movement, to the bit, as stages that all have patterns, if it can."""
    mesh: ProcessMesh | None = None
    """The mesh of a reshard that keeps its mesh."""
    all_reduce: AllReduce | None = None


class TensorRoute(NamedTuple):
    """A route, and which of the call's arrays each of its arrays is."""

    route: Route
    arrays: Sequence[int]
    joined: Sequence[AllReduce] = ()
    """If given, the route moves these end to end, and ``arrays`` has their inputs and outputs."""
    dtypes: Sequence[DType] = ()
    """If given, those of its arrays. Values are converted to and from the dtype that travels."""


def weight_of(stage: Stage) -> int:
    """Bound the bytes that any rank needs to run a stage in one round."""
    sent, wanted = stage.traffic
    if stage.reduction is None:
        return (sent + wanted) * stage.dtype.itemsize
    return (sent + wanted * stage.reduction.terms) * accumulator(stage.dtype).itemsize


def bundle_limit(budget: int) -> int:
    """Return the greatest weight of the stages that share one round of messages on the host."""
    return min(budget // 4, _LARGEST_BUNDLE)

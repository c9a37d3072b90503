"""Routes whose transfers are given outright: lists of arrays, and send and recv."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..layout.dtypes import DType
from ..layout.layout import Ints
from .regions import Reduction, Region
from .stages import ALL_GATHER, Incoming, Outgoing, Pattern, Route


@dataclass(frozen=True)
class WholeArrays:
    """A stage that moves whole arrays, or runs of their rows. It is made for one rank."""

    dtype: DType
    traffic: tuple[int, int]
    sends: Sequence[tuple[Region, int]]
    """Each has its peer. Two ranks exchange at most one each way."""
    receives: Sequence[tuple[Region, Sequence[int | Region]]]
    """Each has its terms."""
    reduction: Reduction | None = None
    pattern: Pattern | None = None
    concurrent = False

    @property
    def load(self) -> tuple[int, int]:
        """Upper bounds on the elements that a rank packs, and that it gets from all its peers."""
        packed, received = self.traffic
        if self.pattern and self.pattern.kind == ALL_GATHER:
            packed //= self.pattern.mesh.size
        return packed, received * (self.reduction.terms if self.reduction else 1)

    @property
    def per_pair(self) -> tuple[int, int]:
        """Upper bounds on the elements and the reduced boxes that go from one rank to another."""
        return self.traffic[1], 1

    @property
    def contiguous(self) -> bool:
        """Whether messages need no packing. A collective wants them all in one array."""
        return self.pattern is None

    def stays_within(self, nodes: Ints) -> bool:
        """One rank's transfers do not tell that."""
        return False

    def route(self) -> Route:
        """Return the route of this one stage."""
        plain = Route([self])
        return Route([self], with_patterns=lambda: plain) if self.pattern else plain

    def transfers(self, rank: int) -> tuple[list[Outgoing], list[Incoming]]:
        """List what this rank sends and obtains."""
        return (
            [Outgoing((0,), box, peer) for box, peer in self.sends if math.prod(box.shape)],
            [
                Incoming((0,), box, (*terms,))
                for box, terms in self.receives
                if math.prod(box.shape)
            ],
        )

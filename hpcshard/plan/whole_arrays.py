"""Routes whose transfers are given outright: lists of arrays, and send and recv."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..layout.dtypes import DType
from ..layout.values import Shape
from .steps import ALL_GATHER, Incoming, Outgoing, Patch, Pattern, Reduction, Route


@dataclass(frozen=True)
class WholeArrays:
    """A stage that moves whole arrays, or runs of their rows. It is made for one rank."""

    dtype: DType
    traffic: tuple[int, int]
    sends: Sequence[tuple[int | Patch, Shape, int]]
    """The array or where in it to start, the shape, and the peer."""
    receives: Sequence[tuple[int | Patch, Shape, list[int | Patch]]]
    """The same, with the terms instead of a peer."""
    reduction: Reduction | None = None
    pattern: Pattern | None = None
    contiguous = True

    @property
    def load(self) -> tuple[int, int]:
        """Upper bounds on the elements that a rank packs, and that it gets from all its peers."""
        packed, received = self.traffic
        if self.pattern and self.pattern.kind == ALL_GATHER:
            packed //= self.pattern.mesh.size
        return packed, received * (self.reduction.terms if self.reduction else 1)

    @property
    def surely_contiguous(self) -> bool:
        """Whether messages need no packing. A collective wants them all in one array."""
        return self.pattern is None

    def route(self) -> Route:
        """Return the route of this one stage."""
        plain = Route([self])
        return Route([self], with_patterns=lambda: plain) if self.pattern else plain

    def transfers(self, rank: int) -> tuple[list[Outgoing], list[Incoming]]:
        """List what this rank sends and obtains. Two ranks exchange at most one array each way."""
        return (
            [Outgoing((0,), s, whole(a, s), peer) for a, s, peer in self.sends if 0 not in s],
            [Incoming((0,), s, whole(a, s), tuple(t)) for a, s, t in self.receives if 0 not in s],
        )


def whole(array: int | Patch, shape: Shape) -> Patch:
    """Refer to all of an array, unless a place in it is given."""
    return array if isinstance(array, Patch) else Patch(array, (0,) * len(shape))

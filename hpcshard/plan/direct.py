"""Routes whose transfers are given outright: lists of arrays, and send and recv."""

from dataclasses import dataclass

from ..layout.dtypes import DType
from ..layout.values import Shape
from .steps import Incoming, Outgoing, Patch, Reduction

UNBOUNDED = 1 << 62, 1 << 62
"""The traffic of a stage in which no rank knows what the others exchange."""


@dataclass(frozen=True)
class Direct:
    """A stage that moves whole arrays. It is made for one rank, and knows that rank's transfers."""

    dtype: DType
    traffic: tuple[int, int]
    sends: list[tuple[int, Shape, int]]
    """The array, its shape, and the peer."""
    receives: list[tuple[int, Shape, list[int | Patch]]]
    """The array, its shape, and its terms."""
    reduction: Reduction | None = None
    contiguous = True

    def transfers(self, rank: int) -> tuple[list[Outgoing], list[Incoming]]:
        """List what this rank sends and obtains. Two ranks exchange at most one array each way."""
        return (
            [Outgoing((0,), s, whole(a, s), peer) for a, s, peer in self.sends if 0 not in s],
            [Incoming((0,), s, whole(a, s), tuple(t)) for a, s, t in self.receives if 0 not in s],
        )


def whole(array: int, shape: Shape) -> Patch:
    """Refer to all of an array."""
    return Patch(array, (0,) * len(shape))

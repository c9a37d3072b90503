"""A round: messages that are under way together, and the work that goes with them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from ...layout.dtypes import DType
from ...layout.values import Shape
from ..steps import ALIGN, SHARED, Copy, Pattern, Reduction, Region, Span, Work, aligned, bytes_of


class Way(NamedTuple):
    """How a stage is to travel, and so how it is cut into rounds."""

    transport: str = SHARED
    whole: bool = False
    """Whether MPI is given the arrays themselves, so that rounds need not fit a buffer."""
    in_step: bool = False
    """Whether all ranks have the same, large rounds. Otherwise each streams at its own pace."""
    pattern: Pattern | None = None
    """The collective that carries the rounds."""
    buffer_bytes: int = 0
    """The most that a round in step sends and receives through its buffer; 0 is no limit."""
    outbox_bytes: int = 0
    """The most that it packs for the peers that are ``near``."""
    near: frozenset[int] = frozenset()
    """The peers that read this rank's outbox on the GPU."""
    board: tuple[int, ...] = ()
    """If the rounds are meetings at a board, the ranks that have a room on it."""


class Message(NamedTuple):
    """Bytes of the round's buffer, or of an outbox, that go to a peer or come from it."""

    peer: int
    """On a board -1, which stands for all."""
    offset: int
    nbytes: int
    regions: list[Region]
    """What is packed or unpacked. Terms have none: a `Reduce` reads them where they arrive."""


class Piece(NamedTuple):
    """A box on its way into a message. A term has no region at the receiver."""

    region: Region | None
    shape: Shape
    dtype: DType


class Tiles(NamedTuple):
    """A box of one of the call's arrays, cut into tiles: ``array[index].reshape(shape)[part]``."""

    array: int
    index: tuple[Any, ...]  # type: ignore[assignment]
    shape: Shape = ()
    """Empty for a single tile."""
    part: tuple[Any, ...] = ()


class Slots(NamedTuple):
    """An array on the side of a board."""

    offset: int
    shape: Shape
    strides: Shape | None
    dtype: DType


class Handover(NamedTuple):
    """A copy to a board, or from it."""

    tiles: Tiles
    slots: Slots
    to_board: bool


class Combine(NamedTuple):
    """A reduction of terms on a board, which lie apart or are stacked along a first axis."""

    target: Region
    terms: list[Region | Slots] | Slots
    reduction: Reduction


class BoardWork(Work):
    """Handovers and combinations, which only the host does."""

    def add(self, op: Handover | Combine) -> None:
        """Append one, which no other kind of work has."""
        self.append(cast(Any, op))


@dataclass(slots=True)
class Round:
    """Messages that are under way together, and the work before, during and after that."""

    way: Way
    barrier: bool = False
    """Whether the round before must be over; otherwise the two may overlap."""
    sends: list[Message] = field(default_factory=list)
    receives: list[Message] = field(default_factory=list)
    before: Work = field(default_factory=Work)
    meanwhile: Work = field(default_factory=Work)
    afterwards: Work = field(default_factory=Work)
    nbytes: int = 0
    """The size of its buffer."""
    outbox_bytes: int = 0
    own: list[Region] = field(default_factory=list)
    """In an all-gather, where the boxes that this rank sends lie among those that it receives."""
    prepared: Any = None
    """What a transport has worked out about it, for the next run."""

    def add_send(self, peer: int, pieces: Sequence[Piece]) -> None:
        """Add a message, and its packing."""
        if peer in self.way.near:
            spans = self._add(self.sends, peer, pieces, self.outbox_bytes)
            self.outbox_bytes = self.sends[-1].offset + self.sends[-1].nbytes
        else:
            spans = self._add_in_buffer(self.sends, peer, pieces)
        self.before += map(Copy, spans, self.sends[-1].regions)

    def add_receive(self, peer: int, pieces: Sequence[Piece]) -> list[Span]:
        """Add a message, and the unpacking of all but its terms. Return where its pieces lie."""
        if peer in self.way.near:
            spans = self._add(self.receives, peer, pieces, 0)
        else:
            spans = self._add_in_buffer(self.receives, peer, pieces)
        placed = [(piece.region, span) for piece, span in zip(pieces, spans, strict=True)]
        self.afterwards += [Copy(target, span) for target, span in placed if target is not None]
        return spans

    def _add_in_buffer(
        self, messages: list[Message], peer: int, pieces: Sequence[Piece]
    ) -> list[Span]:
        spans = self._add(messages, peer, pieces, self.nbytes)
        self.nbytes = messages[-1].offset + messages[-1].nbytes
        return spans

    def _add(
        self, messages: list[Message], peer: int, pieces: Sequence[Piece], used: int
    ) -> list[Span]:
        start = at = aligned(used, ALIGN if self.way.in_step else pieces[0].dtype.itemsize)
        spans = []
        for _, shape, dtype in pieces:
            spans.append(Span(at, shape, dtype, len(messages)))
            at += bytes_of(shape, dtype)
        regions = [piece.region for piece in pieces if piece.region is not None]
        has_terms = len(regions) < len(pieces)
        messages.append(Message(peer, start, at - start, [] if has_terms else regions))
        return spans

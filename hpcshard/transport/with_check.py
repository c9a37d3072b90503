"""The transport of small host calls: the first round goes with the check.

Such a call is one exchange in all, and takes microseconds. So these do without the executor, and
bind their round to the channel's board or mailbox once and for all.
"""

from collections.abc import Sequence
from typing import Any

from ..device.host import HOST
from ..device.seam import Array
from ..plan.rounds.round import BoardWork, Combine, Handover, Message, Round, Slots, Tiles
from ..plan.steps import Copy, Reduce, Region, Span
from ..runtime.agreement import Mailbox, compare_on_board
from ..runtime.channel import Channel
from ..runtime.links.board import PITCH, ROOM, STAMP_BYTES, Board
from ..runtime.tasks import Steps


def letter_bytes(channel: Channel) -> int:
    """Return the room for each peer's message on a channel's board, in whole lines of the cache."""
    return ROOM // channel.size // 64 * 64


class WithCheckOnBoard:
    """A round of tiles; or one that has one message for each peer, none over `letter_bytes`."""

    def __init__(self, first: Round, channel: Channel, board: Board) -> None:
        self.round, self.shares_memory, self._board = first, True, board
        self._before, self._afterwards = (
            (first.before, first.afterwards) if first.way.board else _as_letters(first, channel)
        )

    def exchange(self, arrays: Sequence[Array], stamp: bytes) -> Steps[int | None]:
        """Write the data on the board, and compare the stamps."""
        board = self._board
        HOST.do_on_board(self._before, arrays, board.sides[board.side])
        return compare_on_board(board, stamp)

    def unpack(self, arrays: Sequence[Array]) -> None:
        """Finish the round, once the ranks are known to agree."""
        if self.round.meanwhile:
            HOST.do(self.round.meanwhile, arrays)
        HOST.do_on_board(self._afterwards, arrays, self._board.sides[1 - self._board.side])


def _as_letters(first: Round, channel: Channel) -> tuple[BoardWork, BoardWork]:
    """Give each message a slot in its reader's room. Return the work before and after."""
    here = channel.position

    def slots(span: Span, messages: list[Message]) -> Slots:
        message = messages[span.message]
        there = int(channel.members.searchsorted(message.peer))
        writer, reader = (here, there) if messages is first.sends else (there, here)
        start = reader * PITCH + writer * letter_bytes(channel) - message.offset
        return Slots(start + span.offset, span.shape, None, span.dtype)

    before, afterwards = BoardWork(), BoardWork()
    op: Any
    for op in first.before:
        before.add(Handover(Tiles(*op.source), slots(op.target, first.sends), True))
    for op in first.afterwards:
        if type(op) is Reduce:
            terms = [t if isinstance(t, Region) else slots(t, first.receives) for t in op.terms]
            afterwards.add(Combine(op.target, terms, op.reduction))
        else:
            tiles = Tiles(*op.target)
            afterwards.add(Handover(tiles, slots(op.source, first.receives), False))
    return before, afterwards


class WithCheckByMail:
    """A round that has one message for each peer, none larger than the room in a letter."""

    def __init__(self, first: Round, mailbox: Mailbox) -> None:
        self.round, self.shares_memory, self._mailbox = first, False, mailbox
        self._letters = mailbox.letters({message.peer: message.nbytes for message in first.sends})
        outgoing = [(mailbox.outgoing[m.peer], STAMP_BYTES - m.offset) for m in first.sends]
        incoming = [(mailbox.incoming[m.peer], STAMP_BYTES - m.offset) for m in first.receives]
        packs: list[Any] = list(first.before)
        copies: list[Any] = list(first.meanwhile)
        unpacks: list[Any] = [op for op in first.afterwards if type(op) is Copy]
        self._packs = [(HOST.locate(op.target, (), outgoing), *op.source) for op in packs]
        self._copies = [(*op.target, *op.source) for op in copies]
        self._unpacks = [(HOST.locate(op.source, (), incoming), *op.target) for op in unpacks]
        self._reductions = [
            (
                *op.target,
                [t if type(t) is Region else HOST.locate(t, (), incoming) for t in op.terms],
                op.reduction,
            )
            for op in first.afterwards
            if type(op) is Reduce
        ]

    def exchange(self, arrays: Sequence[Array], stamp: bytes) -> Steps[int | None]:
        """Put the data into the outgoing letters, and compare the stamps."""
        for view, array, index in self._packs:
            view[...] = arrays[array][index]
        return self._mailbox.exchange(stamp, self._letters)

    def unpack(self, arrays: Sequence[Array]) -> None:
        """Finish the round, once the ranks are known to agree."""
        for array, index, source, source_index in self._copies:
            arrays[array][index] = arrays[source][source_index]
        for view, array, index in self._unpacks:
            arrays[array][index] = view
        for array, index, terms, reduction in self._reductions:
            operands = [arrays[t[0]][t[1]] if type(t) is Region else t for t in terms]
            HOST.reduce(arrays[array][index], operands, reduction)

"""The transport of small host calls among few ranks: the first round is in the check's messages.

Such a call is one exchange in all, and takes microseconds. So this one does without the executor,
and binds its round to the channel's mailbox once and for all.
"""

from collections.abc import Sequence
from typing import Any

from ..device.host import HOST
from ..device.seam import Array
from ..plan.rounds.round import Round
from ..plan.steps import Copy, Reduce, Region
from ..runtime.agreement import STAMP_BYTES, Mailbox


class WithCheck:
    """A round that has one message for each peer, none larger than the room in a letter."""

    def __init__(self, first: Round, mailbox: Mailbox) -> None:
        self.round, self.mailbox = first, mailbox
        self.letters = mailbox.letters({message.peer: message.nbytes for message in first.sends})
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

    def pack(self, arrays: Sequence[Array]) -> None:
        """Put the data into the outgoing letters."""
        for view, array, index in self._packs:
            view[...] = arrays[array][index]

    def unpack(self, arrays: Sequence[Array]) -> None:
        """Finish the round, once the ranks are known to agree."""
        for array, index, source, source_index in self._copies:
            arrays[array][index] = arrays[source][source_index]
        for view, array, index in self._unpacks:
            arrays[array][index] = view
        for array, index, terms, reduction in self._reductions:
            operands = [arrays[t[0]][t[1]] if type(t) is Region else t for t in terms]
            HOST.reduce(arrays[array][index], operands, reduction)

"""Small calls among few ranks: the first round's data ride in the messages of the check."""

from collections.abc import Sequence

from ..device.host import HOST
from ..device.seam import Array
from ..plan.steps import Copy, Message, Region, Round
from ..runtime.agreement import DIGEST_BYTES, Mailbox


class Ride:
    """A bundled round, bound once and for all to a channel's mailbox."""

    def __init__(self, first: Round, mailbox: Mailbox) -> None:
        self.mailbox = mailbox
        self.letters = mailbox.letters({message.peer: message.nbytes for message in first.sends})
        self._packs = [
            (view, *where)
            for message in first.sends
            for (where, _), view in zip(
                message.pieces, _views(message, mailbox.outboxes), strict=True
            )
            if where is not None
        ]
        arrivals = [
            (where, span, view)
            for message in first.receives
            for (where, span), view in zip(
                message.pieces, _views(message, mailbox.inboxes), strict=True
            )
        ]
        self._unpacks = [(view, *where) for where, _, view in arrivals if where is not None]
        self._copies = [(*op.target, *op.source) for op in first.meanwhile if isinstance(op, Copy)]
        views = {span.offset: view for _, span, view in arrivals}
        self._reductions = [
            (*target, [t if isinstance(t, Region) else views[t.offset] for t in terms], reduction)
            for target, terms, reduction in first.afterwards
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


def _views(message: Message, boxes: dict[int, Array]) -> list[Array]:
    base = DIGEST_BYTES - message.offset
    return [HOST.view(boxes[message.peer], base, span) for _, span in message.pieces]

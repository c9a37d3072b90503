"""Rounds that convert values as they pack or unpack them, and so need no more memory for that."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from ..layout.dtypes import DType
from .regions import BoxOp, Reduction
from .rounds import Round


@dataclass(frozen=True)
class Converting:
    """Rounds of copies, some of whose buffers have another dtype than the one that travels."""

    rounds: Iterable[Round]
    dtypes: Mapping[int, DType]
    """Of all buffers of the routes that convert, but for the messages."""

    def __iter__(self) -> Iterator[Round]:
        for now in self.rounds:
            for ops in now.pack, now.local, now.unpack:
                ops[:] = map(self._converting, ops)
            for messages in now.sends, now.receives:  # MPI cannot use the arrays themselves
                messages[:] = [message._replace(regions=[]) for message in messages]
            now.own = []
            yield now

    def _converting(self, op: BoxOp) -> BoxOp:
        to, source = (r.dtype or self.dtypes.get(r.buffer) for r in (op.target, *op.sources[:1]))
        if to is None or source is None or to == source:
            return op
        return op._replace(reduction=Reduction("sum", to, 1, source=source))

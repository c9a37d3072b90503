"""The all-to-all-v of calls whose sizes may change every time. It needs no planning.

A rank knows only the pieces that it sends and receives. If they fit one round of a segment they go
with the check. If any rank's do not, all turn to the planner.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..device.base import Array, Worker
from ..device.host import HOST, bind
from ..layout.dtypes import DType
from ..plan.regions import Region, aligned, bytes_of
from ..plan.rounds import CACHE_LINE, SHARED
from ..runtime.cache import CACHE
from ..runtime.compiled import CORE
from ..runtime.group import Group
from ..runtime.hashes import Signature, with_balance, with_flags
from ..runtime.segment import NO_DATA, Segment, round_bytes
from ..runtime.tasks import Steps
from .call import Call, Check
from .shared_memory import MOST_REPEATED_ARRAYS
from .tracing import open_traces, tally_for

T = TypeVar("T")

Pieces = tuple[tuple[int, Region], ...]
"""What goes to each of some ranks of the job, or comes from them. This rank may be one."""


class AllToAllV(Call):
    """Moves pieces between the ranks of a group.

    Args:
        call_hash: That of ``signature``.
        planned: Takes the arguments of `steps`, and does the call in any case.
    """

    def __init__(
        self,
        group: Group,
        signature: Signature,
        call_hash: bytes,
        dtype: DType,
        pieces: tuple[Pieces, Pieces],
        planned: Callable[[Sequence[Array], Any, Worker, bool], Steps[Any]],
    ) -> None:
        super().__init__(group, signature)
        self._hash, self._dtype, self._pieces, self._planned = call_hash, dtype, pieces, planned

    def steps(
        self, arrays: Sequence[Array], result: T, worker: Worker, async_op: bool, first: Any = None
    ) -> Steps[T]:
        if (segment := self.group.whole_segment) is not None:
            tally = tally_for(self.name, self.group) if open_traces else None
            check = functools.partial(self._check, segment, arrays, worker)
            if not (yield from self.agreed_flags(check, first)) & NO_DATA:
                if tally:
                    sent, received = map(self._bytes_in, self._pieces)
                    tally.count(SHARED, sent, received, sent + received)
                    tally.finish()
                return result
        result = yield from self._planned(arrays, result, worker, async_op)
        return result

    def resumed(self, arrays: Sequence[Array], check: Check) -> Steps[None]:
        return self.steps(arrays, None, HOST, False, check)

    def _bytes_in(self, pieces: Pieces) -> int:
        return sum(
            bytes_of(box.shape, self._dtype) for peer, box in pieces if peer != self.group.rank
        )

    def _check(self, segment: Segment, arrays: Sequence[Array], worker: Worker) -> Check:
        now, balance = self._round(segment) if worker is HOST else (None, 0)
        if now is None:
            return segment.compare(with_flags(self._hash, NO_DATA))
        call_hash = with_balance(self._hash, balance)
        # Keeping the tables of sizes that never recur would double the time of a call.
        is_repeatable = call_hash in CACHE.recent and len(arrays) <= MOST_REPEATED_ARRAYS
        table = bind([now], arrays, segment.core, is_repeatable)
        if is_repeatable:
            self.repeat_with(table, call_hash)
        else:
            CACHE.put(call_hash, None)
        return segment.run(table, arrays, call_hash)

    def _round(self, segment: Segment) -> tuple[tuple[Any, ...] | None, int]:
        """Make the round in the plain tuples that the core takes; None if the pieces do not fit.

        The balances of all ranks add up to 0 only if each piece has one shape at both its ends.
        """
        rank, dtype, most = self.group.rank, self._dtype, round_bytes(self.group.size)
        pack, unpack, own, sends, receives = list[Any](), list[Any](), [], [], []
        places, digest, balance, used = segment.places, CORE.module.digest, 0, 0
        for is_received, pieces in enumerate(self._pieces):
            for peer, box in pieces:
                if peer == rank:
                    own.append(box)
                    continue
                shape, nbytes = box.shape, math.prod(box.shape) * dtype.itemsize
                packed = ~(len(pack) + len(unpack)), (0,), shape, None, dtype
                if is_received:
                    unpack.append((box, (packed,), None, b""))
                    receives.append((places[peer], 0, nbytes))
                    balance -= digest((places[peer], places[rank], *shape))
                else:
                    pack.append((packed, (box,), None, b""))
                    sends.append((places[peer], used, nbytes))
                    balance += digest((places[rank], places[peer], *shape))
                    used = aligned(used + nbytes, CACHE_LINE)
                if max(used, nbytes) > most:
                    return None, 0
        if own and own[0].shape != own[1].shape:
            return None, 0
        return (
            pack,
            [(own[1], own[:1], None, b"")] if own else [],
            unpack,
            sends,
            receives,
        ), balance

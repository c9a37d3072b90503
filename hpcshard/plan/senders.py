"""Choosing which replica sends a box. Sender and receiver work it out separately, and agree."""

import functools

import numpy as np

from ..layout.layout import Ints
from .boxes import Corners, divide
from .tables import Table

_MOST_SOURCES = 32
_SMALLEST_SHARE = 4096  # bytes
_GOLDEN = (5**0.5 - 1) / 2

Share = tuple[int, int, Corners]
"""A wanted row, the rank that sends to it, and the box."""


class Senders:
    """Shares out the sending of held boxes among their replicas.

    A rank that holds a box takes it from itself. Others are served by the holders on their node if
    there are any, else by all. What such a pool of holders must send is laid end to end and cut
    into equal shares, which keeps every load below twice the mean.

    That needs the list of all who want the box. Where a rank needs many boxes, or many terms, the
    lists would take too long; there the many requests are scattered by the golden ratio instead.
    """

    def __init__(self, held: Table, wanted: Table, nodes: Ints | None, itemsize: int) -> None:
        self._held, self._wanted, self._nodes, self._itemsize = held, wanted, nodes, itemsize
        self._receivers = wanted.ranks.ravel()

    def shares(self, row: int, term: int, rank: int, *, sending: bool) -> list[Share]:
        """List the shares of one held term that ``rank`` sends or receives."""
        holders = self._held.ranks[row, term]
        rows, lo, hi = self._wanted.meeting(self._held, row)
        needy = ~np.isin(self._receivers[rows], holders)
        rows, lo, hi = rows[needy], lo[needy], hi[needy]
        pools, first, count = self._pools(holders, rows)
        if self.exact:
            rows, lo, hi, first, count, place = self._line_up(rows, lo, hi, first, count)
        else:
            place = _scatter(rows, row)
        senders = pools[first + (place * count).astype(np.int64)]
        mine = (senders if sending else self._receivers[rows]) == rank
        boxes = zip(map(tuple, lo[mine].tolist()), map(tuple, hi[mine].tolist()), strict=True)
        return list(zip(rows[mine].tolist(), senders[mine].tolist(), boxes, strict=True))

    def served_by(self, rank: int, row: int, term: int, wanted_rows: Ints) -> Ints:
        """Select the other ranks' rows for which `scattered` picks ``rank`` to send a held term."""
        holders = self._held.ranks[row, term]
        rows: Ints = wanted_rows[~np.isin(self._receivers[wanted_rows], holders)]
        pools, first, count = self._pools(holders, rows)
        served: Ints = rows[pools[first + (_scatter(rows, row) * count).astype(np.int64)] == rank]
        return served

    def scattered(self, rows: Ints, wanted_row: int) -> Ints:
        """For one wanted row, pick the sender of every term of some held rows."""
        holders, receiver = self._held.ranks[rows], self._receivers[wanted_row]
        eligible = holders == receiver
        if self._nodes is not None:
            near = self._nodes[holders] == self._nodes[receiver]
            eligible = np.where(eligible.any(axis=2, keepdims=True), eligible, near)
            order = np.argsort(self._nodes[holders], axis=2, kind="stable")  # as in the pools
            holders = np.take_along_axis(holders, order, axis=2)
            eligible = np.take_along_axis(eligible, order, axis=2)
        eligible |= ~eligible.any(axis=2, keepdims=True)
        place = _scatter(rows, wanted_row)[:, None]
        pick = eligible.argmax(axis=2) + (place * eligible.sum(axis=2)).astype(np.int64)
        return np.take_along_axis(holders, pick[:, :, None], axis=2)[:, :, 0]

    @functools.cached_property
    def exact(self) -> bool:
        """Whether loads are balanced exactly, rather than scattered."""
        sources = self._held.meeting(self._wanted, int(self._wanted.volumes.argmax()))[0]
        return self._held.terms == 1 and len(sources) <= _MOST_SOURCES

    def _pools(self, holders: Ints, rows: Ints) -> tuple[Ints, Ints, Ints]:
        """Order the holders by node, and give the run of them that serves each wanted row."""
        if self._nodes is None:
            return holders, np.zeros_like(rows), np.full_like(rows, len(holders))
        holders = holders[np.argsort(self._nodes[holders], kind="stable")]
        theirs, ours = self._nodes[holders], self._nodes[self._receivers[rows]]
        first, stop = np.searchsorted(theirs, ours), np.searchsorted(theirs, ours, "right")
        near = stop > first
        return holders, np.where(near, first, 0), np.where(near, stop - first, len(holders))

    def _line_up(
        self, rows: Ints, lo: Ints, hi: Ints, first: Ints, count: Ints
    ) -> tuple[Ints, Ints, Ints, Ints, Ints, np.ndarray]:
        """Cut boxes that exceed a share; place each box's middle on its pool's line, in [0, 1)."""
        pool = np.unique(first * (self._held.replicas + 1) + count, return_inverse=True)[1]
        volume = (hi - lo).prod(axis=1)
        parts = np.ceil(volume / np.bincount(pool, volume)[pool] * count - 1e-9).astype(np.int64)
        parts = np.maximum(np.minimum(parts, volume * self._itemsize // _SMALLEST_SHARE), 1)

        order = np.argsort(pool, kind="stable")
        each = np.repeat(order, parts[order])
        part = np.arange(len(each)) - np.repeat(parts[order].cumsum() - parts[order], parts[order])
        lo, hi = divide(lo[each], hi[each], part, parts[each], range(lo.shape[1]))
        weight, pool = (hi - lo).prod(axis=1).astype(float), pool[each]
        totals = np.bincount(pool, weight)
        place = (weight.cumsum() - weight / 2 - (totals.cumsum() - totals)[pool]) / totals[pool]
        real = weight > 0
        each = each[real]
        return (
            rows[each],
            lo[real],
            hi[real],
            first[each],
            count[each],
            place[real].clip(0, 1 - 1e-12),
        )


def _scatter(rows: Ints, other_row: int) -> np.ndarray:
    """Place pairs of a held and a wanted row evenly in [0, 1)."""
    return (rows + other_row) * _GOLDEN % 1

"""Bounds on what any one rank packs and receives in a move. They decide the number of rounds.

All ranks have to find the same bounds, in a time that does not grow with the square of their
number. A loose bound is safe, but cuts the transfers into more and smaller parts than need be.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..layout.layout import Ints
from .boxes import volumes_of
from .tables import Table

_FEW_ELEMENTS = 1 << 15  # fit one round, so that a tighter bound would gain nothing


def loads_of(held: Table, wanted: Table, copies: int) -> tuple[int, int]:
    """Bound the elements that a rank sends and receives, if so many ranks want each at most."""
    sent = held.volumes * float(copies)
    received = wanted.volumes * float(held.terms)
    own = _own_volumes(held, wanted)
    is_needy = own < received
    if not is_needy.any():
        return 0, 0
    # A batch of a file's blocks has only a little of each shard.
    total_held, total_wanted = sent.sum(), wanted.volumes[is_needy].sum(dtype=float)
    if total_wanted < total_held and sent.max() > _FEW_ELEMENTS:
        sent = np.minimum(sent, _overlaps(held, wanted.take(is_needy)))
    elif total_held < total_wanted and received.max() > _FEW_ELEMENTS:
        received = np.minimum(received, _overlaps(wanted, held) * held.terms)
    by_sender = _by_rank(held, sent)
    if held.replicas == 1 and own.any():
        kept = _by_rank(wanted, np.where(own < wanted.volumes * held.terms, own, 0))
        count = min(len(kept), len(by_sender))
        by_sender[:count] -= kept[:count]
    return int(np.ceil(by_sender.max())), int(np.ceil(_by_rank(wanted, received - own).max()))


def _by_rank(table: Table, of_rows: NDArray[Any]) -> NDArray[Any]:
    weights = np.repeat(of_rows, table.terms * table.replicas)
    return np.bincount(table.ranks.ravel() + 1, weights, 2)[1:]


def _own_volumes(held: Table, wanted: Table) -> Ints:
    """Count the elements of each wanted row that its rank is sure to hold itself."""
    if held.cycles != wanted.cycles or not held.one_row_each or held.ranks.min() < 0:
        return np.zeros(len(wanted), np.int64)
    row_of = np.full(max(held.ranks.max(), wanted.ranks.max()) + 1, -1)
    row_of[held.ranks] = np.arange(len(held))[:, None, None]
    rows = row_of[wanted.ranks.ravel()]
    lo, hi = held.lo.take(rows, axis=0), held.hi.take(rows, axis=0)
    common = np.minimum(hi, wanted.hi) - np.maximum(lo, wanted.lo)
    meet = (rows >= 0) & (held.kept[rows] == wanted.kept) & (held.subgroup[rows] == wanted.subgroup)
    return np.where(meet, volumes_of(common.clip(0)), 0)


def _overlaps(table: Table, others: Table) -> NDArray[np.float64]:
    """Bound, for each row of a table, the sum of its intersections with all the other rows.

    Along one axis the intersections are exact. Along the rest, each is taken to be as long as it
    can be. The best of the axes counts.
    """
    lengths = others.hi - others.lo
    longest = np.minimum(lengths, (table.hi - table.lo).max(axis=0)).astype(float)
    for axis in table.cycles.keys() - others.cycles.keys():
        cycle = table.cycles[axis]
        blocks = lengths[:, axis] // cycle.period + 1.0
        longest[:, axis] = np.minimum(longest[:, axis], blocks * cycle.block)
    volumes = longest.prod(axis=1)
    bounds = np.full(len(table), volumes.sum())
    for axis in range(lengths.shape[1]):
        if table.cycles.get(axis) == others.cycles.get(axis):
            sections = volumes / longest[:, axis]
            edges = np.concatenate([others.lo[:, axis], others.hi[:, axis]])
            order = np.argsort(edges, kind="stable")
            density = np.concatenate([sections, -sections])[order].cumsum()
            below = np.append(0, (density[:-1] * np.diff(edges[order])).cumsum())
            ends = [np.interp(at[:, axis], edges[order], below) for at in (table.lo, table.hi)]
            bounds = np.minimum(bounds, np.round(ends[1] - ends[0]))
    return bounds

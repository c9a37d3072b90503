"""Trees: the steps by which many ranks spread one box among them, or reduce their terms to one.

A subgroup holds a box between its members, each a part. Spreading splits subgroups until every rank
is one of its own; reducing merges them until one is left. A step changes their number by at most
`RADIX` where parts are small, so that a rank handles O(log p) messages, whatever p is.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..layout.layout import Ints
from .boxes import rank_among_equals
from .tables import Table

RADIX = 8

NODE = 384
"""The most ranks of a node, and so the most that all exchange boxes with each other at once."""


@dataclass(frozen=True)
class Level:
    """One way to group the replicas of each box into subgroups."""

    labels: Ints
    """The subgroup of each replica within its box, by row and replica."""
    count: int
    """The most subgroups that a box has."""
    by_node: bool = False
    """Whether each subgroup is one node's replicas."""


def by_node(cells: Table, nodes: Ints | None) -> tuple[Table, Ints]:
    """Order each box's replicas by node, and number the nodes from 0 within each box."""
    members = cells.ranks[:, 0, :]
    if nodes is None:
        return cells, np.zeros_like(members)
    members = np.take_along_axis(members, np.argsort(nodes[members], axis=1, kind="stable"), axis=1)
    places = nodes[members]
    node = (np.diff(places, axis=1, prepend=places[:, :1]) != 0).cumsum(axis=1)
    return replace(cells, ranks=members[:, None, :]), node


def spreading_levels(node: Ints, *, gradual: bool) -> list[Level]:
    """List the levels from one subgroup per box, through one per node, to one per replica."""
    rows, replicas = node.shape
    node_count = int(node.max()) + 1
    local = np.tile(np.arange(replicas), (rows, 1))
    if node_count > 1:
        label = node + np.arange(rows)[:, None] * node_count
        local = rank_among_equals(label.ravel())[0].reshape(node.shape)
    local_count = int(local.max()) + 1

    # Subgroups are interleaved, so that a member's next part contains its last.
    levels = [Level(node % n, n) for n in _powers(node_count, gradual)]
    levels.append(Level(node, node_count, by_node=True))
    for n in [*_powers(local_count, gradual), local_count][1:]:
        levels.append(Level(node * n + local % n, min(node_count * n, replicas)))
    return levels


def subgroup_ids(level: Level) -> Ints:
    """Number the subgroups of all boxes apart, with one entry for each replica of each box."""
    rows = np.arange(len(level.labels))[:, None]
    ids: Ints = (level.labels + rows * (level.labels.max() + 1)).ravel()
    return ids


def parts_of(members: Table, subgroups: Ints, width: int, axes: Sequence[int]) -> Table:
    """Divide each subgroup's box among at most ``width`` of its members, evenly spaced."""
    position, size = rank_among_equals(subgroups)
    parts = np.minimum(size, width)
    part = -(-position * parts // size)
    active = part * size // parts == position
    return members.take(active).divided(part[active], parts[active], axes)


def merging_levels(terms: Table, width: int, axes: Sequence[int]) -> Iterator[tuple[Table, Table]]:
    """Yield the held and the wanted table of each step of a tree that reduces the terms."""
    sizes = [np.array([terms.terms])]
    while sizes[-1].max() > 1:
        sizes.append(((sizes[-1][:, None] + np.arange(RADIX - 1, -1, -1)) // RADIX).ravel())
    for above, below in zip(sizes[-2::-1], sizes[:0:-1], strict=True):
        yield _subgroups(terms, below, RADIX, width, axes), _subgroups(terms, above, 1, width, axes)


def _subgroups(terms: Table, sizes: Ints, together: int, width: int, axes: Sequence[int]) -> Table:
    """Make the table of subgroups of consecutive terms; ``together`` of them make a row."""
    parts = max(min(int(sizes.min()), width), 1)
    starts = sizes.cumsum() - sizes
    member = starts + np.arange(parts)[:, None] * sizes // parts
    ranks = np.where(sizes > 0, terms.ranks[:, np.minimum(member, terms.terms - 1), 0], -1)
    row, part, subgroup = np.indices((len(terms), parts, len(sizes) // together)).reshape(3, -1)
    table = terms.take(row, ranks=ranks.reshape(-1, together, 1), subgroup=subgroup)
    return table.divided(part, parts, axes)


def _powers(limit: int, gradual: bool) -> list[int]:
    """List the powers of the radix below a limit; if not ``gradual``, only the first."""
    return [n for k in range(9 if gradual else 1) if (n := RADIX**k) < limit]

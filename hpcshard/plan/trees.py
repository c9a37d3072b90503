"""Trees: the steps by which many ranks spread one box among them, or reduce their terms to one.

A subgroup holds a box between its members, each a part. Spreading splits subgroups until every rank
is one of its own; reducing merges them until one is left. A step changes their number by at most
`RADIX` where parts are small, and by `MANY_TERMS` between nodes where they are large, so that a
rank has O(log p) peers outside its node, whatever p is.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..layout.layout import Ints
from .boxes import rank_among_equals
from .stages import MANY_TERMS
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
    levels = [Level(node % n, n) for n in _powers(node_count, RADIX if gradual else MANY_TERMS)]
    levels.append(Level(node, node_count, by_node=True))
    radix = RADIX if gradual else MANY_TERMS if local_count > NODE else NODE
    for n in [*_powers(local_count, radix), local_count][1:]:
        levels.append(Level(node * n + local % n, min(node_count * n, replicas)))
    return levels


def subgroup_ids(level: Level) -> Ints:
    """Number the subgroups of all boxes apart, with one entry for each replica of each box."""
    rows = np.arange(len(level.labels))[:, None]
    ids: Ints = (level.labels + rows * (level.labels.max() + 1)).ravel()
    return ids


def most_parts(above: Level, below: Level) -> int:
    """Count the most subgroups of one level into which a subgroup of the level above is split."""
    if below.count < below.labels.shape[1]:  # or else uneven nodes may have cut the count short
        return -(-below.count // above.count)
    firsts = np.unique(subgroup_ids(below), return_index=True)[1]
    return int(np.bincount(subgroup_ids(above)[firsts]).max())


def parts_of(members: Table, subgroups: Ints, width: int, axes: Sequence[int]) -> Table:
    """Divide each subgroup's box among at most ``width`` of its members, evenly spaced."""
    position, size = rank_among_equals(subgroups)
    parts = np.minimum(size, width)
    part = -(-position * parts // size)
    active = part * size // parts == position
    return members.take(active).divided(part[active], parts[active], axes)


def terms_by_node(terms: Table, nodes: Ints | None) -> tuple[Table, Ints]:
    """Order each box's terms by node, and number the nodes of the first box's terms from 0."""
    as_replicas, node = by_node(replace(terms, ranks=terms.ranks[:, None, :, 0]), nodes)
    return replace(terms, ranks=as_replicas.ranks[:, 0, :, None]), node[0]


def merging_steps(node: Ints, within: int, between: int) -> list[Ints]:
    """Merge terms, so many at a time within each node, and then so many between the nodes.

    A step has the sizes of subgroups of consecutive terms, in rows that merge. Zeros fill up rows.

    >>> [step.tolist() for step in merging_steps(np.array([0, 0, 0, 1, 1]), 8, 8)]
    [[[1, 1, 1], [1, 1, 0]], [[3, 2]]]
    """
    sizes, radix, steps = np.ones_like(node), within, []
    while len(sizes) > 1:
        position, count = rank_among_equals(node)
        if count.max() == 1:
            node, radix = np.zeros_like(node), between
            continue
        chunk = position * -(-count // radix) // count
        begins_a_row = (position == 0) | (np.diff(chunk, prepend=0) != 0)
        row = begins_a_row.cumsum() - 1
        column = rank_among_equals(row)[0]
        steps.append(step := np.zeros((row[-1] + 1, column.max() + 1), np.int64))
        step[row, column] = sizes
        sizes, node = step.sum(axis=1), node[begins_a_row]
    return steps


def subgroups(terms: Table, step: Ints, width: int, axes: Sequence[int]) -> Table:
    """Make the table in which each subgroup of a step has one term, in up to ``width`` parts."""
    sizes, together = step.ravel(), step.shape[1]
    parts = min(int(sizes[sizes > 0].min()), width)
    starts = sizes.cumsum() - sizes
    member = starts + np.arange(parts)[:, None] * sizes // parts
    ranks = np.where(sizes > 0, terms.ranks[:, np.minimum(member, terms.terms - 1), 0], -1)
    row, part, subgroup = np.indices((len(terms), parts, len(step))).reshape(3, -1)
    table = terms.take(
        row, ranks=ranks.reshape(-1, together, 1), subgroup=row * len(step) + subgroup
    )
    return table.divided(part, parts, axes)


def _powers(limit: int, radix: int) -> list[int]:
    return [n for k in range(9) if (n := radix**k) < limit]

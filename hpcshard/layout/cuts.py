"""Where the shards of one axis cut it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .placements import Shard, format_placements

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Cycle:
    """An axis whose blocks are dealt to parts in turn. Its methods take numbers or arrays.

    An element's *place* is its index once the parts are laid end to end. In places, each part is
    one range, as that of any other shard is.

    >>> cycle = Cycle(length=11, block=2, parts=2)
    >>> cycle.edges.tolist(), cycle.index_at(np.arange(11)).tolist()
    ([0, 6, 11], [0, 1, 4, 5, 8, 9, 2, 3, 6, 7, 10])
    """

    length: int
    block: int
    parts: int

    @property
    def period(self) -> int:
        """The distance between the blocks of one part."""
        return self.block * self.parts

    @functools.cached_property
    def edges(self) -> Ints:
        """The place at which each part starts, and the length."""
        sizes = self.count_below(np.arange(self.parts), self.length)
        return np.append(0, sizes.cumsum())

    def count_below(self, part: Any, index: Any) -> Any:
        """Count the elements of a part whose index is lower than ``index``."""
        periods, rest = divmod(index, self.period)
        return periods * self.block + np.minimum(
            np.maximum(rest - part * self.block, 0), self.block
        )

    def part_at(self, place: Any) -> Any:
        """Return the part that a place is in."""
        return self.edges.searchsorted(place, "right") - 1

    def index_at(self, place: Any) -> Any:
        """Return the index of the element at a place."""
        part = self.part_at(place)
        blocks, offset = divmod(place - self.edges[part], self.block)
        return blocks * self.period + part * self.block + offset


def cut_axis(
    length: int, shards: Sequence[Shard], counts: Sequence[int]
) -> tuple[Ints, Cycle | None]:
    """Cut an axis by some shards, outermost first, into ``counts`` parts each.

    Return the edges of the parts, with one row for each section. If blocks go round more than
    once, the edges are places of the cycle that comes with them.
    """
    extra = min(_extra(shards), length)
    if any(shard.block for shard in shards):
        cycle = Cycle(length, min(_block(shards), max(length, 1)), math.prod(counts))
        edges = cycle.edges[None]
        return edges, cycle if cycle.parts > 1 and length > cycle.period else None
    sections = np.array(_sections(shards, length - extra), np.int64)
    sizes = sections[:, None]
    for depth, (shard, count) in enumerate(zip(shards, counts, strict=True)):
        if shard.sizes is None:
            # An outer cut is also an edge of inner parts, so it has to respect their units.
            unit = math.lcm(*(inner.unit or 1 for inner in shards[depth:]))
            sizes = _balanced_sizes(sizes, count, min(unit, max(length, 1)))
        else:
            sizes = _given_sizes(shard, sizes[0].tolist(), count)
        sizes = sizes.reshape(len(sections), -1)
    sizes[-1, -1] += extra
    return np.cumsum(np.column_stack([np.cumsum(sections) - sections, sizes]), axis=1), None


def _extra(shards: Sequence[Shard]) -> int:
    """One shard's ``extra`` holds for the whole axis, as its ``sections`` do."""
    given = {shard.extra for shard in shards if shard.extra}
    if len(given) > 1 or (given and any(s.sizes or s.sections or s.block for s in shards)):
        raise ValueError(
            "the shards of an axis with extra need the same extra, and no sizes, sections or "
            f"block, but they are {format_placements(shards)}"
        )
    return max(given, default=0)


def _block(shards: Sequence[Shard]) -> int:
    first = shards[0].block
    if first is None or any(shard.block != first for shard in shards):
        raise ValueError(
            "blocks are dealt to all ranks that split an axis, so its shards need the same block, "
            f"but they are {format_placements(shards)}"
        )
    return first


def _sections(shards: Sequence[Shard], length: int) -> tuple[int, ...]:
    given = {shard.sections for shard in shards if shard.sections is not None}
    if not given:
        return (length,)
    if len(given) > 1 or any(shard.sizes is not None for shard in shards):
        raise ValueError(
            "the shards of an axis with sections need the same sections and no sizes, "
            f"but they are {format_placements(shards)}"
        )
    (sections,) = given
    if sum(sections) != length or not sections:
        raise ValueError(f"sections {sections} must add up to the axis's length, {length}")
    return sections


def _balanced_sizes(outer: Ints, count: int, unit: int) -> Ints:
    """Split each length into parts of whole units, along a new axis. The last unit may be short."""
    lengths = outer[..., None]
    units = (-(-lengths // unit) + np.arange(count - 1, -1, -1)) // count
    ends: Ints = np.minimum(units.cumsum(axis=-1) * unit, lengths)
    return np.diff(ends, prepend=0)


def _given_sizes(shard: Shard, outer: list[int], count: int) -> Ints:
    sizes = shard.sizes or ()
    if len(sizes) not in (count, count * len(outer)):
        raise ValueError(
            f"{shard!r} needs one size for each of the {count} ranks along its mesh dim"
        )
    rows = [sizes[at : at + count] for at in range(0, len(sizes), count)]
    rows *= len(outer) // len(rows)
    if [sum(row) for row in rows] != outer:
        what = outer[0] if len(outer) == 1 else f"the outer parts, {outer}"
        raise ValueError(f"the sizes of {shard!r} must add up to {what}")
    return np.array(rows, np.int64)

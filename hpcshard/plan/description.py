"""Plans as people read them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..layout.dtypes import NAMES
from ..layout.layout import Box, Layout, cycles_of, spans_of
from ..layout.placements import format_placements
from .schedule import Schedule, by_messages
from .stages import TensorRoute
from .tables import INPUT, OUTPUT, ranks_of

if TYPE_CHECKING:
    from .reshard_plan import ReshardPlan

_MOST_ROWS = 16

Outline = list[list[int]]
"""For each axis of a box: start and stop, and where it is dealt in blocks, block and period."""


class Cost(NamedTuple):
    """What a plan means for one rank."""

    rank: int
    before: list[Outline]
    after: list[Outline]
    bytes_sent: int
    bytes_received: int
    messages_sent: int
    messages_received: int
    buffer_bytes: int


def schedule_for(plan: ReshardPlan, rank: int) -> Schedule:
    """Return one rank's rounds, for messages between host arrays."""
    routes, budget = [TensorRoute(plan._route, (INPUT, OUTPUT))], plan.max_buffer_bytes
    ranks = len(ranks_of(plan.src, plan.dst))
    return Schedule(routes, rank, ranks, budget, by_messages(budget, ranks))


def cost_of(plan: ReshardPlan, rank: int) -> Cost:
    """Work out one rank's share of a plan."""
    schedule = schedule_for(plan, rank)
    sends = [message.nbytes for now in schedule for message in now.sends]
    receives = [message.nbytes for now in schedule for message in now.receives]
    buffers = schedule.wire_bytes + schedule.scratch_bytes
    boxes = outlines_of(plan.src, rank), outlines_of(plan.dst, rank)
    return Cost(rank, *boxes, sum(sends), sum(receives), len(sends), len(receives), buffers)


def outlines_of(layout: Layout, rank: int) -> list[Outline]:
    """Describe a rank's boxes, without listing each block."""
    if rank not in layout.mesh:
        return []
    ranges = [[[span.start, span.stop] for span in axis] for axis in spans_of(layout, rank)]
    for axis, cycle in cycles_of(layout).items():
        ((lo, hi),) = ranges[axis]
        first, last = int(cycle.index_at(lo)), int(cycle.index_at(hi - 1))
        ranges[axis] = [[first, last + 1, cycle.block, cycle.period]]
    return [list(outline) for outline in itertools.product(*ranges)]


def shown_ranks(plan: ReshardPlan) -> list[int]:
    """List the ranks of a small plan, or the first and last few of a large one."""
    ranks: list[int] = ranks_of(plan.src, plan.dst).tolist()
    return ranks if len(ranks) <= _MOST_ROWS else ranks[:4] + ranks[-2:]


def describe(plan: ReshardPlan, ranks: Sequence[int] | None = None) -> str:
    """Write a table of who holds what before and after, and of the traffic."""
    costs = [cost_of(plan, rank) for rank in ranks or shown_ranks(plan)]
    rows = [["rank", "before", "after", "sends", "receives", "messages out/in", "buffer"]]
    rows += [
        [
            str(cost.rank),
            format_outlines(cost.before),
            format_outlines(cost.after),
            format_bytes(cost.bytes_sent),
            format_bytes(cost.bytes_received),
            f"{cost.messages_sent}/{cost.messages_received}",
            format_bytes(cost.buffer_bytes),
        ]
        for cost in costs
    ]
    count = len(ranks_of(plan.src, plan.dst))
    total = f"{format_bytes(sum(cost.bytes_sent for cost in costs))} move between ranks"
    return "\n".join(
        [
            f"Reshard {plan.src.shape} {NAMES[plan.dtype]}",
            f"  from {format_placements(plan.src.placements)} on {plan.src.mesh}",
            f"  to   {format_placements(plan.dst.placements)} on {plan.dst.mesh}",
            format_table(rows),
            total if len(costs) >= count else f"({len(costs)} of {count} ranks are shown)",
        ]
    )


def format_boxes(boxes: Sequence[Box]) -> str:
    """Write boxes as the slices that select them."""
    return format_outlines([[[part.start, part.stop] for part in box] for box in boxes])


def format_outlines(boxes: Sequence[Outline]) -> str:
    """Write boxes as slices, and say which part of one is held.

    >>> format_outlines([[[0, 5], [4, 96, 4, 8]]])
    '[0:5, 4:96 (4 of every 8)]'
    """
    texts = [f"[{', '.join(itertools.starmap(_format_range, box)) or '()'}]" for box in boxes]
    return " + ".join(texts) or "-"


def _format_range(start: int, stop: int, block: int = 0, period: int = 0) -> str:
    return f"{start}:{stop}" + (f" ({block} of every {period})" if block else "")


def format_bytes(count: float) -> str:
    """Write a number of bytes in binary units.

    >>> format_bytes(96), format_bytes(3 << 19)
    ('96 B', '1.5 MiB')
    """
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024:
            return f"{count:.1f}".removesuffix(".0") + f" {unit}"
        count /= 1024
    return f"{count:.1f} PiB"


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Align rows of cells in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(lines)

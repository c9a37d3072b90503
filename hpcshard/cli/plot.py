"""A picture of a plan: both layouts, and who sends how much to whom."""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import Any

import numpy as np

from ..layout.layout import Layout, cycles_of, splitters_of
from ..layout.placements import format_placements
from ..plan.description import format_bytes, outlines_of
from ..plan.reshard_plan import ReshardPlan, bytes_by_receiver
from ..plan.tables import ranks_of
from ..runtime.ranks import name_ranks, to_runs

MOST_RANKS = 1024
_MOST_LABELS = 64
_PERIODS_SHOWN = 3


def draw(plan: ReshardPlan, path: str) -> None:
    """Write the picture to a file, in the format that its suffix names."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise RuntimeError("--plot needs matplotlib, which the extra 'plot' installs") from None
    ranks = ranks_of(plan.src, plan.dst).tolist()
    if len(ranks) > MOST_RANKS:
        raise ValueError(f"--plot draws at most {MOST_RANKS} ranks, but the plan has {len(ranks)}")
    figure = Figure(figsize=(13, 4.4), layout="constrained")
    before, after, traffic = figure.subplots(1, 3)
    _draw_layout(before, "before", plan.src)
    _draw_layout(after, "after", plan.dst)

    sent = [bytes_by_receiver(plan, rank) for rank in ranks]
    matrix = np.array([[row[rank] for rank in ranks] for row in sent])
    image = traffic.imshow(
        matrix, cmap="Blues", vmin=0, vmax=max(matrix.max(), 1), interpolation="nearest"
    )
    figure.colorbar(image, format=lambda nbytes, _: format_bytes(nbytes))
    step = -(-len(ranks) // 8)
    traffic.set_xticks(range(0, len(ranks), step), ranks[::step])
    traffic.set_yticks(range(0, len(ranks), step), ranks[::step])
    traffic.set(title=f"{format_bytes(matrix.sum())} move", xlabel="receiver", ylabel="sender")
    figure.savefig(path)


def _draw_layout(panel: Any, title: str, layout: Layout) -> None:
    """Draw the boxes as seen along all axes but two, of which those that are split come first."""
    from matplotlib import colormaps
    from matplotlib.patches import Rectangle

    splitters = splitters_of(layout.placements, len(layout.shape))
    axes = sorted(sorted(range(len(splitters)), key=lambda axis: not splitters[axis])[:2])
    shown = list(layout.shape)
    for axis, cycle in cycles_of(layout).items():  # all its blocks would blur into one colour
        shown[axis] = min(cycle.length, _PERIODS_SHOWN * cycle.period)
    holders = defaultdict(list)
    for rank in layout.mesh.process_ids:
        for outline in outlines_of(layout, rank):
            ranges = [_ranges(shown[axis], *outline[axis]) for axis in axes] + [[(0, 1)]] * 2
            if all(start < stop for start, stop, *_ in outline):
                for rectangle in itertools.product(*ranges[:2]):
                    holders[rectangle].append(rank)
    for ((top, bottom), (left, right)), ranks in holders.items():
        colour = colormaps["Set3"](min(ranks) % 12)
        panel.add_patch(
            Rectangle((left, top), right - left, bottom - top, fc=colour, ec="gray", lw=0.5)
        )
        if len(holders) <= _MOST_LABELS:
            label = name_ranks(to_runs(ranks)).partition(" ")[2]
            upright = 90 * (len({columns for _, columns in holders}) * len(label) > 36)
            panel.text(
                (left + right) / 2,
                (top + bottom) / 2,
                label,
                ha="center",
                va="center",
                rotation=upright,
            )
    height, width = [*(max(shown[axis], 1) for axis in axes), 1, 1][:2]
    names = [*(_axis_label(axis, shown[axis], layout.shape[axis]) for axis in axes), "", ""]
    panel.set(xlim=(0, width), ylim=(height, 0), ylabel=names[0], xlabel=names[1])
    panel.set_title(f"{title}: {format_placements(layout.placements)}")


def _ranges(
    shown: int, start: int, stop: int, block: int = 0, period: int = 0
) -> list[tuple[int, int]]:
    """List the ranges of one axis of an outline, as far as the axis is shown."""
    if not block:
        return [(start, stop)]
    return [(at, min(at + block, shown)) for at in range(start, shown, period)]


def _axis_label(axis: int, shown: int, length: int) -> str:
    return f"axis {axis}" + (f", the first {shown} of {length}" if shown < length else "")

"""Results as text, and as a chart: ``python -m benchmarks.report CHART.png RESULTS.json ...``."""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from hpcshard.plan.description import format_bytes

Result = dict[str, Any]


def quantity(value: float, unit: str) -> str:
    """Write a time or a size."""
    if unit == "B":
        return format_bytes(value)
    return (
        f"{value * 1e6:.3g} us" if value < 9.995e-4 else f"{value * 1e3:.{3 + (value > 0.999)}g} ms"
    )


def format_row(row: Result) -> str:
    """Write one comparison as a line of the table."""
    ours, theirs = (quantity(row[side], row["unit"]) for side in ("ours", "theirs"))
    return (
        f"{row['case']:53}{ours:>9}  {row['peer']:29}{theirs:>9} {row['theirs'] / row['ours']:7.2f}"
    )


def draw(path: str, runs: list[Result]) -> None:
    """Chart the sweep over sizes, with one panel for each run."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.6 * len(runs), 3.8), layout="constrained")
    panels = figure.subplots(1, len(runs), sharey=True, squeeze=False)[0]
    for panel, run in zip(panels, runs, strict=True):
        curves = defaultdict(list)
        for row in run["rows"]:
            size, _, move = row["case"].partition(", ")
            if row["suite"] == "sweep" and size.count("x") == 1:
                point = 4 * int(size.split()[0]) ** 2, row["theirs"] / row["ours"]
                curves[f"{move} against {row['peer']}"].append(point)
        for label, points in curves.items():
            panel.plot(*zip(*points, strict=True), marker="o", markersize=3, label=label)
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set(
            xscale="log",
            yscale="log",
            title=f"{run['mpi']}, {run['ranks']} ranks",
            xlabel="array size",
        )
        panel.minorticks_off()
        sizes, ratios = [1 << k for k in range(8, 29, 4)], [0.5, 1, 2, 4, 8, 16]
        panel.set_xticks(sizes, map(format_bytes, sizes))
        panel.set_yticks(ratios, [f"{ratio:g}" for ratio in ratios])
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("hpcshard's speed / the mpi4py call's")
    if curves:
        panels[-1].legend(fontsize="small", loc="upper left")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    draw(sys.argv[1], [json.loads(Path(name).read_text()) for name in sys.argv[2:]])

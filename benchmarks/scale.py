"""The planner alone, for up to 100,000 ranks: ``python -m benchmarks.scale``. It needs no MPI."""

import math
import statistics
import time

import numpy as np

import hpcshard as hs
from hpcshard.plan.description import cost_of, format_table, schedule_for

GRIDS = (8, 8), (32, 32), (64, 64), (128, 128), (250, 400)


def schedule_seconds(grid: tuple[int, int]) -> float:
    """Time the making of layouts, plan and one rank's rounds for a pencil transpose."""
    mesh, times = hs.ProcessMesh(np.arange(math.prod(grid)).reshape(grid)), []
    for rank in np.linspace(0, mesh.size - 1, 7, dtype=int).tolist():
        started = time.perf_counter()
        # 64 MiB for each rank, whatever their number; on 4,096 ranks that is 4096^3.
        shape = 64 * grid[0], 64 * grid[1], 4096
        src, dst = (hs.Layout(shape, mesh, [hs.Shard(0), hs.Shard(axis)]) for axis in (1, 2))
        schedule_for(hs.plan_reshard(src, dst, "float32"), rank)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def most_messages(ranks: int, placement: hs.Shard | hs.Partial) -> str:
    """Count the rounds and the messages of the busiest of a few ranks, for a small array."""
    mesh, shape = hs.ProcessMesh(range(ranks)), (ranks if isinstance(placement, hs.Shard) else 256,)
    plan = hs.plan_reshard(
        hs.Layout(shape, mesh, [placement]), hs.Layout(shape, mesh, []), "float32"
    )
    sample = 0, 1, ranks // 2, ranks - 1
    rounds = max(len(schedule_for(plan, rank).rounds) for rank in sample)
    return f"{rounds} / {max(cost_of(plan, rank).messages_received for rank in sample)}"


def main() -> None:
    table = [
        ["ranks", "transpose schedule", "all-gather rounds / messages", "all-reduce", "check steps"]
    ]
    for grid in GRIDS:
        ranks = math.prod(grid)
        counts = most_messages(ranks, hs.Shard(0)), most_messages(ranks, hs.Partial())
        table.append(
            [
                f"{ranks:,}",
                f"{1e3 * schedule_seconds(grid):.1f} ms",
                *counts,
                str((ranks - 1).bit_length()),
            ]
        )
    print(format_table(table))


if __name__ == "__main__":
    main()

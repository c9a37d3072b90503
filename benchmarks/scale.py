"""The planner alone, for up to 100,000 ranks: ``python -m benchmarks.scale``. It needs no MPI."""

import itertools
import math
import time
from typing import NamedTuple

import numpy as np

import hpcshard as hs
from hpcshard.plan.batches import batches_of
from hpcshard.plan.description import format_bytes, format_table, schedule_for
from hpcshard.plan.reshard_plan import bytes_by_receiver

GRIDS = (100, 100), (250, 400)
NODES = 8, 128


class Demands(NamedTuple):
    """What a plan asks of one rank."""

    rounds: int
    peers: int
    open_requests: int


def demands_of(plan: hs.ReshardPlan, rank: int) -> Demands:
    """Go through a rank's rounds. One may overlap the last, unless that has several batches."""
    schedule, peers = schedule_for(plan, rank), set()
    most = overlapping = 0
    for now in schedule:
        peers |= {message.peer for message in now.sends + now.receives}
        batches = [len(receives) + len(sends) for receives, sends in batches_of(now, rank)]
        most = max(most, max(batches) + (0 if now.depends else overlapping))
        overlapping = batches[0] if len(batches) == 1 else 0
    return Demands(schedule.count, len(peers), most)


def moves(grid: tuple[int, int]) -> dict[str, tuple[hs.Layout, hs.Layout]]:
    """Give pencils of 64 MiB for each rank, and arrays of about 256 MiB and of 1 KiB in all."""
    ranks = math.prod(grid)
    mesh, line = hs.ProcessMesh(np.arange(ranks).reshape(grid)), hs.ProcessMesh(range(ranks))
    cube, large = (64 * grid[0], 64 * grid[1], 4096), (ranks, (64 << 20) // ranks)
    terms, shards, whole = (hs.Layout(large, line, p) for p in ([hs.Partial()], [hs.Shard(0)], []))
    pencils = [hs.Layout(cube, mesh, [hs.Shard(0), hs.Shard(axis)]) for axis in (1, 2)]
    return {
        "pencil transpose": (pencils[0], pencils[1]),
        "all-gather": (shards, whole),
        "reduce-scatter": (terms, shards),
        "all-reduce": (terms, whole),
        "all-reduce, 1 KiB": (hs.Layout(256, line, [hs.Partial()]), hs.Layout(256, line, [])),
    }


def row_for(src: hs.Layout, dst: hs.Layout, ranks_per_node: int) -> list[str]:
    """Report the worst of a few ranks of one node in the middle of the job, and all its traffic."""
    node = src.mesh.size // 2 // ranks_per_node
    first, *others = range(node * ranks_per_node, (node + 1) * ranks_per_node)
    started = time.perf_counter()
    plan = hs.plan_reshard(src, dst, "float32", ranks_per_node=ranks_per_node)
    schedule_for(plan, first)
    seconds = time.perf_counter() - started
    demands = [demands_of(plan, rank) for rank in (first, *others[:: len(others) // 2])]
    leaving = sum(
        nbytes
        for rank in (first, *others)
        for peer, nbytes in bytes_by_receiver(plan, rank).items()
        if peer // ranks_per_node != node
    )
    worst = [str(max(own[k] for own in demands)) for k in range(3)]
    return [*worst, format_bytes(leaving), f"{1e3 * seconds:.0f} ms"]


def main() -> None:
    table = [["move", "ranks", "per node", "rounds", "peers", "open", "leave a node", "planning"]]
    for name, grid, ranks_per_node in itertools.product(moves(GRIDS[0]), GRIDS, NODES):
        row = row_for(*moves(grid)[name], ranks_per_node)
        table.append([name, f"{math.prod(grid):,}", str(ranks_per_node), *row])
    print(format_table(table))


if __name__ == "__main__":
    main()

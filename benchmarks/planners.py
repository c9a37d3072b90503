"""Bytes and memory beside DTensor's planner, on a 4x4 mesh: ``python -m benchmarks.planners``.

Nothing is sent. DTensor's steps come from its own planner, on torch's process group that does not
communicate; of its two strategies the one that receives less counts. Each step is priced as an
ideal collective, which needs only its input and output. ``--all`` prints every pair.
"""

import itertools
import statistics
import sys
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._redistribute import _gen_transform_infos_non_cached
from torch.testing._internal.distributed.fake_pg import FakeStore

import hpcshard as hs
from hpcshard.layout.placements import parse_placements
from hpcshard.plan.description import format_table, schedule_for

from .peers import torch_placement

SIDE, SHAPE = 4, (16384, 16384)
NBYTES = 4 * SHAPE[0] * SHAPE[1]
Pair = tuple[str, str]


def local_bytes(layout: Pair) -> float:
    return NBYTES / SIDE ** sum(name[0] == "S" for name in layout)


def ours(src: Pair, dst: Pair) -> tuple[float, float]:
    """Return the mean bytes that a rank receives, and the higher peak of memory of two ranks."""
    mesh = hs.ProcessMesh(np.arange(SIDE**2).reshape(SIDE, SIDE))
    layouts = [hs.Layout(SHAPE, mesh, parse_placements(",".join(pair))) for pair in (src, dst)]
    plan = hs.plan_reshard(*layouts, "float32")
    # The first rank is on the diagonal of the mesh, where less may move. The second is not.
    schedules = [schedule_for(plan, rank) for rank in (0, 1)]
    buffers = max(schedule.wire_bytes + schedule.scratch_bytes for schedule in schedules)
    received = statistics.mean(plan.bytes_received(rank) for rank in mesh.process_ids)
    return received, local_bytes(src) + local_bytes(dst) + buffers


def theirs(mesh: Any, src: Pair, dst: Pair, graph: bool) -> tuple[float, float]:
    """Return the same for one of DTensor's strategies."""
    meta = TensorMeta(torch.Size(SHAPE), (SHAPE[1], 1), torch.float32)
    specs = [DTensorSpec(mesh, tuple(map(torch_placement, pair)), meta) for pair in (src, dst)]
    size, received = local_bytes(src), 0.0
    peak, held = size + local_bytes(dst), 0.0
    for step in _gen_transform_infos_non_cached(*specs, graph):
        old, new = step.src_dst_placements
        after = size * SIDE ** (old.is_shard() - new.is_shard())
        if old.is_partial():
            received += size * (SIDE - 1) / SIDE * (1 if new.is_shard() else 2)
        elif old.is_shard():
            received += after * (SIDE - 1) / SIDE
        peak = max(peak, local_bytes(src) + held + after)
        size = held = after
    return received, peak


def main() -> None:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=SIDE**2)
    mesh = dist.init_device_mesh("cpu", (SIDE, SIDE))
    sources = list(itertools.product(["R", "S0", "S1", "P"], repeat=2))
    results = {
        (src, dst): (ours(src, dst), min(theirs(mesh, src, dst, graph) for graph in (False, True)))
        for src in sources
        for dst in sources
        if "P" not in dst and src != dst  # DTensor's API does not reshard into Partial
    }
    if "--all" in sys.argv:
        table = [["from", "to", "received MiB: ours", "DTensor", "peak MiB: ours", "DTensor"]]
        for (src, dst), (a, b) in results.items():
            table.append(
                [
                    ",".join(src),
                    ",".join(dst),
                    *(f"{n / 2**20:.0f}" for n in (a[0], b[0], a[1], b[1])),
                ]
            )
        print(format_table(table), end="\n\n")
    table = [
        [
            "DTensor / hpcshard",
            "pairs",
            "bytes: least",
            "mean",
            "most",
            "memory: least",
            "mean",
            "most",
        ]
    ]
    for name, partial in (("from R, S0, S1", False), ("from a Partial", True)):
        chosen = [
            pair for (src, _), pair in results.items() if ("P" in src) == partial and pair[0][0]
        ]
        cells = [name, str(len(chosen))]
        for k in (0, 1):
            ratios = [b[k] / a[k] for a, b in chosen]
            cells += [f"{f(ratios):.2f}" for f in (min, statistics.geometric_mean, max)]
        table.append(cells)
    print(format_table(table))


if __name__ == "__main__":
    main()

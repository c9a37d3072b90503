"""Run benchmarks under mpiexec or srun, print a table of ratios, and write it as JSON."""

import argparse
import dataclasses
import json
import os
import platform
from pathlib import Path

from hpcshard.runtime.process.library import library_name

from . import (
    checkpoints,
    collectives,
    cyclic,
    exports,
    models,
    overlap,
    parts,
    programs,
    pushing,
    resharding,
    simulations,
)
from .harness import RANK, SIZE
from .report import format_row

SUITES = {
    "reshards": resharding.reshards,
    "collectives": collectives.collectives,
    "exchanges": collectives.exchanges,
    "dtensor": resharding.dtensor,
    "program": programs.program,
    "halo": programs.halo,
    "overlap": overlap.overlap,
    "fft": simulations.fft,
    "dealiased": simulations.dealiased,
    "deposits": simulations.deposits,
    "migrate": simulations.migration,
    "checkpoint": checkpoints.large,
    "replicas": checkpoints.replicas,
    "many": checkpoints.many,
    "export": exports.exports,
    "parts": parts.parts,
    "gpt2": models.gpt2,
    "gpt2-adam": models.gpt2_with_adam,
    "push": pushing.weight_push,
    "memory": checkpoints.memory,
    "sweep": resharding.sweep,
    "across": resharding.across_meshes,
    "cyclic": cyclic.block_cyclic,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"of {', '.join(SUITES)}, gpu; default: all but gpu",
    )
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    suites = dict(SUITES)
    if "gpu" in args.suites:
        from .gpu import gpu

        suites["gpu"] = gpu
    if unknown := set(args.suites) - suites.keys():
        parser.error(f"there is no suite {', '.join(unknown)}")

    setting = {
        "mpi": library_name(),
        "ranks": SIZE,
        "cores": os.cpu_count(),
        "machine": platform.machine(),
    }
    if RANK == 0:
        print(
            f"{setting['mpi']}, {SIZE} ranks; a ratio above 1 is in hpcshard's favour", flush=True
        )
    found = []
    for suite in args.suites or SUITES:
        for row in suites[suite]():
            found.append({"suite": suite, **dataclasses.asdict(row)})
            if RANK == 0:
                print(format_row(found[-1]), flush=True)
    if RANK == 0 and args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(json.dumps(setting | {"rows": found}, indent=1))


main()

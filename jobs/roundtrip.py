"""Lay data on a mesh, reshard it and save it; then restore it on another number of ranks.

    mpiexec -n 4 python jobs/roundtrip.py save out/roundtrip.h5 [--input FILE]
    mpiexec -n 3 python jobs/roundtrip.py restore out/roundtrip.h5 [--input FILE]

The data are a 3-D field, or the tensors of an HDF5, netCDF, safetensors or .npy file,
or of a Zarr store.
"""

import argparse
import contextlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import hpcshard as hs

TRANSPORTS = "shared", "collectives", "messages"
SHAPE = 250, 257, 130


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["save", "restore"])
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--input", metavar="FILE")
    args = parser.parse_args()
    mesh = hs.create_mesh({"x": 2 - hs.get_world_size() % 2, "y": -1})
    try:
        (save if args.action == "save" else restore)(mesh, args.checkpoint, args.input)
    except hs.CheckpointError as error:  # raised on every rank, so all can leave quietly
        sys.exit(f"error: {error}" if hs.get_rank() == 0 else 1)


def save(mesh: hs.ProcessMesh, checkpoint: Path, source: str | None) -> None:
    tensors = original(mesh, source, lambda ndim: [hs.Shard(axis) for axis in range(ndim)[:2]])
    plans = {
        name: hs.plan_reshard(x.layout, hs.Layout(x.shape, mesh, last_axes(x.ndim)), x.dtype)
        for name, x in tensors.items()
    }
    if plans:
        say(max(plans.values(), key=lambda plan: plan.bytes_sent(0)), "\n")
    moved = np.array(sum(plan.bytes_sent(hs.get_rank()) for plan in plans.values()))
    hs.all_reduce(moved)
    with timed(f"resharded {len(tensors)} tensor{'s' * (len(tensors) != 1)}, sending", int(moved)):
        tensors = hs.reshard_many(tensors, plans)
    checkpoint.parent.mkdir(parents=True, exist_ok=True)
    with timed(f"saved {checkpoint},", size_of(tensors)):
        hs.save(checkpoint, {"tensors": tensors, "plans": plans})


def restore(mesh: hs.ProcessMesh, checkpoint: Path, source: str | None) -> None:
    nbytes = sum(
        np.prod(info.shape) * info.dtype.itemsize for info in hs.read_metadata(checkpoint).values()
    )
    with timed(f"restored {checkpoint},", nbytes):
        state = hs.load(checkpoint, mesh)
    # The plans have been carried over to this mesh. Run them backwards, and gather the result.
    back = hs.reshard_many(
        state["tensors"], {n: plan.reverse() for n, plan in state["plans"].items()}
    )
    same = np.array(True)
    for name, whole in original(mesh, source, lambda ndim: []).items():
        for x in (state["tensors"][name].to("cpu"), back[name].to("cpu")):
            same &= x.local.tobytes() == whole.to("cpu").local[x.box].tobytes()
    hs.all_reduce(same, "all")
    if not same:
        sys.exit("the restored values differ from the original")
    say("every value is the same, bit for bit")


def original(mesh: hs.ProcessMesh, source: str | None, placements: Any) -> dict[str, hs.DistTensor]:
    """Return the data by name, each tensor placed by ``placements(ndim)``."""
    if source is None:
        return {
            "field": hs.fromfunction(
                lambda i, j, k: (i * 1000 + j) * 0.5 - k / 7, mesh, placements(3), SHAPE
            )
        }
    return dict(tensors_in(hs.load(source, mesh, lambda path, info: placements(len(info.shape)))))


def tensors_in(state: Any, prefix: str = "") -> Iterator[tuple[str, hs.DistTensor]]:
    if isinstance(state, hs.DistTensor):
        yield prefix[1:], state
    elif isinstance(state, dict | list | tuple):
        for key, item in state.items() if isinstance(state, dict) else enumerate(state):
            yield from tensors_in(item, f"{prefix}/{key}")


def last_axes(ndim: int) -> list[hs.Shard]:
    return [hs.Shard(axis) for axis in range(ndim)[::-1][:2]]


def size_of(tensors: dict[str, hs.DistTensor]) -> int:
    return sum(int(np.prod(x.shape)) * x.dtype.itemsize for x in tensors.values())


@contextlib.contextmanager
def timed(what: str, nbytes: int) -> Iterator[None]:
    hs.barrier()
    started = time.perf_counter()
    with hs.trace() as calls:
        yield
    hs.barrier()
    seconds = time.perf_counter() - started
    size = f"{nbytes / 2**20:.1f} MiB" if nbytes >= 2**20 else f"{nbytes} bytes"
    speed = f"{nbytes / 2**20 / seconds:.1f} MiB/s"
    say(f"{hs.get_world_size()} ranks {what} {size} in {seconds * 1e3:.0f} ms ({speed})")
    used = np.array([any(call.transport == name for call in calls) for name in TRANSPORTS])
    hs.all_reduce(used, "any")
    say(f"  transport: {', '.join(np.array(TRANSPORTS)[used]) or 'none'}")


def say(*words: object) -> None:
    if hs.get_rank() == 0:
        print(*words, flush=True)


if __name__ == "__main__":
    main()

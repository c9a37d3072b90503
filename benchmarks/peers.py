"""Setting up the peers that are installed."""

import functools
import importlib.util
import os
import tempfile
from typing import Any


def installed(module: str) -> bool:
    """Tell whether a peer can be imported."""
    return importlib.util.find_spec(module) is not None


@functools.cache
def torch_mesh() -> Any:
    """Start torch.distributed on gloo and return its mesh; None without torch, or across nodes."""
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    if not installed("torch") or world.Split_type(MPI.COMM_TYPE_SHARED).size < world.size:
        return None
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)  # one core for each rank, as all contenders have
    store = world.bcast(os.path.join(tempfile.mkdtemp(), "store") if world.rank == 0 else None)
    dist.init_process_group("gloo", f"file://{store}", rank=world.rank, world_size=world.size)
    return dist.init_device_mesh("cpu", (world.size,))


def torch_placement(name: str) -> Any:
    """Return DTensor's placement for S0, S1, R or P."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    return {"S0": Shard(0), "S1": Shard(1), "R": Replicate(), "P": Partial()}[name]


def dtensor(local: Any, placement: str) -> Any:
    """Wrap a NumPy array as a DTensor, without a copy."""
    import torch
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(torch.from_numpy(local), torch_mesh(), [torch_placement(placement)])

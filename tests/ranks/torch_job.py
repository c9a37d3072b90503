"""Helpers for tests that run torch.distributed on gloo beside the job."""

import contextlib
import os
import tempfile

from job import RANK, SIZE, WORLD


@contextlib.contextmanager
def gloo(rank=RANK):
    """Start torch.distributed through a file, on the loopback interface."""
    import torch
    import torch.distributed.tensor

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        store = WORLD.bcast(f"file://{folder}/store")
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=SIZE)
        yield torch
        WORLD.Barrier()
        torch.distributed.destroy_process_group()
        WORLD.Barrier()


def device_mesh(ranks, *names):
    """Make a DeviceMesh. All ranks call it, members or not."""
    from torch.distributed import DeviceMesh

    return DeviceMesh("cpu", ranks, mesh_dim_names=names or None)


def grid_ranks():
    """All ranks in two dimensions."""
    columns = 2 if SIZE % 2 == 0 else SIZE
    return [list(range(start, start + columns)) for start in range(0, SIZE, columns)]


def same(ours, theirs):
    """Compare nested torch values exactly."""
    import torch

    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)

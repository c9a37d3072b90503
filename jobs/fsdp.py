"""Train a torch model with FSDP2, serve it with tensor parallelism on other ranks, and export it.

    mpiexec -n 4 python jobs/fsdp.py out/fsdp --steps 20
    mpiexec -n 5 python jobs/fsdp.py out/fsdp --steps 40

The last --tp ranks serve, and the others train: on GPUs if each rank has one, and else on CPUs. The
job resumes from its directory on any number of ranks, with the same losses. It runs under srun in
the same way. On SIGTERM or SIGUSR1, or near SLURM's time limit, it saves and exits with status 75;
see preemptible.sbatch.
"""

import argparse
import os
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, Dataset

import hpcshard as hs

INPUTS, HIDDEN, OUTPUTS, BATCH = 10, 48, 3, 50


def pick_device() -> str:
    """Take the GPUs if torch and hpcshard can use them, and no ranks share one, as NCCL demands."""
    ours = hs.empty((), hs.create_mesh({"all": -1}), []).device
    usable = np.array(ours == "cuda" and hs.get_local_rank() < torch.cuda.device_count())
    hs.all_reduce(usable, "all")
    if usable:
        torch.cuda.set_device(hs.get_local_rank())  # the one that hpcshard has taken
    hs.init(device=(device := "cuda" if usable else "cpu"))
    return device


def start_torch(directory: Path, device: str) -> None:
    """Give torch the job's ranks. They meet in a new file, since a killed run leaves its own."""
    token = np.array(int.from_bytes(os.urandom(6)))
    hs.broadcast(token, src=0)
    directory.mkdir(parents=True, exist_ok=True)
    store = dist.FileStore(str(directory / f".store-{token}"), hs.get_world_size())
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(
        backend, store=store, rank=hs.get_rank(), world_size=hs.get_world_size()
    )


def new_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(INPUTS, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, OUTPUTS)).double()


class Batches(Dataset):
    """Some rows of each step's batch. It follows from the step, so a resume needs only that."""

    def __init__(self, rows: slice = slice(None)) -> None:
        self.rows = rows

    def __getitem__(self, step: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(step)
        return torch.randn(BATCH, INPUTS, generator=generator, dtype=torch.float64)[self.rows]


def loss_of(model: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    """Return what some rows of a batch add to its mean squared error."""
    return (model(inputs) - inputs[:, :OUTPUTS].sin()).square().sum() / BATCH


def train(model: nn.Module, mesh: dist.DeviceMesh, manager: hs.CheckpointManager, end: int) -> bool:
    """Train up to step ``end``, and tell whether the job has to stop before that."""
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    state = {"train": hs.TorchState(model, optimizer), "step": 0}
    manager.restore(into=state)

    batches = Batches(slice(hs.get_rank(mesh), None, mesh.size()))
    steps = range(state["step"] + 1, end + 1)
    loader = DataLoader(batches, batch_size=None, sampler=steps, num_workers=2)
    for step, inputs in zip(steps, loader, strict=True):
        loss = loss_of(model, inputs.to(mesh.device_type))
        (loss * mesh.size()).backward()  # FSDP averages the ranks' gradients
        optimizer.step()
        optimizer.zero_grad()
        stop = step < end and manager.should_stop()
        if stop or step == end or step % 10 == 0:
            manager.save(step, state | {"step": step}, async_op=True)
            hs.all_reduce(loss, group=mesh)
            report(mesh, f"step {step}: training loss {loss.item():.12f}")
        if stop:
            report(mesh, f"stopped early: {manager.stop_reason}")
            return True
    return False


def serve(model: nn.Module, trainers: dist.DeviceMesh, servers: dist.DeviceMesh, to: Path) -> None:
    """Move the trained weights into a model with tensor parallelism, and export that."""
    served = new_model().to(servers.device_type)
    parallelize_module(served, servers, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    out = served.state_dict()
    hs.reshard_many(model.state_dict() if hs.get_rank(trainers) >= 0 else None, out=out)
    hs.export(to, out)
    if hs.get_rank(servers) >= 0:
        loss = loss_of(served, Batches()[0].to(servers.device_type))
        report(servers, f"serving loss {loss.item():.12f}")


def report(mesh: dist.DeviceMesh, text: str) -> None:
    if hs.get_rank(mesh) == 0:
        print(f"{text}\n", end="", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--tp", type=int, default=2, choices=[1, 2, 3, 4, 6, 8])
    args = parser.parse_args()
    ranks = list(range(hs.get_world_size()))
    if len(ranks) <= args.tp:
        parser.error(f"--tp {args.tp} ranks serve, and at least one more has to train")
    # All ranks make the manager, and early: until then, a warning signal kills them or is lost.
    manager = hs.CheckpointManager(args.directory, group=hs.ProcessMesh(ranks[: -args.tp]))
    start_torch(args.directory, device := pick_device())
    trainers = dist.DeviceMesh(device, ranks[: -args.tp], mesh_dim_names=("dp",))
    servers = dist.DeviceMesh(device, ranks[-args.tp :], mesh_dim_names=("tp",))

    model, stopped = new_model().to(device), np.array(False)
    if hs.get_rank(trainers) >= 0:
        stopped[()] = train(model, trainers, manager, args.steps)
    manager.wait()  # close() would let a late signal end the job before it can ask for a requeue
    hs.broadcast(stopped, src=0)
    if not stopped:
        serve(model, trainers, servers, args.directory / "model.safetensors")
    hs.barrier()
    dist.destroy_process_group()
    return os.EX_TEMPFAIL if stopped else 0


if __name__ == "__main__":
    sys.exit(main())

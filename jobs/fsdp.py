"""Train a torch model with FSDP2, serve it with tensor parallelism on other ranks, and export it.

    mpiexec -n 4 python jobs/fsdp.py out/fsdp --steps 20
    mpiexec -n 5 python jobs/fsdp.py out/fsdp --steps 40

The last --tp ranks serve, and the others train, on their CPUs. The job resumes from its directory
on any number of ranks, with the same losses. It runs under srun in the same way.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import hpcshard as hs

INPUTS, HIDDEN, OUTPUTS, BATCH = 10, 48, 3, 50


def start_torch(directory: Path) -> None:
    """Give torch the job's ranks. They meet in a new file, since a killed run leaves its own."""
    token = np.array(int.from_bytes(os.urandom(6)))
    hs.broadcast(token, src=0)
    directory.mkdir(parents=True, exist_ok=True)
    store = dist.FileStore(str(directory / f".store-{token}"), hs.get_world_size())
    dist.init_process_group("gloo", store=store, rank=hs.get_rank(), world_size=hs.get_world_size())


def new_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(INPUTS, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, OUTPUTS)).double()


def loss_of(model: nn.Module, seed: int, rows: slice = slice(None)) -> torch.Tensor:
    """Return what some rows of a batch add to its mean squared error."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(BATCH, INPUTS, generator=generator, dtype=torch.float64)[rows]
    return (model(inputs) - inputs[:, :OUTPUTS].sin()).square().sum() / BATCH


def state_of(model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> dict:
    """Return what a checkpoint holds, under keys that do not depend on the parallel layout."""
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


def train(model: nn.Module, mesh: dist.DeviceMesh, manager: hs.CheckpointManager, end: int) -> None:
    fully_shard(model, mesh=mesh)
    optimizer, step = torch.optim.Adam(model.parameters(), lr=0.02), 0
    if manager.latest_step() is not None:  # get_state_dict makes a fresh optimizer take a step
        state = manager.restore(into=state_of(model, optimizer, step))
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        step = state["step"]

    stop = step >= end
    while not stop:
        step += 1
        loss = loss_of(model, step, slice(hs.get_rank(mesh), None, mesh.size()))
        (loss * mesh.size()).backward()  # FSDP averages the ranks' gradients
        optimizer.step()
        optimizer.zero_grad()
        stop = step == end or manager.should_stop()
        if stop or step % 10 == 0:
            manager.save(step, state_of(model, optimizer, step), async_op=True)
            hs.all_reduce(loss, group=mesh)
            report(mesh, f"step {step}: training loss {loss.item():.12f}")


def report(mesh: dist.DeviceMesh, text: str) -> None:
    if hs.get_rank(mesh) == 0:
        print(f"{text}\n", end="", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--tp", type=int, default=2, choices=[1, 2, 3, 4, 6, 8])
    args = parser.parse_args()
    ranks = list(range(hs.get_world_size()))
    if len(ranks) <= args.tp:
        parser.error(f"--tp {args.tp} ranks serve, and at least one more has to train")
    start_torch(args.directory)
    trainers = dist.DeviceMesh("cpu", ranks[: -args.tp], mesh_dim_names=("dp",))
    servers = dist.DeviceMesh("cpu", ranks[-args.tp :], mesh_dim_names=("tp",))

    model, served = new_model(), new_model()
    parallelize_module(served, servers, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    out = served.state_dict()
    with hs.CheckpointManager(args.directory, group=trainers) as manager:
        if hs.get_rank(trainers) >= 0:
            train(model, trainers, manager, args.steps)
            weights = model.state_dict()
        else:  # handles, which say where the weights come from
            weights = {
                k: hs.empty(w.shape, trainers, [Shard(0)], dtype=w.dtype) for k, w in out.items()
            }
        hs.reshard_many(weights, {k: (servers, w.placements) for k, w in out.items()}, out=out)
        hs.export(args.directory / "model.safetensors", out)
    if hs.get_rank(servers) >= 0:
        report(servers, f"serving loss {loss_of(served, seed=0).item():.12f}")
    hs.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

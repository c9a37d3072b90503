"""The weight push of reinforcement learning: from a float32 FSDP2 trainer to bfloat16 servers.

    mpiexec -n 4 python jobs/weight_push.py out/push --servers 2

The first ranks train a small Llama. After each step its weights go to the others, which hold it
under tensor parallelism. Neither side knows the other's layout. It needs torch and transformers.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from fsdp import pick_device, report, start_torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import hpcshard as hs

CONFIG = {"vocab_size": 99, "hidden_size": 96, "intermediate_size": 192, "num_hidden_layers": 2}
COLUMNS = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"
ROWS = "self_attn.o_proj", "mlp.down_proj"


def train(model: Any, mesh: DeviceMesh, tokens: torch.Tensor, steps: int) -> None:
    """Learn some sequences by heart, and push the weights after each step."""
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for step in range(steps + 1):
        hs.reshard_many(model.state_dict(), cast=True)
        loss = model(tokens, labels=tokens).loss
        report(mesh, f"step {step}: trainer's loss {loss.item():.3f}")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def serve(model: Any, mesh: DeviceMesh, tokens: torch.Tensor, steps: int) -> None:
    """Take each step's weights in place, and run the model with them."""
    plan = dict.fromkeys(COLUMNS, ColwiseParallel()) | dict.fromkeys(ROWS, RowwiseParallel())
    for layer in model.to(torch.bfloat16).model.layers:
        parallelize_module(layer, mesh, plan)
    for step in range(steps + 1):
        hs.reshard_many(None, out=model.state_dict(), cast=True)
        with torch.no_grad():
            loss = model(tokens, labels=tokens).loss
        report(mesh, f"step {step}: server's loss {loss.item():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, help="where torch's ranks meet")
    parser.add_argument("--servers", type=int, default=2, choices=(1, 2, 3, 6))
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()
    rank, trainers = hs.get_rank(), hs.get_world_size() - args.servers
    if trainers < 1:
        parser.error(f"{args.servers} servers leave no rank to train")
    start_torch(args.directory, device := pick_device())
    ranks = list(range(hs.get_world_size()))
    meshes = DeviceMesh(device, ranks[:trainers]), DeviceMesh(device, ranks[trainers:])

    torch.manual_seed(0)
    tokens = torch.randint(CONFIG["vocab_size"], (4, 16)).to(device)
    torch.manual_seed(rank >= trainers)  # the servers begin with other weights
    config = LlamaConfig(**CONFIG, num_attention_heads=6, tie_word_embeddings=True)
    role = serve if rank >= trainers else train
    role(LlamaForCausalLM(config).to(device), meshes[rank >= trainers], tokens, args.steps)
    hs.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

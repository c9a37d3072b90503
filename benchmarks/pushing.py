"""The weight push of reinforcement learning, beside gathering and broadcasting with gloo."""

import tracemalloc
from collections.abc import Iterator
from typing import Any

import hpcshard as hs

from . import peers
from .harness import OURS, RANK, SIZE, WORLD, Row, race, rows, verify

_PEER = "gather and broadcast with gloo"
_SPLIT_AXES = {"c_attn.weight": 1, "c_attn.bias": 0, "c_fc.weight": 1, "c_fc.bias": 0}
_SPLIT_AXES |= {"c_proj.weight": 0, "wte.weight": 0}


def weight_push() -> Iterator[Row]:
    """GPT-2 goes from float32 under FSDP2 on half of the ranks to bfloat16 shards on the others."""
    if SIZE < 2 or peers.torch_mesh() is None or not peers.installed("transformers"):
        return
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DeviceMesh, distribute_tensor
    from transformers import GPT2Config, GPT2LMHeadModel

    half = SIZE // 2
    trainers, servers = DeviceMesh("cpu", range(half)), DeviceMesh("cpu", range(half, SIZE))
    receivers = dist.new_group([0, *range(half, SIZE)])
    torch.manual_seed(0)
    model, trains = GPT2LMHeadModel(GPT2Config()), half > RANK
    if trains:
        for module in (*model.transformer.h, model):
            fully_shard(module, mesh=trainers)
    state = {name: weight.detach() for name, weight in model.named_parameters()}
    for name, weight in {} if trains else state.items():
        state[name] = distribute_tensor(
            weight.bfloat16(), servers, [_placement(name)], src_data_rank=None
        )
    del model

    def ours() -> None:
        hs.reshard_many(state if trains else None, out=None if trains else state, cast=True)

    def by_hand() -> None:
        for weight in state.values():
            whole = (
                weight.full_tensor() if trains else torch.empty(weight.shape, dtype=weight.dtype)
            )
            if RANK == 0 or not trains:
                dist.broadcast(whole := whole.bfloat16(), 0, receivers)
            if not trains:
                part = distribute_tensor(whole, servers, weight.placements, src_data_rank=None)
                weight.to_local().copy_(part.to_local())

    parts = (
        [] if trains else [weight.to_local().view(torch.int16).numpy() for weight in state.values()]
    )
    expected, contenders = [part.copy() for part in parts], {OURS: ours, _PEER: by_hand}
    for name, run in contenders.items():
        for part in parts:
            part[...] = 0
        run()
        for part, values in zip(parts, expected, strict=True):
            verify(name, part, values)
    yield from rows(
        f"push GPT-2 from {half} ranks to {SIZE - half}, as bfloat16", race(contenders, 5)
    )

    tracemalloc.start()
    hs.reshard_many(state if trains else None, out=None if trains else state, cast=True, tag=1)
    peak = max(WORLD.allgather(tracemalloc.get_traced_memory()[1]))
    tracemalloc.stop()
    yield Row("memory of a first push", "the budget", peak, 64 << 20, "B")


def _placement(name: str) -> Any:
    from torch.distributed.tensor import Replicate, Shard

    axis = _SPLIT_AXES.get(".".join(name.split(".")[-2:]))
    return Replicate() if axis is None else Shard(axis)

"""GPT-2's state under FSDP2, saved and loaded beside torch.distributed.checkpoint."""

import gc
from collections.abc import Iterator
from typing import Any

import hpcshard as hs

from . import peers
from .checkpoints import DCP, clear, dcp, scratch
from .harness import OURS, Row, race, rows, verify


def gpt2() -> Iterator[Row]:
    """The model alone, whose head is tied to its embedding."""
    yield from _compare("GPT-2", with_optimizer=False, rounds=5)


def gpt2_with_adam() -> Iterator[Row]:
    """The model and its optimizer."""
    yield from _compare("GPT-2 and Adam", with_optimizer=True, rounds=3)


def _state(with_optimizer: bool) -> dict[str, Any]:
    """Make GPT-2 with random weights, which take as long to store as its own."""
    import torch
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
    from torch.distributed.fsdp import fully_shard
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config())
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=peers.torch_mesh())
    state = {"model": model.state_dict()}
    if with_optimizer:
        optimizer = torch.optim.Adam(model.parameters())
        for weight in model.parameters():
            weight.grad = weight.detach()
        optimizer.step()
        state["optimizer"] = get_optimizer_state_dict(model, optimizer)
    return state


def _compare(name: str, with_optimizer: bool, rounds: int) -> Iterator[Row]:
    if peers.torch_mesh() is None or not peers.installed("transformers"):
        return
    state = _state(with_optimizer)
    with scratch() as folder:
        path = folder / "a.h5"
        saves = {OURS: lambda: hs.save(path, state), DCP: lambda: dcp("save", state, folder)}
        loads = {OURS: lambda: hs.load_into(path, state), DCP: lambda: dcp("load", state, folder)}
        seconds = race(saves, rounds, prepare=lambda: clear(folder))
        yield from rows(f"save {name}, FSDP2", seconds)

        clear(folder)
        parts = [weight.to_local().numpy() for weight in state["model"].values()]
        expected = [part.copy() for part in parts]
        for contender in saves:
            saves[contender]()
            for part in parts:
                part[...] = -1
            loads[contender]()
            for part, values in zip(parts, expected, strict=True):
                verify(contender, part, values)
        seconds = race(loads, 2 * rounds + 1, prepare=gc.collect)
        yield from rows(f"load {name}, FSDP2, from the page cache", seconds)

"""GPT-2 through TorchState, saved and loaded beside torch.distributed.checkpoint."""

import gc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hpcshard as hs

from . import peers
from .checkpoints import COPY, DCP, clear, dcp, scratch, uncached_write
from .harness import OURS, Row, race, rows, verify


def gpt2() -> Iterator[Row]:
    """The model alone, whose head is tied to its embedding."""
    yield from _compare("GPT-2", with_optimizer=False, rounds=5)


def gpt2_with_adam() -> Iterator[Row]:
    """The model and its optimizer."""
    yield from _compare("GPT-2 and Adam", with_optimizer=True, rounds=3)


class Run:
    """GPT-2 under FSDP2, with random weights, which take as long to store as its own.

    Args:
        axis: Along which the matrices are split.
    """

    def __init__(self, axis: int, with_optimizer: bool) -> None:
        import torch
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import Shard
        from transformers import GPT2Config, GPT2LMHeadModel

        mesh = peers.torch_mesh()

        def split(weight: Any) -> Any:  # FSDP2 splits only the first axis unevenly
            return Shard(axis if weight.ndim > 1 and not weight.shape[1] % mesh.size() else 0)

        with torch.device("meta"):
            self.model = GPT2LMHeadModel(GPT2Config())
        for module in (*self.model.transformer.h, self.model):
            fully_shard(module, mesh=mesh, shard_placement_fn=split)
        self.model.to_empty(device="cpu")
        self.optimizers = [torch.optim.Adam(self.model.parameters())] * with_optimizer
        self.state = {"train": hs.TorchState(self.model, *self.optimizers)}

    def train(self) -> None:
        for weight in self.model.parameters():
            weight.detach().to_local().uniform_()
            weight.grad = weight.detach()
        for optimizer in self.optimizers:
            optimizer.step()
        self.model.zero_grad()

    def tensors(self) -> list[Any]:
        moments = [s.values() for optimizer in self.optimizers for s in optimizer.state.values()]
        tensors = [*self.model.parameters(), *(x for some in moments for x in some if x.ndim)]
        return [x.detach() for x in tensors]

    def save_with_torch(self, folder: Path) -> None:
        dcp("save", self._torchs_state(), folder)

    def load_with_torch(self, folder: Path) -> None:
        from torch.distributed.checkpoint.state_dict import set_state_dict

        dcp("load", state := self._torchs_state(), folder)
        set_state_dict(self.model, self.optimizers, **state)

    def _torchs_state(self) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import get_state_dict

        weights, moments = get_state_dict(self.model, self.optimizers)
        return {"model_state_dict": weights, "optim_state_dict": moments}


def _compare(name: str, with_optimizer: bool, rounds: int) -> Iterator[Row]:
    if peers.torch_mesh() is None or not peers.installed("transformers"):
        return
    (run := Run(0, with_optimizer)).train()
    with scratch() as folder:
        yield from _saves(name, run, folder, rounds)
        yield from _loads(name, run, Run(1, with_optimizer), folder, rounds)


def _saves(name: str, run: Run, folder: Path, rounds: int) -> Iterator[Row]:
    path, tasks = folder / "a.h5", list[hs.Task[None]]()
    parts = [x.to_local().numpy() for x in run.tensors()]

    def settle() -> None:
        while tasks:
            tasks.pop().wait()
        copies.clear()
        clear(folder)

    copies: list[Any] = []
    saves = {OURS: lambda: hs.save(path, run.state), DCP: lambda: run.save_with_torch(folder)}
    saves |= uncached_write(folder, sum(part.nbytes for part in parts))
    yield from rows(f"save {name}, FSDP2", race(saves, rounds, prepare=settle))
    starts = {
        OURS: lambda: tasks.append(hs.save(path, run.state, async_op=True)),
        COPY: lambda: copies.extend(part.copy() for part in parts),
    }
    yield from rows(f"async save of {name}, until it returns", race(starts, rounds, prepare=settle))
    settle()


def _loads(name: str, saved: Run, run: Run, folder: Path, rounds: int) -> Iterator[Row]:
    hs.save(folder / "a.h5", saved.state)
    saved.save_with_torch(folder)
    loads = {
        OURS: lambda: hs.load_into(folder / "a.h5", run.state),
        DCP: lambda: run.load_with_torch(folder),
    }
    for contender, load in loads.items():
        for x in run.tensors():
            x.to_local().fill_(-1)
        load()
        for x, expected in list(zip(run.tensors(), saved.tensors(), strict=True))[::7]:
            verify(contender, x.full_tensor(), expected.full_tensor().numpy())

    def make_fresh() -> None:
        for optimizer in run.optimizers:
            optimizer.state.clear()
        gc.collect()

    case = f"load {name}, rows as columns, from the page cache"
    yield from rows(case, race(loads, 2 * rounds + 1, prepare=gc.collect))
    if run.optimizers:
        yield from rows(f"{case}, fresh optimizer", race(loads, rounds, prepare=make_fresh))

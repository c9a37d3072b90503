"""A small transformer with BatchNorm and dropout, and its training under each parallel layout."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.optim import lr_scheduler
from torchdata.stateful_dataloader import StatefulDataLoader

import hpcshard as hs

WORDS, WIDTH, HEAD, LENGTH, BATCH = 13, 8, 2, 5, 2
BATCHES_PER_EPOCH = 3


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm, self.drop = nn.BatchNorm1d(WIDTH), nn.Dropout(0.2)
        self.up, self.down = nn.Linear(WIDTH, 12), nn.Linear(12, WIDTH)
        self.register_buffer("mask", torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril())

    def forward(self, x):
        heads = (f(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = nn.functional.scaled_dot_product_attention(*heads, self.mask)
        x = x + self.drop(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.down(self.up(self.norm(x.mT).mT).relu())


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks = nn.ModuleDict({name: Block() for name in "ab"})

    def forward(self, x):
        for layer in filter(None, [self.embed, *self.blocks.values(), self.head]):
            x = layer(x)
        return x

    def keep_stage(self, stage):
        del self.blocks["ba"[stage]]
        setattr(self, ["head", "embed"][stage], None)


def mesh_for(kind, ranks):
    """Make the mesh of a layout on the first ranks. All ranks call it."""
    names = {"hsdp": ("copies", "dp"), "tp": ("dp", "tp"), "pipeline": ("pp", "dp")}.get(kind)
    shape = (2, -1) if names else (-1,)
    return dist.DeviceMesh("cpu", torch.arange(ranks).view(shape), mesh_dim_names=names or ("dp",))


class Run:
    """All that a training script makes."""

    def __init__(self, kind, mesh, seed=0, workers=0):
        torch.manual_seed(seed)
        self.model = self.module = Transformer()
        self.mesh, self.stage = mesh, mesh.get_local_rank("pp") if kind == "pipeline" else None
        if kind == "pipeline":
            self.model.keep_stage(self.stage)
        if kind == "tp":
            plan = {f"blocks.*.{name}": ColwiseParallel() for name in ("q", "k", "v", "up")}
            plan |= {f"blocks.*.{name}": RowwiseParallel() for name in ("out", "down")}
            parallelize_module(self.model, mesh["tp"], plan)
        if kind == "ddp":
            self.model = nn.parallel.DistributedDataParallel(self.model, device_mesh=mesh)
        elif kind != "pipeline" or mesh["dp"].size() > 1:
            for module in (*self.model.blocks.values(), self.model):
                fully_shard(module, mesh=mesh if kind == "hsdp" else mesh["dp"])

        matrices, rest = ([p for p in self.model.parameters() if p.ndim == n] for n in (2, 1))
        groups = [{"params": matrices}, {"params": rest, "weight_decay": 0.0}]
        self.optimizer = torch.optim.AdamW(groups, 0.05, fused=True)
        warm = lr_scheduler.LinearLR(self.optimizer, 0.1, total_iters=3)
        cool = lr_scheduler.CosineAnnealingLR(self.optimizer, 20)
        self.schedule = lr_scheduler.SequentialLR(self.optimizer, [warm, cool], [3])

        share = mesh.get_local_rank("dp") if kind in ("tp", "pipeline") else hs.get_rank()
        torch.manual_seed(share)
        words = torch.randint(WORDS, (BATCH * BATCHES_PER_EPOCH, LENGTH + 1))
        torch.manual_seed(100 * seed + share)
        self.loader = StatefulDataLoader(words, BATCH, shuffle=True, num_workers=workers)
        self.state = {
            "train": hs.TorchState(self.model, self.optimizer),
            "schedule": self.schedule,
            "data": hs.PerRank(self.loader),
        }

    def losses(self):
        """Train for ever."""
        while True:
            for words in self.loader:
                loss = self._backward(words[:, :-1], words[:, 1:])
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.schedule.step()
                yield loss

    def _backward(self, x, wanted):
        if self.stage == 0:
            hidden, peer = self.model(x), hs.get_rank() + self.mesh["dp"].size()
            dist.send(hidden.detach().contiguous(), peer)
            dist.recv(gradient := torch.empty(hidden.shape), peer)
            hidden.backward(gradient)
            return gradient.sum().item()
        if self.stage == 1:
            dist.recv(x := torch.empty(*x.shape, WIDTH), hs.get_rank() - self.mesh["dp"].size())
            x.requires_grad_()
        (loss := nn.functional.cross_entropy(self.model(x).mT, wanted)).backward()
        if self.stage == 1:
            dist.send(x.grad.contiguous(), hs.get_rank() - self.mesh["dp"].size())
        return loss.item()

    def wholes(self):
        """Gather this stage's parameters and moments with torch, by name."""
        found = {}
        for name, weight in self.module.named_parameters():
            for key, x in {"weight": weight, **self.optimizer.state.get(weight, {})}.items():
                found[name, key] = (x.full_tensor() if isinstance(x, DTensor) else x).tolist()
        return found

    def buffers(self):
        return {name: x.tolist() for name, x in self.module.named_buffers()}

    def settings(self):
        return [{k: v for k, v in g.items() if k != "params"} for g in self.optimizer.param_groups]

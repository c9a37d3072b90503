"""Real torch models: FSDP2, tensor parallelism and both, with their optimizers."""

import ast
import os
import re
import subprocess
import sys
import textwrap
import tracemalloc

import numpy as np
import pytest
from job import RANK, S0, SIZE, WORLD, check_tensor, line, ranks
from torch_job import device_mesh, gloo, grid_ranks, same

import hpcshard as hs

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore")]

WORDS, WIDTH, HIDDEN = 13, 5, 12
KINDS = "plain", "fsdp", "tp", "both"
ALONE = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
"""For a process that is not to take itself for one of this job's ranks."""


@pytest.fixture(scope="module")
def torch():
    with gloo() as torch:
        yield torch


@pytest.fixture(scope="module")
def meshes(torch):
    everyone = list(range(SIZE))
    return {
        "fsdp": device_mesh(everyone, "dp"),
        "tp": device_mesh(everyone, "tp"),
        "both": device_mesh(grid_ranks(), "dp", "tp"),
        "narrow": device_mesh([[rank] for rank in everyone], "dp", "tp"),
    }


class Run:
    """A language model with tied weights, whose shapes divide by few rank counts, and its Adam."""

    def __init__(self, torch, meshes, kind, seed, dtype="float64"):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import parallel

        torch.manual_seed(seed)
        nn, self.torch, mesh = torch.nn, torch, meshes.get(kind)
        self.model = nn.Sequential(
            nn.Embedding(WORDS, WIDTH),
            nn.Linear(WIDTH, HIDDEN),
            nn.Tanh(),
            nn.Linear(HIDDEN, WIDTH),
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, WORDS, bias=False),
        ).to(getattr(torch, dtype))
        self.model[5].weight = self.model[0].weight
        if kind in ("tp", "both", "narrow"):
            plan = {"1": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
            parallel.parallelize_module(self.model, mesh["tp"], plan)
        if kind in ("fsdp", "both", "narrow"):
            fully_shard(self.model, mesh=mesh["dp"])
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.05, foreach=False)

    def step(self):
        words = self.torch.arange(WORDS)
        loss = self.torch.nn.functional.cross_entropy(self.model(words), words.roll(1))
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def state(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def wholes(self):
        """Gather all tensors with torch."""
        state = self.state()
        return self.torch.utils._pytree.tree_map_only(
            self.torch.distributed.tensor.DTensor,
            lambda x: x.full_tensor(),
            [state["model"], state["optimizer"]["state"]],
        )


@pytest.mark.parametrize("saved", KINDS)
def test_a_run_resumes_under_any_other_parallelism(torch, meshes, shared, saved):
    first = Run(torch, meshes, saved, seed=0)
    first.step(), first.step()
    task = hs.save(shared / "a.h5", first.state(), async_op=True)
    wholes, losses = torch.utils._pytree.tree_map(torch.clone, first.wholes()), []
    losses += [first.step(), first.step()]
    task.wait()
    for kind in KINDS:
        second = Run(torch, meshes, kind, seed=1)
        second.step()
        hs.load_into(shared / "a.h5", second.state())
        same(second.wholes(), wholes)
        assert [second.step(), second.step()] == pytest.approx(losses, rel=1e-9)


def named_state(model, optimizer):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def resume(path, model, optimizer):
    """Follow the manual."""
    from torch.distributed.checkpoint.state_dict import set_state_dict

    state = hs.load_into(path, named_state(model, optimizer))
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


def test_a_fresh_fused_adamw_resumes_with_tensor_parallelism_added(torch, meshes, shared):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    def build(kind, rate):
        torch.manual_seed(0)
        nn = torch.nn
        model = nn.Sequential(nn.Linear(4, 24), nn.Tanh(), nn.Linear(24, 4)).double()
        if kind == "both":
            plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
            parallel.parallelize_module(model, meshes[kind]["tp"], plan)
        if kind != "plain":
            fully_shard(model, mesh=meshes[kind]["dp"])
        return model, torch.optim.AdamW(model.parameters(), rate, fused=True)

    def train(model, optimizer, steps):
        for step in steps:
            x = (torch.arange(40.0).reshape(10, 4) * (step + 1)).cos().double()
            (loss := (model(x) - x.square()).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    expected = list(train(*build("plain", 0.05), range(7)))
    before, after = build("fsdp", 0.05), build("both", 1.0)
    losses = list(train(*before, range(3)))
    hs.save(shared / "a.h5", named_state(*before))
    resume(shared / "a.h5", *after)
    assert [*losses, *train(*after, range(3, 7))] == pytest.approx(expected, rel=1e-9)


@ranks(2)
def test_the_advice_for_batch_norm_works_on_any_rank_count(torch, shared):
    def build(shift):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.BatchNorm1d(3))
        model(torch.randn(5, 3) * (shift + 1) + shift)
        return model

    with pytest.raises(hs.RankError, match=r"running_mean.*first=\[") as error:
        hs.save(shared / "a.h5", build(RANK).state_dict())
    advice = ast.literal_eval(re.search(r"first=(\[.*?\])", str(error.value))[1])
    hs.save(shared / "a.h5", build(RANK).state_dict(), first=advice)
    for count in range(1, SIZE + 1):
        if count > RANK:
            hs.load_into(shared / "a.h5", (model := build(99)).state_dict(), group=line(count))
            same(model.state_dict(), build(0).state_dict())


@pytest.mark.parametrize("kind", [*KINDS, "narrow"])
def test_like_torch_is_what_a_model_and_a_fresh_optimizer_take(torch, meshes, shared, kind):
    first, second = (Run(torch, meshes, kind, seed, "bfloat16") for seed in (0, 1))
    first.step()
    hs.save(shared / "a.h5", first.state())
    state = hs.load(shared / "a.h5", meshes.get(kind), like="torch")
    second.model.load_state_dict(state["model"])
    second.optimizer.load_state_dict(state["optimizer"])
    assert second.optimizer.param_groups[0]["betas"] == (0.9, 0.999)
    assert [second.step(), second.step()] == [first.step(), first.step()]
    same(second.wholes(), first.wholes())


def test_like_torch_carries_over_to_another_device_mesh(torch, meshes, shared):
    first, second = Run(torch, meshes, "both", seed=0), Run(torch, meshes, "fsdp", seed=1)
    first.step()
    hs.save(shared / "a.h5", first.state())
    rule = {"*.weight": [S0], "*.bias": [S0], "*/exp_avg*": [S0]}
    state = hs.load(shared / "a.h5", meshes["fsdp"], rule, like="torch")
    second.model.load_state_dict(state["model"])
    second.optimizer.load_state_dict(state["optimizer"])
    same(second.wholes(), first.wholes())
    for name, x in hs.load(shared / "a.h5", meshes["fsdp"], keys="model")["model"].items():
        same(x.to_torch(meshes["fsdp"]).full_tensor(), first.wholes()[0][name])


@ranks(2)
def test_like_torch_does_not_cut_elsewhere_than_a_rule_says(torch, meshes, shared):
    def load(shard):
        return hs.load(shared / "a.nc", meshes["fsdp"], [shard], like="torch")["w"]

    hs.export(shared / "a.nc", {"w": np.arange(6 * SIZE)})
    for shard in (
        hs.Shard(0, unit=4),
        hs.Shard(0, block=1),
        hs.Shard(0, sections=(4 * SIZE, SIZE, SIZE)),
        hs.Shard(0, sizes=[6 * SIZE] + [0] * (SIZE - 1)),
    ):
        with pytest.raises(ValueError, match=r"'w': a DTensor is cut as torch\.chunk.*like="):
            load(shard)
    for shard in (hs.Shard(0, unit=3), hs.Shard(0, sections=(3 * SIZE, 3 * SIZE))):
        assert hs.from_torch(load(shard)).placements[0].sections == shard.sections
        same(load(shard).full_tensor(), torch.arange(6 * SIZE))


@ranks(2)
def test_like_torch_keeps_only_the_saved_sections_that_torch_has(torch, meshes, shared):
    mesh, whole = meshes["fsdp"], torch.arange(6 * SIZE)
    for sections in [(3 * SIZE, 3 * SIZE), (4 * SIZE, SIZE, SIZE), (6 * SIZE - 1, 1)]:
        saved = hs.shard_tensor(whole, mesh, [hs.Shard(0, sections=sections)])
        hs.save(shared / "a.h5", {"w": saved})
        loaded = hs.load(shared / "a.h5", mesh, like="torch")["w"]
        same(loaded.full_tensor(), whole)
        kept = len(set(sections)) == 1
        assert hs.from_torch(loaded).placements == (saved.placements if kept else [S0])


def test_like_torch_leaves_tensors_that_have_a_place(torch, shared):
    whole = np.arange(6, dtype="int16")
    hs.save(shared / "a.h5", {"x": hs.shard_tensor(whole, line(), [S0]), "n": np.int8(3)})
    state = hs.load(shared / "a.h5", like="torch")
    check_tensor(state["x"], whole)
    assert type(state["n"]) is np.int8
    hs.save(shared / "a.safetensors", {"a": whole, "b": whole, "c": np.array(True)})
    state = hs.load(shared / "a.safetensors", line(), {"a": [S0]}, like="torch")
    check_tensor(state.pop("a"), whole)
    same(state, {"b": torch.from_numpy(whole), "c": torch.tensor(True)})


def test_saving_and_loading_copy_no_state(torch, meshes, shared):
    dt = torch.distributed.tensor
    state = {"w": dt.ones(SIZE * 8000, 1024, device_mesh=meshes["fsdp"], placements=[dt.Shard(0)])}
    local = state["w"].to_local()
    address = local.data_ptr()
    tracemalloc.start()
    hs.save(shared / "a.h5", state)
    local.zero_()
    hs.load_into(shared / "a.h5", state)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < local.nbytes / 2
    assert state["w"].to_local().data_ptr() == address and local.eq(1).all()


@ranks(2)
def test_copies_on_slices_of_a_mesh_must_be_equal(torch, meshes, shared):
    dt, column = torch.distributed.tensor, meshes["both"]["dp"]
    place = meshes["both"].get_coordinate()[1]

    def full(value):
        return dt.full((5,), value, device_mesh=column, placements=[dt.Shard(0)])

    with pytest.raises(hs.RankError, match="'b' is a DTensor on each of several meshes.*differ"):
        hs.save(shared / "a.h5", {"a": full(1.0), "b": full(float(place))})
    assert not (shared / "a.h5").exists()
    hs.save(shared / "a.h5", {"b": full(place + 1.0)}, first="b")
    same(hs.load_into(shared / "a.h5", {"b": torch.zeros(5)})["b"], torch.ones(5))
    hs.save(shared / "a.h5", {f"stage{place}": full(float(place))})
    state = hs.load_into(shared / "a.h5", {f"stage{place}": full(-1.0)})
    same(state[f"stage{place}"].full_tensor(), torch.full((5,), float(place)))


def test_the_lines_that_convert_a_distributed_checkpoint_work(torch, meshes, shared):
    import torch.distributed.checkpoint as dcp

    first, second = (Run(torch, meshes, "fsdp", seed) for seed in (0, 1))
    folder = shared / 'it\'s a "run"'
    dcp.save({"model": first.model.state_dict(), "step": 7}, checkpoint_id=folder)
    with pytest.raises(hs.CheckpointError, match="reads no pickles") as refusal:
        hs.load(folder)
    if RANK == 0:
        lines = [text for text in str(refusal.value).splitlines() if text.startswith("    ")]
        program = textwrap.dedent("\n".join(lines))
        subprocess.run([sys.executable, "-c", program], cwd=shared, check=True, env=ALONE)
    WORLD.Barrier()
    state = hs.load_into(shared / "converted.h5", {"model": second.model.state_dict(), "step": 0})
    assert state["step"] == 7
    same(second.wholes(), first.wholes())

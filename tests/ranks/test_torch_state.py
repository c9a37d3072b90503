"""TorchState, and torch's own objects as items of a state."""

import copy
import itertools
import re
import textwrap

import pytest
from job import RANK, SIZE, WORLD, line, ranks
from launching import ROOT
from torch_job import device_mesh, gloo, same

import hpcshard as hs

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore")]

TOLD = TypeError, ValueError, hs.RankError
LAYOUTS = [("ddp", 2), ("fsdp", 3), ("hsdp", 4), ("tp", 4), ("pipeline", 2), ("pipeline", 4)]


@pytest.fixture(scope="module")
def torch():
    hs.init()  # the first calls here are those of some ranks only
    with gloo() as torch:
        yield torch


@pytest.fixture(scope="module")
def meshes(torch):
    from training import mesh_for

    return {layout: mesh_for(*layout) for layout in LAYOUTS if layout[1] <= SIZE}


@pytest.fixture(scope="module")
def mesh(torch):
    return device_mesh(list(range(SIZE)), "dp")


@pytest.mark.parametrize("saved", LAYOUTS, ids=str)
def test_a_run_resumes_under_any_layout_and_rank_count(torch, meshes, shared, saved):
    from training import Run

    if saved not in meshes:
        pytest.skip("it needs more ranks")
    mine = {}, {}, None, None
    if saved[1] > RANK:
        run = Run(saved[0], meshes[saved])
        list(itertools.islice(run.losses(), 4))
        hs.save(shared / "a.h5", run.state, group=line(saved[1]))
        mine = run.wholes(), run.buffers(), torch.get_rng_state(), run.settings()
    wholes, buffers, generators, settings = zip(*WORLD.allgather(mine), strict=True)
    wholes, firsts = (
        {k: v for d in some[::-1] for k, v in d.items()} for some in (wholes, buffers)
    )
    stored = hs.read_metadata(shared / "a.h5")
    assert sum("mask" in path for path in stored) == 2  # equal buffers are stored once

    for (kind, count), mesh in meshes.items():
        if count <= RANK:
            continue
        run = Run(kind, mesh, seed=1)
        seeded, is_same = torch.get_rng_state(), count == saved[1]
        if not is_same:
            del run.state["data"]
        hs.load_into(shared / "a.h5", run.state, strict=is_same or "targets", group=line(count))
        names = dict(run.module.named_parameters())
        assert run.wholes() == {key: x for key, x in wholes.items() if key[0] in names}
        for weight, key in itertools.product(names.values(), ["exp_avg", "exp_avg_sq"]):
            for attribute in ("placements", "device_mesh"):
                moment = run.optimizer.state[weight][key]
                assert getattr(moment, attribute, None) == getattr(weight, attribute, None)
        expected = firsts | buffers[RANK] if is_same else firsts
        assert run.buffers() == {name: expected[name] for name in run.buffers()}
        same(torch.get_rng_state(), generators[RANK] if is_same else seeded)
        assert run.settings() == settings[0] and run.schedule.last_epoch == 4
        next(run.losses())


def test_the_manuals_recipe_carries_a_distributed_checkpoint_over(torch, mesh, shared, monkeypatch):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from training import Run

    monkeypatch.chdir(shared)
    old, between, new = Run("fsdp", mesh), Run("fsdp", mesh, seed=1), Run("ddp", mesh, seed=2)
    list(itertools.islice(old.losses(), 2))
    weights, moments = get_state_dict(old.model, old.optimizer)
    dcp.save({"model": weights, "optimizer": moments, "step": 2}, checkpoint_id="old-run")
    page = (ROOT / "docs" / "models.rst").read_text()
    (recipe,) = re.findall(r"^   import torch.distributed.checkpoint.*\n(?:\n| .*\n)+", page, re.M)
    with hs.CheckpointManager("run") as manager:
        exec(textwrap.dedent(recipe), vars(between) | {"manager": manager})
        assert manager.restore(into=new.state | {"step": 0})["step"] == 2
    assert (new.wholes(), new.settings()) == (old.wholes(), old.settings())


def small(torch, mesh=None, seed=0, dtype=None, tied=False):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(seed)
    model = torch.nn.Sequential(*(torch.nn.Linear(5, 5, dtype=dtype) for _ in range(3)))
    if tied:
        model[2].weight = model[0].weight
    return fully_shard(model, mesh=mesh) if mesh else model


def train(torch, model, *optimizers, steps=2):
    losses = []
    for _ in range(steps):
        x = torch.arange(10.0).view(2, 5).cos().to(next(model.parameters()).dtype)
        (loss := model(x).square().sum()).backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        losses.append(loss.item())
    return losses


OPTIMIZERS = {
    "SGD": {},
    "SGD with momentum": {"momentum": 0.9},
    "Adam": {"amsgrad": True},
    "Adagrad": {},
    "Adafactor": {},  # which torch cannot shard
    "NAdam": {},
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("steps", [0, 2])
def test_a_save_changes_nothing_and_any_optimizer_goes_on_exactly(torch, mesh, shared, name, steps):
    def build(seed):
        model = small(torch, None if name == "Adafactor" else mesh, seed, torch.float64)
        kind = getattr(torch.optim, name.split()[0])
        return model, kind(model.parameters(), 0.1 / (1 + seed), **OPTIMIZERS[name])

    expected = train(torch, *build(0), steps=steps + 3)[steps:]
    first, fresh, used = build(0), build(1), build(2)
    train(torch, *first, steps=steps), train(torch, *used)
    hs.save(shared / "a.h5", hs.TorchState(*first))
    for run in (fresh, used):
        hs.load_into(shared / "a.h5", hs.TorchState(*run))
    for run in (first, fresh, used):
        assert train(torch, *run, steps=3) == expected


def test_several_optimizers_and_parameters_without_moments(torch, mesh, shared):
    def build(seed):
        model = small(torch, mesh, seed)
        model[0].bias.requires_grad_(False)
        shared_one = [*model[1].parameters()]
        adam = torch.optim.Adam([*model[0].parameters(), *shared_one], torch.tensor(0.1 + seed))
        return model, adam, torch.optim.RMSprop([*shared_one, *model[2].parameters()])

    train(torch, *(first := build(0)))
    first[2].state["count"] = 7  # what belongs to no parameter
    hs.save(shared / "a.h5", {"train": hs.TorchState(*first)})
    second = build(1)
    second[0][2].weight.requires_grad_(False)  # until the program sees how far it has come
    hs.load_into(shared / "a.h5", {"train": hs.TorchState(*second)})
    second[0][2].weight.requires_grad_(True)
    assert second[2].state["count"] == 7 and len(second[1].state) == 3
    assert train(torch, *second, steps=3) == train(torch, *first, steps=3)


@ranks(2)
def test_tied_weights_go_to_pipeline_stages_and_back(torch, shared):
    def stages(seed):
        model = small(torch, seed=seed)
        parts = [torch.nn.ModuleDict({str(k): model[k]}) for k in range(3)]
        parts = [parts[:2], parts[2:], []][min(RANK, 2)]
        weights = [weight for part in parts for weight in part.parameters()]
        return model, parts, *[torch.optim.Adam(weights) for _ in weights[:1]]

    def whole(seed):
        return (model := small(torch, seed=seed, tied=True)), torch.optim.Adam(model.parameters())

    train(torch, *(first := whole(0)))
    hs.save(shared / "a.h5", hs.TorchState(*first))
    model, *stage = stages(1)
    hs.load_into(shared / "a.h5", hs.TorchState(*stage))
    if RANK < 2:
        same(stage[1].state[model[2 * RANK].weight], first[1].state[first[0][0].weight])
    hs.save(shared / "b.h5", hs.TorchState(*stage))
    hs.load_into(shared / "b.h5", hs.TorchState(*(second := whole(2))))
    assert train(torch, *second) == train(torch, *first)


def test_wrappers_leave_the_names_and_a_model_alone_takes_the_weights(torch, mesh, shared):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = small(torch)
    model[1] = checkpoint_wrapper(model[1])
    wrapped = torch.compile(torch.nn.parallel.DistributedDataParallel(model, device_mesh=mesh))
    train(torch, model, optimizer := torch.optim.Adam(wrapped.parameters()))
    hs.save(shared / "a.h5", {"train": hs.TorchState(wrapped, optimizer)})
    expected = list(model.parameters())
    for make in (hs.TorchState, lambda model: {"model": model}):
        plain = small(torch, seed=1)
        hs.load_into(shared / "a.h5", {"train": make(plain)}, strict="targets")
        same(list(plain.parameters()), expected)
    model[0].bias.data.zero_()
    hs.load_into(shared / "a.h5", {"train": hs.TorchState(wrapped, optimizer)})
    same(model[0].bias, plain[0].bias)

    half = small(torch, mesh, 1, torch.bfloat16)
    state = {"train": hs.TorchState(half, fresh := torch.optim.Adam(half.parameters()))}
    hs.load_into(shared / "a.h5", state, keys="train/model", cast=True)
    assert not fresh.state
    hs.load_into(shared / "a.h5", state, cast=True)
    moment = optimizer.state[model[0].bias]["exp_avg"]
    same(fresh.state[half[0].bias]["exp_avg"].full_tensor(), moment.bfloat16())


def test_its_state_dict_works_wherever_the_program_puts_it(torch, mesh, shared):
    def build(seed):
        model = small(torch, mesh, seed).append(torch.nn.BatchNorm1d(5, affine=False))
        model[3].running_mean += RANK + 10 * seed
        return model, torch.optim.Adam(model.parameters())

    class App:
        def __init__(self, run):
            self.inner = hs.TorchState(*run)

        def state_dict(self):
            return {"inner": self.inner.state_dict()}

        def load_state_dict(self, state):
            self.inner.load_state_dict(state["inner"])

    train(torch, *(first := build(0)))
    hs.save(shared / "a.h5", App(first), async_op=True).wait()
    runs = [build(seed) for seed in (1, 2, 3)]
    hs.load_into(shared / "a.h5", App(runs[0]))
    App(runs[1]).load_state_dict(hs.load_into(shared / "a.h5", App(runs[1]).state_dict()))
    App(runs[2]).load_state_dict(copy.deepcopy(App(first).state_dict()))
    expected = first[0][3].running_mean.clone(), train(torch, *first)
    for run in runs:
        same((run[0][3].running_mean.clone(), train(torch, *run)), expected)


def test_mistakes_are_named_and_leave_the_optimizer_fresh(torch, mesh, shared):
    def groups(model, rate):
        return [{"params": model[0].parameters(), "lr": rate}, {"params": model[1].parameters()}]

    model = small(torch, mesh)
    train(torch, model, optimizer := torch.optim.Adam(groups(model, 0.5)))
    hs.save(shared / "a.h5", state := hs.TorchState(model, optimizer))
    fresh = small(torch, mesh, seed=1)
    before = fresh[0].weight.full_tensor()
    for weights, text in [
        (fresh[:2].parameters(), "'0.bias' and '1.bias' are in one group.*lr is 0.5 and 0.001"),
        ([*groups(fresh, 1), {"params": fresh[2].bias}], "file has no 'optimizer/state/2.bias'"),
        (small(torch).parameters(), r"parameter of shape \(5, 5\) that its model lacks"),
    ]:
        with pytest.raises(TOLD, match=text):
            hs.load_into(shared / "a.h5", hs.TorchState(fresh, other := torch.optim.Adam(weights)))
        assert not other.state
    same(fresh[0].weight.full_tensor(), before)
    with pytest.raises(TOLD, match="two of TorchState's models have '0.weight'"):
        hs.save(shared / "b.h5", hs.TorchState([model, fresh]))
    with pytest.raises(TOLD, match=r"is a TorchState; export its state_dict\(\)\['model'\]"):
        hs.export(shared / "b.safetensors", state)
    with pytest.raises(TypeError, match="takes a torch.nn.Module first.*got Adam"):
        hs.TorchState(optimizer, model)
    with pytest.raises(TypeError, match="got StepLR; give a scheduler"):
        hs.TorchState(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))
    given = state.state_dict()
    given["optimizer"]["state"]["0.bias"] = {"exp_avg": torch.zeros(5)}
    with pytest.raises(ValueError, match="exp_avg of '0.bias' is not laid out as its parameter"):
        state.load_state_dict(given)


@pytest.mark.once
@pytest.mark.parametrize("steps", [1, 5])
@pytest.mark.parametrize(
    ("name", "argument"), [("CosineAnnealingLR", 20), ("MultiStepLR", [3, 4]), ("StepLR", 2)]
)
def test_torchs_own_objects_resume_as_they_are(torch, shared, name, argument, steps):
    def build(seed):
        schedules, model = torch.optim.lr_scheduler, small(torch, seed=seed)
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        warm = schedules.LinearLR(optimizer, 0.1, total_iters=3)
        then = getattr(schedules, name)(optimizer, argument)
        schedule = schedules.SequentialLR(optimizer, [warm, then], [3])
        return [model, optimizer, schedule, torch.amp.GradScaler("cpu", enabled=False)]

    train(torch, *(first := build(0))[:3], steps=steps)
    hs.save(shared / "a.h5", first)
    second = hs.load_into(shared / "a.h5", build(1))
    others = [hs.load_into(shared / "a.h5", build(seed), keys=["0", "1"]) for seed in (2, 3)]
    hs.save(path := shared / "schedule.h5", first[2].state_dict())
    others[0][2].load_state_dict(hs.load(path))
    others[1][2].load_state_dict(hs.load_into(path, others[1][2].state_dict()))
    wanted = train(torch, *first[:3], steps=8)
    assert [train(torch, *run[:3], steps=8) for run in (second, *others)] == [wanted] * 3


def test_a_module_gets_no_keys_but_its_own(torch, shared):
    hs.export(shared / "a.safetensors", model := small(torch))
    fewer = small(torch, seed=1)[:2]
    with pytest.raises(TOLD, match="2 items that the state lacks"):
        hs.load_into(shared / "a.safetensors", fewer)
    hs.load_into(shared / "a.safetensors", fewer, strict="targets")
    same(fewer.state_dict(), model[:2].state_dict())

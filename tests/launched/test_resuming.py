"""A training run goes on in a fresh process as if it had never stopped."""

import json

import pytest
from launching import ROOT, code, succeed

pytestmark = pytest.mark.peer

# An epoch has 3 steps, and so has the warm-up.
PROGRAM = """
    import itertools, json, warnings
    import torch.distributed as dist
    from training import Run, mesh_for

    warnings.simplefilter("ignore")
    name, rank, STOPS, END = sys.argv[1], hs.get_rank(), (0, 2, 3, 4), 8
    dist.init_process_group("gloo", store=dist.FileStore(name, 2), rank=rank, world_size=2)
    found = {}
    for kind, workers in ("ddp", 0), ("fsdp", 1), ("pipeline", 0):
        mesh, manager = mesh_for(kind, 2), hs.CheckpointManager(kind, keep=None)
        if name == "first":
            found[kind] = list(itertools.islice(Run(kind, mesh, workers=workers).losses(), END))
            run, losses = Run(kind, mesh, workers=workers), []
            for step, next_loss in enumerate([run.losses().__next__] * END):
                if step in STOPS:
                    manager.save(step, run.state, async_op=True)
                losses.append(next_loss())
            assert losses == found[kind]
        for step in STOPS if name == "second" else ():
            run = Run(kind, mesh, seed=1, workers=workers)
            manager.restore(step=step, into=run.state)
            found[f"{kind} {step}"] = list(itertools.islice(run.losses(), END - step))
        manager.close()
    with open(f"{name}{rank}.json", "w") as file:
        json.dump(found, file)
    dist.destroy_process_group()
"""


def test_the_losses_are_those_of_an_uninterrupted_run_bit_for_bit(tmp_path):
    env = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}
    for name in ("first", "second"):
        succeed(2, *code(PROGRAM), name, env=env, cwd=tmp_path, seconds=120)
    for rank in (0, 1):
        first, second = (
            json.loads((tmp_path / f"{name}{rank}.json").read_text())
            for name in ("first", "second")
        )
        assert len(second) == 12
        for case, losses in second.items():
            kind, step = case.split()
            assert losses == first[kind][int(step) :], case

"""Jobs that are killed or signalled while they save."""

import os
import random
import signal
import time

import h5py
import pytest
from launching import code, finish, start, succeed

SAVING = """
    mesh, manager = hs.create_mesh({"x": -1}), hs.CheckpointManager(".", keep=1)
    def field(step):
        return hs.fromfunction(lambda i, j: i * 1500 + j + step, mesh, [hs.Shard(1)], (1000, 1500))
    state = manager.restore(mesh) or {"x": field(0), "step": 0}
    assert (state["x"] == field(state["step"])).all().item()
    os.write(1, f"{os.getpid()} {state['step']}\\n".encode())
    for step in range(state["step"] + 1, state["step"] + 1 + int(sys.argv[1])):
        manager.save(step, {"x": field(step), "step": step}, async_op=step % 2)
"""


def test_a_kill_at_any_moment_leaves_the_last_committed_checkpoint(tmp_path):
    rng, committed, torn = random.Random(0), 0, 0
    for kills in range(40):
        if kills >= 8 and torn:
            break
        ranks = rng.choice([2, 3])
        job = start(ranks, *code(SAVING), 10**6, cwd=tmp_path)
        pids, steps = zip(
            *(map(int, job.stdout.readline().split()) for _ in range(ranks)), strict=True
        )
        assert set(steps) == {committed}
        while not list(tmp_path.glob("step-*")):
            time.sleep(0.01)
        time.sleep(rng.uniform(0.02, 0.3))
        os.kill(rng.choice(pids), signal.SIGKILL)
        assert finish(job, 20)[0] != 0
        torn += bool(list(tmp_path.glob(".*.tmp")))
        latest = max(int(p.stem[5:]) for p in tmp_path.glob("step-*"))
        assert latest >= committed
        committed = latest
    assert torn, "no kill hit a save"
    succeed(2, *code(SAVING), 1, cwd=tmp_path)
    assert os.listdir(tmp_path) == [f"step-{committed + 1:09d}.h5"]


def test_a_kill_while_an_old_run_is_set_aside_leaves_its_newest_step_or_the_new_one(tmp_path):
    text = """
        import glob, shutil
        moments = []
        def copy_as_a_kill_would_leave_it(event, arguments):
            if event in ("os.rename", "os.link", "os.remove") and "run" in str(arguments[0]):
                moments.append(shutil.copytree("run", f"moment{len(moments)}"))
        sys.addaudithook(copy_as_a_kill_would_leave_it)

        for step in (5, 100, 200):
            shutil.rmtree("run", ignore_errors=True)
            old = hs.CheckpointManager("run")
            for k in (2, 100, 200):
                old.save(k, {"old": k})
            start = len(moments)
            hs.CheckpointManager("run", keep=1).save(step, {"new": step})
            resumed = []
            for folder in [*moments[start:], "run"]:
                resumed.append(hs.CheckpointManager(folder).restore())
                kept = list(map(hs.load, glob.glob(f"{folder}/step-*")))
                assert all({"old": k} in kept for k in (2, 100, 200))
            switch = resumed.index({"new": step})
            assert switch > 1 and resumed[:switch] == [{"old": 200}] * switch
            assert resumed[switch:] == [{"new": step}] * len(resumed[switch:])
    """
    succeed(None, *code(text), cwd=tmp_path)


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_one_signalled_rank_makes_all_save_one_step_once(tmp_path, number):
    text = f"""
        manager = hs.CheckpointManager(".")
        for step in range(10):
            if (step, hs.get_rank()) == (4, 1):
                os.kill(os.getpid(), {int(number)})
            if manager.should_stop():
                manager.save(step, {{"steps": hs.PerRank(np.array(step))}})
                break
    """
    succeed(3, *code(text), cwd=tmp_path)
    assert os.listdir(tmp_path) == ["step-000000004.h5"]
    with h5py.File(tmp_path / "step-000000004.h5") as file:
        assert [file["steps"][rank][()] for rank in "012"] == [4, 4, 4]

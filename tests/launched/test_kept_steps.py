"""The manager's policy in jobs that are killed or stopped."""

import os
import random
import signal
import time

import numpy as np
from launching import code, finish, start, succeed

import hpcshard as hs

METRICS = np.random.default_rng(0).random(10**4) - np.arange(10**4) / 50
SAVING = """
    metrics = np.random.default_rng(0).random(10**4) - np.arange(10**4) / 50
    manager = hs.CheckpointManager(".", keep=1, keep_every=7, keep_best=3)
    first, (fatal, count) = (manager.restore() or {"step": 0})["step"] + 1, sys.argv[1:]
    events = []
    def kill_before(event, arguments):
        if event == fatal and any(str(path).endswith(".h5") for path in arguments):
            events.append(event)
            if len(events) == int(count):
                os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(kill_before)
    os.write(1, f"{os.getpid()}\\n".encode())
    for step in range(first, first + 1 if fatal == "end" else 10**4):
        state = {"step": step, "w": np.full(1000, step)}
        manager.save(step, state, metric=metrics[step], async_op=step % 2)
"""


def test_a_kill_at_any_moment_loses_no_step_that_the_policy_keeps(tmp_path):
    def stored_and_wanted():
        steps = {int(path.stem[5:]) for path in tmp_path.glob("step-*")}
        saved = range(1, max(steps) + 1)
        return steps, {saved[-1], *saved[6::7], *sorted(saved, key=METRICS.__getitem__)[:3]}

    rng = random.Random(0)
    for fatal in [("os.remove", 4), ("os.rename", 6), ("os.remove", 3), *[("never", 0)] * 3]:
        job = start(2, *code(SAVING), *fatal, cwd=tmp_path)
        if fatal[0] == "never":
            pids = [int(job.stdout.readline()) for _ in range(2)]
            time.sleep(rng.uniform(0.05, 0.3))
            os.kill(rng.choice(pids), signal.SIGKILL)
        assert finish(job, 30)[0] != 0
        steps, wanted = stored_and_wanted()
        assert steps > wanted if fatal[0] == "os.remove" else steps >= wanted
    succeed(None, *code(SAVING), "end", 0, cwd=tmp_path)
    steps, wanted = stored_and_wanted()
    assert steps == wanted and len(os.listdir(tmp_path)) == len(wanted)
    assert all(list(hs.read_metadata(path)) == ["w"] for path in tmp_path.iterdir())


def test_steps_that_a_killed_save_was_to_set_aside_displace_none(tmp_path):
    killed = """
        manager = hs.CheckpointManager(".", keep=3, keep_best=1)
        for step, metric in {10: 0.5, 20: 0.1, 30: 0.2}.items():
            manager.save(step, {"step": step}, metric=metric)
        manager.restore(step=10)
        def kill_before(event, arguments):
            if event == "os.rename" and "superseded" in str(arguments[1]):
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(kill_before)
        manager.save(40, {"step": 40}, metric=0.6)
    """
    resumed = """
        manager = hs.CheckpointManager(".", keep=1, keep_best=1)
        assert manager.restore(step="best") == {"step": 10} and manager.restore() == {"step": 40}
        manager.save(50, {"step": 50}, metric=0.7)
    """
    assert finish(start(None, *code(killed), cwd=tmp_path))[0] == -signal.SIGKILL
    assert len(list(tmp_path.glob("step-*.h5"))) == 4
    succeed(None, *code(resumed), cwd=tmp_path)
    left = sorted(name[12:] for name in os.listdir(tmp_path))
    assert left == ["10.h5", "20.h5.superseded", "30.h5.superseded", "50.h5"]


def test_a_save_reads_no_older_step_again(tmp_path):
    text = """
        import collections
        manager = hs.CheckpointManager(".", keep=2, keep_every=2, keep_best=2)
        opened = collections.Counter()
        def count(frame, event, argument):  # HDF5's own opening of files raises no audit event
            if event == "call" and frame.f_code.co_name == "make_fid":
                opened[str(frame.f_locals["name"])] += 1
        import h5py
        sys.setprofile(count)
        for step in range(12):
            manager.save(step, {"step": step}, metric=step % 5)
        assert [n for name, n in opened.items() if name.endswith(".h5'")] == [1] * 12, opened
    """
    succeed(None, *code(text), cwd=tmp_path)


def test_time_in_which_the_job_is_stopped_is_no_part_of_the_interval(tmp_path):
    text = """
        manager = hs.CheckpointManager(".", interval=1.5)
        os.kill(os.getpid(), signal.SIGSTOP)
        assert not manager.should_save()
        time.sleep(1.5)
        assert manager.should_save()
    """
    job = start(None, *code(text), cwd=tmp_path)
    os.waitid(os.P_PID, job.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    time.sleep(2)
    job.send_signal(signal.SIGCONT)
    assert finish(job) == (0, "")

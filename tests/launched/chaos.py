"""A random program on overlapping groups, with one fault at a random moment.

As a job: ``mpiexec -n 3 python chaos.py job SEED``. To run and judge many: ``chaos.py FIRST STOP``.
"""

import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path

import numpy as np

RANKS, STEPS = 3, 40
CAUSES = {
    "killed": "",
    "exits": r"waits for rank {victim}, which has exited|rank {victim}: exited",
    "raises": r"rank {victim} of 3 aborts the job: uncaught exception[\s\S]*ZeroDivisionError",
    "skips": r"ranks disagree on|deadlock: |which has exited",
    "stopped": "finished",
    "Ctrl-C": "saved after Ctrl-C",
    "SIGTERM": "saved after SIGTERM",
}
STATUS = {"stopped": 0, "Ctrl-C": 0, "SIGTERM": 75}


def fault_of(seed):
    rng = random.Random(f"fault {seed}")
    return list(CAUSES)[seed % len(CAUSES)], rng.randrange(RANKS), rng.randrange(3, STEPS - 5)


def job(seed):
    import hpcshard as hs

    rng, rank, (fault, victim, when) = random.Random(seed), hs.get_rank(), fault_of(seed)
    mesh, tasks, manager = hs.create_mesh({"x": RANKS}), [], hs.CheckpointManager("steps", keep=2)
    groups = [mesh, *(hs.ProcessMesh(pair) for pair in ([0, 1], [1, 2], [2, 0]))]

    def state(step):
        return {"x": hs.shard_tensor(np.arange(999.0) + step, mesh, [hs.Shard(0)])}

    def soon(number):
        delay = random.Random(seed + rank).random() * 0.02
        threading.Timer(delay, os.kill, (os.getpid(), number)).start()

    def call(step, group, kind, length, async_op):
        """Start a call, and return a task with a test of its result. No two calls are alike."""
        whole = np.arange(6.0 * length).reshape(6, length)
        if kind == "save":
            return manager.save(step, state(step), async_op=async_op), lambda _: True
        if kind == "all_reduce":
            array = whole.copy()
            task = hs.all_reduce(array, group=group, async_op=async_op)
            return task, lambda _: (array == whole * group.size).all()
        x = hs.shard_tensor(whole, group, [hs.Shard(0)])
        if kind == "halo":
            result = hs.exchange_halo(x, 1, async_op=async_op)
            expected = np.pad(whole, 1, "wrap")[x.box[0].start : x.box[0].stop + 2]
            return result if async_op else hs.Task(result), lambda y: (y == expected).all()
        result = hs.reshard(x, group, [hs.Shard(1)], async_op=async_op)
        return result if async_op else hs.Task(result), lambda y: (y.local == whole[y.box]).all()

    def run():
        is_due = rank == victim
        for step in range(10**6 if fault in ("killed", "Ctrl-C", "SIGTERM") else STEPS):
            kind = rng.choice(["all_reduce", "reshard", "halo", "save"])
            group = mesh if kind == "save" or step == STEPS - 1 else rng.choice(groups)
            options = rng.choice([3, 3, 40_000]) + step, rng.random() < 0.4
            if step == when and fault in ("Ctrl-C", "SIGTERM"):
                soon(signal.SIGINT if fault == "Ctrl-C" else signal.SIGTERM)
            if is_due and step >= when and rank in group:
                is_due = False
                if fault == "skips":
                    continue
                strike()
            if rank in group:
                tasks.append(call(step, group, kind, *options))
            if rng.random() < 0.3:
                finish()
            if fault == "SIGTERM" and manager.should_stop():
                manager.save(step + 1, state(step + 1))
                print("saved after SIGTERM", flush=True)
                sys.exit(75)
        finish()

    def strike():
        if fault == "killed":
            soon(signal.SIGKILL)
        if fault == "exits":
            sys.exit()
        if fault == "raises":
            raise ZeroDivisionError
        if fault == "stopped":
            pid = os.getpid()
            subprocess.Popen(
                ["sh", "-c", f"kill -STOP {pid}; sleep {seed % 5 + 1}; kill -CONT {pid}"]
            )

    def finish():
        while tasks:
            task, is_right = tasks.pop(0)
            assert is_right(task.wait())

    try:
        run()
        print("finished", flush=True)
    except KeyboardInterrupt:
        hs.save("emergency.h5", state(0))
        print("saved after Ctrl-C", flush=True)


def judge(seed, env=None):
    """Run one job. It has to end in time with the right cause, and leave whole checkpoints."""
    import h5py
    from launching import launch

    fault, victim, _ = fault_of(seed)
    with tempfile.TemporaryDirectory() as folder:
        status, output = launch(RANKS, __file__, "job", seed, cwd=folder, env=env, seconds=90)
        assert status == STATUS[fault] if fault in STATUS else status, (fault, status, output)
        assert re.search(CAUSES[fault].format(victim=victim), output), (fault, output)
        assert "AssertionError" not in output, (fault, output)
        files = [*Path(folder).glob("steps/step-*.h5"), *Path(folder).glob("emergency.h5")]
        assert files or fault not in ("Ctrl-C", "SIGTERM")
        for path in files:
            step = int(path.stem.removeprefix("step-").replace("emergency", "0"))
            with h5py.File(path) as file:
                assert (file["x"][()] == np.arange(999.0) + step).all()
    return fault


if __name__ == "__main__" and sys.argv[1] == "job":
    job(int(sys.argv[2]))
elif __name__ == "__main__":
    sys.path.append(str(Path(__file__).parent.parent))
    counts = Counter()
    for number in range(*map(int, sys.argv[1:])):
        try:
            counts[judge(number)] += 1
        except AssertionError as error:
            counts["FAILED"] += 1
            print(f"seed {number}: {error}", flush=True)
    print(dict(counts))
    sys.exit(bool(counts["FAILED"]))

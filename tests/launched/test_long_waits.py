"""No wait is silent, a certain deadlock ends the job, and a slow rank is left alone."""

import os
import re
import signal
import time

import pytest
from launching import code, finish, launch, start, succeed

SOON = """
        import hpcshard.runtime.monitor
        hpcshard.runtime.monitor.FIRST_REPORT = 1
        from mpi4py import MPI
        hs.barrier()
        rank = hs.get_rank()
"""
TWO_NODES = {"MPIR_CVAR_NUM_CLIQUES": "2"}


def test_one_rank_reports_a_long_wait_with_its_line_and_the_missing_ranks(tmp_path):
    text = f"""{SOON}
        if rank in (1, 2):
            time.sleep(3.5)
        hs.save("state.h5", {{}})
    """
    reports = re.findall("hpcshard: .*\n.*", succeed(4, *code(text), cwd=tmp_path))
    assert 1 <= len(reports) <= 3  # at growing intervals
    assert re.match(
        r"hpcshard: rank . has waited \d s in save at <string>:13, for ranks 1-2", reports[0]
    )
    assert reports[0].endswith("ranks 1-2: busy outside hpcshard, or stopped")
    assert len({report.split()[2] for report in reports}) == 1


def test_a_wait_at_exit_is_reported_and_obeys_the_timeout():
    text = f"{SOON}\n        time.sleep(30 * rank)"
    status, output = launch(2, *code(text), env={"HPCSHARD_TIMEOUT": "3"}, seconds=20)
    assert re.search(r"rank 0 has waited \d s in its exit, for rank 1", output), output
    assert status and "its exit has waited HPCSHARD_TIMEOUT=3 s" in output


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        (
            "hs.reshard(x, x.mesh, [], tag=rank % 2)",
            "rank 1: waiting in reshard at <string>:12, for rank",
        ),
        ("hs.barrier(hs.ProcessMesh([rank, (rank + 1) % 3]))", "rank 2: waiting in barrier"),
        ("hs.barrier(MPI.COMM_WORLD if rank else comm)", "ranks 1-2: waiting in barrier"),
        (
            "hs.recv(np.ones(1), 0) if rank else hs.save('a.h5', {}, async_op=True).wait()",
            "rank 0: waiting in save",
        ),
    ],
    ids=["tags", "groups", "communicators", "a background save"],
)
def test_a_deadlock_ends_the_job(tmp_path, calls, expected):
    text = f"""{SOON}
        x, comm = hs.zeros(6, hs.ProcessMesh(range(3)), [hs.Shard(0)]), MPI.COMM_WORLD.Dup()
        {calls}
    """
    status, output = launch(3, *code(text), cwd=tmp_path, seconds=30)
    assert status and "deadlock: " in output and expected in output, output


def test_a_thread_that_may_still_make_the_call_is_no_deadlock():
    text = f"""{SOON}
        x = hs.zeros(6, hs.ProcessMesh(range(2)), [hs.Shard(0)])
        late = threading.Timer(4 * rank, hs.reshard, (x, x.mesh, []), {{"tag": 1 - rank}})
        late.start() if rank else None
        hs.reshard(x, x.mesh, [], tag=rank)
        late.join() if rank else hs.reshard(x, x.mesh, [], tag=1)
    """
    assert "It goes on waiting" in succeed(2, *code(text))


@pytest.mark.parametrize(
    "program",
    [
        "rank or hs.all_reduce(np.ones(1 << 18), async_op=True)",
        "sys.exit() if rank == 2 else hs.all_reduce(np.ones(3), group=comm)",
    ],
    ids=["a task that nobody matches", "before the first call on a communicator"],
)
def test_an_exit_is_noticed(program):
    text = f"{SOON}\n        comm = MPI.COMM_WORLD.Dup()\n        {program}"
    status, output = launch(3, *code(text), seconds=30)
    assert status and "exited" in output, output


def test_stopped_time_does_not_count(tmp_path):
    text = """
        hs.barrier()
        open(f"pid-{os.getpid()}", "w").close()
        while hs.get_rank() and not os.path.exists("resumed"):
            time.sleep(0.01)
        hs.barrier(async_op=True).wait(3)
    """
    job = start(2, *code(text), env={"HPCSHARD_TIMEOUT": "3"}, cwd=tmp_path)
    while job.poll() is None and len(ranks := list(tmp_path.glob("pid-*"))) < 2:
        time.sleep(0.01)
    time.sleep(0.2)
    for number, seconds in (signal.SIGSTOP, 4), (signal.SIGCONT, 0.2):
        for path in ranks:
            os.kill(int(path.name[4:]), number)
        time.sleep(seconds)
    (tmp_path / "resumed").touch()
    assert finish(job) == (0, "")


def test_tasks_go_on_beside_the_programs_own_first_calls():
    text = """
        import random
        from mpi4py import MPI
        world, rng = MPI.COMM_WORLD, random.Random(hs.get_rank())
        hs.barrier()
        time.sleep(0.3 * (world.rank == 0))
        task = hs.all_reduce(np.ones(1 << 20), async_op=True)
        world.rank or task.wait()
        for _ in range(60):
            world.allreduce(1)
            comms, tasks = [world.Split(0, k) for k in (world.rank, -world.rank, 0)], []
            for comm in comms[0], None, *comms[1:]:
                time.sleep(max(rng.uniform(-0.004, 0.002), 0))
                tasks.append(hs.all_reduce(np.ones(200_000), group=comm, async_op=True))
            world.allreduce(1)
            [task.wait() for task in tasks], [comm.Free() for comm in comms]
    """
    succeed(2, *code(text), env=TWO_NODES)


def test_calls_go_on_when_mpi_has_no_communicators_left():
    text = """
        import contextlib
        from mpi4py import MPI
        hs.init()
        held = [MPI.COMM_WORLD.Dup()]
        with contextlib.suppress(MPI.Exception):
            while hs.get_rank() and len(held) < 5000:
                held.append(MPI.COMM_SELF.Dup())
        for group in None, None, held[0]:
            hs.all_reduce(array := np.ones(1 << 19), group=group)
            assert (array == 2).all()
    """
    succeed(2, *code(text), env=TWO_NODES)

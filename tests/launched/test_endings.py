"""Jobs in which something goes wrong end within seconds, and say where and why."""

import json
import re
import sys

import h5py
import numpy as np
import pytest
from launching import DATA, code, launch, succeed

SECONDS = 20  # of which most are for starting Python on a busy machine
WAIT = "hs.all_reduce(np.ones(3))"


def fails(text, message, ranks=3, before=(), **options):
    status, output = launch(ranks, *before, *code(text), seconds=SECONDS, **options)
    assert status != 0 and re.search(message, output, re.DOTALL), output


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            "hs.all_reduce(np.ones(3, 'i4' if odd else 'f4'))",
            "dtype: float32 on ranks 0-1, int32 on rank 2",
        ),
        ("hs.all_reduce(np.ones(3 + odd))", r"shape: \(3,\) on ranks 0-1, \(4,\) on rank 2"),
        (
            "hs.all_reduce(np.ones(3), 'max' if odd else 'sum')",
            "op: sum on ranks 0-1, max on rank 2",
        ),
        ("hs.reshard(x, mesh, [hs.Shard(odd)])", r"\[S\(1\)\] on rank 2"),
        ("hs.reshard(x, mesh[::-1] if odd else mesh, [])", r"ranks \[2, 1, 0\] on rank 2"),
        (
            "hs.reshard(x, mesh, [], out=np.ones(1) if odd else None)",
            "rank 2 failed with ValueError: out has shape",
        ),
    ],
    ids=["dtype", "shape", "op", "layout", "mesh order", "out"],
)
def test_ranks_that_disagree(call, message):
    setup = (
        "mesh, odd = hs.create_mesh({'x': 3}), hs.get_rank() // 2\nx = hs.zeros((4, 4), mesh, [])"
    )
    fails(f"{setup}\n{call}", f"RankError: .*{message}")


def test_an_exception_on_one_rank():
    fails(
        f"1 / (hs.get_rank() - 1)\n{WAIT}",
        "rank 1 of 3 aborts the job: uncaught.*Traceback.*ZeroDivisionError",
    )


@pytest.mark.parametrize(
    ("failure", "message"), [("1 / 0", "ZeroDivisionError"), ("sys.exit('no input')", "no input")]
)
def test_a_failure_before_the_first_call(failure, message):
    text = f"from mpi4py import MPI\nif MPI.COMM_WORLD.rank == 1: {failure}\n{WAIT}"
    fails(text, message, 2, before=("-m", "mpi4py"))
    timeout = {"HPCSHARD_TIMEOUT": "1"}
    fails(text, f"{message}.*start-up waited HPCSHARD_TIMEOUT=1 s", 2, env=timeout)


def test_a_failure_before_mpi_starts_is_not_waited_for_in_silence():
    text = f"""
        hs.runtime.process.watchdog.PATIENCE = 0.1
        if os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK")) == "1": sys.exit(3)
        {WAIT}
    """
    by_watchdog = "has waited 0.1 s for the other ranks.*HPCSHARD_TIMEOUT=0.5 s"
    fails(text, f"{by_watchdog}|non-zero (exit code|status)", 2, env={"HPCSHARD_TIMEOUT": "0.5"})


def test_an_exit_after_a_second_attempt_to_start():
    text = f"""
        try:
            hs.init(device="cuda")
        except RuntimeError:
            hs.init(device="cpu")
            if hs.get_rank() == 0:
                {WAIT}
    """
    fails(text, "waits for rank 1, which has exited", 2, env={"CUDA_VISIBLE_DEVICES": ""})


def test_a_failing_exit_while_a_thread_lives():
    text = f"""
        threading.Thread(target=time.sleep, args=[60]).start()
        if hs.get_rank() == 1: sys.exit(3)
        {WAIT}
    """
    fails(text, "rank 1 of 2 aborts the job: it exited with status 3", 2)


def test_threads_may_finish_when_all_ranks_fail():
    text = """
        hs.runtime.shutdown._GRACE = 1
        hs.barrier()
        threading.Timer(1.5, os.write, [1, b"written"]).start()
        sys.exit(3)
    """
    status, output = launch(2, *code(text))
    assert status == 3 and output.count("written") == 2 and "aborts the job" not in output


def test_ranks_that_ask_to_be_resumed_wait_for_each_other():
    text = "hs.runtime.shutdown._GRACE = 0\ntime.sleep(hs.get_rank())\nsys.exit(75)"
    status, output = launch(2, *code(text))
    assert status == 75 and "aborts the job" not in output


def test_none_in_place_of_a_handle():
    text = """
        x = hs.zeros(4, hs.ProcessMesh([0, 1]), [])
        hs.reshard(None if hs.get_rank() == 2 else x, hs.ProcessMesh([1, 2]), [])
    """
    fails(text, "rank 2 of 3 aborts.*x is None; outside its mesh pass a handle")


def test_an_exception_in_a_thread():
    text = f"""
        if hs.get_rank() == 2:
            threading.Thread(target=lambda: {{}}["key"], name="loader").start()
            time.sleep(60)
        {WAIT}
    """
    fails(text, "rank 2 of 3 aborts the job: uncaught exception in thread loader.*KeyError")


@pytest.mark.parametrize(
    ("leave", "wait", "name"),
    [
        ("sys.exit()", WAIT, "all_reduce"),
        ("raise SystemExit(3)", "hs.save('never.h5', {}, async_op=True).wait()", "save"),
        ("from mpi4py import MPI; MPI.Finalize()", "hs.recv(np.ones(1), 1)", "recv"),
        ("pass", "t = hs.barrier(async_op=True)\n    while not t.is_completed(): pass", "barrier"),
    ],
)
def test_a_rank_that_exits_while_others_wait(leave, wait, name, tmp_path):
    text = f"if hs.get_rank() == 1:\n    {leave}\nelse:\n    {wait}"
    fails(text, f"{name} waits for rank 1, which has exited", cwd=tmp_path)


@pytest.mark.parametrize(
    ("before", "leave"), [((), "sys.exit(3)"), (("-m", "mpi4py"), "raise SystemExit(3)")]
)
def test_a_failing_exit_also_ends_ranks_that_wait_in_their_own_mpi_call(before, leave):
    text = f"comm = hs.create_mesh({{'x': -1}}).comm\nif comm.rank == 1: {leave}\ncomm.Barrier()"
    fails(text, "rank 1 of 3 aborts the job: it exited with status 3", before=before)


def test_a_killed_rank():
    text = f"if hs.get_rank() == 1: os.kill(os.getpid(), signal.SIGKILL)\n{WAIT}"
    fails(text, r"(?i)(rank 1|PID \d+).*(signal 9|killed)")  # the launcher's own words


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ("time.sleep(60)", "all_reduce has waited HPCSHARD_TIMEOUT=1 s for rank 1"),
        ("hs.barrier(hs.ProcessMesh([0, 1]))", "has waited HPCSHARD_TIMEOUT=1 s for rank"),
    ],
    ids=["skipped", "another group"],
)
def test_ranks_that_never_meet(others, message):
    text = f"from mpi4py import MPI\nif hs.get_rank() == 1: {others}\n{WAIT}"
    fails(text, message, env={"HPCSHARD_TIMEOUT": "1"})


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_failed_async_save_that_nobody_waits_for(ranks, tmp_path):
    text = "hs.save('missing/a.h5', {}, async_op=True)"
    fails(text, "never waited for.*does not exist", ranks, cwd=tmp_path)


@pytest.mark.parametrize(("ranks", "asks"), [(None, "False"), (2, "hs.get_rank() == 0")])
def test_a_failed_task_that_some_rank_never_asks_about(ranks, asks):
    text = f"""
        task = hs.all_reduce(np.ones(3), "median", async_op=True)
        try:
            {asks} and task.wait()
        except ValueError:
            pass
    """
    fails(text, "all_reduce failed, and was never waited for.*median", ranks)


def test_failures_that_were_seen_leave_the_job_its_success():
    text = """
        for ask in hs.Task.wait, hs.Task.is_completed:
            task = hs.all_reduce(np.ones(3 + hs.get_rank()), async_op=True)
            try:
                while not ask(task):
                    pass
            except hs.RankError:
                print("seen")
    """
    assert succeed(2, *code(text)).count("seen") == 4


def test_the_wrong_launcher():
    fails(
        "hs.init()",
        r"srun started 4 processes.*the MPI library, \w.*sees a job of 1 rank",
        None,
        env={"SLURM_STEP_NUM_TASKS": "4"},
    )
    succeed(None, *code("hs.init()"), env={"SLURM_NTASKS": "4"})


@pytest.mark.peer
def test_torchrun_is_the_wrong_launcher(tmp_path):
    # It meets through a file, since its TCP store would listen on every interface.
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"
    store = "--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path}/s"
    program = "--no-python", sys.executable, *code("hs.init()")
    no_server = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    status, output = launch(None, *torchrun, *store, *program, env=no_server)
    assert status and re.search("torchrun started 2 processes.*mpiexec -n 2", output), output


def test_separate_jobs_under_torchrun_on_request():
    text = "from mpi4py import MPI\nhs.init(MPI.COMM_SELF)"
    succeed(None, *code(text), env={"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "2"})


def test_ranks_may_finish_at_different_times_and_leave_tasks_unwaited(tmp_path):
    text = """
        rank, array = hs.get_rank(), np.ones(500_000)
        hs.save("a.h5", {"x": hs.zeros(9, hs.ProcessMesh(range(3)), [hs.Shard(0)])}, async_op=True)
        try:
            sys.exit(1)
        except SystemExit:
            pass
        if rank == 0:
            hs.send(array * 2, 1, async_op=True)
        elif rank == 1:
            time.sleep(4)
            hs.recv(array, 0)
            print("received", array.min())
    """
    assert succeed(3, *code(text), cwd=tmp_path) == "received 2.0\n"
    assert (tmp_path / "a.h5").exists()


@pytest.mark.parametrize("pause", [0, 0.05])
def test_an_async_save_commits_while_python_exits(tmp_path, pause):
    text = f"""
        mesh = hs.create_mesh({{"x": -1}})
        x = hs.fromfunction(lambda i, j: i + j, mesh, [hs.Shard(1)], (4000, 4001))
        hs.save("a.h5", {{"x": x}}, async_op=True)
        time.sleep({pause})
    """
    succeed(3, *code(text), cwd=tmp_path)
    with h5py.File(tmp_path / "a.h5") as file:
        assert (file["x"][()] == np.add.outer(range(4000), range(4001))).all()


@pytest.mark.parametrize("ending", ["pass", "MPI.Finalize()"])
def test_a_job_may_end_while_the_thread_advances_a_task(ending):
    text = f"""
        from mpi4py import MPI
        array = np.ones(4_000_000)
        time.sleep(0.2 * hs.get_rank())
        task = hs.all_reduce(array, async_op=True)
        if hs.get_rank():
            task.wait()
            print(array.min())
        {ending}
    """
    assert succeed(2, *code(text)) == "2.0\n"


def test_without_the_check():
    text = """
        mesh = hs.create_mesh({"x": -1})
        x = hs.shard_tensor(np.eye(5) if hs.get_rank() == 0 else None, mesh, [hs.Shard(0)], src=0)
        assert (hs.unshard_dtensor(x) == np.eye(5)).all()
        alone = hs.dtensor_from_local(None if hs.get_rank() else np.eye(2), mesh[0], [])
        assert (hs.reshard(alone, mesh, []).local == np.eye(2)).all()
        array = np.ones(2, "int64" if hs.get_rank() else "uint64")
        hs.all_reduce(array)  # a mistake that now goes unnoticed
        assert array.tolist() == [2, 2]
        hs.recv(array, 0) if hs.get_rank() else hs.send(np.arange(2), 1)
        assert array[0] == 2 - 2 * hs.get_rank()
    """
    succeed(2, *code(text), env={"HPCSHARD_CHECK": "0", "HPCSHARD_SHARED_MEMORY": "0"})


def test_it_runs_on_a_communicator_of_the_users():
    text = """
        from mpi4py import MPI
        half = MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank % 2, -MPI.COMM_WORLD.rank)
        hs.init(half)
        array = np.array(MPI.COMM_WORLD.rank)
        hs.broadcast(array, 0)
        assert (hs.get_rank(), hs.get_world_size()) == (half.rank, 2)
        assert array == 2 + MPI.COMM_WORLD.rank % 2
    """
    succeed(4, *code(text))


def test_32_ranks(tmp_path):
    """Named meshes as Paddle has them, and the paths that only large groups take."""
    cases = json.loads((DATA / "paddle_meshes.json").read_text())["cases"]
    text = f"""
        from mpi4py import MPI
        mesh, rank = hs.create_mesh([("dp", 2), ("pp", 4), ("mp", 4)]), hs.get_rank()
        stage = hs.get_mesh().get_mesh_with_dim("pp")[0]
        assert (stage.shape, stage.dim_names) == ([2, 4], ["dp", "mp"])
        assert stage.process_ids == [0, 1, 2, 3, 16, 17, 18, 19]
        assert mesh["dp"].comm.Compare(mesh.comm.Sub([True, False, False])) == MPI.CONGRUENT
        assert mesh["pp"].process_ids == [rank // 16 * 16 + 4 * k + rank % 4 for k in range(4)]
        for case in {[case for case in cases if "rank" in case]}:
            if case["rank"] == rank:
                try:
                    found = hs.ProcessMesh(case["ids"], case["dim_names"])
                    method = case["op"].replace("getitem", "__getitem__")
                    found = getattr(found, method)(*case["args"])
                except ValueError:
                    assert case["expect"] == "error"
                else:
                    assert {{key: getattr(found, key) for key in case["expect"]}} == case["expect"]

        for length in (3, 600_000):
            array = np.full(length, rank, "float32")
            hs.all_reduce(array, "avg")
            assert (array == 15.5).all()
        ranks = np.empty(32, int)
        hs.all_gather_into_tensor(ranks, np.array([rank]))
        assert ranks.tolist() == list(range(32))
        try:
            hs.all_reduce(np.ones(1 + (rank == 13)))
        except hs.RankError as error:
            assert "(1,) on ranks 0-12, 14-31, (2,) on rank 13" in str(error)
        else:
            raise AssertionError
        whole = np.arange(77.0).reshape(7, 11)
        hs.save("a.h5", [hs.shard_tensor(whole, mesh, [hs.Partial(), hs.Shard(1), hs.Shard(0)])])
        assert (hs.load("a.h5", mesh, [])[0].local == whole).all()
    """
    succeed(32, *code(text), cwd=tmp_path, seconds=280)


def test_what_an_exited_rank_has_printed_outlives_another_ranks_abort():
    text = f"hs.barrier()\n{WAIT} if hs.get_rank() else print('the cause')"
    status, output = launch(2, "-m", "mpi4py", *code(text), env={"PYTHONUNBUFFERED": None})
    assert status and "which has exited" in output and "the cause\n" in output, output

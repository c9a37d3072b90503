"""Workers of every start method are no ranks, and outlive the job's stop signals."""

import os
import signal
import time

import pytest
from launching import code, finish, launch, start, succeed

METHODS = "fork", "spawn", "forkserver"
HELPERS = f"""
import multiprocessing, subprocess
METHODS = {METHODS}

def signal_job(number):
    signal_from_outside(number, -os.getpid())  # a launched process leads a group of its own

def signal_from_outside(number, pid):
    subprocess.run(["sh", "-c", f"trap '' {{number:d}}; kill -{{number:d}} {{pid}}"], check=True)
"""


def script(folder, text):
    """Write a program to a file, which is where spawned workers look for their functions."""
    path = folder / "program.py"
    path.write_text(HELPERS + code(text)[1])
    return path


def test_a_worker_is_no_rank(tmp_path):
    text = """
        from mpi4py import MPI
        hs.init(MPI.COMM_WORLD.Split(0, -MPI.COMM_WORLD.rank) if __name__ == "__main__" else None)
        AT_IMPORT = hs.get_rank()
        mesh = hs.ProcessMesh([1, 0])

        def facts():
            places = hs.get_rank(), hs.get_rank(mesh), hs.get_local_rank(), mesh.coordinate()
            return AT_IMPORT, places, hs.get_world_size(), hs.get_world_size(mesh[0])

        def work(method, x):
            assert MPI.Is_initialized() == (method == "fork")
            assert hs.zeros(4, mesh, [hs.Shard(0)]).local.shape == (2,)
            for call in [
                "hs.all_reduce(x)",
                "hs.barrier(async_op=True)",
                "hs.send(x, 1 - hs.get_rank())",
                "hs.create_mesh({'x': -1})",
                "hs.unshard_dtensor(hs.zeros(4, mesh, [hs.Shard(0)]))",
                "hs.save('child.h5', {})",
                "hs.load('child.h5')",
            ]:
                try:
                    eval(call)
                except RuntimeError as error:
                    assert "of a rank cannot make communicating calls" in str(error), call
                else:
                    raise AssertionError(call)
            assert not {"HPCSHARD_PARENT", "MPI4PY_RC_INITIALIZE"} & set(os.environ)
            return facts()

        if __name__ == "__main__":
            for method in METHODS:
                with multiprocessing.get_context(method).Pool(1) as pool:
                    assert pool.apply(work, (method, np.ones(2))) == facts(), method
            hs.barrier()
    """
    assert succeed(2, script(tmp_path, text), cwd=tmp_path) == ""


def test_a_worker_from_before_the_start_has_the_launchers_rank(tmp_path):
    text = """
        def facts():
            return hs.get_rank(), hs.get_world_size(), hs.get_local_rank()

        def work():
            return facts(), "mpi4py.MPI" in sys.modules

        if __name__ == "__main__":
            found = []
            for method in METHODS:
                with multiprocessing.get_context(method).Pool(1) as pool:
                    found.append(pool.apply(work))
            assert found == [(facts(), False)] * 3
    """
    succeed(2, script(tmp_path, text))


@pytest.mark.parametrize("ranks", [None, 1])
def test_the_worker_of_a_lone_process_may_use_files(tmp_path, ranks):
    text = """
        def work():
            assert hs.get_world_size() == 1 and "mpi4py.MPI" not in sys.modules
            sys.exit(int(hs.load("a.h5")["x"].sum()))

        if __name__ == "__main__":
            hs.save("a.h5", {"x": np.arange(3)})
            worker = multiprocessing.get_context("spawn").Process(target=work)
            worker.start()
            worker.join()
            assert worker.exitcode == 3
    """
    succeed(ranks, script(tmp_path, text), cwd=tmp_path)


def test_a_program_that_a_rank_or_a_worker_runs_is_a_job_of_its_own(tmp_path):
    text = """
        def run():
            env = {name: value for name, value in os.environ.items() if name in BEFORE}
            program = "import hpcshard as hs; hs.barrier(); print(hs.get_world_size())"
            assert subprocess.check_output([sys.executable, "-c", program], env=env) == b"1\\n"
            sleeper = subprocess.Popen(["sleep", "50"])
            sleeper.terminate()
            assert sleeper.wait() == -signal.SIGTERM

        BEFORE = "PATH", "PYTHONPATH", "HPCSHARD_DEVICE", "HPCSHARD_PARENT", "MPI4PY_RC_INITIALIZE"
        if __name__ == "__main__":
            manager = hs.CheckpointManager(".")
            if hs.get_rank():
                run()
            else:
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    pool.apply(run)
    """
    succeed(2, script(tmp_path, text), cwd=tmp_path)


def test_workers_outlive_the_stop_signals_and_their_parent_ends_them(tmp_path):
    text = """
        def echo(pipe):
            while True:
                pipe.send(pipe.recv())

        def begin(method):
            context = multiprocessing.get_context(method)
            ours, theirs = context.Pipe()
            worker = context.Process(target=echo, args=[theirs], daemon=True)
            worker.start()
            theirs.close()
            return worker, ours

        def answers(pipe):
            pipe.send(1)
            return pipe.recv()

        if __name__ == "__main__":
            hs.init()
            workers = [begin(method) for method in METHODS]
            manager = hs.CheckpointManager(".")
            workers += [begin(method) for method in METHODS]
            for _ in "while they start", "while they run":
                signal_job(signal.SIGTERM)
                signal_job(signal.SIGUSR1)
                time.sleep(0.2)
                assert all(answers(pipe) for _, pipe in workers)
            assert manager.should_stop()
            for worker, _ in workers[:3]:
                worker.terminate()
                worker.join()
                assert worker.exitcode == -signal.SIGTERM

            manager.close()
            worker, pipe = workers[3]
            signal_from_outside(signal.SIGTERM, worker.pid)
            worker.join()
            assert worker.exitcode == -signal.SIGTERM
            sys.exit(75)  # which ends the last two
    """
    assert launch(None, script(tmp_path, text), cwd=tmp_path) == (75, "")


def test_terminate_ends_any_worker_and_respects_its_handler(tmp_path):
    text = """
        def work(statement, ready):
            setup, wait = statement.split("; ")
            exec(setup)
            ready.set()
            exec(wait)

        endings = {
            "pass; sum(range(10**15))": (-signal.SIGTERM, -signal.SIGKILL),  # it holds the GIL
            "signal.signal(15, signal.SIG_IGN); time.sleep(99)": [-signal.SIGKILL],
            "signal.signal(15, lambda *_: sys.exit(time.sleep(2.5) or 4)); time.sleep(99)": [4],
        }
        manager = hs.CheckpointManager(".")
        context, workers = multiprocessing.get_context("fork"), []
        for statement in endings:
            workers.append(context.Process(target=work, args=(statement, ready := context.Event())))
            workers[-1].start()
            ready.wait()
        for worker in workers:
            worker.terminate()
        for worker, expected in zip(workers, endings.values()):
            worker.join()
            assert worker.exitcode in expected, worker.exitcode
    """
    succeed(None, script(tmp_path, text), cwd=tmp_path)


def test_a_worker_that_was_spared_ends_with_its_rank(tmp_path):
    """The job's output stays open, and the launch does not return, as long as the worker lives."""
    text = """
        manager = hs.CheckpointManager(".", signals=[signal.SIGUSR2])
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[50])
        worker.start()
        signal_job(signal.SIGUSR2)
        worker.join(0.5)
        assert worker.is_alive() and manager.should_stop()
        os._exit(75)
    """
    job = start(None, script(tmp_path, text), cwd=tmp_path)
    assert job.wait(30) == 75
    assert finish(job, 10) == (75, "")


@pytest.mark.peer
def test_data_loaders_outlive_the_stop_signals(tmp_path):
    text = """
        from torch.utils.data import DataLoader

        def ignore(_):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)

        if __name__ == "__main__":
            manager = hs.CheckpointManager(".")
            options = [{"multiprocessing_context": method} for method in METHODS]
            options += [{"worker_init_fn": ignore}, {"persistent_workers": True}]
            loaders = [iter(DataLoader(range(99), num_workers=1, **more)) for more in options]
            for step, batches in enumerate(zip(*loaders)):
                assert batches == (step,) * 5
                if step == 1:
                    signal_job(signal.SIGUSR1)
                    signal_job(signal.SIGTERM)
                    time.sleep(0.3)
                if step == 9 and manager.should_stop():
                    manager.save(step, {})
                    sys.exit(75)
    """
    assert launch(None, script(tmp_path, text), cwd=tmp_path) == (75, "")
    assert (tmp_path / "step-000000009.h5").exists()


def test_the_managers_clock_stands_still_only_while_the_job_is_stopped(tmp_path):
    text = """
        import ctypes
        manager = hs.CheckpointManager(".", time_limit=4)
        assert not manager.should_stop()
        print("running", flush=True)
        while not os.path.exists("resumed"):
            assert not manager.should_stop()
        assert not manager.should_stop()
        ctypes.PyDLL(None).sleep(2)  # a step that holds the GIL is a step all the same
        assert manager.should_stop()
    """
    job = start(None, *code(text), cwd=tmp_path)
    assert job.stdout.readline() == "running\n"
    os.kill(job.pid, signal.SIGSTOP)
    time.sleep(3)
    (tmp_path / "resumed").touch()
    os.kill(job.pid, signal.SIGCONT)
    assert finish(job) == (0, "")

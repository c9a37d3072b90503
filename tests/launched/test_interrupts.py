"""After Ctrl-C a job can still save, whatever call a rank was waiting in."""

import h5py
import pytest
from launching import code, launch, succeed


@pytest.mark.parametrize("others", ["skip the calls", "make the calls"])
def test_a_save_after_an_interrupt_while_one_rank_waited(tmp_path, others):
    text = f"""
        mesh, rank = hs.create_mesh({{"x": -1}}), hs.get_rank()
        x = hs.shard_tensor(np.arange(9.0), mesh, [hs.Shard(0)])
        calls = [
            lambda: hs.all_reduce(np.ones(3)),
            lambda: hs.all_reduce(np.ones(1 << 20)),
            lambda: hs.create_mesh({{"x": -1}}),
            lambda: x @ x,
            lambda: hs.save("never.h5", [x]),
        ][: 5 if {others!r} == "skip the calls" else 2]
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for number, call in enumerate(calls):
            try:
                if rank == 0:
                    signal.setitimer(signal.ITIMER_REAL, 0.3)
                    call()
                while not os.path.exists(f"interrupted-{{number}}"):
                    time.sleep(0.01)
                if {others!r} == "make the calls":
                    call()
            except KeyboardInterrupt:
                open(f"interrupted-{{number}}", "w").close()
            hs.save("state.h5", {{"x": x + number}}, async_op=number == 1).wait()
        print(number) if rank == 0 else None
    """
    last = int(succeed(3, *code(text), cwd=tmp_path))
    with h5py.File(tmp_path / "state.h5") as file:
        assert file["x"][()].tolist() == list(range(last, last + 9))
    assert not (tmp_path / "never.h5").exists()


@pytest.mark.parametrize("nodes", ["1", "2"])
def test_a_save_after_ctrl_c_at_any_moment_of_any_call(tmp_path, nodes):
    text = """
        import itertools, random
        from mpi4py import MPI
        mesh, rng = hs.create_mesh({"x": -1}), random.Random(hs.get_rank())
        x = hs.random((96, 64), mesh, [hs.Shard(0)], seed=0, dtype="float64")
        large = hs.zeros((1500, 1500), mesh, [hs.Shard(0)])
        series, fft, times = hs.Series("series"), hs.plan_fft(x.layout, x.dtype), itertools.count()
        hs.save("state.h5", {"x": x})
        fft.forward(x)
        calls = [
            lambda: hs.save("state.h5", {"x": x}),
            lambda: hs.save("state.h5", {"x": x}, async_op=True),
            lambda: hs.load("state.h5"),
            lambda: series.append(next(times), {"x": x}),
            lambda: hs.reshard(large, mesh, [hs.Shard(1)]),
            lambda: hs.all_reduce(np.ones(3)),
            lambda: hs.all_reduce(np.ones(3), async_op=True).wait(),
            lambda: fft.forward(x),
            lambda: x.T @ x,
            lambda: hs.exchange_halo(x, 1),
            lambda: hs.migrate(np.ones(2), [0, 1]),
        ]
        for trial, call in enumerate(calls * 4):
            times = itertools.count(MPI.COMM_WORLD.allreduce(next(times), MPI.MAX))
            try:
                delay = 0.02 + rng.random() * 0.02
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
                while True:
                    call()
            except KeyboardInterrupt:
                hs.save("emergency.h5", {"x": x, "trial": trial})
            saved = hs.load("emergency.h5")
            assert saved["trial"] == trial and (saved["x"].local == x.local).all()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    """
    succeed(2, *code(text), cwd=tmp_path, env={"MPIR_CVAR_NUM_CLIQUES": nodes})


def test_a_second_ctrl_c_within_one_call_ends_the_job(tmp_path):
    text = """
        hs.barrier()
        def interrupted(descriptor):
            for _ in range(2 * hs.get_rank()):
                signal.raise_signal(signal.SIGINT)
        os.fsync = os.fdatasync = interrupted
        hs.save("state.h5", {"x": hs.zeros(1 << 22, hs.create_mesh({"x": -1}), [hs.Shard(0)])})
    """
    status, output = launch(2, *code(text), cwd=tmp_path)
    assert status and "interrupted twice within one call" in output, output


def test_an_interrupted_call_that_nobody_matches_does_not_fail_the_job():
    text = """
        hs.barrier()
        if hs.get_rank() == 0:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                hs.barrier(hs.ProcessMesh([0, 1]))
            except KeyboardInterrupt:
                print("interrupted")
    """
    assert succeed(3, *code(text)) == "interrupted\n"


def test_a_background_save_that_the_others_skipped_does_not_fail_the_job(tmp_path):
    text = """
        hs.save("first.h5", [0], async_op=True).wait()
        try:
            if hs.get_rank() == 0:
                hs.save("never.h5", [1], async_op=True)
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            hs.save("emergency.h5", [2])
    """
    succeed(2, *code(text), cwd=tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["emergency.h5", "first.h5"]

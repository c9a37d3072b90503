"""Saves and managers in processes that fork, exit or are killed."""

import os
import signal

import h5py
import pytest
from launching import code, finish, start, succeed


@pytest.mark.parametrize("ranks", [None, 2])
def test_async_saves_from_exit_handlers(tmp_path, ranks):
    text = """
        import atexit
        atexit.register(lambda: hs.save("after.h5", {"x": x}, async_op=True))
        x = hs.fromfunction(lambda i: i, hs.create_mesh({"x": -1}), [hs.Shard(0)], (500_000,))
        hs.save("first.h5", {})
        atexit.register(hs.save, "before.h5", {"x": x}, async_op=True)
        if hs.get_rank() == 0:
            atexit.register(hs.save, "mixed.h5", {"x": x}, async_op=True)
        else:
            hs.save("mixed.h5", {"x": x}, async_op=True)
    """
    assert succeed(ranks, *code(text), cwd=tmp_path) == ""
    for name in ("after.h5", "before.h5", "mixed.h5"):
        with h5py.File(tmp_path / name) as file:
            assert file["x"][()].tolist() == list(range(500_000))


def test_forked_children_have_neither_the_signals_nor_the_saves(tmp_path):
    text = """
        import multiprocessing
        manager, context = hs.CheckpointManager("."), multiprocessing.get_context("fork")
        for _ in range(5):
            with context.Pool(2) as pool:
                assert pool.map(abs, [-1]) == [1]
            child = context.Process(target=time.sleep, args=(50,))
            child.start()
            child.terminate()
            child.join()
            assert child.exitcode == -signal.SIGTERM

        def in_child():
            manager.close()
            assert hs.read_metadata(manager.path(1)) == {}
            try:
                task.wait()
            except RuntimeError as error:
                print(error, flush=True)

        from mpi4py import MPI
        manager.save(1, {})
        if hs.get_rank() == 0:  # the save stays under way until the child has ended
            task = manager.save(2, {}, async_op=True)
            child = context.Process(target=in_child)
            child.start()
            child.join()
            assert child.exitcode == 0
        MPI.COMM_WORLD.Barrier()
        if hs.get_rank() == 1:
            manager.save(2, {}, async_op=True)
        assert not manager.should_stop()
        signal.raise_signal(signal.SIGTERM)
        assert manager.should_stop()
    """
    assert "forked child cannot wait" in succeed(2, *code(text), cwd=tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["step-000000001.h5", "step-000000002.h5"]


def test_a_child_that_leaves_a_save_spares_its_hidden_file(tmp_path):
    text = """
        class Fork:  # the progress bar is first drawn when the file has been created
            def write(self, text):
                if self.first:
                    self.first = False
                    if not os.fork():
                        raise KeyboardInterrupt
                    os.wait()
        sys.stderr, Fork.first, Fork.flush = Fork(), True, lambda self: None
        try:
            hs.save("a.h5", {"x": np.ones(9)}, progress=True)
        except KeyboardInterrupt:
            os._exit(0)
    """
    succeed(None, *code(text), cwd=tmp_path)
    assert os.listdir(tmp_path) == ["a.h5"]


def test_a_save_removes_the_leftovers_of_killed_saves_and_no_others(tmp_path):
    # The progress bar is first drawn when the file has been created, and stops the writer there.
    stopping = """
        class Stop:
            def write(self, text):
                print("writing", flush=True)
                signal.pause()
        sys.stderr = Stop()
        hs.save("a.h5", {"x": np.ones(9)}, progress=True)
    """
    jobs = [start(None, *code(stopping), cwd=tmp_path)]
    try:
        assert jobs[0].stdout.readline() == "writing\n"
        (live,) = os.listdir(tmp_path)
        jobs.append(start(None, *code(stopping), cwd=tmp_path))
        assert jobs[1].stdout.readline() == "writing\n"
        jobs[1].kill()
        jobs[1].wait()
        others = [".a.h5.notes.tmp", ".b.h5.0123456789ab.tmp"]
        for name in others:
            (tmp_path / name).touch()
        assert len(os.listdir(tmp_path)) == 4
        succeed(None, *code("hs.save('a.h5', {})"), cwd=tmp_path)
        assert set(os.listdir(tmp_path)) == {"a.h5", live, *others}
    finally:
        for job in jobs:
            job.kill()
            assert finish(job)[0] == -signal.SIGKILL

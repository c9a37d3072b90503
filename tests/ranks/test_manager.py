import os
import signal
import time

import numpy as np
import pytest
from job import LAST, RANK, S0, WORLD, check_tensor, line

import hpcshard as hs

pytestmark = pytest.mark.once


def state(step):
    return {"x": hs.shard_tensor(np.arange(5) + step, line(), [S0]), "step": step}


def listing(folder):
    WORLD.Barrier()
    names = sorted(os.listdir(folder))
    WORLD.Barrier()
    return names


@pytest.mark.parametrize("async_op", [False, True])
def test_it_keeps_the_newest_and_tidies_up(shared, async_op):
    manager = hs.CheckpointManager(folder := shared / "new" / "run", keep=2, signals=())
    assert (manager.restore(), manager.latest_step()) == (None, None)
    manager.save(0, state(0))
    for name in (".step-000000001.h5.0123456789ab.tmp", "notes.tmp", "step-x.h5"):
        (folder / name).touch()
    WORLD.Barrier()
    for step in (9, 10, 100):
        manager.save(step, state(step), async_op=async_op)
    manager.wait()
    assert listing(folder) == [
        "notes.tmp",
        manager.path(10).name,
        manager.path(100).name,
        "step-x.h5",
    ]
    assert manager.latest_step() == 100
    check_tensor(manager.restore(line())["x"], np.arange(5) + 100)
    assert manager.restore(step=10, into=state(0))["step"] == 10
    with pytest.raises(hs.CheckpointError, match="no such file"):
        manager.restore(step=9)


def test_it_falls_back_from_a_damaged_file_and_never_counts_that_as_kept(shared):
    manager = hs.CheckpointManager(shared, keep=2, signals=())
    for step in (1, 2):
        manager.save(step, state(step))
    if RANK == 0:
        os.truncate(manager.path(2), 900)
    with pytest.warns(UserWarning, match="truncated.*falling back to step 1"):
        check_tensor(manager.restore(into=state(0))["x"], np.arange(5) + 1)
    assert manager.latest_step() == 1
    manager.save(3, state(3))
    assert manager.path(1).name in listing(shared)
    if RANK == 0:
        for step in (1, 3):
            os.truncate(manager.path(step), 900)
    with pytest.warns(UserWarning), pytest.raises(hs.CheckpointError):
        manager.restore()


def test_after_going_back_the_abandoned_run_is_set_aside(shared):
    manager = hs.CheckpointManager(shared, signals=())
    for step in (10, 20):
        manager.save(step, state(step))
    manager.restore(step=10)
    manager.save(11, state(11))
    assert manager.restore()["step"] == 11
    assert f"{manager.path(20).name}.superseded" in listing(shared)


def test_a_failed_save_removes_nothing_and_is_not_overlooked(shared):
    manager = hs.CheckpointManager(shared, keep=1, signals=())
    manager.save(1, state(1))
    manager.save(2, {"bad": object()}, async_op=True)
    with pytest.raises(TypeError, match="'bad'"):
        manager.save(3, state(3))
    assert listing(shared) == [manager.path(1).name]


@pytest.mark.parametrize("async_op", [False, True])
def test_going_back_outlasts_a_failed_save(shared, async_op):
    manager = hs.CheckpointManager(shared, signals=())
    for step in (10, 20, 30):
        manager.save(step, state(step))
    manager.restore(step=10)
    with pytest.raises(TypeError, match="'bad'"):
        manager.save(11, {"bad": object()}, async_op=async_op).wait()
    manager.save(12, state(12))
    assert manager.restore()["step"] == 12


def test_a_damaged_step_stays_so_if_saving_it_again_fails(shared):
    manager = hs.CheckpointManager(shared, keep=2, signals=())
    for step in (1, 2):
        manager.save(step, state(step))
    if RANK == 0:
        os.truncate(manager.path(2), 900)
    with pytest.warns(UserWarning, match="falling back"):
        manager.restore()
    manager.save(2, {"bad": object()}, async_op=True)
    with pytest.raises(TypeError, match="'bad'"):
        manager.wait()
    assert manager.latest_step() == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("async_op", [False, True])
def test_a_new_run_beside_an_old_one_is_warned_once(shared, async_op):
    hs.CheckpointManager(shared, signals=()).save(200, state(200))
    manager = hs.CheckpointManager(shared, signals=())
    with pytest.warns(UserWarning, match="saving step 3, but .* later step 200") as caught:
        manager.save(3, state(3), async_op=async_op)
    assert caught[0].filename == __file__
    manager.save(4, state(4))
    assert listing(shared) == [manager.path(step).name for step in (3, 4, 200)]


def test_a_signal_to_one_rank_stops_all_at_the_same_step(shared):
    manager = hs.CheckpointManager(shared, signals=[signal.SIGUSR2])
    for step in range(10):
        if (step, RANK) == (4, LAST):
            os.kill(os.getpid(), signal.SIGUSR2)
        if manager.should_stop():
            break
        assert manager.stop_reason is None
    manager.close()
    assert step == 4 and manager.should_stop()
    assert manager.stop_reason == "SIGUSR2"


def test_ranks_with_different_reasons_name_the_same(shared):
    with hs.CheckpointManager(shared, time_limit=0) as manager:
        signal.raise_signal(signal.SIGTERM if RANK == LAST else signal.SIGUSR1)
        assert manager.should_stop()
    assert manager.stop_reason == "SIGTERM"


@pytest.mark.parametrize("order", [(0, 1), (1, 0, 1)])
def test_closing_in_any_order_gives_the_signals_back(shared, order):
    before = signal.getsignal(signal.SIGTERM)
    managers = [hs.CheckpointManager(shared), hs.CheckpointManager(shared)]
    managers[order[0]].close()
    signal.raise_signal(signal.SIGTERM)
    assert managers[order[1]].should_stop()
    for which in order[1:]:
        managers[which].close()
    assert signal.getsignal(signal.SIGTERM) == before


def test_closing_waits_for_the_last_save_and_raises_its_error(shared):
    before = signal.getsignal(signal.SIGTERM)
    with hs.CheckpointManager(shared) as manager:
        manager.save(1, state(1), async_op=True)
    assert manager.path(1).exists()
    with pytest.raises(TypeError, match="'bad'"), hs.CheckpointManager(shared) as manager:
        manager.save(2, {"bad": object()}, async_op=True)
    assert signal.getsignal(signal.SIGTERM) == before


def test_it_stops_while_there_is_time_for_another_step(shared):
    assert not hs.CheckpointManager(shared, signals=(), time_limit=3600).should_stop()
    manager = hs.CheckpointManager(shared, signals=(), time_limit=1.2 if RANK == LAST else None)
    manager.should_stop()
    time.sleep(0.45)
    assert manager.should_stop() and manager.stop_reason == "time"


def test_it_knows_slurms_limit(shared, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) - 1))
    assert hs.CheckpointManager(shared, signals=()).should_stop()

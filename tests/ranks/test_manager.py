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
        manager.wait()
    assert listing(shared) == [manager.path(1).name]
    manager.save(2, {"bad": object()}, async_op=True)
    with pytest.raises(TypeError, match="'bad'"):
        manager.save(3, state(3))
    assert listing(shared) == [manager.path(3).name]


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


def runs_in(folder):
    """Map each file's step and suffix to the run that wrote it."""
    return {name[5:].lstrip("0"): hs.load(folder / name)["run"] for name in listing(folder)}


def run(folder, name, steps, async_op=False):
    with hs.CheckpointManager(folder, keep=2, signals=()) as manager:
        for step in steps:
            manager.save(step, {"run": name, "step": step}, async_op=async_op)
    return manager


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("async_op", [False, True])
def test_a_new_run_sets_all_of_an_old_one_aside_for_good(shared, async_op):
    run(shared, "a", [2, 200])
    run(shared, "b", [5], async_op)
    assert hs.CheckpointManager(shared, signals=()).restore() == {"run": "b", "step": 5}
    run(shared, "c", [5, 100, 200], async_op)
    run(shared, "d", [200, 300, 400], async_op)
    assert runs_in(shared) == {
        "2.h5.superseded": "a",
        "200.h5.superseded": "a",
        "5.h5.superseded": "b",
        "100.h5.superseded": "c",
        "200.h5.superseded-2": "c",
        "300.h5": "d",
        "400.h5": "d",
    }


@pytest.mark.parametrize("step", [10, 20, 25, 40])
def test_no_step_that_was_passed_over_is_replaced_or_resumed(shared, step):
    for old in (10, 20, 30):
        hs.save(shared / f"step-{old:09d}.h5", {"run": "a"})
    manager = hs.CheckpointManager(shared, keep=2, signals=())
    manager.restore(step=10)
    manager.save(step, {"run": "b"})
    aside = {"20.h5.superseded": "a", "30.h5.superseded": "a"}
    assert runs_in(shared) == {"10.h5": "a", f"{step}.h5": "b", **aside}


def test_a_run_that_goes_back_by_itself_keeps_its_earlier_steps(shared):
    run(shared, "a", [10, 20, 20, 15])
    assert runs_in(shared) == {"10.h5": "a", "15.h5": "a", "20.h5.superseded": "a"}


def test_a_step_that_links_to_another_runs_file_never_replaces_that(shared):
    hs.save(shared / "base.h5", {"run": "a"})
    manager = hs.CheckpointManager(shared / "new", signals=())
    if RANK == 0:
        (shared / "new").mkdir()
        manager.path(0).symlink_to(shared / "base.h5")
    assert manager.restore() == {"run": "a"}
    manager.save(0, {"run": "b"})
    assert (manager.restore(), hs.load(shared / "base.h5")) == ({"run": "b"}, {"run": "a"})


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

"""What the manager keeps beside the newest steps, and when it asks for a save."""

import os
import signal
import time
from datetime import timedelta

import h5py
import numpy as np
import pytest
from job import LAST, RANK, S0, SIZE, WORLD, P, line, put, ranks

import hpcshard as hs

NAN, INF = float("nan"), float("inf")
once = pytest.mark.once


def manager_of(folder, keep=1, **options):
    return hs.CheckpointManager(folder, keep, signals=(), **options)


def save_all(manager, metrics, **options):
    for step, metric in metrics.items():
        manager.save(step, {"step": step, "w": np.full(3, step)}, metric=metric, **options)
    manager.wait()


def stored(folder):
    WORLD.Barrier()
    steps = sorted(int(path.stem[5:]) for path in folder.glob("step-*.h5"))
    WORLD.Barrier()
    return steps


def metric_in(path):
    with h5py.File(path, locking=False) as file:
        metric = file.attrs.get("metric")
    WORLD.Barrier()
    return metric


def on_one_rank(function, *args):
    WORLD.Barrier()
    if RANK == 0:
        function(*args)
    WORLD.Barrier()


def flip_a_bit_after(path, text):
    data = bytearray(path.read_bytes())
    data[data.index(text) + len(text)] ^= 1
    path.write_bytes(data)


@once
@pytest.mark.parametrize("async_op", [False, True])
def test_periodic_and_best_steps_outlast_restarts(shared, async_op):
    runs = [{1: 0.5, 2: NAN, 3: 0.1, 4: None, 5: 0.9}, {6: 0.3, 7: INF, 8: 0.7}, {9: 0.4, 11: NAN}]
    for metrics, expected in zip(runs, ([1, 3, 4, 5], [3, 4, 6, 8], [3, 4, 6, 8, 11]), strict=True):
        manager = manager_of(shared, keep_every=4, keep_best=2)
        manager.restore()
        save_all(manager, metrics, async_op=async_op)
        assert stored(shared) == expected
    state = {"step": 0, "w": np.zeros(3, int)}
    assert manager_of(shared).restore(step="best", into=state)["step"] == 3
    assert list(state) == list(hs.load(manager.path(3))) == ["step", "w"]
    assert list(hs.read_metadata(manager.path(3))) == ["w"] and metric_in(manager.path(3)) == 0.1


@once
@pytest.mark.parametrize(
    ("metrics", "best"),
    [
        ([NAN, INF, NAN], 1),
        ([NAN, NAN, None], 1),
        ([0, -INF, -1], 1),
        ([2, 2, 3], 1),
        ([0, 1, 1], 0),
    ],
)
def test_the_order_of_metrics(shared, metrics, best):
    save_all(manager := manager_of(shared, keep_best=1), dict(enumerate(metrics)))
    assert stored(shared) == [best, 2] and manager.restore(step="best")["step"] == best


@once
def test_there_may_be_no_best(shared):
    manager = manager_of(shared, keep_best=1)
    assert manager.restore(step="best") is None
    save_all(manager, {1: None, 2: None})
    assert stored(shared) == [2]
    with pytest.raises(hs.CheckpointError, match="none has a metric"):
        manager.restore(step="best")
    with pytest.raises(ValueError, match="an integer or 'best', not 'latest'"):
        manager.restore(step="latest")


@once
def test_a_step_that_is_saved_again_keeps_its_metric_unless_it_gets_another(shared):
    save_all(manager_of(shared, keep_best=1), {1: 0.5, 2: 0.1})
    (manager := manager_of(shared, keep_best=1)).restore()
    save_all(manager, {2: None, 3: 0.3})
    assert stored(shared) == [2, 3]
    save_all(manager, {3: 0.0, 4: 0.2})
    assert stored(shared) == [3, 4]
    save_all(manager_of(shared), {4: None})  # a new run
    assert metric_in(manager.path(4)) is None


@once
def test_steps_that_are_set_aside_are_not_the_best(shared):
    manager = manager_of(shared, keep=3, keep_best=1, keep_every=3)
    save_all(manager, {1: 0.5, 2: 0.2, 3: 0.1})
    manager.restore(step=1)
    save_all(manager, {4: 0.6, 5: 0.7, 7: 0.8, 8: 0.9})
    assert stored(shared) == [1, 5, 7, 8] and len(list(shared.glob("*.superseded"))) == 2
    assert manager.restore(step="best")["step"] == 1
    save_all(manager, {2: 0.9})
    assert stored(shared) == [1, 2]


@once
@pytest.mark.parametrize(
    "damage",
    [lambda path: os.truncate(path, 900), lambda path: flip_a_bit_after(path, b"metric\0")],
    ids=["truncated", "flipped"],
)
def test_a_step_whose_metric_cannot_be_read_stays_and_takes_no_place(shared, damage):
    manager = manager_of(shared, keep_best=1)
    save_all(manager, {1: 0.1, 2: 0.5})
    sound = manager.path(1).read_bytes()
    on_one_rank(damage, manager.path(1))
    save_all(manager, {3: 0.7, 4: 0.8})
    assert stored(shared) == [1, 2, 4]
    with pytest.warns(UserWarning, match="cannot read the metric of .*01.h5"):
        assert manager_of(shared).restore(step="best")["step"] == 2
    on_one_rank(manager.path(1).write_bytes, sound)
    save_all(manager, {5: 0.9})
    assert stored(shared) == [1, 5]


@once
def test_the_best_falls_back_to_the_next_best_which_then_stays(shared):
    manager = manager_of(shared, keep=3, keep_best=1)
    save_all(manager, {1: 0.1, 2: 0.9, 3: 0.5})
    on_one_rank(flip_a_bit_after, manager.path(1), b'"entries"')
    with pytest.warns(UserWarning, match="falling back to step 3"):
        assert manager.restore(step="best")["step"] == 3
    save_all(manager, {4: 0.8, 5: 0.8, 6: 0.8})
    assert stored(shared) == [1, 3, 4, 5, 6]


def test_a_metric_may_be_any_one_number(shared):
    half = hs.shard_tensor(np.array([0.5]), line(), [S0])
    metrics = [
        np.float32(0.5),
        np.array(0.5, ">f2"),
        np.array(0.5, "bfloat16")[()],
        put([[0.5]]),
        half,
        half.sum(),
        hs.shard_tensor(np.array(0.5), line(), [P]),
        hs.shard_tensor(np.array(0.5), hs.ProcessMesh([LAST]), []),
        0.5 if RANK == LAST else None,
    ]
    manager = manager_of(shared)
    for step, metric in enumerate(metrics):
        save_all(manager, {step: metric}, async_op=step % 2)
        assert metric_in(manager.path(step)) == 0.5, step


@once
def test_a_bad_metric_changes_nothing(shared):
    save_all(manager := manager_of(shared), {1: 1})
    for metric in ("0.5", np.str_("0.5"), [0.5], 1j, np.array(1j), np.ones(2), hs.zeros(2, line())):
        with pytest.raises((TypeError, ValueError), match="metric"):
            save_all(manager, {2: metric})
    assert stored(shared) == [1]


@once
@ranks(2)
@pytest.mark.parametrize("async_op", [False, True])
def test_metrics_that_differ_are_refused_but_do_not_cost_the_last_checkpoint(shared, async_op):
    manager = manager_of(shared, time_limit=0, group=hs.ProcessMesh(range(SIZE)[::-1]))
    save_all(manager, {1: -0.0 if RANK else 0})
    with pytest.raises(hs.RankError, match=r"disagree on metric: 0.0 on rank 0, 1.0 .*all_reduce"):
        save_all(manager, {2: RANK}, async_op=async_op)
    assert os.listdir(shared) == [manager.path(1).name] and manager.should_stop()
    with pytest.raises(hs.RankError, match="step 2 has been written all the same"):
        save_all(manager, {2: RANK}, async_op=async_op)
    assert stored(shared) == [1, 2] and metric_in(manager.path(2)) == LAST


@once
def test_a_save_is_due_on_all_ranks_once_the_interval_has_passed_on_any(shared):
    manager = manager_of(shared, interval=timedelta(seconds=0.7) if RANK == LAST else 3600)
    assert not manager.should_save()
    for restart in (
        lambda: manager.save(1, {}),
        lambda: manager.save(2, {}, async_op=True),
        manager.restore,
    ):
        time.sleep(0.7)
        assert manager.should_save() and manager.should_save() and not manager.should_stop()
        restart()
        assert not manager.should_save()


@once
@pytest.mark.parametrize("async_op", [False, True])
def test_a_failed_save_does_not_count(shared, async_op):
    manager = manager_of(shared, interval=0.2)
    time.sleep(0.2)
    with pytest.raises(TypeError, match="'bad'"):
        manager.save(1, {"bad": object()}, async_op=async_op).wait()
    assert manager.should_save()


@once
def test_a_save_is_due_when_the_job_is_to_stop(shared):
    with hs.CheckpointManager(shared) as manager:
        assert not manager.should_save()
        if RANK == LAST:
            signal.raise_signal(signal.SIGUSR1)
        assert manager.should_save() and manager.stop_reason == "SIGUSR1"
    assert manager_of(shared, time_limit=0).should_save()


@once
def test_asking_both_questions_does_not_make_steps_look_shorter(shared):
    manager = manager_of(shared, time_limit=1.4)  # enough for two more halves, but not for steps
    manager.should_stop()
    time.sleep(0.25)
    manager.should_save()
    time.sleep(0.25)
    assert manager.should_stop()


@once
@pytest.mark.parametrize(
    "options",
    [
        {"interval": "1h"},
        {"interval": -1},
        {"interval": NAN},
        {"keep_every": 0},
        {"keep_best": True},
    ],
)
def test_bad_settings(shared, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        manager_of(shared, **options)


@pytest.mark.peer
def test_a_metric_may_be_torchs(shared):
    import torch

    loss = (torch.ones(2, requires_grad=True) / 2).mean()
    save_all(manager := manager_of(shared, keep=None), {1: loss, 2: loss.bfloat16()})
    assert metric_in(manager.path(1)) == metric_in(manager.path(2)) == 0.5

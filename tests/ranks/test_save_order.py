"""Which asynchronous saves a call waits for: those of its files, and the oldest of too many."""

import os
import time

import numpy as np
import pytest
from job import LAST, RANK, WORLD, ranks

import hpcshard as hs
from hpcshard.checkpoint import taking, writing

pytestmark = pytest.mark.once

ALONE = hs.ProcessMesh([RANK])
INDEX = "m.safetensors.index.json"


def state(value):
    return {"a": np.full(3, value)}


def value_in(path):
    found = hs.load(path, ALONE, group=ALONE)["a"]
    return (found if isinstance(found, np.ndarray) else found.local).ravel()[0]


def manager(folder, group=None):
    return hs.CheckpointManager(folder, group=group, signals=())


SAVES = {
    "save": lambda folder: hs.save(folder / "all.h5", state(1), async_op=True),
    "model": lambda folder: hs.export(folder / INDEX, state(1), async_op=True),
    "append": lambda folder: hs.Series(folder).append(0, state(1), async_op=True),
    "manager": lambda folder: manager(folder).save(0, state(1), async_op=True),
}


@pytest.fixture
def slow_commits(monkeypatch):
    """Make the first commit late, so that a call which does not wait for it comes first."""
    replace, delays = os.replace, [0.1]

    def late(*paths):
        time.sleep(delays.pop() if delays else 0)
        replace(*paths)

    monkeypatch.setattr(os, "replace", late)


@ranks(2)
@pytest.mark.parametrize("kind", SAVES)
def test_calls_on_other_files_do_not_wait_for_a_save_that_others_start_later(shared, kind):
    hs.init()
    if RANK:
        WORLD.Barrier()
    task = SAVES[kind](shared)
    if not RANK:
        for name in ("mine.nc", "m_ema.safetensors"):
            hs.export(shared / name, state(2), group=ALONE)
            assert value_in(shared / name) == 2 and "a" in hs.read_metadata(shared / name)
        for value in range(3):
            hs.save(shared / "mine.h5", state(value), group=ALONE, async_op=True)
        assert hs.load_into(shared / "mine.h5", state(0), group=ALONE)["a"][0] == 2
        series = hs.Series(shared / "mine", group=ALONE)
        series.append(0, state(2))
        series.rewind(0)
        steps = manager(shared / "mine", ALONE)
        steps.save(4, state(2))
        assert (series.times, steps.latest_step(), steps.restore()["a"][0]) == ([0], 4, 2)
        WORLD.Barrier()
    task.wait()


@pytest.mark.parametrize(
    ("kind", "look"),
    [
        ("save", lambda folder: value_in(folder / "all.h5")),
        ("save", lambda folder: value_in(folder / "link")),
        ("save", lambda folder: value_in(folder / "here" / "." / "all.h5")),
        ("save", lambda folder: len(hs.read_metadata(folder / "all.h5"))),
        ("model", value_in),
        ("model", lambda folder: value_in(folder / "m-00001-of-00001.safetensors")),
        ("append", lambda folder: value_in(folder / "time-000000000.nc")),
        ("append", lambda folder: len(hs.Series(folder / "here").times)),
        ("manager", lambda folder: value_in(folder / "step-000000000.h5")),
        ("manager", lambda folder: manager(folder).latest_step() == 0),
        ("manager", lambda folder: manager(folder, ALONE).restore()["a"][0]),
    ],
)
def test_another_group_sees_the_files_of_an_earlier_save(shared, slow_commits, kind, look):
    if RANK == 0:
        (shared / "link").symlink_to("all.h5")
        (shared / "here").symlink_to(".")
    WORLD.Barrier()
    task = SAVES[kind](shared)
    assert look(shared) == 1
    task.wait()


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize(("kind", "name"), [("save", "all.h5"), ("model", "m.safetensors")])
def test_the_later_of_two_groups_saves_stays(shared, slow_commits, async_op, kind, name):
    task = SAVES[kind](shared)
    if RANK == LAST:
        hs.save(shared / name, state(2), group=ALONE, async_op=async_op).wait()
    task.wait()
    WORLD.Barrier()
    assert os.listdir(shared) == [name] and value_in(shared / name) == 2


@ranks(3)
def test_two_groups_saves_of_one_file_end_in_whatever_order_they_start(shared):
    groups = [None, hs.ProcessMesh([0, 1])][:: (-1) ** RANK]
    for task in [hs.save(shared / "a.h5", state(1), group=g, async_op=True) for g in groups]:
        task.wait()


@pytest.mark.parametrize("kind", ["save", "append"])
def test_a_third_save_waits_for_room_before_it_takes_its_snapshot(shared, monkeypatch, kind):
    fsync, snapshot, tasks, pending = os.fsync, taking.snapshot, [], []

    def counting(arrays):
        pending.append(sum(not task.is_completed() for task in tasks))
        return snapshot(arrays)

    monkeypatch.setattr(os, "fsync", lambda descriptor: (time.sleep(0.02), fsync(descriptor)))
    monkeypatch.setattr(taking, "snapshot", counting)
    monkeypatch.setattr(writing.BackgroundTask, "wait_until_writing", lambda self: None)
    series = hs.Series(shared)
    for step in range(5):
        if kind == "save":
            tasks.append(hs.save(shared / f"{step}.h5", state(step), async_op=True))
        else:
            tasks.append(series.append(step, state(step), async_op=True))
    tasks[-1].wait()
    assert max(pending) <= 1 and len(pending) == len(os.listdir(shared)) == 5

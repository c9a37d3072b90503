"""Saves that go wrong: every rank is told, and told once."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
from job import LAST, RANK, WORLD, line, ranks

import hpcshard as hs

pytestmark = pytest.mark.once

GOOD = {"step": 1}
MODES = pytest.mark.parametrize("async_op", [False, True])


def listing(folder):
    WORLD.Barrier()
    names = sorted(os.listdir(folder))
    WORLD.Barrier()
    return names


@MODES
@pytest.mark.parametrize(
    ("name", "state", "error", "message"),
    [
        ("a.h5", {"where": Path("x")}, TypeError, "'where'"),
        ("missing/a.h5", GOOD, hs.CheckpointError, "does not exist"),
    ],
)
def test_the_next_save_is_written_and_then_raises_a_failure_once(
    shared, async_op, name, state, error, message
):
    hs.save(shared / name, state, async_op=True)
    with pytest.raises(error, match=f"(?s){message}.*This save has been written"):
        hs.save(shared / "b.h5", GOOD, async_op=async_op)
    assert listing(shared) == ["b.h5"] and hs.load(shared / "b.h5") == GOOD
    hs.save(shared / "c.h5", GOOD, async_op=async_op).wait()
    assert listing(shared) == ["b.h5", "c.h5"]


@MODES
def test_a_save_that_fails_too_tells_of_both_failures(shared, async_op):
    hs.save(shared / "a.h5", {"old": object()}, async_op=True)
    with pytest.raises(TypeError, match="(?s)^'new'.*failed too: TypeError: 'old'"):
        hs.save(shared / "b.h5", {"new": object()}, async_op=async_op)
    hs.save(shared / "c.h5", GOOD)
    assert listing(shared) == ["c.h5"]


@MODES
def test_a_failure_that_one_rank_has_waited_for_is_not_raised_again(shared, async_op):
    task = hs.save(shared / "missing" / "a.h5", GOOD, async_op=True)
    if RANK == LAST:
        with pytest.raises(hs.CheckpointError):
            task.wait()
    for name in ("b.h5", "c.h5"):
        hs.save(shared / name, GOOD, async_op=async_op).wait()
    assert listing(shared) == ["b.h5", "c.h5"]


def test_polling_a_failed_save_raises_its_error_and_counts_as_told(shared):
    task = hs.save(shared / "missing" / "a.h5", GOOD, async_op=True)
    with pytest.raises(hs.CheckpointError, match="does not exist"):
        while not task.is_completed():
            pass
    hs.save(shared / "b.h5", GOOD)


@ranks(2)
def test_an_async_save_does_not_wait_for_the_others_to_start_theirs(shared):
    if RANK:
        WORLD.Barrier()
    task = hs.save(shared / "a.h5", GOOD, async_op=True)
    if not RANK:
        with pytest.raises(TimeoutError, match="save has not ended"):
            task.wait(0.01)
        WORLD.Barrier()
    task.wait(600)
    assert hs.load(shared / "a.h5") == GOOD


@ranks(2)
def test_ranks_that_differ_in_async_op_or_in_the_call(shared):
    manager = hs.CheckpointManager(shared, signals=())
    with pytest.raises(hs.RankError, match="disagree on async_op"):
        hs.save(shared / "a.h5", GOOD, async_op=RANK == LAST).wait()
    with pytest.raises(hs.RankError, match="disagree on async_op"):
        manager.save(1, GOOD, async_op=RANK != LAST).wait()
    with pytest.raises(hs.RankError, match="disagree on operation"):
        hs.barrier() if RANK else hs.save(shared / "a.h5", GOOD, async_op=True).wait()
    manager.save(2, GOOD)
    assert listing(shared) == [manager.path(2).name]


@ranks(2)
def test_starting_two_saves_needs_no_other_rank(shared):
    if RANK:
        WORLD.Barrier()
    tasks = [hs.save(shared / name, GOOD, async_op=True) for name in ("a.h5", "b.h5")]
    if not RANK:
        WORLD.Barrier()
    for task in tasks:
        task.wait()
    assert listing(shared) == ["a.h5", "b.h5"]


def told(call, good, bad, message):
    """Give the last rank bad arguments, and expect the reason on all."""
    with pytest.raises(hs.RankError, match=f"rank {LAST} failed with .*{message}"):
        call(**(good | bad if RANK == LAST else good))


def test_one_rank_may_make_a_manager_alone_and_is_told_of_a_bad_argument(shared):
    if RANK != LAST:
        return
    assert hs.CheckpointManager(shared, signals=()).latest_step() is None
    before = signal.getsignal(signal.SIGTERM)
    for bad, message in [
        ({"directory": None}, "path must be"),
        ({"directory": "s3://bucket/run"}, "is a URL"),
        ({"keep": 0}, "keep must be at least 1"),
        ({"signals": signal.SIGTERM}, "signals must be a list"),
        ({"signals": ["SIGTERM"]}, "each of signals must be an integer"),
        ({"signals": [signal.SIGTERM, signal.SIGKILL]}, "no signal that a process can catch"),
        ({"time_limit": -1}, "number of seconds"),
        ({"time_limit": "1:00:00"}, "number of seconds"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            hs.CheckpointManager(**{"directory": shared} | bad)
        assert signal.getsignal(signal.SIGTERM) == before


@ranks(2)
@MODES
def test_one_ranks_bad_argument_to_a_save(shared, async_op):
    manager = hs.CheckpointManager(shared, signals=())
    good = {"state": GOOD, "async_op": async_op}
    common = [
        ({"state": {"x": object()}}, "'x'"),
        ({"driver": "fast"}, "driver must be"),
        ({"progress": np.ones(2)}, "truth value"),
        ({"async_op": np.ones(2)}, "truth value"),
    ]
    for bad, message in [*common, ({"path": 3}, "path must be")]:
        told(lambda **given: hs.save(**given).wait(), good | {"path": shared / "a"}, bad, message)
    for bad, message in [
        *common,
        ({"step": -1}, "step must be at least 0"),
        ({"step": 1.0}, "step must be an integer"),
        ({"group": None}, "no option 'group'"),
        ({"asynch": True}, "no option 'asynch'"),
    ]:
        told(lambda **given: manager.save(**given).wait(), good | {"step": 1}, bad, message)
    manager.save(2, GOOD)
    assert listing(shared) == [manager.path(2).name]


@ranks(2)
@pytest.mark.parametrize("good", [{}, {"step": 1}])
def test_one_ranks_bad_argument_to_restore(shared, good):
    manager = hs.CheckpointManager(shared, signals=())
    manager.save(1, GOOD)
    for bad, message in [
        ({"step": -1}, "step must be at least 0"),
        ({"step": "latest"}, "step must be an integer"),
        ({"mesh": line(), "into": {}}, "into has its own layouts"),
        ({"strict": False}, "no option 'strict'"),
        ({"into": {}, "device": "cpu"}, "no option 'device'"),
        ({"driver": "fast"}, "driver must be"),
    ]:
        told(manager.restore, good, bad, message)
    with pytest.raises(hs.RankError, match="disagree on step"):
        manager.restore(**({"step": 2} if RANK == LAST else good))
    assert manager.restore(**good) == GOOD


@pytest.mark.parametrize(
    "url", ["s3://bucket/run", Path("gs://bucket/a.h5"), b"lakefs://a/b", "simplecache::s3://a/b"]
)
def test_a_url_is_no_path(shared, monkeypatch, url):
    monkeypatch.chdir(shared)
    for call in (hs.CheckpointManager, hs.load, hs.read_metadata):
        with pytest.raises(ValueError, match="is a URL"):
            call(url)
    for call in (hs.save, hs.load_into):
        with pytest.raises(ValueError, match="is a URL"):
            call(url, {})
    assert listing(shared) == []


def test_a_colon_alone_makes_no_url(shared, monkeypatch):
    monkeypatch.chdir(shared)
    for directory in ("12:30/run", "lr:/run", shared / "s3:" / "run"):
        hs.CheckpointManager(directory, signals=()).save(1, GOOD)
    assert listing(shared) == ["12:30", "lr:", "s3:"]


@MODES
@pytest.mark.parametrize("name", ["x.npy", "x.nc", "x.zarr/", "m.safetensors.index.json", "m.PT"])
def test_a_name_that_promises_another_format_is_refused(shared, async_op, name):
    with pytest.raises(ValueError, match="end the name in .h5, or use hpcshard.export"):
        hs.save(f"{shared}/{name}", GOOD, async_op=async_op).wait()
    assert listing(shared) == []


@pytest.mark.parametrize("name", ["state", "run.ckpt", "lr0.01", "x.npy.h5", "a.hdf5"])
def test_any_other_name_will_do(shared, name):
    hs.save(shared / name, GOOD)
    assert hs.load(shared / name) == GOOD

"""Files that another job replaces, or this process has open, while they are loaded."""

import json
import os

import h5py
import numpy as np
import oracle
import pytest
import safetensors.numpy
from job import RANK, S1, check_tensor, line

import hpcshard as hs

pytestmark = pytest.mark.once

OLD = oracle.numbered((1200, 1000))
CHANGED = "it changed while it was being read"


def on_rank_0(action, *args):
    hs.barrier()
    if RANK == 0:
        action(*args)
    hs.barrier()


def write(kind, path, whole):
    if kind == "checkpoint":
        hs.save(
            path,
            {
                "x": hs.fromfunction(
                    lambda i, j: whole[i, j], line(1), [S1], whole.shape, device="cpu"
                )
            },
            group=line(1),
        )
    elif kind == "safetensors":
        path.write_bytes(safetensors.numpy.save({"x": whole}))
    elif kind == "npy":
        with open(path, "wb") as file:
            np.save(file, whole)
    else:
        with h5py.File(path, "w") as file:
            file["x"] = whole


def replace(kind, path, whole):
    write(kind, path.with_name("new"), whole)
    os.replace(path.with_name("new"), path)


def load_around(path, *change, driver="direct"):
    """A rule runs between the reading of the contents and that of the data."""

    def rule(name, info):
        on_rank_0(*change)
        return [S1]

    (x,) = hs.load(path, line(), rule, driver=driver).values()
    return x


@pytest.mark.parametrize("new", [-OLD, -OLD[:7]], ids=["same size", "shorter"])
@pytest.mark.parametrize("kind", ["checkpoint", "safetensors", "npy"])
def test_a_replaced_file_gives_its_old_values(shared, kind, new):
    on_rank_0(write, kind, path := shared / "x", OLD)
    check_tensor(load_around(path, replace, kind, path, new), OLD)
    check_tensor(hs.load(path, line())["x"], new)


def test_a_removed_file_gives_its_old_values(shared):
    hs.save(path := shared / "x", {"x": hs.shard_tensor(OLD, line(), [S1])})
    check_tensor(load_around(path, os.unlink, path), OLD)


@pytest.mark.parametrize("new", [-OLD, -OLD[:7]], ids=["same size", "shorter"])
def test_what_is_opened_by_name_is_said_to_have_changed(shared, driver, new):
    on_rank_0(write, "hdf5", path := shared / "x", OLD)
    with pytest.raises(hs.CheckpointError, match=CHANGED):
        load_around(path, replace, "hdf5", path, new, driver=driver)
    on_rank_0(write, "safetensors", path := shared / "part", OLD)
    on_rank_0((shared / "index.json").write_text, json.dumps({"weight_map": {"x": "part"}}))
    with pytest.raises(hs.CheckpointError, match=CHANGED):
        load_around(shared / "index.json", replace, "safetensors", path, new)


@pytest.mark.parametrize("new", [-OLD, -OLD[:7]], ids=["same size", "shorter"])
@pytest.mark.parametrize("kind", ["safetensors", "npy", "hdf5"])
def test_a_file_that_is_overwritten_in_place_is_said_to_have_changed(shared, kind, new):
    on_rank_0(write, kind, path := shared / "x", OLD)
    on_rank_0(os.utime, path, (0, 0))  # a file system's clock may be too coarse for this test
    with pytest.raises(hs.CheckpointError, match=CHANGED):
        load_around(path, write, kind, path, new)


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_file_that_this_process_has_open_in_h5py(shared, mode):
    on_rank_0(write, "hdf5", path := shared / "x", OLD)
    on_rank_0(os.utime, path, (0, 0))
    if RANK == 0:
        with h5py.File(path, mode) as file:
            if mode == "r+":
                file["x"].attrs["units"] = "m"
            check_tensor(hs.load(path, group=line(1), driver="direct")["x"], OLD)
            assert file["x"][0, 1] == 1


def test_a_rule_may_save_on_the_ranks_that_load(shared):
    def rule(name, info):
        hs.save(shared / "inner.h5", {"step": 1})
        return [S1]

    on_rank_0(write, "npy", path := shared / "x", OLD)
    with hs.trace() as calls:
        (x,) = hs.load(path, line(), rule).values()
    check_tensor(x, OLD)
    assert [call.name for call in calls] == ["save", "load"]

"""Many files and many arrays cost no more, each, than a few."""

import os
import resource

import h5py
import netCDF4
import numpy as np
import pytest
from job import RANK, WORLD, get

import hpcshard as hs
from hpcshard.storage.disk.draft import Draft
from hpcshard.storage.temporary import remove_leftovers

pytestmark = pytest.mark.once


@pytest.fixture
def few_descriptors():
    """Leave room for 50 more open files."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 50, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def on_rank_0(action):
    WORLD.Barrier()
    if RANK == 0:
        action()
    WORLD.Barrier()


def test_a_model_of_more_files_than_descriptors(shared, few_descriptors):
    for shift in (0, 1):  # the second replaces the first, through hard links
        weights = {f"w{k}": np.full(4, k + shift) for k in range(100)}
        hs.export(shared / "model.safetensors.index.json", weights, max_file_bytes=32)
        loaded = hs.load(shared)
        assert all(np.array_equal(get(loaded[key].local), weights[key]) for key in weights)
        assert len(os.listdir(shared)) == 101
        WORLD.Barrier()


@pytest.mark.parametrize("axis", [0, 1])
def test_a_virtual_dataset_of_more_sources_than_descriptors(shared, few_descriptors, axis):
    whole = np.moveaxis(np.arange(1.0, 304).reshape(101, 3), 0, axis)

    def write():
        layout = h5py.VirtualLayout(whole.shape, whole.dtype)
        for k in range(101):
            with h5py.File(shared / f"{k}.h5", "w") as file:
                file["a"] = whole.take(k, axis)
            layout[(slice(None),) * axis + (k,)] = h5py.VirtualSource(f"{k}.h5", "a", (3,))
        with h5py.File(shared / "all.h5", "w") as file:
            file.create_virtual_dataset("a", layout)

    on_rank_0(write)
    assert np.array_equal(get(hs.load(shared / "all.h5")["a"].local), whole)


def test_the_parts_of_a_model_are_leftovers_only_once_their_index_is(tmp_path):
    target = str(tmp_path / "m.safetensors.index.json")
    with Draft(target) as index:
        index.create()
        with Draft(str(tmp_path / "part"), index.path) as part:
            part.create()
            part.release()
            remove_leftovers(target)
            assert len(os.listdir(tmp_path)) == 2
            index.release()  # as a kill does
            remove_leftovers(target)
            assert os.listdir(tmp_path) == []


def test_a_dimension_gets_its_list_of_variables_in_one_piece(shared, monkeypatch):
    """HDF5's own call rewrites the list for each variable, which takes quadratic time."""
    arrays = {f"v{k}": np.zeros((2, 2, 3)) for k in range(20)} | {"group": {"w": np.zeros(3)}}
    with monkeypatch.context() as patch:
        patch.delattr(h5py.h5ds, "attach_scale")
        dims = {"v*": ("y", "y", "x"), "group/w": ("x",)}
        hs.export(shared / "a.nc", arrays, dims=dims, coords={"x": [1, 2, 3]})
    with netCDF4.Dataset(shared / "a.nc") as file:
        assert (file["v7"].dimensions, file["group/w"].dimensions) == tuple(dims.values())

    def detach():  # which fails unless both lists are as HDF5 wants them
        with h5py.File(shared / "a.nc", "r+") as file:
            file["v7"].dims[1].detach_scale(file["y"])
            file["group/w"].dims[0].detach_scale(file["x"])
            assert [len(file[name].attrs["REFERENCE_LIST"]) for name in "yx"] == [39, 20]
            assert h5py.h5ds.is_attached(file["v7"].id, file["y"].id, 0)

    on_rank_0(detach)


def test_an_append_lists_no_directory_and_looks_only_at_the_last_files(shared, monkeypatch):
    series, calls, counts = hs.Series(shared), [], []

    def counted(name, function):
        def call(path, *arguments, **options):
            if str(path).startswith(str(shared)):
                calls.append(name)
            return function(path, *arguments, **options)

        return call

    for name in ("listdir", "scandir", "stat", "lstat", "open"):
        monkeypatch.setattr(os, name, counted(name, getattr(os, name)))
    for step in range(10):
        calls.clear()
        series.append(step, {"u": np.ones(2)})
        counts.append(len(calls))
    assert len(set(counts[3:])) == 1 and not {"listdir", "scandir"} & set(calls)


def test_a_series_notices_what_others_do_to_its_directory(shared):
    series, other = hs.Series(shared), hs.Series(shared)
    leftover = shared / ".time-000000050.nc.0123456789ab.tmp"
    on_rank_0(leftover.touch)
    for writer, time in zip([series] * 3 + [other] * 3 + [series], range(7), strict=True):
        writer.append(time, {})
    assert not leftover.exists()
    other.rewind(3)
    series.append(3.5, {})
    other.append(8, {})
    with pytest.raises(ValueError, match="7.0 follows 8.0"):
        series.append(7, {})
    on_rank_0((shared / "time-000000004.nc").unlink)
    series.append(9, {})
    assert series.times == [0, 1, 2, 3, 8, 9]

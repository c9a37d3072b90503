"""``convert`` to the formats of ``export``, and what it keeps of a file's description."""

import json

import h5py
import netCDF4
import numpy as np
import oracle
import pytest
import safetensors
from launching import DATA, code, launch, succeed

import hpcshard as hs

CONVERT = "-m", "hpcshard", "convert"


def make_netcdf(path):
    with netCDF4.Dataset(path, "w") as file:
        file.setncatts({"title": "été", "empty": "", "version": np.int16(3), "by": ["a", "b"]})
        for name, length in {"time": None, "y": 3, "x": 4, "n": 2}.items():
            file.createDimension(name, length)
        file.createVariable("time", "f8", "time")[:] = [0.5, 1.5]
        file["time"].units = "days since 2000-01-01"
        packed = file.createVariable("t", "i2", ("time", "y", "x"), fill_value=-99, zlib=True)
        packed[0] = oracle.numbered((3, 4))  # so it is stored shorter than its dimension
        packed.setncatts({"scale_factor": np.float32(0.1), "valid_range": np.int16([0, 50])})
        file.createVariable("n", "i4", ("y", "n"))[:] = 1
        file.createVariable("y", "f4", ("y", "x"))[:] = 2
        inner = file.createGroup("nest")
        inner.level = 2.5
        inner.createDimension("x", 7)
        inner.createVariable("x", ">f4", "x", endian="big")[:] = np.arange(7)
        inner.createVariable("u", "u1", ("y", "x"))[:] = 3
        inner.createVariable("count", "i8")[...] = 4


def described(group):
    """Return all that netCDF shows of a group, but for how it is stored."""
    group.set_auto_maskandscale(False)

    def attributes(node):
        return {name: repr(value) for name, value in vars(node).items()}

    variables = {
        name: (v.dimensions, v.dtype.name, v[...].tolist(), attributes(v))
        for name, v in group.variables.items()
    }
    return attributes(group), variables, {name: described(g) for name, g in group.groups.items()}


def test_netcdf_keeps_its_description_even_by_way_of_a_checkpoint(tmp_path):
    make_netcdf(tmp_path / "a.nc")
    for ranks, source, target in [(2, "a.nc", "b.nc"), (None, "b.nc", "c.h5"), (3, "c.h5", "d.nc")]:
        assert "warning" not in succeed(ranks, *CONVERT, source, target, cwd=tmp_path)
    with netCDF4.Dataset(tmp_path / "a.nc") as old:
        for name in ("b.nc", "d.nc"):
            with netCDF4.Dataset(tmp_path / name) as new:
                assert described(new) == described(old)
    with h5py.File(tmp_path / "c.h5") as file:
        assert [dim.label for dim in file["t"].dims] == ["time", "y", "x"]
        assert file["t"].attrs["scale_factor"].dtype == np.float32
    attrs = hs.read_metadata(tmp_path / "c.h5")["time"].attrs
    assert attrs == {"units": "days since 2000-01-01"}
    text = """
        old, new = (hs.load(name)["t"].local for name in ("a.nc", "c.h5"))
        assert new.dtype == np.float32 and np.array_equal(old, new, equal_nan=True)
    """
    succeed(None, *code(text), cwd=tmp_path)


def test_plain_hdf5_with_what_netcdf_has_no_room_for(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["u"], file["grid/lon"] = np.ones((2, 3), "i1"), [1.0, 2.0, 3.0]
        file["grid/lon"].make_scale()
        file["u"].dims[1].attach_scale(file["grid/lon"])
        file["u"].dims[0].label = "member"
        file["u"].attrs.update({"units": "K", "a/b": 1, "z": 1j, "CLASS": "mine"})
        file["u"].attrs["matrix"] = np.eye(2)
    output = succeed(None, *CONVERT, "a.h5", "b.nc", "--keys", "*", cwd=tmp_path)
    assert "attributes ['z'] of 'u', the attributes ['CLASS', 'a/b'] of 'u'" in output
    with netCDF4.Dataset(tmp_path / "b.nc") as file:
        assert file["u"].dimensions == ("member", "lon")
        assert (file["u"].units, file["u"].matrix.tolist()) == ("K", [1, 0, 0, 1])


def test_npy_and_safetensors(tmp_path):
    whole = oracle.numbered((1100, 1500), "float32")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["w"], file.attrs["step"] = whole, 7
        file["w"].attrs["units"], file["w"].dims[0].label = "K", "y"
    output = succeed(2, *CONVERT, "a.h5", "w.npy", "--keys", "w", cwd=tmp_path)
    assert "['step'] of '/', the attributes ['units'] of 'w', the dimension names" in output
    oracle.assert_same(np.load(tmp_path / "w.npy"), whole)
    succeed(None, *CONVERT, "a.h5", "m.safetensors.index.json", "--keys", "w", cwd=tmp_path)
    name = json.loads((tmp_path / "m.safetensors.index.json").read_text())["weight_map"]["w"]
    with safetensors.safe_open(tmp_path / name, "np") as file:
        assert file.metadata() == {"step": "7"}
        oracle.assert_same(file.get_tensor("w"), whole)


@pytest.mark.parametrize(
    ("target", "message"), [("a.npy", "holds one array, but there are"), ("a.npz", "suggests none")]
)
def test_a_target_that_does_not_suit(tmp_path, target, message):
    status, output = launch(None, *CONVERT, DATA / "format-1.h5", target, cwd=tmp_path)
    assert status == 1 and message in output and not list(tmp_path.iterdir())

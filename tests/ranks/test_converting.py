"""``hpcshard convert`` keeps the meaning of what it converts, and drops nothing unasked."""

import os
import re
import shlex
import warnings

import h5py
import numpy as np
import pytest
from job import RANK, S0, WORLD, check, check_tensor, line
from launching import DATA

import hpcshard as hs
from hpcshard.cli import main

pytestmark = pytest.mark.once

STORED, VALUES = np.int16([700, -99, 0]), np.float32([280, np.nan, -70])
PACKING = {"scale_factor": np.float32(0.5), "add_offset": np.float32(-70), "_FillValue": STORED[1]}
SUFFIXES = ".h5", ".nc", ".npy", ".safetensors", ".safetensors.index.json"


@pytest.fixture
def convert(capsys):
    """Run the command on all ranks; return its status, and its error or warning."""

    def run(*args):
        WORLD.Barrier()
        with warnings.catch_warnings(action="always"):
            status = main(["convert", *map(str, args)])
        return status, WORLD.bcast(capsys.readouterr().err)

    return run


def advice(error):
    """Return the options that an error names."""
    return [word for found in re.findall(r"--keys [^\s,;]+", error) for word in shlex.split(found)]


def write_netcdf(path, *, text=False):
    if RANK == 0:
        with warnings.catch_warnings(action="ignore"):
            import netCDF4
        with netCDF4.Dataset(path, "w") as file:
            file.createDimension("x", 3)
            variable = file.createVariable("t", "i2", "x", fill_value=STORED[1])
            variable.set_auto_maskandscale(False)
            variable.setncatts({"units": "K", "scale_factor": PACKING["scale_factor"]})
            variable.add_offset, variable[:] = PACKING["add_offset"], STORED
            if text:
                file.createVariable("station", "S1", "x")
    WORLD.Barrier()
    return path


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("text", [False, True])
def test_netcdf_reaches_every_format_with_its_values(shared, convert, suffix, text):
    source, target = write_netcdf(shared / "a.nc", text=text), shared / f"t{suffix}"
    status, said = convert(source, target)
    described = suffix in (".h5", ".nc")
    if text or not described:
        assert status == 1 and os.listdir(shared) == ["a.nc"]
        assert ("drop 'station'" if text else "['units'] of 't', the dimension names") in said
        status, said = convert(source, target, *advice(said))
    assert status == 0 and bool(said) != described
    check_tensor(hs.load(target)["t"], VALUES)
    if described:
        check_tensor(hs.load(target, decode=False)["t"], STORED)
        old, new = (hs.read_metadata(path)["t"] for path in (source, target))
        assert old == new


def test_a_checkpoint_that_the_first_release_converted(shared, convert):
    path = DATA / "format-1-converted.h5"
    check_tensor(hs.load(path)["t"], VALUES)
    check(hs.load_into(path, {"t": 0 * STORED}, decode=False)["t"], STORED)
    info = hs.read_metadata(path)["t"]
    assert (info.dims, info.attrs) == (("x",), {"units": "K"})
    assert info.encoding == PACKING | {"dtype": "int16"}
    assert convert(path, shared / "t.npy", "--keys", "t")[0] == 0
    check(np.load(shared / "t.npy"), VALUES)


@pytest.mark.parametrize("suffix", SUFFIXES[1:])
def test_a_checkpoint_reaches_every_format(shared, convert, suffix):
    w = hs.shard_tensor(np.arange(5), line(), [S0])
    state = {"model": {"w": w, "name": "one"}, "step": 7, "seed": hs.PerRank(np.ones(1))}
    hs.save(source := shared / "a.h5", state)
    status, said = convert(source, target := shared / f"b{suffix}")
    assert status == 1 and "drop 'model/name' (str), 'step' (int), 'seed' (PerRank);" in said
    assert convert(source, target, "--keys", "model")[0] == 1
    assert convert(source, target, *advice(said)) == (0, "")
    (loaded,) = hs.load(target).values()
    check_tensor(loaded["w"] if suffix == ".nc" else loaded, np.arange(5))


def test_keys_choose_as_in_load(shared, convert):
    state = {"layers": [np.ones(2), np.arange(3), 4], "betas": (0.9, 0.99), "step": 7}
    hs.save(source := shared / "a.h5", state)
    assert convert(source, shared / "b.h5", "--keys", "layers/[12]", "--keys", "b*") == (0, "")
    assert repr(hs.load(shared / "b.h5")) == repr(hs.load(source, keys=["layers/[12]", "b*"]))
    assert "matches nothing" in convert(source, shared / "b.h5", "--keys", "lyers")[1]
    status, said = convert(source, shared / "b.npy")
    assert status == 1 and convert(source, shared / "b.npy", *advice(said)) == (0, "")
    check(np.load(shared / "b.npy"), np.arange(3))


def test_the_source_is_replaced_only_by_all_of_itself(shared, convert):
    path, model = shared / "d.h5", shared / "model.safetensors"
    if RANK == 0:
        with h5py.File(path, "w") as file:
            file.update(u=STORED, names=["a", "b"])
        (shared / "link.h5").symlink_to(path)
    hs.export(model, {"u": STORED, "v": STORED})
    before = path.read_bytes()
    assert "drop 'names' (not numeric)" in convert(path, path)[1]
    for source, target in (path, path), (path, shared / "link.h5"), (model, f"{model}.index.json"):
        status, said = convert(source, target, "--keys", "u")
        assert status == 1 and "would replace the file that is being converted" in said
    assert path.read_bytes() == before and hs.read_metadata(model).keys() == {"u", "v"}


def test_packing_that_a_format_has_no_room_for_is_applied(shared, convert):
    if RANK == 0:
        with h5py.File(shared / "a.h5", "w") as file:
            file["u"] = STORED
            file["u"].attrs["_FillValue"] = np.int16([-99, 0])  # netCDF allows only one
    assert convert(shared / "a.h5", shared / "b.nc") == (0, "")
    check_tensor(hs.load(shared / "b.nc")["u"], np.float32([700, np.nan, np.nan]))
    hs.export(shared / "c.nc", {"mask": STORED > 0})
    assert convert(shared / "c.nc", shared / "d.npy") == (0, "")
    check(np.load(shared / "d.npy"), STORED > 0)


def test_a_conversion_gives_no_meaning_that_a_load_would_not(shared, convert):
    hs.save(shared / "a.h5", {"u": STORED})
    if RANK == 0:
        with h5py.File(shared / "a.h5", "r+") as file:
            file["u"].attrs["scale_factor"] = 2.0
    assert "drop the attributes ['scale_factor']" in convert(shared / "a.h5", shared / "b.nc")[1]
    assert convert(shared / "a.h5", shared / "b.nc", "--keys", "u")[0] == 0
    check_tensor(hs.load(shared / "b.nc")["u"], STORED)

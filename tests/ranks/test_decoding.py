"""The CF conventions: load(decode=True) beside xarray."""

import itertools
import warnings

import h5py
import numpy as np
import pytest
from job import RANK, S0, S1, WORLD, check_tensor, line

import hpcshard as hs

pytestmark = pytest.mark.once

F4, F8 = np.float32, np.float64
SCALINGS = [
    {},
    {"scale_factor": F4(0.1)},
    {"scale_factor": F8(0.1)},
    {"add_offset": F4(273.15)},
    {"scale_factor": F4(0.1), "add_offset": F4(273.15)},
    {"scale_factor": F8(0.1), "add_offset": F8(273.15)},
    {"scale_factor": F4(0.1), "add_offset": F8(273.15)},
]


def variables():
    """Yield stored numbers, a fill value and attributes."""
    for code, scaling, filled in itertools.product(
        ["i1", "u1", ">i2", "i4", "i8", "f4", "f8"], SCALINGS, [False, True]
    ):
        numbers = (np.arange(15).reshape(5, 3) * 7 - 21).astype(code)
        yield numbers, numbers[0, 1] if filled else None, scaling
    signed = np.arange(-7, 8, dtype="i1").reshape(5, 3)
    for fill, scaling in itertools.product([None, -1], SCALINGS[:2]):
        yield signed, fill, scaling | {"_Unsigned": "true"}
    yield signed.view("u1"), None, {"_Unsigned": "false"}
    yield signed, -7, {"missing_value": np.array([2, 3], "i1")}
    yield signed.astype("f4") / 3, np.nan, {"missing_value": F4(1) / 3}
    yield signed.astype("f4"), np.nan, {}
    yield (signed > 0).astype("i1"), None, {"dtype": "bool"}


def write(path, cases):
    import netCDF4

    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("y", None)
        file.createDimension("x", 3)
        for name, (numbers, fill, attrs) in cases.items():
            endian = "native" if numbers.dtype.isnative else "big"
            variable = file.createVariable(
                name, numbers.dtype, ("y", "x"), fill_value=fill, endian=endian
            )
            variable.set_auto_maskandscale(False)
            variable.setncatts(attrs)
            variable[: len(numbers)] = numbers


def by_xarray(path, cases):
    """Write a file on one rank, and tell all what xarray reads of it."""
    found = None
    if RANK == 0:
        with warnings.catch_warnings(action="ignore"):
            import xarray

            write(path, cases)
            with xarray.open_dataset(path, decode_times=False) as dataset:
                found = {name: dataset[name].to_numpy() for name in cases}
    return WORLD.bcast(found)


def test_values_and_dtypes_are_xarrays(shared, driver):
    cases = {f"v{k}": case for k, case in enumerate(variables())}
    cases["short"] = np.ones((2, 3), "i2"), -9, {"scale_factor": F4(2)}
    expected = by_xarray(shared / "a.nc", cases)
    assert np.isnan(expected["short"][2:]).all()
    loaded = hs.load(shared / "a.nc", line(), [S0], decode=True, driver=driver)
    for name, whole in expected.items():
        check_tensor(loaded[name], whole)

    seen = {}

    def rule(path, info):
        seen[path] = info.dtype
        return [S1]

    index = np.s_[1::2, 1:]
    part = hs.load(shared / "a.nc", line(), rule, keys="short", index={"*": index}, decode=True)
    check_tensor(part["short"], expected["short"][index])
    assert seen == {"short": "float32"}


def test_without_decode_only_packed_variables_warn(shared):
    numbers = np.arange(6, dtype="i2").reshape(2, 3)
    cases = {
        "scaled": (numbers, None, {"scale_factor": F4(0.5)}),
        "unsigned": (numbers, None, {"_Unsigned": "true"}),
        "filled": (numbers, 3, {"scale_factor": F4(1), "add_offset": F4(0)}),
    }
    by_xarray(path := shared / "a.nc", cases)
    with pytest.warns(UserWarning, match="'scaled', 'unsigned' came as stored.*decode=True") as log:
        check_tensor(hs.load(path)["scaled"], numbers)
    assert [warning.filename for warning in log] == [__file__]
    with pytest.warns(UserWarning, match="'scaled' came as stored"):
        hs.load_into(path, {"scaled": np.zeros((2, 3))}, keys="scaled", cast=True)
    check_tensor(hs.load(path, keys="filled")["filled"], numbers)


def test_plain_hdf5_and_checkpoints(shared):
    if RANK == 0:
        with h5py.File(shared / "a.h5", "w") as file:
            file["g/u"], file["bad"], file["one"] = np.arange(4, dtype="u2"), [1], np.int16(3)
            file["g/u"].attrs.update(scale_factor=np.array([0.5], ">f4"), _FillValue=2)
            file["one"].attrs["scale_factor"] = np.int16(20000)
            file["bad"].attrs["add_offset"] = "1.5"
    WORLD.Barrier()
    with pytest.raises((ValueError, hs.RankError), match="'bad'.*add_offset must be one number"):
        hs.load(shared / "a.h5", decode=True)
    loaded = hs.load(shared / "a.h5", decode=True, keys=["g", "one"])
    check_tensor(loaded["g"]["u"], np.array([0, 0.5, np.nan, 1.5], F4))
    check_tensor(loaded["one"], F8(60000))
    hs.save(shared / "b.h5", {"x": hs.shard_tensor(np.arange(3), line(), [S0]), "step": 1})
    check_tensor(hs.load(shared / "b.h5", decode=True)["x"], np.arange(3))

"""The CF conventions: load, load_into and read_metadata beside xarray."""

import itertools
import tracemalloc
import warnings

import h5py
import numpy as np
import pytest
from job import RANK, S0, S1, WORLD, check, check_tensor, line, put

import hpcshard as hs
from hpcshard.cli import main

pytestmark = pytest.mark.once

TOLD = ValueError, hs.RankError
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


def on_rank_0(function, *args):
    """Call xarray or netCDF4 on one rank, and tell all the result."""
    WORLD.Barrier()
    with warnings.catch_warnings(action="ignore"):
        return WORLD.bcast(function(*args) if RANK == 0 else None)


def opened(path):
    import xarray

    with xarray.open_dataset(path, decode_times=False) as dataset:
        return dict(dataset.load().variables)


def by_xarray(path, cases):
    """Write a file, and return the values that xarray reads of it."""
    on_rank_0(write, path, cases)
    return {name: found.to_numpy() for name, found in on_rank_0(opened, path).items()}


def test_values_and_dtypes_are_xarrays(shared, driver):
    cases = {f"v{k}": case for k, case in enumerate(variables())}
    cases["short"] = np.ones((2, 3), "i2"), -9, {"scale_factor": F4(2)}
    expected = by_xarray(shared / "a.nc", cases)
    assert np.isnan(expected["short"][2:]).all()
    loaded = hs.load(shared / "a.nc", line(), [S0], driver=driver)
    infos = hs.read_metadata(shared / "a.nc")
    filled = {name: hs.zeros(i.shape, line(), [S1], dtype=i.dtype) for name, i in infos.items()}
    hs.load_into(shared / "a.nc", filled, driver=driver)
    stored = hs.load(shared / "a.nc", decode=False, driver=driver)
    for name, whole in expected.items():
        check_tensor(loaded[name], whole)
        check_tensor(filled[name], whole)
        if name != "short":
            check_tensor(stored[name], cases[name][0].astype(cases[name][0].dtype.name))

    seen = {}

    def rule(path, info):
        seen[path] = info.dtype, info.encoding["dtype"], info.dims
        return [S1]

    index = np.s_[1::2, 1:]
    part = hs.load(shared / "a.nc", line(), rule, keys="short", index={"*": index})
    check_tensor(part["short"], expected["short"][index])
    assert seen == {"short": ("float32", "int16", ("y", "x"))}


def test_metadata_are_split_as_xarray_splits_them(shared):
    described = {"units": "K", "valid_range": np.int16([0, 9]), "level": F4(2), "by": ["a", "é"]}
    cases = {f"v{k}": (*case[:2], case[2] | described) for k, case in enumerate(variables())}
    on_rank_0(write, shared / "a.nc", cases)
    infos, theirs = hs.read_metadata(shared / "a.nc"), on_rank_0(opened, shared / "a.nc")
    packing = "scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned"
    for name, variable in theirs.items():
        info, encoding = infos[name], variable.encoding
        assert (info.dims, info.dtype) == (variable.dims, variable.dtype)
        assert repr(info.attrs) == repr(variable.attrs)
        expected = {key: repr(encoding[key]) for key in packing if key in encoding}
        expected["dtype"] = repr(np.dtype(np.dtype(encoding["dtype"]).name))
        assert {key: repr(value) for key, value in info.encoding.items()} == expected


@pytest.mark.parametrize("packed", [False, True])
def test_decoded_variables_are_exported_with_their_metadata(shared, packed):
    cases = {f"v{k}": (*case[:2], case[2] | {"units": "K"}) for k, case in enumerate(variables())}
    expected = by_xarray(shared / "a.nc", cases)
    infos = hs.read_metadata(shared / "a.nc")
    hs.export(
        shared / "b.nc",
        hs.load(shared / "a.nc", line(), [S0]),
        dims={name: info.dims for name, info in infos.items()},
        attrs={name: info.attrs for name, info in infos.items()},
        encoding={name: info.encoding for name, info in infos.items()} if packed else None,
    )
    for name, variable in on_rank_0(opened, shared / "b.nc").items():
        check(variable.to_numpy(), expected.pop(name))
        assert (variable.dims, variable.attrs) == (("y", "x"), {"units": "K"})
        stored = infos[name].encoding["dtype"] if packed else infos[name].dtype
        assert variable.encoding["dtype"] == stored
    assert not expected


def test_every_kind_of_packing_survives_a_conversion(shared):
    cases = {f"v{k}": case for k, case in enumerate(variables())}
    expected = by_xarray(shared / "a.nc", cases)
    for source, target in ("a.nc", "b.h5"), ("b.h5", "c.nc"):
        assert main(["convert", str(shared / source), str(shared / target)]) == 0
    loaded, theirs = hs.load(shared / "b.h5"), on_rank_0(opened, shared / "c.nc")
    for name, whole in expected.items():
        check_tensor(loaded[name], whole)
        check(theirs[name].to_numpy(), whole)


def test_dimensions_of_coordinates_groups_and_unnamed_axes(shared):
    def write():
        import netCDF4

        with netCDF4.Dataset(shared / "a.nc", "w") as file:
            for name, length in {"y": 2, "x": 3, "n": 4}.items():
                file.createDimension(name, length)
            for name, dims in {"x": "x", "y": "yx", "n": "yn", "g/u": "xy", "one": ""}.items():
                file.createVariable(name, "f4", tuple(dims))
        with h5py.File(shared / "a.h5", "w") as file:
            file.update(a=np.ones((2, 3)), b=np.ones((2, 4)), c=np.ones((5, 3)))
            file["c"].dims[0].label = "member"

    on_rank_0(write)
    infos = hs.read_metadata(shared / "a.nc")
    dims = {name: "".join(info.dims) for name, info in infos.items()}
    assert dims == {"x": "x", "y": "yx", "n": "yn", "g/u": "xy", "one": ""}
    assert not any(info.attrs for info in infos.values())
    assert [info.dims for info in hs.read_metadata(shared / "a.h5").values()] == [
        ("dim_0", "dim_1_3"),
        ("dim_0", "dim_1_4"),
        ("member", "dim_1_3"),
    ]


def test_targets_of_other_dtypes(shared):
    numbers = np.int16([[700, -99, 0]])
    cases = {"t": (numbers, -99, {"scale_factor": F4(0.5), "add_offset": F4(-70)})}
    on_rank_0(write, path := shared / "a.nc", cases)
    state = {"t": put(0 * numbers)}
    with pytest.raises(TOLD, match="but float32.*decode=False gives its stored int16"):
        hs.load_into(path, state)
    with pytest.raises(ValueError, match="'t' has the value nan, which int16 cannot hold"):
        hs.load_into(path, state, cast=True)
    check(hs.load_into(path, state, decode=False)["t"], numbers)
    wide = hs.load_into(path, {"t": put(np.zeros((1, 3)))}, cast=True)
    check(wide["t"], np.array([[280, np.nan, -70]]))


def test_integers_that_masking_would_round_are_refused(shared):
    numbers = np.array([[2**53 + 1, 2**60, -(2**63) + 2]])
    on_rank_0(write, path := shared / "a.nc", {"id": (numbers, numbers[0, 2], {})})
    with pytest.raises(ValueError, match=f"'id'.*round its integer {2**53 + 1}.*decode=False"):
        hs.load(path)
    check_tensor(hs.load(path, decode=False)["id"], numbers)
    check_tensor(hs.load(path, index={"id": np.s_[0, 1:]})["id"], np.array([2.0**60, np.nan]))


@pytest.mark.parametrize("chunks", [None, (3, 700, 900)], ids=["contiguous", "chunked"])
def test_bytes_decode_to_float64_in_bounded_memory(shared, chunks):
    numbers = (np.arange(3 * 1303 * 2203) % 251).astype("u1").reshape(3, 1303, 2203)

    def write():
        with h5py.File(shared / "a.h5", "w") as file:
            dataset = file.create_dataset("u", data=numbers, chunks=chunks)
            dataset.attrs.update(scale_factor=0.5, _FillValue=np.uint8(7))

    on_rank_0(write)
    index = np.s_[:, 1::2, 5::3]
    expected = np.where(numbers[index] == 7, np.nan, numbers[index] / 2)
    target = hs.zeros(expected.shape, line(), [S1], dtype=F8, device="cpu")
    tracemalloc.start()
    hs.load_into(shared / "a.h5", {"u": target}, index={"u": index})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    check_tensor(target, expected)
    assert peak < 40 << 20  # one block of the file alone is 32 MiB as float64


def test_plain_hdf5_and_checkpoints(shared):
    if RANK == 0:
        with h5py.File(shared / "a.h5", "w") as file:
            file["g/u"], file["bad"], file["one"] = np.arange(4, dtype="u2"), [1], np.int16(3)
            file["g/u"].attrs.update(scale_factor=np.array([0.5], ">f4"), _FillValue=2)
            file["one"].attrs["scale_factor"] = np.int16(20000)
            file["bad"].attrs["add_offset"] = "1.5"
    WORLD.Barrier()
    with pytest.raises(TOLD, match="'bad'.*add_offset must be one number.*decode=False"):
        hs.load(shared / "a.h5")
    assert hs.read_metadata(shared / "a.h5")["bad"].encoding["add_offset"] == "1.5"
    loaded = hs.load(shared / "a.h5", keys=["g", "one"])
    check_tensor(loaded["g"]["u"], np.array([0, 0.5, np.nan, 1.5], F4))
    check_tensor(loaded["one"], F8(60000))
    hs.save(shared / "b.h5", {"x": hs.shard_tensor(np.arange(3), line(), [S0]), "step": 1})
    if RANK == 0:
        with h5py.File(shared / "b.h5", "r+") as file:
            file["x"].attrs.update(scale_factor=2.0, _FillValue=1)
    WORLD.Barrier()
    check_tensor(hs.load(shared / "b.h5")["x"], np.arange(3))

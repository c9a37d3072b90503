"""``encoding``: packing, fill values and narrower dtypes, as the formats' own readers see them."""

import os
import tracemalloc

import ml_dtypes
import netCDF4
import numpy as np
import oracle
import pytest
import safetensors
from job import LAST, RANK, S0, SIZE, WORLD, P, check_tensor, line, ranks, tensor

import hpcshard as hs

once = pytest.mark.once
NAN, INF = np.nan, np.inf
PACKED = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 273.0, "_FillValue": -32768}


def split(values, dtype=None):
    whole = np.asarray(values, dtype)
    layout = hs.Layout(whole.shape, line(), [S0])
    return tensor(oracle.part(whole, layout, RANK), layout, whole.dtype)


def stored(path, name="u"):
    """Return a variable's numbers and attributes, as the file has them."""
    with netCDF4.Dataset(path) as file:
        file.set_auto_maskandscale(False)
        found = file[name][...], vars(file[name])
    WORLD.Barrier()
    return found


def seen(path, name="u"):
    """Return what netCDF4 makes of a variable, with None where it is masked."""
    with netCDF4.Dataset(path) as file:
        found = file[name][...].tolist()
    WORLD.Barrier()
    return found


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_packing_of_several_blocks(shared, compression):
    numbers = (oracle.numbered((3, 301, 1001), "int64") % 60001 - 30000).astype("int16")
    values = numbers * 0.01 + 273
    values[::2, 5], numbers[::2, 5] = NAN, -32768
    u = split(values)
    hs.export(shared / "a.nc", {"u": u}, encoding={"u": PACKED}, compression=compression)
    found, attrs = stored(shared / "a.nc")
    oracle.assert_same(found, numbers)
    assert attrs == {"scale_factor": 0.01, "add_offset": 273, "_FillValue": -32768}
    check_tensor(u, values)


def test_a_partial_sum_is_packed_as_its_value(shared):
    term = np.array([0.4, 280.004])
    u = tensor(term / SIZE, hs.Layout((2,), line(), [P]), term.dtype)
    hs.export(shared / "a.nc", {"u": u}, encoding={"u": PACKED}, async_op=True).wait()
    assert stored(shared / "a.nc")[0].tolist() == [-27260, 700]


@once
@pytest.mark.peer
@pytest.mark.filterwarnings("ignore:saving variable")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_numbers_are_those_that_xarray_stores(shared, dtype):
    import xarray

    values = np.random.default_rng(0).uniform(200, 300, 50_000).astype(dtype)
    holes = np.where(values > 299, NAN, values).astype(dtype)
    encoding = {
        "f4": {"dtype": "float32", "_FillValue": 1e20},
        "rounded": {"dtype": "int16", "missing_value": -1},
        "unsigned": {"dtype": "int8", "_Unsigned": "true", "_FillValue": -1, "add_offset": 99.5},
    }
    for kind in (float, np.float32, np.float64):
        for fill in ({}, {"_FillValue": -32768}):
            scale, offset = {"scale_factor": kind(0.01)}, {"add_offset": kind(273.15)}
            for factors in (scale, offset, scale | offset):
                encoding[f"v{len(encoding)}"] = {"dtype": "int16", **fill, **factors}
    arrays = {
        name: holes if {"_FillValue", "missing_value"} & asked.keys() else values
        for name, asked in encoding.items()
    }
    hs.export(shared / "a.nc", {n: split(a) for n, a in arrays.items()}, encoding=encoding)
    if RANK == 0:
        dataset = xarray.Dataset({name: ("x", array) for name, array in arrays.items()})
        dataset.to_netcdf(shared / "b.nc", encoding=encoding)
    WORLD.Barrier()
    for name in arrays:
        ours, theirs = (stored(shared / file, name) for file in ("a.nc", "b.nc"))
        oracle.assert_same(ours[0], theirs[0])
        assert repr(sorted(ours[1].items())) == repr(sorted(theirs[1].items()))


@once
@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
@pytest.mark.parametrize("option", ["attrs", "encoding"])
@pytest.mark.parametrize("key", ["_FillValue", "missing_value"])
def test_nan_is_stored_as_the_fill_value(shared, dtype, option, key):
    hs.export(shared / "a.nc", {"u": split([1, NAN, INF], dtype)}, **{option: {"*": {key: -999}}})
    assert seen(shared / "a.nc") == [1, None, INF]


@once
@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (np.int16([700]), {"attrs": {"scale_factor": 0.5, "add_offset": 1.0}}, [351]),
        (np.int8([-56]), {"attrs": {"_Unsigned": "true"}}, [200]),
        ([2.5], {"attrs": {"scale_factor": 1, "add_offset": 0.0}}, [2.5]),
        ([2.4, NAN], {"attrs": {"_FillValue": -1}, "encoding": {"dtype": "int8"}}, [2, None]),
        ([1e20, 1, NAN], {"encoding": {"dtype": "f4", "_FillValue": 1e20}}, [None, 1, None]),
        ([1.0, 200], {"attrs": {"valid_max": 100}}, [1, None]),
        ([273.0, 280], {"attrs": {"valid_max": np.int16(5)}, "encoding": PACKED}, [273, None]),
        ([280.0], {"attrs": {"valid_range": [-32000, 32000]}, "encoding": PACKED}, [280]),
        ([1.0], {"encoding": {"_FillValue": None, "dtype": None}}, [1]),
        ([70, 100_000], {"encoding": {"dtype": "i2", "scale_factor": 10}}, [70, 100_000]),
        ([-128.4, 127.4], {"encoding": {"dtype": "int8"}}, [-128, 127]),
        ([2**63 - 1], {"encoding": {"dtype": "uint64"}}, [2**63 - 1]),
        ([True, False], {"encoding": {"dtype": "uint64"}}, [1, 0]),
        ([1 + 2**-9], {"encoding": {"dtype": "bfloat16"}}, [1]),
        (
            [200, NAN],
            {"encoding": {"dtype": "int8", "_Unsigned": True, "_FillValue": 255}},
            [200, None],
        ),
    ],
)
def test_netcdf4_reads_what_was_meant(shared, values, options, expected):
    options = {option: {"u": given} for option, given in options.items()}
    hs.export(shared / "a.nc", {"u": split(values)}, **options)
    assert seen(shared / "a.nc") == expected


@once
@pytest.mark.parametrize(
    ("dtype", "packing"),
    [
        ("int16", {"scale_factor": 0.01, "add_offset": 273.0}),
        ("int16", {"scale_factor": np.float32(0.01), "valid_min": np.int16(-2)}),
        ("int8", {"_Unsigned": "true", "add_offset": np.float32(0.5)}),
        ("int32", {"missing_value": np.int32(-99)}),
        ("float32", {}),
    ],
)
def test_a_loaded_file_is_exported_as_it_was(shared, dtype, packing):
    if RANK == 0:
        with netCDF4.Dataset(shared / "in.nc", "w") as file:
            file.createDimension("x", 4)
            file.createVariable("x", "f8", "x")[:] = range(4)
            u = file.createVariable("u", dtype, "x", fill_value=-99)
            u[:] = [70, -99, -2, 0]
            u.setncatts({"units": "K", **packing})
    WORLD.Barrier()
    arrays, found = hs.load(shared / "in.nc", line(), [S0]), hs.read_metadata(shared / "in.nc")
    dims, attrs, encoding = (
        {name: getattr(info, field) for name, info in found.items()}
        for field in ("dims", "attrs", "encoding")
    )
    hs.export(shared / "packed.nc", arrays, dims=dims, attrs=attrs, encoding=encoding)
    ours, theirs = stored(shared / "packed.nc"), stored(shared / "in.nc")
    oracle.assert_same(ours[0], theirs[0])
    assert repr(sorted(ours[1].items())) == repr(sorted(theirs[1].items()))
    hs.export(shared / "plain.nc", arrays, dims=dims, attrs=attrs)
    values = np.array(seen(shared / "in.nc"), float)
    np.testing.assert_allclose(seen(shared / "plain.nc"), values, rtol=1e-6)


@once
def test_a_pattern_leaves_coordinates_and_integers_alone(shared):
    arrays = {"u": [280.0], "v": [1.5], "w": [[1.5]], "y": [0.001], "step": 10**6, "wet": [True]}
    hs.export(
        shared / "a.nc",
        arrays,
        dims={"w": ("y", "x")},
        coords={"x": [0.001]},
        encoding={"w*": {"dtype": "f4"}, "*": PACKED, "v": {}},
    )
    dtypes = [stored(shared / "a.nc", name)[0].dtype for name in [*arrays, "x"]]
    assert dtypes == ["i2", "f8", "f4", "f8", "i8", "i1", "f8"]
    assert {name: seen(shared / "a.nc", name) for name in arrays} == arrays


@pytest.mark.parametrize("name", ["m.safetensors", "m.safetensors.index.json"])
def test_a_model_is_narrowed(shared, name):
    weight = np.random.default_rng(0).normal(size=(1100, 1001)).astype("f4")
    model = {"w": split(weight), "norm": split(weight[0]), "count": np.array(1001), "b": weight[1]}
    options = {"max_file_bytes": weight.nbytes // 2 + 4012} if "index" in name else {}
    encoding = {"norm": {"dtype": "float32"}, "*": {"dtype": "bfloat16"}}
    hs.export(shared / name, model, encoding=encoding, **options)
    files = [safetensors.deserialize(p.read_bytes()) for p in sorted(shared.glob("*.safetensors"))]
    assert list(map(len, files)) == ([3, 1] if options else [4])
    found = {key: (item["dtype"], item["data"]) for file in files for key, item in file}
    assert found == {
        "w": ("BF16", weight.astype(ml_dtypes.bfloat16).tobytes()),
        "b": ("BF16", weight[1].astype(ml_dtypes.bfloat16).tobytes()),
        "norm": ("F32", weight[0].tobytes()),
        "count": ("I64", model["count"].tobytes()),
    }


@once
@pytest.mark.parametrize("new", oracle.DTYPES)
def test_any_dtype_to_any_other(shared, new):
    kind = np.dtype(new).kind
    kinds = {"b": "biu", "c": "biufVc"}.get(kind, "biufV")
    olds = [old for old in oracle.DTYPES if np.dtype(old).kind in kinds]
    arrays = {
        old: split([1, 1] if "b" in (kind, np.dtype(old).kind) else [1, 4], old) for old in olds
    }
    hs.export(shared / "a.nc", arrays, encoding={old: {"dtype": new} for old in olds})
    with netCDF4.Dataset(shared / "a.nc", auto_complex=True) as file:
        for old in olds:
            assert file[old][...].tolist() == ([1, 1] if "bool" in (old, new) else [1, 4])


@once
@pytest.mark.parametrize(
    ("name", "dtype", "encoding", "compression"),
    [
        ("a.npy", "int8", {"dtype": "float64"}, None),
        ("a.nc", "int8", {"dtype": "float64"}, "gzip"),
        ("a.nc", "float32", {**PACKED, "scale_factor": 0.5}, None),
    ],
)
def test_encoding_takes_no_more_memory(shared, name, dtype, encoding, compression):
    u = split(np.ones((SIZE * 8, 1 << 20), dtype))
    tracemalloc.start()
    try:
        hs.export(shared / name, {"a": u}, encoding={"a": encoding}, compression=compression)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 30 << 20, "a rank's part has 64 MiB as float64"
    check_tensor(hs.load(shared / name, line(), [S0])["a"], np.ones(u.shape))


@pytest.mark.parametrize(
    ("name", "value", "encoding", "message"),
    [
        ("a.nc", 601.0, PACKED, "601.0, which does not fit int16.*scale_factor=0.01"),
        ("a.nc", INF, PACKED, "inf, which does not fit int16"),
        ("a.nc", -54.68, PACKED, "-54.68, which would be stored as the fill value -32768"),
        ("a.nc", 0.4, {"dtype": "int8", "_FillValue": 0}, "0.4, which would be stored as the fill"),
        ("a.nc", NAN, {"dtype": "int16"}, "nan, .* give encoding a _FillValue"),
        ("a.npy", 127.5, {"dtype": "int8"}, "127.5, which does not fit int8"),
        ("a.npy", 2.0**63, {"dtype": "int64"}, ".* does not fit int64"),
        ("a.npy", -1, {"dtype": "uint64"}, "-1, which does not fit uint64"),
        ("a.npy", 2, {"dtype": "bool"}, "2, which does not fit bool"),
        ("a.npy", 1e300j, {"dtype": "complex64"}, ".* does not fit complex64"),
        ("a.nc", 10**6, {"dtype": "float16"}, "1000000, which does not fit float16"),
        ("a.safetensors", 500.0, {"dtype": "float8_e4m3fn"}, "500.0, which does not fit"),
        ("a.safetensors.index.json", INF, {"dtype": "float8_e4m3fn"}, "inf, which does not fit"),
    ],
)
def test_a_value_that_does_not_fit_is_told_to_all(shared, name, value, encoding, message):
    hs.export(shared / name, {"u": [1]})
    before = {path.name: path.read_bytes() for path in shared.iterdir()}
    with pytest.raises(hs.CheckpointError, match=f"'u' has the value {message}"):
        hs.export(shared / name, {"u": split([1] * SIZE + [value])}, encoding={"u": encoding})
    assert {path.name: path.read_bytes() for path in shared.iterdir()} == before


@once
@pytest.mark.parametrize(
    ("attrs", "encoding", "number"),
    [
        ({"valid_range": [200.0, 330.0]}, PACKED, 700),
        ({"valid_max": 330}, PACKED, 700),
        ({"valid_min": np.int16(500)}, {}, 280),
    ],
)
def test_a_valid_range_in_other_units_than_the_stored_numbers(shared, attrs, encoding, number):
    with pytest.raises(hs.CheckpointError, match=f"stored as {number} and masked.*valid_range"):
        hs.export(shared / "u.nc", split([NAN, 280]), attrs={"u": attrs}, encoding={"u": encoding})


@once
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_misfit_in_the_last_of_many_blocks(shared, compression):
    values = np.full((SIZE * 3, 1 << 19), 280.0)
    values[-1, -1] = 1e4
    with pytest.raises(hs.CheckpointError, match=r"10000\.0, which does not fit int16"):
        hs.export(shared / "u.nc", split(values), encoding={"u": PACKED}, compression=compression)
    assert os.listdir(shared) == []


@once
@pytest.mark.parametrize(
    ("name", "values", "attrs", "encoding", "message"),
    [
        ("a.nc", [1.0], {"scale_factor": 0.01}, {}, "move that to encoding"),
        ("a.nc", [1.0], {"add_offset": 273}, {"dtype": "int16"}, "move that to encoding"),
        ("a.nc", [1.0], {"_Unsigned": "true"}, {"dtype": "int8"}, "move that to encoding"),
        ("a.nc", [1.0], {"dtype": "bool"}, {}, "turn its float64 values into bools"),
        ("a.nc", [1], {"scale_factor": 2.0}, PACKED, "packed already"),
        ("a.nc", np.int16([700]), {}, PACKED, "unclear whether encoding should pack it"),
        ("a.nc", [1.0], {"_FillValue": 0}, PACKED, "differ in the _FillValue"),
        ("a.nc", [1.0], {}, {"dtype": "int8", "_FillValue": -999}, "that int8 holds"),
        ("a.nc", [1.0], {}, {"dtype": "int8", "_FillValue": NAN}, "that int8 holds"),
        ("a.nc", [1.0], {}, {"scale_factor": 0}, "one finite number other than 0"),
        ("a.nc", [1.0], {}, {"add_offset": "1"}, "one finite number"),
        ("a.nc", [1.0], {}, {"scale": 2}, "has 'scale', but it takes only"),
        ("a.nc", [1.0], {}, {"dtype": "bf16"}, "'bf16' is not a dtype"),
        ("a.nc", [1.0], {}, "int16", "encoding maps names to dicts"),
        ("a.nc", [1.0], {}, {"dtype": bool}, "as bool"),
        ("a.nc", [1j], {}, {"dtype": "float32"}, "nor make them real"),
        ("a.npy", [1.0], {}, PACKED, r"in encoding is not for a \.npy file"),
        ("a.safetensors", [1.0], {}, {"_FillValue": 0}, r"end the name in \.nc"),
        ("a.safetensors", [1.0], {}, {"dtype": "complex128"}, "safetensors cannot hold"),
    ],
)
def test_what_would_be_misread_is_refused(shared, name, values, attrs, encoding, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hs.export(shared / name, {"u": values}, attrs={"u": attrs}, encoding={"u": encoding})
    assert os.listdir(shared) == []


@once
@pytest.mark.parametrize(("pattern", "message"), [("v", "matches none"), ("n*", "by its name")])
def test_an_encoding_that_reaches_no_array(shared, pattern, message):
    with pytest.raises(ValueError, match=message):
        hs.export(shared / "a.nc", {"n": [1]}, encoding={pattern: {"dtype": "f4"}})


@once
@ranks(2)
def test_ranks_that_differ_in_the_encoding(shared):
    with pytest.raises(hs.RankError, match="disagree on encoding"):
        hs.export(shared / "u.nc", [1.0], encoding={"u": {"add_offset": RANK == LAST}})


@once
def test_a_series_packs_each_time(shared):
    series = hs.Series(shared, encoding={"*": PACKED, "rarely": {"dtype": "f4"}})
    series.append(0.125, {"u": split([280, NAN])})
    path = shared / "time-000000000.nc"
    assert (stored(path)[0].tolist(), seen(path, "time")) == ([[700, -32768]], [0.125])
    with pytest.raises(ValueError, match="leave 'time' out of encoding"):
        hs.Series(shared, encoding={"time": {"dtype": "int32"}}).append(0.5, {})

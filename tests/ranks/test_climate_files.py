"""Classic netCDF and Zarr, as netCDF4, zarr and xarray write them."""

import json
import os
import shutil
import sys
import warnings

import netCDF4
import numpy as np
import oracle
import pytest
from job import LAST, RANK, S0, WORLD, check_tensor, line

import hpcshard as hs
from hpcshard.checkpoint.convert import convert_file
from hpcshard.storage.formats import reading

pytestmark = pytest.mark.once

CLASSIC = "NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"
WHOLE = oracle.numbered((6, 5), "float32")


def on_one_rank(action):
    WORLD.Barrier()
    if RANK == 0:
        with warnings.catch_warnings(action="ignore"):
            action()
    WORLD.Barrier()


def check_as_xarray(path, group=None, **options):
    """Compare values, dimensions and attributes."""
    import xarray

    with warnings.catch_warnings(action="ignore"):
        state, infos = hs.load(path, line(), split={"x": "x"}), hs.read_metadata(path)
        data = xarray.open_dataset(path, decode_times=False, group=group, **options)
    with data:
        for name, variable in data.variables.items():
            if variable.dtype.kind in "biufc":
                check_tensor((state[group] if group else state)[name], variable.values)
                info = infos[f"{group}/{name}" if group else name]
                assert (info.dims, info.dtype) == (variable.dims, variable.dtype)
                np.testing.assert_equal(info.attrs, variable.attrs)
    return state


def write_classic(path, kind, records):
    with netCDF4.Dataset(path, "w", format=kind) as file:
        file.title = "odd"
        for name, length in {"time": None, "x": 5, "letters": 3}.items():
            file.createDimension(name, length)
        file.createVariable("g", "f8")[...] = 9.81
        file.createVariable("name", "S1", ("x", "letters"))[...] = b"a"
        for code in ["i1", "i4", "f4", *["u2", "i8"] * (kind == CLASSIC[2]), "f8"]:
            file.createVariable(code, code, ("x",))[...] = WHOLE[1]
        for name in records:
            variable = file.createVariable(name, "i2", ("time", "x"), fill_value=7)
            variable[:6] = WHOLE
            variable.setncatts({"scale_factor": np.float32(0.5), "units": "K", "range": [1.0, 2]})


@pytest.mark.parametrize("records", ["", "u", "uv"])
@pytest.mark.parametrize("kind", CLASSIC)
def test_classic_files_whole_and_truncated(shared, kind, records):
    path = shared / "é.nc"
    on_one_rank(lambda: write_classic(path, kind, records))
    check_as_xarray(path)
    with (
        pytest.warns(UserWarning, match=r"skipped 'name' \(not numeric\)")
        if not RANK
        else warnings.catch_warnings(action="ignore")
    ):
        stored = hs.load(path, decode=False)
    for name in records:
        check_tensor(stored[name], WHOLE.astype("i2"))
    end = path.stat().st_size - 2 * (records == "uv")  # the last record is padded
    if records == "u":
        end = path.read_bytes().rindex(np.array(29, ">i2").tobytes()) + 2
    on_one_rank(lambda: os.truncate(path, end))
    assert hs.read_metadata(path).keys() == stored.keys()
    for size in (end - 1, 100, 5):
        on_one_rank(lambda size=size: os.truncate(path, size))
        with pytest.raises(hs.CheckpointError, match="it is truncated"):
            hs.load(path)


def dataset():
    import xarray

    gaps = np.where(WHOLE % 4 == 1, np.nan, WHOLE)
    variables = {"gaps": gaps, "packed": gaps, "marked": gaps, "count": WHOLE.astype(">i4")}
    variables |= {"wet": WHOLE > 9, "wave": WHOLE * 1j, "none": WHOLE[:, :0]}
    data = xarray.Dataset({n: (("x", "y" if v.size else "z"), v) for n, v in variables.items()})
    data = data.assign(g=9.81, name=("x", list("abcdef"))).assign_attrs(title="odd")
    data.gaps.attrs.update(units="K", range=[1.5, 2.0])
    data.packed.encoding.update(dtype="i2", scale_factor=0.5, add_offset=3.0, _FillValue=-99)
    data.marked.encoding.update(_FillValue=1e20)
    return data.assign_coords(x=np.datetime64("2030-01-01") + np.arange(6))


@pytest.mark.parametrize("version", [2, 3])
def test_stores_that_xarray_writes(shared, version):
    path = shared / "a.zarr"
    on_one_rank(
        lambda: [dataset().to_zarr(path, zarr_format=version, group=g) for g in (None, "g2")]
    )
    for group in (None, "g2"):
        state = check_as_xarray(path, group, engine="zarr")
    assert "name" not in state
    check_tensor(hs.load(path / "g2" / "count")["count"], WHOLE.astype("i4"))
    convert_file(path, shared / "a.nc", None, {}, ["gaps", "g2/packed", "marked", "wet", "x"])
    if RANK == 0:
        with netCDF4.Dataset(shared / "a.nc") as file:
            assert (file.title, file["g2"].title, file["gaps"].units) == ("odd", "odd", "K")
            assert file["g2/packed"].dimensions == ("x", "y") and file["g2/packed"].dtype == "i2"
            for name in ("g2/packed", "marked"):
                assert np.array_equal(file[name][...].filled(np.nan), dataset().gaps, True)


def store(path, version=3, values=WHOLE, **options):
    def write():
        import zarr

        group = zarr.open_group(path, mode="w", zarr_format=version)
        group.create_array("rest", data=WHOLE)
        options.setdefault("chunks", (3, 5))
        array = group.create_array(
            "u", shape=options.pop("shape", WHOLE.shape), dtype="f4", **options
        )
        array[: len(values), : values.shape[1]] = values

    on_one_rank(write)
    return path


@pytest.mark.parametrize(
    ("version", "options", "fill"),
    [
        (2, {"fill_value": 0, "order": "F"}, 0),
        (2, {"fill_value": None}, 0),
        (2, {"fill_value": -1, "attributes": {"_ARRAY_DIMENSIONS": ["x", "y"]}}, np.nan),
        (3, {"fill_value": -1, "dimension_names": ["x", None]}, -1),
        (3, {"fill_value": -1, "chunks": (1, 5), "shards": (4, 5)}, -1),
        (3, {"fill_value": -1, "attributes": {"_FillValue": -1.0, "a": {"b": None}}}, np.nan),
    ],
)
def test_missing_chunks_give_the_fill_value(shared, version, options, fill):
    path = store(shared / "a", version, WHOLE[:3], **options)
    expected = np.concatenate([WHOLE[:3], np.full((3, 5), fill, "f4")])
    check_tensor(hs.load(path, line(), [S0])["u"], expected)


def test_a_huge_sparse_store_costs_what_it_holds(shared):
    path = store(shared / "a", shape=(10**9, 10**6), chunks=(100, 100))
    check_tensor(hs.load(path, keys="u", index={"u": np.s_[:6, :5]})["u"], WHOLE)
    with reading(str(path)) as reader:
        assert list(reader.find_damage()) == []


def codecs(name):
    import numcodecs
    from zarr.codecs import BloscCodec, ShardingCodec

    first = ShardingCodec(chunk_shape=(1, 5), index_location="start")
    return {
        "blosc 2": {"version": 2, "compressors": numcodecs.Blosc()},
        "blosc 3": {"compressors": BloscCodec()},
        "zlib": {"version": 2, "compressors": numcodecs.Zlib()},
        "zstd": {},
        "plain": {"compressors": None},
        "shards": {"chunks": (1, 5), "shards": (3, 5)},
        "index first": {"serializer": first, "compressors": None},
    }[name]


@pytest.mark.parametrize(
    "name", ["blosc 2", "blosc 3", "zlib", "zstd", "plain", "shards", "index first"]
)
def test_a_truncated_chunk_is_an_error(shared, name):
    path = store(shared / "a", **codecs(name))
    check_tensor(hs.load(path, line(), [S0])["u"], WHOLE)
    chunk = path / "u" / ("1.0" if name in ("blosc 2", "zlib") else "c/1/0")
    for size in (chunk.stat().st_size - 4, 0):
        on_one_rank(lambda size=size: os.truncate(chunk, size))
        for index in (None, {"u": 5}):
            with pytest.raises(hs.CheckpointError, match=r"reading 'u'.*truncated"):
                hs.load(path, line(), [S0], index=index)
    with reading(str(path)) as reader:
        assert [found for found, _ in reader.find_damage()] == ["u"]
    on_one_rank(lambda: (chunk.unlink(), chunk.symlink_to("not fetched")))
    with pytest.raises(hs.CheckpointError, match="leads nowhere"):
        hs.load(path)


@pytest.mark.parametrize("version", [2, 3])
def test_an_unknown_codec_is_named(shared, version):
    path = store(shared / "a", version)
    metadata = path / "u" / (".zarray" if version == 2 else "zarr.json")
    on_one_rank(
        lambda: metadata.write_text(
            metadata.read_text().replace('"zstd"', '"squeeze"').replace('"blosc"', '"squeeze"')
        )
    )
    with pytest.raises(hs.CheckpointError, match=r"'u'.*codec.*squeeze.*load the rest with keys"):
        hs.load(path)
    with pytest.raises(hs.CheckpointError, match="squeeze"):
        hs.load_into(path, {"u": np.zeros_like(WHOLE)}, strict=False)
    check_tensor(hs.load(path, keys="rest")["rest"], WHOLE)
    on_one_rank(lambda: metadata.write_text(json.dumps({})[:1]))
    with pytest.raises(hs.CheckpointError, match=r"'u'.*JSONDecodeError"):
        hs.load(path)


def test_a_store_that_is_removed_does_not_read_as_fill_values(shared):
    path = store(shared / "a")
    with pytest.raises(hs.CheckpointError):
        hs.load(path, line(), lambda *_: on_one_rank(lambda: shutil.rmtree(path, True)))


def test_a_missing_library_is_named(shared, monkeypatch):
    import hpcshard.storage.zarr

    path = store(shared / "a", values=np.ones((1, 1)), shape=(600, 500), chunks=(5, 500))
    on_one_rank(lambda: write_classic(shared / "a.nc", CLASSIC[0], ""))
    monkeypatch.delitem(sys.modules, "hpcshard.storage.zarr.nodes", raising=False)
    monkeypatch.delattr(hpcshard.storage.zarr, "nodes", raising=False)
    monkeypatch.setitem(sys.modules, "netCDF4", None)
    if RANK == LAST:
        monkeypatch.setitem(sys.modules, "zarr", None)
    for file, extra in ((path, "zarr"), (shared / "a.nc", "netcdf")):
        with pytest.raises(hs.CheckpointError, match=rf"pip install 'hpcshard\[{extra}\]'"):
            hs.load(file, line(), [S0])

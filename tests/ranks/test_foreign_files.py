"""Files that other programs wrote, and safetensors as output."""

import json
import warnings

import h5py
import numpy as np
import oracle
import pytest
import safetensors.numpy
from job import RANK, S0, S1, WORLD, R, check, check_tensor, grid, line

import hpcshard as hs

pytestmark = pytest.mark.once

WHOLE = oracle.numbered((3, 900, 700), "float32")


def written(path, write):
    if RANK == 0:
        write(path)
    WORLD.Barrier()
    return path


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": ">f4"},
        {"chunks": (2, 128, 99)},
        {"chunks": WHOLE.shape, "compression": "gzip", "shuffle": True, "compression_opts": 1},
    ],
    ids=["plain", "big-endian", "chunked", "compressed"],
)
def test_hdf5(shared, driver, options):
    def write(path):
        with h5py.File(path, "w", userblock_size=1024) as file:
            file.create_dataset("fields/u", data=WHOLE, **options).attrs["units"] = "m/s"

    path = written(shared / "data.NPY", write)
    x = hs.load(path, driver=driver)["fields"]["u"]
    assert (x.placements, x.mesh) == ([R], line())
    check_tensor(x, WHOLE)
    index = np.s_[1:, 100:890:7]
    check_tensor(
        hs.load(path, grid(), {"*/u": [S1, hs.Shard(2)]}, index={"*": index}, driver=driver)[
            "fields"
        ]["u"],
        WHOLE[index],
    )
    info = hs.read_metadata(path)["fields/u"]
    assert (info.shape, info.dtype, info.layout, info.attrs) == (
        WHOLE.shape,
        "float32",
        None,
        {"units": "m/s"},
    )


def test_what_is_not_numeric_is_skipped_by_name(shared):
    def write(path):
        with h5py.File(path, "w") as file:
            file.update(scalar=2.5, empty=np.zeros((0, 3)), flags=[True], waves=[1j], text="words")
            file.update(table=np.zeros(2, "i4,f4"), nothing=h5py.Empty("f4"), loop=file["/"])
            file.update(alias=h5py.SoftLink("/scalar"), broken=h5py.SoftLink("/gone"))
            file.create_dataset("unwritten", (4,), "i2", fillvalue=7)

    with pytest.warns(UserWarning, match="skipped 'broken'.*'loop'.*'nothing'.*'table'.*'text'"):
        state = hs.load(written(shared / "a.h5", write))
    with pytest.warns(UserWarning, match=r"skipped 'table' \(not numeric\)$"):
        assert list(hs.load(shared / "a.h5", keys="*a[bv]*")) == ["waves"]
    expected = {
        "alias": 2.5,
        "empty": np.zeros((0, 3)),
        "flags": [True],
        "scalar": 2.5,
        "unwritten": np.full(4, 7, "i2"),
        "waves": [1j],
    }
    assert list(state) == list(expected)
    for name, whole in expected.items():
        check_tensor(state[name], whole)


def test_links_and_virtual_datasets(shared, driver):
    def write(path):
        with h5py.File(shared / "source.h5", "w") as file:
            file["a"] = np.arange(6)
        virtual = h5py.VirtualLayout((6,), int)
        virtual[:] = h5py.VirtualSource("source.h5", "a", (6,))
        with h5py.File(path, "w") as file:
            file.create_virtual_dataset("virtual", virtual)
            file["external"], file["circle"] = (
                h5py.ExternalLink("source.h5", "a"),
                h5py.SoftLink("/circle"),
            )
            file["v1/a"] = file[b"caf\xe9"] = np.arange(6)
            file["latest"] = file["v1"]

    with pytest.warns(UserWarning, match="skipped 'circle'"):
        state = hs.load(path := written(shared / "a.h5", write), line(), [S0])
    for x in (
        state["virtual"],
        state["external"],
        state["v1"]["a"],
        state["latest"]["a"],
        state["caf\udce9"],
    ):
        check_tensor(x, np.arange(6))
    WORLD.Barrier()
    written(shared / "source.h5", lambda source: source.unlink())
    with pytest.raises(hs.CheckpointError, match="its source 'source.h5' is missing"):
        hs.load(path, keys=["virtual"])


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
def test_npy(shared, order, dtype):
    path = written(
        shared / "field.npy", lambda path: np.save(path, np.array(WHOLE, dtype, order=order))
    )
    check_tensor(hs.load(path, grid(), [S1, S0])["field"], WHOLE)
    check_tensor(
        hs.load(path, line(), [S0], index={"field": np.s_[2, 5:, ::3]})["field"], WHOLE[2, 5:, ::3]
    )


ARRAYS = {
    name: oracle.values((5, 3), name)
    for name in oracle.DTYPES
    if name != "complex128" and "float8" not in name
}
ARRAYS |= {"h.0/big": WHOLE, "scalar": np.array(2.0), "empty": np.zeros((0, 2))}


def test_safetensors_in(shared):
    path = written(
        shared / "model.bin",
        lambda path: safetensors.numpy.save_file(ARRAYS, path, {"format": "pt"}),
    )
    state = hs.load(path, line(), lambda path, info: [S1] if info.shape else None)
    assert state.keys() == ARRAYS.keys()
    for name, whole in ARRAYS.items():
        check_tensor(state[name], whole)
    assert hs.read_metadata(path)["scalar"].attrs == {"format": "pt"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_safetensors_with_an_index(shared, encoding):
    def write(path):
        files = {name: f"part-{k % 2}.safetensors" for k, name in enumerate(ARRAYS)}
        for file in set(files.values()):
            safetensors.numpy.save_file(
                {n: a for n, a in ARRAYS.items() if files[n] == file}, shared / file
            )
        path.write_text(json.dumps({"metadata": {}, "weight_map": files}, indent=2), encoding)

    path = written(shared / "model.safetensors.index.json", write)
    state = hs.load(path)
    for name, whole in ARRAYS.items():
        check_tensor(state[name], whole)
    WORLD.Barrier()
    written(shared / "part-1.safetensors", lambda part: part.unlink())
    with pytest.raises(hs.CheckpointError, match="its part 'part-1.safetensors' is missing"):
        hs.load(path)


def test_safetensors_out(shared):
    state = {
        name: hs.shard_tensor(whole, line(), [S1] if whole.ndim else [])
        for name, whole in ARRAYS.items()
    }
    hs.save(path := shared / "out.SafeTensors", {"model": state, "layers": [np.arange(3)]})
    found = safetensors.numpy.load_file(path)
    check(found.pop("layers.0"), np.arange(3))
    assert len(found) == len(ARRAYS)
    for name, whole in ARRAYS.items():
        check(found[f"model.{name}"], whole)
    target = hs.load_into(path, {"layers": [np.zeros(3, int)]}, strict=False)
    check(target["layers"][0], np.arange(3))
    for bad, message in (
        ({"step": 1}, "'step' is int"),
        ({"z": np.ones(1, complex)}, "complex128"),
        ({"a.b": WHOLE, "a": {"b": WHOLE}}, "taken"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            hs.save(path, bad)
    eights = oracle.values((4,), "float8_e4m3fn")
    hs.save(shared / "b.safetensors", {"x": eights})
    assert safetensors.deserialize((shared / "b.safetensors").read_bytes()) == [
        ("x", {"dtype": "F8_E4M3", "shape": [4], "data": eights.tobytes()})
    ]


def test_files_of_other_projects(cases):
    loaded = 0
    for path in sorted((cases / "hdf5").iterdir()):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            state = hs.load(path, line(), lambda _, info: [S0] if info.shape else [R], decode=False)
        with h5py.File(path, locking=False) as file:
            for name, x in state.items():
                check_tensor(x, file[name][()].astype(x.dtype))
                loaded += 1
    assert loaded >= 8

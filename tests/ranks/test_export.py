"""Exports, read back by the libraries that own the formats."""

import json
import os
import random
import resource

import h5py
import ml_dtypes
import netCDF4
import numpy as np
import oracle
import pytest
import safetensors
import safetensors.numpy
from job import LAST, RANK, S0, S1, SIZE, WORLD, P, check_tensor, line, put, ranks, tensor

import hpcshard as hs

once = pytest.mark.once
PACKINGS = pytest.mark.parametrize("compression", [None, "gzip"])
FIELD = oracle.numbered((5, 7), "float32")
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def split(whole, placement=S1):
    layout = hs.Layout(whole.shape, line(), [placement])
    return tensor(oracle.part(whole, layout, RANK), layout, whole.dtype)


def opened(path):
    file = netCDF4.Dataset(path, auto_complex=True)
    file.set_auto_maskandscale(False)
    return file


def listing(folder):
    names = sorted(os.listdir(folder))
    WORLD.Barrier()
    return names


@PACKINGS
def test_any_layout_gives_the_whole_array(shared, compression):
    rng, arrays, wholes = random.Random(1), {}, {}
    for number in range(12):
        shape = [rng.choice([0, 1, 2, 5, 9, 9]) for _ in range(rng.randrange(4))]
        layout = oracle.random_layout(rng, tuple(shape), oracle.random_mesh(rng, SIZE))
        whole = wholes[f"a{number}"] = oracle.numbered(layout.shape, "int32")
        arrays[f"a{number}"] = tensor(oracle.part(whole, layout, RANK), layout, whole.dtype)
    wholes["large"] = oracle.numbered((3, 701, 1001), "float32") // 1000  # a short last block
    arrays["large"] = split(wholes["large"])
    wholes["sum"] = FIELD * SIZE
    arrays["sum"] = tensor(FIELD, hs.Layout(FIELD.shape, line(), [P]), FIELD.dtype)
    hs.export(shared / "a.nc", arrays, compression=compression)
    with opened(shared / "a.nc") as file:
        assert file.variables.keys() == wholes.keys()
        assert file["large"].filters()["zlib"] == bool(compression)
        for name, whole in wholes.items():
            oracle.assert_same(np.asarray(file[name][...]), whole)
    assert (os.path.getsize(shared / "a.nc") < 1e6) == bool(compression)


@pytest.mark.parametrize("async_op", [False, True])
def test_a_file_describes_itself(shared, async_op):
    u, y, history = split(FIELD), np.linspace(0, 1, 5), ["made", "tested"]
    task = hs.export(
        shared / "a.h5",
        {"u": u, "v": put(-FIELD), "step": 3, "profile": split(FIELD[0], S0)},
        dims={"profile": "x", "*": ("y", "x")},
        coords={"y": y, "x": split(np.arange(7), S0)},
        attrs={
            "*": {"units": "1", "source": "a test"},
            "u": {"units": "m s⁻¹", "accuracy": np.float32(2), "_FillValue": -1},
            "y": {"range": [0.0, 1.0], "comment": ""},
            "/": {"history": history, "restarted": True},
        },
        async_op=async_op,
    )
    u.local[...], y[...], history[0] = 0, 0, "changed"
    task.wait()
    with opened(shared / "a.h5") as file:
        assert file.data_model == "NETCDF4" and not file.groups
        assert {name: len(dim) for name, dim in file.dimensions.items()} == {"y": 5, "x": 7}
        dims = {name: "".join(variable.dimensions) for name, variable in file.variables.items()}
        assert dims == {"y": "y", "x": "x", "u": "yx", "v": "yx", "step": "", "profile": "x"}
        oracle.assert_same(file["u"][...], FIELD)
        oracle.assert_same(file["y"][...], np.linspace(0, 1, 5))
        assert file["x"][...].tolist() == list(range(7)) and file["step"][...] == 3
        assert vars(file) == {"history": ["made", "tested"], "restarted": 1}
        assert vars(file["v"]) == {"units": "1", "source": "a test"}
        assert (file["u"].units, file["u"].source) == ("m s⁻¹", "a test")
        assert file["u"].accuracy.dtype == file["u"]._FillValue.dtype == np.float32
        assert (file["y"].range.tolist(), file["y"].comment) == ([0, 1], "")
    check_tensor(hs.load(shared / "a.h5", line(), [S0], keys=["v"])["v"], -FIELD)


@once
@PACKINGS
def test_every_dtype(shared, compression):
    wholes = {name: oracle.values((4, 3), name) for name in oracle.DTYPES}
    hs.export(shared / "a.nc", {n: split(w) for n, w in wholes.items()}, compression=compression)
    with opened(shared / "a.nc") as file:
        for name, whole in wholes.items():
            stored = "int8" if name == "bool" else "f4" if oracle.is_narrow(whole.dtype) else name
            oracle.assert_same(file[name][...], whole.astype(stored))
        assert file["bool"].getncattr("dtype") == "bool"


@once
def test_groups_and_their_dimensions(shared):
    arrays = {
        "coarse": {"u": split(FIELD), "x": np.arange(7)},
        "fine": {"u": np.zeros((5, 14))},
        "y": np.ones((2, 5)),
        "layers": [np.zeros(3), [1.5, 2.5]],
        "e\u0301": 1.0,
    }
    dims = {"*/u": ("y", "x"), "y": ("member", "y")}
    hs.export(shared / "a.nc", arrays, dims=dims, attrs={"fine": {"level": 1}})
    with opened(shared / "a.nc") as file:
        assert list(file.dimensions) == ["y", "member", "dim_0_3", "dim_0_2"]
        assert [len(file[group].dimensions["x"]) for group in ("coarse", "fine")] == [7, 14]
        assert file["coarse/x"].dimensions == ("x",) and file["y"].dimensions == ("member", "y")
        assert file["layers/1"][...].tolist() == [1.5, 2.5] and file["\u00e9"][...] == 1
        assert (vars(file["fine"]), vars(file["fine/u"])) == ({"level": 1}, {})
    assert hs.load(shared / "a.nc")["y"].shape == (2, 5)


@once
@PACKINGS
def test_netcdf_can_go_on_writing_the_file(shared, compression):
    many = {f"note{k}": "long" * 20_000 for k in range(10)}
    arrays = {f"u{k}": split(FIELD) for k in range(20)}
    hs.export(shared / "a.nc", arrays, dims=["y", "x"], attrs={"/": many}, compression=compression)
    if RANK == 0:
        with netCDF4.Dataset(shared / "a.nc", "a") as file:
            file.createVariable("v", "f4", ("y", "x"))[...] = FIELD
            file["u7"][0] = -1
        with opened(shared / "a.nc") as file:
            assert vars(file) == many
            oracle.assert_same(file["v"][...], FIELD)
            oracle.assert_same(file["u7"][...], np.where(np.arange(5)[:, None], FIELD, -1))


@once
def test_an_index_of_many_chunks(shared):
    whole = np.broadcast_to(np.arange(70, dtype="u1")[:, None], (70, 4 << 20))
    x = hs.dtensor_from_local(np.array_split(whole, SIZE)[RANK], line(), [S0], shape=whole.shape)
    hs.export(shared / "a.nc", {"x": x}, compression="gzip")
    with h5py.File(shared / "a.nc") as file:
        assert file["x"].id.get_num_chunks() == 70
        assert file["x"][RANK::SIZE, -1].tolist() == list(range(RANK, 70, SIZE))


@once
def test_noise_with_a_quiet_part_still_shrinks(shared):
    whole = np.random.default_rng(0).integers(0, 1 << 32, (8, 1 << 16), "u4")
    whole[:, 1 << 15 :] = 0
    hs.export(shared / "a.nc", {"x": split(whole)}, compression="gzip")
    with opened(shared / "a.nc") as file:
        oracle.assert_same(file["x"][...], whole)
    assert os.path.getsize(shared / "a.nc") < 0.6 * whole.nbytes


def test_npy(shared):
    whole = oracle.numbered((1100, 1001), "float32")
    hs.export(shared / "a.npy", split(whole))
    oracle.assert_same(np.load(shared / "a.npy"), whole)
    for whole in (np.array(True), np.empty((0, 3), "c8"), FIELD.astype(">f2").T):
        hs.export(shared / "b.NPY", {"b": whole})
        oracle.assert_same(np.load(shared / "b.NPY"), whole.astype(whole.dtype.name))
        WORLD.Barrier()
    hs.export(shared / "c.npy", split(FIELD.astype(ml_dtypes.bfloat16)))
    oracle.assert_same(np.load(shared / "c.npy"), FIELD)


@once
def test_safetensors(shared):
    tied = split(FIELD.astype(ml_dtypes.bfloat16))
    state = {"embed": tied, "layers": [{"w": split(FIELD)}], "head": tied}
    hs.export(shared / "m.safetensors", state, attrs={"/": {"step": 7, "by": "me"}})
    found = dict(safetensors.deserialize((shared / "m.safetensors").read_bytes()))
    assert found.keys() == {"embed", "layers.0.w", "head"} and found["head"] == found["embed"]
    assert (found["head"]["dtype"], found["head"]["shape"]) == ("BF16", [5, 7])
    assert found["head"]["data"] == FIELD.astype(ml_dtypes.bfloat16).tobytes()
    with safetensors.safe_open(shared / "m.safetensors", "np") as file:
        assert file.metadata() == {"format": "pt", "step": "7", "by": "me"}


def model(value=0):
    sizes = {"a": 100, "b": 100, "huge": 1000, "c": 150, "empty": 0, "d": 100, "e": 1}
    return {name: np.arange(size, dtype="f4") + value for name, size in sizes.items()}


def check_model(folder, wholes):
    """Compare the files with the arrays, and return the names of those in each."""
    index, parts = json.loads((folder / INDEX).read_text()), []
    assert index["metadata"] == {"total_size": sum(w.nbytes for w in wholes.values())}
    assert index["weight_map"].keys() == wholes.keys()
    files = sorted(set(index["weight_map"].values()))
    for number, name in enumerate(files, start=1):
        assert name == f"model-{number:05d}-of-{len(files):05d}.safetensors"
        with safetensors.safe_open(folder / name, "np") as file:
            assert file.metadata() == {"format": "pt"}
            parts.append(sorted(file.keys()))
            for key in parts[-1]:
                assert index["weight_map"][key] == name
                oracle.assert_same(file.get_tensor(key), wholes[key])
    assert [name for name in listing(folder) if "other" not in name] == [*files, INDEX]
    return parts


def test_an_index_replaces_the_files_of_the_one_before(shared):
    other = shared / "other-model-00001-of-00009.safetensors"
    other.touch()
    for value, most, parts in [
        (0, 1000, [["a", "b"], ["huge"], ["c", "d", "empty"], ["e"]]),
        (1, 1000, [["a", "b"], ["huge"], ["c", "d", "empty"], ["e"]]),
        (2, None, [sorted(model())]),
    ]:
        state = {name: split(whole, S0) for name, whole in model(value).items()}
        hs.export(shared / INDEX, state, max_file_bytes=most)
        assert check_model(shared, model(value)) == parts
    assert other.exists()
    check_tensor(hs.load(shared / INDEX)["huge"], model(2)["huge"])


@once
def test_an_index_leaves_the_targets_of_links_alone(shared):
    if RANK == 0:
        (shared / "other").write_text("a blob in a cache")
        for name in (INDEX, "model-00001-of-00001.safetensors"):
            (shared / name).symlink_to("other")
    hs.export(shared / INDEX, model())
    check_model(shared, model())
    assert (shared / "other").read_text() == "a blob in a cache"


def write_index(path, *names):
    path.write_text(json.dumps({"metadata": {}, "weight_map": {name: name for name in names}}))


@pytest.mark.parametrize("write", [hs.export, hs.save])
def test_either_form_replaces_the_other(shared, write):
    hs.export(shared / SINGLE, model())
    if RANK == 0:
        (shared / SINGLE).chmod(0o600)
    hs.export(shared / INDEX, model(1), max_file_bytes=1000)
    assert {path.stat().st_mode & 0o777 for path in shared.iterdir()} == {0o600}
    assert len(check_model(shared, model(1))) == 4
    write(shared / SINGLE, model(2))
    assert listing(shared) == [SINGLE] and (shared / SINGLE).stat().st_mode & 0o777 == 0o600
    check_tensor(hs.load(shared)["huge"], model(2)["huge"])


@once
@pytest.mark.parametrize("name", [SINGLE, INDEX])
def test_only_that_models_files_are_removed(shared, name):
    """Its index names some of the others, and a second index names one of its numbered files."""
    ours = ["model.safetensors-00001-of-00002.safetensors", "model-00002-of-00007.safetensors"]
    named = ["config.json", "vision.safetensors", "base-00001-of-00001.safetensors"]
    named += ["model-00001-of-00003.safetensors", "sub/model-00001-of-00002.safetensors"]
    unnamed = ["model-v2-00001-of-00002.safetensors", "model.fp16-00001-of-00002.safetensors"]
    unnamed += ["model.fp16.safetensors", "model-1-of-2.safetensors", f"best{INDEX[5:]}"]
    if RANK == 0:
        (shared / "sub").mkdir()
        for other in ours + named + unnamed:
            (shared / other).touch()
        write_index(shared / INDEX, ours[0], *named)
        write_index(shared / unnamed[-1], "model-00001-of-00003.safetensors")
    hs.export(shared / name, model())
    new = {name, "model-00001-of-00001.safetensors"} if name == INDEX else {name}
    left = {str(path.relative_to(shared)) for path in shared.rglob("*.*")}
    assert left == {*named, *unnamed, *new}


@once
@pytest.mark.parametrize("part", [SINGLE, "model-00001-of-00001.safetensors"])
def test_a_file_that_another_index_names_is_not_replaced(shared, part):
    hs.export(shared / part, model())
    if RANK == 0:
        write_index(shared / "best.safetensors.index.json", part)
    with pytest.raises(hs.CheckpointError, match=r"which 'best\.safetensors\.index\.json' names"):
        hs.export(shared / INDEX, model(1))
    assert listing(shared) == ["best.safetensors.index.json", part]


@once
def test_a_single_file_that_is_a_link_to_its_only_part(shared):
    hs.export(shared / INDEX, model())
    if RANK == 0:
        (shared / SINGLE).symlink_to("model-00001-of-00001.safetensors")
    hs.export(shared / SINGLE, model(1))
    check_tensor(hs.load(shared)["huge"], model(1)["huge"])
    hs.export(shared / INDEX, model(2))
    check_model(shared, model(2))


@once
def test_lists_keep_their_integers(shared):
    ids = [1, 2**63 + 1]
    arrays = {"id": ids, "deep": [(np.int8(1), np.uint64(ids[1]))], "real": [0.5, 2**63]}
    hs.export(shared / "a.nc", arrays, coords={"x": ids}, attrs={"id": {"range": ids}})
    with opened(shared / "a.nc") as file:
        found = file["id"][...], file["deep"][0], file["x"][...], file["id"].range
        assert [(array.dtype, array.tolist()) for array in found] == [("uint64", ids)] * 4
        assert file["real"][...].tolist() == [0.5, 2**63]


@ranks(2)
def test_replicas_that_differ(shared):
    layout = hs.Layout(FIELD.shape, line(), [hs.Replicate()])
    arrays = {"u": tensor(FIELD + RANK, layout, FIELD.dtype), "seed": RANK + 7}
    with pytest.raises(hs.RankError, match=r"replicas differ.*first=\['seed', 'u'\]"):
        hs.export(shared / "a.nc", arrays, first="seed")
    assert listing(shared) == []
    hs.export(shared / "a.nc", arrays, first=["u", "s*"])
    with opened(shared / "a.nc") as file:
        oracle.assert_same(file["u"][...], FIELD)
        assert file["seed"][...] == 7


U = {"u": FIELD}


@once
@pytest.mark.parametrize(
    ("name", "arrays", "options", "message"),
    [
        ("a.zarr", U, {}, r"ends in none of \.nc.*use save"),
        ("a.npy", U | {"v": FIELD}, {}, "holds one array, but there are 2"),
        ("a.npy", U, {"coords": {"x": [1]}}, r"coords is not for a \.npy file"),
        ("a.safetensors", U, {"compression": "gzip"}, r"end the name in \.nc"),
        ("a.safetensors", U, {"max_file_bytes": 9}, r"end the name in \.safetensors\.index\.json"),
        ("a.safetensors", U, {"attrs": {"u": {"a": "b"}}}, "only for the whole file"),
        ("a.safetensors", {"z": np.zeros(1, "c16")}, {}, "complex128"),
        (INDEX, U, {"max_file_bytes": "5GB"}, "max_file_bytes"),
        (INDEX, U, {"max_file_bytes": 0}, "max_file_bytes"),
        (INDEX, {"a.b": FIELD, "a": {"b": FIELD}}, {}, "'a.b' is taken"),
        ("a.nc", U, {"compression": "zstd"}, "'gzip' or None, not 'zstd'"),
        ("a.nc", U, {"dims": {"u": ("x",)}}, r"\('x',\) and 'u' has shape \(5, 7\)"),
        ("a.nc", U, {"dims": {"*": "xy"}}, r"\('xy',\) and 'u' has shape \(5, 7\)"),
        ("a.nc", U, {"dims": {"U": ("y", "x")}}, "'U', which matches none of the arrays: 'u'"),
        ("a.nc", U, {"dims": {"u": (0, 1)}}, "a name for each axis"),
        ("a.nc", U, {"dims": {"u": ("x", "x")}}, "'x' has 5 in 'u' and 7 in 'u'"),
        ("a.nc", U, {"dims": ("y", "x"), "coords": {"x": [1]}}, "'x' has 1 in 'x' and 7 in 'u'"),
        ("a.nc", U, {"dims": ("y", "x/z")}, "the dimension 'x/z' is not a netCDF name"),
        ("a.nc", {"x": U}, {"dims": ("y", "x")}, "both a dimension and a group"),
        ("a.nc", U, {"coords": {"x": FIELD}}, "must have one axis"),
        ("a.nc", U, {"coords": {"x": ["a", "b"]}}, "must be plain numbers"),
        ("a.nc", U, {"coords": {"t": np.zeros(2, "M8[s]")}}, "days since"),
        ("a.safetensors", [FIELD, FIELD], {}, "must be a dict"),
        ("a.nc", U, {"coords": {"u": [1]}}, "both a coordinate and one of the arrays"),
        ("a.nc", U, {"attrs": {"title": "mine"}}, r"attrs=\{'/': \{'title'"),
        ("a.nc", U, {"attrs": {"u": {"a": None}}}, "'a' of 'u' must be a string, a real number"),
        ("a.nc", U, {"attrs": {"u": {"a": [1, "m"]}}}, "a flat list"),
        ("a.nc", U, {"attrs": {"u": {"a": FIELD}}}, "a flat list"),
        ("a.nc", U, {"attrs": {"u": {"a": "x\0y"}}}, "NUL"),
        ("a.nc", U, {"attrs": {"u": {"NAME": "x"}}}, "keeps for itself"),
        ("a.nc", {"n": [1]}, {"attrs": {"n": {"_FillValue": np.nan}}}, "that int64 holds, not nan"),
        ("a.nc", U, {"attrs": {"u": {"_Format": "x"}}}, "keeps for itself"),
        ("a.nc", U, {"attrs": {"/": {"_nczarr_attr": "x"}}}, "keeps for itself"),
        ("a.nc", U, {"attrs": {"u": {"_QuantizeBitRoundNumberOfSignificantBits": "x"}}}, "integer"),
        ("a.nc", U, {"attrs": {"u": {"e\u0301": 1, "\u00e9": 2}}}, "another's name"),
        ("a.nc", {"b": [True]}, {"attrs": {"b": {"dtype": "flag"}}}, "mark it as bool"),
        ("a.nc", U, {"dims": ("y", "_hpcshard")}, "the dimension '_hpcshard' is taken"),
        ("a.nc", {"_PFNC_FLOAT_COMPLEX_TYPE": 1}, {}, "is taken"),
        ("a.nc", {"This is a netCDF dimension but not a netCDF variable": 1}, {}, "for itself"),
        ("a.nc", {"x" * 250: FIELD}, {"dims": ("y", "x" * 250)}, "at most 240 bytes"),
        ("a.npy", [-1, 2**63 + 1], {}, "float64 would round 9223372036854775809"),
        ("a.nc", U, {"coords": {"x": [0.5, 2**53 + 1]}}, "would round"),
        ("a.nc", U, {"attrs": {"u": {"a": [0.5, 2**53 + 1]}}}, "'a' of 'u'.*would round"),
        ("a.nc", U, {"attrs": {"u": {"a": np.ma.array([1], mask=True)}}}, "mask would be lost"),
        ("a.nc", {"a/b": FIELD}, {}, "the key 'a/b' is not a netCDF name"),
        ("a.nc", {"1": FIELD, 1: FIELD}, {}, "is taken"),
        ("a.nc", {"_hpcshard": FIELD}, {}, "is taken"),
        ("a.nc", {"title": "mine"}, {}, "'title' is str; give text in attrs"),
        ("a.nc", {"seed": hs.PerRank(1)}, {}, "'seed' is PerRank"),
        ("a.nc", {"ragged": [[1], [2, 3]]}, {}, "'ragged'"),
    ],
)
def test_what_cannot_be_written_is_refused(shared, name, arrays, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hs.export(shared / name, arrays, **options)
    assert listing(shared) == []


@once
@ranks(2)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compression": "gzip"}, "compression"),
        ({"compression": 4}, "'gzip' or None"),
        ({"dims": ("y", "x")}, "dims"),
        ({"attrs": {"/": {"rank": LAST}}}, "attrs"),
        ({"coords": {"x": [2]}}, "disagree on 'x'"),
    ],
)
def test_ranks_that_differ_are_all_told(shared, options, message):
    with pytest.raises((hs.RankError, ValueError), match=message):
        hs.export(shared / "a.nc", U, **{"coords": {"x": [1]}, **(options if RANK == LAST else {})})
    assert listing(shared) == []


@once
@pytest.mark.parametrize("failing", [0, LAST])
@pytest.mark.parametrize(
    ("name", "options"),
    [("a.nc", {}), ("a.nc", {"compression": "gzip"}), (INDEX, {"max_file_bytes": 100})],
)
def test_a_write_that_fails_harms_no_file(shared, name, options, failing):
    """The kernel refuses that rank's writes past 64 KiB, as a full disk or a quota would."""
    hs.export(shared / name, {"u": FIELD, "v": FIELD}, **options)
    before = {path.name: path.read_bytes() for path in shared.iterdir()}
    noise = split(oracle.values((SIZE * 1024, 1024), "float32"), S0)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if failing == RANK:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, limits[1]))
    try:
        with pytest.raises(hs.CheckpointError, match=r"cannot export .*File too large"):
            hs.export(shared / name, {"u": -FIELD, "v": noise}, **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path.name: path.read_bytes() for path in shared.iterdir()} == before


@once
@ranks(2)
def test_groups_export_side_by_side(shared):
    members = hs.ProcessMesh(range(RANK % 2, SIZE, 2))
    x = hs.shard_tensor(FIELD + RANK % 2, members, [S1])
    hs.export(shared / f"{RANK % 2}.nc", x, compression="gzip", group=members)
    with opened(shared / f"{RANK % 2}.nc") as file:
        oracle.assert_same(file[str(RANK % 2)][...], FIELD + RANK % 2)

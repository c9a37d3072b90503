"""load_into's rename, tied weights that a file has once, and folders."""

import collections
import json

import h5py
import numpy as np
import oracle
import pytest
import safetensors.numpy
from job import LAST, RANK, S0, S1, SIZE, WORLD, check, check_tensor, line, ranks

import hpcshard as hs

TOLD = TypeError, ValueError, hs.RankError
WHOLE = oracle.numbered((5, 3), "float32")


def blank(placement=S0, dtype="float32", shape=WHOLE.shape):
    return hs.zeros(shape, line(), [placement], dtype=dtype)


@pytest.mark.once
def test_rename_moves_arrays_values_and_what_holds_them(shared):
    Moments = collections.namedtuple("Moments", "mean square")
    old = {
        "net": {"a/b": WHOLE, "layers": [WHOLE + 1, WHOLE + 2]},
        "optim": {"state": {0: Moments(WHOLE + 3, 4.0)}, "betas": (0.9, 0.99), "hooks": []},
        "seed": hs.PerRank(RANK),
        "log": "not wanted",
    }
    hs.save(shared / "a.h5", old)
    state = {
        "model": {"a/b": blank(), "layers": [blank(S1), blank()]},
        "adam": {"state": {0: Moments(blank(), 0.0)}, "betas": None, "hooks": [1]},
        "rng": hs.PerRank(-1),
    }
    tops = {"net": "model", "optim": "adam", "seed": "rng"}

    def rename(path):
        top, slash, rest = path.partition("/")
        return tops[top] + slash + rest if top in tops else None

    hs.load_into(shared / "a.h5", state, rename=rename)
    for k, x in enumerate([state["model"]["a/b"], *state["model"]["layers"]]):
        check_tensor(x, WHOLE + k)
    moments = state["adam"].pop("state")[0]
    check_tensor(moments.mean, WHOLE + 3)
    assert (moments.square, state["rng"].value) == (4.0, RANK)
    assert state["adam"] == {"betas": (0.9, 0.99), "hooks": []}


@pytest.mark.once
def test_rename_between_flat_and_nested_names(shared):
    path = shared / "a.safetensors"
    hs.save(path, {"h.0.w": WHOLE, "h.1.w": WHOLE + 1})
    for rename in (lambda p: f"m.{p}", lambda p: f"m/{p.replace('.', '/')}"):
        state = {"m": {"h": [{"w": blank()}, {"w": blank()}]}}
        hs.load_into(path, state, rename=rename)
        for k, layer in enumerate(state["m"]["h"]):
            check_tensor(layer["w"], WHOLE + k)

    swapped = {"h.0.w": blank(), "h.1.w": blank()}
    hs.load_into(path, swapped, rename={"h.0.w": "h.1.w", "h.1.w": "h.0.w"}.get)
    check_tensor(swapped["h.0.w"], WHOLE + 1)
    for pattern in ("h.1.*", "new.h.1.*"):
        state = {"new.h.0.w": blank(), "new.h.1.w": blank(shape=(2, 3))}
        options = {"keys": [pattern], "index": {pattern: np.s_[:2]}}
        hs.load_into(path, state, rename=lambda p: f"new.{p}", **options)
        check_tensor(state["new.h.0.w"], 0 * WHOLE)
        check_tensor(state["new.h.1.w"], WHOLE[:2] + 1)


@pytest.mark.once
def test_each_stage_may_rename_in_its_own_way(shared):
    hs.save(shared / "a.h5", {"layers": [WHOLE + rank for rank in range(SIZE)]})
    state = {"w": np.zeros_like(WHOLE)}
    hs.load_into(shared / "a.h5", state, rename={f"layers/{RANK}": "w"}.get)
    check(state["w"], WHOLE + RANK)


@pytest.mark.once
def test_mistakes_in_rename_change_nothing(shared):
    hs.save(shared / "a.h5", {"first": WHOLE, "second": WHOLE})
    state = {"first": blank(), "seconds": blank()}
    for rename, message in (
        (None, "no 'seconds'.*or rename if it is the file's 'second'"),
        ({"second": "seconds"}, "rename must be a function.*for a dict"),
        (len, "must give a path or None, but gave 5 for 'first'"),
        (lambda p: "x", "puts both 'first' and 'second' at 'x'"),
        ({"first": "x", "second": "x/y"}.get, "puts both 'first' and 'second' at 'x'"),
        ({"first": "x/y", "second": "x"}.get, "puts both 'first' and 'second' at 'x'"),
        (lambda p: p.index("?") if RANK == LAST else p.replace("nd", "nds"), "substring not found"),
    ):
        with pytest.raises(TOLD, match=message):
            hs.load_into(shared / "a.h5", state, rename=rename)
    with pytest.raises(TOLD, match="1 items that the state lacks, such as 'second'"):
        hs.load_into(shared / "a.h5", {"FIRST": state["first"]}, rename=str.upper)
    check_tensor(state["first"], 0 * WHOLE)


def test_a_file_may_lack_a_tied_weight(shared):
    hs.save(shared / "a.h5", {"embedding": WHOLE[:1]})
    weight = blank(shape=(1, 3))
    tied = hs.dtensor_from_local(weight.local[...], line(), [S0], shape=(1, 3))
    hs.load_into(shared / "a.h5", {"head": tied, "embedding": weight})
    check_tensor(tied, WHOLE[:1])
    for other in (blank(shape=(1, 3)), blank(shape=(0, 3))):
        with pytest.raises(TOLD, match="the file has no 'head'"):
            hs.load_into(shared / "a.h5", {"head": other, "embedding": weight})


def folder_with(folder, files):
    """Write safetensors from dicts of arrays, and anything else as JSON."""
    if RANK == 0:
        folder.mkdir()
        for name, content in files.items():
            if name.endswith(".safetensors"):
                safetensors.numpy.save_file(content, folder / name)
            else:
                (folder / name).write_text(json.dumps(content))
    WORLD.Barrier()
    return folder


PARTS = {f"model-0000{k}-of-00002.safetensors": {f"w{k}": WHOLE * k} for k in (1, 2)}
INDEX = {"weight_map": {key: name for name, part in PARTS.items() for key in part}}
BOTH = {"w1": WHOLE, "w2": WHOLE * 2}


@pytest.mark.once
@pytest.mark.parametrize(
    "files",
    [
        {"model.safetensors": BOTH, "config.json": {}, "pytorch_model.bin": {}},
        PARTS | {"model.safetensors.index.json": INDEX, "consolidated.safetensors": {}},
        {"diffusion_pytorch_model.safetensors": BOTH, "._other.safetensors": {}},
        PARTS | {"model.safetensors.index.json": INDEX, "model.safetensors": BOTH},
        {"model.safetensors.index.json": INDEX, "model.safetensors": BOTH},
        {
            "model.safetensors.index.json": {
                "weight_map": dict.fromkeys(BOTH, "model.safetensors")
            },
            "model.safetensors": BOTH,
        },
    ],
    ids=["one file", "index", "another name", "both alike", "index without parts", "index of one"],
)
def test_a_models_folder(shared, files):
    folder = folder_with(shared / "a model", files)
    loaded = hs.load(f"{folder}/", line(), [S1])
    filled = hs.load_into(folder, {"w1": blank(), "w2": blank()})
    assert loaded.keys() == hs.read_metadata(folder).keys() == BOTH.keys()
    for key, whole in BOTH.items():
        check_tensor(loaded[key], whole)
        check_tensor(filled[key], whole)


@pytest.mark.once
@pytest.mark.parametrize(
    "w2", [{"w2": np.minimum(WHOLE, WHOLE.max() - 1) * 2}, {"w2": (WHOLE * 2).view("i4")}, {}]
)
def test_a_folder_with_both_forms_of_different_models(shared, w2):
    single = {"w1": WHOLE} | w2
    files = PARTS | {"model.safetensors.index.json": INDEX, "model.safetensors": single}
    folder = folder_with(shared / "model", files)
    message = "both 'model.safetensors' and 'model.safetensors.index.json', which differ in 'w2'"
    for call in hs.load, hs.read_metadata, lambda path: hs.load_into(path, {"w1": blank()}):
        with pytest.raises(hs.CheckpointError, match=message):
            call(folder)
    for name, arrays in ("model.safetensors", single), ("model.safetensors.index.json", BOTH):
        loaded = hs.load(folder / name)
        assert loaded.keys() == arrays.keys()
        for key, whole in arrays.items():
            check_tensor(loaded[key], whole)


@pytest.mark.once
def test_folders_that_are_no_model(shared):
    for k, (files, message) in enumerate(
        [
            (PARTS, "parts of a model.*without their index"),
            ({"a.safetensors": BOTH, "b.safetensors": BOTH}, "several models.*'a.safetensors', 'b"),
            ({"pytorch_model.bin": {}}, "no pickles such as 'pytorch_model.bin'"),
            ({".metadata": {}, "__0_0.distcp": {}}, "(?s)no pickles.*dcp_to_torch_save"),
            ({"step-000000001.h5": {}}, "name one of its files, such as 'step-000000001.h5'"),
            ({"model.safetensors.index.json": INDEX}, "its part 'model-00001.* is missing"),
        ]
    ):
        with pytest.raises(hs.CheckpointError, match=message):
            hs.load(folder_with(shared / str(k), files))


@ranks(2)
@pytest.mark.once
def test_options_that_ranks_must_agree_on(shared):
    hs.save(shared / "a.h5", {"x": WHOLE})
    with pytest.raises(hs.RankError, match="disagree on decode"):
        hs.load(shared / "a.h5", decode=RANK == 0)
    with pytest.raises(TOLD, match="like must be 'torch' or None, not 'jax'"):
        hs.load(shared / "a.h5", like="jax")
    with pytest.raises(hs.RankError, match="disagree on 'x': float16.*float64"):
        state = {"x": np.zeros(WHOLE.shape, "float64" if RANK else "float16")}
        hs.load_into(shared / "a.h5", state, cast=True)


def test_a_tied_weight_that_a_checkpoint_has_twice_is_read_once(shared):
    path, weight = shared / "a.h5", blank()
    hs.save(path, {"embedding": WHOLE, "head": WHOLE, "other": WHOLE + 1})
    if RANK == 0:
        with h5py.File(path, "r+") as file:
            file["head"][...] = -1  # reading it would raise
    WORLD.Barrier()
    hs.load_into(path, {"embedding": weight, "head": weight}, strict=False)
    check_tensor(weight, WHOLE)
    with pytest.raises(ValueError, match="share memory in the state, but differ in the file"):
        hs.load_into(path, {"embedding": weight, "other": weight}, strict=False)
    check_tensor(weight, WHOLE)

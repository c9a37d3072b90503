import collections
import json
import math
import os
import random
import struct
import time
from pathlib import Path

import h5py
import numpy as np
import oracle
import pytest
from job import (
    LAST,
    RANK,
    S0,
    S1,
    SIZE,
    WORLD,
    P,
    R,
    check,
    check_tensor,
    grid,
    line,
    put,
    ranks,
    tensor,
)

import hpcshard as hs
from hpcshard.storage.reader import Reader

DATA = Path(__file__).parent.parent / "data"


def test_random_layouts_come_back_in_any_other(shared, driver):
    rng = random.Random(2)
    scenarios = {}
    for k in range(40):
        src, dst, dtype = oracle.random_case(rng, SIZE)
        dst = hs.Layout(
            dst.shape, dst.mesh, [R if isinstance(p, hs.Partial) else p for p in dst.placements]
        )
        scenarios[f"t{k}"] = oracle.Scenario(src, dst, dtype)
    state = {name: tensor(s.before(RANK), s.src, s.dtype) for name, s in scenarios.items()}
    hs.save(shared / "a.h5", state, driver=driver)
    rules = {name: (s.dst.mesh, s.dst.placements) for name, s in scenarios.items()}
    for reader in ("direct", driver, "auto"):
        loaded = hs.load(shared / "a.h5", placements=rules, driver=reader)
        for name, scenario in scenarios.items():
            assert loaded[name].layout == scenario.dst
            check(loaded[name].local, scenario.after(RANK))
    for name, x in hs.load(shared / "a.h5").items():
        src = scenarios[name].src
        assert x.mesh == src.mesh
        assert x.placements == [R if isinstance(p, hs.Partial) else p for p in src.placements]


@pytest.mark.parametrize(
    "placements", [[S0, S0], [S1, R], [R, P], [hs.Shard(2, sections=(500, 100, 101)), S1]]
)
def test_arrays_of_many_blocks(shared, driver, placements, monkeypatch):
    whole = oracle.numbered((3, 1001, 701), "int64")
    hs.save(shared / "a.h5", {"x": hs.shard_tensor(whole, grid(), placements)}, driver=driver)
    if RANK == 0:
        with h5py.File(shared / "a.h5") as file:
            check(file["x"][()], whole)
    read, plain_read = [], Reader.read
    monkeypatch.setattr(
        Reader,
        "read",
        lambda *args, **kw: read.append(args[3].nbytes) or plain_read(*args, **kw),
    )
    for after in ([hs.Shard(2), S1], [R, R], [P, S0]):
        read.clear()
        x = hs.load(shared / "a.h5", grid(), {"*": after}, driver=driver)["x"]
        assert WORLD.allreduce(sum(read)) == whole.nbytes and max(read, default=0) <= 4 << 20
        check(hs.unshard_dtensor(x), whole)


def test_each_byte_of_an_array_is_written_once(shared, monkeypatch):
    """Nodes cache their writes, and NFS may apply those of two nodes in either order."""
    ranges, pwrite = [], os.pwrite

    def noting(descriptor, data, offset):
        ranges.append((offset, pwrite(descriptor, data, offset)))
        return ranges[-1][1]

    monkeypatch.setattr(os, "pwrite", noting)
    shapes = [(3,), (0, 2), (1100, 1001), (70, 33), (5, 30_001)]
    hs.save(
        shared / "a.h5", {f"t{k}": hs.zeros(shape, line(), [S0]) for k, shape in enumerate(shapes)}
    )
    writes = np.zeros((shared / "a.h5").stat().st_size, np.uint8)
    for offset, length in WORLD.allreduce(ranges):
        writes[offset : offset + length] += 1
    assert writes.min() == 1
    with h5py.File(shared / "a.h5") as file:
        for name in ("t0", "t2", "t3", "t4"):
            assert (writes[file[name].id.get_offset() :][: file[name].nbytes] == 1).all()


@pytest.mark.parametrize("name", ["a.h5", "a.safetensors"])
def test_large_blocks_that_start_and_end_anywhere_in_a_page(shared, name):
    shapes = [(1,), (3, 1_100_003), (1_048_577,), (1_048_576,), (2051, 4099), (8192, 1024)]
    rng = np.random.default_rng(0)
    wholes = {f"t{k}": rng.integers(1, 256, shape, "uint8") for k, shape in enumerate(shapes)}
    state = {key: hs.shard_tensor(whole, line(), [hs.Shard(-1)]) for key, whole in wholes.items()}
    hs.save(shared / name, state)
    for key, x in hs.load(shared / name, line(), [S0]).items():
        check_tensor(x, wholes[key])


def test_it_is_an_ordinary_hdf5_file(shared, driver):
    whole, narrow = oracle.numbered((5, 3), "float32"), np.array([1.5, -0.0, np.inf], "bfloat16")
    x = hs.shard_tensor(whole, line(), [S1])
    plan = hs.plan_reshard(x.layout, hs.Layout((5, 3), line(), [R]), "float32")
    state = {
        "model": {"w": x, "b": hs.shard_tensor(narrow, line(), [S0])},
        "list": [np.eye(2)],
        "plan": plan,
    }
    hs.save(shared / "a.h5", state, driver=driver)
    mesh = {"shape": [SIZE], "dim_names": ["x"], "ranks": [[0, SIZE]]}
    recorded = {"shape": [5, 3], "placements": "[S(1)]", "mesh": mesh}
    with h5py.File(shared / "a.h5") as file:
        check(file["model/w"][()], whole)
        check(file["model/b"][()], narrow.view("uint16"))
        check(file["list/0"][()], np.eye(2))
        assert json.loads(file["model/w"].attrs["layout"]) == recorded
        assert file["model/b"].attrs["dtype"] == b"bfloat16"
        table = file["_hpcshard/plans/plan"][()]
        assert 4 * table[table[:, 2] == RANK, -2:].prod(axis=1).sum() == plan.bytes_received(RANK)
        assert (
            hs.load(shared / "a.h5", driver="direct")["plan"] == plan
        )  # while h5py holds its lock
    info = hs.read_metadata(shared / "a.h5")
    assert list(info) == ["model/w", "model/b", "list/0"]
    assert (info["model/w"].layout, info["model/b"].dtype, info["list/0"].shape) == (
        x.layout,
        "bfloat16",
        (2, 2),
    )
    assert json.loads(info["model/w"].attrs["layout"]) == recorded
    assert [path.name for path in shared.iterdir()] == ["a.h5"]


def test_plain_values_and_any_keys_come_back_as_they_were(shared):
    keys = [
        "",
        ".",
        "..",
        "/x",
        "a/b",
        "a%2Fb",
        "nul\0",
        "é😀",
        "\ud83d\ude00",
        "_hpcshard",
        "k" * 70_000,
        "3",
        3,
        -1,
        10**5000,
    ]
    values = [
        None,
        True,
        1,
        -(10**9000),
        0.1,
        -0.0,
        math.inf,
        1 + 2j,
        "",
        "x\0\udc80" * 50_000,
        b"\0\xff",
        (),
        [[], {}],
        line(),
    ]
    state = {
        key: {"array": np.array([k]), key: values[k % len(values)]} for k, key in enumerate(keys)
    }
    nan = struct.unpack("d", struct.pack("Q", 0xFFF8_0000_0000_0123))[0]
    hs.save(
        shared / "a.h5",
        state | {"more": (np.float32(2), np.bool_(True), np.array(3), put([1.0]), nan)},
    )
    loaded = hs.load(shared / "a.h5")
    *scalars, found = loaded.pop("more")
    assert [type(value) for value in scalars] == [np.float32, np.bool_, np.ndarray, np.ndarray]
    assert scalars == [2, True, 3, 1] and struct.pack("d", found) == struct.pack("d", nan)
    assert list(loaded) == keys
    for k, key in enumerate(keys):
        check(loaded[key]["array"], [k])
        assert loaded[key][key] == state[key][key] and type(loaded[key][key]) is type(
            state[key][key]
        )
    assert math.copysign(1, loaded[keys[5]][keys[5]]) == -1


def test_the_file_of_format_version_1_opens_whole():
    state = hs.load(DATA / "format-1.h5", line())
    check_tensor(state["model"]["w"], oracle.numbered((5, 6), "float32"))
    check_tensor(state["model"]["b"], np.array([1.5, -0.0, np.inf], "bfloat16"))
    assert state["model"]["w"].placements == [hs.Shard(1, sections=(4, 2))]
    check_tensor(hs.reshard(state["model"]["w"], state["plan"]), oracle.numbered((5, 6), "float32"))
    check(state["arrays"][0], np.array([[True], [False]]))
    assert state["arrays"][1:] == (np.complex64(1j),)
    assert state["seed"].values == [100, 101]
    assert state["values"] == {
        7: None,
        "a/b": [2**70, 0.1, 1j, "é", b"\0", True],
        "mesh": hs.ProcessMesh([1, 0]),
    }


def test_placements_carry_over_by_name(shared):
    whole = oracle.numbered((9, 4))
    old = hs.ProcessMesh(np.arange(SIZE).reshape(1, -1), ["gone", "x"])
    x = hs.shard_tensor(whole, old, [S1, hs.Shard(0, sizes=[9] + [0] * LAST)])
    within = hs.plan_reshard(
        x.layout, hs.Layout((9, 4), old, [R, S1]), "int64", max_buffer_bytes=999
    )
    between = hs.plan_reshard(x.layout, hs.Layout((9, 4), line(50), [R]), "int64")
    hs.save(shared / "a.h5", {"x": x, "within": within, "between": between})
    assert hs.load(shared / "a.h5", line())["x"].placements == [x.placements[1]]
    state = hs.load(shared / "a.h5", grid())
    assert state["x"].placements == [S0 if grid().shape[0] != SIZE else x.placements[1], R]
    check_tensor(state["x"], whole)
    y = hs.reshard(state["x"], state["within"])
    check_tensor(y, whole)
    assert (y.placements, state["within"].max_buffer_bytes, state["between"]) == (
        [S1, R],
        999,
        between,
    )


def test_rules_keys_and_index(shared, driver):
    whole = oracle.numbered((6, 5, 4))
    x = hs.shard_tensor(whole, line(), [S1])
    hs.save(shared / "a.h5", {"model": {"a": {"w": x}, "b": x}, "opt": [x, x], "step": 3})

    def load(*args, **options):
        return hs.load(shared / "a.h5", *args, **options, driver=driver)

    state = load(
        line(), {"model/b": [R], "model/*": [S0], "opt/1": hs.DistAttr(grid(), [None, None, "y"])}
    )
    found = [state["model"]["b"], state["model"]["a"]["w"], *state["opt"]]
    assert [y.placements for y in found] == [[R], [S0], [S1], [R, hs.Shard(2)]]
    state = load(
        None,
        lambda path, info: (line(1), [hs.Shard(len(info.shape) - 1)]) if path == "opt/0" else None,
    )
    assert [y.layout for y in state["opt"]] == [
        hs.Layout(whole.shape, line(1), [hs.Shard(2)]),
        x.layout,
    ]
    for y in [*found, *state["opt"]]:
        check_tensor(y, whole)

    assert load(keys=["step"]) == {"step": 3}
    state = load(keys=["*/w", "opt/1"])
    assert (list(state), list(state["model"]), list(state["opt"])) == (["model", "opt"], ["a"], [1])
    for index in (
        np.s_[1:4],
        np.s_[2],
        np.s_[..., 1::2],
        np.s_[-1, 3, 0],
        np.s_[:, 4:2],
        np.s_[::4, 1],
    ):
        check_tensor(load(keys="model", index={"*/b": index})["model"]["b"], whole[index])
    for options in ({"keys": ["modle"]}, {"index": {"step": 1}}, {"placements": {"nothing*": [R]}}):
        with pytest.raises(ValueError, match="matches nothing; the file has paths such as"):
            load(**options)
    with pytest.raises(ValueError, match="does not fit 'model/b'"):
        load(index={"*/b": np.s_[::-1]})
    with pytest.raises(ValueError, match=r"'model/a/w': Shard\(3\) needs"):
        load(line(), [hs.Shard(3)])


@ranks(2)
def test_stages_give_only_their_own_keys(shared, driver):
    stages, whole = [line(1), line()[1:]], oracle.numbered((7, 2))
    mine = int(RANK > 0)

    def state(scale):
        layers = {mine: hs.shard_tensor(whole * scale * (mine + 1), stages[mine], [S0])}
        return {"layers": layers, "step": scale, f"note{mine}": np.full(2, scale)}

    hs.save(shared / "a.h5", state(1), driver=driver)
    assert sorted(hs.read_metadata(shared / "a.h5")) == ["layers/0", "layers/1", "note0", "note1"]
    restored = hs.load_into(shared / "a.h5", state(0), driver=driver)
    check_tensor(restored["layers"][mine], whole * (mine + 1))
    assert restored["step"] == 1 and restored[f"note{mine}"].tolist() == [1, 1]
    with pytest.raises(ValueError, match="different meshes need a rule"):
        hs.load(shared / "a.h5", line())
    check_tensor(hs.load(shared / "a.h5", line(), {"layers/*": [S1]})["layers"][1], 2 * whole)
    if RANK == 0:
        with pytest.raises(ValueError, match="was saved on the mesh.*only rank 0; pass a mesh"):
            hs.load(shared / "a.h5", group=line(1))


def test_per_rank_values(shared):
    hs.save(shared / "a.h5", {"seed": hs.PerRank({"n": 100 + RANK, "state": np.arange(RANK)})})
    seed = hs.load(shared / "a.h5")["seed"]
    assert seed.value["n"] == 100 + RANK
    assert [len(value["state"]) for value in seed.values] == list(range(SIZE))
    assert hs.load_into(shared / "a.h5", {"seed": hs.PerRank(0)})["seed"].value["n"] == 100 + RANK
    if RANK == 0 < LAST:
        seed = hs.load(shared / "a.h5", group=line(1))["seed"]
        with pytest.raises(ValueError, match=f"saved by {SIZE} ranks"):
            _ = seed.value
        hs.save(shared / "b.h5", [seed], group=line(1))
        assert len(hs.load(shared / "b.h5", group=line(1))[0].values) == SIZE


@ranks(2)
def test_ranks_that_disagree_write_nothing(shared):
    x = hs.zeros(4, line(), [S0])
    for state, message in (
        ({"seed": 100 + RANK}, "'seed': 100 on rank 0, 101 on rank 1.*PerRank"),
        ({"a": np.full(3, RANK)}, "disagree on 'a'.*PerRank"),
        ({"x": x} if RANK else {}, "'x' has a part on rank 0, which did not give it"),
        ({"x": hs.zeros(4, hs.ProcessMesh([RANK]), [S0])}, "different keys"),
        (
            {"x": object() if RANK == 1 else 1},
            "rank 1 failed with TypeError: 'x': a checkpoint holds only",
        ),
    ):
        with pytest.raises(hs.RankError, match=message):
            hs.save(shared / "a.h5", state)
    with pytest.raises(hs.RankError, match="disagree on path"):
        hs.save(shared / f"{RANK}.h5", {})
    assert not list(shared.iterdir())


def test_states_that_cannot_be_saved(shared):
    loop = []
    loop.append(loop)
    for state, error, message in (
        (loop, ValueError, "at most 64 levels"),
        ({1.5: 1}, TypeError, "strings or integers"),
        ({"a": {2}}, TypeError, "'a': a checkpoint holds only.*not set"),
        ({"a": np.array(["text"])}, TypeError, "'a': dtype <U4 is not supported"),
        (np.ones(3), TypeError, "must be a dict, list or tuple"),
    ):
        with pytest.raises(error, match=message):
            hs.save(shared / "a.h5", state)


def test_load_into(shared, driver):
    Pair = collections.namedtuple("Pair", "x n")
    whole = oracle.numbered((5, 4))
    x = hs.shard_tensor(whole, line(), [S0])
    hs.save(
        shared / "a.h5",
        {"pair": Pair(x, 7), "array": whole, "losses": [0.5, 0.25], "best": {"at": 2}},
    )

    def fresh():
        target = hs.zeros((5, 4), grid(), [S1, P], dtype=int)
        return {
            "pair": Pair(target, 0),
            "array": put(np.zeros((4, 5), int)).T,
            "losses": [],
            "best": None,
        }

    state = fresh()
    target, losses = state["pair"].x, state["losses"]
    assert hs.load_into(shared / "a.h5", state, driver=driver) is state
    assert state["pair"].x is target and (state["pair"].n, losses, state["best"]) == (
        7,
        [0.5, 0.25],
        {"at": 2},
    )
    check(hs.unshard_dtensor(target), whole)
    check(state["array"], whole)

    for change, message in (
        (lambda s: s.update(extra=1), "the file has no 'extra'"),
        (lambda s: s.pop("best"), "the state lacks, such as 'best/at'"),
        (
            lambda s: s.update(array=np.zeros((4, 5), int)),
            r"int64 \(4, 5\) in the state, but int64 \(5, 4\)",
        ),
        (lambda s: s.update(array=np.zeros((5, 4))), "float64"),
        (lambda s: s.update(losses=np.zeros(2)), "an array in the state, but a list in the file"),
    ):
        change(state := fresh())
        with pytest.raises(ValueError, match=message):
            hs.load_into(shared / "a.h5", state)
        check(hs.unshard_dtensor(state["pair"].x), 0 * whole)
        assert state["pair"].n == 0
    assert hs.load_into(shared / "a.h5", {"losses": [], "new": 1}, strict=False) == {
        "losses": [0.5, 0.25],
        "new": 1,
    }
    assert hs.load_into(shared / "a.h5", {"losses": [], "best": 1}, keys=["losses"])["best"] == 1


def test_load_into_keeps_what_it_is_not_asked_for(shared):
    Betas = collections.namedtuple("Betas", "first second")

    def state(value):
        mine = {"seed": value + RANK, "buffer": np.full(2, value + RANK)}
        return {
            "groups": [{"lr": value, "decay": value}],
            "betas": Betas(value, value),
            "own": hs.PerRank(mine),
        }

    hs.save(shared / "a.h5", state(1))
    target = state(0)
    group, buffer = target["groups"][0], target["own"].value["buffer"]
    hs.load_into(shared / "a.h5", target, keys=["*/lr", "betas/0", "*/seed"])
    assert (group, target["betas"].first, target["betas"].second) == ({"lr": 1, "decay": 0}, 1, 0)
    assert (target["own"].value["seed"], buffer.tolist()) == (1 + RANK, [RANK] * 2)
    hs.load_into(shared / "a.h5", target)
    assert (group["decay"], buffer.tolist()) == (1, [1 + RANK] * 2)
    group["new"] = 5
    with pytest.raises(ValueError, match="the file has no 'groups/0/new'"):
        hs.load_into(shared / "a.h5", target)


def test_an_async_save_has_copied_the_state_and_commits_by_itself(shared):
    x, array = hs.zeros((1500, 1000), line(), [S1]), np.zeros(3)
    task = hs.save(shared / "a.h5", {"x": x, "array": array}, async_op=True)
    x += 1
    array += 1
    second = hs.save(shared / "b.h5", {"x": x}, async_op=True)
    hs.all_reduce(put(np.ones(9)))
    while not (shared / "b.h5").exists():
        time.sleep(0.01)
    assert task.is_completed()
    state = hs.load(shared / "a.h5")
    check_tensor(state["x"], np.zeros((1500, 1000), "float32"))
    check(state["array"], np.zeros(3))
    check_tensor(hs.load(shared / "b.h5")["x"], np.ones((1500, 1000), "float32"))
    second.wait()
    failing = hs.save(shared / "missing" / "a.h5", {"x": x}, async_op=True)
    with pytest.raises(hs.CheckpointError, match="does not exist"):
        failing.wait()


def test_awkward_file_names_and_links(shared, driver):
    state = {"x": hs.shard_tensor(np.arange(5), line(), [S0])}
    for name in ("a b:c é.H5", "n" * 255, "no-suffix"):
        hs.save(str(shared / name), state, driver=driver)
        check_tensor(hs.load(shared / name)["x"], np.arange(5))
    if RANK == 0:
        (shared / "link").symlink_to("no-suffix")
        (shared / "no-suffix").chmod(0o600)
    hs.save(shared / "link", {"new": 1}, driver=driver)
    assert (shared / "link").is_symlink() and hs.load(shared / "no-suffix") == {"new": 1}
    assert (shared / "no-suffix").stat().st_mode & 0o777 == 0o600


def test_the_progress_bar_shows_on_one_rank_and_only_when_asked(shared, capfd):
    state = {"x": hs.zeros(1000, line(), [S0])}
    hs.save(shared / "a.h5", state)
    hs.load(shared / "a.h5", progress=False)
    assert capfd.readouterr().err == ""
    hs.save(shared / "a.h5", state, progress=True)
    assert ("saving 'a.h5': 100%" in capfd.readouterr().err) == (RANK == 0)

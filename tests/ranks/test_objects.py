"""Objects with state_dict and load_state_dict, as items of a state."""

import collections
import types

import numpy as np
import oracle
import pytest
from job import LAST, RANK, S0, S1, SIZE, check, check_tensor, line, put, ranks

import hpcshard as hs

TOLD = TypeError, ValueError, hs.RankError
WHOLE = oracle.numbered((6, 4))


class Thing:
    """It hands out its own dict, as many of torch's objects do."""

    def __init__(self, **items):
        self.items, self.asked, self.loaded = items, 0, 0

    def state_dict(self):
        self.asked += 1
        return self.items

    def load_state_dict(self, items):
        self.loaded += 1
        self.items = items


def zeros(placement=S0):
    return hs.zeros(WHOLE.shape, line(), [placement], dtype=WHOLE.dtype)


def test_a_counter_comes_back_as_one(shared):
    counts = collections.Counter({7: 2, 3: 0, "x": -1})
    mixed = collections.Counter(a=1) if RANK == LAST else {"a": 1}
    hs.save(shared / "a.h5", {"thing": Thing(counts=counts), "mixed": mixed})
    loaded = hs.load(shared / "a.h5")
    fresh = hs.load_into(shared / "a.h5", {"thing": Thing()}, strict="targets")["thing"]
    for found in loaded["thing"]["counts"], fresh.items["counts"]:
        assert type(found) is collections.Counter and list(found.items()) == list(counts.items())
    assert loaded["mixed"] == {"a": 1}


@pytest.mark.parametrize("async_op", [False, True])
def test_its_tensors_are_filled_and_all_else_is_the_files(shared, async_op):
    Point = collections.namedtuple("Point", "x y")
    saved = Thing(
        w=hs.shard_tensor(WHOLE, line(), [S0]),
        milestones={7: 2, 3: 1},
        later={"text": "é" * 70_000, "mean": np.arange(3.0), "pair": (1, np.int8(2))},
        parts=[{"count": 1, "a": put(np.ones(2))}, {"count": 2}, np.arange(2)],
        fewer=[put(np.ones(1))],
        buffer=np.arange(5),
        point=(3, 4),
        nothing=None,
    )
    hs.save(shared / "a.h5", {"thing": saved}, async_op=async_op).wait()
    assert saved.asked == 1 and hs.load(shared / "a.h5")["thing"]["milestones"] == {7: 2, 3: 1}

    w, a = zeros(S1), put(np.zeros(2))
    before = {
        "gone": 1,
        "w": w,
        "milestones": collections.Counter([5, 7]),
        "parts": (collections.OrderedDict(a=a),),
        "fewer": [put(np.zeros(1)), "extra"],
        "buffer": np.empty(0),
        "point": Point(0, 0),
        "nothing": {"yet": 1},
    }
    fresh = Thing(**before)
    given = fresh.items
    state = {"thing": fresh}
    assert hs.load_into(shared / "a.h5", state) is state and state["thing"] is fresh
    found = fresh.items
    assert (fresh.asked, fresh.loaded) == (1, 1) and list(found) == list(saved.items)
    assert found["w"] is w and found["parts"][0]["a"] is a
    check_tensor(w, WHOLE)
    check(a, np.ones(2))
    assert type(found["milestones"]) is collections.Counter
    assert list(found["milestones"].items()) == [(7, 2), (3, 1)]
    assert list(map(type, [found["parts"], *found["parts"]])) == [
        *(tuple, collections.OrderedDict, dict, np.ndarray)
    ]
    assert [part["count"] for part in found["parts"][:2]] == [1, 2] and len(found["fewer"]) == 1
    assert found["later"]["text"] == "é" * 70_000 and found["later"]["pair"] == (1, 2)
    check(found["later"]["mean"], np.arange(3.0))
    check(found["buffer"], np.arange(5))
    assert found["point"].y == 4 and found["nothing"] is None
    assert given["milestones"] == {5: 1, 7: 1} and given.keys() == before.keys()


def test_an_object_may_be_the_state_or_lie_in_another(shared):
    hs.save(shared / "a.h5", Thing(inner=[Thing(n=3, own=hs.PerRank(put(np.full(2, RANK))))]))
    outer = Thing(inner=[inner := Thing(own=hs.PerRank(own := put(np.full(2, -1))))])
    assert hs.load_into(shared / "a.h5", outer) is outer
    assert outer.items == {"inner": [inner]} and inner.items["n"] == 3
    assert inner.items["own"].value is own
    check(own, np.full(2, RANK))


@pytest.mark.once
def test_what_counts_as_an_object(shared):
    class Settings(dict):
        __getattr__ = dict.__getitem__

    class Itself(dict):
        def state_dict(self):
            return self

        def load_state_dict(self, items):
            self.update(items, loaded=True)

    got = []
    parts = types.SimpleNamespace(state_dict=lambda: 5, load_state_dict=got.append)
    hs.save(shared / "a.h5", [Settings(a=1), Itself(b=2), parts])
    state = hs.load_into(shared / "a.h5", [Settings(a=0), Itself(), parts])
    assert state[:2] == [{"a": 1}, {"b": 2, "loaded": True}] and got == [5]
    for item in (Thing, types.SimpleNamespace(state_dict=dict)):
        with pytest.raises(TOLD, match="'x': a checkpoint holds only.*objects with state_dict and"):
            hs.save(shared / "a.h5", {"x": item})


def test_the_manager_resumes_each_ranks_own_object(shared):
    with hs.CheckpointManager(shared) as manager:
        state = {"data": hs.PerRank(loader := Thing())}
        assert manager.restore(into=state) is None and loader.asked == 0
        manager.save(1, {"data": hs.PerRank(Thing(at=RANK, order=np.arange(RANK + 1)))})
        manager.restore(into=state)
    assert state["data"].value is loader and loader.items["at"] == RANK
    check(loader.items["order"], np.arange(RANK + 1))


@ranks(2)
def test_on_another_rank_count_the_error_says_how_to_go_on(shared):
    hs.save(shared / "a.h5", {"w": put(WHOLE), "data": hs.PerRank(Thing(at=RANK + 1))})
    if RANK == LAST:
        return
    loader, w = Thing(at=0), put(0 * WHOLE)

    def load(state, **options):
        hs.load_into(shared / "a.h5", state, group=line(LAST), **options)

    state = {"w": w, "data": hs.PerRank(loader)}
    for strict in (True, "targets"):
        with pytest.raises(TOLD, match=f"'data'.* {SIZE} ranks saved it.*strict='targets'.*=False"):
            load(state, strict=strict)
    check(w, 0 * WHOLE)
    with pytest.warns(UserWarning, match=rf"'data' \(saved by {SIZE} ranks\)"):
        load(state, strict=False)
    check(w, WHOLE)
    load(state, keys="w")
    load({"w": w}, strict="targets")
    assert state["data"].value is loader and (loader.asked, loader.loaded) == (0, 0)


def test_a_stage_does_not_get_the_keys_of_the_others(shared):
    hs.save(shared / "a.h5", Thing(**{f"layer{RANK}": put(np.full(2, RANK + 1)), "steps": 4}))
    stage = hs.load_into(shared / "a.h5", Thing(**{f"layer{RANK}": put(np.full(2, 0))}))
    assert stage.items.keys() == {f"layer{RANK}", "steps"}
    check(stage.items[f"layer{RANK}"], np.full(2, RANK + 1))


def test_keys_and_strict_leave_the_rest_as_it_is(shared):
    hs.save(shared / "a.h5", {"a": Thing(w=put(WHOLE), n=1, m=2), "b": Thing(n=3)})
    a, b = Thing(w=put(0 * WHOLE), n=0, new=0), Thing(n=0)
    hs.load_into(shared / "a.h5", {"a": a, "b": b}, keys=["a/n"])
    check(a.items.pop("w"), 0 * WHOLE)
    assert a.items == {"n": 1, "new": 0} and (b.asked, b.loaded) == (0, 0)
    with pytest.warns(UserWarning, match="does not fill 'c'"):
        hs.load_into(shared / "a.h5", {"a": a, "c": b}, strict=False)
    check(a.items.pop("w"), WHOLE)
    assert a.items == {"n": 1, "m": 2, "new": 0} and (b.asked, b.loaded) == (0, 0)


def test_what_does_not_fit_is_refused_before_any_object_loads(shared):
    sharded = hs.shard_tensor(WHOLE, line(), [S0])
    saved = {"first": Thing(n=1), "x": Thing(w=sharded), "own": hs.PerRank(Thing()), "n": 1}
    hs.save(shared / "a.h5", saved)
    for key, item, text in [
        ("x", Thing(), "'x/w' is a distributed tensor.*the Thing has none there.*TorchState"),
        ("x", Thing(w=put(np.zeros(3))), r"'x/w' is float64 \(3,\) in the state"),
        ("x", Thing(w=zeros(), v=zeros()), "the file has no 'x/v'"),
        ("x", hs.PerRank(Thing()), "'x' is a PerRank in only one"),
        ("own", Thing(), "'own' is a Thing.*wrap it in hpcshard.PerRank"),
        ("n", Thing(), "'n' is a Thing whose state_dict.. is a dict, but a int in the file"),
        ("other", Thing(), "the file has no 'other'"),
    ]:
        first = Thing(n=0)
        with pytest.raises(TOLD, match=text):
            hs.load_into(shared / "a.h5", {"first": first, key: item}, strict="targets")
        assert (first.items, first.loaded) == ({"n": 0}, 0)


@pytest.mark.parametrize("method", ["state_dict", "load_state_dict"])
def test_an_objects_error_on_one_rank_is_raised_on_all(shared, method):
    def fail(*_):
        raise ValueError("out of order")

    hs.save(shared / "a.h5", {"x": (thing := Thing(n=1))})
    if RANK == LAST:
        setattr(thing, method, fail)
    with pytest.raises(TOLD, match="out of order"):
        hs.load_into(shared / "a.h5", {"x": thing})
    if method == "state_dict":
        with pytest.raises(TOLD, match="out of order"):
            hs.save(shared / "a.h5", {"x": thing}, async_op=True).wait()
    assert hs.load(shared / "a.h5") == {"x": {"n": 1}}


@pytest.mark.parametrize("async_op", [False, True])
def test_its_methods_may_make_collective_calls(shared, async_op):
    class Total:
        count = np.array(RANK + 1)

        def state_dict(self):
            hs.all_reduce(total := self.count.copy())
            return {"total": int(total)}

        def load_state_dict(self, items):
            self.count = np.array(items["total"])
            hs.all_reduce(self.count)

    hs.save(shared / "a.h5", Total(), async_op=async_op).wait()
    assert hs.load_into(shared / "a.h5", Total()).count == SIZE * sum(range(SIZE + 1))


@pytest.mark.parametrize("name", ["a.safetensors", "a.nc"])
def test_an_export_takes_objects_and_loads_into_them(shared, name):
    thing = Thing(w=hs.shard_tensor(WHOLE, line(), [S0]), more=np.ones(2))
    hs.export(shared / name, {"model": thing})
    state = hs.load_into(shared / name, {"model": Thing(w=zeros(S1))}, strict="targets")
    assert state["model"].loaded == 1 and list(state["model"].items) == ["w"]
    check_tensor(state["model"].items["w"], WHOLE)
    hs.export(shared / name, thing)
    assert hs.read_metadata(shared / name).keys() == {"w", "more"}

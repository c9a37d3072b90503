"""load_into does all of its job or none of it, and a load says when it does less than it seems."""

import collections
import copy
import random
import types

import numpy as np
import oracle
import pytest
from job import LAST, RANK, S0, S1, SIZE, check, check_tensor, grid, line, put, ranks

import hpcshard as hs

TOLD = TypeError, ValueError, hs.RankError
WHOLE = oracle.numbered((6, 4))


def zeros():
    return hs.zeros(WHOLE.shape, line(), [S0], dtype=WHOLE.dtype)


@pytest.mark.parametrize("make", [zeros, lambda: put(0 * WHOLE)], ids=["tensor", "array"])
def test_tied_targets_take_only_equal_values(shared, make, driver):
    def compare(x, whole):
        (check_tensor if isinstance(x, hs.DistTensor) else check)(x, whole)

    other = WHOLE.copy()
    other[-1, -1] += 1  # so that only one rank of a tensor can notice
    hs.save(shared / "a.h5", {"first": WHOLE, "embed": WHOLE, "head": other, "same": WHOLE})
    first, tied = make(), make()
    state = {"first": first, "embed": tied, "head": tied, "same": tied}
    with pytest.raises(ValueError, match="'embed' and 'head' share memory.*only one of them"):
        hs.load_into(shared / "a.h5", state, driver=driver)
    compare(first, 0 * WHOLE)
    compare(tied, 0 * WHOLE)
    hs.load_into(shared / "a.h5", state, keys=["first", "embed", "same"], driver=driver)
    compare(first, WHOLE)
    compare(tied, WHOLE)


def test_views_that_overlap_on_one_rank(shared):
    hs.save(shared / "a.h5", {"all": WHOLE, "turned": WHOLE.T, "row": WHOLE[2]})
    for row, agrees in (2, True), (3, False):
        base = 0 * WHOLE
        state = {"all": base, "turned": base.T, "row": base[row] if RANK == LAST else 0 * base[0]}
        if agrees:
            hs.load_into(shared / "a.h5", state)
        else:
            with pytest.raises(ValueError, match="'row' share memory"):
                hs.load_into(shared / "a.h5", state)
        check(base, WHOLE * agrees)


def test_one_container_in_two_places(shared):
    hs.save(shared / "a.h5", {"a": {"lr": 1}, "b": {"lr": 2}, "c": {"lr": 1}})
    group = {"lr": 0}
    with pytest.raises(ValueError, match="'a/lr' and 'b/lr' are one place"):
        hs.load_into(shared / "a.h5", dict.fromkeys("abc", group))
    assert group == {"lr": 0}
    hs.load_into(shared / "a.h5", dict.fromkeys("ac", group), strict=False)
    assert group == {"lr": 1}


@pytest.mark.parametrize("old", [[0], [], [0, 0, 0]])
def test_one_list_in_places_that_differ_in_the_file(shared, old):
    saved = {"a": [1], "b": {"lr": [2]}, "c": [1], "d": ([3, 4],), "e": [[5]]}
    hs.save(shared / "a.h5", saved)
    one = list(old)
    state = {"a": one, "b": {"lr": one}, "c": one, "d": (one,), "e": [one]}
    assert hs.load_into(shared / "a.h5", state) == saved
    assert state["a"] is state["c"] is one


def test_one_list_that_cannot_be_replaced_is_refused(shared):
    hs.save(shared / "a.h5", {"a": [1], "b": {"lr": [2]}, "c": [1, WHOLE], "d": [2, WHOLE]})
    plain, with_array = [0], [0, 0 * WHOLE]
    frozen = {"a": plain, "b": types.MappingProxyType({"lr": plain})}
    with pytest.raises(TypeError, match="'b/lr' cannot be set"):
        hs.load_into(shared / "a.h5", frozen, strict="targets")
    with pytest.raises(ValueError, match="'c/0' and 'd/0' are one place"):
        hs.load_into(shared / "a.h5", dict.fromkeys("cd", with_array), strict="targets")
    assert plain == with_array[:1] == [0] and not with_array[1].any()


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,)], ids=["list", "list in a tuple"])
@pytest.mark.parametrize("values", [([1], [1], [2]), ([1], [2], [1]), ([1], [1], [2, 3])])
def test_one_dict_in_two_places_cannot_have_two_lists(shared, values, wrap):
    first, a, b = values
    hs.save(shared / "a.h5", {"first": first, "a": {"lr": wrap(a)}, "b": {"lr": wrap(b)}})
    group = {"lr": wrap(one := [0])}
    with pytest.raises(ValueError, match="'a/lr' and 'b/lr' are one place"):
        hs.load_into(shared / "a.h5", {"first": one, "a": group, "b": group})
    assert group == {"lr": wrap([0])}


@pytest.mark.once
def test_states_that_share_containers_get_the_files_values_or_stay(shared):
    rng, loaded = random.Random(0), 0

    def varied(item):
        if isinstance(item, dict):
            return {key: varied(child) for key, child in item.items()}
        if isinstance(item, int):
            return 1 + (rng.random() < 0.1)
        more = [3] if rng.random() < 0.1 else []
        return type(item)([*map(varied, item), *more])

    for _ in range(60):
        made = [0]
        for kind in rng.choices([list, tuple, lambda items: dict(enumerate(items))], k=4):
            made.append(kind(rng.choices(made, k=rng.randint(1, 2))))
        state = dict(enumerate(made[2:]))
        before, saved = copy.deepcopy(state), varied(state)
        hs.save(shared / "a.h5", saved)
        try:
            hs.load_into(shared / "a.h5", state)
        except ValueError as error:
            assert "are one place" in str(error) and state == before
        else:
            assert state == saved
            loaded += 1
    assert 10 < loaded < 60


def test_a_fresh_optimizer(shared):
    hs.save(path := shared / "a.h5", {"optim": {"state": {0: {"m": WHOLE}}, "lr": 0.5}})
    state = {"optim": {"state": {}, "lr": 0.0}}
    advice = r"'optim/state' is an empty dict.*load\(path, keys=\['optim/state'\]\)"
    with pytest.raises(ValueError, match=advice) as caught:
        hs.load_into(path, state)
    assert "strict=False" not in str(caught.value)
    with pytest.warns(UserWarning, match=advice):
        hs.load_into(path, state, strict=False)
    check(hs.load(path, keys=["optim/state"])["optim"]["state"][0]["m"], WHOLE)
    with pytest.raises(ValueError, match="nothing is loaded.*'optim/lr'"):
        hs.load_into(path, {"module": {"lr": 0.0}}, strict=False)
    mine = {"state": {0: {"m": 0 * WHOLE}} if RANK == LAST else {}, "lr": 0.0}
    assert hs.load_into(path, {"optim": mine})["optim"]["lr"] == 0.5


@pytest.mark.parametrize("step", [int, np.array])
def test_strict_false_must_load_an_array(shared, step):
    hs.save(path := shared / "a.h5", {"module.w": WHOLE, "module.b": WHOLE, "step": step(7)})
    state = {"w": zeros(), "b": zeros(), "step": step(0)}
    with pytest.raises(ValueError, match="no array would be loaded.*'w', 'b'.*'module.w'.*rename"):
        hs.load_into(path, state, strict=False)
    assert state["step"] == 0
    assert hs.load_into(path, state, strict=False, keys=["step"])["step"] == 7
    assert hs.load_into(path, {"step": step(0)}, strict=False)["step"] == 7


def test_strict_false_names_the_arrays_that_any_rank_keeps(shared):
    hs.save(path := shared / "a.h5", {"w": WHOLE, "unused": WHOLE})
    w = zeros()
    state = {"w": w, "tied": w, "head": [zeros()], "new": 1}
    if RANK == LAST:
        state["own"] = hs.PerRank({"mean": np.broadcast_to(0, 3)})
    with pytest.warns(UserWarning, match="the file does not fill 'head/0', 'own'$") as log:
        hs.load_into(path, state, strict=False)
    assert [warning.filename for warning in log] == [__file__]
    check_tensor(w, WHOLE)


@ranks(2)
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"mean": x, "count": 1}])
def test_an_array_for_each_rank_on_another_rank_count(shared, wrap):
    saved = {"w": WHOLE, "own": hs.PerRank(wrap(WHOLE + RANK)), "seed": hs.PerRank(RANK)}
    hs.save(path := shared / "a.h5", saved, group=line(LAST))
    hs.barrier()
    state = {"w": zeros(), "own": hs.PerRank(wrap(put(0 * WHOLE))), "seed": hs.PerRank(0)}
    with pytest.raises(ValueError, match=rf"'own'.*{LAST} ranks saved it.*PerRank\(None\)"):
        hs.load_into(path, state)
    check_tensor(state["w"], 0 * WHOLE)
    assert hs.load_into(path, dict(state), keys=["w", "seed"])["seed"].values == list(range(LAST))
    with pytest.warns(UserWarning, match=rf"does not fill 'own' \(saved by {LAST} ranks\)"):
        hs.load_into(path, dict(state), strict=False)
    last = hs.load_into(path, state | {"own": hs.PerRank(None)})["own"].values[-1]
    check(last["mean"] if isinstance(last, dict) else last, WHOLE + LAST - 1)


@pytest.mark.once
def test_arrays_that_would_be_passed_over(shared):
    hs.save(shared / "a.h5", {"model": {"w": WHOLE}})
    with pytest.raises(TOLD, match="'model' is a SimpleNamespace, which load_into cannot fill"):
        hs.load_into(shared / "a.h5", {"model": types.SimpleNamespace(w=zeros())})
    hs.save(shared / "a.safetensors", {"model": {"w": WHOLE}})
    with pytest.raises(TOLD, match="two arrays of the state have the name 'model.w'"):
        hs.load_into(shared / "a.safetensors", {"model": {"w": zeros()}, "model.w": zeros()})


def test_named_tuples_are_matched_by_name(shared):
    Saved = collections.namedtuple("Saved", "mean var count rate")
    Turned = collections.namedtuple("Turned", "rate var count mean")
    saved = Saved(WHOLE, -WHOLE, 3, 0.5)
    hs.save(path := shared / "a.h5", {"tuple": saved, "dict": saved._asdict()})
    state = {name: Turned(0.0, 0 * WHOLE, 0, zeros()) for name in ("tuple", "dict")}
    for loaded in hs.load_into(path, state).values():
        assert (type(loaded), loaded.count, loaded.rate) == (Turned, 3, 0.5)
        check_tensor(loaded.mean, WHOLE)
        check(loaded.var, -WHOLE)
    Other = collections.namedtuple("Other", "rate decay")
    with pytest.raises(ValueError, match="the file has no 'tuple/decay'"):
        hs.load_into(path, {"tuple": Other(0, 0)}, keys=["tuple"])
    assert hs.load_into(path, {"tuple": Other(0, 0)}, strict=False)["tuple"] == (0.5, 0)
    assert hs.load(path)["tuple"][2:] == (3, 0.5)


class Frozen(dict):
    def __setitem__(self, key, value):
        raise RuntimeError("frozen")


@pytest.mark.parametrize("freeze", [types.MappingProxyType, Frozen])
def test_a_container_that_cannot_be_set(shared, freeze):
    hs.save(path := shared / "a.h5", {"w": WHOLE, "config": {"lr": 0.5, "betas": (0.9, 0.99)}})
    for config in {"lr": 0.0, "betas": (0.9, 0.99)}, {"lr": 0.5, "betas": (0.9, 0.0)}:
        state = {"w": zeros(), "config": freeze(config) if RANK == LAST else config}
        with pytest.raises(TOLD, match="'config/.*' cannot be set"):
            hs.load_into(path, state)
        check_tensor(state["w"], 0 * WHOLE)
    state = freeze({"w": zeros(), "config": freeze({"lr": 0.5, "betas": (0.9, 0.99)})})
    check_tensor(hs.load_into(path, state)["w"], WHOLE)


def test_a_mapping_that_hands_out_copies(shared):
    hs.save(shared / "a.h5", {"w": WHOLE})
    np.savez(shared / f"{RANK}.npz", w=0 * WHOLE)
    with np.load(shared / f"{RANK}.npz") as state, pytest.raises(TOLD, match="hands out copies"):
        hs.load_into(shared / "a.h5", state)


@ranks(2)
def test_a_mesh_without_the_saved_names_gets_a_warning(shared):
    hs.save(path := shared / "a.h5", {"w": hs.shard_tensor(WHOLE, grid(), [S0, S1])})
    with pytest.warns(UserWarning, match="'w' was split on.*every rank holds all of it"):
        check_tensor(hs.load(path, line(SIZE, "z"))["w"], WHOLE)
    assert hs.load(path, line(SIZE, "z"), [S1])["w"].placements == [S1]
    assert hs.load(path, line(SIZE, "y"))["w"].placements == [S1]


def test_a_rule_and_a_key_for_each_tensor(shared):
    names = [f"w{k}" for k in range(40)]
    hs.save(path := shared / "a.h5", {"m": dict.fromkeys(names, zeros())})
    rules = {"m/w1?": [S0]} | {f"m/{name}": [S1] for name in names}
    state = hs.load(path, line(), rules, keys=["m/w1", "*/w12", "/m/w[23]/"])["m"]
    placed = {name: x.placements for name, x in state.items()}
    assert placed == {"w1": [S1], "w2": [S1], "w3": [S1], "w12": [S0]}

"""reshard_many into out: targets and sources that only their own ranks know, ties, and casts."""

import random
import tracemalloc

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

FIRST, OTHERS = line(max(SIZE // 2, 1)), hs.ProcessMesh(range(SIZE // 2, SIZE))


def field(whole, layout):
    return tensor(oracle.part(whole, layout, RANK), layout, whole.dtype)


def own(state):
    return {key: x for key, x in state.items() if x.local is not None} or None


@pytest.mark.parametrize(
    "names",
    [
        "float32 bfloat16",
        "bfloat16 float32",
        "float64 float32",
        "float16 bfloat16",
        "complex64 complex128",
    ],
)
def test_any_layouts_with_a_cast(names):
    rng, (source, target) = random.Random(names), names.split()
    wholes, tensors, out = {}, {}, {}
    for key, shape in enumerate([(), (7,), (9, 5), (3, 0), (300, 700), (4, 5, 6)]):
        wholes[key] = np.random.default_rng(key).normal(size=shape).astype(source)
        meshes = rng.choices([FIRST, OTHERS, grid()], k=2)
        tensors[key] = field(wholes[key], oracle.random_layout(rng, shape, meshes[0]))
        to = oracle.random_layout(rng, shape, meshes[1])
        out[key] = hs.zeros(to, dtype=source if key == 2 else target)
    for budget in None, 50_000:
        for x in out.values():
            x[...] = 0
        task = hs.reshard_many(
            own(tensors), out=own(out), cast=True, async_op=True, max_buffer_bytes=budget
        )
        task.wait()
        for key, x in out.items():
            check_tensor(x, wholes[key].astype(x.dtype))


@ranks(2)
@pytest.mark.parametrize("dtypes", [("float32", "float16"), ("float16", "float32")], ids=str)
def test_the_narrower_dtype_travels_within_the_budget(dtypes):
    whole = np.arange(1 << 21).astype("uint8").astype(dtypes[0])
    x, out = (
        hs.shard_tensor(whole, FIRST, [S0]),
        hs.zeros(whole.shape, OTHERS, [S0], dtype=dtypes[1]),
    )
    tracemalloc.start()
    with hs.trace() as calls:
        hs.reshard_many({"x": x}, out={"x": out}, cast=True, max_buffer_bytes=1 << 20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    check_tensor(out, whole.astype(dtypes[1]))
    assert WORLD.allreduce(sum(call.bytes_sent for call in calls)) == 2 * whole.size
    assert peak < 2 << 20 or x.device != "cpu"


@ranks(2)
def test_tied_tensors_move_once_and_plain_ones_come_from_the_first_trainer():
    whole = oracle.numbered((8, 6))
    x, y = hs.shard_tensor(whole, OTHERS, [S0]), hs.zeros(whole.shape, FIRST, [S1], dtype=int)
    mean = put(np.full(3, RANK))
    for sources, targets in ("ab", "ab"), ("b", "ab"), ("ab", "a"):
        y[...] = 0
        state = dict.fromkeys(sources, x[...]) | {"mean": mean}
        out = dict.fromkeys(targets, y[...]) | {"mean": put(np.full(3, -1))}
        with hs.trace() as calls:
            assert hs.reshard_many(state, out=out) is out
        check_tensor(y, whole)
        check(out["mean"], np.full(3, SIZE // 2))
        assert WORLD.allreduce(calls[0].bytes_sent) == whole.nbytes + 24 * (SIZE - 1)


def test_each_server_may_have_a_mesh_of_its_own_and_targets_may_be_given():
    whole = np.arange(10.0)
    x, out = hs.shard_tensor(whole, line(), [S0]), hs.zeros(10, hs.ProcessMesh([RANK]), [S0])
    hs.reshard_many({"x": x}, out={"x": out}, cast=True)
    check_tensor(out, whole.astype("float32"))
    out = hs.zeros(10, OTHERS, [R])
    hs.reshard_many({"x": x}, {"x": (OTHERS, [R])}, out={"x": out}, cast=True)
    check_tensor(out, whole.astype("float32"))


@ranks(3)
def test_only_the_group_takes_part():
    pair = hs.ProcessMesh([LAST, 0])
    if RANK in pair:
        state = {"x": put(np.full(2, RANK))}
        hs.reshard_many(state if RANK else None, out=None if RANK else state, group=pair, tag=3)
        check(state["x"], np.full(2, LAST))


@ranks(2)
@pytest.mark.once
def test_mistakes_are_errors_on_all_ranks_and_change_nothing():
    x, other = (hs.random((4, 4), FIRST, [S0], seed=seed) for seed in (0, 1))
    y, halves = (hs.zeros((4, 4), OTHERS, [R], dtype=dtype) for dtype in ("float32", "float16"))
    lacking = {"a": hs.zeros((4, 4), line(), [S0])} if RANK else {}
    for state, out, cast, message in (
        ({"a": x}, {"a": y, "b": halves}, True, r"source in tensors for out\['b'\]"),
        ({"a": x, "b": other}, {"a": y}, False, r"target in out for tensors\['b'\]"),
        ({"a": x}, {"a": halves}, False, "cast=True converts it"),
        ({"a": x}, {"a": y.astype(int)}, True, "a cast is between floats"),
        ({"a": hs.zeros((4, 4), FIRST, [P])}, {"a": halves}, True, "without Partial"),
        ({"a": x}, {"a": y[1:]}, True, r"is float32 \(3, 4\)$"),
        ({"a": x, "b": other}, {"a": y, "b": y}, False, "their sources are not"),
        ({"a": x, "b": x}, {"a": y, "b": y.T}, False, "shares memory"),
        ({"a": x, "b": other}, {"a": y, "b": y.local}, False, "shares memory"),
        ({"a": x}, lacking, False, "no such tensor on rank 0"),
        ({"a": hs.zeros((4, 4), hs.ProcessMesh([RANK]))}, {"a": y}, False, "has to be one tensor"),
        ({"a": "text"}, {"a": y}, False, "not str"),
        ({"a": x}, {"a": y}, RANK == 0, "disagree on cast"),
    ):
        with pytest.raises((ValueError, TypeError, hs.RankError), match=message):
            hs.reshard_many(state, out=out, cast=cast)
    with pytest.raises(ValueError, match="need the same keys"):
        hs.reshard_many({"a": x}, {"b": y.layout}, out={"a": y}, cast=True)
    check_tensor(y, np.zeros((4, 4), "float32"))

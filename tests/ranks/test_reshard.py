import json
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
    get,
    grid,
    line,
    put,
    ranks,
    tensor,
)
from launching import DATA

import hpcshard as hs
from hpcshard.device.selection import device_named
from hpcshard.layout.placements import parse_placements


def start(scenario):
    return tensor(scenario.before(RANK), scenario.src, scenario.dtype)


@pytest.mark.parametrize("seed", range(6))
def test_random_layouts_on_random_meshes(seed):
    rng = random.Random(seed)
    for _ in range(25):
        scenario = oracle.Scenario(*oracle.random_case(rng, SIZE))
        x, dst = start(scenario), scenario.dst
        y = hs.reshard(x, dst.mesh, dst.placements, max_buffer_bytes=rng.choice([None, None, 300]))
        assert y.layout == dst
        check(y.local, scenario.after(RANK))
        check(x.local, scenario.before(RANK))
        assert y.local is None or y.local.flags.c_contiguous


@pytest.mark.parametrize("seed", range(2))
def test_arrays_that_stream(seed):
    rng = random.Random(seed)
    for _ in range(6):
        src, dst, dtype = oracle.random_case(rng, SIZE, (41, 64, 70))
        scenario = oracle.Scenario(src, dst, dtype)
        plan = hs.plan_reshard(src, dst, dtype, max_buffer_bytes=1 << 18)
        out = hs.empty(dst.shape, dst.mesh, dst.placements, dtype=dtype)
        assert hs.reshard(start(scenario), plan, out=out) is out
        check(out.local, scenario.after(RANK))


def test_packed_pieces_of_many_sizes_under_way_at_once():
    meshes = [line(count) for count in {SIZE, max(SIZE - 1, 1), min(SIZE, 2)}]
    wholes = [oracle.numbered((rows, 1003), "int32") for rows in (130, 777, 3001)]
    moves = [(whole, mesh) for whole in wholes for mesh in meshes]
    tasks = [
        hs.reshard(hs.shard_tensor(whole, mesh, [S1]), mesh, [S0], async_op=True)
        for whole, mesh in moves
    ]
    for (whole, _), task in zip(moves, tasks, strict=True):
        check_tensor(task.wait(), whole)


def test_large_contiguous_boxes_of_arrays_that_are_not_contiguous():
    whole = oracle.numbered((SIZE * 700 + 1, 1001), "int32")
    x = hs.shard_tensor(whole, line(), [S0], device="cpu")
    local = np.asfortranarray(x.local) if RANK % 2 else x.local.astype(">i4")
    out = np.zeros(whole.shape, "int32", order="C" if RANK % 3 else "F")
    hs.reshard(hs.dtensor_from_local(local, line(), [S0], shape=whole.shape), line(), [R], out=out)
    check(out, whole)


@pytest.mark.parametrize("dtype", oracle.DTYPES)
def test_every_reduction_of_every_dtype(dtype):
    for op in oracle.ops_for(dtype):
        for placement in (R, S1):
            src, dst = (hs.Layout((5, 7), line(), [p]) for p in (hs.Partial(op), placement))
            scenario = oracle.Scenario(src, dst, dtype)
            check(hs.reshard(start(scenario), dst).local, scenario.after(RANK))


def test_results_are_those_of_adding_in_rank_order_whatever_the_budget():
    terms = np.random.default_rng(0).normal(size=(SIZE, 300, 200)).astype("float32")
    x = hs.dtensor_from_local(put(terms[RANK]), line(), [P], shape=(300, 200))
    for budget in (None, 1 << 16):
        check_tensor(
            hs.reshard(x, line(), [R], max_buffer_bytes=budget), oracle.combine(list(terms), "sum")
        )


@pytest.mark.parametrize("form", ["strided", "fortran", "reversed", "read-only", "big-endian"])
@pytest.mark.parametrize("shape", [(3, 4), (700, 900), (9000, 7)])
def test_inputs_of_any_memory_order(form, shape):
    whole = oracle.numbered(shape, "int32")
    local = oracle.part(whole, hs.Layout(shape, line(), [S1]), RANK)
    local = {
        "strided": np.repeat(local, 2, axis=1)[:, ::2],
        "fortran": np.asfortranarray(local),
        "reversed": local[::-1].copy()[::-1],
        "read-only": np.broadcast_to(local, local.shape),
        "big-endian": local.astype(">i4"),
    }[form]
    x = hs.dtensor_from_local(local, line(), [S1], shape=shape)
    assert x.local is local
    for placement in (R, S0):
        check_tensor(hs.reshard(x, line(), [placement], device=device_named(None).name), whole)
        out = np.asfortranarray(
            oracle.part(0 * whole, hs.Layout(shape, line(), [placement]), RANK), ">i4"
        )
        hs.reshard(x.to(device_named(None).name), line(), [placement], out=out)
        check(out.astype("int32"), oracle.part(whole, hs.Layout(shape, line(), [placement]), RANK))


def test_the_result_never_shares_memory_with_the_input():
    x = hs.shard_tensor(np.zeros(8), line(), [S0])
    hs.reshard(x, line(), [S0]).local[...] = 1
    check_tensor(x, np.zeros(8))
    with pytest.raises(ValueError, match="shares memory"):
        hs.reshard(x, line(), [S0], out=x)


def test_a_plan_runs_both_ways_and_needs_no_handle_outside_its_source():
    whole = oracle.numbered((5, 6))
    plan = hs.plan_reshard(
        hs.Layout((5, 6), line(1), [R]), hs.Layout((5, 6), grid(), [S1, S0]), "int64"
    )
    y = hs.reshard(hs.shard_tensor(whole, line(1), [R]) if RANK == 0 else None, plan)
    check_tensor(y, whole)
    check_tensor(hs.reshard(y, plan.reverse()), whole)
    with pytest.raises(ValueError, match="the plan is for int64"):
        hs.reshard(y.astype("int8"), plan.reverse())


def test_a_dist_attr_stands_for_mesh_and_placements():
    whole = oracle.numbered((7, 3))
    x = hs.shard_tensor(whole, hs.DistAttr(grid(), [None, "x"]))
    y = hs.reshard(x, hs.DistAttr(grid(), [("y", "x"), None]))
    check_tensor(y, whole)
    assert y.placements == [hs.Shard(0, order=1), hs.Shard(0, order=0)]


def test_reshard_many():
    rng = random.Random(1)
    scenarios = {f"t{k}": oracle.Scenario(*oracle.random_case(rng, SIZE)) for k in range(12)}
    scenarios[7] = oracle.Scenario(
        hs.Layout((900, 700), line(), [P]), hs.Layout((900, 700), line(), [S1]), "int64"
    )
    names = list(scenarios)[:: (-1) ** RANK]
    out = {7: hs.empty((900, 700), line(), [S1], dtype="int64")}
    results = hs.reshard_many(
        {name: start(scenarios[name]) for name in names},
        {name: (s.dst.mesh, s.dst.placements) for name, s in scenarios.items()},
        out=out,
    )
    assert list(results) == names and results[7] is out[7]
    for name, scenario in scenarios.items():
        check(results[name].local, scenario.after(RANK))
    assert hs.reshard_many({}, {}) == {}
    with pytest.raises(ValueError, match="same keys.*'b'"):
        hs.reshard_many({"a": out[7]}, {"a": (line(), [R]), "b": (line(), [R])})


def test_unshard():
    whole = oracle.numbered((5, 3))
    x = hs.shard_tensor(whole, line(max(SIZE - 1, 1)), [S0])
    check(hs.unshard_dtensor(x), whole if RANK in x.mesh else None)
    check(hs.unshard_dtensor(x, dst=LAST), whole if RANK == LAST else None)
    with pytest.raises(TypeError, match="unshard_dtensor"):
        np.asarray(x)


@ranks(3)
def test_a_handle_that_knows_no_shape_learns_it_in_a_reshard():
    whole, first, last = oracle.numbered((5, 3)), line(2), hs.ProcessMesh([LAST])
    for move in (
        lambda x: hs.reshard(x, last, [S0]),
        lambda x: hs.reshard(x, last, [S0], async_op=True).wait(),
        lambda x: hs.reshard_many({"x": x}, {"x": (last, [S0])})["x"],
    ):
        x = hs.dtensor_from_local([whole[:1], whole[1:]][RANK] if RANK < 2 else None, first, [S0])
        if RANK >= 2:
            with pytest.raises(ValueError, match="outside the tensor's mesh"):
                _ = x.shape
        y = move(x)
        check(y.local, whole if RANK == LAST else None)
        assert y.mesh == last


@ranks(3)
def test_a_bystander_with_only_handles_returns_from_reshard_many():
    x = hs.dtensor_from_local(np.ones(2) if RANK == 0 else None, line(1), [R])
    y = hs.reshard_many({1: x}, {1: (line(2), [S0])})[1]
    check(y.local, np.ones(1) if RANK < 2 else None)


def test_memory_stays_within_the_budget():
    shape, budget = (1200, 1000), 1 << 20
    for before, after, dtype in ((P, R, "float16"), (S0, S1, "float64"), (P, S1, "float32")):
        x = hs.zeros(shape, line(), [before], dtype=dtype, device="cpu")
        out = hs.empty(shape, line(), [after], dtype=dtype, device="cpu")
        plan = hs.plan_reshard(x.layout, out.layout, dtype, max_buffer_bytes=budget)
        hs.reshard(x, plan, out=out)
        device_named("cpu")._spare.clear()
        tracemalloc.start()
        hs.reshard(x, plan, out=out)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak <= budget


@ranks(2)
def test_paddles_own_cases():
    def layout(case, side):
        ids = np.array(case[f"{side}_mesh"])
        placements = parse_placements(",".join(case[f"{side}_placements"]))
        return hs.Layout(case["shape"], hs.ProcessMesh(ids, ["x", "y"][: ids.ndim]), placements)

    for case in json.loads((DATA / "paddle_reshards.json").read_text())["cases"]:
        scenario = oracle.Scenario(layout(case, "src"), layout(case, "dst"), "float32")
        y = hs.reshard(start(scenario), scenario.dst.mesh, scenario.dst.placements)
        check(y.local, scenario.after(RANK))
        if str(RANK) in (case["expected_local_shapes"] or {}):
            assert list(y.local.shape) == case["expected_local_shapes"][str(RANK)]
        if "zero_ranks" in case and y.local is not None:
            assert (not get(y.local).any()) == (RANK in case["zero_ranks"])


@ranks(8)
@pytest.mark.parametrize("after", [S0, S1, R, P])
def test_onto_a_mesh_twice_the_size(after):
    scenario = oracle.Scenario(
        hs.Layout((9, 10), line(4), [S0]), hs.Layout((9, 10), line(8), [after]), "int16"
    )
    check(hs.reshard(start(scenario), line(8), [after]).local, scenario.after(RANK))


def test_a_replicated_result_enters_each_real_node_once(monkeypatch):
    from mpi4py import MPI

    from hpcshard.engine.negotiation import Negotiation
    from hpcshard.runtime.group import Group

    monkeypatch.setattr(Negotiation, "_has_patterns", False)  # a collective takes MPI's own paths
    node = WORLD.Split_type(MPI.COMM_TYPE_SHARED)
    neighbours, entered, receive = node.allgather(RANK), [], Group.receive

    def counting(group, buffer, peer):
        nbytes = memoryview(buffer).nbytes
        entered.append(nbytes if peer not in neighbours and nbytes % 1024 == 0 else 0)  # no check
        return receive(group, buffer, peer)

    whole = oracle.numbered((SIZE * 128, 512))
    x = hs.shard_tensor(whole, line(), [S0], device="cpu")
    monkeypatch.setattr(Group, "receive", counting)
    check_tensor(hs.reshard(x, line(), [R]), whole)
    assert node.allreduce(sum(entered)) == whole.nbytes * (SIZE - node.size) // SIZE
    node.Free()


@pytest.mark.once
def test_a_tiny_budget_does_not_make_a_huge_schedule():
    whole = oracle.numbered((SIZE * 64, 1024))
    x, out = (hs.shard_tensor(whole, line(), [p], device="cpu") for p in (S0, S1))
    out.local[...] = 0
    tracemalloc.start()
    hs.reshard(x, out.layout, out=out, max_buffer_bytes=512)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    check_tensor(out, whole)
    assert peak <= 8 << 20 and kept <= 1 << 20

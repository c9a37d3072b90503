"""Which transport carries a stage, and the same values on every transport."""

import numpy as np
import oracle
import pytest
from hypothesis import given
from running import S0, S1, P, R, grid, quick, random_setting, randoms, run, settings_for
from simulation import Setting, numbered, schedule_of, simulate

from hpcshard import Layout, Partial, Shard, plan_reshard
from hpcshard.engine.choice import GPU_BUDGET, Conditions
from hpcshard.plan.patterns import over_all
from hpcshard.plan.regions import Reduction, whole
from hpcshard.plan.reshard_plan import route_of
from hpcshard.plan.stages import ALL_GATHER, ALL_TO_ALL, TensorRoute
from hpcshard.plan.whole_arrays import WholeArrays

TRANSPORTS = list(settings_for(1, None))


def on_one_mesh(rng, ranks, extents):
    src, dst, dtype = oracle.random_case(rng, ranks, extents)
    if rng.random() < 0.8:
        dst = oracle.random_layout(rng, src.shape, src.mesh)
    return src, dst, dtype


@quick(50)
@given(randoms)
def test_any_reshard_on_any_transport(rng):
    extents, budget = rng.choice([((0, 1, 5, 9), 300), ((16, 33), 8000), ((5, 33), 64 << 20)])
    scenarios = [
        oracle.Scenario(*on_one_mesh(rng, 8, extents)) for _ in range(rng.choice([1, 1, 3]))
    ]
    run(scenarios, budget, setting=random_setting(rng, budget, 8))


@quick(12)
@given(randoms)
def test_gathers_among_other_tensors_stay_in_the_budget(rng):
    mesh, budget = grid(*rng.choice([(7,), (12,), (2, 5)])), rng.choice([20_000, 100_000])
    scenarios = []
    for seed in range(rng.randint(2, 6)):
        shape = rng.choice([12, 25]), rng.choice([7, 24])
        src, dst = ([rng.choice(kinds) for _ in mesh.shape] for kinds in ([S0, S0, P], [R, R, S1]))
        layouts = Layout(shape, mesh, src), Layout(shape, mesh, dst)
        scenarios.append(oracle.Scenario(*layouts, "int32", seed))
    run(scenarios, budget, setting=random_setting(rng, budget, mesh.size))


@quick(10)
@given(randoms)
def test_large_arrays_on_several_nodes(rng):
    """From this size on, a few terms go along a chain of nodes."""
    mesh = grid(*rng.choice([(4,), (6,), (8,), (2, 4), (4, 2)]))
    shape = rng.choice([(40_001,), (150, 301), (3, 5, 3001)])
    others, op = [R, R, *map(Shard, range(len(shape)))], Partial(rng.choice(["sum", "avg", "max"]))
    src = Layout(shape, mesh, [op if size > 2 else rng.choice(others) for size in mesh.shape])
    dst = Layout(
        shape, rng.choice([mesh, mesh, mesh[::-1], mesh[:1]]), rng.choices(others, k=mesh.ndim)
    )
    budget = rng.choice([1 << 19, 64 << 20])
    nodes = np.arange(8) // rng.choice([2, 3, 4])
    setting = random_setting(rng, budget, 8)._replace(nodes=nodes, checked=False)
    scenario = oracle.Scenario(src, dst, rng.choice(["float16", "float32", "float64"]))
    run([scenario], budget, setting=setting)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_chain_of_nodes_may_end_on_one_rank(transport):
    src, dst = Layout(20_000, grid(8), [P]), Layout(20_000, grid(1, first=2), [R])
    setting = settings_for(64 << 20, np.arange(8) // 4)[transport]
    run([oracle.Scenario(src, dst, "float32")], 64 << 20, setting=setting)


@pytest.mark.parametrize(("ranks", "per_node"), [(3, 3), (8, 4), (12, 4), (17, 17)])
@pytest.mark.parametrize("after", [R, S0])
@pytest.mark.parametrize(("length", "budget"), [(40, 64 << 20), (30_001, 1 << 20)])
def test_sums_have_the_same_bits_on_every_transport(ranks, per_node, after, length, budget):
    mesh, nodes = grid(ranks), None if per_node == ranks else np.arange(ranks) // per_node
    values = np.random.default_rng(0).normal(size=(ranks, length)).astype("float32")
    dst = Layout((length,), mesh, [after])
    plan = plan_reshard(Layout((length,), mesh, [P]), dst, "float32", max_buffer_bytes=budget)
    route, results = route_of(plan, nodes), set()
    for setting in settings_for(budget, nodes).values():
        arrays = {r: [values[r].copy(), np.empty(dst.local_shape(r), "f4")] for r in range(ranks)}
        if after == R:  # in place, as all_reduce does it
            arrays = {rank: [own, own] for rank, (own, _) in arrays.items()}
        simulate([route], arrays, budget, setting)
        results.add(b"".join(result.tobytes() for _, result in arrays.values()))
    assert len(results) == 1
    if ranks <= 8:  # a few terms are added in the order of their ranks, on any nodes
        total = oracle.combine(list(values), "sum")
        assert results == {total.tobytes() * (ranks if after == R else 1)}


@quick(15)
@given(randoms)
def test_a_broadcast_in_place_leaves_the_roots_array_alone(rng):
    mesh, shape = grid(rng.choice([2, 3, 8, 20])), (rng.choice([1, 50, 9000]), 3)
    root, budget = rng.randrange(mesh.size), rng.choice([20_000, 64 << 20])
    src, values = Layout(shape, grid(1, first=root), [R]), oracle.values(shape, "int32")
    plan = plan_reshard(src, Layout(shape, mesh, [R]), "int32", max_buffer_bytes=budget)
    setting = random_setting(rng, budget, mesh.size)
    arrays = {rank: [np.zeros_like(values)] for rank in range(mesh.size)} | {root: [values]}
    values.flags.writeable = False
    routes = dict.fromkeys(arrays, (TensorRoute(route_of(plan, setting.nodes), (0, 0)),))
    simulate(routes, arrays, budget, setting)
    assert all(np.array_equal(own, values) for (own,) in arrays.values())


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(("ranks", "per_node"), [(2, 2), (6, 3), (17, 17)])
def test_small_all_reduces_are_joined_and_keep_their_bits(ranks, per_node, transport):
    mesh, nodes = grid(ranks), None if per_node == ranks else np.arange(ranks) // per_node
    shapes, rng = [(), (1,), (3, 5), (0, 2), (40,), (2, 1, 7)] * 2, np.random.default_rng(0)
    plans = [plan_reshard(Layout(s, mesh, [P]), Layout(s, mesh, [R]), "float32") for s in shapes]
    routes = [route_of(plan, nodes) for plan in plans]
    terms = [[np.asarray(rng.normal(size=s), "f4") for s in shapes] for _ in range(ranks)]
    arrays = {r: [a for term in own for a in [term.copy()] * 2] for r, own in enumerate(terms)}
    schedules, _ = simulate(routes, arrays, setting=settings_for(64 << 20, nodes)[transport])
    assert max(len(message.regions) for now in schedules[0] for message in now.sends) == 1
    for k in 2, 11:
        alone = {r: [own[k].copy()] * 2 for r, own in enumerate(terms)}
        simulate([routes[k]], alone)
        assert {own[2 * k].tobytes() for own in arrays.values()} == {alone[0][0].tobytes()}


@quick(15)
@given(randoms)
def test_lists_of_arrays_are_gathered_and_reduced(rng):
    ranks, budget = rng.choice([2, 3, 7]), rng.choice([5000, 64 << 20])
    sizes, dtype = [rng.choice([0, 1, 30, 2000]) for _ in range(ranks)], np.dtype("int32")
    parts = [
        [oracle.values((n,), dtype, [r, k]) for k, n in enumerate(sizes)] for r in range(ranks)
    ]
    gathers, routes, arrays = rng.random() < 0.5, {}, {}
    pattern = over_all(ALL_GATHER if gathers else ALL_TO_ALL, grid(ranks))
    for rank, own in enumerate(parts):
        boxes, last = [whole(k, (n,)) for k, n in enumerate(sizes)], whole(ranks, own[rank].shape)
        peers = [peer for peer in range(ranks) if peer != rank]
        if gathers:
            sends = [(last, peer) for peer in peers]
            receives = [(box, [last if k == rank else k]) for k, box in enumerate(boxes)]
            traffic, how = (max(sizes) * ranks, sum(sizes)), None
        else:
            sends = [(boxes[peer], peer) for peer in peers]
            receives = [(last, [boxes[k] if k == rank else k for k in range(ranks)])]
            traffic, how = (sum(sizes), max(sizes)), Reduction("sum", dtype, ranks)
        stage = WholeArrays(dtype, traffic, sends, receives, how, pattern)
        routes[rank] = [TensorRoute(stage.route(), range(ranks + 1))]
        arrays[rank] = [part.copy() for part in (*own, own[rank])]
    simulate(routes, arrays, budget, random_setting(rng, budget, ranks))
    for rank, (*listed, single) in arrays.items():
        if gathers:
            assert all(np.array_equal(part, parts[k][k]) for k, part in enumerate(listed))
        else:
            oracle.assert_same(single, oracle.combine([own[rank] for own in parts], "sum"))


@pytest.mark.parametrize("transport", ["messages", "segments", "core"])
@pytest.mark.parametrize(("before", "after", "most"), [(S0, R, 1.05), (P, S0, 1.6), (P, R, 2.1)])
def test_data_cross_once_between_two_nodes_of_four_ranks(before, after, most, transport):
    src, dst = (Layout((256, 1024), grid(8), [p]) for p in (before, after))
    setting = settings_for(64 << 20, np.arange(8) // 4)[transport]
    _, traffic = run([oracle.Scenario(src, dst, "float32")], 64 << 20, setting=setting)
    assert sum(n for (a, b), n in traffic.items() if a // 4 != b // 4) <= most * (1 << 20)


@pytest.mark.parametrize("side", [128, 1500])
@pytest.mark.parametrize(("before", "after", "most"), [(S0, R, 1.05), (P, S0, 1.6), (P, R, 2.1)])
def test_so_do_arrays_of_other_sizes(before, after, most, side):
    src, dst = (Layout((side, side), grid(8), [p]) for p in (before, after))
    setting = settings_for(64 << 20, np.arange(8) // 4)["core"]
    routes, crossing = numbered([route_of(plan_reshard(src, dst, "f4"), setting.nodes)]), 0
    for rank in range(8):
        parts = schedule_of(routes, rank, range(8), setting=setting).parts
        crossing += sum(part.bytes_sent for part in parts if part.transport != "shared")
    assert crossing <= most * 4 * side**2


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ([S0, S1], [S0, Shard(2)], [("all-to-all", (1,))]),
        ([S0, S1], [S1, S0], [("all-to-all", (0, 1))]),
        ([S0, S1], [R, S1], [("all-gather", (0,))]),
        ([S0, S0], [S0, R], [("all-gather", (1,))]),
        ([S0, R], [R, R], [("all-gather", (0,))]),
        ([S0, R], [R, S1], [("all-gather", (0,))]),
        ([S0, P], [S0, S1], [("all-to-all", (1,))]),
        ([S0, P], [S0, R], [("all-to-all", (1,)), ("all-gather", (1,))]),
        ([P, S0], [R, S0], [("all-gather", (0,))]),  # two ranks exchange their whole terms
        ([P, P], [P, R], [("all-to-all", (1,)), ("all-gather", (1,))]),
        ([R, R], [S0, S1], None),
        ([S0, S1], [P, S1], None),
    ],
)
def test_the_pattern_of_each_stage(before, after, expected):
    src, dst = (Layout((120, 61, 50), grid(2, 3), placements) for placements in (before, after))
    route = route_of(plan_reshard(src, dst, "float32"), None).with_patterns()
    assert (route and [(s.pattern.kind, s.pattern.dims) for s in route.stages]) == expected


def rounds_of(src, dst, conditions, preference="auto", nodes=None, rank=0):
    routes = numbered([route_of(plan_reshard(src, dst, "float32"), nodes)])
    setting = Setting(conditions, preference, nodes)
    return schedule_of(routes, rank, dst.mesh.process_ids, setting=setting)


AWARE = Conditions(GPU_BUDGET, True, True, True, True, True, 128 << 20)


@pytest.mark.parametrize(
    ("before", "after", "conditions", "nodes", "expected"),
    [
        (S0, S1, AWARE, None, ["ipc"] * 2),
        (S0, R, AWARE, None, ["collectives"]),
        (S0, R, AWARE._replace(collectives=False), None, ["messages"]),
        (S0, R, AWARE._replace(dense=False), None, ["ipc"] * 4),
        (P, R, AWARE, None, ["ipc"] * 8),
        (P, S0, AWARE._replace(mpi_sees_gpu=False), None, ["ipc"] * 4),
        (S0, S1, AWARE._replace(ipc_bytes=0), None, ["messages"] * 5),
        (S0, S1, AWARE, [0, 1], ["collectives"] * 5),
        (S0, R, Conditions(64 << 20, dense=True, collectives=True), [0, 1], ["collectives"]),
    ],
)
def test_the_rounds_of_1_gib_on_2_ranks(before, after, conditions, nodes, expected):
    src, dst = (Layout((16384, 16384), grid(2), [p]) for p in (before, after))
    rounds = rounds_of(src, dst, conditions, nodes=nodes and np.array(nodes))
    assert [now.choice.transport for now in rounds] == expected


def test_replicas_on_one_node_do_not_each_fetch_the_same_by_a_collective():
    src, dst = (Layout((4096, 4096), grid(2, 4), [p, R]) for p in (S0, R))
    conditions = Conditions(64 << 20, collectives=True, segments=True)
    for per_node in 4, 1:
        nodes = np.arange(8) // per_node
        node = [rounds_of(src, dst, conditions, nodes=nodes, rank=k) for k in range(per_node)]
        by_mpi = [part for own in node for part in own.parts if part.transport != "shared"]
        assert {part.transport for part in by_mpi} == {"collectives"}
        assert sum(part.bytes_received for part in by_mpi) == 32 << 20


@pytest.mark.parametrize("preference", ["collectives", "messages"])
def test_no_count_or_displacement_nears_2_gib(preference):
    src, dst = (Layout((3, 2**29 + 1), grid(3), [p]) for p in (S0, R))
    conditions = AWARE._replace(budget=1 << 40, ipc_bytes=0, collectives=preference != "messages")
    for now in rounds_of(src, dst, conditions, preference):
        assert max(message.nbytes for message in now.receives) < 2**31 - 2**20
        assert not now.choice.pattern or (not now.choice.direct and now.buffer_bytes < 2**29)

"""Patterns, and the rounds for collectives and GPUs: the same values on every transport."""

import random

import numpy as np
import oracle
import pytest
from hypothesis import given
from simulation import simulate
from test_properties import quick, randoms
from test_scale import S0, S1, P, R, grid

from hpcshard import Layout, Shard, plan_reshard
from hpcshard.plan.reshard_plan import route_of
from hpcshard.plan.rounds.schedule import Leg, schedule_of
from hpcshard.transport.choice import GPU_BUDGET, Choice, Terms

ON_GPU = {"any_on_gpu": True, "all_on_gpu": True}


def random_setting(rng, budget, ranks):
    gpu = rng.choice([{}, {"any_on_gpu": True}, ON_GPU, ON_GPU | {"mpi_sees_gpu": True}])
    preference = rng.choice(["auto", "collectives", "shared"])
    sharing = "all_on_gpu" in gpu and preference != "collectives"
    terms = Terms(
        budget,
        dense=rng.random() < 0.7,
        collectives=preference != "shared",
        outbox_bytes=rng.choice([0, budget // 4, 1 << 27]) if sharing else 0,
        **gpu,
    )
    return terms, preference, rng.choice([None, np.arange(ranks) // 2, np.arange(ranks) // 3])


def on_one_mesh(rng, ranks, extents):
    src, dst, dtype = oracle.random_case(rng, ranks, extents)
    if rng.random() < 0.8:
        dst = oracle.random_layout(rng, src.shape, src.mesh)
    return src, dst, dtype


def run_with(scenarios, ranks, budget, terms, preference, nodes):
    """Check the results under one setting, and return the schedules."""
    plans = [plan_reshard(s.src, s.dst, s.dtype, max_buffer_bytes=budget) for s in scenarios]
    expected = {rank: [s.after(rank) for s in scenarios] for rank in range(ranks)}
    arrays = {rank: [] for rank in expected}
    for rank, results in expected.items():
        for scenario, after in zip(scenarios, results, strict=True):
            arrays[rank] += [
                scenario.before(rank),
                None if after is None else np.full_like(after, 7),
            ]
    routes = [route_of(plan, nodes) for plan in plans]
    schedules, _ = simulate(routes, arrays, budget, terms, preference, nodes)
    for rank in expected:
        for found, wanted in zip(arrays[rank][1::2], expected[rank], strict=True):
            oracle.assert_same(found, wanted)
    return schedules


@quick(250)
@given(randoms)
def test_any_reshard_on_any_transport(rng):
    extents, budget = rng.choice([((0, 1, 5, 9), 300), ((16, 33), 8000), ((5, 33), 64 << 20)])
    scenarios = [
        oracle.Scenario(*on_one_mesh(rng, 8, extents)) for _ in range(rng.choice([1, 1, 3]))
    ]
    terms, preference, nodes = random_setting(rng, budget, 8)
    for schedule in run_with(scenarios, 8, budget, terms, preference, nodes).values():
        if budget >= 8000:
            assert 2 * schedule.round_bytes + schedule.scratch_bytes <= budget
            assert schedule.outbox_bytes <= max(terms.outbox_bytes, budget // 4) + 512


@pytest.mark.parametrize("ranks", [3, 12, 20])
@pytest.mark.parametrize("after", [R, S0])
@pytest.mark.parametrize(
    ("length", "budget"), [(40, 64 << 20), (50_001, 64 << 20), (50_001, 1 << 18)]
)
def test_sums_have_the_same_bits_on_every_transport(ranks, after, length, budget):
    mesh, rng = grid(ranks), random.Random(ranks)
    values = np.random.default_rng(0).normal(size=(ranks, length)).astype("float32")
    dst = Layout((length,), mesh, [after])
    plan = plan_reshard(Layout((length,), mesh, [P]), dst, "float32", max_buffer_bytes=budget)
    nodes, results = np.arange(ranks) // 4, set()
    for terms, preference, _ in [
        (None, "auto", None),
        *(random_setting(rng, budget, 0) for _ in "123"),
    ]:
        arrays = {r: [values[r].copy(), np.empty(dst.local_shape(r), "f4")] for r in range(ranks)}
        if after == R:  # in place, as all_reduce does it
            arrays = {rank: [own, own] for rank, (own, _) in arrays.items()}
        simulate([route_of(plan, nodes)], arrays, budget, terms, preference, nodes)
        results.add(b"".join(result.tobytes() for _, result in arrays.values()))
    assert len(results) == 1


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
        ([P, S0], [R, S0], [("all-to-all", (0,)), ("all-gather", (0,))]),
        ([P, P], [P, R], [("all-to-all", (1,)), ("all-gather", (1,))]),
        ([R, R], [S0, S1], None),
        ([S0, S1], [P, S1], None),
    ],
)
def test_the_pattern_of_each_stage(before, after, expected):
    src, dst = (Layout((120, 61, 50), grid(2, 3), placements) for placements in (before, after))
    route = route_of(plan_reshard(src, dst, "float32"), None).with_patterns()
    assert (route and [(s.pattern.kind, s.pattern.dims) for s in route.stages]) == expected


def rounds_of(src, dst, terms, preference="auto", nodes=None):
    route, members = route_of(plan_reshard(src, dst, "float32"), nodes), dst.mesh.mesh.ravel()
    choice = Choice([Leg(route, (0, 1))], terms, preference, nodes, members, 0)
    return schedule_of(choice.legs, 0, len(members), 64 << 20, choice.policy).rounds


AWARE = Terms(GPU_BUDGET, True, True, True, True, True, 128 << 20)


@pytest.mark.parametrize(
    ("before", "after", "terms", "nodes", "expected"),
    [
        (S0, S1, AWARE, None, ["shared"] * 2),
        (S0, R, AWARE, None, ["collectives"]),
        (S0, R, AWARE._replace(collectives=False), None, ["messages"]),
        (S0, R, AWARE._replace(dense=False), None, ["shared"] * 4),
        (P, R, AWARE, None, ["shared"] * 4 + ["collectives"]),
        (P, S0, AWARE._replace(mpi_sees_gpu=False), None, ["shared"] * 4),
        (S0, S1, AWARE._replace(outbox_bytes=0), None, ["messages"] * 5),
        (S0, S1, AWARE, [0, 1], ["collectives"] * 5),
        (S0, R, Terms(64 << 20, dense=True, collectives=True), [0, 1], ["collectives"]),
    ],
)
def test_the_rounds_of_1_gib_on_2_ranks(before, after, terms, nodes, expected):
    src, dst = (Layout((16384, 16384), grid(2), [p]) for p in (before, after))
    rounds = rounds_of(src, dst, terms, nodes=nodes and np.array(nodes))
    assert [now.way.transport for now in rounds] == expected


def test_replicas_on_one_node_do_not_each_fetch_the_same_by_a_collective():
    src, dst = (Layout((4096, 4096), grid(2, 4), [p, R]) for p in (S0, R))
    terms = Terms(64 << 20, collectives=True)
    for nodes, expected in ((np.arange(8) // 4, "shared"), (np.arange(8), "collectives")):
        assert {now.way.transport for now in rounds_of(src, dst, terms, nodes=nodes)} == {expected}


@pytest.mark.parametrize("preference", ["collectives", "messages"])
def test_no_count_or_displacement_nears_2_gib(preference):
    src, dst = (Layout((3, 2**29 + 1), grid(3), [p]) for p in (S0, R))
    terms = AWARE._replace(budget=1 << 40, outbox_bytes=0, collectives=preference != "messages")
    for now in rounds_of(src, dst, terms, preference):
        assert max(message.nbytes for message in now.receives) < 2**31 - 2**20
        assert not now.way.pattern or (not now.way.whole and now.nbytes < 2**29)

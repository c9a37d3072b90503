"""The planner's promises, on random layouts."""

import numpy as np
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation import received_by, simulate

from hpcshard import Layout, Partial, ProcessMesh, Replicate, Shard, plan_reshard
from hpcshard.plan.reshard_plan import route_of

randoms = st.randoms(use_true_random=True)
BUDGETS = [1, 200, 5000, 100_000, 64 << 20]


def quick(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None)


def run(scenarios, budget, ranks_per_node=None):
    plans = [
        plan_reshard(s.src, s.dst, s.dtype, max_buffer_bytes=budget, ranks_per_node=ranks_per_node)
        for s in scenarios
    ]
    ranks = {rank for s in scenarios for rank in s.src.mesh.process_ids + s.dst.mesh.process_ids}
    expected = {rank: [s.after(rank) for s in scenarios] for rank in ranks}
    arrays = {rank: [] for rank in ranks}
    for rank in ranks:
        for scenario, after in zip(scenarios, expected[rank], strict=True):
            arrays[rank] += [
                scenario.before(rank),
                None if after is None else np.full_like(after, 7),
            ]
    schedules, traffic = simulate([route_of(plan, None) for plan in plans], arrays, budget)
    for rank in ranks:
        for k, scenario in enumerate(scenarios):
            oracle.assert_same(arrays[rank][2 * k], scenario.before(rank))
            oracle.assert_same(arrays[rank][2 * k + 1], expected[rank][k])
        schedule = schedules[rank]
        assert received_by(traffic)[rank] == sum(plan.bytes_received(rank) for plan in plans)
        if budget >= 5000:  # a quarter is left for temporaries
            assert 2 * schedule.round_bytes + schedule.scratch_bytes <= budget * 3 // 4 + 32
    return plans, traffic


def assert_exact_bytes(scenario, traffic):
    everything = oracle.numbered(scenario.src.shape)
    for rank in scenario.dst.mesh.process_ids:
        old, new = (oracle.part(everything, side, rank) for side in (scenario.src, scenario.dst))
        lacking = np.setdiff1d(new, [] if old is None else old)
        assert received_by(traffic)[rank] == lacking.size * scenario.dtype.itemsize


@quick(400)
@given(randoms)
def test_any_layout_to_any_other(rng):
    scenario = oracle.Scenario(*oracle.random_case(rng, 8))
    run([scenario], rng.choice(BUDGETS), rng.choice([None, 1, 2, 3]))


@quick(120)
@given(randoms)
def test_larger_groups(rng):
    src, dst, dtype = oracle.random_case(rng, rng.choice([12, 20, 40, 70]), (1, 3, 7, 12))
    if oracle.partial_dims(src) and np.dtype(dtype).kind not in "biu":  # long products round
        src = Layout(
            src.shape,
            src.mesh,
            [Partial() if isinstance(p, Partial) else p for p in src.placements],
        )
    run([oracle.Scenario(src, dst, dtype)], rng.choice(BUDGETS[1:]), rng.choice([None, 3, 4]))


@quick(60)
@given(randoms)
def test_larger_arrays(rng):
    scenario = oracle.Scenario(*oracle.random_case(rng, 6, (33, 64, 50)))
    run([scenario], rng.choice(BUDGETS[3:]), rng.choice([None, 2]))


@quick(300)
@given(randoms)
def test_a_rank_receives_exactly_what_it_lacks(rng):
    ranks, extents = rng.choice([(8, (0, 1, 5, 9)), (30, (2, 7, 12)), (8, (30, 41))])
    scenario = oracle.Scenario(*oracle.random_case(rng, ranks, extents, partial=False))
    _, traffic = run([scenario], rng.choice(BUDGETS[3:]), rng.choice([None, 2, 3]))
    assert_exact_bytes(scenario, traffic)


@quick(80)
@given(randoms)
def test_many_tensors_share_messages(rng):
    scenarios = [oracle.Scenario(*oracle.random_case(rng, 6), seed=k) for k in range(5)]
    run(scenarios, rng.choice(BUDGETS), rng.choice([None, 2]))


@pytest.mark.parametrize("ranks", [2, 3, 5, 8, 12, 20])
@pytest.mark.parametrize("budget", [1 << 18, 64 << 20])
def test_the_bytes_of_reductions(ranks, budget):
    mesh, shape = ProcessMesh(range(ranks)), (ranks * 16, 1024)
    nbytes = ranks * 16 * 1024 * 4
    terms = Layout(shape, mesh, [Partial()])
    for placement, share in ((Shard(0), 1), (Shard(1), 1), (Replicate(), 2)):
        _, traffic = run(
            [oracle.Scenario(terms, Layout(shape, mesh, [placement]), "float32")], budget
        )
        for received in received_by(traffic).values():
            assert received == pytest.approx(share * (ranks - 1) / ranks * nbytes, rel=0.02)


@quick(60)
@given(randoms)
def test_all_reduce_may_overwrite_its_input(rng):
    mesh, shape = ProcessMesh(range(rng.choice([2, 3, 8, 11, 20]))), (rng.choice([1, 50, 3000]), 3)
    scenario = oracle.Scenario(Layout(shape, mesh, [Partial()]), Layout(shape, mesh, []), "int32")
    budget = rng.choice(BUDGETS[2:])
    plan = plan_reshard(scenario.src, scenario.dst, "int32", max_buffer_bytes=budget)
    arrays = {rank: [scenario.before(rank)] * 2 for rank in mesh.process_ids}
    simulate([route_of(plan, None)], arrays, budget)
    for rank, (array, _) in arrays.items():
        oracle.assert_same(array, scenario.after(rank))

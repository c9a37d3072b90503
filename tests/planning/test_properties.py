"""The planner's promises, on random layouts."""

import numpy as np
import oracle
import pytest
from hypothesis import given
from running import BUDGETS, assert_exact_bytes, quick, random_setting, randoms, run
from simulation import received_by, simulate

from hpcshard import Layout, Partial, ProcessMesh, Replicate, Shard, plan_reshard
from hpcshard.plan.reshard_plan import route_of


@quick(120)
@given(randoms)
def test_any_layout_to_any_other(rng):
    scenario = oracle.Scenario(*oracle.random_case(rng, 8))
    run([scenario], rng.choice(BUDGETS), rng.choice([None, 1, 2, 3]))


@quick(15)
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


@quick(15)
@given(randoms)
def test_larger_arrays(rng):
    scenario = oracle.Scenario(*oracle.random_case(rng, 6, (33, 64, 50)))
    run([scenario], rng.choice(BUDGETS[3:]), rng.choice([None, 2]))


@quick(40)
@given(randoms)
def test_a_rank_receives_exactly_what_it_lacks(rng):
    ranks, extents = rng.choice([(8, (0, 1, 5, 9)), (30, (2, 7, 12)), (8, (30, 41))])
    scenario = oracle.Scenario(*oracle.random_case(rng, ranks, extents, partial=False))
    _, traffic = run([scenario], rng.choice(BUDGETS[3:]), rng.choice([None, 2, 3]))
    assert_exact_bytes(scenario, traffic)


@quick(15)
@given(randoms)
def test_many_tensors_share_messages(rng):
    scenarios = [oracle.Scenario(*oracle.random_case(rng, 6), seed=k) for k in range(5)]
    run(scenarios, rng.choice(BUDGETS), rng.choice([None, 2]))


@pytest.mark.parametrize("ranks", [2, 3, 5, 8, 17])
@pytest.mark.parametrize("budget", [1 << 19, 64 << 20])
def test_the_bytes_of_reductions(ranks, budget):
    mesh, shape = ProcessMesh(range(ranks)), (ranks * 4, 1024 if ranks > 8 else 4096)
    nbytes = shape[0] * shape[1] * 4
    terms = Layout(shape, mesh, [Partial()])
    for placement, share in ((Shard(0), 1), (Shard(1), 1), (Replicate(), 2)):
        _, traffic = run(
            [oracle.Scenario(terms, Layout(shape, mesh, [placement]), "float32")], budget
        )
        for received in received_by(traffic).values():
            assert received == pytest.approx(share * (ranks - 1) / ranks * nbytes, rel=0.02)


@quick(15)
@given(randoms)
def test_all_reduce_may_overwrite_its_input(rng):
    mesh, shape = ProcessMesh(range(rng.choice([2, 3, 8, 11, 20]))), (rng.choice([1, 50, 3000]), 3)
    scenario = oracle.Scenario(Layout(shape, mesh, [Partial()]), Layout(shape, mesh, []), "int32")
    budget = rng.choice(BUDGETS[2 + (mesh.size > 8) :])
    plan = plan_reshard(scenario.src, scenario.dst, "int32", max_buffer_bytes=budget)
    arrays = {rank: [scenario.before(rank)] * 2 for rank in mesh.process_ids}
    setting = random_setting(rng, budget, mesh.size)
    simulate([route_of(plan, setting.nodes)], arrays, budget, setting)
    for rank, (array, _) in arrays.items():
        oracle.assert_same(array, scenario.after(rank))

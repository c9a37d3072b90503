"""Rounds in shared memory: all ranks in one process, with the compiled core and real segments."""

from collections import Counter

import numpy as np
import oracle
import pytest
from hypothesis import given
from padding import one_box_each, random_sides
from running import S0, S1, P, R, grid, quick, random_nodes, randoms, run
from simulation import Setting, numbered, schedule_of, simulate

from hpcshard import Layout, Partial, ProcessMesh, Shard, plan_reshard
from hpcshard.engine.choice import Conditions
from hpcshard.plan.halo.route import halo_route
from hpcshard.plan.halo.walls import wall_route
from hpcshard.plan.reshard_plan import route_of
from hpcshard.plan.rounds import LOCAL, SHARED
from hpcshard.plan.stages import ALL_TO_ALL
from hpcshard.runtime.segment import half_bytes
from hpcshard.tensor.sides import sides_of


def in_segments(budget=64 << 20, nodes=None):
    conditions = Conditions(budget, segments=True)
    return Setting(conditions, nodes=nodes, checked=nodes is None, compiled=True)


def assert_right(scenarios, budget):
    schedules, _ = run(scenarios, budget, setting=in_segments(budget))
    for schedule in schedules.values():
        assert schedule.carries_check and [part.transport for part in schedule.parts] == [SHARED]
    return schedules


@quick(40)
@given(randoms)
def test_any_placements_on_one_mesh_in_any_order(rng):
    sizes = rng.choice([(2,), (3,), (9,), (17,), (2, 2), (3, 4), (2, 3, 2)])
    ranks = np.arange(np.prod(sizes)) + rng.choice([0, 5])
    ranks = rng.choice([ranks, ranks[::-1], np.array(rng.sample(ranks.tolist(), len(ranks)))])
    mesh, scenarios = ProcessMesh(ranks.reshape(sizes)), []
    for seed in range(rng.choice([1, 1, 3])):
        shape = [rng.choice([1, 2, 7, 18, 35]) for _ in range(rng.randint(1, 3))]
        shards = [Shard(axis) for axis in range(len(shape))]
        src = Layout(shape, mesh, [rng.choice([*shards, P, R]) for _ in sizes])
        dst = Layout(shape, mesh, [rng.choice([*shards, R]) for _ in sizes])
        scenarios.append(oracle.Scenario(src, dst, rng.choice(["int8", "float64"]), seed=seed))
    assert_right(scenarios, rng.choice([40_000, 64 << 20]))


@pytest.mark.parametrize("ranks", [2, 5, 19])
@pytest.mark.parametrize(("before", "after"), [(S0, S1), (S1, S0), (S1, R), (P, S1), (P, R)])
def test_the_basic_reshards_in_several_rounds(before, after, ranks):
    src, dst = (Layout((203, 190), ProcessMesh(range(ranks)), [p]) for p in (before, after))
    assert_right([oracle.Scenario(src, dst, "float32")], 1 << 16)


@pytest.mark.parametrize("ranks", [4, 17])
@pytest.mark.parametrize(
    ("length", "dtype", "op"),
    [
        (1, "float32", "sum"),
        (20_000, "bfloat16", "avg"),
        (20_000, "float16", "sum"),
        (17, "complex64", "sum"),
        (300_001, "float32", "sum"),
    ],
)
def test_sums_have_the_bits_that_messages_give(ranks, length, dtype, op):
    mesh = ProcessMesh(range(ranks))
    terms = np.random.default_rng(0).normal(size=(ranks, length)).astype(dtype)
    terms[:, 1:2] = -0.0
    plan = plan_reshard(Layout(length, mesh, [Partial(op)]), Layout(length, mesh, [R]), dtype)
    ours, theirs = ({k: [t, np.empty_like(t)] for k, t in enumerate(terms)} for _ in range(2))
    simulate([route_of(plan, None)], ours, setting=in_segments())
    simulate([route_of(plan, None)], theirs)
    for rank in range(ranks):
        assert ours[rank][1].tobytes() == theirs[0][1].tobytes()


@pytest.mark.parametrize("side", [512, 3001])
@pytest.mark.parametrize(("before", "after"), [(S0, S1), (S0, R), (P, S0), (P, R)])
def test_a_round_has_a_few_boxes_for_each_peer_and_few_are_half_empty(before, after, side):
    for ranks in 8, 32, 192:
        src, dst = (Layout((side, side), grid(ranks), [p]) for p in (before, after))
        routes = numbered([route_of(plan_reshard(src, dst, "float32"), None)])
        rounds = list(schedule_of(routes, 0, range(ranks), setting=in_segments()))
        assert all(now.choice.transport == SHARED and now.ops <= 6 * ranks for now in rounds)
        assert sum(now.shared_bytes < now.choice.shared_bytes / 2 for now in rounds) <= 2


@pytest.mark.parametrize(("before", "after"), [(S0, S1), (S0, R), (P, S0), (P, R)])
def test_a_small_call_passes_one_barrier(before, after):
    src, dst = (Layout((64, 64), grid(4), [p]) for p in (before, after))
    schedules = assert_right([oracle.Scenario(src, dst, "float32")], 64 << 20)
    assert {schedule.count for schedule in schedules.values()} == {1}


def test_what_stays_on_each_rank_passes_only_the_barrier_of_the_check():
    src, dst = (Layout((2048, 2048), grid(4), [p]) for p in (R, S0))
    routes = numbered([route_of(plan_reshard(src, dst, "float32"), None)])
    first, *others = schedule_of(routes, 1, range(4), setting=in_segments())
    assert not first.ops and [now.choice for now in others] == [LOCAL]


def assert_rounds_fit(routes, members, ranks, setting):
    """An overflow would abort a job, and so would a rank that passes more barriers than another."""
    barriers = set()
    for rank in ranks:
        schedule = schedule_of(numbered(routes), rank, members, setting=setting)
        shared = [now for now in schedule if now.choice.transport == SHARED]
        assert all(now.shared_bytes <= half_bytes(len(now.choice.near)) for now in shared)
        barriers.add(tuple(now.choice.pattern for now in shared))
    assert len(barriers) == 1


def random_route(rng, mesh, elements, nodes):
    """A reshard or a halo, between any layouts, of an array of about so many elements."""
    axes = rng.randint(1, 3)
    shape = tuple(round(elements ** (1 / axes) * rng.uniform(0.6, 1.5)) for _ in range(axes))
    dtype = np.dtype(rng.choice(["int8", "float16", "float32", "complex128"]))
    if rng.random() < 0.2:
        sides = sides_of(shape, dtype, **random_sides(rng, axes, (0, 1, 3)))
        arguments = one_box_each(rng, shape, mesh), dtype, sides, True
        return rng.choice([wall_route, halo_route])(*arguments) or halo_route(*arguments)
    other = rng.choice([mesh, mesh, mesh, oracle.random_mesh(rng, mesh.size)])
    src = oracle.random_layout(rng, shape, mesh, rng.choice([None, "sum"]))
    dst = oracle.random_layout(rng, shape, other)
    if mesh.size < 20 and rng.random() < 0.3:
        src, dst = oracle.in_blocks(rng, src), oracle.in_blocks(rng, dst)
    return route_of(plan_reshard(src, dst, dtype), nodes)


@quick(20)
@given(randoms)
def test_no_round_overflows_its_segment(rng):
    mesh = grid(*rng.choice([(2,), (3,), (8,), (2, 2), (3, 4), (2, 2, 2), (5, 8), (70,), (20, 20)]))
    ranks, tensors = mesh.size, rng.choice([1, 1, 4, 12] if mesh.size < 20 else [1, 2])
    nodes = rng.choice([random_nodes(rng, ranks), np.arange(ranks) // max(ranks - 2, 1)])
    elements = [rng.choice([20_000, 100_000, 1_000_000]) for _ in range(tensors)]
    routes = [random_route(rng, mesh, count, nodes) for count in elements]
    conditions = Conditions(64 << 20, segments=True, collectives=rng.random() < 0.5)
    setting = in_segments(nodes=nodes)._replace(conditions=conditions)
    assert_rounds_fit(routes, range(ranks), {0, ranks - 1, rng.randrange(ranks)}, setting)


def test_a_small_node_beside_a_large_one_has_room_for_its_rounds():
    nodes = np.arange(66) // 64
    src, dst = (Layout((1024, 1024), grid(2, first=64), [p]) for p in (S0, S1))
    routes = [route_of(plan_reshard(src, dst, "float32"), nodes)]
    assert_rounds_fit(routes, range(66), [0, 65], in_segments(nodes=nodes))


def test_many_tiny_sections_of_a_sum_are_spread_over_the_rounds():
    src = Layout(1200, grid(2), [P])
    dst = Layout(1200, grid(2), [Shard(0, sections=[2] * 600)])
    run([oracle.Scenario(src, dst, "complex128")], 8000, setting=in_segments(8000))


@quick(60)
@given(randoms)
def test_no_rank_exceeds_the_bounds_of_a_stage(rng):
    mesh = oracle.random_mesh(rng, rng.choice([4, 9, 18]))
    route = random_route(rng, mesh, rng.choice([30, 1000, 1 << 22]), random_nodes(rng, 18))
    assert_within_bounds(route, max(mesh.process_ids) + 1)


def test_the_bounds_of_a_gather_hold_where_the_first_node_is_the_larger():
    src, dst = (Layout((2, 8), grid(9), [p]) for p in (S0, R))
    assert_within_bounds(route_of(plan_reshard(src, dst, "float32"), np.arange(9) // 6), 9)


def assert_within_bounds(route, members):
    """They decide the number of rounds, and so how much a round holds."""
    for stage in [*route.stages, *(route.with_patterns() or route).stages][:20]:
        for rank in range(members):
            sent, received = Counter(), Counter()
            outgoing, incoming = stage.transfers(rank)
            for _, source, peer in outgoing:
                sent[peer] += np.prod(source.shape)
            for _, target, terms, _ in incoming:
                received.update({t: np.prod(target.shape) for t in terms if isinstance(t, int)})
            most = max(sent.values(), default=0)
            is_packed_once = stage.pattern and stage.pattern.kind != ALL_TO_ALL
            assert (most if is_packed_once else sent.total()) <= stage.load[0]
            assert received.total() <= stage.load[1] and sent.total() <= stage.traffic[0]
            assert most <= min(stage.per_pair[0], stage.traffic[1])

"""Regular stages on a board: all ranks' rounds in one process, with the real worker."""

import numpy as np
import oracle
import pytest
from hypothesis import given
from simulation import simulate
from test_properties import quick, randoms

from hpcshard import Layout, Partial, ProcessMesh, Replicate, Shard, plan_reshard
from hpcshard.device.host import HOST
from hpcshard.plan.reshard_plan import route_of
from hpcshard.plan.rounds.schedule import Leg, schedule_of
from hpcshard.runtime.links.board import PITCH
from hpcshard.transport.choice import Choice, Terms

R, S0, S1, P = Replicate(), Shard(0), Shard(1), Partial()


def rounds_of(routes, members, rank, budget=64 << 20):
    legs = [Leg(route, (2 * k, 2 * k + 1)) for k, route in enumerate(routes)]
    choice = Choice(legs, Terms(budget, board=True), "auto", None, np.array(members), rank)
    return list(schedule_of(choice.legs, rank, len(members), budget, choice.policy).rounds)


def run_on_board(routes, arrays, budget=64 << 20):
    """Return whether all rounds were on the board; only then have they run."""
    members = sorted(arrays)
    rounds = [rounds_of(routes, members, rank, budget) for rank in members]
    if not all(now.way.board for own in rounds for now in own):
        return False
    side = np.empty(len(members) * PITCH, np.uint8)
    for together in zip(*rounds, strict=True):
        side[: 1 << 16] = 0x55
        for rank, now in zip(members, together, strict=True):
            HOST.do_on_board(now.before, arrays[rank], side)
            HOST.do(now.meanwhile, arrays[rank])
        for rank, now in zip(members, together, strict=True):
            HOST.do_on_board(now.afterwards, arrays[rank], side)
    return True


def assert_right(scenarios, budget):
    plans = [plan_reshard(s.src, s.dst, s.dtype, max_buffer_bytes=budget) for s in scenarios]
    ranks = {rank for s in scenarios for rank in s.src.mesh.process_ids + s.dst.mesh.process_ids}
    arrays = {rank: [] for rank in ranks}
    for rank in ranks:
        for s in scenarios:
            after = s.after(rank)
            arrays[rank] += [s.before(rank), None if after is None else np.full_like(after, 7)]
    on_board = run_on_board([route_of(plan, None) for plan in plans], arrays, budget)
    for rank in ranks if on_board else ():
        for k, scenario in enumerate(scenarios):
            oracle.assert_same(arrays[rank][2 * k], scenario.before(rank))
            oracle.assert_same(arrays[rank][2 * k + 1], scenario.after(rank))
    return on_board


@quick(100)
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


@pytest.mark.parametrize("ranks", [2, 5, 16, 19])
@pytest.mark.parametrize(("before", "after"), [(S0, S1), (S1, S0), (S1, R), (P, S1), (P, R)])
def test_the_basic_reshards_in_several_rounds(before, after, ranks):
    src, dst = (Layout((203, 190), ProcessMesh(range(ranks)), [p]) for p in (before, after))
    assert assert_right([oracle.Scenario(src, dst, "float32")], 1 << 16)


@pytest.mark.parametrize("ranks", [4, 12, 17])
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
    assert run_on_board([route_of(plan, None)], ours)
    simulate([route_of(plan, None)], theirs, 64 << 20)
    for rank in range(ranks):
        assert ours[rank][1].tobytes() == theirs[0][1].tobytes()


@pytest.mark.parametrize("side", [512, 4096, 4099])
@pytest.mark.parametrize(("before", "after"), [(S0, S1), (S0, R), (P, S0), (P, R)])
def test_a_round_is_a_few_passes_on_a_node_of_any_size(before, after, side):
    for ranks in 8, 32, 192:
        src, dst = (Layout((side, side), ProcessMesh(range(ranks)), [p]) for p in (before, after))
        routes = [route_of(plan_reshard(src, dst, "float32"), None)]
        for now in rounds_of(routes, range(ranks), ranks // 3):
            assert now.way.board and len(now.before + now.meanwhile + now.afterwards) <= 4

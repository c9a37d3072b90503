"""Block-cyclic layouts: the same promises as for others, at a cost that ignores their blocks."""

import json

import numpy as np
import oracle
import pytest
from hypothesis import given
from running import BUDGETS, P, R, assert_exact_bytes, grid, quick, random_setting, randoms, run

from hpcshard import Layout, Partial, Shard, plan_reshard
from hpcshard.layout.records import layout_from, layout_record
from hpcshard.plan.description import cost_of
from hpcshard.plan.reshard_plan import route_of


def matrix(length, block, rows=2, columns=2):
    return Layout((length, length), grid(rows, columns), [Shard(k, block=block) for k in (0, 1)])


def test_blocks_are_dealt_in_turn_and_the_last_is_short():
    layout = Layout((9, 2), grid(2), [Shard(0, block=2)])
    assert layout.boxes(0) == [np.s_[0:2, 0:2], np.s_[4:6, 0:2], np.s_[8:9, 0:2]]
    assert layout.boxes(1) == [np.s_[2:4, 0:2], np.s_[6:8, 0:2]]
    assert (layout.local_shape(2), layout.box(2), layout.boxes(2)) == (None, None, [])
    with pytest.raises(ValueError, match=r"many blocks.*boxes\(rank\)"):
        layout.box(0)
    assert Layout(9, grid(2), [Shard(0, block=10**30)]).box(0) == (slice(0, 9),)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Shard(0, block=0), "block must be at least 1"),
        (lambda: Shard(0, block=(4, 4)), "block must be an integer"),
        (lambda: Shard(0, block=2, sections=(2, 2)), "drop sizes, sections and unit"),
        (lambda: Layout(9, grid(2, 2), [Shard(0), Shard(0, block=2)]), "need the same block"),
    ],
)
def test_mistakes_are_explained(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@quick(60)
@given(randoms)
def test_boxes_match_the_oracle_and_survive_a_record(rng):
    layout = oracle.in_blocks(rng, oracle.random_cyclic_case(rng, 6)[0])
    whole = oracle.numbered(layout.shape)
    assert layout_from(json.loads(json.dumps(layout_record(layout)))) == layout
    for rank in layout.mesh.process_ids:
        expected = oracle.part(whole, layout, rank)
        assert layout.local_shape(rank) == expected.shape
        held = [value for box in layout.boxes(rank) for value in np.ravel(whole[box])]
        assert sorted(held) == sorted(expected.ravel())


@quick(60)
@given(randoms)
def test_to_and_from_any_layout(rng):
    scenario = oracle.Scenario(*oracle.random_cyclic_case(rng, 8))
    run([scenario], rng.choice(BUDGETS[2:]), rng.choice([None, 1, 2, 3]))


@quick(40)
@given(randoms)
def test_any_two_periods_along_a_long_axis(rng):
    length = rng.randint(1, 700)
    src, dst = (
        Layout(length, grid(rng.randint(1, 5)), [Shard(0, block=rng.choice([None, 1, 2, 7, 40]))])
        for _ in "ab"
    )
    scenario = oracle.Scenario(src, dst, "int32")
    assert_exact_bytes(scenario, run([scenario], rng.choice(BUDGETS[1:]))[1])


@quick(25)
@given(randoms)
def test_a_rank_receives_exactly_what_it_lacks(rng):
    scenario = oracle.Scenario(*oracle.random_cyclic_case(rng, 12, (7, 24), partial=False))
    _, traffic = run([scenario], rng.choice(BUDGETS[3:]), rng.choice([None, 2, 3]))
    assert_exact_bytes(scenario, traffic)


@quick(30)
@given(randoms)
def test_several_tensors_on_any_transport(rng):
    budget = rng.choice([8000, 64 << 20])
    scenarios = [oracle.Scenario(*oracle.random_cyclic_case(rng, 6, (5, 17))) for _ in "ab"]
    run(scenarios, budget, setting=random_setting(rng, budget, 6))


@pytest.mark.parametrize("budget", [4000, 64 << 20])
@pytest.mark.parametrize("op", ["sum", "max"])
def test_more_terms_than_a_rank_holds_at_once(op, budget):
    src = Layout((301,), grid(18, 2), [Partial(op), Shard(0, block=3)])
    dst = Layout((301,), grid(2, 3), [R, Shard(0, block=5)])
    run([oracle.Scenario(src, dst, "int64")], budget)


def transfers(src, dst):
    stages = route_of(plan_reshard(src, dst, "float64", max_buffer_bytes=1 << 40), None).stages
    return sum(len(side) for stage in stages for side in stage.transfers(3))


@pytest.mark.parametrize(
    "other",
    [
        lambda length: matrix(length, 8),
        lambda length: matrix(length, 3, 1, 4),
        lambda length: Layout((length, length), grid(4), [Shard(0)]),
        lambda length: Layout((length, length), grid(4), [P]),
    ],
)
def test_a_million_times_the_blocks_take_no_more_transfers(other):
    few, many = (
        (transfers(matrix(length, 4), other(length)), transfers(other(length), matrix(length, 4)))
        for length in (960 + 5, 960_000 + 5)
    )
    assert few == many and max(many) < 100


def test_a_plan_prints_its_blocks_in_short():
    plan = plan_reshard(matrix(16384, 4), matrix(16384, 64), "float64")
    assert "[0:16380 (4 of every 8), 4:16384 (4 of every 8)]" in str(plan).splitlines()[5]
    assert cost_of(plan, 1).bytes_received == plan.bytes_received(1) == 8192**2 * 8 * 3 // 4

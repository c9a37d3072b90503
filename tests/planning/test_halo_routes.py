"""The routes of halos, for all ranks in one process."""

import numpy as np
import oracle
import pytest
from hypothesis import given
from padding import (
    BOUNDARIES,
    deposits,
    one_box_each,
    padded_part,
    random_sides,
    summed_part,
    with_own_walls,
)
from running import assert_within_budget, quick, random_setting, randoms
from simulation import PLAIN, received_by, sent_by, simulate

from hpcshard import Layout, ProcessMesh, Shard
from hpcshard.plan.halo.route import halo_route
from hpcshard.plan.halo.sums import sum_route
from hpcshard.plan.halo.walls import wall_route
from hpcshard.tensor.sides import sides_of

BUDGETS = [1, 200, 5000, 64 << 20]


def run(layout, options, corners, budget=BUDGETS[-1], setting=PLAIN):
    """Check all ranks' halos; return the routes, the schedules and the traffic."""
    whole, ranks = oracle.numbered(layout.shape), layout.mesh.process_ids
    arguments = layout, whole.dtype, sides_of(whole.shape, whole.dtype, **options), corners
    routes = [route for route in (wall_route(*arguments), halo_route(*arguments)) if route]
    options = options | {"corners": corners, "own_walls": True}
    expected = {r: padded_part(whole, layout, r, **options) for r in ranks}
    arrays = {
        r: [oracle.part(whole, layout, r), with_own_walls(layout, r, options["width"])]
        * len(routes)
        for r in ranks
    }
    schedules, traffic = simulate(routes, arrays, budget, setting)
    for rank in ranks:
        oracle.assert_same(arrays[rank][1], expected[rank])
        if budget >= 5000:
            assert_within_budget(schedules[rank], budget, setting)
    return routes, schedules, traffic


@quick(45)
@given(randoms)
def test_halos_match_numpy_pad(rng):
    shape = tuple(rng.choice([1, 2, 3, 5, 8]) for _ in range(rng.randint(0, 3)))
    layout, budget = one_box_each(rng, shape, oracle.random_mesh(rng, 8)), rng.choice(BUDGETS)
    options = random_sides(rng, len(shape), (0, 1, 1, 2, 3) if len(shape) > 2 else (0, 1, 2, 11))
    setting = random_setting(rng, budget, 8)
    routes, _, traffic = run(layout, options, rng.random() < 0.7, budget, setting)
    assert max(sent_by(traffic).values(), default=0) <= 8 * sum(
        route.stages[0].traffic[0] for route in routes
    )


@quick(45)
@given(randoms)
def test_sums_are_the_adjoint(rng):
    shape = tuple(rng.choice([1, 2, 3, 5, 8]) for _ in range(rng.randint(0, 3)))
    layout, budget = one_box_each(rng, shape, oracle.random_mesh(rng, 8)), rng.choice(BUDGETS)
    options = random_sides(rng, len(shape), (0, 1, 1, 2) if len(shape) > 2 else (0, 1, 2, 11))
    width, boundary, corners = options["width"], options["boundary"], rng.random() < 0.7
    dtype, ranks, arrays = np.dtype(int), layout.mesh.process_ids, {}
    route = sum_route(layout, dtype, sides_of(shape, dtype, width, boundary, 0), corners)
    for rank in ranks:
        padded = deposits(layout, rank, width)
        inner = [slice(low, n - high) for n, (low, high) in zip(padded.shape, width, strict=True)]
        interior = padded[(*inner, ...)]
        arrays[rank] = [padded, rng.choice([interior, np.full_like(interior, 7)])]
    setting = random_setting(rng, budget, 8)
    schedules, traffic = simulate([route], arrays, budget, setting)
    for rank in ranks:
        oracle.assert_same(arrays[rank][1], summed_part(layout, rank, width, boundary, corners))
        if budget >= 5000:
            assert_within_budget(schedules[rank], budget, setting)
    sent, received = route.stages[0].load
    assert max(sent_by(traffic).values(), default=0) <= 8 * sent
    assert max(received_by(traffic).values(), default=0) <= 8 * received


@quick(10)
@given(randoms)
def test_large_slabs_send_whole_planes(rng):
    shape = rng.choice([1, 2, 5]), rng.choice([1, 3]), 17_000
    layout = Layout(shape, ProcessMesh(range(rng.randint(1, 4))), [Shard(0)])
    options, budget = random_sides(rng, 3, (0, 1, 2)), BUDGETS[-1]
    options["boundary"][1:] = [rng.sample(BOUNDARIES[:-1], 2) for _ in range(2)]
    routes, _, _ = run(layout, options, True, budget, random_setting(rng, budget, 4))
    plane = [n + sum(pair) for n, pair in zip(shape[1:], options["width"][1:], strict=True)]
    for rank in layout.mesh.process_ids:
        assert all(
            list(box.source.shape[1:]) == plane for box in routes[-1].stages[0].transfers(rank)[0]
        )


def everywhere(boundary, ndim):
    pairs = {"width": (1, 1), "boundary": (boundary, boundary), "fill": (0, 0)}
    return {name: [pair] * ndim for name, pair in pairs.items()}


@pytest.mark.parametrize(("corners", "peers"), [(True, 26), (False, 6)])
def test_a_rank_has_one_message_for_each_neighbour(corners, peers):
    mesh = ProcessMesh(np.arange(27).reshape(3, 3, 3))
    layout = Layout((6, 7, 8), mesh, [Shard(0), Shard(1), Shard(2)])
    _, schedules, _ = run(layout, everywhere("periodic", 3), corners)
    assert {sum(len(now.sends) for now in s) for s in schedules.values()} == {peers}


@pytest.mark.parametrize("boundary", ["edge", "reflect", "symmetric", "constant", "none"])
def test_walls_cost_no_messages(boundary):
    layout = Layout((6, 5), ProcessMesh(range(3)), [Shard(0)])
    _, _, traffic = run(layout, everywhere(boundary, 2), True)
    cells = 7 if boundary == "none" else 5  # with a wall cell at each end
    assert traffic == dict.fromkeys([(0, 1), (1, 0), (1, 2), (2, 1)], cells * 8)


def test_what_a_rank_may_send_does_not_grow_with_the_job():
    """Otherwise the fields of a large job would not share messages."""
    mesh, dtype = ProcessMesh(np.arange(10_000).reshape(100, 100)), np.dtype("float64")
    layout = Layout((1000, 1000), mesh, [Shard(0), Shard(1)])
    route = halo_route(layout, dtype, sides_of(layout.shape, dtype, 1, "periodic", 0), True)
    assert route.stages[0].traffic == (44, 44)
    sums = sum_route(layout, dtype, sides_of(layout.shape, dtype, 1, "periodic", 0), True)
    assert sums.stages[0].traffic == (44, 44)
    walls = wall_route(layout, dtype, sides_of(layout.shape, dtype, 1, "none", 0), True)
    assert walls.stages[0].traffic[0] <= 52


def test_wall_cells_share_the_messages_of_the_halo():
    layout = Layout((6, 5), ProcessMesh(range(2)), [Shard(0)])
    _, schedules, _ = run(layout, everywhere("none", 2), True)
    assert {sum(len(now.sends) for now in s) for s in schedules.values()} == {1}

"""Jobs of many nodes: few peers, few open requests, and few bytes on the network."""

from collections import Counter

import numpy as np
import oracle
import pytest
from hypothesis import given
from running import S0, S1, P, R, quick, randoms, run

from benchmarks.scale import demands_of
from hpcshard import Layout, Partial, ProcessMesh, Shard, plan_reshard
from hpcshard.plan.batches import MOST_OPEN, batches_of
from hpcshard.plan.description import schedule_for
from hpcshard.plan.trees import NODE


@quick(3)
@given(randoms)
def test_reductions_within_nodes_first_in_any_number_of_slabs(rng):
    sizes = rng.choice([(12,), (19,), (2, 10), (10, 2)])
    ranks = np.arange(np.prod(sizes))
    mesh = ProcessMesh(rng.choice([ranks, ranks[::-1], ranks * 7 % len(ranks)]).reshape(sizes))
    shape = rng.choice([(60_001,), (301, 170), (5, 3, 4001), (7, 3), ()])
    others = [R, *map(Shard, range(len(shape)))]
    op = Partial(rng.choice(["sum", "max", "avg"]))
    src = Layout(shape, mesh, [op if size > 2 else rng.choice(others) for size in sizes])
    dst = Layout(shape, mesh, [rng.choice(others) for _ in sizes])
    run([oracle.Scenario(src, dst, "float64")], rng.choice([1 << 19, 64 << 20]), rng.choice([3, 4]))


@pytest.mark.parametrize("budget", [1 << 19, 64 << 20], ids=["slabs", "whole"])
@pytest.mark.parametrize(("after", "crossings"), [(S0, 2), (R, 3)])
def test_a_node_sends_its_terms_as_one(after, crossings, budget):
    src, dst = (Layout((320, 512), ProcessMesh(range(32)), [p]) for p in (P, after))
    _, traffic = run([oracle.Scenario(src, dst, "int32")], budget, ranks_per_node=8)
    leaving = Counter()
    for (sender, receiver), nbytes in traffic.items():
        leaving[sender // 8] += nbytes * (sender // 8 != receiver // 8)
    assert max(leaving.values()) <= (crossings - 0.5) * 320 * 512 * 4  # in one stage, 6 times


def test_many_large_shards_reach_one_rank_through_collectors():
    src = Layout((400, 2100), ProcessMesh(range(400)), [S0])
    scenario = oracle.Scenario(src, Layout(src.shape, ProcessMesh([7]), []), "int32")
    _, traffic = run([scenario], 64 << 20, ranks_per_node=8)
    assert max(Counter(receiver for _, receiver in traffic).values()) <= 40


@pytest.mark.parametrize("ranks_per_node", [8, 128])
@pytest.mark.parametrize(
    ("before", "after", "root"), [(P, R, 0), (P, S0, 0), (P, R, 1), (S0, R, 0), (S0, R, 1)]
)
def test_no_rank_of_a_reduction_or_a_gather_has_thousands_of_peers(
    before, after, root, ranks_per_node
):
    mesh, shape = ProcessMesh(range(10_000)), (10_000, 2500)
    dst = Layout(shape, mesh[:1] if root else mesh, [after])
    plan = plan_reshard(
        Layout(shape, mesh, [before]), dst, "float32", ranks_per_node=ranks_per_node
    )
    for rank in (0, 4321) if ranks_per_node == 8 else (0,):
        demands = demands_of(plan, rank)
        assert demands.peers <= 2 * NODE and demands.open_requests <= 2 * MOST_OPEN


@pytest.mark.parametrize("side", [10_000, 160_000], ids=["one round", "two"])
def test_a_transpose_on_10000_ranks_has_few_requests_open(side):
    src, dst = (Layout((side, side), ProcessMesh(range(10_000)), [p]) for p in (S0, S1))
    demands = demands_of(plan_reshard(src, dst, "float32"), 1234)
    assert demands.peers == 9999 and demands.open_requests <= 2 * MOST_OPEN


@pytest.mark.parametrize("second", [range(70), range(30, 120), range(69, -1, -2)])
def test_batches_end_although_sends_wait_for_their_receives(second):
    src = Layout((70, 90), ProcessMesh(range(70)), [S0])
    plan = plan_reshard(src, Layout(src.shape, ProcessMesh(second), [S1]), "int8")
    batches = {}
    for rank in {*range(70), *second}:
        (now,) = schedule_for(plan, rank)
        batches[rank] = [
            {(now.receives[k].peer, rank) for k in receives}
            | {(rank, now.sends[k].peer) for k in sends}
            for receives, sends in batches_of(now, rank)
        ]
        assert sum(map(len, batches[rank])) == len(now.sends + now.receives)
        assert len(batches[rank]) > 1 and max(map(len, batches[rank])) <= MOST_OPEN
    while any(batches.values()):
        posted = Counter(message for own in batches.values() if own for message in own[0])
        matched = {message for message, ends in posted.items() if ends == 2}
        assert matched, "deadlock"
        for own in filter(None, batches.values()):
            own[0] -= matched
            own[:] = filter(None, own)

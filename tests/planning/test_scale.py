"""The planner on large groups: few messages for small arrays, and an even load on the network."""

import math
from collections import Counter

import numpy as np
import oracle
import pytest
from running import S0, S1, P, R, assert_exact_bytes, grid, run
from simulation import sent_by

from hpcshard import Layout, Shard, plan_reshard
from hpcshard.plan.description import cost_of, schedule_for


def small_moves(ranks):
    line, root = grid(ranks), grid(1)
    return {
        "all-gather": (Layout((ranks, 2), line, [S0]), Layout((ranks, 2), line, [R])),
        "all-gather of columns": (Layout((3, ranks), line, [S1]), Layout((3, ranks), line, [R])),
        "gather": (Layout((ranks, 2), line, [S0]), Layout((ranks, 2), root, [R])),
        "all-reduce": (Layout((5,), line, [P]), Layout((5,), line, [R])),
        "reduce": (Layout((5,), line, [P]), Layout((5,), root, [R])),
        "reduce-scatter": (Layout((ranks,), line, [P]), Layout((ranks,), line, [S0])),
        "broadcast": (Layout((5,), root, [R]), Layout((5,), line, [R])),
    }


@pytest.mark.parametrize("name", small_moves(2))
@pytest.mark.parametrize("ranks", [512, 4099, 100_000])
def test_small_arrays_take_logarithmic_steps(name, ranks):
    plan = plan_reshard(*small_moves(ranks)[name], "float32")
    levels = math.ceil(math.log(ranks, 8))
    for rank in (0, ranks // 3, ranks - 1) if ranks < 5000 else (0,):
        cost = cost_of(plan, rank)
        assert schedule_for(plan, rank).count <= 2 * levels + 1
        assert max(cost.messages_sent, cost.messages_received) <= 20 * levels


@pytest.mark.parametrize("name", small_moves(2))
@pytest.mark.parametrize(("ranks", "ranks_per_node"), [(67, 1), (75, 4)])
def test_the_trees_give_the_right_values(name, ranks, ranks_per_node):
    run([oracle.Scenario(*small_moves(ranks)[name], "int16")], 64 << 20, ranks_per_node)


MOVES_TO_REPLICAS = {
    "all-gather": (grid(16), [S0], grid(16), [R]),
    "broadcast": (grid(1), [R], grid(16), [R]),
    "to the next stage": (grid(8), [S1], grid(8, first=8), [R]),
    "replicas to replicas": (grid(8), [R], grid(12, first=8), [R]),
    "across the nodes": (grid(4, 4), [S0, R], grid(4, 4), [R, R]),
    "both dimensions": (grid(4, 4), [S0, S1], grid(4, 4), [R, S0]),
    "to one rank": (grid(8), [R], grid(1, first=8), [R]),
    "to shards": (grid(2, 4), [S0, R], grid(8, first=8), [S1]),
    "ragged nodes": (grid(6), [S0], grid(7, first=6), [R]),
}


@pytest.mark.parametrize("name", MOVES_TO_REPLICAS)
@pytest.mark.parametrize("shape", [(256, 384), (16, 16)])
def test_a_replicated_result_enters_each_node_once(name, shape):
    src_mesh, before, dst_mesh, after = MOVES_TO_REPLICAS[name]
    scenario = oracle.Scenario(
        Layout(shape, src_mesh, before), Layout(shape, dst_mesh, after), "int32"
    )
    _, traffic = run([scenario], 64 << 20, ranks_per_node=4)
    assert_exact_bytes(scenario, traffic)
    entering = Counter()
    for (sender, receiver), nbytes in traffic.items():
        entering[receiver // 4] += nbytes * (sender // 4 != receiver // 4)
    everything = oracle.numbered(shape)
    for node, nbytes in entering.items():
        parts = [
            oracle.part(everything, scenario.dst, rank) for rank in range(4 * node, 4 * node + 4)
        ]
        wanted = np.zeros(everything.size, bool)
        for part in parts:
            wanted[[] if part is None else part] = True
        assert nbytes <= 4 * wanted.sum()


@pytest.mark.parametrize("name", MOVES_TO_REPLICAS)
@pytest.mark.parametrize("ranks_per_node", [None, 4])
def test_holders_of_the_same_data_share_the_sending(name, ranks_per_node):
    src_mesh, before, dst_mesh, after = MOVES_TO_REPLICAS[name]
    src, dst = Layout((256, 384), src_mesh, before), Layout((256, 384), dst_mesh, after)
    sent = sent_by(run([oracle.Scenario(src, dst, "int32")], 64 << 20, ranks_per_node)[1])
    for box in {str(src.box(rank)) for rank in src_mesh.process_ids}:
        loads = [sent[rank] for rank in src_mesh.process_ids if str(src.box(rank)) == box]
        assert max(loads) <= 2 * np.mean(loads)


def test_a_lone_holder_sends_a_large_array_only_once():
    plan = plan_reshard(
        Layout((1 << 24,), grid(1), [R]), Layout((1 << 24,), grid(64), [R]), "uint8"
    )
    assert max(plan.bytes_sent(rank) for rank in range(64)) < 2 << 24


def test_many_sources_with_replicas_are_served_evenly():
    src, dst = Layout((80, 80), grid(40, 2), [S0, R]), Layout((80, 80), grid(80, first=80), [S1])
    sent = sent_by(run([oracle.Scenario(src, dst, "int8")], 64 << 20)[1])
    assert max(sent.values()) <= 1.2 * min(sent.values())


def test_no_message_nears_2_gib_whatever_the_budget():
    shape, mesh = (3, 2**30 + 1), grid(3)
    plan = plan_reshard(
        Layout(shape, mesh, [S0]), Layout(shape, mesh, [R]), "uint8", max_buffer_bytes=1 << 40
    )
    assert plan.bytes_received(0) == 2**31 + 2
    assert schedule_for(plan, 0).round_bytes < 1 << 29


@pytest.mark.parametrize("after", [S1, R])
def test_a_round_has_a_part_for_each_peer_that_stays_in_the_cache(after):
    src = Layout((8192, 8192), grid(8), [S0])
    schedule = schedule_for(plan_reshard(src, Layout(src.shape, src.mesh, [after]), "float32"), 3)
    for now in schedule:
        assert len(now.sends) == len(now.receives) == 7
        assert all(1 << 19 < m.nbytes <= 2 << 20 for m in now.sends + now.receives)


def test_a_pencil_transpose_involves_one_row_of_a_huge_mesh():
    mesh, shape = grid(250, 400), (1000, 1200, 800)
    plan = plan_reshard(
        Layout(shape, mesh, [S0, S1]), Layout(shape, mesh, [S0, Shard(2)]), "float32"
    )
    peers = {m.peer for now in schedule_for(plan, 1234) for m in now.sends + now.receives}
    assert peers == set(range(1200, 1600)) - {1234}

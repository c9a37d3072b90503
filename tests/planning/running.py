"""Random settings, and running reshards in the simulation against the oracle."""

import math

import numpy as np
import oracle
from hypothesis import Phase, settings
from hypothesis import strategies as st
from simulation import PLAIN, Setting, received_by, simulate

from hpcshard import Partial, ProcessMesh, Replicate, Shard, plan_reshard
from hpcshard.engine.choice import Conditions
from hpcshard.plan.reshard_plan import route_of
from hpcshard.plan.rounds import CACHE_LINE

R, S0, S1, P = Replicate(), Shard(0), Shard(1), Partial()
BUDGETS = [1, 200, 5000, 100_000, 64 << 20]
ON_GPU = {"any_on_gpu": True, "all_on_gpu": True}

randoms = st.randoms(use_true_random=True)


def quick(examples):
    """Nothing is shrunk, since an example is only a seed."""
    return settings(
        max_examples=examples,
        phases=[Phase.generate],
        derandomize=True,
        deadline=None,
        database=None,
    )


def grid(*shape, first=0):
    return ProcessMesh(first + np.arange(math.prod(shape)).reshape(shape))


def random_nodes(rng, ranks):
    """One node, equal ones, ranks dealt in turn, or nodes of any sizes in any order."""
    numbers, scattered = np.arange(ranks), np.array([rng.randrange(3) for _ in range(ranks)])
    return rng.choice([None, None, numbers // 2, numbers // 3, numbers % 2, scattered])


def settings_for(budget, nodes):
    """Name a setting for each way in which data can travel."""

    def setting(preference="auto", **conditions):
        return Setting(Conditions(budget, **conditions), preference, nodes)

    on_one_node = nodes is None
    return {
        "messages": Setting(nodes=nodes),
        "eager": Setting(nodes=nodes, checked=True),
        "direct": setting("messages", dense=True),
        "collectives": setting("collectives", collectives=True, dense=True),
        "segments": setting("shared", segments=True)._replace(checked=on_one_node),
        "core": setting(segments=True, collectives=not on_one_node)._replace(compiled=True),
        "transposed": setting(segments=True, collectives=True, transposed=True),
        "ipc": setting(**ON_GPU, collectives=True, ipc_bytes=max(budget // 4, 1)),
    }


def random_setting(rng, budget, ranks):
    nodes = random_nodes(rng, ranks)
    if rng.random() < 0.4:
        return rng.choice([*settings_for(budget, nodes).values()])
    gpu = rng.choice([{}, {}, {"any_on_gpu": True}, ON_GPU, ON_GPU | {"mpi_sees_gpu": True}])
    preference, dense = rng.choice(["auto", "collectives", "shared"]), rng.random() < 0.7
    shares = preference != "collectives" and rng.random() < 0.8
    conditions = Conditions(
        budget,
        dense=dense,
        collectives=preference != "shared",
        ipc_bytes=rng.choice([budget // 4, 1 << 27]) if shares and "all_on_gpu" in gpu else 0,
        segments=shares and not gpu,
        transposed=not dense and rng.random() < 0.5,
        **gpu,
    )
    return Setting(conditions, preference, nodes)


def run(scenarios, budget, ranks_per_node=None, setting=PLAIN):
    """Check the results and the memory of one call; return its schedules and its traffic."""
    plans = [
        plan_reshard(s.src, s.dst, s.dtype, max_buffer_bytes=budget, ranks_per_node=ranks_per_node)
        for s in scenarios
    ]
    ranks = {rank for s in scenarios for rank in s.src.mesh.process_ids + s.dst.mesh.process_ids}
    expected = {r: [a for s in scenarios for a in (s.before(r), s.after(r))] for r in ranks}
    arrays = {
        rank: [
            None if array is None else np.full_like(array, 7) if k % 2 else array.copy()
            for k, array in enumerate(own)
        ]
        for rank, own in expected.items()
    }
    routes = [route_of(plan, setting.nodes) for plan in plans]
    schedules, traffic = simulate(routes, arrays, budget, setting)
    received = received_by(traffic)
    for rank in ranks:
        for found, wanted in zip(arrays[rank], expected[rank], strict=True):
            if found is not wanted and found.tobytes() != wanted.tobytes():
                oracle.assert_same(found, wanted)
        if setting is PLAIN:
            assert received[rank] == sum(plan.bytes_received(rank) for plan in plans)
        if budget >= 5000:
            assert_within_budget(schedules[rank], budget, setting)
    return schedules, traffic


def assert_within_budget(schedule, budget, setting):
    on_gpu = setting.conditions and setting.conditions.all_on_gpu
    # On the host, a quarter is left for temporaries. Each message may need aligning.
    padding = 32 * max((len(now.sends + now.receives) for now in schedule), default=0)
    most = budget if on_gpu else budget * 3 // 4
    assert schedule.wire_bytes + schedule.scratch_bytes <= most + padding
    for now in schedule:
        padding = now.choice.shared_bytes // 8 + CACHE_LINE * len(now.sends)
        assert now.shared_bytes <= now.choice.shared_bytes + padding


def assert_exact_bytes(scenario, traffic):
    everything, received = oracle.numbered(scenario.src.shape), received_by(traffic)
    for rank in scenario.dst.mesh.process_ids:
        old, new = (oracle.part(everything, side, rank) for side in (scenario.src, scenario.dst))
        lacking = new.size - np.isin(new, [] if old is None else old).sum()
        assert received[rank] == lacking * scenario.dtype.itemsize

"""What carries the bytes, as traces tell and as counters on the communicators confirm."""

import os
import threading
from collections import Counter

import numpy as np
import oracle
import pytest
from job import LAST, RANK, S0, S1, SIZE, WORLD, P, R, check, check_tensor, grid, line, put, ranks
from mpi4py import MPI

import hpcshard as hs
from hpcshard.device.selection import current_devices
from hpcshard.runtime import communicators
from hpcshard.runtime.compiled import CORE
from hpcshard.runtime.group import Group
from hpcshard.runtime.hashes import HASH_BYTES
from hpcshard.runtime.job import current_job

PREFERENCE = os.environ.get("HPCSHARD_TRANSPORT", "auto")
LENGTH = 300_000

by_collectives = pytest.mark.skipif(
    PREFERENCE != "collectives" or SIZE == 1, reason="make test runs it with that preference"
)


@pytest.fixture
def counted(monkeypatch):
    """Count MPI's collectives by name and grid, and the bytes of point-to-point messages."""
    kept, counts = current_job().communicators, Counter()

    def counting(name):
        def method(comm, *args):
            counts[name.removeprefix("I").capitalize(), *comm.dims] += 1
            counts["blocking"] += not name.startswith("I")
            return getattr(MPI.Cartcomm, name)(comm, *args)

        return method

    def drop_all():
        for group in list(kept._by_group):
            kept.drop(group)

    def noting(group, buffer, peer, send=Group.send):
        counts["sent"] += nbytes if (nbytes := getattr(buffer, "nbytes", 0)) != HASH_BYTES else 0
        return send(group, buffer, peer)

    names = ["Alltoallv", "Allgatherv", "Bcast", "Ialltoallv", "Iallgatherv", "Ibcast"]
    Counting = type("Counting", (MPI.Cartcomm,), {name: counting(name) for name in names})
    hs.barrier()  # a group's first call has messages of its own, to agree on a tag
    drop_all()
    monkeypatch.setattr(kept, "create", lambda *args, make=kept.create: Counting(make(*args)))
    monkeypatch.setattr(Group, "send", noting)
    yield counts
    drop_all()


def collectives_in(counts):
    return {key for key in counts if isinstance(key, tuple)}


def finished(call, async_op, *args):
    result = call(*args, async_op=async_op)
    return result.wait() if async_op else result


def gpu_tasks_go_as_messages():
    devices = current_devices()
    return devices.aware and not devices.aware_without_blocking


@by_collectives
@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("shape", [(5, 3, 1), (301, 257, 9)], ids=["empty shards", "uneven"])
@pytest.mark.parametrize(
    ("before", "after", "names"),
    [(S0, S1, "Alltoallv"), (S1, R, "Allgatherv"), (P, S0, "Alltoallv"), (P, R, "Allgatherv")],
)
def test_reshards_are_collectives_along_one_dimension(
    counted, before, after, names, shape, async_op
):
    mesh = grid().get_mesh_with_dim("x" if SIZE == 2 else "y")
    src, dst = (hs.Layout(shape, mesh, [p, hs.Shard(2)]) for p in (before, after))
    scenario = oracle.Scenario(src, dst, "int32")
    x = hs.dtensor_from_local(put(scenario.before(RANK)), mesh, src.placements, shape=shape)
    with hs.trace() as calls:
        check(finished(hs.reshard, async_op, x, dst).local, scenario.after(RANK))
    if async_op and gpu_tasks_go_as_messages():
        assert not collectives_in(counted)
        return
    in_two_stages = (before, after) == (P, R) and shape[0] > 5 and mesh.shape[0] > 2
    expected = {names, "Alltoallv"} if in_two_stages else {names}
    assert collectives_in(counted) == {(name, mesh.shape[0]) for name in expected}
    assert counted["sent"] == 0 and not (async_op and counted["blocking"])
    assert calls[0].transport == "collectives" or not calls[0].bytes_sent + calls[0].bytes_received


@by_collectives
@pytest.mark.parametrize("async_op", [False, True])
def test_calls_on_plain_arrays_are_collectives(counted, async_op):
    def run(name, call, *args):
        counted.clear()
        finished(call, async_op, *args)
        if not (async_op and gpu_tasks_go_as_messages()):
            assert collectives_in(counted) == {(name, SIZE)} and counted["sent"] < 10_000

    def rows(length_for):
        return [put(np.full(length_for(k), 100 * RANK + k)) for k in range(SIZE)]

    run("Bcast", hs.broadcast, array := put(np.full(LENGTH, RANK)), LAST)
    check(array, np.full(LENGTH, LAST))
    run("Alltoallv", hs.reduce, array, 0)
    check(array, np.full(LENGTH, LAST * (1 if RANK else SIZE)))
    run(
        "Allgatherv",
        hs.all_gather,
        parts := rows(lambda k: 9000 * k),
        put([RANK] * 9000 * RANK).astype(int),
    )
    for k, part in enumerate(parts):
        check(part, np.full(9000 * k, k))
    run("Alltoallv", hs.reduce_scatter, parts[RANK], rows(lambda k: 9000 * k), "max")
    check(parts[RANK], np.full(9000 * RANK, 100 * LAST + RANK))
    run(
        "Alltoallv",
        hs.all_to_all,
        parts := rows(lambda k: 9000 * k + RANK),
        rows(lambda k: 9000 * RANK + k),
    )
    for k, part in enumerate(parts):
        check(part, np.full(9000 * k + RANK, 100 * k + RANK))


@by_collectives
def test_a_task_makes_no_communicator_while_a_rank_may_be_elsewhere(counted):
    array = put(np.ones(LENGTH))
    task = hs.all_reduce(array, async_op=True)
    if RANK == 0:
        while not task.is_completed():
            pass
    task.wait()
    check(array, np.full(LENGTH, float(SIZE)))
    assert not collectives_in(counted) and counted["sent"]


@by_collectives
def test_communicators_are_kept_in_a_bounded_cache(counted, monkeypatch):
    monkeypatch.setattr(communicators, "MOST_PER_GROUP", 2)
    kept, whole = current_job().communicators._by_group, oracle.numbered((SIZE * 3, 2))
    for ones in [0, 1, 2, 3, 0]:
        mesh = hs.ProcessMesh(np.arange(SIZE).reshape(SIZE, *[1] * ones))
        check_tensor(hs.reshard(hs.shard_tensor(whole, mesh, [S0]), mesh, [R]), whole)
    assert counted["Allgatherv", SIZE] == 5 and sum(map(len, kept.values())) == 2

    monkeypatch.setattr(communicators, "MOST_IN_ALL", 2 if RANK == LAST else 256)
    counted.clear()
    check_tensor(hs.reshard(hs.shard_tensor(whole, line()[::-1], [S0]), line()[::-1], [R]), whole)
    assert not collectives_in(counted)


@ranks(2)
def test_threads_may_block_on_two_groups_of_the_same_ranks():
    comms, arrays = [WORLD.Dup(), WORLD.Dup()], [np.ones(LENGTH), np.ones(LENGTH)]
    for comm in comms:
        hs.barrier(comm)

    def reduce_often(k):
        for _ in range(10):
            hs.all_reduce(arrays[k], "max", comms[k])
        hs.all_reduce(arrays[k], "sum", comms[k])

    threads = [threading.Thread(target=reduce_often, args=[k]) for k in (0, 1)][:: (-1) ** RANK]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    for comm, array in zip(comms, arrays, strict=True):
        check(array, np.full(LENGTH, float(SIZE)))
        comm.Free()


def test_a_trace_lists_finished_calls(request):
    x = hs.zeros((SIZE * 256, SIZE * 256), line(), [S0])
    plan = hs.plan_reshard(x.layout, hs.Layout(x.shape, line(), [S1]), "float32")
    hs.barrier()
    with hs.trace() as calls:
        hs.reshard(x, plan)
        with hs.trace() as inner:
            hs.reshard(x, plan, async_op=True).wait()
        hs.barrier()
        hs.all_to_all([np.empty(2) for _ in range(SIZE)], [np.ones(2)] * SIZE)
    hs.barrier()
    assert [call.name for call in calls] == ["reshard", "reshard", "barrier", "all_to_all"]
    assert inner == calls[1:2] and all(call.seconds > 0 for call in calls)
    moved = [plan.bytes_sent(RANK)] * 2 + [0, 16 * LAST]
    assert [call.bytes_sent for call in calls] == [call.bytes_received for call in calls] == moved

    several_nodes = current_job().nodes is not None
    expected = PREFERENCE.replace("auto", "collectives" if several_nodes else "shared")
    neighbours = current_job().node.size - 1
    if expected == "shared" and not CORE.module and request.config.option.device == "cpu":
        expected = "messages"
    if expected == "shared" and (2 * neighbours < LAST or "mixed" in request.config.option.device):
        expected = "messages"
    assert (calls[0].transport, calls[2].transport) == (expected if LAST else "none", "none")
    header, *rows = (row.split() for row in str(calls).splitlines())
    assert header == ["call", "transport", "count", "sent", "received", "time"]
    assert sum(int(row[2]) for row in rows if row[0] == "reshard") == 2


def test_one_rank_may_trace_alone():
    with hs.trace() if RANK == 0 else threading.Lock():
        for length in (3, LENGTH):
            hs.all_reduce(array := put(np.ones(length)))
            check(array, np.full(length, float(SIZE)))


def test_a_save_and_a_load_are_one_call_each(shared):
    x = hs.zeros((2000, 2000), line(), [S1])
    with hs.trace() as calls:
        hs.save(shared / "x.h5", {"x": x})
        hs.load(shared / "x.h5")
    assert [call.name for call in calls] == ["save", "load"]
    for call in calls:
        assert WORLD.allreduce(call.bytes_sent) == pytest.approx(16e6 * LAST / SIZE, rel=0.01)


def test_only_the_default_budget_grows_on_a_gpu(shared):
    src, dst = (hs.Layout((8, 8), line(), [p]) for p in (S0, S1))
    plans = [hs.plan_reshard(src, dst, "int8", max_buffer_bytes=b) for b in (None, 64 << 20)]
    hs.save(shared / "plans.h5", plans)
    for default, given in plans, hs.load(shared / "plans.h5", line()):
        assert default == given and default.max_buffer_bytes == 64 << 20
        assert default.reverse()._has_default_budget and not given.reverse()._has_default_budget
    x = hs.shard_tensor(whole := oracle.numbered((8, 8), "int8"), line(), [S0])
    check_tensor(hs.reshard(x, plans[RANK % 2]), whole)

import itertools
import time
from datetime import timedelta

import numpy as np
import oracle
import pytest
from job import LAST, RANK, S0, S1, SIZE, WORLD, check, check_tensor, grid, line, put, ranks

import hpcshard as hs

LARGE = 400_000


def test_tasks_may_be_waited_for_in_opposite_orders_with_blocking_calls_between():
    mesh, whole = grid(), oracle.numbered((600, 700))
    groups = [None, mesh["x"], mesh["y"], None]
    arrays = [put(np.full(LARGE, k + 1.0)) for k in range(4)]
    gathered, part = put(np.zeros((SIZE, LARGE))), put(np.zeros(LARGE))
    tasks = [hs.all_reduce(a, group=g, async_op=True) for a, g in zip(arrays, groups, strict=True)]
    tasks.append(
        hs.all_gather_into_tensor(gathered, put(np.full(LARGE, 1.0 * RANK)), async_op=True)
    )
    tasks.append(hs.reduce_scatter_tensor(part, put(np.ones((SIZE, LARGE))), async_op=True))
    tasks.append(hs.barrier(async_op=True))
    moved = hs.reshard(hs.shard_tensor(whole, line(), [S0]), line(), [S1], async_op=True)
    for task in [*tasks, moved][:: (-1) ** RANK]:
        task.wait()
        assert task.is_completed()
        hs.all_reduce(put(np.ones(2)))
    for k, (array, group) in enumerate(zip(arrays, groups, strict=True)):
        check(array, np.full(LARGE, (k + 1.0) * hs.get_world_size(group)))
    check(gathered, np.arange(SIZE)[:, None] * np.ones(LARGE))
    check(part, np.full(LARGE, 1.0 * SIZE))
    check_tensor(moved.wait(), whole)


def test_the_other_collectives_are_asynchronous_too():
    def rows():
        return [put([RANK + 10 * k]) for k in range(SIZE)]

    reduced, copy, part, gathered, swapped = put([RANK]), put([RANK]), put([0]), rows(), rows()
    tasks = [
        hs.reduce(reduced, LAST, "max", async_op=True),
        hs.broadcast(copy, LAST, async_op=True),
        hs.reduce_scatter(part, rows(), "max", async_op=True),
        hs.all_gather(gathered, put([-RANK]), async_op=True),
        hs.all_to_all(swapped, rows(), async_op=True),
    ]
    while not all(task.is_completed() for task in tasks):
        pass
    check(reduced, [RANK])
    check(copy, [LAST])
    check(part, [LAST + 10 * RANK])
    for k in range(SIZE):
        check(gathered[k], [-k])
        check(swapped[k], [k + 10 * RANK])


@ranks(3)
def test_different_groups_may_start_in_different_orders():
    arrays = {2: put(np.ones(LARGE)), 3: put(np.ones(LARGE))}
    tasks = [
        hs.all_reduce(arrays[n], group=line(n), async_op=True) for n in [2, 3][:: (-1) ** RANK]
    ]
    for task in tasks:
        task.wait()
    for n, array in arrays.items():
        check(array, np.full(LARGE, float(n) if n > RANK else 1.0))


def test_communicators_of_the_same_ranks_are_different_groups():
    comms, arrays = [WORLD.Dup(), WORLD.Dup()], [put([1]), put([100])]
    order = [0, 1][:: (-1) ** RANK]
    for task in [hs.all_reduce(arrays[k], group=comms[k], async_op=True) for k in order]:
        task.wait()
    check(arrays[0], [SIZE])
    check(arrays[1], [100 * SIZE])
    for comm in comms:
        comm.Free()


def test_freed_communicators_leak_nothing():
    for _ in range(2100 if SIZE <= 2 else 5):  # MPICH has about 2,045
        comm = WORLD.Dup()
        hs.barrier(comm)
        comm.Free()


@ranks(2)
def test_starting_a_task_never_blocks():
    array = put(np.ones(LARGE))
    if RANK == LAST:
        WORLD.Barrier()
    task = hs.all_reduce(array, async_op=True)
    if RANK != LAST:
        time.sleep(0.01)
        assert not task.is_completed()
        WORLD.Barrier()
    task.wait()
    check(array, np.full(LARGE, float(SIZE)))


@ranks(2)
@pytest.mark.parametrize("length", [3, LARGE])
def test_a_wait_that_has_timed_out_can_be_repeated(length):
    array = put(np.ones(length))
    if RANK == LAST:
        WORLD.Barrier()
    task = hs.all_reduce(array, async_op=True)
    if RANK != LAST:
        for timeout in 0, 0.01, np.float32(0.01), timedelta(milliseconds=10):
            with pytest.raises(TimeoutError, match="all_reduce has not ended within 0"):
                task.wait(timeout)
        WORLD.Barrier()
    task.wait(timeout=None if RANK % 2 else 600)
    task.wait(0)
    check(array, np.full(length, float(SIZE)))
    for timeout in "1", float("nan"):
        with pytest.raises(TypeError, match="seconds or a timedelta"):
            task.wait(timeout)


@ranks(2)
def test_a_failed_task_raises_however_it_is_asked():
    task = hs.all_reduce(put(np.ones(3 + (RANK == LAST))), async_op=True)
    with pytest.raises(hs.RankError, match="disagree on shape"):
        while not task.is_completed():
            pass
    for ask in task.is_completed, task.wait, lambda: task.wait(0):
        with pytest.raises(hs.RankError, match="disagree on shape"):
            ask()


@pytest.mark.parametrize("length", [0, 3, LARGE])
def test_a_ring_in_which_everyone_sends_first(length):
    sends = [
        hs.send(put(np.full(length, RANK + tag)), (RANK + 1) % SIZE, tag=tag, async_op=True)
        for tag in (0, 100)
    ]
    for tag in (100, 0):
        received = put(np.zeros(length, int))
        hs.recv(received, (RANK - 1) % SIZE, tag=tag)
        check(received, np.full(length, (RANK - 1) % SIZE + tag))
    for task in sends:
        task.wait()


@ranks(4)
def test_a_1f1b_pipeline_over_four_stages():
    """Each stage adds 1 on the way forward and doubles on the way back."""
    stages = hs.ProcessMesh(np.arange(SIZE // 4 * 4).reshape(4, -1), ["pp", "mp"])
    if RANK not in stages:
        return
    stage, shape, batches = stages.coordinate()[0], (64, 600), 7
    layouts = [hs.Layout(shape, stages[k], [(S0, S1)[k % 2]]) for k in range(4)]
    forward = [hs.plan_reshard(a, b, "int64") for a, b in itertools.pairwise(layouts)]
    whole, held, tasks, done = oracle.numbered(shape), [], [], []

    # Two neighbours must start their reshards in one order: the later stage's. So the earlier
    # stage starts the receive of a gradient ahead of the send that comes between.
    warmup = min(3 - stage, batches)
    gradients = []

    def step_forward(batch):
        if stage == 0:
            x = hs.shard_tensor(whole + batch, stages[0], layouts[0].placements)
        else:
            x = hs.reshard(None, forward[stage - 1])
        if stage == 3:
            held.append(x + 1)
            return
        if batch >= warmup:
            gradients.append(hs.reshard(None, forward[stage].reverse(), async_op=True))
        tasks.append(hs.reshard(x + 1, forward[stage], async_op=True))

    def step_backward():
        if stage < 3 and not gradients:
            gradients.append(hs.reshard(None, forward[stage].reverse(), async_op=True))
        gradient = 2 * (held.pop() if stage == 3 else gradients.pop(0).wait())
        done.append(gradient)
        if stage:
            tasks.append(hs.reshard(gradient, forward[stage - 1].reverse(), async_op=True))

    for batch in range(batches):
        step_forward(batch)
        if batch >= warmup:
            step_backward()
    for _ in range(warmup):
        step_backward()
    for task in tasks:
        task.wait()
    assert len(done) == batches
    for batch, gradient in enumerate(done):
        check_tensor(gradient, (whole + batch + 4) * 2 ** (4 - stage))


@ranks(2)
def test_a_host_array_that_is_sent_as_a_task_needs_no_further_call_of_the_senders():
    array = np.full(50_000, float(RANK))
    task = hs.send(array, 1, async_op=True) if RANK == 0 else hs.Task()
    if RANK == 1:
        hs.recv(array, 0)
        check(array, np.zeros(50_000))
    WORLD.Barrier()
    task.wait()

"""Tasks advance while the program does other things, and tags free them of a common order."""

import threading
import time

import numpy as np
import oracle
import pytest
from job import LAST, RANK, S0, S1, SIZE, WORLD, R, check, check_tensor, line, put, ranks

import hpcshard as hs
from hpcshard.device.selection import device_named
from hpcshard.runtime.job import current_job

LARGE = 700_000


def sleep_until_idle():
    """Make no call of hpcshard's until its tasks are done. Else the test's time limit ends it."""
    while current_job().scheduler.queues:
        time.sleep(0.002)


def test_tasks_finish_beside_a_sleep():
    array, whole = put(np.full(LARGE, RANK + 1.0)), oracle.numbered((700, 600))
    tasks = [hs.all_reduce(array, async_op=True)]
    tasks.append(hs.reshard(hs.shard_tensor(whole, line(), [S0]), line(), [S1], async_op=True))
    sleep_until_idle()
    check(array, np.full(LARGE, SIZE * (SIZE + 1) / 2))
    check_tensor(tasks[1].wait(), whole)


@ranks(2)
def test_a_task_beside_the_users_own_barrier():
    array = put(np.ones(LARGE))
    task = hs.all_reduce(array, async_op=True)
    if RANK == LAST:
        task.wait()
    WORLD.Barrier()
    task.wait()
    check(array, np.full(LARGE, float(SIZE)))


@ranks(2)
def test_a_wait_keeps_the_users_own_messages_going():
    array = np.full(LARGE, float(RANK))
    hs.barrier()
    if RANK == 0:
        request = WORLD.Irecv(array, LAST)
    elif RANK == LAST:
        WORLD.Send(array, 0)
    hs.barrier()
    if RANK == 0:
        request.Wait()
        check(array, np.full(LARGE, float(LAST)))


@ranks(2)
def test_an_error_in_the_background_is_raised_by_wait():
    task = hs.all_reduce(put(np.ones(LARGE + (RANK == LAST))), async_op=True)
    sleep_until_idle()
    with pytest.raises(hs.RankError, match="disagree on shape"):
        task.wait()


@ranks(2)
def test_without_the_thread_tasks_advance_in_calls_alone():
    hs.init(background=False)
    try:
        array = put(np.ones(LARGE))
        if RANK == LAST:
            WORLD.Barrier()
        task = hs.all_reduce(array, async_op=True)
        if RANK != LAST:
            WORLD.Barrier()
        time.sleep(0.02)
        assert "hpcshard tasks" not in [thread.name for thread in threading.enumerate()]
        assert RANK == LAST or current_job().scheduler.queues
        task.wait()
        check(array, np.full(LARGE, float(SIZE)))
    finally:
        hs.init(background=True)


@pytest.mark.once
def test_the_thread_ends_when_it_is_idle():
    hs.all_reduce(np.ones(LARGE), async_op=True).wait()
    for thread in threading.enumerate():
        if thread.name == "hpcshard tasks":
            thread.join()
    assert current_job().scheduler._thread is None


def test_a_task_follows_the_work_that_was_queued_before_it():
    xp = device_named(None).xp
    stream = xp.cuda.Stream(non_blocking=True) if xp is not np else threading.Lock()
    with stream:
        array = xp.zeros(LARGE)
        array += 2
        task = hs.all_reduce(array, async_op=True)
    sleep_until_idle()
    check(array, np.full(LARGE, 2.0 * SIZE))
    task.wait()


@pytest.mark.parametrize("shape", [(5, 7), (600, 500)])
def test_calls_with_different_tags_need_no_common_order(shape):
    wholes = {tag: oracle.numbered(shape) + tag % 7 for tag in (0, 1, 10**30)}
    xs = {tag: hs.shard_tensor(whole, line(), [S0]) for tag, whole in wholes.items()}
    tasks = {}
    for tag in list(xs)[:: (-1) ** RANK]:
        if tag == 1:
            tasks[tag] = hs.reshard_many({0: xs[1]}, {0: (line(), [R])}, async_op=True, tag=1)
        else:
            tasks[tag] = hs.reshard(xs[tag], line(), [S1], async_op=True, tag=tag)
    for tag, task in tasks.items():
        check_tensor(task.wait()[0] if tag == 1 else task.wait(), wholes[tag])


@ranks(2)
def test_a_mistake_reaches_the_ranks_of_its_tag():
    x = hs.zeros((4, 4), line(), [S0])
    with pytest.raises(hs.RankError, match=f"rank {LAST} failed with ValueError"):
        hs.reshard(x, line(), [hs.Shard(5 if RANK == LAST else 1)], tag=3)


@pytest.mark.parametrize("tag", [-1, 1.5, "forward", None])
def test_a_tag_is_a_whole_number(tag):
    x = hs.zeros(4, line(), [S0])
    with pytest.raises((TypeError, ValueError), match="tag"):
        hs.reshard(x, line(), [R], tag=tag)
    with pytest.raises((TypeError, ValueError), match="tag"):
        hs.reshard_many({"x": x}, {"x": (line(), [R])}, tag=tag)

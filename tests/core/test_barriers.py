"""Segments. A run that has no patience returns at each barrier, so one thread can be all ranks."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from hpcshard.device.host import bind
from hpcshard.layout.dtypes import DTYPES
from hpcshard.plan.regions import BoxOp, Reduction, Region, whole
from hpcshard.runtime.compiled import CORE
from hpcshard.runtime.hashes import hash_of, with_flags
from hpcshard.runtime.segment import BUSY, DISAGREE, DONE, NO_DATA, STOPPED

HALF, I8 = 4096, DTYPES["int64"]
HASH, OTHER_HASH = hash_of({"operation": "one"}), hash_of({"operation": "another"})


def segments_of(size, shares_cores=True):
    descriptor = CORE.module.create_memory("test", size, HALF)
    try:
        return [CORE.module.Segment(descriptor, size, HALF, k, shares_cores) for k in range(size)]
    finally:
        os.close(descriptor)


class Rank:
    """Adds up the ranks' terms in their order, a row in each round. It also copies its own."""

    def __init__(self, segment, place, size, rounds=1, length=8):
        self.segment, shape = segment, (rounds, length)
        self.terms = (place + 1) * np.arange(1, rounds * length + 1).reshape(shape)
        self.total, self.copy = np.zeros((2, *shape), I8)
        self.arrays = [self.terms, self.total, self.copy]
        self.expected = self.terms // (place + 1) * sum(range(size + 1))
        peers, nbytes = [k for k in range(size) if k != place], 8 * length
        packed = [Region(~k, (0,), (1, length), None, I8) for k in range(2 * len(peers))]
        sends = [(peer, 64 * place, nbytes) for peer in peers]
        receives, listed = [(peer, 0, nbytes) for peer in peers], []
        for row in range(rounds):
            own, total, copy = (Region(k, (row, 0), (1, length)) for k in range(3))
            terms = packed[len(peers) :]
            terms.insert(place, own)
            ops = BoxOp(packed[0], [own]), BoxOp(copy, [own])
            adding = BoxOp(total, terms, Reduction("sum", I8, size))
            listed.append(([ops[0]], [ops[1]], [adding], sends, receives))
        self.table, self.status = bind(listed, self.arrays, segment, True), 0

    def step(self, call_hash=HASH, seconds=0.0, sleeps=False):
        position = max(self.status, 0)
        self.status = self.table.run(self.arrays, call_hash, position, seconds, sleeps)
        return self.status

    def is_untouched(self):
        return not (self.total.any() or self.copy.any())

    def is_right(self):
        return np.array_equal(self.total, self.expected) and np.array_equal(self.copy, self.terms)


def ranks_of(size, rounds=1, shares_cores=True):
    segments = segments_of(size, shares_cores)
    return [Rank(segment, place, size, rounds) for place, segment in enumerate(segments)]


def run_in_turn(ranks, hashes):
    waiting = list(zip(ranks, hashes, strict=True))
    for _ in range(20):
        waiting = [(rank, call_hash) for rank, call_hash in waiting if rank.step(call_hash) > 0]
    return [rank.status for rank in ranks]


@pytest.mark.parametrize("size", [2, 3, 40])
@pytest.mark.parametrize("call_hash", [HASH, None])
def test_ranks_exchange_their_rounds(size, call_hash):
    ranks = ranks_of(size, rounds=5)
    assert run_in_turn(ranks, [call_hash] * size) == [DONE] * size
    assert all(rank.is_right() for rank in ranks)


def test_no_array_is_written_until_all_have_come_to_the_check():
    first, second, third = ranks_of(3, rounds=2)
    assert [first.step(), second.step(), first.step()] == [1, 1, 1]
    assert [first.segment.has_entered(place) for place in range(3)] == [True, True, False]
    assert first.is_untouched() and second.is_untouched()
    assert third.step() == 2 and first.segment.has_entered(2)


@pytest.mark.parametrize("byte", [0, 7, 8, 13])
def test_ranks_that_disagree_all_know_it_change_nothing_and_can_go_on(byte):
    ranks, other = ranks_of(3, rounds=2), bytearray(HASH)
    other[byte] ^= 0x80
    assert run_in_turn(ranks, [HASH, bytes(other), HASH]) == [DISAGREE] * 3
    assert all(rank.is_untouched() for rank in ranks)
    assert run_in_turn(ranks, [OTHER_HASH] * 3) == [DONE] * 3
    assert all(rank.is_right() for rank in ranks)


def test_all_ranks_learn_the_flags_of_all():
    ranks = ranks_of(3)
    assert run_in_turn(ranks, [with_flags(HASH, flags) for flags in (2, 0, 1028)]) == [DONE] * 3
    assert [rank.segment.flags() for rank in ranks] == [1030] * 3


def test_a_rank_without_data_stops_all():
    ranks = ranks_of(3, rounds=2)
    ranks[1].table, ranks[1].arrays = bind([((),) * 5], (), ranks[1].segment), ()
    assert run_in_turn(ranks, [HASH, with_flags(HASH, NO_DATA | 4), HASH]) == [STOPPED] * 3
    assert all(rank.is_untouched() and rank.segment.flags() == NO_DATA | 4 for rank in ranks)


@pytest.mark.parametrize(("balances", "status"), [((5, -7, 2), DONE), ((5, -7, 3), STOPPED)])
def test_the_balances_have_to_add_up_to_zero(balances, status):
    ranks = ranks_of(3)
    hashes = [HASH + balance.to_bytes(8, "little", signed=True) for balance in balances]
    assert run_in_turn(ranks, hashes) == [status] * 3
    assert all(rank.is_right() if status == DONE else rank.is_untouched() for rank in ranks)


def test_a_message_that_would_leave_its_half_is_not_read():
    segments, array = segments_of(2), np.zeros(HALF, np.uint8)
    sender = bind([((), (), (), [(1, HALF - 8, 8)], ())], (), segments[0])
    read = BoxOp(whole(0, (HALF,)), [Region(-1, (0,), (HALF,), None, array.dtype)])
    reader = bind([((), (), [read], (), [(0, 0, HALF)])], [array], segments[1])
    assert sender.run((), None, 0, 0.0, False) == 1
    assert reader.run([array], None, 0, 0.0, False) == DISAGREE


def test_a_second_call_cannot_start_while_one_is_waiting():
    first, second = ranks_of(2)
    intruder = Rank(first.segment, 0, 2)
    assert first.step() == 1 and intruder.step() == BUSY
    assert intruder.table.repeat(intruder.arrays, None, []) is False
    assert [second.step(), first.step()] == [DONE] * 2 and first.is_right()


def test_only_a_run_that_is_waiting_can_go_on():
    first, _ = ranks_of(2, rounds=3)
    with pytest.raises(ValueError, match="no such position"):
        first.table.run(first.arrays, None, 2, 0.0, False)
    assert first.is_untouched()


def test_a_repeated_call_that_has_to_wait_is_recorded():
    first, second = ranks = ranks_of(2)
    assert run_in_turn(ranks, [HASH] * 2) == [DONE] * 2
    first.total[:] = second.total[:] = 0
    unfinished = []
    assert first.table.repeat(first.arrays, "caller", unfinished) is None
    ((caller, arrays, first.status),) = unfinished
    assert (caller, first.status) == ("caller", 1) and arrays is first.arrays
    assert second.table.repeat(second.arrays, None, []) is True
    assert first.step() == DONE and first.is_right() and second.is_right()


def run_to_the_end(rank, sleeps):
    deadline = time.monotonic() + 60
    for _ in range(10):
        rank.total[:] = 0
        while rank.step(HASH, 1e-3, sleeps) > 0:
            assert time.monotonic() < deadline
        assert rank.status == DONE and rank.is_right()


@pytest.mark.parametrize(("shares_cores", "sleeps"), [(True, False), (False, True), (False, False)])
def test_threads_as_ranks(shares_cores, sleeps):
    ranks = ranks_of(3, rounds=11, shares_cores=shares_cores)
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(run_to_the_end, ranks, [sleeps] * 3))


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_processes_as_ranks():
    ours, theirs = ranks_of(2, rounds=51)
    if not (child := os.fork()):
        try:
            run_to_the_end(theirs, True)
        finally:
            os._exit(sys.exception() is not None)
    try:
        run_to_the_end(ours, True)
    finally:
        assert os.waitpid(child, 0)[1] == 0


def test_a_sleeping_rank_holds_its_segment_but_not_the_gil_and_is_woken():
    first, second = ranks_of(2)
    sleeper = threading.Thread(target=first.step, args=(HASH, 30.0, True))
    sleeper.start()
    while first.segment.has_entered(1):  # until the first rank is one barrier ahead
        time.sleep(1e-3)
    assert Rank(first.segment, 0, 2).step() == BUSY
    first.segment.close()
    assert second.step(HASH, 30.0) == DONE
    sleeper.join()
    assert first.status == DONE and first.is_right()


def test_a_closed_segment_is_refused():
    rank, _ = ranks_of(2)
    rank.segment.close()
    for call in rank.step, rank.segment.flags, lambda: rank.segment.has_entered(0):
        with pytest.raises(ValueError, match="closed"):
            call()


def test_the_memory_has_no_name_and_is_not_inherited_by_programs():
    descriptor = CORE.module.create_memory("test", 2, HALF)
    try:
        assert os.fstat(descriptor).st_nlink == 0 and not os.get_inheritable(descriptor)
        for size, half, place in (3, HALF, 0), (2, 2 * HALF, 0), (2, HALF, 2), (2, HALF, -1):
            with pytest.raises(ValueError, match="segment"):
                CORE.module.Segment(descriptor, size, half, place, False)
    finally:
        os.close(descriptor)


ARRAY, SENT, RECEIVED = whole(0, (8,)), *(Region(k, (0,), (8,), None, I8) for k in (-1, -2))
MESSAGE = [(1, 0, 64)]


@pytest.mark.parametrize(
    ("now", "message"),
    [
        (((), (), (), [(2, 0, 64)], ()), "outside the segment"),
        (((), (), (), (), [(-1, 0, 64)]), "outside the segment"),
        (((), (), (), [(1, HALF - 63, 64)], ()), "too large"),
        (((), (), (), [(1, -64, 64)], ()), "too large"),
        (((), (), (), (), [(1, 0, HALF + 1)]), "too large"),
        (((), (), (), MESSAGE), "or neither"),
        (([BoxOp(SENT, [ARRAY])], (), (), [(1, 0, 63)], ()), "exceeds its message"),
        (((), (), [BoxOp(ARRAY, [RECEIVED])], MESSAGE, ()), "no such message"),
        (((), [BoxOp(SENT, [ARRAY])], (), MESSAGE, MESSAGE), "only packing"),
        (((), [BoxOp(ARRAY, [RECEIVED])], (), MESSAGE, MESSAGE), "only unpacking"),
        (((), (), [BoxOp(RECEIVED, [ARRAY])], MESSAGE, MESSAGE), "read-only"),
    ],
)
def test_a_bad_round_is_refused(now, message):
    with pytest.raises(ValueError, match=message):
        bind([now], [np.zeros(8, I8)], segments_of(2)[0])


def test_messages_need_a_segment():
    with pytest.raises(ValueError, match="outside the segment"):
        bind([((), (), (), MESSAGE, ())], ())

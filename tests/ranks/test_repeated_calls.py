"""A repeated call skips Python's checks. So it must notice all that they would."""

import signal
import time

import numpy as np
import oracle
import pytest
from job import LAST, RANK, S0, S1, SIZE, WORLD, P, R, check, check_tensor, line, ranks

import hpcshard as hs
from hpcshard.runtime import cache
from hpcshard.runtime.job import current_job

ERRORS = hs.RankError, ValueError, TypeError
TOTAL = SIZE * LAST // 2


def warm(call):
    for _ in range(3):
        call()


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "lie",
    [
        lambda array: array,
        lambda array: np.asfortranarray(array),
        lambda array: array.astype(">f8"),
        lambda array: np.repeat(array, 2, axis=1)[:, ::2],
        lambda array: array[::-1].copy()[::-1],
        lambda array: np.frombuffer(bytearray(b"x" + array.tobytes()), offset=1).reshape(4, 6),
    ],
    ids=["same", "Fortran", "big-endian", "strided", "reversed", "unaligned"],
)
def test_an_array_may_lie_otherwise_than_last_time(lie):
    whole = oracle.numbered((4, 6), "float64")
    warm(lambda: hs.all_reduce(whole.copy()))
    for turn in range(4):
        array = lie(whole + RANK) if (RANK + turn) % 2 else whole + RANK
        hs.all_reduce(array)
        assert (array == SIZE * whole + TOTAL).all()


@pytest.mark.parametrize(
    "spoil",
    [
        read_only,
        np.ma.masked_invalid,
        lambda array: np.lib.stride_tricks.as_strided(array, strides=(0,)),
        lambda array: array.tolist(),
    ],
    ids=["read-only", "masked", "broadcast", "list"],
)
def test_a_bad_array_on_one_rank_is_refused_on_all(spoil):
    warm(lambda: hs.all_reduce(np.ones(5)))
    array = np.ones(5)
    with pytest.raises(ERRORS):
        hs.all_reduce(spoil(array) if RANK == LAST else array)
    check(array, np.ones(5))
    hs.all_reduce(array := np.ones(5))
    check(array, np.full(5, float(SIZE)))


@ranks(2)
def test_two_repeated_calls_are_not_taken_for_each_other():
    array = np.ones(5)
    warm(lambda: [hs.all_reduce(np.ones(5), op) for op in ("sum", "max")])
    with pytest.raises(hs.RankError, match="disagree on op"):
        hs.all_reduce(array, "max" if RANK else "sum")
    check(array, np.ones(5))


def test_arrays_that_come_to_overlap_are_noticed():
    x, out = (hs.zeros((SIZE, SIZE), line(), [p], device="cpu") for p in (S0, S1))
    warm(lambda: hs.reshard(x, out.layout, out=out))
    out.local = x.local.reshape(out.local.shape)
    with pytest.raises(ERRORS, match="shares memory"):
        hs.reshard(x, out.layout, out=out)

    warm(lambda: hs.all_gather_single(np.empty(2 * SIZE), np.ones(2)))
    whole = np.full(2 * SIZE, float(RANK))
    hs.all_gather_single(whole, whole[2 * (LAST - RANK) :][:2])
    check(whole, np.arange(float(SIZE)).repeat(2))


def test_an_out_of_another_layout_is_refused():
    x = hs.zeros((4, 4), line(), [P], device="cpu")
    out, other = (hs.zeros((4, 4), line(), [p], device="cpu") for p in (R, P))
    warm(lambda: hs.reshard(x, line(), [R], out=out))
    with pytest.raises(ERRORS, match="but the result is"):
        hs.reshard(x, line(), [R], out=other)


@ranks(2)
def test_pieces_that_no_longer_match_are_noticed():
    def gather(length, room):
        parts = [np.zeros(room) for _ in range(SIZE)] if RANK == 0 else None
        hs.gather(np.ones(length), parts)
        return parts

    for length in 3, 4:
        warm(lambda length=length: gather(length, length))
    with pytest.raises(ERRORS, match=r"sends shape \(4,\)"):
        gather(4 if RANK == LAST else 3, 3)
    parts = gather(3, 3)
    assert RANK or np.array(parts).all()


def test_a_root_that_is_changed_in_place_is_read_again():
    root = np.array(0)
    for root[...] in 0, 0, 0, LAST:
        hs.broadcast(array := np.array([RANK]), root)
        check(array, [int(root)])


def test_a_fill_of_minus_zero_is_not_that_of_zero():
    x, padded = hs.zeros(SIZE, line(), [S0], device="cpu"), np.empty(3, "float32")
    for fill in 0.0, 0.0, 0.0, -0.0:
        hs.exchange_halo(x, 1, boundary="constant", fill=fill, out=padded)
    assert np.signbit(padded).tolist() == [RANK == 0, False, RANK == LAST]


def test_a_late_rank_turns_a_repeated_call_into_a_task():
    whole = oracle.numbered((SIZE * 300, 700))
    x = hs.shard_tensor(whole, line(), [S0], device="cpu")
    for late in None, None, 0, LAST:
        time.sleep(0.05 * (late == RANK))
        check_tensor(hs.reshard(x, line(), [S1]), whole)


def test_a_repeated_call_waits_for_the_tasks_before_it():
    array = np.ones(3)
    warm(lambda: hs.all_reduce(np.ones(3)))
    time.sleep(0.02 * (RANK == LAST))
    task = hs.all_reduce(array, async_op=True)
    hs.all_reduce(array)
    assert task.is_completed()
    check(array, np.full(3, float(SIZE**2)))


@ranks(2)
def test_a_signal_handler_may_call_while_a_repeated_call_waits():
    array, later = np.ones(3), np.ones(3)
    warm(lambda: hs.all_reduce(np.ones(3)))
    previous = signal.signal(signal.SIGALRM, lambda *_: hs.all_reduce(later, "max"))
    try:
        WORLD.Barrier()
        if RANK == 0:
            signal.setitimer(signal.ITIMER_REAL, 0.1)
        else:
            time.sleep(0.3)
        hs.all_reduce(array)
        if RANK:
            hs.all_reduce(later, "max")
    finally:
        signal.signal(signal.SIGALRM, previous)
    check(array, np.full(3, float(SIZE)))


def test_the_cache_is_bounded_and_ranks_need_not_drop_the_same(monkeypatch):
    monkeypatch.setattr(cache, "MOST_RECENT", 2 + 5 * RANK)
    for length in [*range(1, 20), 1, 1, 2]:
        hs.all_reduce(array := np.ones(length))
        check(array, np.full(length, float(SIZE)))
    assert len(cache.CACHE.recent) <= 2 + 5 * RANK


def test_a_freed_communicator_gives_its_memory_back():
    def used_once():
        comm = WORLD.Dup()
        with hs.trace() as calls:
            hs.all_reduce(np.ones(9), group=comm)
        comm.Free()
        return calls[0].transport

    first, known = used_once(), len(current_job().openings.by_key)
    assert {used_once() for _ in range(70)} == {first}
    assert len(current_job().openings.by_key) == known

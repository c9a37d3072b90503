"""all_to_all_single, gather and scatter, and torch's keywords."""

import datetime
import time

import numpy as np
import oracle
import pytest
from job import LAST, RANK, SIZE, WORLD, check, line, put, ranks

import hpcshard as hs

ALL = range(SIZE)
BACKWARDS = line()[::-1]


def piece(sender, receiver, scale=1, dtype="int32"):
    """What one rank has for another: from 0 to 2 times ``scale`` rows."""
    return oracle.values(((sender + 2 * receiver + 1) % 3 * scale, 2), dtype, [sender, receiver])


def blank(arrays):
    return [put(np.zeros_like(array)) for array in arrays]


@pytest.mark.parametrize("scale", [1, 300_000])
@pytest.mark.parametrize("group", [None, line()[::-2]], ids=["world", "sub-mesh"])
def test_uneven_pieces(scale, group):
    members = list(ALL) if group is None else group.process_ids
    root = members[-1]
    sent = [piece(RANK, rank, scale) for rank in members]
    wanted = [piece(rank, RANK, scale) for rank in members]
    (output,), gathered, (part,) = blank([np.vstack(wanted)]), blank(wanted), blank(wanted[-1:])
    sizes = np.array([len(a) for a in wanted]), [len(a) for a in sent]
    scattered = [put(a) for a in sent] if root == RANK else None
    tasks = [
        hs.all_to_all_single(output, put(np.vstack(sent)), *sizes, group, async_op=True),
        hs.gather(put(sent[-1]), gathered if root == RANK else [], root, group, async_op=True),
        hs.scatter(part, scattered, root, group, async_op=True),
    ]
    for task in reversed(tasks):
        task.wait()
    check(output, np.vstack(wanted) * (RANK in members))
    check(part, wanted[-1] * (RANK in members))
    for entry, expected in zip(gathered, wanted, strict=True):
        check(entry, expected * (root == RANK))


@pytest.mark.parametrize("dtype", ["bool", "complex128", "bfloat16"])
def test_equal_splits_in_place_and_with_strides(dtype):
    every = oracle.values((SIZE, SIZE, 2, 3), dtype)
    expected = every[:, RANK].reshape(-1, 3)
    same = put(every[RANK].reshape(-1, 3))
    columns = put(np.zeros((3, 2 * SIZE), dtype))
    hs.all_to_all_single(columns.T, same, [2] * SIZE if RANK else None, [])
    hs.all_to_all_single(same, same)
    check(columns, expected.T)
    check(same, expected)


@pytest.mark.parametrize("group", [None, BACKWARDS], ids=["world", "backwards"])
def test_splits_that_change_with_every_call(group):
    """Now and then a rank is late, has strides, has too much for one round, or is mistaken."""
    rng, me = np.random.default_rng(0), hs.get_rank(group)
    for turn in range(42):
        counts, is_odd = rng.integers(3, size=(SIZE, SIZE)), rng.integers(SIZE) == me
        counts[0, -1] += 100_000 * (turn % 7 == 1)
        inputs = [oracle.values((sum(row), 2), "int32", [turn, k]) for k, row in enumerate(counts)]
        parts = [np.split(rows, counts[k].cumsum())[me] for k, rows in enumerate(inputs)]
        step = 1 + (is_odd and turn % 7 == 2)
        output = put(np.zeros((counts[:, me].sum(), 2 * step), "int32"))[:, ::step]
        received, sent = (
            counts[:, me],
            [counts[me], list(counts[me]), counts[me].tolist()][turn % 3],
        )
        if turn % 7 == 3 and SIZE > 1:
            wrong = received + is_odd * (np.arange(SIZE) == (me + 1) % SIZE)
            untouched = put(np.zeros((wrong.sum(), 2), "int32"))
            with pytest.raises(hs.RankError, match="of the output has shape"):
                hs.all_to_all_single(untouched, put(inputs[me]), wrong, sent, group)
            check(untouched, np.zeros(untouched.shape, "int32"))
        for _ in range(1 + 2 * (turn % 2)):
            time.sleep(0.005 * (is_odd and turn % 7 == 4))
            output[...] = 0
            hs.all_to_all_single(output, put(inputs[me]), received, sent, group)
            check(output, np.vstack(parts))


def test_the_roots_array_may_be_an_entry_of_its_list():
    rows = put(np.arange(SIZE) + 10.0 * RANK)
    entries = [rows[k, ...] for k in ALL] if RANK == LAST else None
    hs.scatter(rows[0, ...], entries, LAST)
    check(rows[0, ...], 10.0 * LAST + RANK)
    hs.gather(rows[0, ...], entries, LAST)
    if RANK == LAST:
        check(rows, 10.0 * LAST + np.arange(SIZE))


def test_a_program_records_them():
    program = hs.Program()
    x, y = (program.input(name, SIZE, int) for name in "xy")
    one = program.input("one", 2, int)
    entries = None if RANK else [program.input(f"e{k}", 2, int) for k in ALL]
    hs.all_to_all_single(y, x)
    hs.gather(one, entries)
    hs.scatter(one, entries and entries[::-1])
    hs.all_gather_single(program.input("all", 2 * SIZE, int), one)
    assert "dst=0) over" in str(program) and "all_to_all_single(x, y) over" in str(program)
    for run in (1, 2):
        feeds = {"x": run * np.arange(SIZE) + RANK, "y": [0] * SIZE, "one": [RANK, run]}
        feeds |= {"all": [0] * 2 * SIZE} | ({} if RANK else {f"e{k}": [0, 0] for k in ALL})
        feeds = {name: put(array) for name, array in feeds.items()}
        program.run(feeds)
        check(feeds["y"], run * RANK + np.arange(SIZE))
        check(feeds["all"], np.ravel([[rank, run] for rank in reversed(ALL)]))


def test_a_trace_shows_the_data_alone():
    with hs.trace() as calls:
        hs.scatter(np.ones(5), None if RANK else [np.ones(5)] * SIZE)
    expected = ("scatter", 0, 40) if RANK else ("scatter", 40 * LAST, 0)
    assert [(c.name, c.bytes_sent, c.bytes_received) for c in calls] == [expected]


def test_torchs_keywords_and_places_in_a_group():
    """The group's first rank is the job's last."""
    total, copy, reduced, part = (put([RANK + 1]) for _ in range(4))
    whole, rows, swapped, gathered = put([0] * SIZE), *(blank([[0]] * SIZE) for _ in range(3))
    on = {"group": BACKWARDS}
    hs.all_gather_single(output_tensor=whole, input_tensor=total, **on)
    hs.all_gather(tensor_list=rows, tensor=total, **on)
    hs.all_to_all(output_tensor_list=swapped, input_tensor_list=rows, **on)
    hs.gather(tensor=total, gather_list=gathered if RANK == LAST else None, group_dst=0, **on)
    hs.scatter(tensor=part, scatter_list=rows if RANK == LAST else None, group_src=0, **on)
    hs.all_reduce(tensor=total, **on)
    hs.broadcast(tensor=copy, group_src=0, **on)
    hs.reduce(tensor=reduced, group_dst=0, op="min", **on)
    hs.barrier(device_ids=[0], timeout=datetime.timedelta(minutes=5), **on)
    check(whole, np.arange(SIZE, 0, -1))
    check(total, [SIZE * (SIZE + 1) // 2])
    check(copy, [SIZE])
    check(part, [RANK + 1])
    check(reduced, [1 if RANK == LAST else RANK + 1])
    for k in ALL:
        check(swapped[k], [RANK + 1])
        check(gathered[k], [(SIZE - k) * (RANK == LAST)])

    place = LAST - RANK
    sending = hs.send(tensor=put([RANK]), group_dst=(place + 1) % SIZE, async_op=True, **on)
    hs.recv(tensor=part, group_src=(place - 1) % SIZE, **on)
    sending.wait()
    check(part, [(RANK + 1) % SIZE])


@pytest.mark.once
def test_the_released_keywords():
    array, whole, rows = np.ones(1), np.zeros(SIZE), [np.zeros(1) for _ in ALL]
    hs.all_reduce(array=array)
    hs.broadcast(array=array, src=0)
    hs.all_gather_into_tensor(output=whole, input=array)
    hs.all_gather(output_list=rows, input=array)
    hs.all_to_all(output_list=rows, input_list=[row + 1 for row in rows])
    hs.reduce(array=array, dst=0)
    assert (whole == SIZE).all() and rows == [SIZE + 1] * SIZE
    assert array == SIZE * (1 if RANK else SIZE)


@ranks(2)
def test_a_message_of_another_group_is_not_taken_for_this_ones():
    pair, array = hs.ProcessMesh([1, 0]), np.full(1, RANK)
    if RANK == 1:
        with pytest.raises(hs.RankError, match="give each group its own tag"):
            hs.recv(array, 0)
        hs.recv(array, 0, pair)
    else:  # ranks outside the group return at once
        hs.send(array + 5, 1, pair)
        hs.send(array + 7, 1, pair)
    check(array, [7 if RANK == 1 else RANK])


@ranks(2)
def test_a_barrier_that_times_out_stays_in_step():
    if RANK == 0:
        with pytest.raises(TimeoutError, match="barrier has not ended within 0.001 s"):
            hs.barrier(timeout=datetime.timedelta(milliseconds=1))
    WORLD.Barrier()
    if RANK:
        hs.barrier()
    array = np.ones(1)
    hs.all_reduce(array)
    check(array, [1.0 * SIZE])


ONES = np.ones(SIZE)


@pytest.mark.once
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: hs.all_to_all_single(ONES, ONES, [SIZE + 1]), ValueError, "add up to the"),
        (lambda: hs.all_to_all_single(ONES, ONES, None, [0.5]), TypeError, "input_split_sizes"),
        (lambda: hs.all_to_all_single(ONES, ONES[:, None]), ValueError, "the same other axes"),
        (lambda: hs.all_to_all_single(ONES, np.array(1.0)), ValueError, "along a first axis"),
        (lambda: hs.all_to_all_single(ONES, ONES > 0), TypeError, "bool, but output is float64"),
        (lambda: hs.gather(ONES, dst=SIZE), ValueError, "not in the group"),
        (lambda: hs.gather(ONES, dst=0.0), TypeError, "dst must be an integer"),
        (lambda: hs.scatter(ONES, group_src=SIZE), ValueError, "a place among the group's"),
        (lambda: hs.broadcast(ONES, 0, group_src=0), TypeError, "but not both"),
        (lambda: hs.broadcast(ONES), TypeError, "src must be an integer, not None"),
        (lambda: hs.all_reduce(ONES, tensor=ONES), TypeError, "two names for one argument"),
        (lambda: hs.recv(ONES), TypeError, "from just any rank"),
        (lambda: hs.barrier(timeout=3), TypeError, "timedelta, not 3"),
    ],
)
def test_mistakes_of_all_ranks(call, error, message):
    with pytest.raises(error, match=message):
        call()


@ranks(2)
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: hs.gather(np.ones(1 + (RANK == 1)), None if RANK else list(np.ones((SIZE, 1)))),
            r"rank 1 sends shape \(2,\), but gather_list\[1\] has shape \(1,\) on rank 0",
        ),
        (
            lambda: hs.scatter(np.ones(1 + (RANK == 1)), None if RANK else [np.ones(1)] * SIZE),
            r"rank 0 sends shape \(1,\), but the array has shape \(2,\) on rank 1",
        ),
        (
            lambda: hs.all_to_all_single(np.ones(SIZE * (1 + (RANK == 1))), ONES),
            r"rank 0 sends shape \(1,\), but split 0 of the output has shape \(2,\) on rank 1",
        ),
        (lambda: hs.all_to_all_single(ONES, np.ones(SIZE + (RANK == 1))), "share equally"),
        (lambda: hs.gather(ONES), "gather_list must be a list"),
        (lambda: hs.gather(ONES, list(np.ones((SIZE, SIZE)))), "only rank 0 gives a gather_list"),
        (lambda: hs.scatter(ONES, [ONES] * SIZE, RANK), "disagree on src"),
        (
            lambda: hs.scatter(ONES > 0 if RANK else ONES, None if RANK else [ONES] * SIZE),
            "disagree on dtype",
        ),
    ],
)
def test_a_mistake_of_some_ranks_is_an_error_on_all(call, message):
    with pytest.raises(hs.RankError, match=message):
        call()
    hs.barrier()

"""The core's table of an all-to-all from split sizes, with one thread as all ranks."""

import numpy as np
import pytest
from test_barriers import HALF, HASH, segments_of

from hpcshard.runtime.hashes import with_balance
from hpcshard.runtime.segment import DONE, STOPPED

PLACES = [2, 0, 1]


def exchange(sent, expected, row=(), dtype="f4"):
    """Return the members' statuses, inputs and outputs, given two tables of counts."""
    segments, rng, runs = segments_of(3), np.random.default_rng(0), []
    for k, place in enumerate(PLACES):
        input = rng.integers(1, 99, (sent[k].sum(), *row)).astype(dtype)
        output = np.zeros((expected[:, k].sum(), *row), dtype)
        sizes = tuple(expected[:, k]), tuple(sent[k].tolist())
        table, balance = segments[place].bind_splits(output, input, *sizes, PLACES, HASH)
        given = (input, output), with_balance(HASH, balance)
        runs.append((table, given, table.run(*given, 0, 0.0, False)))
    statuses = [at if at <= 0 else table.run(*given, at, 0.0, False) for table, given, at in runs]
    return statuses, *zip(*(given[0] for _, given, _ in runs), strict=True)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("row", "dtype"), [((), "u1"), ((2, 3), "c8"), ((0,), "f4")])
def test_each_split_arrives(seed, row, dtype):
    counts = np.random.default_rng(seed).choice([0, 1, 5], (3, 3))
    statuses, inputs, outputs = exchange(counts, counts, row, dtype)
    splits = [np.split(array, counts[k].cumsum()) for k, array in enumerate(inputs)]
    assert statuses == [DONE] * 3
    for k, output in enumerate(outputs):
        assert np.array_equal(output, np.concatenate([theirs[k] for theirs in splits]))


def test_nothing_is_written_if_two_ranks_differ_on_a_split():
    sent = np.array([[1, 2, 3], [1, 1, 3], [1, 1, 1]])
    statuses, _, outputs = exchange(sent, sent + np.array([[0, 0, 1], [0, 0, -1], [0, 0, 0]]))
    assert statuses == [STOPPED] * 3 and not any(output.any() for output in outputs)


THREE = np.ones(3)


@pytest.mark.parametrize(
    ("output", "input", "sizes"),
    [
        *[
            (np.ones(3), THREE, sizes)
            for sizes in [(), (1, 2), (1, 1, 2), (1, 1, 0), (-1, 1, 3), (1, 1, 1.0), (1, 1, True)]
        ],
        (np.ones(3), THREE, (1, 1, 1 << 70)),
        (np.ones(3), THREE, (1, 1, np.timedelta64(1, "s"))),
        (np.ones(3), THREE, (2, 0, 1)),  # its own split does not fit
        (np.ones(4), THREE, None),
        (THREE, THREE, None),
        (np.ones(6)[::2], THREE, None),
        (np.ones(3, ">f8"), THREE, None),
        (np.ones(3, "i8"), THREE, None),
        (np.ones((3, 1)), THREE, None),
        (np.ones(()), np.ones(()), None),
        (np.frombuffer(bytes(24)), THREE, None),
        (np.ma.ones(3), THREE, None),
        ([1.0] * 3, THREE, None),
        (np.ones((3, HALF // 8)), np.ones((3, HALF // 8)), None),
    ],
)
def test_what_it_cannot_do_is_left_to_python(output, input, sizes):
    assert segments_of(3)[0].bind_splits(output, input, None, sizes, PLACES, HASH) is None

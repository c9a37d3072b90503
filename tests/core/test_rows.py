"""The core's sorting of rows into a segment, with one thread as all ranks."""

import numpy as np
import pytest
from test_barriers import HALF, HASH, segments_of

from hpcshard.device.host import bind

RANKS = np.array([2, 3, 7])


def pass_a_barrier(segments):
    tables = [bind([((),) * 5], (), segment) for segment in segments]
    statuses = [table.run((), HASH, 0, 0.0, False) for table in tables]
    for table, status in zip(tables, statuses, strict=True):
        assert not (status and table.run((), HASH, status, 0.0, False))


@pytest.mark.parametrize("seed", range(20))
def test_rows_arrive_by_sender_and_then_in_their_order(seed):
    rng, segments, given = np.random.default_rng(seed), segments_of(3), []
    for segment, rank in zip(segments, RANKS, strict=True):
        dest = rng.choice(RANKS, count := rng.choice([0, 1, 50]))
        arrays = [rng.integers(99, size=(count, *row)).astype(kind) for row, kind in COLUMNS]
        given.append((arrays, dest, RANKS))
        assert segment.pack_rows(*given[-1]) == (dest != rank).sum()
    pass_a_barrier(segments)
    for segment, rank, own in zip(segments, RANKS, given, strict=True):
        for k, found in enumerate(segment.unpack_rows(*own)):
            expected = np.concatenate([arrays[k][dest == rank] for arrays, dest, _ in given])
            assert found.dtype == expected.dtype and np.array_equal(found, expected)


COLUMNS = ((), "u1"), ((2, 3), "f8"), ((0,), "f4"), ((), "S3")


@pytest.mark.parametrize(
    ("array", "dest"),
    [
        (np.ones(2), [3, 4]),
        (np.ones(2), [3, -1]),
        (np.ones(4)[::2], [3, 3]),
        (np.ones(2, ">f8"), [3, 3]),
        (np.ones((2, HALF // 16)), [3, 7]),
    ],
    ids=["no member", "negative", "strided", "big-endian", "too large"],
)
def test_what_it_cannot_do_is_left_to_python(array, dest):
    assert segments_of(3)[0].pack_rows([array], np.array(dest), RANKS) == -1


def test_rows_are_not_read_after_another_call():
    segments, given = segments_of(3), ([np.ones(1)], np.array([3]), RANKS)
    for segment in segments:
        segment.pack_rows(*given)
    for _ in range(2):
        pass_a_barrier(segments)
    with pytest.raises(ValueError, match="another call has come in between"):
        segments[1].unpack_rows(*given)

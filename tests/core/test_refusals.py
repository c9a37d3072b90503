"""What the core refuses: tables that would leave their arrays, and arrays that no longer fit."""

import numpy as np
import pytest

from hpcshard.device.host import HOST, bind
from hpcshard.layout.dtypes import DTYPES
from hpcshard.plan.regions import BoxOp, BoxOps, Reduction, Region, whole
from hpcshard.runtime.segment import DONE, MISFIT

F4, F8, I4 = DTYPES["float32"], DTYPES["float64"], DTYPES["int32"]
SHAPE, HUGE = (4, 6), 1 << 62
TARGET, SOURCE = whole(0, SHAPE), whole(1, SHAPE)
COPY = BoxOp(TARGET, [SOURCE])
HASH = bytes(16)


def arrays():
    others = [np.zeros(96, np.uint8), np.zeros(SHAPE, F8), np.zeros(192, np.uint8)[::2]]
    return [np.zeros(SHAPE, F4), np.ones(SHAPE, F4), *others, np.zeros(96, np.uint8)[::-1]]


def table_of(ops, buffers, repeatable=False):
    return bind([(ops, (), ())], buffers, None, repeatable)


@pytest.mark.parametrize("is_target", [False, True])
@pytest.mark.parametrize(
    ("region", "message"),
    [
        (Region(1, (1, 0), SHAPE), "exceeds its array"),
        (Region(1, (0, -1), SHAPE), "exceeds its array"),
        (Region(1, (0, HUGE), SHAPE), "exceeds its array"),
        (Region(1, (0, 0), SHAPE, ((0, 1), (1, 2))), "exceeds its array"),
        (Region(1, (0, 0), SHAPE, ((0, 1), (1, -1))), "exceeds its array"),
        (Region(1, (0, 0), SHAPE, ((1, 1), (1, 1))), "exceeds its array"),
        (Region(1, (0, 0), SHAPE, ((0, 1), (1, HUGE))), "exceeds its array"),
        (Region(1, (0, 7), SHAPE, ((0, 1), (1, -1))), "exceeds its array"),
        (Region(1, (4, 0), SHAPE, ((0, 0), (1, 1))), "exceeds its array"),
        (Region(1, (0, 0), SHAPE, ((0, 1), (2, 1))), "different axes"),
        (Region(1, (0, 0), SHAPE, ((0, 1), (-1, 1))), "different axes"),
        (Region(1, (0, 0), SHAPE, ((0, 1),)), "too short"),
        (Region(1, (0,), SHAPE), "different axes"),
        (Region(1, (0, 0), (4, 5)), "mixes shapes"),
        (Region(1, (0, 0), (4, 6, 1), ((0, 1), (1, 1), (1, 1))), "mixes shapes"),
        (Region(6, (0, 0), SHAPE), "no such buffer"),
        (Region(-7, (0, 0), SHAPE), "no such buffer"),
        (Region(3, (0, 0), SHAPE), "mixes dtypes"),
        (Region(2, (1,), SHAPE, None, F4), "exceeds its message"),
        (Region(2, (-4,), SHAPE, None, F4), "exceeds its message"),
        (Region(2, (0, 0), SHAPE, None, F4), "one offset"),
        (Region(2, (0,), SHAPE, None, "float32"), "no dtype"),
        (Region(1, (0,), SHAPE, None, F4), "lie in bytes"),
        (Region(4, (0,), SHAPE, None, F4), "lie in bytes"),
        (Region(5, (0,), SHAPE, None, F4), "lie in bytes"),
    ],
)
def test_a_bad_region_is_refused(region, message, is_target):
    with pytest.raises(ValueError, match=message):
        table_of([BoxOp(region, [TARGET]) if is_target else BoxOp(TARGET, [region])], arrays())


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (BoxOp(TARGET, [SOURCE, SOURCE]), "one source"),
        (BoxOp(TARGET, (), value=b"12"), "mixes dtypes"),
        (BoxOp(TARGET, (), value=0.0), "value is bytes"),
        (BoxOp(whole(0, (4, -1)), (), value=b"1234"), "impossible shape"),
        (BoxOp(Region(0, (0, 0), (HUGE, 4), ((0, 0),) * 2), (), value=b"1234"), "impossible shape"),
        (BoxOp(TARGET, [SOURCE], Reduction("sum", F8, 1)), "mixes dtypes"),
        (BoxOp(TARGET, [SOURCE], Reduction("median", F4, 1)), "no such reduction"),
        (BoxOp(TARGET, [SOURCE], Reduction("any", F4, 1)), "no such reduction"),
        (BoxOp(TARGET, [SOURCE], Reduction("max", DTYPES["complex64"], 1)), "no such reduction"),
        (BoxOp(TARGET, [SOURCE], Reduction("avg", I4, 1, 2)), "no such reduction"),
        (BoxOp(TARGET, [SOURCE], Reduction("avg", F4, 1, 0)), "no such reduction"),
        (BoxOp(TARGET, iter([SOURCE])), "lists and tuples"),
        ((TARGET, [SOURCE]), "too short"),
    ],
)
def test_a_bad_op_is_refused(op, message):
    with pytest.raises(ValueError, match=message):
        table_of([op], arrays())


@pytest.mark.parametrize("buffer", [[1.0] * 24, bytearray(96), np.zeros(SHAPE, object)])
def test_only_arrays_of_numbers_are_buffers(buffer):
    with pytest.raises(ValueError, match="NumPy array or None|no dtype of numbers"):
        table_of([COPY], [np.zeros(SHAPE), buffer])


def test_an_error_in_making_the_rounds_is_passed_on():
    def rounds():
        yield [COPY], (), ()
        raise KeyError("planning")

    with pytest.raises(KeyError, match="planning"):
        bind(rounds(), arrays())


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "target",
    [
        np.zeros((4, 7), F4),
        np.zeros((4, 6, 1), F4),
        np.zeros(SHAPE, F4, order="F"),
        np.zeros((4, 8), F4)[:, :6],
        np.zeros(SHAPE, F4)[::-1],
        np.zeros(SHAPE, I4),
        np.zeros(SHAPE, F4.newbyteorder()),
        read_only(np.zeros(SHAPE, F4)),
        None,
        [[0.0] * 6] * 4,
    ],
)
def test_a_table_runs_only_on_arrays_that_lie_as_its_own(target):
    own = arrays()[:2]
    table = table_of([COPY], own, repeatable=True)
    assert table.run(own, HASH, 0, 0.0, False) == DONE
    others = [target, own[1]]
    assert not table.fits(others) and table.run(others) == MISFIT
    assert table.repeat(others, None, []) is False and not np.any(target)


def test_other_arrays_that_lie_alike_fit_and_a_source_may_be_read_only():
    table = table_of([COPY], arrays()[:2])
    misaligned = np.ndarray(SHAPE, F4, np.zeros(97, np.uint8), 1)
    assert table.run([misaligned, read_only(np.ones(SHAPE, F4))]) == DONE and misaligned.all()
    assert not table.fits(arrays()[:1]) and not table.fits(arrays()[:3])


def test_an_array_does_not_fit_where_there_was_none():
    assert not table_of([COPY], [np.zeros(SHAPE, F4), None]).fits(arrays()[:2])


def test_two_float8_dtypes_are_told_apart():
    one, other = (np.zeros(SHAPE, name) for name in ("float8_e5m2", "float8_e4m3fn"))
    assert not table_of([COPY], [one, one.copy()]).fits([other, other.copy()])


def test_writing_to_a_read_only_array_is_an_error():
    with pytest.raises(ValueError, match="read-only"):
        HOST.do(BoxOps([COPY]), [read_only(np.zeros(SHAPE, F4)), np.ones(SHAPE, F4)])


def checked_copy(own):
    table = table_of([COPY], own, repeatable=True)
    assert table.run(own, HASH, 0, 0.0, False) == DONE
    return table


def test_a_repeated_call_leaves_subclasses_and_new_overlaps_to_python():
    table, memory = checked_copy(arrays()[:2]), np.arange(48, dtype=F4).reshape(8, 6)
    for refused in (
        [np.zeros(SHAPE, F4), np.ma.ones(SHAPE, F4)],
        [memory[:4], memory[:4]],
        [memory[:4], memory[3:7]],
        [memory[3:7], memory[:4]],
    ):
        assert table.repeat(refused, None, []) is False
    assert table.repeat([memory[:4], memory[4:]], None, ["an unfinished call"]) is False
    assert np.array_equal(memory.ravel(), np.arange(48))
    assert table.repeat([memory[:4], memory[4:]], None, []) is True
    assert np.array_equal(memory[:4], memory[4:])


def test_an_overlap_that_python_has_checked_is_repeated():
    table, other = checked_copy([np.zeros(SHAPE, F4)] * 2), np.ones((5, 6), F4)
    assert table.repeat([other[:4], other[:4]], None, []) is True
    assert table.repeat([other[:4], other[1:]], None, []) is False


def test_wrong_arguments_are_errors():
    own = arrays()[:2]
    table = table_of([COPY], own)
    for call, message in [
        (lambda: table.repeat(own, None, []), "not been bound to be repeated"),
        (lambda: table.repeat(own, None, ()), "a list"),
        (lambda: table.run(own, None), "1 argument or 5"),
        (lambda: table.run(own, b"short", 0, 0.0, False), "16 bytes"),
        (lambda: table.run(own, None, 2, 0.0, False), "no such position"),
        (lambda: table.run(own, None, -1, 0.0, False), "no such position"),
        (lambda: table.run(own, None, 1, 0.0, False), "no such position"),
        (lambda: table.run(own, None, 1 << 32, 0.0, False), "no such position"),
        (lambda: table.fits(iter(own)), "lists and tuples"),
        (lambda: bind([], own, "segment"), "no segment"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert not own[0].any()

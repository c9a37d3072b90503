"""The compiled core against the NumPy interpreter, bit for bit, on random tables."""

import math
import random

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from hpcshard.device.host import HOST
from hpcshard.device.interpreter import interpret
from hpcshard.device.views import view_of
from hpcshard.layout.dtypes import DTYPES, EXTENDED, UFUNCS, accumulator, as_bits, check_op
from hpcshard.plan.regions import BoxOp, BoxOps, Reduction, Region, whole

NARROW = [name for name, dtype in DTYPES.items() if accumulator(dtype) != dtype]
FLOATS = [name for name, dtype in DTYPES.items() if accumulator(dtype).kind in "fc"]
STREAMED_BYTES = 4 << 20
NOISE = np.random.default_rng(0).integers(0, 256, 1 << 20, np.uint8)


def on_random_tables(examples):
    options = settings(
        max_examples=examples,
        phases=[Phase.generate],
        derandomize=True,
        deadline=None,
        database=None,
    )
    return lambda test: options(given(rng=st.randoms(use_true_random=True))(test))


def is_defined(op, dtype):
    try:
        check_op(op, dtype)
    except ValueError:
        return False
    return True


def ops_for(dtype):
    return [op for op in UFUNCS if is_defined(op, dtype)]


def noise(rng, nbytes):
    start = rng.randrange(len(NOISE) // 2)
    return np.resize(NOISE[start:], nbytes) if nbytes > 1 << 19 else NOISE[start:][:nbytes].copy()


def random_values(rng, shape, dtype, kind):
    """Any "bits", with NaN and subnormal values; "similar" values, whose sums round; or "whole"."""
    count = math.prod(shape)
    if dtype.kind == "b":
        return (noise(rng, count) < rng.choice([30, 128, 226])).reshape(shape)
    if kind == "bits" or dtype.kind in "iu":
        return noise(rng, count * dtype.itemsize).view(dtype).reshape(shape)
    real, imaginary = noise(rng, 2 * count).view(np.int8).reshape(2, *shape)
    values = (
        real // 32 + 1j * (imaginary // 32) if kind == "whole" else (real + 1j * imaginary) / 37
    )
    return np.asarray(values if dtype.kind == "c" else values.real).astype(dtype)


class Buffers:
    """Arrays that lie in any way, each among bytes that must not change."""

    def __init__(self, rng, kind="bits"):
        self.rng, self.kind = rng, kind
        self.memories, self.layouts = [], []

    def arrays(self, memories):
        pairs = zip(memories, self.layouts, strict=True)
        return [
            np.ndarray(shape, dtype, m, at, strides) for m, (shape, dtype, at, strides) in pairs
        ]

    def add(self, shape, dtype, *, repeats=False, plain=False):
        """Add an array, with any order of axes, gaps, directions, alignment and byte order."""
        rng, order, strides = self.rng, list(range(len(shape))), [0] * len(shape)
        if not plain and rng.random() < 0.4:
            rng.shuffle(order)
        span, first = dtype.itemsize, 0
        for axis in reversed(order):
            step = 1 if plain else rng.choice([1] * 6 + [2, -1] + [0] * repeats)
            strides[axis] = step * (span + (0 if plain else rng.choice([0] * 9 + [1])))
            reach = strides[axis] * max(shape[axis] - 1, 0)
            first, span = first - min(reach, 0), max(abs(strides[axis]) * shape[axis], span)
        swaps = not plain and dtype not in EXTENDED and rng.random() < 0.2
        at = 64 + first + rng.choice([0, 0, 0, 1, 2, 4, 8, 24])
        self.memories.append(noise(rng, span + 160))
        self.layouts.append((shape, dtype.newbyteorder() if swaps else dtype, at, strides))
        array = np.ndarray(shape, self.layouts[-1][1], self.memories[-1], at, strides)
        array[...] = random_values(rng, shape, dtype, self.kind)
        return len(self.memories) - 1

    def region(self, shape, dtype, *, is_source):
        """Add a buffer, and return a box in it: plain, packed, or along any of its axes."""
        rng, form = self.rng, self.rng.choice(["plain", "plain", "packed", "along"])
        if form == "packed":
            values, start = random_values(rng, shape, dtype, self.kind), rng.choice([0, 16, 3])
            number = self.add((start + values.nbytes + 5,), DTYPES["uint8"], plain=True)
            region = Region(number, (start,), shape, None, dtype)
            view_of(self.arrays(self.memories)[number], region)[...] = values
            return region
        axes = len(shape) if form == "plain" else rng.randint(1, max(len(shape), 1))
        along, low, high = [(axis, 1) for axis in range(len(shape))], [0] * axes, [0] * axes
        for k in rng.sample(range(len(shape)), len(shape)):
            if form == "along":  # each step passes over all that the earlier ones reach
                axis = rng.randrange(axes)
                step = (high[axis] - low[axis] + 1) * rng.choice([1, 1, 2, -1] + [0] * is_source)
                along[k] = axis, step
            axis, step = along[k]
            (low if step < 0 else high)[axis] += step * max(shape[k] - 1, 0)
        start = tuple(rng.choice([0, 0, 1]) - n for n in low)
        lengths = tuple(at + n + rng.choice([1, 1, 2]) for at, n in zip(start, high, strict=True))
        number = self.add(lengths, dtype, repeats=is_source)
        return Region(number, start, shape, None if form == "plain" else tuple(along))


def random_shape(rng):
    """Rows of every length that has a loop of its own, and some longer than a block or a tile."""
    if rng.random() < 0.1:
        return rng.choice([(), (0,), (3, 0), (1, 1), (33, 70), (2, 40, 35), (4099,), (2, 1030)])
    return (*rng.choices([1, 2, 3], k=rng.randint(0, 3)), rng.choice([*range(1, 10), 17, 33, 65]))


def assert_both_do_the_same(ops, buffers):
    ours, theirs = buffers.memories, [memory.copy() for memory in buffers.memories]
    found, wanted = buffers.arrays(ours), buffers.arrays(theirs)
    HOST.do(BoxOps(ops), found)
    interpret(ops, wanted)
    for op in ops:
        if op.reduction and op.reduction.dtype.kind not in "biu":
            targets = (view_of(arrays[op.target.buffer], op.target) for arrays in (found, wanted))
            forgive(*targets, op.reduction.op)
    for number, (one, other) in enumerate(zip(ours, theirs, strict=True)):
        assert np.array_equal(one, other), f"buffer {number} of {ops}: {buffers.layouts}"


def forgive(found, wanted, op):
    """NumPy itself has no fixed bits for a NaN, or for the sign of a zero from min and max."""
    if found.dtype.kind == "c":
        forgive(found.real, wanted.real, op)
        forgive(found.imag, wanted.imag, op)
        return
    with np.errstate(all="ignore"):
        one, other = found.astype(np.float64), wanted.astype(np.float64)
    free = np.isnan(one) & np.isnan(other) | (op in ("min", "max")) & (one == 0) & (other == 0)
    bits = f"u{found.dtype.itemsize}"
    np.copyto(found.view(bits), wanted.view(bits), where=free)


def random_copy(rng, buffers, dtype):
    shape = random_shape(rng)
    target = buffers.region(shape, dtype, is_source=False)
    if rng.random() < 0.2:
        return BoxOp(target, (), value=random_values(rng, (), dtype, "bits").tobytes())
    return BoxOp(target, [buffers.region(shape, dtype, is_source=True)])


def random_reduction(rng, buffers, dtype, op):
    """The totals of narrow floats may be wide, in the target and in any term."""
    shape, count = random_shape(rng), rng.choice([1, 2, 2, 3, 5])
    dtypes = rng.choice([[dtype], [dtype, accumulator(dtype)]])
    terms = [buffers.region(shape, rng.choice(dtypes), is_source=True) for _ in range(count)]
    target = buffers.region(shape, rng.choice(dtypes), is_source=False)
    if rng.random() < 0.3:
        terms[rng.randrange(count)] = target
    divisor = rng.choice([1, count, 7, 100_000]) if op == "avg" else 1
    return BoxOp(target, terms, Reduction(op, dtype, count, divisor))


def kind_of_values(rng, dtype, op):
    """How NumPy rounds a complex product depends on the processor."""
    return "whole" if (dtype.kind, op) == ("c", "prod") else rng.choice(["bits", "similar"])


@pytest.mark.parametrize("name", DTYPES)
@on_random_tables(12)
def test_copies_and_fills(name, rng):
    buffers = Buffers(rng)
    assert_both_do_the_same([random_copy(rng, buffers, DTYPES[name]) for _ in range(8)], buffers)


@pytest.mark.parametrize("name", DTYPES)
@on_random_tables(12)
def test_reductions(name, rng):
    dtype = DTYPES[name]
    for op in ops_for(dtype):
        buffers = Buffers(rng, kind_of_values(rng, dtype, op))
        assert_both_do_the_same([random_reduction(rng, buffers, dtype, op) for _ in "ab"], buffers)


@pytest.mark.parametrize(
    "name", [name for name in DTYPES if name not in ("bool", "float8_e8m0fnu")]
)
@on_random_tables(6)
def test_differences(name, rng):
    dtype, buffers = DTYPES[name], Buffers(rng, rng.choice(["bits", "similar"]))
    op = random_reduction(rng, buffers, dtype, "sum")
    value = rng.choice([b"", random_values(rng, (), accumulator(dtype), "similar").tobytes()])
    how = op.reduction._replace(subtracted=rng.randint(0, len(op.sources) - (not value)))
    assert_both_do_the_same([op._replace(reduction=how, value=value)], buffers)


@pytest.mark.parametrize("name", FLOATS)
@on_random_tables(12)
def test_conversions(name, rng):
    dtype, buffers, shape = (
        DTYPES[name],
        Buffers(rng, rng.choice(["bits", "similar"])),
        random_shape(rng),
    )
    source = DTYPES[
        rng.choice([other for other in FLOATS if (other[0] == "c") == (name[0] == "c")])
    ]
    term, target = (
        buffers.region(shape, source, is_source=True),
        buffers.region(shape, dtype, is_source=False),
    )
    assert_both_do_the_same(
        [BoxOp(target, [term], Reduction("sum", dtype, 1, source=source))], buffers
    )


@on_random_tables(30)
def test_one_table_has_many_dtypes_and_each_op_sees_those_before_it(rng):
    buffers, ops = Buffers(rng, "whole"), []
    for dtype in rng.choices(list(DTYPES.values()), k=5):
        op = rng.choice([op for op in ops_for(dtype) if op not in ("min", "max")] or ["any"])
        ops.append(copy := random_copy(rng, buffers, dtype))
        total = buffers.region(copy.target.shape, dtype, is_source=False)
        if copy.sources:
            ops.append(BoxOp(total, [copy.target] * 2, Reduction(op, dtype, 2)))
    assert_both_do_the_same(ops, buffers)


@pytest.mark.parametrize("name", NARROW)
def test_every_narrow_value_is_widened_and_every_boundary_is_rounded_alike(name):
    dtype, buffers = DTYPES[name], Buffers(random.Random(0))
    every = np.arange(1 << 8 * dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    with np.errstate(all="ignore"):
        exact = np.sort(every.astype(np.float64))
        middles = np.append((exact[1:] + exact[:-1]) / 2, [np.inf, -np.inf, 65520, 1e38, 1e-45])
        near = middles.astype(np.float32).view(np.int32)[:, None] + np.int32([-1, 0, 1])
    ops = []
    for values, to in (every, DTYPES["float32"]), (near.ravel().view(np.float32), dtype):
        source, target = (buffers.add(values.shape, d, plain=True) for d in (values.dtype, to))
        buffers.arrays(buffers.memories)[source][:] = values
        regions = whole(target, values.shape), [whole(source, values.shape)]
        ops.append(BoxOp(*regions, Reduction("prod", dtype, 1)))
    assert_both_do_the_same(ops, buffers)


@pytest.mark.parametrize(
    ("name", "op", "row"),
    [
        ("uint8", None, 321),
        ("float32", None, 1 << 20),
        ("complex128", None, 5),
        ("float32", "avg", 100_003),
        ("int64", "max", 77),
        ("bfloat16", "sum", 9001),
    ],
)
@on_random_tables(2)
def test_results_that_are_written_past_the_cache(name, op, row, rng):
    dtype, buffers = DTYPES[name], Buffers(rng)
    shape = STREAMED_BYTES // dtype.itemsize // row + 1, row
    numbers = [buffers.add((shape[0], row + 3), dtype, plain=True) for _ in range(3 if op else 2)]
    target, *sources = (Region(number, (0, rng.randint(0, 3)), shape) for number in numbers)
    how = op and Reduction(op, dtype, 2, 2 if op == "avg" else 1)
    assert_both_do_the_same([BoxOp(target, sources, how)], buffers)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2"])
def test_integers_stand_in_for_a_dtype_in_a_copy(name):
    source = np.arange(200).astype(as_bits(DTYPES[name]))
    target = np.zeros(200, name)
    HOST.do(BoxOps([BoxOp(whole(0, (200,)), [whole(1, (200,))])]), [target, source])
    assert target.tobytes() == source.tobytes()


@pytest.mark.parametrize("do", [HOST.do, interpret])
def test_an_op_with_none_for_a_buffer_is_left_out(do):
    first, second = np.zeros(3), np.ones(3)
    boxes = [whole(k, (3,)) for k in range(3)]
    do(BoxOps([BoxOp(boxes[1], [boxes[2]]), BoxOp(boxes[2], [boxes[0]])]), [first, second, None])
    assert not first.any() and second.all()


def test_the_same_ops_serve_arrays_that_lie_in_more_ways_than_tables_are_kept():
    ops, values = BoxOps([BoxOp(whole(0, (4, 6)), [whole(1, (4, 6))])]), np.arange(24).reshape(4, 6)
    for step in [1, 2, 3, -1, -2, 4] * 2:
        target = np.zeros((4, 6 * abs(step)), values.dtype)[:, ::step]
        HOST.do(ops, [target, values])
        assert np.array_equal(target, values) and len(ops.on_host) <= 4


def test_a_box_may_have_as_many_axes_as_numpy_allows():
    shape = (2, 1, 1, 1, 1, 1, 1, 1) * 8
    source = np.arange(256).reshape(shape).transpose()
    target = np.zeros(source.shape, source.dtype)
    HOST.do(BoxOps([BoxOp(whole(0, target.shape), [whole(1, target.shape)])]), [target, source])
    assert target.tobytes() == source.tobytes()


def test_float64_is_rounded_to_float16_only_once():
    ties = np.array([1 + 2**-11, 1 + 3 * 2**-11, 2**-25, 65520])[:, None] * [1, -1]
    source = (ties[..., None] * [1 - 2**-40, 1, 1 + 2**-40]).ravel()
    target, box = np.empty(source.shape, "float16"), whole(0, source.shape)
    how = Reduction("sum", target.dtype, 1, source=source.dtype)
    HOST.do(BoxOps([BoxOp(box, [box._replace(buffer=1)], how)]), [target, source])
    with np.errstate(all="ignore"):
        assert target.tobytes() == source.astype("float16").tobytes()

"""The kernel against the host, on one rank: every dtype and op, on views of any strides."""

import numpy as np
import oracle
import pytest

from hpcshard.device import tables
from hpcshard.device.arrays import copy_to, on_host
from hpcshard.device.host import HOST
from hpcshard.device.selection import device_named, worker_for
from hpcshard.layout.dtypes import DTYPES, accumulator
from hpcshard.plan.regions import BoxOp, BoxOps, Reduction, Region, whole


def any_bits(rng, shape, dtype):
    """NaN, infinities and subnormal values included."""
    bits = rng.integers(0, 2 if dtype.kind == "b" else 256, (*shape, dtype.itemsize), "u1")
    return bits.view(dtype).reshape(shape)


def strided(rng, buffer, shape, dtype):
    """Return an array, and a region of some shape in it, with any steps."""
    array = any_bits(rng, (*(n + 1 for n in shape[:-1]), 2 * shape[-1] + 16), dtype)
    steps = [*rng.choice([1, -1], len(shape) - 1).tolist(), int(rng.choice([1, 1, 1, 1, 2, -1]))]
    lowest = [*[0] * len(shape[:-1]), int(rng.choice([0, 0, 0, 1, 2, 4, 8]))]
    start = [at + (n - 1) * (step < 0) for at, step, n in zip(lowest, steps, shape, strict=True)]
    return array, Region(buffer, tuple(start), shape, tuple(enumerate(steps)))


def random_shape(rng):
    return (*rng.integers(1, 4, rng.integers(0, 4)).tolist(), int(rng.choice([1, 3, 16, 304])))


def assert_both_do_the_same(work, arrays):
    gpu = device_named("cuda")
    theirs = [copy_to(gpu, array, array.dtype) for array in arrays]
    worker_for(theirs).do(work, theirs)
    HOST.do(work, arrays)
    for array, found in zip(arrays, theirs, strict=True):
        found = on_host(found, array.dtype)
        if found.tobytes() != array.tobytes():  # a NaN has many forms, and max(0, -0) either sign
            assert work[0].reduction
            wide = np.complex128 if array.dtype.kind == "c" else np.float64
            with np.errstate(all="ignore"):
                parts = [each.astype(wide).view(np.float64) for each in (found, array)]
            assert array.dtype.kind not in "biu" and np.array_equal(*parts, equal_nan=True)


def reductions(rng, dtype, op, term_counts, shape=None):
    work, arrays = BoxOps(), []
    for count in term_counts:
        box, regions = shape or random_shape(rng), []
        for _ in range(count + 1):
            array, region = strided(rng, len(arrays), box, dtype)
            if dtype.kind == "c" and op == "prod":  # NumPy's rounding depends on the processor
                array = oracle.values(array.shape, dtype, len(arrays))
            regions.append(region)
            arrays.append(array)
        how = Reduction(op, dtype, count, count if op == "avg" else 1)
        work.append(BoxOp(regions[0], regions[1:], how))
    return work, arrays


@pytest.mark.parametrize("name", [*oracle.DTYPES, "float8_e4m3fnuz"])
def test_reductions(name):
    rng = np.random.default_rng(0)
    for op in oracle.ops_for(name):
        assert_both_do_the_same(*reductions(rng, DTYPES[name], op, [2, 3, 9] * 8))


@pytest.mark.parametrize("name", ["float32", "bfloat16", "uint8"])
def test_more_terms_than_a_table_has_views(name):
    work, arrays = reductions(np.random.default_rng(1), DTYPES[name], "sum", [2, 71, 72, 150])
    arrays = [oracle.values(a.shape, name, seed) / 7 for seed, a in enumerate(arrays)]
    assert_both_do_the_same(work, [array.astype(name) for array in arrays])


@pytest.mark.parametrize("name", ["float64", "complex64", "bfloat16", "uint8"])
def test_differences(name):
    dtype, rng = DTYPES[name], np.random.default_rng(6)
    work, arrays = reductions(rng, dtype, "sum", [1, 3, 3, 150, 150])
    three = np.array(3, accumulator(dtype)).tobytes()
    for k, (subtracted, value) in enumerate(
        [(1, three), (2, b""), (0, three), (9, b""), (99, b"")]
    ):
        work[k] = work[k]._replace(
            reduction=work[k].reduction._replace(subtracted=subtracted), value=value
        )
    arrays = [oracle.values(a.shape, name, seed) for seed, a in enumerate(arrays)]
    assert_both_do_the_same(work, arrays)


@pytest.mark.parametrize(
    "names",
    ["float32 bfloat16", "float64 float16", "float8_e5m2 float8_e4m3fn", "complex64 complex128"],
)
def test_conversions(names):
    rng, dtypes = np.random.default_rng(7), [DTYPES[name] for name in names.split()]
    for dtype, source in dtypes, dtypes[::-1]:
        (target, to), (term, origin) = (
            strided(rng, k, (3, 304), d) for k, d in enumerate((dtype, source))
        )
        how = Reduction("sum", dtype, 1, source=source)
        assert_both_do_the_same(BoxOps([BoxOp(to, [origin], how)]), [target, term])


def test_subnormal_values_are_kept():
    tiny = np.full(64, 1e-42, "float32")
    how = Reduction("avg", tiny.dtype, 2, 2)
    arrays = [np.zeros_like(tiny), tiny, 3 * tiny]
    target, *terms = (whole(k, tiny.shape) for k in range(3))
    assert_both_do_the_same(BoxOps([BoxOp(target, terms, how)]), arrays)
    assert (arrays[0] == 2 * tiny).all() and tiny[0] > 0


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e5m2"])
@pytest.mark.parametrize("wide", [(1, 0, 0), (1, 1, 1), (0, 1, 1), (1, 1, 0), (0, 1, 0)])
def test_the_totals_of_narrow_floats_stay_wide(name, wide):
    values = np.random.default_rng(2).normal(size=(3, 5, 37))
    arrays = [v.astype("float32" if w else name) for v, w in zip(values, wide, strict=True)]
    regions = [Region(k, (0, 3), (5, 34)) for k in range(3)]
    how = Reduction("avg", DTYPES[name], 2, 3)
    assert_both_do_the_same(BoxOps([BoxOp(regions[0], regions[1:], how)]), arrays)


@pytest.mark.parametrize("name", ["uint8", "bfloat16", "float32", "int64", "complex128"])
def test_copies_and_fills(name):
    rng, work, arrays = np.random.default_rng(3), BoxOps(), []
    for turn in range(100):
        shape = random_shape(rng)
        target, to = strided(rng, len(arrays), shape, DTYPES[name])
        source, origin = strided(rng, len(arrays) + 1, shape, DTYPES[name])
        if turn % 5 == 0:  # some axes repeat an element
            along = tuple((axis, step * int(rng.integers(2))) for axis, step in origin.along)
            origin = origin._replace(along=along)
        if turn % 7 == 0:
            work.append(BoxOp(to, (), value=source.ravel()[:1].tobytes()))
        else:
            work.append(BoxOp(to, [origin]))
        arrays += [target, source]
    assert_both_do_the_same(work, arrays)


@pytest.mark.parametrize("name", ["uint8", "bfloat16", "float32", "complex128"])
def test_messages_are_packed_in_either_order_and_reduced_where_they_lie(name):
    dtype, shape = DTYPES[name], (5, 37)
    arrays = [oracle.values((6, 40), dtype, seed) for seed in range(2)]
    arrays.append(np.zeros(8000, np.uint8))
    for order in lambda region: region, Region.transposed:
        target, source = (order(Region(k, (1, 2), shape)) for k in range(2))
        packed = [Region(2, (at,), source.shape, None, dtype) for at in (16, 4000)]
        assert_both_do_the_same(BoxOps(BoxOp(place, [source]) for place in packed), arrays)
        adding = BoxOp(target, [packed[0], target, packed[1]], Reduction("sum", dtype, 3))
        assert_both_do_the_same(BoxOps([adding]), arrays)


@pytest.mark.parametrize("axes", [0, 5, 7, 13])
def test_boxes_of_any_number_of_axes(axes):
    gpu, array = device_named("cuda"), oracle.numbered((2,) * axes, "int16")
    found = copy_to(gpu, copy_to(gpu, array, array.dtype).transpose(), array.dtype)
    assert np.array_equal(found.get(), array.T)


@pytest.mark.parametrize("start", [0, 1, 2])
def test_large_boxes_which_have_a_build_for_their_width(start):
    arrays = [oracle.numbered((2049, 2052), "float32") * k for k in (0, 1, 2)]
    regions = [Region(k, (0, start), (2049, 2048)) for k in range(3)]
    assert_both_do_the_same(BoxOps([BoxOp(regions[0], regions[1:2])]), arrays)
    how = Reduction("sum", arrays[0].dtype, 2)
    assert_both_do_the_same(BoxOps([BoxOp(regions[0], regions[1:], how)]), arrays)


def test_boxes_too_large_to_count_in_32_bits_are_cut(monkeypatch):
    monkeypatch.setattr(tables, "_MOST_GROUPS", 50)
    assert_both_do_the_same(*reductions(np.random.default_rng(4), DTYPES["int8"], "sum", [2] * 9))


def test_the_table_may_be_an_array_as_cupy_13_needs(cupy, monkeypatch):
    monkeypatch.setattr("hpcshard.device.kernels._TAKES_VOID", False)
    assert_both_do_the_same(*reductions(np.random.default_rng(5), DTYPES["int8"], "sum", [2] * 50))


def test_tables_are_built_once_and_serve_other_arrays(monkeypatch):
    built, add = [], tables.Table.add
    monkeypatch.setattr(tables.Table, "add", lambda *args: built.append(1) or add(*args))
    work = BoxOps([BoxOp(Region(0, (0, 4), (5, 4)), [Region(1, (0, 0), (5, 4))])])
    for seed in range(3):
        assert_both_do_the_same(work, [oracle.values((5, 8), "int32", seed + k) for k in (0, 9)])
    assert len(built) == 1

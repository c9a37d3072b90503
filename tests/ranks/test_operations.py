import random

import numpy as np
import oracle
import pytest
from job import RANK, S0, S1, SIZE, P, R, check, check_tensor, get, grid, line, put, ranks

import hpcshard as hs
from hpcshard.device.selection import device_named


def random_tensor(rng, whole, mesh, op=None):
    layout = oracle.random_layout(rng, whole.shape, mesh, op)
    return hs.shard_tensor(whole, mesh, layout.placements)


def value(x):
    return get(hs.unshard_dtensor(x), x.dtype)


@pytest.mark.parametrize("seed", range(8))
def test_elementwise_operations(seed):
    rng, a, b = (
        random.Random(seed),
        oracle.values((5, 3), "float32"),
        oracle.values((5, 3), "int16", 1),
    )
    x = random_tensor(rng, a, grid())
    y = hs.shard_tensor(b, grid(), x.placements)
    row, column = hs.shard_tensor(a[0], grid(), []), a[:, :1]
    check_tensor(x + y, a + b)
    check_tensor(2 - x * 0.5, 2 - a * 0.5)
    check_tensor(row * x + column, a[0] * a + column)
    check_tensor(np.maximum(x, np.float64(1)), np.maximum(a, np.float64(1)))
    check_tensor(x > y, a > b)
    check_tensor(-y.astype("int8"), -b.astype("int8"))
    check_tensor(x.transpose(), a.T)
    check_tensor(x.transpose(1, 0).T, a)
    np.testing.assert_allclose(value(np.exp(x)), np.exp(a), rtol=1e-6)
    memory = x.local
    x += y
    assert x.local is memory
    check_tensor(x, a + b)


@pytest.mark.parametrize("dtype", oracle.EXTENDED)
def test_narrow_floats_compute_and_convert_as_on_the_host(dtype):
    floats = np.random.default_rng(0).normal(size=5000).astype("float32") * np.logspace(
        -8, 8, 5000, dtype="float32"
    )
    floats[:6] = [np.inf, np.nan, -0.0, 1.0625, 1.00390625, 1.1875]
    x = hs.shard_tensor(floats, line(), [S0]).astype(dtype)
    with np.errstate(all="ignore"):
        narrow = floats.astype(dtype)
        check_tensor(x, narrow)
        check_tensor(x * x, narrow * narrow)
    check_tensor(x.astype("float32"), narrow.astype("float32"))


def test_layouts_that_do_not_fit_name_the_reshard():
    x, y = (hs.zeros((4, 4), line(), [p]) for p in (S0, S1))
    with pytest.raises(ValueError, match=r"reshard\(x, x.mesh, \[Shard\(0\)\]\)"):
        x + y
    with pytest.raises(ValueError, match="never communicates"):
        x + hs.zeros((1, 4), line(), [S0])
    with pytest.raises(ValueError, match="but out is"):
        np.add(x, x, out=hs.zeros((4, 4), line(), [R], dtype=int))
    with pytest.raises(TypeError, match="shard_op"):
        np.add.accumulate(x)
    with pytest.raises(ValueError, match="one element"):
        bool(x == x)


def test_only_linear_operations_apply_to_a_partial_sum():
    x = hs.dtensor_from_local(put(np.full(3, RANK + 1.0)), line(), [P], shape=3)
    total = np.full(3, SIZE * (SIZE + 1) / 2)
    check(value((x + x) * 3 - x / 2), 5.5 * total)
    check(value(x.astype(complex) / np.sqrt(4)), total / (2 + 0j))
    other = hs.zeros(3, line(), [hs.Partial("avg")], dtype=float)
    for wrong in (
        lambda: x * x,
        lambda: x * other,
        lambda: x / 0,
        lambda: x * np.inf,
        lambda: x.astype("float16"),
        lambda: hs.zeros(3, grid(), [P, R]) * hs.zeros(3, grid(), [R, hs.Partial("avg")]),
        lambda: 1 / x,
        lambda: np.exp(x),
        lambda: x.astype(int),
        lambda: x + np.ones(3),
    ):
        with pytest.raises(ValueError, match="wrong value"):
            wrong()


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "max", "min", "any", "all"])
def test_reductions(name):
    rng = random.Random(name)
    for dtype in ("float64", "int8", "bool", "float16", "bfloat16", "uint32"):
        whole = oracle.values((3, 1, 5), dtype)
        for axis in (None, 0, -1, (0, 1)):
            x = random_tensor(rng, whole, grid(), rng.choice([None, "sum", "max"]))
            keepdims = rng.random() < 0.5
            result = getattr(x, name)(axis, keepdims=keepdims)
            narrow = oracle.is_narrow(dtype) and name not in ("any", "all")
            expected = getattr(whole.astype("float32") if narrow else whole, name)(
                axis, keepdims=keepdims
            )
            assert not any(isinstance(p, hs.Partial) for p in result.placements)
            check_tensor(result, expected.astype(dtype) if narrow else expected)


def test_reductions_of_nothing():
    x = hs.zeros((0, 2), line(), [S0])
    check_tensor(x.sum(0), np.zeros(2, "float32"))
    assert x.all().item() is True and float(x.prod()) == 1
    with pytest.raises(ValueError, match="max of no values"):
        x.max()
    with pytest.raises(ValueError, match="out of range"):
        x.sum(2)


@pytest.mark.parametrize(
    "shapes",
    [
        ((5, 3), (3, 7)),
        ((2, 5, 3), (3, 1)),
        ((3, 1, 2, 4), (5, 4, 3)),
        ((3,), (3, 2)),
        ((2, 3), (3,)),
        ((5,), (5,)),
        ((2, 0), (0, 3)),
    ],
)
def test_matmul(shapes):
    rng, a, b = (
        random.Random(0),
        oracle.values(shapes[0], "float32"),
        oracle.values(shapes[1], "float32", 1),
    )
    for _ in range(8):
        x, y = (random_tensor(rng, whole, grid(), rng.choice([None, "sum"])) for whole in (a, b))
        check(value(x @ y), a @ b)
    check_tensor(hs.matmul(x, y, placements=[R, R]), a @ b)


def test_matmul_keeps_tensor_parallel_layouts():
    x, up, down = (hs.zeros((4, 4), line(), [p]) for p in (R, S1, S0))
    assert ((x @ up).placements, (x @ up @ down).placements, (down @ x).placements) == (
        [S1],
        [P],
        [S0],
    )
    with pytest.raises(ValueError, match=r"cannot multiply shapes \(4, 4\) and \(3,\)"):
        x @ hs.zeros(3, line(), [R])


def test_matmul_of_narrow_floats_adds_in_float32():
    a, b = np.array([[300, 300]], "float16"), np.array([[300], [-299]], "float16")
    x, y = hs.shard_tensor(a, line(), [S1]), hs.shard_tensor(b, line(), [S0])
    for product in (x @ y, x @ b, hs.matmul(x, y, placements=[P])):
        check(value(product), np.array([[300]], "float16"))


def test_numpys_own_functions_reduce_tensors():
    x = hs.shard_tensor(np.arange(5), line(), [S0])
    assert (np.sum(x).item(), np.max(x, axis=0).item(), complex(np.mean(x))) == (10, 4, 2)
    with pytest.raises(TypeError, match="not dtype"):
        np.sum(x, dtype=float)


def test_a_halo_around_six_dimensions():
    whole = oracle.numbered((3,) * 6)
    x = hs.shard_tensor(whole, line(), [S0])
    check(hs.exchange_halo(x, 1), padded_part(whole, x, [1] * 6, ["wrap"] * 6))


def test_shard_op():
    whole = oracle.numbered((5, 3))
    x = hs.shard_tensor(whole, line(), [S1])
    by_rows = hs.shard_op(
        lambda a, b, *, c: (a.sum(axis=1), a * b + c),
        line(),
        [["x", None], None],
        [[S0], ["x", None]],
    )
    sums, scaled = by_rows(x, 2, c=1)
    check_tensor(sums, whole.sum(axis=1))
    check_tensor(scaled, 2 * whole + 1)
    check_tensor(hs.shard_op(lambda a: a + 1, line())(x), whole + 1)
    terms = hs.shard_op(lambda a: a.sum(axis=0), line(), [S0], [P], out_shapes=(3,))(whole)
    check(value(terms), whole.sum(axis=0))
    alone = hs.shard_op(lambda a: a[::-1], line(1), [R], [R])(x)
    check(alone.local, None if RANK else whole[::-1])
    pair = hs.shard_op(lambda a: (a, a[0]), line(1), [R], out_shapes=[(5, 3), (3,)])(x)
    assert [y.shape for y in pair] == [(5, 3), (3,)]
    with pytest.raises(ValueError, match="only the terms"):
        hs.shard_op(np.exp, line())(terms)


@ranks(2)
@pytest.mark.parametrize("out_placements", [[S0], None])
def test_an_error_in_one_ranks_function_reaches_all(out_placements):
    with pytest.raises(hs.RankError, match="rank 0 failed with ZeroDivisionError"):
        hs.shard_op(lambda a: a * (1 // RANK), line(), [S0], out_placements)(
            hs.zeros(4, line(), [S0])
        )


def padded_part(whole, x, widths, modes):
    for axis, (width, mode) in enumerate(zip(widths, modes, strict=True)):
        pad = [(width * (k == axis),) * 2 for k in range(whole.ndim)]
        whole = np.pad(whole, pad, mode, **({"constant_values": 9} if mode == "constant" else {}))
    return whole[tuple(slice(s.start, s.stop + 2 * w) for s, w in zip(x.box, widths, strict=True))]


@pytest.mark.parametrize("shape", [(3, 2, 4), (70, 90, 50)])
@pytest.mark.parametrize(
    ("widths", "boundaries"),
    [
        ((1, 1, 1), ("periodic",) * 3),
        ((4, 0, 2), ("periodic", "edge", "constant")),
        ((2, 3, 1), ("constant", "edge", "edge")),
    ],
)
def test_halos(shape, widths, boundaries):
    whole = oracle.numbered(shape)
    x = hs.shard_tensor(whole, grid(), [S1, S0])
    expected = padded_part(whole, x, widths, [b.replace("periodic", "wrap") for b in boundaries])
    options = {"boundary": boundaries, "fill": 9 * ("constant" in boundaries)}
    check(hs.exchange_halo(x, widths, **options), expected)

    out = put(np.zeros_like(expected))
    interior = out[tuple(slice(w, n - w) for w, n in zip(widths, out.shape, strict=True))]
    interior[...] = x.local
    view = hs.dtensor_from_local(interior, grid(), [S1, S0], shape=shape)
    assert hs.exchange_halo(view, widths, **options, out=out, async_op=True).wait() is out
    check(out, expected)


def test_halo_mistakes():
    x = hs.zeros((8, 4), line(), [S0], dtype=int)
    for options, message in (
        ({"width": -1}, "at least 0"),
        ({"width": (1, 1, 1)}, "one entry for each of 2 axes"),
        ({"width": 1, "boundary": "wrap"}, "boundary must be one of"),
        ({"width": 1, "boundary": "constant", "fill": 0.5}, "fill must be one int64"),
        ({"width": 1, "out": np.ones(3)}, "but must be int64"),
        ({"width": 10**6}, "at most 20000 regions"),
    ):
        with pytest.raises(ValueError, match=message):
            hs.exchange_halo(x, **options)
    with pytest.raises(ValueError, match="first call reshard"):
        hs.exchange_halo(hs.zeros(4, line(), [P]), 1)


@pytest.mark.parametrize("distribution", ["uniform", "normal"])
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_random_is_the_same_on_every_layout(distribution, dtype):
    rng, options = random.Random(0), {"seed": 5, "distribution": distribution, "dtype": dtype}
    whole = get(hs.random((37, 500), line(), [R], **options).local, dtype)
    for _ in range(4):
        layout = oracle.random_layout(rng, whole.shape, grid(), "sum")
        check(value(hs.random(whole.shape, grid(), layout.placements, **options)), whole)
    whole = whole.astype(float)
    mean, deviation = (0.5, 12**-0.5) if distribution == "uniform" else (0, 1)
    assert (whole.mean(), whole.std()) == pytest.approx(
        (mean, deviation), abs=4 * deviation / whole.size**0.5 + 2**-9
    )
    assert distribution == "normal" or 0 <= whole.min() <= whole.max() < 1
    assert abs(np.corrcoef(whole[:, 1:].ravel(), whole[:, :-1].ravel())[0, 1]) < 0.03


def test_random_values_are_pinned():
    def first(**options):
        return get(hs.random(3, line(), [R], **options).local).tolist()

    assert first(seed=0, dtype="float64") == [
        0.8329541273516503,
        0.5110013154667111,
        0.721999400771207,
    ]
    assert first(seed=2**70) == [0.11786866188049316, 0.7709928750991821, 0.5301401019096375]
    assert first(seed=1, distribution="normal", dtype="float64") == pytest.approx(
        [-0.10902864002097286, 0.2019571644315799, 0.2062310009098952], rel=1e-14
    )
    assert (
        hs.random((), line(), [R], seed=0, dtype="float64").item()
        == first(seed=0, dtype="float64")[0]
    )
    assert hs.random(3, line(), [R], seed=0).device == device_named(None).name

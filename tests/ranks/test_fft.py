"""plan_fft, against numpy.fft on the whole array."""

import random

import numpy as np
import oracle
import pytest
from job import LAST, RANK, S0, S1, SIZE, WORLD, P, R, check, get, grid, line, put, ranks, tensor

import hpcshard as hs

DTYPES = "float64", "complex128", "float32", "complex64"


def noise(shape, dtype):
    real, imaginary = np.random.default_rng(0).normal(size=(2, *shape))
    return (real + 1j * imaginary if "complex" in dtype else real).astype(dtype)


def field(whole, layout):
    return tensor(oracle.part(whole, layout, RANK), layout, whole.dtype)


def check_close(x, whole):
    assert (x.shape, x.dtype) == (whole.shape, whole.dtype)
    tolerance = 200 * np.finfo(whole.dtype).eps * abs(whole).max()
    expected = oracle.part(whole, x.layout, RANK)
    np.testing.assert_allclose(get(x.local), expected, rtol=0, atol=tolerance, strict=True)


def check_both_ways(layout, dtype, **options):
    whole, plan = noise(layout.shape, dtype), hs.plan_fft(layout, dtype, **options)
    spectrum = (np.fft.fftn if "complex" in dtype else np.fft.rfftn)(whole, **options)
    x, y = field(whole, layout), field(spectrum, plan.spectrum)
    forward, backward = plan.forward(x), plan.backward(y)
    assert (forward.layout, backward.layout) == (plan.spectrum, layout)
    check_close(forward, spectrum)
    check_close(backward, whole)
    check(x.local, oracle.part(whole, layout, RANK))
    check(y.local, oracle.part(spectrum, plan.spectrum, RANK))
    return plan


@pytest.mark.parametrize("seed", range(16))
def test_any_axes_of_any_layout(seed):
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 7, 8, 9]) for _ in range(rng.choice([1, 2, 3, 3, 4]))]
    layout = oracle.random_layout(rng, shape, rng.choice([grid(), line()]))
    axes = rng.choice([None, rng.sample(range(-len(shape), 0), rng.randint(1, len(shape)))])
    norm = rng.choice(["backward", "ortho", "forward"])
    check_both_ways(layout, DTYPES[seed % 4], axes=axes, norm=norm)


@pytest.mark.parametrize("placements", [[S0, S1], [hs.Shard(2), S0]], ids=str)
def test_pencils_of_several_blocks(placements):
    check_both_ways(hs.Layout((70, 65, 67), grid(), placements), "float64")


def test_strides_that_compete_for_the_cache():
    check_both_ways(hs.Layout((40, 9, 256), line(), [S0]), "complex128")


def test_block_cyclic_matrices():
    placements = [hs.Shard(0, block=2), hs.Shard(1, block=3)]
    for axes in (None, [0], [1]):
        check_both_ways(hs.Layout((11, 13), grid(), placements), "float64", axes=axes)


def test_a_derivative_by_the_frequencies():
    shape, layout = (8, 7, 6), hs.Layout((8, 7, 6), grid(), [hs.Shard(0, block=3), S1])
    for dtype, last in (("float64", np.fft.rfftfreq), ("complex128", np.fft.fftfreq)):
        plan = hs.plan_fft(layout, dtype)
        numbers = np.ix_(np.fft.fftfreq(8, 1 / 8), np.fft.fftfreq(7, 1 / 7), last(6, 1 / 6))
        for axis, found in enumerate(plan.frequencies()):
            own = numbers[axis].take(oracle.indices(plan.spectrum, RANK)[axis], axis)
            check(found, own.round().astype(int))
        phase = sum(
            2 * np.pi * k * i / n
            for k, i, n in zip((-3, 2, 1), np.indices(shape), shape, strict=True)
        )
        y = plan.forward(field(np.sin(phase).astype(dtype), layout))
        y.local *= 1j * plan.frequencies()[0]
        check_close(plan.backward(y), (-3 * np.cos(phase)).astype(dtype))


@pytest.mark.parametrize("dimensions", [1, 2, 3])
def test_the_divergence_of_a_vector_field_is_a_local_sum(dimensions):
    shape, axes = (SIZE, *[7] * dimensions), tuple(range(1, dimensions + 1))
    layout, whole = hs.Layout(shape, line(), [S1]), noise(shape, "float64")
    plan = check_both_ways(layout, "float64", axes=axes)
    found = (sum(plan.frequencies()) * plan.forward(field(whole, layout)).local).sum(0)
    numbers = np.ix_(*[np.fft.fftfreq(7, 1 / 7)] * (dimensions - 1), np.fft.rfftfreq(7, 1 / 7))
    expected = (sum(numbers) * np.fft.rfftn(whole, axes=axes)).sum(0)
    energy = WORLD.allreduce((abs(get(found)) ** 2).sum())
    assert energy == pytest.approx((abs(expected) ** 2).sum())


def test_results_are_the_callers_own_or_go_to_out():
    whole, layout = noise((6, 5, 4), "float64"), hs.Layout((6, 5, 4), line(), [S0])
    plan = hs.plan_fft(layout, float)
    first, second = (plan.forward(field(k * whole, layout)) for k in (1, 2))
    check_close(first, np.fft.rfftn(whole))
    assert plan.forward(field(3 * whole, layout), out=first) is first
    check_close(first, np.fft.rfftn(3 * whole))
    padded = put(np.zeros([n + 2 for n in layout.local_shape(RANK)]))
    check_close(plan.backward(second, out=padded[1:-1, 1:-1, 1:-1]), 2 * whole)
    check(padded[1:-1, 1:-1, 0], np.zeros(layout.local_shape(RANK)[:2]))


def test_in_place_where_nothing_moves():
    whole, layout = noise((5, 8), "complex64"), hs.Layout((5, 8), line(), [S0])
    x = field(whole, layout)
    assert hs.plan_fft(layout, x.dtype, axes=1).forward(x, out=x) is x
    check_close(x, np.fft.fft(whole))


@ranks(2)
def test_ranks_outside_the_mesh_get_handles():
    x = hs.shard_tensor(np.ones(4), line(1), [S0])
    plan = hs.plan_fft(hs.Layout(4, line(1), [S0]), float)
    y = plan.forward(x)
    assert y.shape == (3,) and (plan.frequencies() is None) == (RANK > 0)
    check(y.local, None if RANK else np.array([4, 0, 0], complex))


@pytest.mark.once
def test_mistakes_in_a_plan():
    layout = hs.Layout((4, 0, 4), line(), [S0])
    for arguments, message in (
        ({"layout": (4, 4)}, "takes a Layout"),
        ({"layout": hs.Layout(4, line(), [P])}, "an FFT takes values"),
        ({"dtype": int}, "not int64; use astype"),
        ({"axes": (0, -3)}, "different axes"),
        ({"axes": ()}, "one or more"),
        ({"axes": [3]}, "out of range"),
        ({"axes": None}, "needs values along axes"),
        ({"norm": "unitary"}, "norm must be one of"),
        ({"kinds": "dct"}, "must be one of fft, dct1"),
        ({"kinds": ["fft", "fft"]}, "one entry for each of the axes"),
        ({"modes": [6]}, "has 4 points and 6 modes"),
        ({"modes": [2.0]}, "must be an integer"),
        ({"modes": 1, "kinds": "dct1"}, "at least 2 modes"),
        ({"spectrum": [P]}, "no Partial"),
        ({"spectrum": layout}, r"has shape \(3, 0, 4\)"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            hs.plan_fft(**{"layout": layout, "dtype": float, "axes": [0]} | arguments)


@ranks(2)
@pytest.mark.once
def test_a_mistake_on_one_rank_is_an_error_on_all():
    x = hs.zeros((2 * SIZE, 2 * SIZE), line(), [S0], dtype=complex)
    plan, other = (hs.plan_fft(x.layout, complex, norm=norm) for norm in ("backward", "ortho"))
    for mistake, message in (
        (lambda: plan.forward([1]), "x must be a NumPy or CuPy array"),
        (lambda: plan.forward(x.local[1:]), "but this rank's part is"),
        (lambda: plan.forward(x.astype("complex64")), "the plan takes complex128"),
        (lambda: plan.forward(hs.zeros(x.shape, line(), [R], dtype=complex)), "reshard or convert"),
        (lambda: plan.forward(x, out=x), "but the result is"),
        (lambda: plan.forward(x, out=np.zeros(3)), "but this rank's part is"),
        (lambda: plan.forward(x, out=x.local.T), "out shares memory with x"),
        (lambda: other.forward(x), "disagree on norm"),
    ):
        with pytest.raises(hs.RankError, match=message):
            mistake() if RANK == LAST else plan.forward(x)
    check_close(plan.forward(x + 1), np.fft.fftn(np.ones(x.shape)))

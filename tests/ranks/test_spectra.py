"""plan_fft's modes, kinds and spectrum, against SciPy on the whole array."""

import random
import sys

import numpy as np
import oracle
import pytest
import scipy.fft
from job import RANK, S0, S1, R, check, get, grid, line, put
from test_fft import DTYPES, check_close, field, noise

import hpcshard as hs

KINDS = "fft", *(f"{name}{number}" for name in ("dct", "dst") for number in (1, 2, 3, 4))
NORMS = "backward", "ortho", "forward"


@pytest.fixture
def kinds(request):
    """Those that the device has."""
    if request.config.getoption("device") == "cpu":
        return KINDS
    if "emulator" in sys.modules:
        sys.modules["emulator"].use_numpy_for_cosine_transforms()
    return [kind for kind in KINDS if kind[-1] not in "14"]


def by_scipy(whole, axes, kinds, norm):
    periodic = [axis for axis, kind in zip(axes, kinds, strict=True) if kind == "fft"]
    for axis, kind in zip(axes, kinds, strict=True):
        if kind != "fft":
            whole = getattr(scipy.fft, kind[:3])(whole, int(kind[3]), axis=axis, norm=norm)
    transform = scipy.fft.fftn if whole.dtype.kind == "c" else scipy.fft.rfftn
    return transform(whole, axes=periodic, norm=norm) if periodic else whole


def waves(kind, points, numbers):
    """The functions of some of a kind's modes, at the points of its grid on [0, 1]."""
    j = np.arange(points)[:, None]
    if kind == "fft":
        return np.cos(2 * np.pi * j / points * ((numbers + 1) // 2) + numbers)
    x = {"dct1": j / max(points - 1, 1), "dst1": (j + 1) / (points + 1), "dct3": j / points}
    x = (x | {"dst3": (j + 1) / points}).get(kind, (j + 0.5) / points)
    number = numbers + (0.5 if kind[3] in "34" else kind[:3] == "dst")
    return (np.cos if kind[:3] == "dct" else np.sin)(np.pi * x * number)


def sampled(amplitudes, axes, kinds, points, modes=None):
    """A sum of waves on a grid; with ``modes``, only those that a coarser grid resolves."""
    for k, (axis, kind, count) in enumerate(zip(axes, kinds, points, strict=True)):
        numbers = np.arange(amplitudes.shape[axis])
        basis = waves(kind, count, numbers)
        if modes is not None and modes[k] < len(numbers):
            has_nyquist = modes[k] % 2 == 0 if kind == "fft" else kind in ("dct1", "dst2")
            basis[:, modes[k] - has_nyquist :] = 0
        amplitudes = np.moveaxis(np.tensordot(basis, amplitudes, (1, axis)), 0, axis)
    return amplitudes


def random_case(rng, kinds):
    shape = [rng.choice([2, 3, 7, 8, 9]) for _ in range(rng.choice([1, 2, 3, 3]))]
    layout = oracle.random_layout(rng, shape, rng.choice([grid(), line()]))
    axes = rng.sample(range(len(shape)), rng.choice([len(shape), rng.randint(1, len(shape))]))
    return layout, axes, [rng.choice(["fft", rng.choice(kinds)]) for _ in axes], rng.choice(NORMS)


@pytest.mark.parametrize("seed", range(12))
def test_any_kinds_and_any_spectrum(seed, kinds):
    layout, axes, kinds, norm = random_case(rng := random.Random(seed), kinds)
    whole = noise(layout.shape, DTYPES[seed % 4])
    spectrum = by_scipy(whole, axes, kinds, norm)
    wanted = oracle.random_layout(rng, spectrum.shape, layout.mesh) if seed % 3 else None
    options = {"axes": axes, "kinds": kinds, "norm": norm, "spectrum": wanted and wanted.placements}
    plan = hs.plan_fft(layout, whole.dtype, **options)
    assert wanted in (None, plan.spectrum)
    check_close(plan.forward(field(whole, layout)), spectrum)
    check_close(plan.backward(field(spectrum, plan.spectrum)), whole)


def check_modes(layout, axes, kinds, norm, modes, dtype):
    """Modes that the coarse grid lacks are dropped, and the rest have that grid's spectrum."""
    points = [layout.shape[axis] for axis in axes]
    amplitudes = noise(layout.shape, dtype)
    rough, smooth, coarse = (
        sampled(amplitudes, axes, kinds, *grids).astype(dtype)
        for grids in ((points,), (points, modes), (modes, modes))
    )
    plan = hs.plan_fft(layout, dtype, axes=axes, kinds=kinds, norm=norm, modes=modes)
    spectrum = by_scipy(coarse, axes, kinds, norm)
    y = field(spectrum, plan.spectrum)
    check_close(plan.forward(field(rough, layout)), spectrum)
    check_close(plan.backward(y), smooth)
    check(y.local, oracle.part(spectrum, plan.spectrum, RANK))
    if not any(getattr(p, "sizes", 0) or getattr(p, "sections", 0) for p in layout.placements):
        other = hs.Layout(coarse.shape, layout.mesh, layout.placements)
        assert plan.spectrum == hs.plan_fft(other, dtype, axes=axes, kinds=kinds).spectrum


@pytest.mark.parametrize("seed", range(16))
def test_a_smooth_field_has_one_spectrum_from_either_grid(seed, kinds):
    layout, axes, kinds, norm = random_case(rng := random.Random(seed), kinds)
    modes = [rng.randint(2, layout.shape[axis]) for axis in axes]
    check_modes(layout, axes, kinds, norm, modes, DTYPES[seed % 2])


@pytest.mark.parametrize("norm", NORMS)
def test_the_modes_of_every_kind(norm, kinds):
    for kind in kinds:
        check_modes(hs.Layout((9, 3), line(), [S0]), [0], [kind], norm, [6], "float64")


def test_the_three_halves_rule_on_pencils_of_several_blocks():
    layout = hs.Layout((66, 57, 60), grid(), [S0, S1])
    check_modes(layout, [0, 1, 2], ["fft"] * 3, "forward", [44, 38, 40], "float64")


def test_a_product_is_not_aliased_and_the_nyquist_mode_is_zero():
    plan = hs.plan_fft(hs.Layout((12, 12), line(), [S0]), float, modes=8, norm="forward")
    kx, ky = map(get, plan.frequencies())
    u = plan.backward(
        put(((abs(kx) == 3) * (ky == 0) / 2 + (kx == -4) + (ky == 4)).astype(complex))
    )
    np.testing.assert_allclose(get(plan.forward(u * u)), (kx == 0) * (ky == 0) / 2, atol=1e-15)


def test_the_dropped_modes_do_not_travel():
    def received(**options):
        x = hs.zeros((6 * line().size, 24, 24), line(), [S0], dtype=complex)
        with hs.trace() as calls:
            hs.plan_fft(x.layout, complex, **options).forward(x)
        return sum(call.bytes_sent for call in calls)

    assert received(modes=(4, 12, 12), spectrum=[S1]) <= received(spectrum=[S1]) * 0.34


def test_second_derivatives_by_the_frequencies(kinds):
    for kind in kinds[1:]:
        plan = hs.plan_fft(hs.Layout((7, 2), line(), [S0]), float, axes=0, kinds=kind)
        wave = waves(kind, 7, np.array([2, 2]))
        number = 2 + (0.5 if kind[3] in "34" else kind[:3] == "dst")
        y = plan.forward(field(wave, hs.Layout((7, 2), line(), [S0])))
        y.local *= plan.frequencies()[0] ** 2
        check_close(plan.backward(y), number**2 * wave)


def test_local_arrays_give_local_arrays():
    whole, layout = noise((6, 5), "float64"), hs.Layout((6, 5), line(), [S0])
    plan, own = hs.plan_fft(layout, float), put(oracle.part(whole, layout, RANK))
    y = plan.forward(own)
    assert type(y) is type(own)
    check_close(hs.dtensor_from_local(y, plan.spectrum), np.fft.rfftn(whole))
    assert plan.backward(2 * y, out=own) is own
    check_close(hs.dtensor_from_local(own, layout), 2 * whole)


def test_a_transform_that_cupy_lacks_is_refused(cupy):
    x = hs.zeros((4, 4), line(), [R])
    with pytest.raises(NotImplementedError, match="CuPy has no dst1"):
        hs.plan_fft(x.layout, x.dtype, kinds=("fft", "dst1")).forward(x)

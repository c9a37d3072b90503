"""The vortex and the plasma of jobs/, stopped and resumed, against serial versions in NumPy."""

import numpy as np
import pytest
import xarray
from launching import EMULATOR, ROOT, code, finish, start, succeed

JOBS = ROOT / "jobs"
# It stops the job as a scheduler would, once the first output has been written.
SIGNALLED = """
    import runpy
    append = hs.Series.append
    def append_and_signal(*args):
        append(*args)
        os.kill(os.getpid(), signal.SIGUSR1)
    hs.Series.append = append_and_signal
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def stop_and_resume(job, folder, *args, env=None):
    args = JOBS / job, folder, "--steps", 9, "--save-every", 3, *args
    status, output = finish(start(4, *code(SIGNALLED), *args, env=env))
    assert status == 75, output
    output = succeed(3, *args, env=env)
    assert "starting at step 3 " in output
    with xarray.open_mfdataset(f"{folder}/output/*.nc") as series:
        return series.load(), output


def serial_vortex(n, steps):
    """In convective form, with complex transforms and modes that are padded by hand."""
    m, k1 = 3 * n // 2, np.fft.fftfreq(n, 1 / n).astype(int)
    k, kept, axes = (
        np.array(np.meshgrid(k1, k1, k1, indexing="ij")),
        np.ix_(k1, k1, k1),
        (-3, -2, -1),
    )
    resolved, squares = (abs(k) < n / 2).all(0), (k**2).sum(0)

    def on_fine_grid(modes):
        padded = np.zeros((*modes.shape[:-3], m, m, m), complex)
        padded[..., *kept] = modes
        return np.fft.ifftn(padded, axes=axes, norm="forward").real

    def slope(u):
        advection = (on_fine_grid(u) * on_fine_grid(1j * k * u[:, None])).sum(1)
        force = -np.fft.fftn(advection, axes=axes, norm="forward")[..., *kept] * resolved
        return force - k * (k * force).sum(0) / np.maximum(squares, 1) - squares * u / 1600

    x, y, z = np.indices((n, n, n)) * 2 * np.pi / n
    start = [np.sin(x) * np.cos(y) * np.cos(z), -np.cos(x) * np.sin(y) * np.cos(z), 0 * x]
    u = np.fft.fftn(start, axes=axes, norm="forward")
    for _ in range(steps):
        a = slope(u)
        b = slope(u + 0.005 * a)
        c = slope(u + 0.005 * b)
        u = u + 0.01 / 6 * (a + 2 * b + 2 * c + slope(u + 0.01 * c))
        yield np.fft.ifftn(u, axes=axes, norm="forward").real


@pytest.mark.parametrize(
    "env", [{}, pytest.param(EMULATOR, marks=pytest.mark.emulator)], ids=["cpu", "emulator"]
)
def test_the_vortex(tmp_path, env):
    series, _ = stop_and_resume("vortex.py", tmp_path, "--modes", 10, env=env)
    assert series.time.values == pytest.approx([0.03, 0.06, 0.09])
    np.testing.assert_allclose(
        series.velocity, list(serial_vortex(10, 9))[2::3], rtol=0, atol=1e-13
    )


def serial_plasma(particles, nx, ny, steps):
    """With image charges on a periodic grid of twice the height, and so without walls."""
    charge, (kx, ky) = 10 / len(particles), np.ix_(np.fft.fftfreq(nx), np.fft.fftfreq(2 * ny))
    laplacian = 4 * np.sin(np.pi * kx) ** 2 + 4 * np.sin(np.pi * ky) ** 2
    laplacian[0, 0] = 1
    for _ in range(steps):
        low = np.floor(particles[:, :2] - 0.5).astype(int)
        (i, j), (s, t), rho = low.T, (particles[:, :2] - 0.5 - low).T, np.zeros((nx, 2 * ny))
        corners = [(a, b, abs(1 - a - s), abs(1 - b - t)) for a in (0, 1) for b in (0, 1)]
        for a, b, along, across in corners:
            np.add.at(rho, ((i + a) % nx, j + b), charge * along * across)
        phi = np.fft.ifft2(np.fft.fft2(rho - rho[:, ::-1]) / laplacian).real
        for a, b, along, across in corners:
            slope = np.column_stack([(2 * a - 1) * across, (2 * b - 1) * along])
            particles[:, 2:] -= 0.2 * phi[(i + a) % nx, j + b][:, None] * slope
        particles[:, :2] += 0.2 * particles[:, 2:]
        particles[:, 0] %= nx
        particles = particles[(particles[:, 1] >= 0) & (particles[:, 1] < ny)]
        yield phi[:, :ny], len(particles)


def test_the_plasma(tmp_path):
    series, output = stop_and_resume("plasma.py", tmp_path, "--shape", 11, 7, "--particles", 500)
    first = "hs.random((500, 4), hs.ProcessMesh([0]), seed=0, dtype=float).local"
    succeed(None, *code(f"np.save('first.npy', {first})"), cwd=tmp_path)
    particles = np.load(tmp_path / "first.npy") * [11, 7, 2, 2] - [0, 0, 1, 1]
    potentials, counts = zip(*serial_plasma(particles, 11, 7, 9), strict=True)
    assert counts[-1] < counts[2] < 500 and f"with {counts[2]} particles" in output
    np.testing.assert_allclose(series.potential, potentials[2::3], rtol=0, atol=1e-13)


@pytest.mark.mpi4py_fft
def test_transforms_on_uneven_pencils_are_those_of_mpi4py_fft():
    """It splits a Nyquist mode where we drop it, so the lengths are odd, and 9 // 2 + 1 too."""
    text = """
        from mpi4py import MPI
        from mpi4py_fft import PFFT, fftw, newDistArray
        mesh, shape = hs.create_mesh({"x": 2, "y": 2}), (11, 7, 9)
        S0, S1, S2 = map(hs.Shard, range(3))
        for their_options, options in (
            ({"padding": [1.5] * 3}, {"modes": shape}),
            ({"transforms": {(2,): (fftw.dctn, fftw.idctn)}}, {"kinds": ("fft", "fft", "dct2")}),
        ):
            theirs = PFFT(MPI.COMM_WORLD, shape, dtype=float, **their_options)
            x = hs.random(theirs.global_shape(False), mesh, [S0, S1], seed=0, dtype=float)
            ours = hs.plan_fft(x.layout, float, norm="forward", spectrum=[S1, S2], **options)
            y = np.asarray(theirs.forward(x.local, newDistArray(theirs, True)))
            np.testing.assert_allclose(ours.forward(x.local), y, 0, 1e-14)
            np.testing.assert_allclose(ours.backward(y), theirs.backward(y), 0, 1e-13)
    """
    succeed(4, *code(text))

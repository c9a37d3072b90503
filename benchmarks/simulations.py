"""FFTs beside mpi4py-fft, and the migration of particles beside hand-written mpi4py."""

from collections.abc import Iterator

import numpy as np

import hpcshard as hs

from .harness import MESH, OURS, RANK, SIZE, WORLD, Row, race, rows, verify
from .peers import installed


def fft(side: int = 256, rounds: int = 9) -> Iterator[Row]:
    """Transform slabs of a cube there and back, into given arrays; FFTW's plans are measured."""
    if not installed("mpi4py_fft"):
        return
    for dtype in ("float64", "complex128"):
        yield from _fft((side,) * 3, dtype, rounds)


def _fft(shape: tuple[int, ...], dtype: str, rounds: int) -> Iterator[Row]:
    from mpi4py_fft import PFFT, newDistArray

    x = hs.random(shape, MESH, [hs.Shard(0)], seed=0, dtype="float64", device="cpu").astype(dtype)
    ours = hs.plan_fft(x.layout, dtype, norm="forward")  # as mpi4py-fft scales
    theirs = PFFT(WORLD, shape, axes=((0,), (1, 2)), dtype=dtype, grid=(-1,))  # its fastest way
    y, back = ours.forward(x), x.copy()
    u, spectrum, u_back = (
        newDistArray(theirs, is_spectrum) for is_spectrum in (False, True, False)
    )
    u[...] = x.local

    forward = {
        OURS: lambda: ours.forward(x, out=y),
        "mpi4py-fft": lambda: theirs.forward(u, spectrum),
    }
    backward = {
        OURS: lambda: ours.backward(y, out=back),
        "mpi4py-fft": lambda: theirs.backward(spectrum, u_back),
    }
    seconds = {"forward": race(forward, rounds), "backward": race(backward, rounds)}
    as_theirs = hs.reshard(y, MESH, [hs.Shard(2)])
    for name, found, expected in (("fft", as_theirs, spectrum), ("inverse fft", back, u_back)):
        verify(name, np.allclose(found.local, expected, rtol=0, atol=1e-12), np.array(True))
    for way, times in seconds.items():
        yield from rows(f"{shape[0]}^3 {dtype} FFT, {way}", times, {"mpi4py-fft": 1.3})


def migration() -> Iterator[Row]:
    """Particles of six float64, of which a tenth leave for other ranks."""
    for count in (10_000, 1_000_000):
        yield from _migration(count)


def _migration(count: int) -> Iterator[Row]:
    rng = np.random.default_rng(RANK)
    particles = rng.random((count, 6))
    dest = (RANK + (rng.random(count) < 0.1) * rng.integers(1, max(SIZE, 2), count)) % SIZE

    def by_hand() -> np.ndarray:
        sent, received = np.bincount(dest, minlength=SIZE), np.empty(SIZE, int)
        WORLD.Alltoall(sent, received)
        result = np.empty((received.sum(), 6))
        outgoing = particles.take(np.argsort(dest, kind="stable"), axis=0)
        WORLD.Alltoallv([outgoing, 6 * sent], [result, 6 * received])
        return result

    verify("migrate", hs.migrate(particles, dest), by_hand())
    contenders = {OURS: lambda: hs.migrate(particles, dest), "Alltoallv by hand": by_hand}
    yield from rows(f"migrate {count:,} particles", race(contenders), {"Alltoallv by hand": None})

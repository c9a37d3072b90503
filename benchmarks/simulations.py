"""FFTs beside mpi4py-fft, and the migration of particles beside hand-written mpi4py."""

import functools
from collections.abc import Iterator

import numpy as np

import hpcshard as hs

from .harness import MESH, OURS, RANK, SIZE, WORLD, Row, race, rows, verify
from .peers import installed

# Its options, and the target. The second plans the two local axes as one transform.
_FFT_PEERS = {
    "mpi4py-fft": {},
    "mpi4py-fft, tuned": {"axes": ((0,), (1, 2)), "grid": (-1,)},
}


def fft(side: int = 256, rounds: int = 7) -> Iterator[Row]:
    """Transform slabs of a cube there and back, into given arrays; FFTW's plans are measured."""
    if not installed("mpi4py_fft"):
        return
    for dtype in ("float64", "complex128"):
        yield from _fft((side,) * 3, dtype, rounds)


def _fft(shape: tuple[int, ...], dtype: str, rounds: int) -> Iterator[Row]:
    from mpi4py_fft import PFFT, newDistArray

    x = hs.random(shape, MESH, [hs.Shard(0)], seed=0, dtype="float64", device="cpu").astype(dtype)
    ours = hs.plan_fft(x.layout, dtype, norm="forward")  # as mpi4py-fft scales
    y, back = ours.forward(x), x.copy()
    forward = {OURS: lambda: ours.forward(x, out=y)}
    backward = {OURS: lambda: ours.backward(y, out=back)}
    for name, options in _FFT_PEERS.items():
        theirs = PFFT(WORLD, shape, dtype=dtype, **options)
        u, spectrum = newDistArray(theirs, False), newDistArray(theirs, True)
        u[...] = x.local
        forward[name] = functools.partial(theirs.forward, u, spectrum)
        backward[name] = functools.partial(theirs.backward, spectrum, u)
        split = next(axis for axis, comm in enumerate(spectrum.subcomm) if comm.size == SIZE)
        _verify_close(name, hs.reshard(y, MESH, [hs.Shard(split)]).local, forward[name]())
    _verify_close("the inverse", backward[OURS]().local, x.local)
    for way, contenders in (("forward", forward), ("backward", backward)):
        yield from rows(f"{shape[0]}^3 {dtype} FFT, {way}", race(contenders, rounds))


def _verify_close(name: str, found: np.ndarray, expected: np.ndarray) -> None:
    verify(name, np.allclose(found, expected, rtol=0, atol=1e-12), np.array(True))


def migration() -> Iterator[Row]:
    """Particles of six float64, of which a tenth leave for other ranks."""
    for count in (340, 10_000, 1_000_000):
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
    yield from rows(f"migrate {count:,} particles", race(contenders, calls=max(10_000 // count, 1)))

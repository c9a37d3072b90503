"""FFTs and a solver beside mpi4py-fft, and particles beside hand-written mpi4py."""

import functools
from collections.abc import Iterator

import numpy as np

import hpcshard as hs
from jobs.vortex import Solver, initial_velocity

from .harness import MESH, OURS, RANK, SIZE, WORLD, Row, race, rows, verify
from .peers import installed

# Its options. The second plans the two local axes as one transform.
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


def dealiased(modes: int = 128, rounds: int = 11) -> Iterator[Row]:
    """The 3/2 rule: each transform, and a whole Runge-Kutta step of jobs/vortex.py."""
    if not installed("mpi4py_fft"):
        return
    from mpi4py_fft import PFFT, newDistArray

    fine = hs.Layout((3, *[3 * modes // 2] * 3), MESH, [hs.Shard(1)])
    x = initial_velocity(fine).to("cpu")
    ours = hs.plan_fft(x[0].layout, float, modes=modes, norm="forward")
    # Its padding needs a transform for each axis, so they cannot be planned as one.
    options = {"grid": (-1,), "padding": [1.5] * 3, "planner_effort": "FFTW_PATIENT"}
    theirs, peer = PFFT(WORLD, (modes,) * 3, dtype=float, **options), "mpi4py-fft, tuned"
    u, spectrum, back = x.local[0], ours.forward(x.local[0]), np.empty_like(x.local[0])
    _verify_close(peer, spectrum, theirs.forward(u, newDistArray(theirs, True)))
    for way, arrays in ("forward", (u, spectrum)), ("backward", (spectrum, back)):
        calls = {name: getattr(plan, way) for name, plan in ((OURS, ours), (peer, theirs))}
        seconds = race(
            {name: functools.partial(call, *arrays) for name, call in calls.items()}, rounds
        )
        yield from rows(f"{modes}^3 float64 FFT with the 3/2 rule, {way}", seconds)

    k, steps, states = [part.astype(float) for part in ours.frequencies()], {}, []
    for name, plan in (OURS, ours), (peer, theirs):
        states.append(np.array([ours.forward(part) for part in x.local]))
        steps[name] = functools.partial(Solver(plan.forward, plan.backward, k, u).step, states[-1])
    seconds = race(steps, 2)
    _verify_close("the vortex", *states)
    yield from rows(f"a step of the vortex, {modes}^3 modes", seconds)


def _verify_close(name: str, found: np.ndarray, expected: np.ndarray) -> None:
    verify(name, np.allclose(found, expected, rtol=0, atol=1e-12), np.array(True))


def deposits() -> Iterator[Row]:
    """Add periodic halos of width 1 to slabs, in place."""
    for side in 16, 256:
        yield from _deposits(
            hs.Layout((side * SIZE if side == 16 else side, side, side), MESH, [hs.Shard(0)])
        )


def _deposits(layout: hs.Layout) -> Iterator[Row]:
    given = np.random.default_rng(RANK).integers(9, size=[n + 2 for n in layout.local_shape(RANK)])
    padded, inner = given.astype(float), slice(1, -1)
    field = hs.dtensor_from_local(padded[inner, inner, inner], layout)
    plane = np.empty_like(padded[0])

    def by_hand() -> None:
        for halo, target, step in (0, -2, -1), (-1, 1, 1):
            WORLD.Sendrecv(padded[halo], (RANK + step) % SIZE, 0, plane, (RANK - step) % SIZE)
            padded[target] += plane
        for halo, target in (0, -2), (-1, 1):
            padded[inner, target] += padded[inner, halo]
        for halo, target in (0, -2), (-1, 1):
            padded[inner, inner, target] += padded[inner, inner, halo]

    by_hand()
    expected, padded[...] = field.local.copy(), given
    verify("reduce_halo", hs.reduce_halo(padded, 1, out=field).local, expected)
    contenders = {OURS: lambda: hs.reduce_halo(padded, 1, out=field), "Sendrecv and adds": by_hand}
    seconds = race(
        contenders, calls=100 if padded.size < 10_000 else 3, prepare=lambda: padded.fill(0)
    )
    yield from rows(f"reduce_halo of {field.local.shape} on each rank", seconds)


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

"""Waves that drift and diffuse in a periodic box, on a pencil decomposition.

    mpiexec -n 4 python jobs/simulation.py out/waves --steps 50
    mpiexec -n 3 python jobs/simulation.py out/waves --steps 100 --check

Each step shifts the field in Fourier space, through prepared transposes, and diffuses it with a
stencil, through halos. The job resumes from its directory, on any number of ranks. After SIGUSR1 or
SIGTERM, or near SLURM's time limit, it saves and exits with status 75.
"""

import argparse
import math
import sys

import numpy as np

import hpcshard as hs

VELOCITY, DIFFUSIVITY = (1.0, 0.5, -0.25), 0.05
WAVES = {(1, 2, 0): 1.0, (0, 1, 1): 0.5, (2, -1, 1): 0.25}  # wave vector: amplitude
STOPPED_EARLY = 75


class Fourier:
    """3-D transforms of a field whose last axis is whole on every rank."""

    def __init__(self, shape: tuple[int, ...], mesh: hs.ProcessMesh) -> None:
        specs = ["x", "y", None], ["x", None, "y"], [None, "x", "y"]
        z, y, x = (hs.Layout(shape, hs.DistAttr(mesh, spec)) for spec in specs)
        self.pencils = [hs.empty(shape, mesh, p.placements, dtype=complex) for p in (z, y, x)]
        self.plans = [hs.plan_reshard(z, y, complex), hs.plan_reshard(y, x, complex)]

    def forward(self, u: hs.DistTensor) -> hs.DistTensor:
        z, y, x = self.pencils
        z.local[...] = np.fft.fft(u.local, axis=2)
        hs.reshard(z, self.plans[0], out=y)
        y.local[...] = np.fft.fft(y.local, axis=1)
        hs.reshard(y, self.plans[1], out=x)
        x.local[...] = np.fft.fft(x.local, axis=0)
        return x

    def backward(self, u: hs.DistTensor) -> None:
        """Transform the result of `forward`, as it is now, back into ``u``."""
        z, y, x = self.pencils
        x.local[...] = np.fft.ifft(x.local, axis=0)
        hs.reshard(x, self.plans[1].reverse(), out=y)
        y.local[...] = np.fft.ifft(y.local, axis=1)
        hs.reshard(y, self.plans[0].reverse(), out=z)
        u.local[...] = np.fft.ifft(z.local, axis=2).real


def exact(shape: tuple[int, ...], mesh: hs.ProcessMesh, time: float) -> hs.DistTensor:
    """Return the analytic solution."""

    def field(*index: np.ndarray) -> np.ndarray:
        place = [
            2 * np.pi * i / n - v * time for i, n, v in zip(index, shape, VELOCITY, strict=True)
        ]
        return sum(
            amplitude
            * math.exp(-DIFFUSIVITY * sum(k * k for k in vector) * time)
            * np.sin(sum(k * x for k, x in zip(vector, place, strict=True)))
            for vector, amplitude in WAVES.items()
        )

    return hs.fromfunction(field, hs.DistAttr(mesh, ["x", "y", None]), shape)


def shift(spectrum: hs.DistTensor, dt: float) -> hs.DistTensor:
    """Return the factor by which each Fourier coefficient drifts in one step."""

    def factor(*index: np.ndarray) -> np.ndarray:
        numbers = [(i + n // 2) % n - n // 2 for i, n in zip(index, spectrum.shape, strict=True)]
        return np.exp(-1j * dt * sum(k * v for k, v in zip(numbers, VELOCITY, strict=True)))

    return hs.fromfunction(factor, spectrum.mesh, spectrum.placements, spectrum.shape)


def diffuse(u: hs.DistTensor, dt: float) -> None:
    """Take an explicit step with the 7-point Laplacian."""
    padded, inner = hs.exchange_halo(u, 1), slice(1, -1)
    for axis, n in enumerate(u.shape):
        below, centre, above = (
            padded[tuple(part if k == axis else inner for k in range(3))]
            for part in (slice(None, -2), inner, slice(2, None))
        )
        u.local += DIFFUSIVITY * dt * (n / (2 * np.pi)) ** 2 * (below - 2 * centre + above)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory")
    parser.add_argument("--shape", type=int, nargs=3, default=[50, 45, 38])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=1000)
    parser.add_argument(
        "--check", action="store_true", help="compare the FFT with NumPy's, on rank 0"
    )
    args = parser.parse_args()
    shape, dt = tuple(args.shape), 2 / max(args.shape) ** 2

    manager = hs.CheckpointManager(args.directory, keep=2)
    ranks = hs.get_world_size()
    mesh = hs.create_mesh(
        {"x": max(n for n in range(1, math.isqrt(ranks) + 1) if ranks % n == 0), "y": -1}
    )
    state = {"u": exact(shape, mesh, 0), "step": 0}
    manager.restore(into=state)
    say(f"starting at step {state['step']} on {mesh}")

    u, fourier = state["u"], Fourier(shape, mesh)
    factor = shift(fourier.forward(u), dt)
    while state["step"] < args.steps and not manager.should_stop():
        spectrum = fourier.forward(u)
        spectrum *= factor
        fourier.backward(u)
        diffuse(u, dt)
        state["step"] += 1
        if state["step"] % args.save_every == 0:
            manager.save(state["step"], state, async_op=True)
    manager.save(state["step"], state)
    if manager.stop_reason:
        say(f"stopped early: {manager.stop_reason}")

    error = abs(u - exact(shape, mesh, state["step"] * dt)).max().item()
    say(f"saved step {state['step']}; largest error against the analytic solution: {error:.3e}")
    if args.check:
        whole, spectrum = (hs.unshard_dtensor(x.to("cpu"), dst=0) for x in (u, fourier.forward(u)))
        if whole is not None:
            say(
                f"largest difference from numpy.fft: {abs(spectrum - np.fft.fftn(whole)).max():.3e}"
            )
    return STOPPED_EARLY if manager.stop_reason else 0


def say(text: str) -> None:
    if hs.get_rank() == 0:
        print(text, flush=True)


if __name__ == "__main__":
    status = main()  # first, so that sys.exit is the one that the job watches
    sys.exit(status)

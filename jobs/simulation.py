"""Waves that drift and diffuse in a periodic box, on a pencil decomposition.

    mpiexec -n 4 python jobs/simulation.py out/waves --steps 50
    mpiexec -n 3 python jobs/simulation.py out/waves --steps 100 --check

Each step shifts the field in Fourier space, and diffuses it with a stencil. The field goes to
netCDF files in out/waves/output. The job resumes from its directory, on any number of ranks. After
SIGUSR1 or SIGTERM, or near SLURM's time limit, it saves and exits with status 75.
"""

import argparse
import math
import sys

import numpy as np

import hpcshard as hs

VELOCITY, DIFFUSIVITY = (1.0, 0.5, -0.25), 0.05
WAVES = {(1, 2, 0): 1.0, (0, 1, 1): 0.5, (2, -1, 1): 0.25}  # wave vector: amplitude
STOPPED_EARLY = 75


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
    parser.add_argument("--check", action="store_true", help="compare the FFT with NumPy's")
    args = parser.parse_args()
    shape, dt = tuple(args.shape), 2 / max(args.shape) ** 2

    manager = hs.CheckpointManager(args.directory, keep=2)
    series = hs.Series(f"{args.directory}/output", dims={"u": ("x", "y", "z")})
    rows = min(hs.create_mesh({"x": -1, "y": -1}).shape)
    mesh = hs.create_mesh({"x": rows, "y": -1})
    state = {"u": exact(shape, mesh, 0), "step": 0}
    manager.restore(into=state)
    series.rewind(state["step"] * dt)  # a killed run may have written output after its checkpoint
    say(f"starting at step {state['step']} on {mesh}")

    u = state["u"]
    fft = hs.plan_fft(u.layout, u.dtype)
    drift = np.exp(-1j * dt * sum(k * v for k, v in zip(fft.frequencies(), VELOCITY, strict=True)))
    spectrum = fft.forward(u)
    while state["step"] < args.steps and not manager.should_stop():
        fft.forward(u, out=spectrum).local *= drift
        diffuse(fft.backward(spectrum, out=u), dt)
        state["step"] += 1
        if state["step"] % args.save_every == 0 or state["step"] == args.steps:
            series.append(state["step"] * dt, {"u": u})
        if state["step"] % args.save_every == 0:
            manager.save(state["step"], state, async_op=True)
    manager.save(state["step"], state)
    if manager.stop_reason:
        say(f"stopped early: {manager.stop_reason}")

    error = abs(u - exact(shape, mesh, state["step"] * dt)).max().item()
    say(f"saved step {state['step']}; largest error against the analytic solution: {error:.3e}")
    if args.check:
        whole, found = (hs.unshard_dtensor(x.to("cpu"), dst=0) for x in (u, fft.forward(u)))
        if whole is not None:
            say(f"largest difference from numpy.fft: {abs(found - np.fft.rfftn(whole)).max():.3e}")
    return STOPPED_EARLY if manager.stop_reason else 0


def say(text: str) -> None:
    if hs.get_rank() == 0:
        print(text, flush=True)


if __name__ == "__main__":
    status = main()  # first, so that sys.exit is the one that the job watches
    sys.exit(status)

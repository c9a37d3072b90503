"""The Taylor-Green vortex: incompressible flow in a periodic box, dealiased by the 3/2 rule.

    mpiexec -n 4 python jobs/vortex.py out/vortex --steps 50
    mpiexec -n 3 python jobs/vortex.py out/vortex --steps 100

The velocity goes to netCDF files in out/vortex/output. The job resumes from its directory, on any
number of ranks. After SIGUSR1 or SIGTERM, or near SLURM's time limit, it saves and exits with 75.
"""

import argparse
import sys
from collections.abc import Callable, Sequence

import numpy as np

import hpcshard as hs

VISCOSITY, DT = 1 / 1600, 0.01
STOPPED_EARLY = 75
Transform = Callable[[np.ndarray, np.ndarray], object]


class Solver:
    """Runge-Kutta steps of the velocity's modes. All arrays are this rank's parts.

    ``forward`` and ``backward`` transform one component, from their first argument to their second.
    """

    def __init__(
        self, forward: Transform, backward: Transform, k: Sequence, fine: np.ndarray
    ) -> None:
        self.forward, self.backward, self.k = forward, backward, k
        self.squares = sum(part**2 for part in k)
        self.inverse_squares = 1 / np.maximum(self.squares, 1)
        self.velocity, self.vorticity = ([np.empty_like(fine) for _ in range(3)] for _ in range(2))

    def step(self, u: np.ndarray) -> None:
        """Advance the three components by DT."""
        start, slope = u.copy(), self.tendency(u)
        for ahead, weight in (0.5, 1 / 6), (0.5, 1 / 3), (1.0, 1 / 3):
            u += weight * DT * slope
            slope = self.tendency(start + ahead * DT * slope)
        u += DT / 6 * slope

    def tendency(self, u: np.ndarray) -> np.ndarray:
        """Multiply velocity and vorticity on the fine grid, and project the pressure out."""
        k, v, w, force = self.k, self.velocity, self.vorticity, np.empty_like(u)
        turns = (0, 1, 2), (1, 2, 0), (2, 0, 1)
        for a, b, c in turns:
            self.backward(u[a], v[a])
            self.backward(1j * k[b] * u[c] - 1j * k[c] * u[b], w[a])
        for a, b, c in turns:
            self.forward(v[b] * w[c] - v[c] * w[b], force[a])
        pressure = sum(k[a] * force[a] for a in range(3)) * self.inverse_squares
        for a in range(3):
            force[a] -= k[a] * pressure + VISCOSITY * self.squares * u[a]
        return force


def initial_velocity(layout: hs.Layout) -> hs.DistTensor:
    """Return the vortex on a layout whose first axis has the three components."""

    def velocity(component: np.ndarray, *index: np.ndarray) -> np.ndarray:
        x, y, z = (2 * np.pi * i / layout.shape[1] for i in index)
        u, v = np.sin(x) * np.cos(y) * np.cos(z), -np.cos(x) * np.sin(y) * np.cos(z)
        return (component == 0) * u + (component == 1) * v

    return hs.fromfunction(velocity, layout)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory")
    parser.add_argument("--modes", type=int, default=32)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=25)
    args = parser.parse_args()
    n, mesh = args.modes, hs.create_mesh({"x": -1, "y": -1})

    # The state and the output have n modes in each direction, and the products 3n/2 points.
    coarse = hs.Layout((3, n, n, n), mesh, [hs.Shard(1), hs.Shard(2)])
    output = hs.plan_fft(coarse, float, axes=(1, 2, 3), norm="forward")
    state = {"u": output.forward(initial_velocity(coarse)), "step": 0}
    fine = hs.zeros([3 * n // 2] * 3, mesh, [hs.Shard(0), hs.Shard(1)], dtype=float)
    fft = hs.plan_fft(fine.layout, float, modes=n, norm="forward", spectrum=state["u"][0].layout)
    solver = Solver(fft.forward, fft.backward, fft.frequencies(), fine.local)

    manager = hs.CheckpointManager(args.directory, keep=2)
    series = hs.Series(f"{args.directory}/output", dims={"velocity": ("component", "x", "y", "z")})
    manager.restore(into=state)
    series.rewind(state["step"] * DT)  # a killed run may have written output after its checkpoint
    say(f"starting at step {state['step']} on {mesh}")

    while state["step"] < args.steps and not manager.should_stop():
        solver.step(state["u"].local)
        state["step"] += 1
        if state["step"] % args.save_every == 0:
            velocity = output.backward(state["u"])
            say(f"step {state['step']}: energy {np.vdot(velocity, velocity) / (2 * n**3):.12f}")
            series.append(state["step"] * DT, {"velocity": velocity})
            manager.save(state["step"], state, async_op=True)
    manager.save(state["step"], state)
    return STOPPED_EARLY if manager.stop_reason else 0


def say(text: str) -> None:
    if hs.get_rank() == 0:
        print(text, flush=True)


if __name__ == "__main__":
    status = main()  # first, so that sys.exit is the one that the job watches
    sys.exit(status)

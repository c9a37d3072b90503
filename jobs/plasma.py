"""Particles in cells: a cloud of charges between two grounded walls, which absorb them.

    mpiexec -n 4 python jobs/plasma.py out/plasma --steps 50
    mpiexec -n 3 python jobs/plasma.py out/plasma --steps 100

Lengths are in cells. The first axis is periodic, and the second ends at the walls. The potential
goes to netCDF files in out/plasma/output. The job resumes from its directory, on any number of
ranks. After SIGUSR1 or SIGTERM, or near SLURM's time limit, it saves and exits with 75.
It needs SciPy.
"""

import argparse
import sys

import numpy as np

import hpcshard as hs

DT, WALLS = 0.2, ("periodic", "antisymmetric")  # a wall at potential 0 has a charge's odd image
STOPPED_EARLY = 75


class Grid:
    """The potential at the centres of this rank's cells, with a halo of one cell."""

    def __init__(self, layout: hs.Layout, charge: float) -> None:
        self.layout, self.charge = layout, charge
        self.padded = np.zeros([n + 2 for n in layout.local_shape(hs.get_rank())])
        self.field = hs.dtensor_from_local(self.padded[1:-1, 1:-1], layout)
        self.fft = hs.plan_fft(layout, float, kinds=("fft", "dst2"))
        (nx, ny), (kx, ky) = layout.shape, self.fft.frequencies()
        self.laplacian = 4 * np.sin(np.pi * kx / nx) ** 2 + 4 * np.sin(np.pi * ky / (2 * ny)) ** 2

    def acceleration(self, positions: np.ndarray) -> np.ndarray:
        """Deposit the charges on the four nearest centres, solve, and take the slope there."""
        place = positions + 0.5 - [own.start for own in self.field.box]
        (i, j), (s, t) = place.astype(int).T, (place % 1).T
        self.padded[...] = 0
        for di, along in (0, 1 - s), (1, s):
            for dj, across in (0, 1 - t), (1, t):
                np.add.at(self.padded, (i + di, j + dj), self.charge * along * across)
        hs.reduce_halo(self.padded, 1, boundary=WALLS, out=self.field)

        self.fft.backward(self.fft.forward(self.field.local) / self.laplacian, out=self.field)

        phi = hs.exchange_halo(self.field, 1, boundary=WALLS, out=self.padded)
        a, b, c, d = phi[i, j], phi[i + 1, j], phi[i, j + 1], phi[i + 1, j + 1]
        return np.column_stack([(a - b) * (1 - t) + (c - d) * t, (a - c) * (1 - s) + (b - d) * s])

    def sent_home(self, particles: np.ndarray) -> np.ndarray:
        """Give each row of (x, y, vx, vy) to the rank that has its cell; drop those in a wall."""
        nx, ny = self.layout.shape
        particles = particles[(particles[:, 1] >= 0) & (particles[:, 1] < ny)]
        particles[:, 0] = particles[:, 0] % nx % nx  # the first may round up to nx
        return hs.migrate(particles, self.layout.owner(*particles[:, :2].astype(int).T))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory")
    parser.add_argument("--shape", type=int, nargs=2, default=[96, 64])
    parser.add_argument("--particles", type=int, default=100_000)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=25)
    args = parser.parse_args()
    hs.init(device="cpu")
    mesh, rows = hs.create_mesh({"x": -1, "y": -1}), [hs.Shard(0), hs.Shard(0)]
    grid = Grid(hs.Layout(args.shape, mesh, [hs.Shard(0), hs.Shard(1)]), 10 / args.particles)

    manager = hs.CheckpointManager(args.directory, keep=2)
    series = hs.Series(f"{args.directory}/output", dims={"potential": ("x", "y")})
    # A tensor without rows takes as many as the checkpoint has.
    state = {"particles": hs.empty((0, 4), mesh, rows, dtype=float), "step": 0}
    if manager.restore(into=state) is None:
        uniform = hs.random((args.particles, 4), mesh, rows, seed=0, dtype=float)
        state["particles"] = uniform * [*args.shape, 2, 2] - [0, 0, 1, 1]
    step, particles = state["step"], grid.sent_home(state["particles"].local)
    series.rewind(step * DT)  # a killed run may have written output after its checkpoint
    say(f"starting at step {step} with {len(state['particles'])} particles on {mesh}")

    def save() -> None:
        manager.save(
            step, {"particles": hs.dtensor_from_local(particles, mesh, rows), "step": step}
        )

    while step < args.steps and not manager.should_stop():
        particles[:, 2:] += DT * grid.acceleration(particles[:, :2])
        particles[:, :2] += DT * particles[:, 2:]
        step, particles = step + 1, grid.sent_home(particles)
        if step % args.save_every == 0:
            series.append(step * DT, {"potential": grid.field})
            save()
    save()
    return STOPPED_EARLY if manager.stop_reason else 0


def say(text: str) -> None:
    if hs.get_rank() == 0:
        print(text, flush=True)


if __name__ == "__main__":
    status = main()  # first, so that sys.exit is the one that the job watches
    sys.exit(status)

"""Exporting netCDF-4, beside a checkpoint of the same array and beside serial netCDF4."""

from collections.abc import Iterator

import netCDF4
import numpy as np

import hpcshard as hs
from hpcshard.plan.stages import DEFAULT_BUDGET

from .checkpoints import clear, peak_memory, scratch
from .harness import MESH, OURS, PLACEMENTS, RANK, WORLD, Row, race, rows, verify

SAVE, SERIAL = "hpcshard.save", "netCDF4 on one rank"
DIMS = "z", "y", "x"


def waves(z: np.ndarray, y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """A smooth field, whose last digits are as good as random."""
    return (np.sin(x / 19 + np.cos(y / 23)) * np.cos(z / 17 + y / 31)).astype("float32")


def exports() -> Iterator[Row]:
    """256 MiB as they are, and 64 MiB with shuffle and gzip, at netCDF4's default level."""
    with scratch() as folder:
        path = folder / "a.nc"
        u = hs.fromfunction(waves, MESH, [PLACEMENTS["S0"]], (256, 512, 512), device="cpu")
        contenders = {
            OURS: lambda: hs.export(path, {"u": u}, dims=DIMS),
            SAVE: lambda: hs.save(folder / "a.h5", {"u": u}),
        }
        seconds = race(contenders, 5, prepare=lambda: clear(folder))
        yield from rows("export 256 MiB", seconds)
        with peak_memory() as growth:
            hs.export(path, {"u": u}, compression="gzip")
        most, case = WORLD.allreduce(growth[0], max), "export 256 MiB with gzip, extra memory"
        yield Row(case, "the buffer budget", most, DEFAULT_BUDGET, "B")

        u = hs.fromfunction(waves, MESH, [PLACEMENTS["S0"]], (256, 256, 256), device="cpu")
        whole = waves(*np.ogrid[:256, :256, :256])

        def serial() -> None:
            """It has the whole array already, and does not sync the file."""
            if RANK == 0:
                with netCDF4.Dataset(folder / "b.nc", "w") as file:
                    for name in DIMS:
                        file.createDimension(name, 256)
                    file.createVariable("u", "f4", DIMS, compression="zlib")[...] = whole

        contenders = {
            OURS: lambda: hs.export(path, {"u": u}, dims=DIMS, compression="gzip"),
            SERIAL: serial,
        }
        seconds = race(contenders, 3, prepare=lambda: clear(folder))
        yield from rows("export 64 MiB with gzip", seconds)

        for run in contenders.values():
            run()
        WORLD.Barrier()
        with netCDF4.Dataset(path) as file:
            verify(OURS, file["u"][u.box], u.local)
        sizes = path.stat().st_size, (folder / "b.nc").stat().st_size
        yield Row("export 64 MiB with gzip, the file's size", SERIAL, *sizes, "B")

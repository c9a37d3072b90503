"""Loading each rank's part of a climate file, beside netCDF4 or zarr reading that part there."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import zarr

import hpcshard as hs

from .checkpoints import scratch
from .exports import waves
from .harness import MESH, OURS, RANK, Row, race, rows, verify

DIMS, SHAPE, CHUNKS = ("time", "lat", "lon"), (48, 720, 1440), (4, 180, 360)
PARTS = {
    "by time": ({"time": slice(8, 40)}, "time"),
    "by lat, reversed": ({"time": slice(8, 40), "lat": slice(None, None, -1)}, "lat"),
    "by lon": ({"time": slice(8, 40)}, "lon"),
    "one time": ({"time": 9}, "lat"),
}
"""What is selected and split: 127 MiB, or of one time 4 MiB."""


def write_netcdf(path: Path, values: np.ndarray, kind: str, **storage: Any) -> None:
    with netCDF4.Dataset(path, "w", format=kind) as file:
        for name, length in zip(DIMS, SHAPE, strict=True):
            file.createDimension(name, None if name == "time" and "3" in kind else length)
        file.createVariable("t", "f4", DIMS, **storage)[: len(values)] = values


def write_zarr(path: Path, values: np.ndarray, **storage: Any) -> None:
    if storage.get("zarr_format") == 2:
        storage["attributes"] = {"_ARRAY_DIMENSIONS": DIMS}
    else:
        storage["dimension_names"] = DIMS
    group = zarr.open_group(path, mode="w", zarr_format=storage.pop("zarr_format", 3))
    group.create_array("t", data=values, chunks=CHUNKS, fill_value=np.nan, **storage)


def read_netcdf(path: Path, index: tuple[Any, ...]) -> np.ndarray:
    with netCDF4.Dataset(path) as file:
        file.set_auto_maskandscale(False)  # which would take longer
        return file["t"][index]


def read_zarr(path: Path, index: tuple[Any, ...]) -> np.ndarray:
    """zarr takes no negative step, so its result is a reversed view."""
    signs = tuple(slice(None, None, s.step) for s in index if isinstance(s, slice))
    rising = (
        slice((s.stop or -1) + 1, s.start + 1) if isinstance(s, slice) and s.step < 0 else s
        for s in index
    )
    return zarr.open_group(path, mode="r")["t"][tuple(rising)][signs]


FILES: dict[str, Callable[[Path, np.ndarray], None]] = {
    "netCDF-4": functools.partial(write_netcdf, kind="NETCDF4"),
    "netCDF-4 with gzip": functools.partial(
        write_netcdf, kind="NETCDF4", compression="zlib", complevel=1, chunksizes=CHUNKS
    ),
    "classic netCDF": functools.partial(write_netcdf, kind="NETCDF3_64BIT_OFFSET"),
    "Zarr 2": functools.partial(write_zarr, zarr_format=2),
    "Zarr 3": write_zarr,
    "Zarr 3 in shards": functools.partial(write_zarr, shards=(8, 360, 1440)),
}


def own_index(select: dict[str, Any], box: tuple[slice, ...]) -> tuple[Any, ...]:
    """Say where this rank's box of the selection is in the file."""
    boxes, index = iter(box), []
    for name, length in zip(DIMS, SHAPE, strict=True):
        part = range(length)[select.get(name, slice(None))]
        if isinstance(part, range):
            part = part[next(boxes)]
            part = slice(part.start, None if part.stop < 0 else part.stop, part.step)
        index.append(part)
    return tuple(index)


def parts() -> Iterator[Row]:
    """Both open the file in every call, and find it in the page cache."""
    whole = waves(*np.ogrid[tuple(map(slice, SHAPE))])
    for name, write in FILES.items():
        peer, read = ("zarr", read_zarr) if "Zarr" in name else ("netCDF4", read_netcdf)
        with scratch() as folder:
            path = folder / "a"
            if RANK == 0:
                write(path, whole)
            hs.barrier()
            for case, (select, dim) in PARTS.items():
                options = {"select": select, "split": {dim: "x"}, "device": "cpu"}
                ours = functools.partial(hs.load, path, MESH, **options)
                t = ours()["t"]
                theirs = functools.partial(read, path, index := own_index(select, t.box))
                verify(OURS, t.local, whole[index])
                verify(peer, theirs(), whole[index])
                seconds = race({OURS: ours, peer: theirs}, 7 if t.ndim == 3 else 21)
                yield from rows(f"load {name}, {case}", seconds)

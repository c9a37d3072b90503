"""Saving and loading, beside raw writes, parallel h5py and torch.distributed.checkpoint."""

import contextlib
import functools
import gc
import mmap
import os
import random
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
from mpi4py import MPI

import hpcshard as hs
from hpcshard.plan.stages import DEFAULT_BUDGET

from . import peers
from .harness import MESH, OURS, PLACEMENTS, RANK, SIZE, WORLD, Row, pattern, race, rows, verify

RAW, UNCACHED = "raw write with fsync", "raw write with O_DIRECT"
DCP, MPIO, COPY = "torch.distributed.checkpoint", "h5py mpio", "a copy of the state"
UNCOMPARED = "the same, split by rows"
SHAPE = (-(-8192 // SIZE) * SIZE, -(-16384 // SIZE) * SIZE)  # 512 MiB


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """Make a folder in the working directory, which all ranks are taken to share."""
    folder = Path(WORLD.bcast(tempfile.mkdtemp(prefix="bench-", dir=".") if RANK == 0 else None))
    try:
        yield folder
    finally:
        hs.barrier()
        if RANK == 0:
            shutil.rmtree(folder)


def clear(folder: Path) -> None:
    """Remove the files and the garbage of the last turn, so that no contender pays for that."""
    gc.collect()
    hs.barrier()
    if RANK == 0:
        shutil.rmtree(folder)
        folder.mkdir()
        os.sync()


def dcp(action: str, state: dict[str, Any], folder: Path) -> None:
    """Save or load with torch.distributed.checkpoint, whose writer syncs its files."""
    import torch.distributed.checkpoint as checkpoint

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        getattr(checkpoint, action)(state, checkpoint_id=folder / "dcp")


def uncached_write(folder: Path, nbytes: int) -> dict[str, Callable[[], None]]:
    """Give the disk's own floor, a write past the page cache, if the file system has that."""
    pages = mmap.mmap(-1, nbytes - nbytes % mmap.PAGESIZE, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)  # as NumPy does
    pages.write(random.randbytes(mmap.PAGESIZE) * (nbytes // mmap.PAGESIZE))

    def write() -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_DIRECT
        with open(os.open(folder / f"raw{RANK}", flags), "wb", buffering=0) as file:
            file.write(pages)
            os.fsync(file.fileno())

    try:
        write()
        works = True
    except OSError:
        works = False
    return {UNCACHED: write} if WORLD.allreduce(works, MPI.LAND) else {}


def large() -> Iterator[Row]:
    """One tensor of 512 MiB."""
    with scratch() as folder:
        path = folder / "a.h5"
        for name, placement in (("columns", "S1"), ("rows", "S0")):
            x = pattern(SHAPE, placement)

            def raw(x: hs.DistTensor = x) -> None:
                with open(folder / f"raw{RANK}", "wb", buffering=0) as file:
                    file.write(x.local)
                    os.fsync(file.fileno())

            contenders = {OURS: lambda x=x: hs.save(path, {"x": x}), RAW: raw}
            contenders |= uncached_write(folder, x.local.nbytes)
            seconds = race(contenders, 11, prepare=lambda: clear(folder))
            yield from rows(f"save 512 MiB, split by {name}", seconds)

        hs.save(path, {"x": x})
        target = pattern(SHAPE, "S1")
        expected = target.local.copy()
        contenders = {OURS: lambda: hs.load_into(path, {"x": target})}
        if peers.torch_mesh() is not None:
            dcp("save", {"x": peers.dtensor(x.local, "S0")}, folder)
            contenders[DCP] = lambda: dcp("load", {"x": peers.dtensor(target.local, "S1")}, folder)
        for name, run in contenders.items():
            target.local[...] = -1
            run()
            verify(name, target.local, expected)
        yield from rows("load 512 MiB of rows as columns, from the page cache", race(contenders, 7))

        tasks: list[hs.Task[None]] = []

        def settle() -> None:
            while tasks:
                tasks.pop().wait()
            clear(folder)

        contenders = {
            OURS: lambda: tasks.append(hs.save(path, {"x": x}, async_op=True)),
            COPY: x.local.copy,
        }
        seconds = race(contenders, 7, prepare=settle)
        settle()
        yield from rows("async save of 512 MiB, until it returns", seconds)


def replicas() -> Iterator[Row]:
    """What comparing replicas adds: beside a save of the same values, split so that none moves."""
    count = 2000
    cases = {
        "512 MiB": ({"x": pattern(SHAPE, "R")}, {"x": pattern(SHAPE, "S0")}),
        f"{count:,} small tensors": tuple(
            {f"t{k}": pattern((32 * SIZE, 54 + k % 20), placement) for k in range(count)}
            for placement in ("R", "S0")
        ),
    }
    with scratch() as folder:
        for case, (replicated, split) in cases.items():
            contenders = {
                OURS: functools.partial(hs.save, folder / "a.h5", replicated),
                UNCOMPARED: functools.partial(hs.save, folder / "a.h5", split),
            }
            seconds = race(contenders, 15, prepare=lambda: clear(folder))
            yield from rows(f"save {case}, replicated", seconds)


def many() -> Iterator[Row]:
    """2,000 tensors of about 16 KiB, in 20 shapes."""
    state = {f"t{k}": pattern((32 * SIZE, 54 + k % 20), "S0") + k for k in range(2000)}
    target = {name: x * 0 for name, x in state.items()}
    with scratch() as folder:

        def mpio_save() -> None:
            with h5py.File(folder / "b.h5", "w", driver="mpio", comm=WORLD) as file:
                for name, x in state.items():
                    file.create_dataset(name, x.shape, x.dtype)[x.box] = x.local
                file.flush()

        def mpio_load() -> None:
            with h5py.File(folder / "b.h5", "r", driver="mpio", comm=WORLD) as file:
                for name, x in target.items():
                    x.local[...] = file[name][x.box]

        saves = {OURS: lambda: hs.save(folder / "a.h5", state)}
        loads = {OURS: lambda: hs.load_into(folder / "a.h5", target)}
        if h5py.get_config().mpi:
            saves[MPIO], loads[MPIO] = mpio_save, mpio_load
        if peers.torch_mesh() is not None:
            theirs = [
                {n: peers.dtensor(x.local, "S0") for n, x in s.items()} for s in (state, target)
            ]
            saves[DCP], loads[DCP] = (
                lambda: dcp("save", theirs[0], folder),
                lambda: dcp("load", theirs[1], folder),
            )
        yield from rows(
            "save 2,000 small tensors",
            race(saves, 7, prepare=lambda: clear(folder)),
        )
        for name in saves:
            saves[name]()
            for x in target.values():
                x.local[...] = -1
            loads[name]()
            for key, x in state.items():
                verify(name, target[key].local, x.local)
        yield from rows("load 2,000 small tensors", race(loads, 11, prepare=gc.collect))


def memory() -> Iterator[Row]:
    """The peak of resident memory beyond a rank's shards, at one size and at ten times that."""
    with scratch() as folder:
        hs.save(folder / "a.h5", {"x": pattern((SIZE, SIZE), "S0")})
        hs.load(folder / "a.h5")  # the libraries are loaded now
        for mebibytes in (128, 1280):
            x = pattern((64 * mebibytes, 4096), "S1")
            with peak_memory() as saving:
                hs.save(folder / "a.h5", {"x": x})
            with peak_memory() as loading:
                y = hs.load(folder / "a.h5", MESH, [PLACEMENTS["S0"]])["x"]
            for action, peak in (("save", saving[0]), ("load", loading[0] - y.local.nbytes)):
                most = WORLD.allreduce(max(peak, 4096), max)
                yield Row(
                    f"{action} {mebibytes} MiB, extra memory",
                    "the buffer budget",
                    most,
                    DEFAULT_BUDGET,
                    "B",
                )
            verify(OURS, y.local, pattern(x.shape, "S0").local)


@contextlib.contextmanager
def peak_memory() -> Iterator[list[int]]:
    """Give a list that gets the growth of this rank's resident memory in the block."""
    import ctypes

    from hpcshard.device.host import HOST

    def status(field: str) -> int:
        return 1024 * int(Path("/proc/self/status").read_text().split(field)[1].split()[0])

    HOST._spare.clear()  # so that buffers kept from earlier calls count again
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, growth = status("VmRSS:"), []
    yield growth
    growth.append(status("VmHWM:") - before)

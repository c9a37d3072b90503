"""On a GPU: local work beside a device copy, reshards beside mpi4py, and an asynchronous save."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import hpcshard as hs
from hpcshard.device.selection import current_devices, device_named, worker_for
from hpcshard.layout.dtypes import DTYPES
from hpcshard.plan.regions import BoxOp, BoxOps, Reduction, Region, whole
from hpcshard.runtime.job import current_job

from .bare_ipc import bare_ipc
from .checkpoints import scratch
from .harness import MESH, OURS, PLACEMENTS, RANK, SIZE, WORLD, Row, race, rows, verify
from .resharding import CALLS

COPY, DOWNLOAD = "a device copy", "a download to pinned memory"
AWARE, STAGED, BARE = "CUDA-aware mpi4py", "get, mpi4py, set", "bare CUDA IPC"


def gpu(side: int = 16384, rounds: int = 11) -> Iterator[Row]:
    """Square float32 arrays, by default of 1 GiB. Every turn includes a synchronisation."""
    side = -(-side // (4 * SIZE)) * 4 * SIZE
    yield from _local_work(side * side, rounds)
    for before, after in CALLS:
        yield from _reshard(side, before, after, rounds)
    yield from _async_save(side, max(rounds // 3, 1))


def _timed(contenders: dict[str, Callable[[], object]], rounds: int, calls: int = 1) -> Any:
    stream = device_named("cuda").xp.cuda.get_current_stream()

    def to_the_end(run: Callable[[], object]) -> None:
        for _ in range(calls):
            run()
        stream.synchronize()

    turns = {name: functools.partial(to_the_end, run) for name, run in contenders.items()}
    return {name: seconds / calls for name, seconds in race(turns, rounds).items()}


def _local_work(nbytes: int, rounds: int) -> Iterator[Row]:
    """Rank 0 alone, since ranks may share a card. The copy reads and writes as many bytes."""
    device, alone = device_named("cuda"), RANK == 0
    for name, terms in ("float32", 1), ("uint8", 1), ("float32", 2), ("bfloat16", 2):
        dtype = DTYPES[name]
        shape = 16, nbytes // 16 // dtype.itemsize
        ones = hs.fromfunction(lambda i, j: 1 + 0 * i, MESH, [], (16, 2 * shape[1])).astype(name)
        out = hs.zeros(shape, MESH, [], dtype=name)
        halves = [Region(1, (0, k * shape[1]), shape) for k in range(terms)]
        op = BoxOp(whole(0, shape), halves, Reduction("sum", dtype, terms) if terms > 1 else None)
        work, arrays = BoxOps([op]), [out.local, ones.local]
        ours = functools.partial(worker_for(arrays).do, work, arrays)
        ours()
        verify(OURS, out.to("cpu").local, np.full(shape, terms, dtype))
        pair = [device.empty((nbytes * (terms + 1) // 2,), DTYPES["uint8"]) for _ in range(2)]
        copy = functools.partial(pair[0].data.copy_from_device_async, pair[1].data, pair[0].size)
        seconds = _timed({OURS: ours if alone else int, COPY: copy if alone else int}, rounds, 20)
        what = "pack" if terms == 1 else "sum two terms of"
        yield from rows(f"{what} {nbytes >> 20} MiB of {name}", seconds)


def _reshard(side: int, before: str, after: str, rounds: int) -> Iterator[Row]:
    def numbered(placement: str, factor: int = 1) -> hs.DistTensor:
        place = PLACEMENTS["R" if placement == "P" else placement]
        x = hs.fromfunction(lambda i, j: (7 * i + j) % 251 * factor, MESH, [place], (side, side))
        local = x.astype("float32").local
        return hs.dtensor_from_local(local, MESH, [PLACEMENTS[placement]], shape=x.shape)

    x, out, expected = numbered(before), numbered(after), numbered(after, SIZE ** (before == "P"))
    plan, aware = hs.plan_reshard(x.layout, out.layout, x.dtype), current_devices().aware
    with hs.trace() as calls:
        hs.reshard(x, plan, out=out)
    contenders = {
        OURS: lambda: hs.reshard(x, plan, out=out),
        AWARE if aware else STAGED: _by_hand(before, after, x.local, out.local, aware),
    }
    with contextlib.ExitStack() as stack:
        if not aware and calls[0].transport == "shared" and current_job().nodes is None:
            contenders[BARE] = stack.enter_context(bare_ipc(before, after, x.local, out.local))
        for name, run in contenders.items():
            out.local.fill(-1)
            run()
            verify(name, (out.local == expected.local).all().get(), np.array(True))
        # MPI reduces on the host, which takes seconds.
        seconds = _timed(contenders, max(rounds // 3, 1) if before == "P" else rounds)
    yield from rows(f"{side} x {side}, {before} to {after}, {calls[0].transport}", seconds)


def _by_hand(before: str, after: str, x: Any, out: Any, aware: bool) -> Callable[[], None]:
    """Pack with CuPy, and make one MPI call."""
    import cupy
    import cupyx

    source = cupy.empty((SIZE, len(x), len(x)), x.dtype) if after == "S1" else x
    call = getattr(WORLD, CALLS[before, after].replace("Alltoallw", "Alltoall"))
    pinned = None if aware else [cupyx.empty_pinned(a.shape, a.dtype) for a in (source, out)]

    def run() -> None:
        if after == "S1":
            cupy.copyto(source, x.reshape(len(x), SIZE, -1).transpose(1, 0, 2))
        if pinned is None:
            cupy.cuda.get_current_stream().synchronize()
            call(source, out)
        else:
            call(source.get(out=pinned[0]), pinned[1])
            out.set(pinned[1])

    return run


def _async_save(side: int, rounds: int) -> Iterator[Row]:
    """Twice the array on all ranks together. The warm-up round pins the memory."""
    import cupyx

    x = hs.random((2 * side, side), MESH, [hs.Shard(0)], seed=0)
    pinned, tasks = cupyx.empty_pinned(x.local.shape, x.dtype), [hs.Task()]
    with scratch() as folder:
        contenders = {
            OURS: lambda: tasks.append(hs.save(folder / "x.h5", [x], async_op=True)),
            DOWNLOAD: lambda: x.local.get(out=pinned),
        }
        seconds = race(contenders, rounds, prepare=lambda: tasks[-1].wait())
        tasks[-1].wait()
        verify(OURS, hs.load(folder / "x.h5", device="cpu")[0].local, pinned)
    case = f"async save of {math.prod(x.shape) * 4 >> 20} MiB, until it returns"
    yield from rows(case, seconds)

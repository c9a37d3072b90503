"""The four basic reshards, beside the one mpi4py call for each, mpi4py-fft and DTensor."""

import contextlib
import math
from collections.abc import Callable, Iterator

import numpy as np
from mpi4py import MPI

import hpcshard as hs

from . import peers
from .harness import (
    MESH,
    OURS,
    PLACEMENTS,
    RANK,
    SIZE,
    SIZES,
    WORLD,
    Row,
    pattern,
    race,
    rewriting,
    rows,
    verify,
)

CALLS = {
    ("S0", "S1"): "Alltoallw",
    ("S0", "R"): "Allgather",
    ("P", "S0"): "Reduce_scatter_block",
    ("P", "R"): "Allreduce",
}
COPY, FFT, DTENSOR = "a copy of the shard", "mpi4py-fft", "DTensor"


class Case:
    """One reshard, and the ways to do it."""

    def __init__(self, shape: tuple[int, ...], before: str, after: str) -> None:
        self.shape, self.before, self.after = shape, before, after
        self.name, self.call = (
            f"{' x '.join(map(str, shape))}, {before} to {after}",
            CALLS[before, after],
        )
        self.x, self.out = pattern(shape, before), pattern(shape, after)
        self.expected = self.out.local * (SIZE if before == "P" else 1)

    def prepared(self, rounds: int = 41, calls: int = 1, floors: bool = False) -> dict[str, float]:
        """Race the ways that reuse their output."""
        x, out = self.x, self.out
        plan = hs.plan_reshard(x.layout, out.layout, x.dtype)
        with self.mpi_call() as call:
            contenders = {OURS: lambda: hs.reshard(x, plan, out=out), self.call: call}
            if floors and self.after == "S1" and peers.installed("mpi4py_fft"):
                contenders[FFT] = self._fft_transfer()
            for name, run in contenders.items():
                out.local[...] = -1
                run()
                verify(name, out.local, self.expected)
            if floors and self.after == "S1":
                contenders[COPY] = lambda: np.copyto(out.local.reshape(-1), x.local.reshape(-1))
            return race(contenders, rounds, calls, rewriting(x.local))

    def plain(self, rounds: int = 11, calls: int = 1) -> dict[str, float]:
        """Race the ways that make a new tensor."""
        placements = [PLACEMENTS[self.after]]
        contenders = {OURS: lambda: hs.reshard(self.x, MESH, placements).local}
        if peers.torch_mesh() is not None:
            theirs, target = (
                peers.dtensor(self.x.local, self.before),
                [peers.torch_placement(self.after)],
            )
            contenders[DTENSOR] = lambda: theirs.redistribute(placements=target).to_local()
        for name, run in contenders.items():
            verify(name, run(), self.expected)
        return race(contenders, rounds, calls)

    @contextlib.contextmanager
    def mpi_call(self) -> Iterator[Callable[[], None]]:
        """Give the one mpi4py call that does the same."""
        source, target = self.x.local, self.out.local
        if self.call != "Alltoallw":
            method = getattr(WORLD, self.call)
            yield lambda: method(source, target)
            return
        tile = [n // SIZE if axis < 2 else n for axis, n in enumerate(self.shape)]

        def tiles(array: np.ndarray, axis: int) -> list[MPI.Datatype]:
            corners = [[k * n * (a == axis) for a, n in enumerate(tile)] for k in range(SIZE)]
            return [MPI.FLOAT.Create_subarray(array.shape, tile, at).Commit() for at in corners]

        send = [source, [1] * SIZE, [0] * SIZE, tiles(source, 1)]
        receive = [target, [1] * SIZE, [0] * SIZE, tiles(target, 0)]
        yield lambda: WORLD.Alltoallw(send, receive)
        for datatype in send[3] + receive[3]:
            datatype.Free()

    def _fft_transfer(self) -> Callable[[], None]:
        from mpi4py_fft.pencil import Pencil, Subcomm

        pencil = Pencil(Subcomm(WORLD, [0, 1]), self.shape, axis=1)
        transfer = pencil.transfer(pencil.pencil(0), np.float32)
        return lambda: transfer.forward(self.x.local, self.out.local)


def reshards() -> Iterator[Row]:
    """Square float32 arrays of 256 B to 64 MiB, rounded up so that the peers' even splits fit."""
    for side, rounds, calls in SIZES:
        for before, after in CALLS:
            case = Case((-(-side // SIZE) * SIZE,) * 2, before, after)
            yield from rows(case.name, case.prepared(rounds, calls, floors=side == 4096))


def dtensor() -> Iterator[Row]:
    """The same without a plan or ``out``, beside torch's DTensor."""
    for side, calls in (64, 50), (4096, 1):
        for before, after in CALLS:
            case = Case((-(-side // SIZE) * SIZE,) * 2, before, after)
            yield from rows(f"{case.name}, a new tensor", case.plain(calls=calls))


def sweep() -> Iterator[Row]:
    """Square arrays from 256 B to 256 MiB, and transposes whose rows are short."""
    shapes = [(-(-(8 << k) // SIZE) * SIZE,) * 2 for k in range(11 if SIZE <= 2 else 9)]
    cases = [(shape, *pair) for pair in CALLS for shape in shapes]
    cases += [
        ((65536, 4 * SIZE, 4), "S0", "S1"),
        ((1 << 20, SIZE, 2), "S0", "S1"),
        ((128 * SIZE, 128 * SIZE, 3), "S0", "S1"),
    ]
    for shape, before, after in cases:
        case, nbytes = Case(shape, before, after), 4 * math.prod(shape)
        calls = 1 if nbytes > 1 << 16 else 100 if SIZE <= 2 else 3
        yield from rows(case.name, case.prepared(7 if nbytes > 1 << 24 else 31, calls))


def across_meshes() -> Iterator[Row]:
    """A pipeline's hand-over from one half of the ranks to the other, beside Send and Recv."""
    half = SIZE // 2
    for side in (64, 512, 4096) if half else ():
        first, second = (
            hs.Layout((side, side), MESH[k * half : (k + 1) * half], [hs.Shard(0)]) for k in (0, 1)
        )
        x = hs.random(first.shape, first.mesh, first.placements, seed=0, device="cpu")
        out = hs.random(first.shape, second.mesh, first.placements, seed=0, device="cpu")
        expected = None if out.local is None else out.local.copy()

        def by_hand(x: hs.DistTensor = x, out: hs.DistTensor = out) -> None:
            if x.local is not None:
                WORLD.Send(x.local, RANK + half)
            elif out.local is not None:
                WORLD.Recv(out.local, RANK - half)

        plan = hs.plan_reshard(first, second, "float32")
        contenders = {
            OURS: lambda x=x, plan=plan, out=out: hs.reshard(x, plan, out=out),
            "Send and Recv": by_hand,
        }
        for name, run in contenders.items():
            out *= 0
            run()
            if expected is not None:
                verify(name, out.local, expected)
        yield from rows(
            f"{side} x {side}, to the next stage",
            race(contenders, calls=4096 // side),
        )

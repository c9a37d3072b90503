"""Many small all_reduces in one Program, and halo exchange, beside hand-written mpi4py."""

from collections.abc import Iterator

import numpy as np
from mpi4py import MPI

import hpcshard as hs

from .harness import MESH, OURS, RANK, SIZE, WORLD, Row, pattern, race, rows, verify


def program() -> Iterator[Row]:
    """1,000 separate arrays of 1 KiB, reduced in place."""
    recorded, feeds = hs.Program(), {f"g{k}": np.empty(256, np.float32) for k in range(1000)}
    for name in feeds:
        hs.all_reduce(recorded.input(name, 256, "float32"))
    arrays = list(feeds.values())

    def reset() -> None:
        for k, array in enumerate(arrays):
            array.fill(k)

    def by_hand() -> None:
        for array in arrays:
            WORLD.Allreduce(MPI.IN_PLACE, array)

    contenders = {OURS: lambda: recorded.run(feeds), "1,000 Allreduce calls": by_hand}
    for name, run in contenders.items():
        reset()
        run()
        verify(name, arrays, SIZE * np.arange(1000).repeat(256))
    yield from rows(
        "Program of 1,000 all_reduces of 1 KiB",
        race(contenders, 41, prepare=reset),
    )


def halo() -> Iterator[Row]:
    """A periodic halo of width 1 around slabs of a float64 field, in place."""
    yield from _halo((16 * SIZE, 16, 16), "a 16^3 block", 100)
    yield from _halo((256, 256, 256), "256^3", 5)


def _halo(shape: tuple[int, ...], field_name: str, calls: int) -> Iterator[Row]:
    field = pattern(shape, "S0", "float64")
    padded = np.zeros([n + 2 for n in field.local.shape])
    x = hs.dtensor_from_local(padded[1:-1, 1:-1, 1:-1], MESH, field.placements, shape=shape)
    up, down = (RANK + 1) % SIZE, (RANK - 1) % SIZE

    def by_hand() -> None:
        # Wrap the two local axes first, so that whole planes can be sent without packing.
        padded[1:-1, 1:-1, 0], padded[1:-1, 1:-1, -1] = (
            padded[1:-1, 1:-1, -2],
            padded[1:-1, 1:-1, 1],
        )
        padded[1:-1, 0], padded[1:-1, -1] = padded[1:-1, -2], padded[1:-1, 1]
        WORLD.Sendrecv(padded[-2], up, recvbuf=padded[0], source=down)
        WORLD.Sendrecv(padded[1], down, recvbuf=padded[-1], source=up)

    whole = np.pad(pattern(shape, "R", "float64").local, 1, "wrap")
    contenders = {OURS: lambda: hs.exchange_halo(x, 1, out=padded), "Sendrecv by hand": by_hand}
    for name, run in contenders.items():
        padded[...] = -1
        x.local[...] = field.local
        run()
        verify(name, padded, whole[x.box[0].start : x.box[0].stop + 2])
    yield from rows(f"halo of width 1 around {field_name}", race(contenders, 41, calls))

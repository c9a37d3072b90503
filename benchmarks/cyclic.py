"""Block-cyclic matrices: planning, small blocks, and a change of blocks beside ScaLAPACK."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np
from mpi4py import MPI

import hpcshard as hs
from hpcshard.plan.cyclic.runs import common_runs
from hpcshard.plan.description import schedule_for

from . import scalapack
from .harness import OURS, SIZE, Row, race, rows, verify

_ALLOWED_PLANNING = 0.05  # seconds


def block_cyclic(side: int = 4096, rounds: int = 11) -> Iterator[Row]:
    """Reshards of float64 into given arrays, whose pieces are in C order and in Fortran order."""
    yield from _planning(4 * side, rounds)
    for shape in dict.fromkeys([tuple(sorted(MPI.Compute_dims(SIZE, 2))), (SIZE, 1)]):
        mesh = hs.ProcessMesh(np.arange(SIZE).reshape(shape))
        for order in "CF":
            case = f"{side}^2 on {shape[0]}x{shape[1]}, {order} order"
            yield from _small_blocks(case, (side, side), mesh, order, rounds)
            if scalapack.installed():
                yield from _beside_scalapack(case, (side, side), mesh, order, rounds)


def _planning(side: int, rounds: int) -> Iterator[Row]:
    """Time all of one rank's planning, from the layouts to its rounds, with nothing cached."""

    def plan(grid: int, *blocks: int) -> None:
        mesh = hs.ProcessMesh(np.arange(grid * grid).reshape(grid, grid))
        layouts = [hs.Layout((side, side), mesh, _square(block)) for block in blocks]
        schedule_for(hs.plan_reshard(*layouts, "float64"), 0)

    for grid, old in itertools.product((2, 32), (32, 4)):
        planning = {OURS: functools.partial(plan, grid, old, 64)}
        seconds = race(planning, rounds, prepare=common_runs.cache_clear)[OURS]
        case = f"plan {side}^2 on {grid}x{grid}, blocks {old} to 64"
        yield Row(case, "the time allowed", seconds, _ALLOWED_PLANNING)


def _small_blocks(
    case: str, shape: tuple[int, int], mesh: hs.ProcessMesh, order: str, rounds: int
) -> Iterator[Row]:
    """Double the size of the blocks, which moves half of the values whatever it is."""
    pairs = {
        name: (_numbered(shape, mesh, block, order), scalapack.empty(shape, mesh, 2 * block, order))
        for name, block in ((OURS, 4), ("blocks 64 to 128", 64))
    }
    moves = {name: functools.partial(_reshard, *pair) for name, pair in pairs.items()}
    seconds = race(moves, rounds)
    for name, (_, out) in pairs.items():
        verify(name, out.local, _numbered(shape, mesh, out.placements[0].block, "C").local)
    yield from rows(f"{case}, blocks 4 to 8", seconds)


def _beside_scalapack(
    case: str, shape: tuple[int, int], mesh: hs.ProcessMesh, order: str, rounds: int
) -> Iterator[Row]:
    context = scalapack.context_of(mesh)
    ours = _numbered(shape, mesh, 32, order), scalapack.empty(shape, mesh, 64, order)
    theirs = _numbered(shape, mesh, 32, "F"), scalapack.empty(shape, mesh, 64)
    matrices = [argument for x in theirs for argument in scalapack.matrix(x, context)]
    contenders = {
        OURS: functools.partial(_reshard, *ours),
        "pdgemr2d": functools.partial(scalapack.call, "pdgemr2d", *shape, *matrices, context),
    }
    seconds = race(contenders, rounds)
    verify("reshard", ours[1].local, theirs[1].local)
    scalapack.call("blacs_gridexit", context)
    yield from rows(f"{case}, blocks 32 to 64", seconds)


def _square(block: int) -> list[hs.Shard]:
    return [hs.Shard(0, block=block), hs.Shard(1, block=block)]


def _numbered(
    shape: tuple[int, int], mesh: hs.ProcessMesh, block: int, order: str
) -> hs.DistTensor:
    x = scalapack.empty(shape, mesh, block, order)
    x.local[...] = hs.fromfunction(
        lambda i, j: shape[1] * i + j, mesh, x.placements, shape, device="cpu"
    ).local
    return x


def _reshard(x: hs.DistTensor, out: hs.DistTensor) -> None:
    hs.reshard(x, out.layout, out=out)

"""The least that a reshard through CUDA IPC can do: one wait and one barrier a round.

It takes square arrays with even shards on one node, checks nothing, and blocks.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from hpcshard.device.selection import device_named, worker_for
from hpcshard.plan.regions import BoxOp, BoxOps, Reduction, whole

from .harness import RANK, SIZE, WORLD

BUFFER_BYTES = 256 << 20
PEERS = [peer for peer in range(SIZE) if peer != RANK]


@contextlib.contextmanager
def bare_ipc(before: str, after: str, x: Any, out: Any) -> Iterator[Callable[[], None]]:
    """Give a function that reshards the local array ``x`` into ``out``."""
    from hpcshard.device.ipc import SharedBlocks

    gpu = device_named("cuda")
    blocks, stream = SharedBlocks(gpu, BUFFER_BYTES), gpu.xp.cuda.get_current_stream()
    for peer, handle in enumerate(WORLD.allgather(blocks.handle)):
        if peer != RANK:
            blocks.open(peer, handle, BUFFER_BYTES)
    buffers = {**blocks.peers, RANK: blocks.own}
    rounds: list[tuple[Callable[[], None], Callable[[], None]]] = []
    for parts, targets in _stages(before, after, x, out):
        height, width = parts[0].shape
        most = BUFFER_BYTES // 2 // (4 * width * max(len(parts) - 1, 1))
        for start in range(0, height, most):
            halves = {r: box.reshape(2, -1)[len(rounds) % 2] for r, box in buffers.items()}
            rows = np.s_[start : start + most]
            rounds.append(_round([p[rows] for p in parts], [t[rows] for t in targets], halves))

    def run() -> None:
        for pack, pull in [*rounds, (int, int)]:
            pack()
            stream.synchronize()
            WORLD.Barrier()
            pull()

    yield run
    blocks.close_peers()
    WORLD.Barrier()
    blocks.free()


def _stages(before: str, after: str, x: Any, out: Any) -> list[tuple[list[Any], list[Any]]]:
    """List what goes to each rank, or to all; and where each rank's part goes, or their sum."""

    def split(array: Any, axis: int) -> list[Any]:
        length = array.shape[axis] // SIZE
        return [
            array[(slice(None),) * axis + (np.s_[k * length : (k + 1) * length],)]
            for k in range(SIZE)
        ]

    if before == "S0":
        return [(split(x, 1) if after == "S1" else [x], split(out, 0))]
    if after == "S0":
        return [(split(x, 0), [out])]
    own = split(out, 0)[RANK]
    return [(split(x, 0), [own]), ([own], split(out, 0))]


def _round(parts: list[Any], targets: list[Any], halves: dict[int, Any]) -> Any:
    """Return the packing and the reading of one round."""
    slots, own = max(len(parts) - 1, 1), parts[RANK % len(parts)]

    def slot(owner: int, reader: int) -> Any:
        values = halves[owner].view(np.float32)[: slots * own.size].reshape(slots, *own.shape)
        return values[(reader - owner - 1) % SIZE % slots]

    packs = [[slot(RANK, peer), parts[peer % len(parts)]] for peer in PEERS[:slots]]
    terms = [own if owner == RANK else slot(owner, RANK) for owner in range(SIZE)]
    pulls = [[*targets, *terms]] if len(targets) == 1 else zip(targets, terms, strict=True)
    return _launcher(packs), _launcher(list(pulls))


def _launcher(boxes: list[list[Any]]) -> Callable[[], None]:
    """Each box is a target and its terms."""
    work, arrays = BoxOps(), []
    for views in boxes:
        target, *terms = (whole(len(arrays) + k, views[0].shape) for k in range(len(views)))
        adding = Reduction("sum", views[0].dtype, len(terms))
        work.append(BoxOp(target, terms, adding if terms[1:] else None))
        arrays += views
    worker = worker_for(arrays)
    return lambda: worker.do(work, arrays)

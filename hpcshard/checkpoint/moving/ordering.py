"""The order of the moves between arrays and blocks, which is to keep all ranks at work."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from ...layout.mesh import ProcessMesh
from .block_moves import BlockMoves, Part, joined_moves


def ordered_moves(parts: Iterable[Part], *, outward: bool) -> Iterator[BlockMoves]:
    """Do `joined_moves` for each mesh. Meshes with no rank in common move at the same time.

    So pipeline stages, and the holders of different experts, do not wait for each other's turns.
    Arrays are read size by size: the ranks then get equal blocks, and many batches share a plan.
    """
    by_mesh: dict[ProcessMesh, list[Part]] = defaultdict(list)
    for part in (
        parts if outward else sorted(parts, key=lambda part: (part.nbytes, part.layout.shape))
    ):
        by_mesh[part.layout.mesh].append(part)
    waiting = {
        mesh: (set(mesh.process_ids), joined_moves(some, outward=outward))
        for mesh, some in by_mesh.items()
    }
    while waiting:
        batch, busy = BlockMoves(), set[int]()
        for mesh, (ranks, moves) in list(waiting.items()):
            if not busy.isdisjoint(ranks):
                continue
            if (joined := next(moves, None)) is None:
                del waiting[mesh]
            else:
                batch += joined
                busy |= ranks
        if batch:
            yield batch

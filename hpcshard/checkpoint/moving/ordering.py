"""The order of the moves between arrays and blocks, which is to keep all ranks at work."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from ...layout.mesh import ProcessMesh
from ...storage.contents import BLOCK_BYTES
from .block_moves import BlockMoves, Part, joined_moves


def ordered_moves(parts: Iterable[Part], *, outward: bool) -> Iterator[BlockMoves]:
    """Do `joined_moves` for each mesh. Meshes with no rank in common move at the same time.

    So pipeline stages, and the holders of different experts, do not wait for each other's turns.
    """
    by_mesh: dict[ProcessMesh, list[Part]] = defaultdict(list)
    for part in parts if outward else sorted(parts, key=_size_if_large):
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


def _size_if_large(part: Part) -> int:
    """Large arrays are read size by size: the ranks get equal blocks, and batches share a plan."""
    return part.entry.nbytes if part.entry.nbytes > BLOCK_BYTES // 4 else 0

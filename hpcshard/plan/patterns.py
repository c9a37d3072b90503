"""Reshards as collectives: all-to-all, all-gather and broadcast along dimensions of a mesh.

The routes of `routes` choose their own senders and trees. These keep each transfer within a
sub-mesh and take as few stages as can be, which is what MPI's collectives and GPUs want.
"""

import math
from dataclasses import replace

import numpy as np

from ..layout.dtypes import DType
from ..layout.layout import Ints, Layout, cycles_of, grid_of
from ..layout.mesh import ProcessMesh
from ..layout.placements import Partial, Replicate
from .moves import Move
from .routes import first_parts, kept_partials, reduction_of
from .stages import ALL_GATHER, ALL_TO_ALL, BROADCAST, MANY_TERMS, Pattern, Route
from .tables import INPUT, OUTPUT, Table, table_of


def route_with_patterns(
    src: Layout, dst: Layout, dtype: DType, nodes: Ints | None, general: Route
) -> Route | None:
    """Plan what ``general`` does as collectives. None where they cannot do it, or not as well."""
    kept = kept_partials(src, dst)
    new_partial = any(
        isinstance(p, Partial) and k not in kept for k, p in enumerate(dst.placements)
    )
    # A tree's few steps and its order of terms have to stay. A chain adds the terms in their order.
    has_tree = general.scratch and not any(getattr(s, "first_term", None) for s in general.stages)
    if not general.stages or new_partial or has_tree or cycles_of(src) != cycles_of(dst):
        return None
    if src.mesh == dst.mesh:
        return _within_a_mesh(src, dst, dtype, nodes, general)
    if src.mesh.size == 1 and (root := src.mesh.process_ids[0]) in dst.mesh:
        return _from_one_rank(src, dst, dtype, root)
    if dst.mesh.size == 1 and dst.mesh.process_ids[0] in src.mesh and not _replicated(src):
        only, *others = general.stages
        assert isinstance(only, Move)
        if not others:  # or else it is a chain of nodes
            return Route([replace(only, pattern=over_all(ALL_TO_ALL, src.mesh))])
    return None


def over_all(kind: str, mesh: ProcessMesh, root: int | None = None) -> Pattern | None:
    """Return the pattern of a collective among all ranks of a mesh, unless there is just one."""
    dims = tuple(dim for dim, size in enumerate(mesh.shape) if size > 1)
    return Pattern(kind, mesh, dims, root) if dims else None


def _from_one_rank(src: Layout, dst: Layout, dtype: DType, root: int) -> Route | None:
    cells = table_of(dst, OUTPUT).filled()
    if cells.replicas == dst.mesh.size:
        pattern = over_all(BROADCAST, dst.mesh, root)
    elif cells.replicas == 1:
        pattern = over_all(ALL_TO_ALL, dst.mesh)
    else:
        return None
    held = table_of(src, INPUT).filled()
    move = Move(held, cells.per_replica(), dtype, copies=cells.replicas, pattern=pattern)
    return Route([move]) if pattern else None


def _within_a_mesh(
    src: Layout, dst: Layout, dtype: DType, nodes: Ints | None, general: Route
) -> Route | None:
    mesh, kept, copied = src.mesh, kept_partials(src, dst), _replicated(src)
    still = {*kept, *copied, *_same_splits(src, dst)}
    dims = tuple(dim for dim, size in enumerate(mesh.shape) if size > 1 and dim not in still)
    if not dims:
        return None
    held = _confined(table_of(src, INPUT, [*kept, *copied]), mesh, dims)
    twins = tuple(dim for dim in copied if dim in _replicated(dst))
    cells = _confined(table_of(dst, OUTPUT, [*kept, *twins]), mesh, dims)
    reduction = reduction_of(src, held, dtype)
    if (
        reduction and reduction.terms > MANY_TERMS and copied
    ):  # other owners, so another order of terms
        return None

    gathered = tuple(dim for dim in dims if dim in _replicated(dst))
    gather = Pattern(ALL_GATHER, mesh, gathered, replicated=twins)
    exchange = Pattern(ALL_TO_ALL, mesh, dims, replicated=twins)
    wanted, copies = cells.per_replica(), cells.replicas
    if reduction is None or not gathered or len(general.stages) == 1:
        pattern = gather if gathered == dims else exchange
        return Route([Move(held, wanted, dtype, reduction, copies, pattern=pattern)])
    parts = first_parts(held, cells, dtype, nodes)
    return Route(
        [
            Move(held, parts, dtype, reduction, pattern=exchange),
            Move(parts, wanted, dtype, copies=copies, had=[parts], pattern=gather),
        ]
    )


def _replicated(layout: Layout) -> list[int]:
    pairs = enumerate(zip(layout.placements, layout.mesh.shape, strict=True))
    return [dim for dim, (placement, size) in pairs if placement == Replicate() and size > 1]


def _same_splits(src: Layout, dst: Layout) -> list[int]:
    """List the mesh dimensions that cut an axis in the same places before and after."""
    sizes, same = src.mesh.shape, []
    for before, after in zip(grid_of(src), grid_of(dst), strict=True):
        cuts = [_cuts(sizes, *grid) for grid in (before, after)]
        for (old_dim, old_edges), (new_dim, new_edges) in zip(*cuts, strict=False):
            if old_dim != new_dim or not np.array_equal(old_edges, new_edges):
                break
            same.append(old_dim)
    return same


def _cuts(sizes: list[int], splitters: list[int], edges: Ints) -> list[tuple[int, Ints]]:
    """Pair the dimensions that split an axis, outermost first, with the edges made so far."""
    return [
        (dim, edges[:, :: math.prod(sizes[inner] for inner in splitters[depth + 1 :])])
        for depth, dim in enumerate(splitters)
        if sizes[dim] > 1
    ]


def _confined(table: Table, mesh: ProcessMesh, dims: tuple[int, ...]) -> Table:
    """Let rows meet only within a sub-mesh along ``dims``, which is known by its lowest rank."""
    lowest = np.empty(mesh.mesh.max() + 1, np.int64)
    lowest[mesh.mesh] = mesh.mesh.min(axis=dims, keepdims=True)
    return replace(table, kept=lowest[table.ranks[:, 0, 0]]).filled()

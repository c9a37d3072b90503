"""Finding the layout that fits the pieces which ranks already hold."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .cuts import cut_axis
from .layout import Ints, Layout, Placements, check_axes, splitters_of
from .mesh import ProcessMesh
from .placements import Shard


def layout_from_pieces(
    shapes: Mapping[int, Sequence[int]], mesh: ProcessMesh, placements: Placements
) -> Layout:
    """Work out the global shape from each rank's local one. Uneven splits get ``sizes``.

    So do pieces that do not fit a ``unit``.

    >>> print(layout_from_pieces({0: [1], 1: [4], 2: [2]}, ProcessMesh([0, 1, 2]), [Shard(0)]))
    (7,) as [S(0, sizes=(1, 4, 2))] on (d0=3) of ranks 0-2
    """
    ranks = mesh.process_ids
    ndim = len(shapes[ranks[0]])
    fitted: list[Any] = list(check_axes(placements, tuple(shapes[ranks[0]])))
    pieces = np.array([shapes[rank] for rank in ranks], np.int64).reshape(*mesh.shape, ndim)
    shape = []
    for axis, dims in enumerate(splitters_of(fitted, ndim)):
        extents = _extents(pieces[..., axis], mesh, dims, axis)
        shape.append(int(extents.sum()))
        shards = [fitted[dim] for dim in dims]
        if any(map(_says_how, shards)) or _in_their_units(shards, extents):
            continue
        for depth, dim in enumerate(dims):
            fitted[dim] = Shard(axis, order=fitted[dim].order)
            sizes = extents.sum(axis=tuple(range(depth + 1, len(dims)))).reshape(
                -1, mesh.shape[dim]
            )
            if (np.diff(sizes) > 0).any() or (sizes[:, 0] > sizes[:, -1] + 1).any():
                fitted[dim] = Shard(axis, sizes=sizes.ravel(), order=fitted[dim].order)
    layout = Layout(shape, mesh, fitted)
    if any(isinstance(p, Shard) and _says_how(p) for p in placements):
        for rank in ranks:
            if (expected := layout.local_shape(rank)) != tuple(shapes[rank]):
                raise ValueError(
                    f"rank {rank} holds {expected} of {layout}, but passed {tuple(shapes[rank])}"
                )
    return layout


def _says_how(shard: Shard) -> bool:
    """Tell whether a shard prescribes its parts, so that the pieces have to fit them."""
    return bool(shard.sizes or shard.sections or shard.block or shard.extra)


def _in_their_units(shards: Sequence[Shard], extents: Ints) -> bool:
    """Tell whether the shards of an axis have units, which give its parts these lengths."""
    if not any(shard.unit for shard in shards):
        return False
    edges, _ = cut_axis(int(extents.sum()), shards, extents.shape)
    return np.array_equal(np.diff(edges[0]), extents.ravel())


def _extents(lengths: Ints, mesh: ProcessMesh, dims: list[int], axis: int) -> Ints:
    """Reduce every rank's length along an axis to the length of each part."""
    order = dims + [dim for dim in range(mesh.ndim) if dim not in dims]
    parts = [mesh.shape[dim] for dim in dims]
    lengths = lengths.transpose(order).reshape(*parts, -1)
    if len(odd := np.argwhere(lengths != lengths[..., :1])):
        ranks = mesh.mesh.transpose(order).reshape(*parts, -1)
        other = tuple(odd[0])
        first = (*other[:-1], 0)
        raise ValueError(
            f"ranks {ranks[first]} and {ranks[other]} hold the same range of axis {axis}, "
            f"but their pieces have lengths {lengths[first]} and {lengths[other]} there"
        )
    return lengths[..., 0]

"""The layouts through which a distributed FFT passes: pure functions."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...layout.layout import Layout
from ...layout.placements import Placement, Replicate, Shard

_IMBALANCE = 1.5  # how much larger a shard may get, for the sake of a reshard less


class Pencil(NamedTuple):
    """A layout, and the axes that are transformed in it because all ranks hold them whole."""

    before: Layout
    axes: tuple[int, ...]
    after: Layout
    """The same, but that a real transform shortens its axis."""


def pencils(layout: Layout, axes: Sequence[int], real: bool) -> list[Pencil]:
    """List the layouts in order; one reshard leads from each to the next.

    A ``real`` transform has to begin with the last of ``axes``. An axis that is whole and not
    transformed is whole in the last layout too. It is split on the way only if that saves a
    reshard, or if the shards would otherwise be out of balance.

    >>> from hpcshard import ProcessMesh
    >>> layout = Layout((64, 64, 64), ProcessMesh([[0, 1], [2, 3]]), [Shard(0), Shard(1)])
    >>> [(p.before.placements, p.axes) for p in pencils(layout, (0, 1, 2), real=True)]
    [([Shard(0), Shard(1)], (2,)), ([Shard(2), Shard(2)], (0, 1))]
    """
    others = (axis for axis in range(len(layout.shape)) if axis not in axes)
    kept = [axis for axis in others if _parts(layout, layout.placements, axis) == 1]
    routes = [_rejoined(list(_route(layout, axes, real, avoid)), kept) for avoid in (kept, ())]
    largest = [max(_largest_shard(p.after, p.after.placements) for p in route) for route in routes]
    balanced = (routes[k] for k, size in enumerate(largest) if size <= _IMBALANCE * min(largest))
    return min(balanced, key=len)


def _route(
    layout: Layout, axes: Sequence[int], real: bool, avoid: Sequence[int]
) -> Iterator[Pencil]:
    todo = list(axes)
    while True:
        whole = tuple(axis for axis in todo if _parts(layout, layout.placements, axis) == 1)
        if real and todo[-1] not in whole:
            whole = ()
        after = _halved(layout, whole[-1]) if real and whole else layout
        yield Pencil(layout, whole, after)
        todo, real = [axis for axis in todo if axis not in whole], real and not whole
        if not todo:
            return
        layout = _next_layout(after, todo, avoid)


def _rejoined(route: list[Pencil], kept: Sequence[int]) -> list[Pencil]:
    """Add a reshard that makes some axes whole again, if the route has split them."""
    last = route[-1].after
    if all(_parts(last, last.placements, axis) == 1 for axis in kept):
        return route
    layout = Layout(last.shape, last.mesh, _joined(last, kept, (), ()))
    return [*route, Pencil(layout, (), layout)]


def _next_layout(layout: Layout, todo: Sequence[int], avoid: Sequence[int]) -> Layout:
    """Make the last of some axes whole, and as many others as leave the shards in balance."""
    most = max(min(len(todo), len(layout.shape) - 1), 1)  # one axis has to take the splits
    choices = [_joined(layout, todo[-count:], todo, avoid) for count in range(most, 0, -1)]
    largest = [_largest_shard(layout, placements) for placements in choices]
    best = next(k for k, size in enumerate(largest) if size <= _IMBALANCE * largest[-1])
    return Layout(layout.shape, layout.mesh, choices[best])


def _joined(
    layout: Layout, axes: Sequence[int], todo: Sequence[int], avoid: Sequence[int]
) -> list[Placement]:
    """Move the splits of some axes to where they cut best. Without another axis, drop them.

    They go to an axis in ``avoid`` only if there is no other.
    """
    moving = [dim for dim, p in enumerate(layout.placements) if _splits(p, *axes)]
    placements = [Replicate() if k in moving else p for k, p in enumerate(layout.placements)]
    others = sorted(set(range(len(layout.shape))) - set(axes), key=lambda k: (k in todo, k))
    others = [axis for axis in others if axis not in avoid] or others
    for dim in sorted(moving, key=lambda dim: -layout.mesh.shape[dim]) if others else ():
        choices = [_evenly(placements, axis) for axis in others]
        for axis, choice in zip(others, choices, strict=True):
            choice[dim] = Shard(axis)
        placements = min(choices, key=lambda choice: _largest_shard(layout, choice))
    return placements


def _halved(layout: Layout, axis: int) -> Layout:
    shape = [n // 2 + 1 if k == axis else n for k, n in enumerate(layout.shape)]
    return Layout(shape, layout.mesh, _evenly(layout.placements, axis))


def _evenly(placements: Sequence[Placement], axis: int) -> list[Placement]:
    """Drop the options of an axis's splits, which may not fit its new length or its new splits."""
    return [Shard(axis) if _splits(p, axis) else p for p in placements]


def _largest_shard(layout: Layout, placements: Sequence[Placement]) -> int:
    return math.prod(-(-n // _parts(layout, placements, k)) for k, n in enumerate(layout.shape))


def _parts(layout: Layout, placements: Sequence[Placement], axis: int) -> int:
    sizes = zip(placements, layout.mesh.shape, strict=True)
    return math.prod(size for placement, size in sizes if _splits(placement, axis))


def _splits(placement: Placement, *axes: int) -> bool:
    return isinstance(placement, Shard) and placement.dim in axes

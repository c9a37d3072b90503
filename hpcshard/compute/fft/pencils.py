"""The layouts through which a distributed FFT passes: pure functions."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...layout.layout import Layout, pending_op, resized
from ...layout.placements import Placement, Replicate, Shard
from .axes import HALVED, Axis

_IMBALANCE = 1.5  # how much larger a shard may get, for the sake of a reshard less


class Pencil(NamedTuple):
    """A layout, and the axes that are transformed in it because all ranks hold them whole."""

    before: Layout
    axes: tuple[Axis, ...]
    after: Layout
    """The same, but that those axes have the length of their spectrum."""


def pencils(layout: Layout, axes: Sequence[Axis], wanted: Any = None) -> list[Pencil]:
    """List the layouts in order; one reshard leads from each to the next.

    The halved axis comes before the other periodic ones. The last layout has the placements that
    are ``wanted``. Without them, an axis that is whole and not transformed is whole there too. It
    is split on the way only if that saves a reshard, or keeps the shards in balance.

    All choices are made for the coarse grid, so that its plan has the same spectrum.
    """
    coarse = resized(layout, {axis.number: axis.modes for axis in axes})
    axes = sorted(axes, key=lambda axis: axis.kind == HALVED)
    last = None if wanted is None else _spectrum(coarse, axes, wanted)
    others = set(range(len(layout.shape))) - {axis.number for axis in axes}
    kept = [axis for axis in others if last is None and _is_whole(layout, axis)]
    routes = [_ended([*_route(coarse, axes, avoid, last)], kept, last) for avoid in (kept, ())]
    largest = [max(_largest_shard(p.after, p.after.placements) for p in route) for route in routes]
    balanced = (routes[k] for k, size in enumerate(largest) if size <= _IMBALANCE * min(largest))
    route, fine = min(balanced, key=len), {axis.number: axis.length for axis in axes}
    for k, pencil in enumerate(route):
        before = resized(pencil.before, fine) if k else layout
        fine = {n: length for n, length in fine.items() if all(a.number != n for a in pencil.axes)}
        after = resized(before, {a.number: a.coefficients(a.modes) for a in pencil.axes})
        route[k] = Pencil(before, pencil.axes, after if fine else pencil.after)
    return route


def _spectrum(coarse: Layout, axes: Sequence[Axis], wanted: Any) -> Layout:
    shape = resized(coarse, {axis.number: axis.coefficients(axis.modes) for axis in axes}).shape
    layout = wanted if isinstance(wanted, Layout) else Layout(shape, coarse.mesh, wanted)
    if (layout.shape, layout.mesh) != (shape, coarse.mesh) or pending_op(layout):
        raise ValueError(
            f"the spectrum has shape {shape} on {coarse.mesh}, and no Partial, but it is to be "
            f"{layout}"
        )
    return layout


def _route(
    layout: Layout, axes: Sequence[Axis], avoid: Sequence[int], last: Layout | None
) -> Iterator[Pencil]:
    todo = list(axes)
    while True:
        whole = [axis for axis in todo if _is_whole(layout, axis.number)]
        if todo[-1].kind == HALVED and todo[-1] not in whole:
            whole = [axis for axis in whole if not axis.is_periodic]
        after = layout
        if whole and (halved := whole[-1]).kind == HALVED:
            shape = resized(layout, {halved.number: halved.coefficients(halved.modes)}).shape
            after = Layout(shape, layout.mesh, _evenly(layout.placements, halved.number))
        yield Pencil(layout, tuple(whole), after)
        if not (todo := [axis for axis in todo if axis not in whole]):
            return
        if last is not None and all(_is_whole(last, axis.number) for axis in todo):
            layout = resized(last, dict(enumerate(after.shape)))
        else:
            layout = _next_layout(after, [axis.number for axis in todo], avoid)


def _ended(route: list[Pencil], kept: Sequence[int], last: Layout | None) -> list[Pencil]:
    """Add a reshard to the last layout, or one that makes some axes whole again, if need be."""
    reached = route[-1].after
    if last is None and not all(_is_whole(reached, axis) for axis in kept):
        last = Layout(reached.shape, reached.mesh, _joined(reached, kept, (), ()))
    return route if last is None or last == reached else [*route, Pencil(last, (), last)]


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


def _evenly(placements: Sequence[Placement], axis: int) -> list[Placement]:
    """Drop the options of an axis's splits, which may not fit its new length or its new splits."""
    return [Shard(axis) if _splits(p, axis) else p for p in placements]


def _largest_shard(layout: Layout, placements: Sequence[Placement]) -> int:
    return math.prod(-(-n // _parts(layout, placements, k)) for k, n in enumerate(layout.shape))


def _is_whole(layout: Layout, axis: int) -> bool:
    return _parts(layout, layout.placements, axis) == 1


def _parts(layout: Layout, placements: Sequence[Placement], axis: int) -> int:
    sizes = zip(placements, layout.mesh.shape, strict=True)
    return math.prod(size for placement, size in sizes if _splits(placement, axis))


def _splits(placement: Placement, *axes: int) -> bool:
    return isinstance(placement, Shard) and placement.dim in axes

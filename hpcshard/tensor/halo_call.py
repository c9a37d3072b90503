"""The halos of some fields, prepared for this rank: their request, and the checks of arrays."""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..device.arrays import as_array, fill, overlapping_pairs, same_view
from ..device.base import Array
from ..engine.request import Request
from ..engine.symbols import Symbol, new_symbol
from ..layout.dtypes import NAMES, DType, as_bits, check_op
from ..layout.layout import Layout, pending_op
from ..layout.placements import format_placements, resolved
from ..plan.halo.axes import Sides
from ..plan.halo.route import halo_route
from ..plan.halo.sums import sum_route
from ..plan.halo.walls import wall_route
from ..plan.stages import TensorRoute
from ..runtime.cache import cached
from ..runtime.group import group_among
from ..runtime.job import current_job
from .dist_tensor import home_of
from .handles import ranks_of_all
from .sides import describe_sides

Field = tuple[str, Layout, DType, Sides]
"""The first item is what follows "x" or "out" in a message: nothing, or a key in brackets."""


class Direction(NamedTuple):
    """One of the two calls, and what it names a field's two arrays."""

    name: str
    tensor: str
    padded: str
    written: int
    """0 for the tensor's part, and 1 for the padded array."""


EXCHANGE = Direction("exchange_halo", "x", "out", 1)
REDUCE = Direction("reduce_halo", "out", "padded", 0)


def on_other_ranks() -> ValueError:
    """Return the error for fields whose meshes have different ranks."""
    return ValueError("the fields of one exchange need the same ranks; make one for each mesh")


class _Halos:
    """Each field has two arrays: this rank's part of the tensor, and the padded array."""

    def __init__(self, direction: Direction, fields: Sequence[Field], corners: bool) -> None:
        self._direction, self._fields, rank = direction, fields, current_job().rank
        self.written = range(direction.written, 2 * len(fields), 2)
        members = ranks_of_all([layout for _, layout, *_ in fields])
        names = ", ".join(direction.tensor + key for key, *_ in fields)
        signature = {"operation": direction.name, "fields": names, "corners": str(corners)}
        routes: list[TensorRoute] = []
        self._shapes, self._interiors = [], []
        for number, (key, layout, dtype, sides) in enumerate(fields):
            if layout.mesh.size != len(members):
                raise on_other_ranks()
            _check_placements(layout, what := direction.tensor + key, direction)
            own = {"dtype": NAMES[dtype], "layout": str(layout)} | describe_sides(sides, dtype)
            signature |= {
                f"{name} of {what}" if key else name: value for name, value in own.items()
            }
            arguments, arrays = (layout, dtype, sides, corners), (2 * number, 2 * number + 1)
            if direction is REDUCE:
                check_op("sum", dtype)
                routes.append(TensorRoute(sum_route(*arguments), arrays[::-1]))
            else:
                halo, walls = halo_route(*arguments), wall_route(*arguments)
                routes += [TensorRoute(route, arrays) for route in (walls, halo) if route]
            axes = list(zip(layout.local_shape(rank) or (), sides, strict=True))
            self._shapes.append(tuple(low.width + n + high.width for n, (low, high) in axes))
            self._interiors.append([slice(low.width, low.width + n) for n, (low, _) in axes])
        self.call = Request(signature, group_among(members), routes)
        boundaries = {side.boundary for *_, sides in fields for pair in sides for side in pair}
        self._has_gaps = not corners or "none" in boundaries
        self._apart: dict[tuple[int, ...], list[weakref.ref[Array]]] = {}

    def operands(self, number: int, x: Any, given: Any) -> tuple[Array, Array]:
        """Return a field's two arrays; the second is the ``given`` one, or a new one."""
        shape, (_, _, dtype, _) = self._shapes[number], self._fields[number]
        if type(x) is Symbol or type(given) is Symbol:
            return x, self._recorded(number, x, given)
        if given is None:
            return x.local, home_of(x).empty(shape, dtype)
        what = self._name_of(2 * number + 1)
        padded, found = as_array(given, what, writable=self._direction is EXCHANGE)
        if padded.shape != shape or found not in (dtype, home_of(x).storage(dtype)):
            raise ValueError(f"{what} is {found} {padded.shape}, but must be {dtype} {shape}")
        if self._direction is REDUCE:
            as_array(x.local, self._name_of(2 * number), writable=True)
        return x.local, padded

    def cleared(self, arrays: list[Array]) -> list[Array]:
        """Guard new results: what the exchange leaves alone must not be stale memory."""
        for padded in arrays[1::2] if self._has_gaps else ():
            bits = as_bits(padded.dtype)
            fill(padded.view(bits), np.zeros((), bits)[()], bits)
        return arrays

    def kept_apart(self, arrays: list[Array]) -> list[Array]:
        """Guard given results. Arrays that have passed are not checked again while they live."""
        ids = tuple(map(id, arrays))
        if ids not in self._apart:
            for pair in overlapping_pairs(arrays):
                self._check_overlap(arrays, *sorted(pair))
            known = self._apart  # another array may get the id of one that is gone
            known[ids] = [weakref.ref(array, lambda _: known.pop(ids, None)) for array in arrays]
        return arrays

    def _name_of(self, array: int) -> str:
        what = self._direction.padded if array % 2 else self._direction.tensor
        return what + self._fields[array // 2][0]

    def _check_overlap(self, arrays: Sequence[Array], first: int, second: int) -> None:
        one, other = self._name_of(first), self._name_of(second)
        if first // 2 == second // 2:
            if not same_view(arrays[first], arrays[second][(*self._interiors[first // 2], ...)]):
                raise ValueError(f"{other} shares memory with {one}, but {one} is not its interior")
        elif first in self.written or second in self.written:
            raise ValueError(f"{other} shares memory with {one}; each field needs its own")

    def _recorded(self, number: int, x: Any, out: Any) -> Symbol:
        shape, (_, layout, dtype, _) = self._shapes[number], self._fields[number]
        tensor, padded = self._name_of(2 * number), self._name_of(2 * number + 1)
        if type(x) is not Symbol or not (out is None or type(out) is Symbol):
            raise TypeError(f"{tensor} and {padded} must both be a Program's values, or neither")
        if out is None:
            return replace(new_symbol(x.recording, layout, dtype), shape=shape, layout=None)
        if not out.admits(shape) or out.layout is not None or out.dtype != dtype:
            raise ValueError(f"{padded} is {out!r}, but must be {dtype} {shape}")
        return out


prepared_halos = cached(_Halos)


def _check_placements(layout: Layout, what: str, direction: Direction) -> None:
    placements = format_placements(layout.placements)
    op = pending_op(layout)
    if op and not (direction is REDUCE and op in ("sum", "avg")):  # which works term by term
        raise ValueError(
            f"a halo is made of values, but {what} is {placements}; "
            f"first call reshard({what}, {what}.mesh, {resolved(layout.placements)})"
        )
    if any(getattr(p, "sections", None) or getattr(p, "block", None) for p in layout.placements):
        raise ValueError(
            f"a halo surrounds one box, but {what} is {placements}, which gives a rank several; "
            "first reshard it to Shards without sections or block"
        )

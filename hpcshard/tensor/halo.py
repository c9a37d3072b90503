"""Halo exchange, for stencils."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..device.arrays import as_array, fill, overlapping_pairs, same_view
from ..device.base import Array
from ..device.torch_memory import tensors_by_owner
from ..engine.operation import Callers, Operation, submit
from ..engine.request import Request
from ..engine.symbols import Symbol, new_symbol
from ..layout.dtypes import NAMES, DType, as_bits
from ..layout.layout import Layout, pending_op
from ..layout.placements import format_placements, resolved
from ..plan.halo.axes import Sides
from ..plan.halo.route import halo_route
from ..plan.halo.walls import wall_route
from ..plan.stages import TensorRoute
from ..runtime.cache import CACHE, cached
from ..runtime.group import group_among
from ..runtime.job import current_job
from ..runtime.tasks import Task
from .dist_tensor import DistTensor, as_tensor, fields_of, home_of
from .handles import ranks_of_all
from .sides import check_fill, describe_sides, sides_of

_NAME = "exchange_halo"
_Field = tuple[str, Layout, DType, Sides]
"""The first item is what follows "x" or "out" in a message: nothing, or a key in brackets."""


def exchange_halo(
    x: DistTensor | Symbol | Mapping[Any, DistTensor | Symbol],
    width: Any,
    *,
    boundary: Any = "periodic",
    fill: Any = 0,
    corners: bool = True,
    out: Any = None,
    async_op: bool = False,
) -> Any:
    """Return this rank's part with ``width`` more elements on every side.

    Collective over the mesh; other ranks get None. The values are those of `numpy.pad`, applied to
    the whole array axis by axis. ``width``, ``boundary`` and ``fill`` are each one value, or have
    an entry for each axis, which may be a pair (low, high).

    Args:
        x: A tensor, or a dict of tensors on the same ranks, which share messages. ``out`` and the
            result are then dicts too, and ``width``, ``boundary`` and ``fill`` may be.
        width: It may exceed a neighbour's shard.
        boundary: What lies beyond the array's ends: "periodic" (the other end), "edge" (the last
            value again), "symmetric" (a mirror image), "reflect" (one without the last value),
            "constant" (``fill``) or "none" (the wall cells in ``out``). Under "none" each rank sets
            the wall cells beside its own part; those in its corners come from its neighbours.
        fill: A value other than 0 needs a "constant" boundary.
        corners: If False, only the faces are written, which takes fewer messages.
        out: The padded array to fill. If ``x.local`` is its interior, only the halo is written.
            Without it, what is not written is zero.
        async_op: Return a `Task` at once, whose ``wait()`` gives the result.
    """
    key = local = None
    if type(x) is DistTensor and out is not None and not (async_op or tensors_by_owner):
        local, layout, dtype, _ = fields_of(x)
        value = fill if type(fill) is int else (fill, repr(fill))  # 0.0 and -0.0 are equal
        try:
            again = CACHE.recent.get(key := (_NAME, layout, dtype, width, boundary, value, corners))
        except TypeError:
            key = again = None
        if again is not None and again((local, out)):
            return out
    if type(x) is not DistTensor and isinstance(x, Mapping):
        tensors = tuple(x.values())
        arguments = tensors, tuple(x), width, boundary, fill, corners, *_split(out)
        return submit(_NAME, _OF_THE_FIELDS, async_op, _several, *arguments)
    try:
        x = _as_field(x, "x")
    except ValueError as error:  # a DTensor whose part does not fit still names its ranks
        return Callers(ranks_of_all(x)).refuse(_NAME, error, async_op)
    if _is_elsewhere(x):
        return Task() if async_op else None
    args = x, width, boundary, fill, corners, out
    return submit(_NAME, _OF_THE_FIELDS, async_op, _one, *args, key=key, given=(local, out))


class _OfTheFields(Callers):
    """The ranks of a call's first argument, which are worked out only if the call fails."""

    def recover(self, name: str, error: Exception, async_op: bool, build: Any) -> Any:
        return Callers(ranks_of_all(build.args[0])).refuse(name, error, async_op)


_OF_THE_FIELDS = _OfTheFields([])


def _one(x: Any, width: Any, boundary: Any, fill: Any, corners: Any, out: Any) -> Operation:
    layout, dtype = x.layout, x.dtype
    field = "", layout, dtype, sides_of(layout.shape, dtype, width, boundary, fill)
    check_fill(fill, [field[3]])
    exchange = _exchange((field,), _as_flag(corners))
    arrays = exchange.operands(0, x, out)
    if out is None:
        return Operation(exchange.call, arrays, arrays[1], (1,), exchange.cleared)
    return Operation(exchange.call, arrays, out, (1,), exchange.kept_apart)


def _several(
    tensors: Sequence[Any],
    keys: Sequence[Any],
    width: Any,
    boundary: Any,
    fill: Any,
    corners: Any,
    out_keys: Any,
    outs: Any,
) -> Operation:
    given = {key: _as_field(x, f"x[{key!r}]") for key, x in zip(keys, tensors, strict=True)}
    if all(map(_is_elsewhere, given.values())):
        return Operation(None, (), dict.fromkeys(keys))
    if any(map(_is_elsewhere, given.values())):
        raise _on_other_ranks()
    if out_keys is None and outs is not None:
        raise TypeError(f"x is a dict, so out must be one too, not {type(outs).__name__}")
    out = None if outs is None else dict(zip(out_keys, outs, strict=True))
    options = {"width": width, "boundary": boundary, "fill": fill, "out": out}
    for what, value in options.items():
        if isinstance(value, Mapping) and value.keys() != given.keys():
            raise ValueError(f"{what} needs the keys of x, {list(keys)}, but has {list(value)}")

    order, fields = sorted(keys, key=repr), []
    for key in order:
        layout, dtype = given[key].layout, given[key].dtype
        own = [v[key] if isinstance(v, Mapping) else v for v in (width, boundary, fill)]
        fields.append((f"[{key!r}]", layout, dtype, sides_of(layout.shape, dtype, *own)))
        if isinstance(fill, Mapping):
            check_fill(fill[key], [fields[-1][3]])
    if not isinstance(fill, Mapping):
        check_fill(fill, [sides for *_, sides in fields])
    exchange = _exchange(tuple(fields), _as_flag(corners))
    arrays: list[Array] = []
    for number, key in enumerate(order):
        if out is not None and out[key] is None:
            raise TypeError(f"out[{key!r}] must be an array, not None")
        arrays += exchange.operands(number, given[key], None if out is None else out[key])
    results = out or dict(zip(order, arrays[1::2], strict=True))
    guard = exchange.cleared if out is None else exchange.kept_apart
    written = range(1, len(arrays), 2)
    return Operation(exchange.call, arrays, {key: results[key] for key in keys}, written, guard)


def _split(out: Any) -> tuple[Any, Any]:
    """Give a dict's keys and values as tuples, in which `submit` finds a Program's values."""
    return (tuple(out), tuple(out.values())) if isinstance(out, Mapping) else (None, out)


def _as_field(x: Any, what: str) -> Any:
    if type(x) is not Symbol:
        return as_tensor(x, what)
    if x.layout is None:
        raise TypeError(f"a halo surrounds a tensor, but {x!r} was declared without a Layout")
    return x


def _is_elsewhere(x: Any) -> bool:
    return x.local is None if isinstance(x, DistTensor) else current_job().rank not in x.layout.mesh


def _as_flag(corners: Any) -> bool:
    if not isinstance(corners, int | np.bool_):
        raise TypeError(f"corners must be True or False, not {corners!r}")
    return bool(corners)


def _on_other_ranks() -> ValueError:
    return ValueError("the fields of one exchange need the same ranks; make one for each mesh")


class _Halos:
    """The halos of some fields, prepared for this rank. Each has two arrays: its part, and out."""

    def __init__(self, fields: Sequence[_Field], corners: bool) -> None:
        self._fields, rank = fields, current_job().rank
        members = ranks_of_all([layout for _, layout, *_ in fields])
        names = ", ".join(f"x{key}" for key, *_ in fields)
        signature = {"operation": _NAME, "fields": names, "corners": str(corners)}
        routes: list[TensorRoute] = []
        self._shapes, self._interiors = [], []
        for number, (key, layout, dtype, sides) in enumerate(fields):
            if layout.mesh.size != len(members):
                raise _on_other_ranks()
            _check_placements(layout, f"x{key}")
            own = {"dtype": NAMES[dtype], "layout": str(layout)} | describe_sides(sides, dtype)
            signature |= {
                f"{name} of x{key}" if key else name: value for name, value in own.items()
            }
            halo = halo_route(layout, dtype, sides, corners)
            own_routes = wall_route(layout, dtype, sides, corners), halo
            routes += [
                TensorRoute(route, (2 * number, 2 * number + 1)) for route in own_routes if route
            ]
            axes = list(zip(layout.local_shape(rank) or (), sides, strict=True))
            self._shapes.append(tuple(low.width + n + high.width for n, (low, high) in axes))
            self._interiors.append([slice(low.width, low.width + n) for n, (low, _) in axes])
        self.call = Request(signature, group_among(members), routes)
        boundaries = {side.boundary for *_, sides in fields for pair in sides for side in pair}
        self._has_gaps = not corners or "none" in boundaries
        self._apart: dict[tuple[int, ...], list[weakref.ref[Array]]] = {}

    def operands(self, number: int, x: Any, out: Any) -> tuple[Array, Array]:
        """Return a field's two arrays; the second is ``out``, or a new one."""
        shape, (key, _, dtype, _) = self._shapes[number], self._fields[number]
        if type(x) is Symbol or type(out) is Symbol:
            return x, self._recorded_out(number, x, out)
        if out is None:
            return x.local, home_of(x).empty(shape, dtype)
        padded, found = as_array(out, f"out{key}", writable=True)
        if padded.shape != shape or found not in (dtype, home_of(x).storage(dtype)):
            raise ValueError(f"out{key} is {found} {padded.shape}, but must be {dtype} {shape}")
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

    def _check_overlap(self, arrays: Sequence[Array], first: int, second: int) -> None:
        one, other = (("x", "out")[k % 2] + self._fields[k // 2][0] for k in (first, second))
        if first // 2 == second // 2:
            if not same_view(arrays[first], arrays[second][(*self._interiors[first // 2], ...)]):
                raise ValueError(f"{other} shares memory with {one}, but {one} is not its interior")
        elif first % 2 or second % 2:
            raise ValueError(f"{other} shares memory with {one}; each field needs its own")

    def _recorded_out(self, number: int, x: Any, out: Any) -> Symbol:
        shape, (key, layout, dtype, _) = self._shapes[number], self._fields[number]
        if type(x) is not Symbol or not (out is None or type(out) is Symbol):
            raise TypeError(f"x{key} and out{key} must both be a Program's values, or neither")
        if out is None:
            return replace(new_symbol(x.recording, layout, dtype), shape=shape, layout=None)
        if not out.admits(shape) or out.layout is not None or out.dtype != dtype:
            raise ValueError(f"out{key} is {out!r}, but must be {dtype} {shape}")
        return out


_exchange = cached(_Halos)


def _check_placements(layout: Layout, what: str) -> None:
    placements = format_placements(layout.placements)
    if pending_op(layout):
        raise ValueError(
            f"a halo is made of values, but {what} is {placements}; "
            f"first call reshard({what}, {what}.mesh, {resolved(layout.placements)})"
        )
    if any(getattr(p, "sections", None) or getattr(p, "block", None) for p in layout.placements):
        raise ValueError(
            f"a halo surrounds one box, but {what} is {placements}, which gives a rank several; "
            "first reshard it to Shards without sections or block"
        )

"""Halos: filling them for stencils, and adding deposits in them to their owners."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..device.base import Array
from ..device.torch_memory import tensors_by_owner
from ..engine.operation import Callers, Operation, submit
from ..engine.symbols import Symbol
from ..runtime.cache import CACHE
from ..runtime.job import current_job
from ..runtime.tasks import Task
from .dist_tensor import DistTensor, as_tensor, fields_of
from .halo_call import EXCHANGE, REDUCE, Direction, on_other_ranks, prepared_halos
from .handles import ranks_of_all
from .sides import check_fill, sides_of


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
            "antisymmetric" and "antireflect" (``2 * fill`` minus those two), "constant" (``fill``)
            or "none" (the wall cells in ``out``). Under "none" each rank sets the wall cells beside
            its own part; those in its corners come from its neighbours.
        fill: A value other than 0 needs a boundary that takes it.
        corners: If False, only the faces are written, which takes fewer messages.
        out: The padded array to fill. If ``x.local`` is its interior, only the halo is written.
            Without it, what is not written is zero.
        async_op: Return a `Task` at once, whose ``wait()`` gives the result.

    >>> x = hs.shard_tensor(np.arange(8), hs.create_mesh({"x": -1}), [hs.Shard(0)])
    >>> own = x.box[0]
    >>> hs.exchange_halo(x, 1).tolist() == [k % 8 for k in range(own.start - 1, own.stop + 1)]
    True
    """
    return _halos(EXCHANGE, x, out, width, boundary, fill, corners, async_op)


def reduce_halo(
    padded: Array | Symbol | Mapping[Any, Array | Symbol],
    width: Any,
    *,
    out: Any,
    boundary: Any = "periodic",
    corners: bool = True,
    async_op: bool = False,
) -> Any:
    """Set a tensor to the padded arrays' interiors, plus the halo cells that stand for its cells.

    Collective over the mesh of ``out``, which it returns. It is the adjoint of `exchange_halo` with
    ``fill=0``, and takes the same options. So an odd boundary's cells are subtracted, and those
    beyond a "constant" or "none" are dropped. The terms are added in the same order in every run.

    Args:
        padded: This rank's deposits, with the halo. Only ``out`` is written to.
        out: A tensor, whose `local` may be the interior of ``padded``. If ranks along a mesh
            dimension deposit different particles on the same cells, make it `Partial` there.
            Both may be dicts, whose fields then share messages.

    >>> rho = hs.zeros(8, hs.create_mesh({"x": -1}), [hs.Shard(0)], dtype=float)
    >>> padded = np.zeros(len(rho.local) + 2)
    >>> padded[0] = hs.get_rank() == 0
    >>> hs.reduce_halo(padded, 1, out=rho).numpy().tolist()
    [0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0]
    """
    return _halos(REDUCE, out, padded, width, boundary, 0, corners, async_op)


def _halos(
    direction: Direction,
    x: Any,
    padded: Any,
    width: Any,
    boundary: Any,
    fill: Any,
    corners: Any,
    async_op: bool,
) -> Any:
    name, key, local = direction.name, None, None
    if type(x) is DistTensor and padded is not None and not (async_op or tensors_by_owner):
        local, layout, dtype, _ = fields_of(x)
        value = fill if type(fill) is int else (fill, repr(fill))  # 0.0 and -0.0 are equal
        try:
            again = CACHE.recent.get(key := (name, layout, dtype, width, boundary, value, corners))
        except TypeError:
            key = again = None
        if again is not None and again((local, padded)):
            return padded if direction is EXCHANGE else x
    options = direction, width, boundary, fill, corners
    if type(x) is not DistTensor and isinstance(x, Mapping):
        arguments = tuple(x.values()), tuple(x), *_split(padded), *options
        return submit(name, _OF_THE_FIELDS, async_op, _several, *arguments)
    try:
        field = _as_field(x, direction.tensor)
    except ValueError as error:  # a DTensor whose part does not fit still names its ranks
        return Callers(ranks_of_all(x)).refuse(name, error, async_op)
    result = x if direction is REDUCE else None
    if _is_elsewhere(field):
        return Task(result) if async_op else result
    args = field, padded, result, *options
    return submit(name, _OF_THE_FIELDS, async_op, _one, *args, key=key, given=(local, padded))


class _OfTheFields(Callers):
    """The ranks of a call's first argument, which are worked out only if the call fails."""

    def recover(self, name: str, error: Exception, async_op: bool, build: Any) -> Any:
        return Callers(ranks_of_all(build.args[0])).refuse(name, error, async_op)


_OF_THE_FIELDS = _OfTheFields([])


def _one(
    x: Any,
    padded: Any,
    result: Any,
    direction: Direction,
    width: Any,
    boundary: Any,
    fill: Any,
    corners: Any,
) -> Operation:
    layout, dtype = x.layout, x.dtype
    field = "", layout, dtype, sides_of(layout.shape, dtype, width, boundary, fill)
    check_fill(fill, [field[3]])
    if padded is None and direction is REDUCE:
        raise TypeError("padded must be an array, not None")
    halos = prepared_halos(direction, (field,), _as_flag(corners))
    arrays = halos.operands(0, x, padded)
    if padded is None:
        return Operation(halos.call, arrays, arrays[1], halos.written, halos.cleared)
    result = padded if direction is EXCHANGE else result
    return Operation(halos.call, arrays, result, halos.written, halos.kept_apart)


def _several(
    tensors: Sequence[Any],
    keys: Sequence[Any],
    padded_keys: Any,
    padded_arrays: Any,
    direction: Direction,
    width: Any,
    boundary: Any,
    fill: Any,
    corners: Any,
) -> Operation:
    _, one, other, _ = direction
    users = dict(zip(keys, tensors, strict=True))
    given = {key: _as_field(x, f"{one}[{key!r}]") for key, x in users.items()}
    if all(map(_is_elsewhere, given.values())):
        return Operation(None, (), users if direction is REDUCE else dict.fromkeys(keys))
    if any(map(_is_elsewhere, given.values())):
        raise on_other_ranks()
    if padded_keys is None and (padded_arrays is not None or direction is REDUCE):
        kind = type(padded_arrays).__name__
        raise TypeError(f"{one} is a dict, so {other} must be one too, not {kind}")
    padded = None if padded_keys is None else dict(zip(padded_keys, padded_arrays, strict=True))
    options = {"width": width, "boundary": boundary, "fill": fill, other: padded}
    for what, value in options.items():
        if isinstance(value, Mapping) and value.keys() != given.keys():
            raise ValueError(f"{what} needs the keys of {one}, {list(keys)}, but has {list(value)}")

    order, fields = sorted(keys, key=repr), []
    for key in order:
        layout, dtype = given[key].layout, given[key].dtype
        own = [v[key] if isinstance(v, Mapping) else v for v in (width, boundary, fill)]
        fields.append((f"[{key!r}]", layout, dtype, sides_of(layout.shape, dtype, *own)))
        if isinstance(fill, Mapping):
            check_fill(fill[key], [fields[-1][3]])
    if not isinstance(fill, Mapping):
        check_fill(fill, [sides for *_, sides in fields])
    halos = prepared_halos(direction, tuple(fields), _as_flag(corners))
    arrays: list[Array] = []
    for number, key in enumerate(order):
        if padded is not None and padded[key] is None:
            raise TypeError(f"{other}[{key!r}] must be an array, not None")
        arrays += halos.operands(number, given[key], None if padded is None else padded[key])
    results = (
        users if direction is REDUCE else padded or dict(zip(order, arrays[1::2], strict=True))
    )
    guard = halos.cleared if padded is None else halos.kept_apart
    return Operation(halos.call, arrays, {key: results[key] for key in keys}, halos.written, guard)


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

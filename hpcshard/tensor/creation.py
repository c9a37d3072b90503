"""Making tensors. No function here builds the whole array on a rank that did not have it."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..device.arrays import as_data, copy_into, fill, is_array
from ..device.base import Array, Device
from ..device.host import HOST
from ..device.selection import device_named, device_of, worker_for
from ..engine.operation import Callers, Operation, collective_errors, prepare_on_all_ranks, submit
from ..layout.dist_attr import DistAttr
from ..layout.dtypes import IDENTITIES, NAMES, DType, as_dtype
from ..layout.inference import layout_from_pieces
from ..layout.layout import (
    Layout,
    Placements,
    as_target,
    check_dtype,
    cycles_of,
    layout_of,
    pending_op,
    placed_boxes,
    spans_of,
)
from ..layout.mesh import ProcessMesh
from ..layout.placements import Partial, Replicate, format_placements
from ..layout.values import Shape, ShapeLike, as_shape
from ..plan.cyclic.runs import Run, RunPair
from ..plan.cyclic.strided import multiplied, own_runs
from ..plan.regions import BoxOp, BoxOps
from ..runtime.answers import allgather_answers
from ..runtime.group import check_in_job, group_among
from ..runtime.job import current_job
from ..runtime.process.interrupts import INTERRUPTS
from ..runtime.ranks import from_runs
from .dist_tensor import DistTensor, handle
from .handles import ALONE, ReshardCallers
from .preparation import reshard_operation
from .reshard import one_rank

Mesh = ProcessMesh | DistAttr


def shard_tensor(
    data: Any,
    mesh: Mesh | Layout,
    placements: Placements | None = None,
    *,
    src: int | None = None,
    device: str | None = None,
) -> DistTensor:
    """Lay a whole array on a mesh; each rank copies its part.

    Every rank passes the same ``data``, and there is no communication. Of a memory map or an h5py
    dataset a rank reads only its part.

    With ``src``, only that rank has the data and the others pass None. The call is then collective
    over the mesh and ``src``.

    >>> mesh = hs.create_mesh({"x": -1})
    >>> x = hs.shard_tensor(np.arange(6), mesh, [hs.Shard(0)])
    >>> x.local.tolist() == list(range(6))[x.box[0]]
    True
    """
    if src is not None:
        return _scatter(data, mesh, _or_replicated(mesh, placements), src, device)
    if isinstance(data, DistTensor):
        raise TypeError("data is a DistTensor already; use reshard")
    lazy = not is_array(data) and isinstance(getattr(data, "dtype", None), np.dtype) and data.shape
    data, dtype = (data, as_dtype(data.dtype)) if lazy else as_data(data, "data")
    x = allocate(checked_layout(mesh, placements, data.shape), dtype, device_named(device))
    if x.local is None or fill_if_idle(x):
        return x
    if not lazy:
        _copy_runs(x.local, data, own_runs(x.layout, current_job().rank))
        return x
    for box, place in placed_boxes(x.layout, current_job().rank):
        part, found = as_data(data[(*box, ...)], "data")
        if found != dtype:  # as where netCDF4 applies a scale factor
            raise TypeError(f"data has dtype {dtype}, but gives {found}; pass data[...] instead")
        copy_into(x.local[(*place, ...)], part)
    return x


@INTERRUPTS
def dtensor_from_local(
    local: Any,
    mesh: Mesh | Layout,
    placements: Placements | None = None,
    *,
    shape: ShapeLike | None = None,
) -> DistTensor:
    """Make a tensor of the arrays that the ranks hold, without copying them.

    With a `Layout` in place of the mesh, or with ``shape``, there is no communication. Otherwise
    the call is collective over the mesh, and pieces of uneven size give ``Shard(sizes=...)``. Ranks
    outside the mesh may pass None.

    >>> layout = hs.Layout((5, 4), hs.create_mesh({"x": -1}), [hs.Shard(0)])
    >>> x = hs.dtensor_from_local(np.ones(layout.local_shape(hs.get_rank())), layout)
    >>> x.sum().item()
    20.0
    """
    if isinstance(mesh, Layout):
        given = checked_layout(mesh, placements, shape)
        mesh, placements, shape = given.mesh, given.placements, given.shape
    placements = _or_replicated(mesh, placements)
    grid = mesh.mesh if isinstance(mesh, DistAttr) else as_target(mesh, ())[0]
    group = group_among(grid.mesh)
    if not group.included:
        layout = None if shape is None else Layout(shape, mesh, placements)
        dtype = None if local is None or layout is None else as_data(local, "local")[1]
        return handle(*as_target(mesh, placements), device_named(None), layout, dtype)
    if shape is not None:
        layout = layout_of(as_shape(shape), mesh, placements)
        array, dtype = as_data(local, "local")
    else:
        array, dtype, placements = prepare_on_all_ranks(
            "dtensor_from_local",
            Callers(group, always_checked=True),
            lambda: _checked_piece(local, mesh, placements),
        )
        steps = allgather_answers(group, {"shape": json.dumps(array.shape)})
        answers = group.run("dtensor_from_local", steps)["shape"]
        shapes = {rank: json.loads(text) for text in answers for rank in from_runs(answers[text])}
        layout = layout_from_pieces(shapes, grid, placements)
    check_dtype(layout, dtype)
    if array.shape != (expected := layout.local_shape(group.rank)):
        raise ValueError(
            f"rank {group.rank} holds {expected} of {layout}, but local has shape {array.shape}"
        )
    return DistTensor(array, layout, dtype, device_of(array))


def dtensor_from_fn(
    fn: Callable[..., Array],
    mesh: Mesh | Layout,
    placements: Placements | ShapeLike | None = None,
    shape: ShapeLike | None = None,
    **kwargs: Any,
) -> DistTensor:
    """Make each rank's part by ``fn(local_shape, **kwargs)``, such as ``np.ones``.

    It is not collective, so ``fn`` has to give replicas equal values; for random ones use `random`.
    Outside the mesh it is called for an empty array, which shows the dtype.

    >>> x = hs.dtensor_from_fn(np.ones, hs.create_mesh({"x": -1}), [hs.Shard(0)], (5, 4))
    >>> x.sum().item()
    20.0
    """
    layout = checked_layout(mesh, placements, shape)
    local_shape = layout.local_shape(current_job().rank)
    asked = (0,) * len(layout.shape) if local_shape is None else local_shape
    with device_named(None).current():
        array, dtype = as_data(fn(asked, **kwargs), "the result of fn")
    check_dtype(layout, dtype)
    if array.shape != asked:
        raise ValueError(f"fn was asked for shape {asked}, but returned {array.shape}")
    x = DistTensor(None if local_shape is None else array, layout, dtype, device_of(array))
    if _is_idle(layout):
        x = allocate(layout, dtype, device_of(array))
        fill_if_idle(x)
    return x


def fromfunction(
    fn: Callable[..., Array],
    mesh: Mesh | Layout,
    placements: Placements | ShapeLike | None = None,
    shape: ShapeLike | None = None,
    *,
    device: str | None = None,
) -> DistTensor:
    """Compute each rank's part from global indices. Not collective.

    ``fn`` gets one integer array for each axis, shaped to broadcast as by `numpy.ogrid`.

    >>> layout = hs.Layout((2, 3), hs.create_mesh({"x": -1}), [hs.Shard(1)])
    >>> hs.fromfunction(lambda i, j: 10 * i + j, layout).numpy().tolist()
    [[0, 1, 2], [10, 11, 12]]
    """
    layout, target = checked_layout(mesh, placements, shape), device_named(device)
    with target.current():
        values, dtype = as_data(fn(*_global_indices(layout, target)), "the result of fn")
    x = allocate(layout, dtype, target)
    if x.local is not None and not fill_if_idle(x):
        if not _broadcasts(values.shape, x.local.shape):
            raise ValueError(
                f"fn returned shape {values.shape} for a part of shape {x.local.shape}"
            )
        copy_into(x.local, values)
    return x


def zeros(
    shape: ShapeLike | Layout,
    mesh: Mesh | None = None,
    placements: Placements | None = None,
    *,
    dtype: DTypeLike = "float32",
    device: str | None = None,
) -> DistTensor:
    """Make a tensor of zeros, from a `Layout` or from its three parts. Not collective.

    >>> mesh = hs.create_mesh({"x": -1})
    >>> x = hs.zeros((5, 4), mesh, [hs.Shard(0)])
    >>> x.dtype, hs.zeros(x.layout, dtype=float).dtype
    (dtype('float32'), dtype('float64'))
    """
    x = empty(shape, mesh, placements, dtype=dtype, device=device)
    if x.local is not None and not fill_if_idle(x):
        fill(x.local, 0, x.dtype)
    return x


def empty(
    shape: ShapeLike | Layout,
    mesh: Mesh | None = None,
    placements: Placements | None = None,
    *,
    dtype: DTypeLike = "float32",
    device: str | None = None,
) -> DistTensor:
    """Make a tensor without setting its values, in the way of `zeros`. Not collective.

    >>> x = hs.empty((5, 4), hs.create_mesh({"x": -1}), [hs.Shard(0)])
    >>> x[...] = 1
    >>> x.sum().item()
    20.0
    """
    return allocate(given_layout(shape, mesh, placements), as_dtype(dtype), device_named(device))


def allocate(layout: Layout, dtype: DType, device: Device) -> DistTensor:
    """Make a tensor with fresh memory."""
    check_dtype(layout, dtype)
    local_shape = layout.local_shape(current_job().rank)
    local = None if local_shape is None else device.empty(local_shape, dtype)
    return DistTensor(local, layout, dtype, device)


def given_layout(shape: Any, mesh: Any, placements: Any) -> Layout:
    """Do `checked_layout` for a call whose first argument is the shape, or a Layout."""
    if not isinstance(shape, Layout):
        return checked_layout(mesh, placements, as_shape(shape))
    return checked_layout(shape, placements if mesh is None else mesh, None)


def checked_layout(mesh: Any, placements: Any, shape: Any) -> Layout:
    """Build a layout that fits into the job. After a DistAttr, the shape may come next."""
    if isinstance(layout := mesh, Layout):
        if placements is not None:
            raise TypeError(
                f"a Layout has its own mesh and placements, but {placements!r} follows it; "
                "give other arguments, such as dtype, by name"
            )
        if shape is not None and as_shape(shape) != layout.shape:
            raise ValueError(f"the shape is {as_shape(shape)}, but the layout is {layout}")
    else:
        if shape is None and isinstance(mesh, DistAttr):
            placements, shape = None, placements
        if shape is None:
            raise TypeError("shape is missing: the shape of the whole array")
        layout = layout_of(as_shape(shape), mesh, _or_replicated(mesh, placements))
    check_in_job(int(layout.mesh.mesh.max()))
    return layout


def _global_indices(layout: Layout, device: Device) -> list[Array]:
    """Return the global index of this rank's elements along each axis, shaped to broadcast."""
    grids, cycles = [], cycles_of(layout)
    for axis, spans in enumerate(spans_of(layout, current_job().rank)):
        if axis in cycles:
            places = np.arange(spans[0].start, spans[0].stop)
            index = device.xp.asarray(cycles[axis].index_at(places))
        else:
            parts = [device.xp.arange(s.start, s.stop, dtype=np.int64) for s in spans]
            index = parts[0] if len(parts) == 1 else device.xp.concatenate(parts)
        grids.append(
            index.reshape([len(index) if k == axis else 1 for k in range(len(layout.shape))])
        )
    return grids


def own_part(array: Array, axis: int, layout: Layout, layout_axis: int) -> Array:
    """Select along an axis of an array what this rank holds of an axis of a layout."""
    rank = current_job().rank
    spans = spans_of(layout, rank)[layout_axis]
    if len(spans) == 1 and layout_axis not in cycles_of(layout):
        return array[(slice(None),) * axis + (spans[0],)]
    shape = list(array.shape)
    shape[axis] = sum(span.stop - span.start for span in spans)
    by_axis = [[(Run(0, length), Run(0, length))] for length in array.shape]
    by_axis[axis] = own_runs(layout, rank)[layout_axis]
    with device_of(array).current():
        part = device_of(array).xp.empty(tuple(shape), array.dtype)
    _copy_runs(part, array, by_axis)
    return part


def fill_if_idle(x: DistTensor) -> bool:
    """If this rank's term of a new Partial tensor is the identity, set it and return True."""
    idle = _is_idle(x.layout)
    if idle:
        fill(x.local, IDENTITIES[pending_op(x.layout) or ""], x.dtype)
    return idle


def _copy_runs(local: Array, whole: Array, by_axis: list[list[RunPair]]) -> None:
    ops = BoxOps(BoxOp(place, [box]) for box, place in multiplied(by_axis))
    worker_for((whole, local)).do(ops, (whole, local))


def _or_replicated(mesh: Any, placements: Any) -> Any:
    return [] if placements is None and not isinstance(mesh, DistAttr | Layout) else placements


def _is_idle(layout: Layout) -> bool:
    if pending_op(layout) not in IDENTITIES:
        return False
    pairs = zip(layout.mesh.coordinate() or (), layout.placements, strict=False)
    return any(at and isinstance(placement, Partial) for at, placement in pairs)


def _broadcasts(shape: Shape, to: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(extent in (1, full) for extent, full in pairs)


def _checked_piece(local: Any, mesh: Mesh, placements: Any) -> tuple[Any, dict[str, str]]:
    (array, dtype), (grid, placements) = as_data(local, "local"), as_target(mesh, placements)
    signature = {"dtype": NAMES[dtype], "the number of axes": str(array.ndim), "mesh": str(grid)}
    return (array, dtype, placements), signature | {"placements": format_placements(placements)}


def _scatter(data: Any, mesh: Any, placements: Any, src: Any, device: str | None) -> DistTensor:
    with collective_errors("shard_tensor", ReshardCallers({ALONE: (mesh, None, None)})):
        source = one_rank(src, "src")
    unknown = handle(source, [Replicate()], HOST)

    def build() -> Operation:
        whole, target = unknown, device_named(device)
        if current_job().rank in source:
            array, dtype = as_data(data, "data on rank src")
            whole = DistTensor(array, layout_of(array.shape, source, []), dtype, device_of(array))
        return reshard_operation("shard_tensor", whole, mesh, placements, None, target.name)

    ranks = ReshardCallers({ALONE: (unknown, mesh, placements)})
    x: DistTensor = submit("shard_tensor", ranks, False, build)
    return x if x.local is not None else x.to(device_named(device).name)

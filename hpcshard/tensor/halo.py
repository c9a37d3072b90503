"""Halo exchange, for stencils."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..device.arrays import as_array, overlap, same_view
from ..device.seam import Array
from ..execute.call import Call
from ..execute.operation import Operation, Ranks, submit
from ..layout.dtypes import NAMES, DType, accumulator
from ..layout.layout import Layout, pending_op
from ..layout.placements import Shard, format_placements, resolved
from ..layout.values import Shape, as_int
from ..plan.halo import BOUNDARIES, halo_route
from ..plan.rounds.schedule import Leg
from ..runtime.channel import channel_among
from ..runtime.job import current_job
from ..runtime.tasks import Task
from .dist_tensor import DistTensor, as_tensor, home_of

_MOST_REGIONS = 20_000


def exchange_halo(
    x: DistTensor,
    width: int | Sequence[int],
    *,
    boundary: str | Sequence[str] = "periodic",
    fill: Any = 0,
    out: Array | None = None,
    async_op: bool = False,
) -> Any:
    """Return this rank's part with ``width`` more elements on every side, corners included.

    Collective over the mesh; other ranks get None.

    Args:
        width: One number, or one for each axis. It may exceed a neighbour's shard.
        boundary: What lies beyond the array's ends, for all axes or for each: "periodic" (the other
            end), "edge" (the last value again) or "constant" (``fill``).
        out: The padded array to fill. If ``x.local`` is its interior, only the halo is written.
        async_op: Return a `Task` at once, whose ``wait()`` gives the padded array.
    """
    if as_tensor(x).local is None:
        return Task() if async_op else None
    ranks = Ranks(x.mesh.mesh)
    return submit("exchange_halo", ranks, async_op, _operation, x, width, boundary, fill, out)


def _operation(x: DistTensor, width: Any, boundary: Any, fill: Any, out: Any) -> Operation:
    widths = tuple(as_int(w, "width", least=0) for w in _per_axis(width, "width", x.ndim))
    boundaries = _per_axis(boundary, "boundary", x.ndim)
    value = _as_fill(fill, x.dtype) if "constant" in boundaries else b""
    call, shape, interior = _prepare(x.layout, x.dtype, widths, boundaries, value)
    if out is None:
        out = padded = home_of(x).empty(shape, x.dtype)
    else:
        padded, dtype = as_array(out, "out", writable=True)
        if padded.shape != shape or dtype not in (x.dtype, home_of(x).storage(x.dtype)):
            raise ValueError(f"out is {dtype} {padded.shape}, but must be {x.dtype} {shape}")
        if not same_view(x.local, padded[interior]) and overlap(x.local, padded):
            raise ValueError("out shares memory with x, but x is not its interior")
    return Operation(call, (x.local, padded), out)


def _per_axis(value: Any, what: str, ndim: int) -> tuple[Any, ...]:
    if not isinstance(value, tuple | list | np.ndarray):
        return (value,) * ndim
    if len(value) != ndim:
        raise ValueError(f"{what} needs one entry for each of {ndim} axes, not {value!r}")
    return tuple(value)


def _as_fill(fill: Any, dtype: DType) -> bytes:
    value = np.array(fill, dtype)
    if value.ndim or (accumulator(dtype).kind in "biu" and value != fill):
        raise ValueError(f"fill must be one {dtype} value, not {fill!r}")
    return value.tobytes()


@functools.lru_cache(maxsize=256)
def _prepare(
    layout: Layout, dtype: DType, widths: Shape, boundaries: tuple[str, ...], value: bytes
) -> tuple[Call, Shape, tuple[Any, ...]]:
    _check(layout, widths, boundaries)
    fill = np.frombuffer(value, dtype)[0] if value else 0
    facts = {
        "operation": "exchange_halo",
        "dtype": NAMES[dtype],
        "layout": str(layout),
        "width": str(widths),
        "boundary": str(boundaries),
        "fill": str(fill),
    }
    route = halo_route(layout, dtype, widths, boundaries, fill, current_job().nodes)
    call = Call(facts, channel_among(layout.mesh.mesh), [Leg(route, (0, 1))])
    extents = list(zip(layout.local_shape(current_job().rank) or (), widths, strict=True))
    return call, tuple(n + 2 * w for n, w in extents), (*(slice(w, w + n) for n, w in extents), ...)


def _check(layout: Layout, widths: Shape, boundaries: Sequence[str]) -> None:
    placements = format_placements(layout.placements)
    if pending_op(layout):
        raise ValueError(
            f"a halo is made of values, but the tensor is {placements}; "
            f"first call reshard(x, x.mesh, {resolved(layout.placements)})"
        )
    if any(isinstance(p, Shard) and p.sections for p in layout.placements):
        raise ValueError(f"a halo surrounds one box, but {placements} has sections; reshard first")
    regions = 1
    for axis, (length, width, name) in enumerate(
        zip(layout.shape, widths, boundaries, strict=True)
    ):
        if name not in BOUNDARIES:
            raise ValueError(f"boundary must be one of {', '.join(BOUNDARIES)}, not {name!r}")
        if width and not length and name != "constant":
            raise ValueError(f"axis {axis} is empty, so it has no {name} boundary")
        laps = -(-width // length) if width and name == "periodic" else 0
        if width and any(isinstance(p, Shard) and p.dim == axis for p in layout.placements):
            regions *= 3 + 2 * laps
        else:
            regions += 2 * laps
    if regions > _MOST_REGIONS:
        raise ValueError(
            f"a halo has at most {_MOST_REGIONS} regions, but width {widths} around shape "
            f"{layout.shape} has up to {regions}"
        )

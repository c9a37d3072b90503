"""shard_op: any function of local arrays as a function of distributed tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..device.selection import device_named
from ..engine.operation import Callers, collective_errors
from ..layout import pytorch
from ..layout.dist_attr import DistAttr
from ..layout.layout import as_target, layout_of
from ..layout.mesh import ProcessMesh, as_mesh
from ..layout.placements import Partial, Placement, Shard
from ..runtime.call_names import in_place_of
from ..runtime.job import current_job
from ..tensor.creation import dtensor_from_local, shard_tensor
from ..tensor.dist_tensor import DistTensor, adopted, home_of, is_known
from ..tensor.reshard import move
from .local_work import checked

Spec = Sequence[Placement] | None

_from_pieces = in_place_of("dtensor_from_local", name="shard_op")(dtensor_from_local)


def shard_op(
    fn: Callable[..., Any],
    mesh: ProcessMesh,
    in_placements: Sequence[Any] | None = None,
    out_placements: Sequence[Any] | None = None,
    *,
    out_shapes: Sequence[Any] | None = None,
) -> Callable[..., Any]:
    """Make a function that reshards its tensors, calls ``fn`` on their parts and wraps results.

    Calling it is collective over ``mesh`` and the meshes of its tensors. Ranks outside ``mesh`` do
    not call ``fn``; they get a handle for each entry of ``out_placements``.

    Args:
        fn: Takes local arrays, and returns one or a tuple of them. Where no reshard was needed it
            gets the tensor's own memory.
        in_placements: For each positional argument: placements, a `DistAttr`, Paddle's spec such
            as ``["dp", None]``, or None to leave it as it is. A plain array is sharded.
        out_placements: The same for each result; None passes a result on unwrapped. By default,
            results lie as the first tensor argument does.
        out_shapes: The global shape of each result. Without it the ranks exchange their shapes.

    Where there is one argument or one result, the outer list may be left out.

    >>> mesh = hs.create_mesh({"x": -1})
    >>> sort_rows = hs.shard_op(np.sort, mesh, [hs.Shard(0)], [hs.Shard(0)])
    >>> x = hs.shard_tensor([[3, 1, 2], [9, 8, 7]], mesh, [hs.Shard(1)])
    >>> sort_rows(x).numpy().tolist()
    [[1, 2, 3], [7, 8, 9]]
    """
    mesh = as_mesh(mesh)
    ins, outs = _specs(in_placements, mesh), _specs(out_placements, mesh)
    if out_shapes is not None and not any(isinstance(s, Sequence | None) for s in out_shapes):
        out_shapes = [out_shapes]
    ranks = Callers(mesh.mesh)

    @functools.wraps(fn)
    def sharded(*args: Any, **kwargs: Any) -> Any:
        with collective_errors("shard_op", ranks):
            if ins is not None and len(ins) > len(args):
                raise TypeError(f"in_placements has {len(ins)} entries, for {len(args)} arguments")
            args, kwargs = tuple(map(adopted, args)), {k: adopted(v) for k, v in kwargs.items()}
        specs = [*(ins or ()), *[None] * len(args)]
        moved = [_moved(arg, mesh, spec) for arg, spec in zip(args, specs, strict=False)]
        named = {name: _moved(arg, mesh, None) for name, arg in kwargs.items()}
        with collective_errors("shard_op", ranks):
            placed = [_sharded(arg, mesh, spec) for arg, spec in zip(moved, specs, strict=False)]
            tensors = [x for x in (*placed, *named.values()) if isinstance(x, DistTensor)]
            default = [_balanced(p) for p in tensors[0].placements] if tensors else []
            if outs is None and any(isinstance(p, Partial) for x in tensors for p in x.placements):
                raise ValueError(
                    "fn would get only the terms of a Partial tensor; give in_placements that "
                    "resolve it, or out_placements if fn is linear"
                )
            if current_job().rank not in mesh:
                return _handles(mesh, outs or [default] * len(out_shapes or [None]), out_shapes)
            with (home_of(tensors[0]) if tensors else device_named(None)).current():
                returned = fn(*map(_local, placed), **{k: _local(v) for k, v in named.items()})
            results = list(returned) if isinstance(returned, tuple | list) else [returned]
            for what, given in (("out_placements", outs), ("out_shapes", out_shapes)):
                if given is not None and len(given) != len(results):
                    raise ValueError(f"{what} has {len(given)} entries, for {len(results)} results")
            unshaped = {}
            for k, spec in enumerate(outs or [default] * len(results)):
                if spec is None or results[k] is None:
                    continue
                if out_shapes is None or out_shapes[k] is None:
                    unshaped[k] = spec
                else:
                    results[k] = dtensor_from_local(results[k], mesh, spec, shape=out_shapes[k])
        for k, spec in unshaped.items():  # the exchange of shapes begins with a check
            results[k] = _from_pieces(results[k], mesh, spec)
        if not unshaped:
            checked("shard_op", ranks, lambda: None)
        return tuple(results) if isinstance(returned, tuple | list) else results[0]

    return sharded


def _handles(mesh: ProcessMesh, specs: Sequence[Spec], shapes: Sequence[Any] | None) -> Any:
    """Make the results of a rank outside the mesh."""
    handles = [
        None if spec is None else dtensor_from_local(None, mesh, spec, shape=shape)
        for spec, shape in zip(specs, shapes or [None] * len(specs), strict=True)
    ]
    return handles[0] if len(handles) == 1 else tuple(handles)


def _specs(given: Any, mesh: ProcessMesh) -> list[Spec] | None:
    """Turn ``in_placements`` or ``out_placements`` into placements, or None, for each entry."""
    if given is None:
        return None
    if isinstance(given, DistAttr) or any(isinstance(e, str) or _is_placement(e) for e in given):
        given = [given]
    specs: list[Spec] = []
    for entry in given:
        if isinstance(entry, list | tuple) and not any(map(_is_placement, entry)):
            entry = DistAttr(mesh, entry)
        if isinstance(entry, DistAttr):
            if entry.mesh != mesh:
                raise ValueError(f"shard_op works on {mesh}, but {entry!r} is on another mesh")
            entry = entry.placements
        specs.append(None if entry is None else as_target(mesh, entry)[1])
    return specs


def _is_placement(thing: Any) -> bool:
    return isinstance(thing, Placement) or pytorch.is_placement(thing)


def _sharded(arg: Any, mesh: ProcessMesh, spec: Spec) -> Any:
    stays = isinstance(arg, DistTensor) or spec is None or arg is None
    return arg if stays else shard_tensor(arg, mesh, spec)


def _moved(arg: Any, mesh: ProcessMesh, spec: Spec) -> Any:
    if not isinstance(arg, DistTensor):
        return arg
    if arg.mesh == mesh and (spec is None or not is_known(arg)):
        return arg
    if spec is None:
        raise ValueError(f"shard_op works on {mesh}; a tensor on {arg.mesh} needs in_placements")
    if arg.mesh == mesh and arg.layout == layout_of(arg.shape, arg.mesh, spec):
        return arg
    return move("shard_op", arg, mesh, spec)


def _local(arg: Any) -> Any:
    return arg.local if isinstance(arg, DistTensor) else arg


def _balanced(placement: Placement) -> Placement:
    """Drop explicit sizes, which the exchange of shapes finds again if they still apply."""
    if isinstance(placement, Shard) and placement.sizes:
        return Shard(placement.dim, order=placement.order)
    return placement

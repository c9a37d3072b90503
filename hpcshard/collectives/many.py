"""Resharding several tensors in one call."""

import functools
from collections.abc import Mapping
from typing import Any

from ..device.arrays import is_array, overlapping_pairs
from ..device.base import Array
from ..engine.operation import Callers, Operation, submit
from ..engine.symbols import has_symbols
from ..layout.layout import Layout
from ..plan.reshard_plan import ReshardPlan, given_budget
from ..runtime.group import Group, group_among
from ..runtime.tasks import Task
from ..tensor.dist_tensor import DistTensor, adopted, is_known
from ..tensor.handles import ALONE, ReshardCallers, as_tag, label
from ..tensor.preparation import call_for_many, plan_for, prepared_plan
from ..tensor.reshard import reshard
from .groups import GroupLike, as_members
from .pushing import NAME, push_operation


def reshard_many(
    tensors: Mapping[Any, Any] | None,
    targets: Mapping[Any, Any] | None = None,
    *,
    out: Mapping[Any, Any] | None = None,
    cast: bool = False,
    group: GroupLike = None,
    device: str | None = None,
    async_op: bool = False,
    max_buffer_bytes: int | None = None,
    tag: int = 0,
) -> Any:
    """Reshard several tensors in one call, in which small pieces share messages.

    With ``targets`` it is collective over the ranks of all the meshes, and returns a dict with the
    keys of ``tensors``. Without them it fills ``out`` and returns it, and is collective over
    ``group``, by default the whole job. The ranks then tell each other their layouts, so each gives
    only the tensors that it has a part of, or None. The other arguments are those of `reshard`.

    Args:
        tensors: Without ``targets``, they may be tied, and may be plain arrays. A plain one comes
            from the first rank that gives it, of those that hold a part of a distributed one.
        targets: For each key a ``(mesh, placements)`` pair, a `DistAttr`, a `Layout` or a plan.
        out: Without ``targets``, a plain array in it gets the whole tensor, and tied tensors are
            filled once. Every other key needs a source, and every source a key here.
        cast: Whether to round floating-point values to the dtypes of ``out``. It needs no more
            memory, and the narrower dtype travels.

    >>> mesh = hs.create_mesh({"x": -1})
    >>> weights = {"w": hs.shard_tensor(np.arange(4.0), mesh, [hs.Shard(0)])}
    >>> copies = {"w": np.empty(4, "float16")}
    >>> hs.reshard_many(weights, out=copies, cast=True)["w"].tolist()
    [0.0, 1.0, 2.0, 3.0]
    """
    if targets is None:
        members = as_members(group)
        among = group_among(members.ranks, as_tag(tag)) if tag else members.group
        return _into_out(among, tensors, None, out, cast, device, max_buffer_bytes, async_op)
    if not all(isinstance(part, Mapping) for part in (tensors, targets, out or {})):
        error = TypeError("reshard_many takes a dict of tensors and dicts of their targets and out")
        return ReshardCallers({ALONE: (tensors, targets, None)}, tag).refuse(NAME, error, async_op)
    assert tensors is not None
    pairs, outs = {key: _split_target(target) for key, target in targets.items()}, out or {}
    moves = {k: (tensors.get(k, ...), *pairs.get(k, (None, None))) for k in {*tensors, *targets}}
    ranks = ReshardCallers(moves, tag)
    if group is not None:
        error = TypeError("the tensors and their targets name the ranks, so give no group")
        return ranks.refuse(NAME, error, async_op)
    if cast:
        return _into_out(ranks.group, tensors, pairs, out, cast, device, max_buffer_bytes, async_op)
    if has_symbols(tensors.values()):  # a Program merges adjacent calls itself
        options: dict[str, Any] = {
            "device": device,
            "max_buffer_bytes": max_buffer_bytes,
            "tag": tag,
        }
        values = {k: reshard(x, *pairs[k], out=outs.get(k), **options) for k, x in tensors.items()}
        return Task(values) if async_op else values
    arguments = tensors, pairs, outs, device, max_buffer_bytes, tag
    return submit(NAME, ranks, async_op, functools.partial(_to_targets, *arguments))


def _to_targets(
    tensors: Mapping[Any, Any],
    pairs: Mapping[Any, tuple[Any, Any]],
    outs: Mapping[Any, Any],
    device: str | None,
    budget: int | None,
    tag: Any,
) -> Operation:
    user_tag = as_tag(tag)
    _check_keys(tensors, pairs, outs)
    keys = sorted(tensors, key=repr)
    sources = {key: adopted(tensors[key]) for key in keys}
    if plain := [key for key in keys if is_array(sources[key])]:
        raise TypeError(
            f"tensors[{plain[0]!r}] must be a DistTensor, unless out is given without targets"
        )
    plans = [plan_for(sources[key], *pairs[key], budget) for key in keys]
    results, budgets = dict.fromkeys(tensors), tuple(map(given_budget, plans))
    arrays: list[Array] = []
    for key, plan in zip(keys, plans, strict=True):
        pair, results[key] = prepared_plan(plan).operands(sources[key], outs.get(key), device)
        arrays += pair
    if outs and any(a % 2 or b % 2 for a, b in overlapping_pairs(arrays)):
        raise ValueError(
            "a tensor in out shares memory with another tensor of the call; for tied tensors, "
            "give out without targets"
        )
    named = tuple(zip(map(label, keys), plans, strict=True))
    call = call_for_many(named, budgets, user_tag) if keys else None
    return Operation(call, arrays, results, range(1, len(arrays), 2))


def _into_out(
    group: Group,
    tensors: Any,
    pairs: Mapping[Any, Any] | None,
    out: Any,
    cast: bool,
    device: str | None,
    budget: int | None,
    async_op: bool,
) -> Any:
    def build() -> Operation:
        if not group.included:
            return Operation(None, (), out)
        if device is not None:
            raise TypeError("the results go where out is, so give no device")
        if pairs is not None:
            _check_keys(tensors, pairs, out or {})
        for key, (mesh, placements) in (pairs or {}).items():
            x = adopted((out or {}).get(key))
            if is_array(x):
                raise TypeError(f"with targets and cast, out[{key!r}] must be a DistTensor")
            if isinstance(x, DistTensor) and is_known(x):
                wanted = mesh.dst if isinstance(mesh, ReshardPlan) else mesh
                if not isinstance(wanted, Layout):
                    wanted = Layout(x.shape, mesh, placements)
                if x.layout != wanted:
                    raise ValueError(f"out[{key!r}] is {x.layout}, but its target is {wanted}")
        return push_operation(group, tensors, out, cast, budget)

    return submit(NAME, Callers(group, always_checked=True), async_op, build)


def _check_keys(tensors: Any, targets: Any, out: Any) -> None:
    if odd := (tensors.keys() ^ targets.keys()) | (out.keys() - tensors.keys()):
        raise ValueError(
            f"tensors, targets and out need the same keys; see {sorted(map(repr, odd))}"
        )


def _split_target(target: Any) -> tuple[Any, Any]:
    """Turn a pair, or something that stands for a pair, into a mesh and placements."""
    is_pair = isinstance(target, tuple | list) and len(target) == 2
    return (target[0], target[1]) if is_pair else (target, None)

"""Matrix products of distributed tensors."""

import math
from typing import Any

import numpy as np

from ..device.arrays import copy_to
from ..device.base import Array
from ..engine.operation import Callers, prepare_on_all_ranks
from ..layout.dtypes import accumulator, as_dtype
from ..layout.layout import Placements, layout_of, pending_op
from ..layout.placements import Partial, Placement, Replicate, Shard, on_axis, resolved
from ..layout.values import Shape
from ..runtime.process.interrupts import INTERRUPTS
from ..tensor.creation import shard_tensor
from ..tensor.dist_tensor import DistTensor, adopted, as_tensor, handle, home_of, is_known
from ..tensor.handles import ranks_of_all
from ..tensor.reshard import move
from .local_work import checked

Labels = list[str | int | None]
"""A name for each axis: "rows", "inner", "columns", a place in a stack, or None if broadcast."""


@INTERRUPTS
def matmul(a: DistTensor, b: DistTensor, *, placements: Placements | None = None) -> DistTensor:
    """Multiply as `numpy.matmul` does. Collective over the tensors' mesh.

    Splits of rows, columns and stacking axes carry over, and a split of the inner axis leaves the
    result `Partial`. Where the two layouts conflict, the smaller operand is resharded first.
    A plain array counts as replicated.
    With ``placements``, the result is resharded to them.

    >>> mesh = hs.create_mesh({"x": -1})
    >>> a = hs.shard_tensor(np.ones((2, 4)), mesh, [hs.Shard(1)])
    >>> b = hs.shard_tensor(np.arange(4.0), mesh, [hs.Shard(0)])
    >>> hs.matmul(a, b, placements=[hs.Replicate()]).local
    array([6., 6.])
    """
    try:
        a, b = adopted(a), adopted(b)
    except ValueError as error:  # a DTensor whose part does not fit still names its ranks
        Callers(ranks_of_all([a, b])).refuse("matmul", error)
    first = as_tensor(a if isinstance(a, DistTensor) else b, "a or b")
    mesh, device, ranks = first.mesh, home_of(first), Callers(first.mesh.mesh)

    def prepare() -> tuple[Any, dict[str, str]]:
        left, right = (
            x if isinstance(x, DistTensor) else shard_tensor(x, mesh, [], device=first.device)
            for x in (a, b)
        )
        if left.mesh != right.mesh:
            raise ValueError(
                f"matmul needs one mesh, not {left.mesh} and {right.mesh}; reshard one tensor first"
            )
        if not (is_known(left) and is_known(right)):
            return None, {}
        shape, labels = _label(left.shape, right.shape)
        result = None if placements is None else layout_of(shape, mesh, placements)
        signature = {"a": f"{left.dtype} {left.layout}", "b": f"{right.dtype} {right.layout}"}
        return (left, right, shape, labels), signature | {"the result": str(result)}

    if (prepared := prepare_on_all_ranks("matmul", ranks, prepare)) is None:
        return handle(mesh, placements or [], device)
    a, b, shape, (*labels, result_labels) = prepared
    splits = _choose_splits(zip((a, b), labels, strict=True))
    wanted = [_placements(splits, axes, mesh.ndim, Replicate()) for axes in labels]
    a, b = (
        x if x.placements == target else move("matmul", x, mesh, target)
        for x, target in zip((a, b), wanted, strict=True)
    )
    dtype = as_dtype(np.result_type(a.dtype, b.dtype))
    layout = layout_of(shape, mesh, _placements(splits, result_labels, mesh.ndim, Partial()))
    wide = accumulator(dtype) if pending_op(layout) else dtype

    def multiply() -> Array | None:
        if a.local is None:
            return None
        with device.current():
            local = device.matmul(a.local, b.to(a.device).local, (a.dtype, b.dtype), wide)
        return local if local.flags.c_contiguous else copy_to(device, local, wide)

    product = DistTensor(checked("matmul", ranks, multiply), layout, wide, device)
    if wide != dtype:  # narrow floats are added up first, since their terms could overflow
        total = resolved(product.placements if placements is None else placements)
        summed = product if total == product.placements else move("matmul", product, mesh, total)
        product = checked("matmul", ranks, lambda: summed.astype(dtype))
    if placements is None or layout_of(shape, mesh, placements) == product.layout:
        return product
    return move("matmul", product, mesh, placements)


def _label(left: Shape, right: Shape) -> tuple[Shape, list[Labels]]:
    """Return the product's shape, and the labels of both operands and of the product."""
    problem = f"matmul cannot multiply shapes {left} and {right}"
    if not left or not right or left[-1] != right[max(len(right) - 2, 0)]:
        raise ValueError(problem)
    try:
        stack = np.broadcast_shapes(left[:-2], right[:-2])
    except ValueError:
        raise ValueError(problem) from None

    def stack_labels(shape: Shape) -> Labels:
        places = range(len(stack) - len(shape[:-2]), len(stack))
        return [k if extent == stack[k] else None for k, extent in zip(places, shape, strict=False)]

    rows = ["rows"] if len(left) > 1 else []
    columns = ["columns"] if len(right) > 1 else []
    shape = (*stack, *left[-2:-1], *right[len(right) - len(columns) :])
    return shape, [
        [*stack_labels(left), *rows, "inner"],
        [*stack_labels(right), "inner", *columns],
        [*range(len(stack)), *rows, *columns],
    ]


def _choose_splits(operands: Any) -> dict[int, tuple[Any, Shard]]:
    """Say which label each mesh dimension splits. The larger operand keeps all its splits."""
    splits: dict[int, tuple[Any, Shard]] = {}
    for x, labels in sorted(operands, key=lambda pair: -math.prod(pair[0].shape)):
        for axis, label in enumerate(labels):
            dims = [d for d, p in enumerate(x.placements) if isinstance(p, Shard) and p.dim == axis]
            taken = label in (other for other, _ in splits.values()) or splits.keys() & dims
            if label is not None and not taken:
                splits |= {dim: (label, x.placements[dim]) for dim in dims}
    return splits


def _placements(
    splits: dict[int, tuple[Any, Shard]], labels: Labels, ndim: int, otherwise: Placement
) -> list[Placement]:
    """Place a tensor with these labels; a split of a label that it lacks gives ``otherwise``."""
    placements: list[Placement] = [Replicate()] * ndim
    for dim, (label, shard) in splits.items():
        placements[dim] = on_axis(shard, labels.index(label)) if label in labels else otherwise
    return placements

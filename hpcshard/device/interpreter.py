"""Box operations in NumPy. This is the reference for the compiled core, and stands in for it."""

from collections.abc import Iterable, Sequence

import numpy as np

from ..layout.dtypes import UFUNCS, accumulator
from ..plan.regions import BoxOp, Reduction
from .base import Array
from .views import view_of


def interpret(ops: Iterable[BoxOp], buffers: Sequence[Array]) -> None:
    """Do operations in turn. One that has None for any of its buffers is left out."""
    for op in ops:
        regions = op.target, *op.sources
        if any(buffers[region.buffer] is None for region in regions):
            continue
        target, *sources = (view_of(buffers[region.buffer], region) for region in regions)
        if op.reduction:
            reduce(target, sources, op.reduction, op.value)
        else:
            native = target.dtype.newbyteorder("=")
            copy(target, sources[0] if sources else np.frombuffer(op.value, native).reshape(()))


def copy(target: Array, source: Array) -> None:
    """Copy values bit for bit. One array may have as integers what the other has as bfloat16."""
    if target.dtype.type is not source.dtype.type:
        source = source.view(target.dtype.newbyteorder(source.dtype.byteorder))
    target[...] = source


def reduce(target: Array, terms: Sequence[Array], reduction: Reduction, value: bytes = b"") -> None:
    """Combine terms from first to last, after ``value`` if given. The target may be one of them."""
    ufunc = getattr(np, UFUNCS[reduction.op])
    wide = accumulator(reduction.source or reduction.dtype)
    if value:
        terms = [np.broadcast_to(np.frombuffer(value, wide).reshape(()), target.shape), *terms]
    with np.errstate(all="ignore"):  # an overflow that warned or raised would do so on one rank
        total = terms[0].astype(wide)
        for left, term in zip(range(len(terms) - 1, 0, -1), terms[1:], strict=True):
            combine = np.subtract if left <= reduction.subtracted else ufunc
            combine(total, term, out=total, dtype=wide)
        if reduction.divisor != 1:
            np.divide(total, reduction.divisor, out=total, dtype=wide)
        target[...] = total

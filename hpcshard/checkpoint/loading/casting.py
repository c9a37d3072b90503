"""Casting as ``astype`` does, but never to a dtype that has no room for a value."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...layout.dtypes import accumulator


def cast(values: NDArray[Any], out: NDArray[Any]) -> Any:
    """Fill ``out``, and return the first value that this has destroyed, or None.

    Rounding, and cutting off a fraction, destroy nothing. Overflow does, and so does a dtype
    that lacks NaN, the infinities, or a sign.
    """
    values = _computable(values)
    np.copyto(out, values, casting="unsafe")
    if out.dtype.kind in "iu":
        if values.dtype.kind == "b":
            return None
        # The extremes are NaN if any value is. Python compares integers with floats exactly.
        limits, extremes = np.iinfo(out.dtype), (values.min(), values.max())
        return next((x for x in extremes if not limits.min - 1 < x.item() < limits.max + 1), None)
    if out.dtype.kind == "b":
        destroyed = np.isnan(values)
    elif (finite := np.isfinite(new := _computable(out))).all():
        return None
    else:
        destroyed = ~finite & (new != values) & ~np.isnan(values)
    return values[destroyed][0] if destroyed.any() else None


def first_rounded(integers: NDArray[Any], floats: NDArray[Any]) -> Any:
    """Return the first integer that its float, unless that is NaN, does not equal; or None."""
    past_the_end = floats >= float(np.iinfo(integers.dtype).max)
    rounded = ~np.isnan(floats) & (past_the_end | (floats.astype(integers.dtype) != integers))
    return integers[rounded][0] if rounded.any() else None


def _computable(values: NDArray[Any]) -> NDArray[Any]:
    """Widen the narrow floats, of which not all convert to each other directly."""
    return values.astype(accumulator(values.dtype), copy=False)

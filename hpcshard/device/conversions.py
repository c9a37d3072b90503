"""Tables that convert between float32 and the floats that a compiler or CuPy lacks."""

import functools

import numpy as np

from ..layout.dtypes import FLOAT32, DType, as_bits
from .base import Array

LOST_BITS = 14
"""Of a float32. They matter to bfloat16 and float8 only as "some are set"."""


@functools.cache
def conversion_tables(dtype: DType) -> tuple[Array, Array]:
    """Return the float32 of every bit pattern of ``dtype``, and the way back."""
    patterns = np.arange(1 << 8 * dtype.itemsize).astype(as_bits(dtype))
    floats = (np.arange(1 << 32 - LOST_BITS, dtype=np.uint32) << LOST_BITS).view(FLOAT32)
    with np.errstate(all="ignore"):
        return patterns.view(dtype).astype(FLOAT32), floats.astype(dtype).view(as_bits(dtype))

"""Regions as arrays."""

from typing import Any

import numpy as np

from ..layout.dtypes import as_bits
from ..plan.regions import Region, bytes_of, slices
from .base import Array


def view_of(array: Array, region: Region, xp: Any = np) -> Array:
    """See a region of a buffer, which is an array of ``xp``."""
    if region.dtype is not None:
        packed = array[region.start[0] :][: bytes_of(region.shape, region.dtype)]
        return packed.view(region.dtype if xp is np else as_bits(region.dtype)).reshape(
            region.shape
        )
    if region.along is None:
        return array[slices(region.start, region.shape)]
    first = array[slices(region.start, (1,) * array.ndim)]
    # NumPy passes the dtype through the array interface, which cannot name every float8.
    bits = first.view("uint8") if array.dtype.itemsize == 1 else first
    strides = region.place_in(array.strides)[1]
    return xp.lib.stride_tricks.as_strided(bits, region.shape, strides).view(array.dtype)

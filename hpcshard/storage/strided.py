"""Reading some elements of an array whose bytes lie in a file as they would in memory."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..layout.dtypes import DType
from .files import read_all

_BUFFER_BYTES = 1 << 19  # which stay in the cache until they are copied
_LONGEST_GAP = 1 << 13  # bytes; reading a longer one costs more than another call


def read_strided(
    descriptor: int,
    offset: int,
    strides: Sequence[int],
    raw: DType,
    ranges: Sequence[range],
    out: NDArray[Any],
) -> None:
    """Fill ``out`` from rising indices on each axis. The file's strides fall, as in C order."""
    offset += sum(r.start * stride for r, stride in zip(ranges, strides, strict=True))
    steps = [0, *(r.step * stride for r, stride in zip(ranges, strides, strict=True))]
    out, axis, span = out[None], len(ranges), raw.itemsize
    # One read takes the axes after `axis`, and `count` indices along that one.
    while axis and (length := span + (out.shape[axis] - 1) * steps[axis]) <= _BUFFER_BYTES:
        if out.shape[axis] > 1 and steps[axis] - span > _LONGEST_GAP:
            break
        axis, span = axis - 1, length
    step, row = steps[axis], out[(0,) * axis]
    is_direct = out.dtype == raw and row.flags.c_contiguous and span == step == row[0].nbytes
    count = 1 if not axis or step - span > _LONGEST_GAP else (_BUFFER_BYTES - span) // step + 1
    buffer = np.empty(span + (count - 1) * step, np.uint8)
    values = np.ndarray((count, *row.shape[1:]), raw, buffer, 0, steps[axis:])
    for index in itertools.product(*map(range, out.shape[:axis])):
        start, row = offset + sum(map(operator.mul, index, steps)), out[index]
        if is_direct:
            read_all(descriptor, row.reshape(-1).view(np.uint8), start)
            continue
        for at in range(0, len(row), count):
            some = min(count, len(row) - at)
            read_all(descriptor, buffer[: span + (some - 1) * step], start + at * step)
            row[at : at + some] = values[:some]

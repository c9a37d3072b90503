"""The tensors and arrays of a state, as memory to be filled."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...device.arrays import as_array, same_view
from ...device.seam import Array
from ...layout.dtypes import DType
from ...layout.layout import Layout
from ...layout.values import Shape
from ...storage.contents import Entry
from ...tensor.dist_tensor import DistTensor, adopted
from ..state import has_data
from .rules import naming


class Target(NamedTuple):
    """This rank's part of a tensor, or a whole array."""

    array: Array
    shape: Shape
    dtype: DType
    layout: Layout | None


def target_of(item: Any, entry: Entry) -> Target | None:
    """Take in a tensor or an array that is to be filled; None on a rank outside its mesh."""
    with naming(entry):
        item = adopted(item)
    if not isinstance(item, DistTensor):
        array, dtype = as_array(item, repr(entry.path), writable=True)
        return Target(array, array.shape, dtype, None)
    if item.local is None:
        return None
    array, _ = as_array(item.local, repr(entry.path), writable=True)
    return Target(array, item.shape, item.dtype, item.layout)


def is_tied(item: Any, entry: Entry, filled: Sequence[Array]) -> bool:
    """Tell whether an item is filled through another. Only ranks that hold some of it can deny."""
    if not has_data(item):
        return False
    if (target := target_of(item, entry)) is None:
        return True
    if not target.array.size:
        return math.prod(target.shape) > 0
    return any(same_view(target.array, other) for other in filled)

"""The tensors and arrays of a state, as memory to be filled."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...device.arrays import as_array, overlapping_pairs, same_view
from ...device.base import Array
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


def target_of(item: Any, entry: Entry, *, writable: bool = True) -> Target | None:
    """Take in a tensor or an array that is to be filled; None on a rank outside its mesh."""
    with naming(entry):
        item = adopted(item)
    if not isinstance(item, DistTensor):
        array, dtype = as_array(item, repr(entry.path), writable=writable)
        return Target(array, array.shape, dtype, None)
    if item.local is None:
        return None
    array, _ = as_array(item.local, repr(entry.path), writable=writable)
    return Target(array, item.shape, item.dtype, item.layout)


def untied(absent: Sequence[tuple[Entry, Any]], filled: Sequence[Array]) -> list[Entry]:
    """List the items that are not filled through others. Only ranks that hold some can tell."""
    arrays, tied = list[Array | None]([None] * len(absent)), set()
    for number, (entry, item) in enumerate(absent):
        if has_data(item):
            with contextlib.suppress(TypeError, ValueError):  # such as a tensor without memory
                target = target_of(item, entry, writable=False)
                if target is None or (all(target.shape) and not target.array.size):
                    tied.add(number)
                else:
                    arrays[number] = target.array
    if any(array is not None for array in arrays):
        everything: list[Any] = [*arrays, *filled]
        for one, other in map(sorted, overlapping_pairs(everything)):
            if one < len(absent) <= other and same_view(everything[one], everything[other]):
                tied.add(one)
    return [entry for number, (entry, _) in enumerate(absent) if number not in tied]

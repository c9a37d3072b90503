"""Which torch tensors lie in an array's memory, so that torch can be told of writes to it.

hpcshard writes through NumPy or CuPy, which autograd does not see. The tensors are kept by the
array that owns the memory, and so are found from every view of it, a DistTensor's too.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from ..layout import pytorch
from ..runtime.call_names import users_name
from .base import Array

tensors_by_owner: dict[int, dict[int, Any]] = {}
"""For the id of an array, the tensors in its memory by their ids. Empty in a job without torch."""


def link(array: Array, tensor: Any) -> None:
    """Record that an array was made from a tensor, for as long as it or a view of it lives."""
    if not tensor.is_inference():  # which never takes part in a backward pass
        _tensors_in(array)[id(tensor)] = tensor


def link_result(view: Array, tensor: Any) -> None:
    """Record that a tensor was made from a view that only torch holds, while it does."""
    if not tensor.is_inference():
        tensors, version = _tensors_in(view), pytorch.version_of(tensor)
        tensors[id(version)] = version
        weakref.finalize(view, tensors.pop, id(version))


def mark_written(arrays: Iterable[Array | None], call: str) -> None:
    """Tell torch that a call writes into some arrays. Use it once the ranks have agreed."""
    for array in arrays if tensors_by_owner else ():
        if array is not None and (tensors := tensors_by_owner.get(id(_owner(array)))):
            for tensor in list(tensors.values()):
                pytorch.mark_written(tensor, users_name(call))


@contextlib.contextmanager
def writing(arrays: Iterable[Array | None], call: str) -> Iterator[None]:
    """Mark arrays after the block has made or started a call, unless the ranks have refused it."""
    try:
        yield
    except KeyboardInterrupt:  # the call may still be completed
        mark_written(arrays, call)
        raise
    mark_written(arrays, call)


def _tensors_in(array: Array) -> dict[int, Any]:
    key = id(owner := _owner(array))
    if key not in tensors_by_owner:
        weakref.finalize(owner, tensors_by_owner.pop, key, None)
    return tensors_by_owner.setdefault(key, {})


def _owner(array: Array) -> Array:
    while isinstance(array.base, type(array)):
        array = array.base
    return array

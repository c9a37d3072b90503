"""Memory that shows its misuse: it starts as garbage, and turns to garbage when it is freed."""

import threading
import weakref
from collections import Counter

import numpy as np

POISON = 0xA5

counts = Counter()
"""Bytes copied "to_host" and "to_device", device buffers handed "to_mpi", and so on."""

card = threading.RLock()
"""Threads may share a stream, whose work still runs in order and counts as done only after that."""

busy_streams = weakref.WeakSet()
_pinned = weakref.WeakSet()


def poisoned(shape, dtype):
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[...] = POISON
    return array


class _OnDevice:
    """The owner of device memory. As in a pool, it outlasts the kernels that know its address."""

    def __init__(self, memory):
        self.__array_interface__ = memory.__array_interface__
        weakref.finalize(self, _free, memory).atexit = False
        counts["allocated"] += memory.nbytes


def _free(memory):
    with card:
        for stream in list(busy_streams):
            stream._freed.append(memory)


def on_device(shape, dtype):
    memory = poisoned(shape, dtype)
    flat = np.asarray(_OnDevice(memory.reshape(-1).view(np.uint8)))
    return flat.view(dtype).reshape(memory.shape)


class _Pinned:
    """The owner of pinned memory. Queued copies hold the memory but not this, as on a real GPU."""

    def __init__(self, memory):
        self.memory = memory
        self.__array_interface__ = memory.__array_interface__
        weakref.finalize(self, memory.reshape(-1).view(np.uint8).fill, POISON)


def empty_pinned(shape, dtype=float, order="C"):
    owner = _Pinned(poisoned(shape, dtype))
    with card:
        _pinned.add(owner)
    counts["pinned_allocations"] += 1
    return np.asarray(owner)


def by_address(array):
    """Return another view of a pinned array, which does not keep it allocated; else None."""
    with card:
        owners = list(_pinned)
    for owner in owners:
        if np.may_share_memory(array, owner.memory):
            offset = array.ctypes.data - owner.memory.ctypes.data
            return np.ndarray(array.shape, array.dtype, owner.memory, offset, array.strides)
    return None

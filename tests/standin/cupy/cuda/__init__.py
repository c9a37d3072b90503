"""Devices, and streams that do no work until somebody waits for it."""

import threading
from collections import deque

import numpy as np

from .. import _memory
from .._memory import busy_streams, card, counts
from . import compiler, function, nvtx, runtime

__all__ = ["compiler", "function", "nvtx", "runtime"]


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self._queue, self._queued, self._finished = deque(), 0, 0
        self._freed = []
        self.ptr = runtime._handle_of(self)

    def _add(self, work):
        with card:
            self._queue.append(work)
            self._queued += 1
            busy_streams.add(self)

    def _run(self, until):
        with card:
            while self._finished < until:
                self._finished += 1
                self._queue.popleft()()
            if not self._queue:
                busy_streams.discard(self)
                self._freed.clear()

    def synchronize(self):
        counts["synchronisations"] += 1
        self._run(self._queued)

    def record(self, event=None):
        event = event or Event()
        event._stream, event._place, event._asked = self, self._queued, False
        return event

    def wait_event(self, event):
        stream, place = event._stream, event._place
        self._add(lambda: stream._run(place))

    def use(self):
        _state.stream = self
        return self

    def __enter__(self):
        _state.stack.append(self)
        return self.use()

    def __exit__(self, *args):
        _state.stack.pop()
        _state.stack[-1].use()  # as CuPy does, which forgets any use() from before


class Event:
    def __init__(self, block=False, disable_timing=False):
        self._stream = None
        self.ptr = runtime._handle_of(self)

    @property
    def done(self):
        """False at first, so that code which asks only once goes wrong."""
        if self._asked:
            self._stream._run(self._place)
        counts["fences"] += not self._asked
        self._asked = True
        with card:
            return self._stream._finished >= self._place

    def synchronize(self):
        counts["synchronisations"] += 1
        self._stream._run(self._place)


class Device:
    compute_capability = property(lambda self: "90")

    def __init__(self, device=None):
        self.id = runtime.getDevice() if device is None else device

    def use(self):
        if self.id >= runtime.getDeviceCount():
            raise runtime.CUDARuntimeError(101)
        runtime._current.device = self.id
        return self

    def __enter__(self):
        self._previous = runtime.getDevice()
        counts["device_switches"] += 1
        return self.use()

    def __exit__(self, *args):
        runtime._current.device = self._previous


_default = Stream()


class _State(threading.local):
    def __init__(self):
        self.stream, self.stack = _default, [_default]


_state = _State()


def get_current_stream(device_id=-1):
    return _state.stream


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self._data = runtime._memory_at(ptr)[:size]
        assert self._data.size == size


class MemoryPointer:
    def __init__(self, mem, offset):
        self._data = mem._data[offset:]


class PinnedMemory:
    def __init__(self, size):
        self.size, self._data = size, _memory.empty_pinned(size, np.uint8)


def PinnedMemoryPointer(mem, offset):
    return memoryview(mem._data[offset:])

"""Devices, and streams that do no work until somebody waits for it."""

import os
import threading
import types
from collections import deque

from ._memory import counts


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self._queue, self._queued, self._finished = deque(), 0, 0

    def _add(self, work):
        self._queue.append(work)
        self._queued += 1

    def _run(self, until):
        while self._finished < until:
            self._finished += 1
            self._queue.popleft()()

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

    @property
    def done(self):
        """False at first, so that code which asks only once goes wrong."""
        if self._asked:
            self._stream._run(self._place)
        counts["fences"] += not self._asked
        self._asked = True
        return self._stream._finished >= self._place

    def synchronize(self):
        counts["synchronisations"] += 1
        self._stream._run(self._place)


class Device:
    def __init__(self, device=None):
        self.id = _state.device if device is None else device

    def use(self):
        if self.id >= _count():
            raise CUDARuntimeError(101)
        _state.device = self.id
        return self

    def __enter__(self):
        self._previous = _state.device
        return self.use()

    def __exit__(self, *args):
        _state.device = self._previous


_default = Stream()


class _State(threading.local):
    def __init__(self):
        self.device, self.stream, self.stack = 0, _default, [_default]


_state = _State()


def get_current_stream(device_id=-1):
    return _state.stream


def _count():
    if os.environ.get("STANDIN_GPUS") == "no driver":
        raise CUDARuntimeError(35)
    gpus = int(os.environ.get("STANDIN_GPUS", "2"))
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        gpus = min(gpus, len(visible.replace(",", " ").split()))
    if not gpus:
        raise CUDARuntimeError(100)
    return gpus


runtime = types.SimpleNamespace(
    getDeviceCount=_count, getDevice=lambda: _state.device, free=lambda ptr: None
)

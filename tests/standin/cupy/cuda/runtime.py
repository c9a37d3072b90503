"""Devices, and raw memory whose IPC handles are those of real shared memory.

STANDIN_IPC spoils it: "no handle" and "no access" make a call fail, and "stale" opens other memory.
"""

import fcntl
import mmap
import os
import threading
import weakref

import numpy as np

_current = threading.local()
_own, _opened = {}, {}  # by address: a descriptor, and the memory
_handles = weakref.WeakValueDictionary()  # of streams and events


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


def getDeviceCount():
    if os.environ.get("STANDIN_GPUS") == "no driver":
        raise CUDARuntimeError(35)
    gpus = int(os.environ.get("STANDIN_GPUS", "2"))
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        gpus = min(gpus, len(visible.replace(",", " ").split()))
    if not gpus:
        raise CUDARuntimeError(100)
    return gpus


def getDevice():
    return getattr(_current, "device", 0)


def memGetInfo():
    total = int(os.environ.get("STANDIN_GPU_BYTES", 80 << 30))
    return total, total


def malloc(size):
    descriptor = os.memfd_create("gpu")
    os.ftruncate(descriptor, size)
    return _map(descriptor, _own)


def free(ptr):
    if ptr:
        descriptor, _ = _own.pop(ptr)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.write(2, b"memory was freed while another process had it open\n")
            os.abort()
        os.close(descriptor)


def ipcGetMemHandle(devPtr):
    if os.environ.get("STANDIN_IPC") == "no handle":
        raise CUDARuntimeError(801)
    return f"/proc/{os.getpid()}/fd/{_own[devPtr][0]}".encode().ljust(64, b"\0")


def ipcOpenMemHandle(handle):
    path = handle.rstrip(b"\0").decode()
    assert len(handle) == 64 and not path.startswith(f"/proc/{os.getpid()}/")
    if os.environ.get("STANDIN_IPC") == "no access":
        raise CUDARuntimeError(217)
    if os.environ.get("STANDIN_IPC") == "stale":
        descriptor = os.memfd_create("stale")
        os.ftruncate(descriptor, os.stat(path).st_size)
    else:
        descriptor = os.open(path, os.O_RDWR)
    if any(os.path.sameopenfile(descriptor, other) for other, _ in _opened.values()):
        raise CUDARuntimeError(208)  # already mapped
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    return _map(descriptor, _opened)


def ipcCloseMemHandle(devPtr):
    descriptor, _ = _opened.pop(devPtr)
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def eventRecord(event, stream):
    _handles[stream].record(_handles[event])


def streamWaitEvent(stream, event):
    _handles[stream].wait_event(_handles[event])


def _handle_of(thing):
    _handles[id(thing)] = thing
    return id(thing)


def _map(descriptor, registry):
    memory = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
    registry[memory.ctypes.data] = descriptor, memory
    return memory.ctypes.data


def _memory_at(address):
    return (_own.get(address) or _opened[address])[1]

"""GPU memory that the ranks of a node open in each other's processes, through CUDA IPC."""

import ctypes

import cupy
import numpy as np

from .base import Array
from .cuda import Cuda


def memory_of(gpu: Cuda) -> int:
    """Return the size of the card's memory."""
    with gpu.current():
        return int(cupy.cuda.runtime.memGetInfo()[1])


class SharedBlocks:
    """One block of this rank's, outside any pool, and those of the peers that it has opened."""

    def __init__(self, gpu: Cuda, nbytes: int) -> None:
        self._gpu = gpu
        self.peers: dict[int, Array] = {}
        with self._gpu.current():
            address = cupy.cuda.runtime.malloc(nbytes)
            try:
                self.handle: bytes = cupy.cuda.runtime.ipcGetMemHandle(address)
            except Exception:
                cupy.cuda.runtime.free(address)
                raise
            self.own = self._as_array(address, nbytes)

    def open(self, peer: int, handle: bytes, nbytes: int) -> None:
        """Map a peer's block, which also enables access to the peer's card."""
        with self._gpu.current():
            self.peers[peer] = self._as_array(_open(handle), nbytes)

    def close_peers(self) -> None:
        """Unmap the peers' blocks. No kernel may still be reading them."""
        with self._gpu.current():
            while self.peers:
                cupy.cuda.runtime.ipcCloseMemHandle(self.peers.popitem()[1].data.ptr)

    def free(self) -> None:
        """Free the own block, once all its readers have closed it."""
        with self._gpu.current():
            cupy.cuda.runtime.free(self.own.data.ptr)

    def _as_array(self, address: int, nbytes: int) -> Array:
        memory = cupy.cuda.UnownedMemory(address, nbytes, None, self._gpu.index)
        return cupy.ndarray(nbytes, np.uint8, cupy.cuda.MemoryPointer(memory, 0))


def _open(handle: bytes) -> int:
    """Return the address at which another process's block is mapped."""
    try:
        return int(cupy.cuda.runtime.ipcOpenMemHandle(handle))
    except OverflowError:  # CuPy 14.3.0 refuses bytes over 127, but it comes with cuda.bindings
        from cuda.bindings import runtime

        theirs = runtime.cudaIpcMemHandle_t()
        ctypes.memmove(theirs.getPtr(), handle, len(handle))
        status, address = runtime.cudaIpcOpenMemHandle(
            theirs, runtime.cudaIpcMemLazyEnablePeerAccess
        )
        cupy.cuda.runtime.check_status(status)
        return int(address)

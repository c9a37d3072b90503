"""GPU memory that the ranks of a node open in each other's processes, through CUDA IPC."""

import cupy
import numpy as np

from .cuda import Cuda
from .seam import Array


def memory_of(gpu: Cuda) -> int:
    """Return the size of the card's memory."""
    with cupy.cuda.Device(gpu.index):
        return int(cupy.cuda.runtime.memGetInfo()[1])


class SharedBlocks:
    """One block of this rank's, outside any pool, and those of the peers that it has opened."""

    def __init__(self, gpu: Cuda, nbytes: int) -> None:
        self._index = gpu.index
        self.peers: dict[int, Array] = {}
        with cupy.cuda.Device(self._index):
            address = cupy.cuda.runtime.malloc(nbytes)
            try:
                self.handle: bytes = cupy.cuda.runtime.ipcGetMemHandle(address)
            except RuntimeError:
                cupy.cuda.runtime.free(address)
                raise
            self.own = self._as_array(address, nbytes)

    def open(self, peer: int, handle: bytes, nbytes: int) -> None:
        """Map a peer's block, which also enables access to the peer's card."""
        with cupy.cuda.Device(self._index):
            self.peers[peer] = self._as_array(cupy.cuda.runtime.ipcOpenMemHandle(handle), nbytes)

    def close_peers(self) -> None:
        """Unmap the peers' blocks. No kernel may still be reading them."""
        with cupy.cuda.Device(self._index):
            while self.peers:
                cupy.cuda.runtime.ipcCloseMemHandle(self.peers.popitem()[1].data.ptr)

    def free(self) -> None:
        """Free the own block, once all its readers have closed it."""
        with cupy.cuda.Device(self._index):
            cupy.cuda.runtime.free(self.own.data.ptr)

    def _as_array(self, address: int, nbytes: int) -> Array:
        memory = cupy.cuda.UnownedMemory(address, nbytes, None, self._index)
        return cupy.ndarray(nbytes, np.uint8, cupy.cuda.MemoryPointer(memory, 0))

"""Loads what the compiler has built, and queues its kernel on the current stream."""

import ctypes

import numpy as np

from .._memory import counts


class Module:
    def load(self, cubin):
        self._library = ctypes.PyDLL(cubin.decode())  # holding the GIL: blockIdx is a global

    def get_function(self, name):
        from . import get_current_stream

        kernel = getattr(self._library, f"launch_{name}")
        size = ctypes.c_ulong.in_dll(self._library, "argument_bytes").value

        def launch(grid, block, args):
            (blocks,), (threads,), (argument,) = grid, block, args
            assert 0 < blocks < 2**31 and 0 < threads <= 1024
            assert type(argument) is np.void and argument.nbytes == size <= 4096
            by_value = (ctypes.c_longlong * (size // 8)).from_buffer_copy(argument.tobytes())
            counts["launches"] += 1
            get_current_stream()._add(lambda: kernel(blocks, threads, by_value))

        return launch

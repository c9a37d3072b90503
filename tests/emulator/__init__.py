"""Runs the real CuPy without a card. Import it before CuPy, or put autostart/ on PYTHONPATH.

All of CuPy's Python and Cython runs as it is, with its own kernels, pools, streams and IPC handles.
Below it, runtime.cpp replaces CUDA, g++ replaces NVRTC, and NumPy replaces cuBLAS and cuFFT.

There are two cards. By default their streams do nothing until someone waits for them. With
``EMULATOR_STREAMS=eager`` the non-blocking ones run at once, and only the default stream is late.
Each way finds races that the other hides.
"""

import contextlib
import os

from .runtime import counts, library, settings

# CUB and Thrust come as machine code for real cards. And a "cubin" must not enter the user's cache.
os.environ.update(CUPY_ACCELERATORS="", CUPY_CACHE_IN_MEMORY="1")

import cupy
import numpy as np

from . import compiler

__all__ = ["compiler", "counts", "holding", "make_mpi_cuda_aware", "settings"]

_mpi_is_aware = False


def make_mpi_cuda_aware(*, without_blocking):
    """Have the running job give MPI device pointers. Any MPI can read the emulator's."""
    from hpcshard.device.selection import current_devices

    global _mpi_is_aware
    _mpi_is_aware = current_devices().aware = True
    current_devices().aware_without_blocking = without_blocking


@contextlib.contextmanager
def holding(stream):
    """Keep a stream busy: its work runs only if the host blocks for it, or another stream waits."""
    library.emulator_hold(stream.ptr, True)
    try:
        yield
    finally:
        library.emulator_hold(stream.ptr, False)


def _allocate(nbytes):
    memory = cupy.get_default_memory_pool().malloc(nbytes)
    library.emulator_spoil(memory.ptr, nbytes, cupy.cuda.get_current_stream().ptr)
    return memory


def _export(array, *, stream=None, export=cupy.ndarray.__dlpack__, **options):
    if stream == -1:  # only mpi4py asks for no ordering
        assert _mpi_is_aware, "a device pointer went to an MPI that is not CUDA-aware"
        counts.to_mpi += 1
    return export(array, stream=stream, **options)


def _by_numpy(function):
    """Do on the host, behind the current stream, what counts as one launch."""

    def call(*arrays, **options):
        assert all(array.device == cupy.cuda.Device() for array in arrays), (
            "another card is current"
        )
        counts.launches += 1
        # "get" would make them contiguous too, but then undo a stream's use().
        dense = [array if array.flags.c_contiguous else array.copy() for array in arrays]
        return cupy.asarray(function(*(array.get() for array in dense), **options))

    return call


def _matmul(a, b):
    if a.dtype.name != "bfloat16":
        return np.matmul(a, b)
    assert a.ndim == b.ndim == 2, "on a card, products of stacks of bfloat16 crash"
    return np.matmul(a, b, dtype=np.float32).astype(a.dtype)


cupy.cuda.compiler._compile_using_nvrtc_no_warning = compiler.compile_kernels
cupy.cuda.compiler._preprocess = lambda *_: ""  # it only names NVRTC's version, for CuPy's cache
cupy.cuda.set_allocator(_allocate)
cupy.ndarray.__dlpack__ = _export
cupy.matmul = cupy.ndarray.__matmul__ = _by_numpy(_matmul)
for _name in "fft", "ifft", "rfft", "irfft", "fftn", "ifftn", "rfftn", "irfftn":
    setattr(cupy.fft, _name, _by_numpy(getattr(np.fft, _name)))


def use_numpy_for_cosine_transforms():
    """CuPy builds them on these two. Its module is slow to import, so a test has to ask."""
    from cupyx.scipy.fft import _fft

    _fft.fft = lambda x, overwrite_x, **options: cupy.fft.fft(x, **options)
    _fft.ifft = lambda x, overwrite_x, **options: cupy.fft.ifft(x, **options)

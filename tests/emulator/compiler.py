"""Takes NVRTC's place: g++ builds a kernel's real source as a library, which runtime.cpp runs."""

import re
from pathlib import Path

import cupy
import nvidia.cuda_nvcc

from .building import HERE, BuildError, build, cached

has_bfloat16_headers = True
"""Before CUDA 12.2, CuPy can store bfloat16 but not compile kernels for it."""

_HEADERS = [(HERE / name).read_text() for name in ("kernel.h", "launch.h")]
_ENTRY = re.compile(r'extern "C"\s+__global__\s+void\s+(\w+)')
_INCLUDE = re.compile(r"^\s*#include\s*[<\"](.*)[>\"]", re.M)
# The process has the C and C++ libraries already, and looking into them is half of a link's time.
_LIBRARY = "-shared", "-nostdlib", "-Wl,-Bsymbolic"
_CUPYS = "-O0", "-w", "-fpermissive", "-fno-gnu-unique", "-fno-exceptions"
# A misaligned access is an error on a card, so it traps here.
_OURS = (
    *("-O1", "-w", "-ffp-contract=off", "-fno-strict-aliasing"),
    *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),
)


def compile_kernels(source, options=(), *_, **__):
    """Return what CuPy takes for a cubin, and for the mangled names."""
    try:
        library = _cupys(source, options) if "cupy/carray.cuh" in source else _ours(source, options)
    except BuildError as error:
        raise cupy.cuda.compiler.CompileException(str(error), source, "", options) from None
    return bytes(library) + b"\0", None


def _ours(source, options):
    assert "--fmad=false" in options, "g++ is told not to contract, so NVRTC has to be as well"
    # Each of the threads would copy the 4 KiB of the argument.
    source = re.sub(r"(void \w+\(const __grid_constant__ \w+)", r"\1&", source)
    text = f'#include "kernel.h"\n{source}{_entries(source)}'
    return build(cached([text, _HEADERS, _OURS], ".so"), text, *_OURS, *_LIBRARY)


def _cupys(source, options):
    headers = [name for name in _INCLUDE.findall(source) if name != "cupy/atomics.cuh"]
    if "cupy/bfloat16.cuh" in headers and not has_bfloat16_headers:
        raise BuildError("cuda_bf16.h is too old")
    text = _INCLUDE.sub("", source) + _entries(source)
    library = cached([text, headers, _HEADERS, _CUPYS, cupy.__version__], ".so")
    if not library.exists():
        folders = [option for option in options if option.startswith("-I")]
        folders.append(f"-I{Path(nvidia.cuda_nvcc.__path__[0]) / 'include'}")
        header = _precompiled(headers, folders)
        build(library, text, *_CUPYS, *folders, "-include", header, *_LIBRARY)
    return library


def _precompiled(headers, folders):
    """Most of a kernel's time would go to its headers, of which there are only a few sets."""
    text = "".join(f"#include <{name}>\n" for name in ("kernel.h", *headers))
    path = cached([text, _HEADERS, _CUPYS, cupy.__version__], ".gch")
    return build(path, text, *_CUPYS, *folders, "-xc++-header").with_suffix("")


def _entries(source):
    """Describe each kernel to the runtime."""
    # One thread can do all turns of a loop, unless it returns from within, as searchsorted does.
    loops = "CUPY_FOR" in source and "searchsorted" not in source
    threads = "INTERLEAVED" if "__syncthreads" in source else "ONLY_ONE" if loops else "IN_TURN"
    return "".join(
        f'\nextern "C" const Kernel kernel_{name} = Entry<{name}>::kernel({threads});'
        for name in _ENTRY.findall(source)
    )

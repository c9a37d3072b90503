"""Compiling hpcshard's own CUDA source, on first use, and launching it."""

import functools
import math
from collections.abc import Sequence
from importlib import resources
from typing import Any

import cupy
import numpy as np

from ..layout.dtypes import DType
from ..layout.values import MOST_AXES
from .base import Array
from .tables import THREADS, Variant, float_kind

# Contracting a product and a sum would round otherwise than the host does.
OPTIONS = "--std=c++17", "--fmad=false"

_TAKES_VOID = np.lib.NumpyVersion(cupy.__version__) >= "14.1.0"
_ENTRY_POINTS = {"boxes.cu": "boxes", "random.cu": "random_values"}
_RANDOM_REQUEST = np.dtype(
    [
        *[(name, "u8") for name in ("at", "count", "first")],
        *[(name, "i8", MOST_AXES) for name in ("extent", "index_step", "step")],
        ("keys", "u8", 4),
        ("float8", "u8", 2),
        *[(name, "u4") for name in ("axes", "bits")],
    ]
)


def source_of(file: str, variant: Variant) -> str:
    """Put together the text of one build of a kernel."""
    macros = "".join(f"#define {name} {value}\n" for name, value in variant)
    folder = resources.files(__package__)
    return macros + "".join((folder / name).read_text() for name in ("values.h", file))


def launch(file: str, variant: Variant, blocks: int, argument: Array) -> None:
    """Queue a kernel on the current stream. Its argument is the bytes of an array's one element."""
    # A scalar launches three times as fast as an array, but CuPy takes it only since 14.1.
    _compiled(file, variant)((blocks,), (THREADS,), (argument[0] if _TAKES_VOID else argument,))


def random_variant(dtype: DType) -> Variant:
    """Choose the build of random.cu for a dtype."""
    return ("AXES", MOST_AXES), ("KIND", float_kind(dtype))


def launch_random(
    target: Array,
    dtype: DType,
    indices: tuple[int, Sequence[int]],
    keys: Sequence[int],
    bits: int,
    float8: tuple[int, int],
) -> None:
    """Fill an array whose global ``indices`` are given as the first, and a step for each axis."""
    request, axes = np.zeros(1, _RANDOM_REQUEST), target.ndim
    request["at"], request["count"], request["first"] = target.data.ptr, target.size, indices[0]
    request["extent"][0, :axes] = target.shape
    request["index_step"][0, :axes] = indices[1]
    request["step"][0, :axes] = target.strides
    request["keys"][0, : len(keys)] = np.array(keys, np.uint64)
    request["float8"], request["axes"], request["bits"] = float8, axes, bits
    argument = request.view(f"V{request.itemsize}")
    launch("random.cu", random_variant(dtype), math.ceil(target.size / THREADS), argument)


@functools.cache
def _compiled(file: str, variant: Variant) -> Any:
    # RawKernel would flush subnormal float32 values to zero, even with --ftz=false.
    binary, _ = cupy.cuda.compiler.compile_using_nvrtc(source_of(file, variant), OPTIONS)
    module = cupy.cuda.function.Module()
    module.load(binary)
    return module.get_function(_ENTRY_POINTS[file])

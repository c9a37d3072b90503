"""The dtypes that tensors can have, and the reductions that are defined on each."""

import functools
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from . import pytorch

DType = np.dtype[Any]

_PLAIN = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
]
_EXTENDED = ["bfloat16", *(name for name in dir(ml_dtypes) if name.startswith("float8_"))]

EXTENDED = frozenset(np.dtype(getattr(ml_dtypes, name)) for name in _EXTENDED)
"""The dtypes from ml_dtypes, which HDF5, DLPack and CuPy know little of."""

DTYPES: dict[str, DType] = {name: np.dtype(name) for name in _PLAIN + _EXTENDED}
NAMES = {dtype: name for name, dtype in DTYPES.items()}  # dtype.name takes microseconds
FLOAT32 = DTYPES["float32"]

UFUNCS = {
    "sum": "add",
    "prod": "multiply",
    "max": "maximum",
    "min": "minimum",
    "avg": "add",
    "any": "logical_or",
    "all": "logical_and",
}
"""The reductions, and the name of the NumPy or CuPy function that combines two values in each."""

IDENTITIES = {"sum": 0, "prod": 1}
"""For the other reductions, repeating a value does not change the result."""


def as_dtype(dtype: DTypeLike | None) -> DType:
    """Return the native form of a supported dtype."""
    try:
        found = np.dtype(pytorch.dtype_name(dtype) or dtype)
    except (TypeError, ValueError, SyntaxError, OverflowError):  # NumPy parses "(2,)f4" as Python
        raise TypeError(f"{dtype!r} is not a dtype") from None
    native = found if found.isnative else found.newbyteorder("=")
    if native not in NAMES:
        raise TypeError(
            f"dtype {found} is not supported; use bool, an integer, float16/32/64, "
            "complex64/128, bfloat16 or a float8"
        )
    return DTYPES[NAMES[native]]


def is_supported(dtype: DType) -> bool:
    """Tell whether `as_dtype` accepts a dtype."""
    return (dtype if dtype.isnative else dtype.newbyteorder("=")) in NAMES


@functools.cache
def accumulator(dtype: DType) -> DType:
    """Return the dtype in which values of ``dtype`` are reduced."""
    return FLOAT32 if dtype in EXTENDED or dtype == np.float16 else dtype


def as_bits(dtype: DType) -> DType:
    """Return the unsigned integers that stand in for an extended dtype; other dtypes stay."""
    return DTYPES[f"uint{8 * dtype.itemsize}"] if dtype in EXTENDED else dtype


def check_op(op: str, dtype: DType) -> None:
    """Refuse a reduction that has no meaning for a dtype."""
    if op == "avg" and dtype.kind in "biu":
        raise ValueError(f"'avg' needs floating-point values, but the dtype is {dtype}; use 'sum'")
    if op in ("max", "min") and dtype.kind == "c":
        raise ValueError(f"{op!r} needs values that have an order, but the dtype is {dtype}")
    if op in ("any", "all") and dtype.kind != "b":
        raise ValueError(f"{op!r} needs bool values, but the dtype is {dtype}")
    if op == "sum" and NAMES[dtype] == "float8_e8m0fnu":
        raise ValueError(f"'sum' needs a dtype that has a zero, but {dtype} has none")

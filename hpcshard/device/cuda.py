"""Arrays in GPU memory, through CuPy. Importing this module imports CuPy."""

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from ..layout.dtypes import DTYPES, EXTENDED, FLOAT32, DType, accumulator, as_bits
from ..layout.values import Shape
from . import kernels
from .base import Array, Buffers
from .card import Card
from .conversions import LOST_BITS, conversion_tables

_BFLOAT16 = DTYPES["bfloat16"]


class Cuda(Card):
    """This rank's GPU, as a `Device`."""

    name = "cuda"
    xp: Any = cupy

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.spare: dict[bool, list[Buffers]] = {False: [], True: []}
        """Idle buffers, by whether their wire is on the GPU."""
        self._spare_pinned: list[Any] = []
        self._tables: dict[DType, tuple[Array, Array]] = {}

    def storage(self, dtype: DType) -> DType:
        return self._bfloat16 if dtype == _BFLOAT16 else as_bits(dtype)

    def computable(self, dtype: DType, ufunc: str | None = None) -> DType:
        if ufunc and dtype == _BFLOAT16 and self._computes_bfloat16:
            loops = getattr(getattr(cupy, ufunc, None), "types", ())
            if any(set(loop) == {dtype.char, "-", ">"} for loop in loops):
                return dtype
        return FLOAT32 if dtype in EXTENDED else dtype

    def empty(self, shape: Shape, dtype: DType) -> Array:
        with self.current():
            return cupy.empty(shape, self.storage(dtype))

    def cast(self, array: Array, dtype: DType, to: DType) -> Array:
        if dtype == to:
            return array
        if dtype == _BFLOAT16 and self._computes_bfloat16:
            array = array.astype(FLOAT32)
        elif dtype in EXTENDED:
            array = cupy.take(self._table(dtype)[0], as_integers(array))
        if to not in EXTENDED:
            return array.astype(to, copy=False)
        array = array.astype(FLOAT32, copy=False)
        if to == _BFLOAT16 and self._computes_bfloat16:
            return array.astype(to)
        # Rounding to odd first leaves the final rounding as NumPy's, whatever the format.
        bits = array.view(np.uint32)
        index = (bits >> LOST_BITS) | ((bits & ((1 << LOST_BITS) - 1)) != 0)
        return cupy.take(self._table(to)[1], index).view(self.storage(to))

    def matmul(self, left: Array, right: Array, dtypes: tuple[DType, DType], to: DType) -> Array:
        # In bfloat16, CuPy 14 may crash on stacks of matrices, and leaves cuBLAS, which adds in
        # float32, out of a product that is a single number.
        rows = math.prod(left.shape[:-1])
        is_plain = right.ndim == 2 and rows * right.shape[1] > 1 and left.size > 0
        if is_plain and {*dtypes, to} == {_BFLOAT16} and self._multiplies_bfloat16:
            product = cupy.matmul(left.reshape(rows, -1), right)
            return product.reshape(*left.shape[:-1], right.shape[1])
        wide = accumulator(to)
        product = cupy.matmul(self.cast(left, dtypes[0], wide), self.cast(right, dtypes[1], wide))
        return self.cast(cupy.asarray(product), wide, to)

    def random(
        self,
        target: Array,
        dtype: DType,
        indices: tuple[int, Sequence[int]],
        keys: Sequence[int],
        bits: int,
    ) -> None:
        """Fill a box with the values of `hpcshard.random`; ``bits`` is 0 for normal ones."""
        kernels.launch_random(target, dtype, indices, keys, bits, self.float8_tables(dtype))

    def float8_tables(self, dtype: DType | None) -> tuple[int, int]:
        """Return the addresses of the tables with which kernels convert a float8, else zeros."""
        if dtype is None or dtype not in EXTENDED or dtype.itemsize > 1:
            return 0, 0
        decode, encode = self._table(dtype)
        return decode.data.ptr, encode.data.ptr

    def download_all(self, arrays: Sequence[Array], targets: Sequence[Array]) -> None:
        """Copy arrays into contiguous host arrays, with one wait for all."""
        with self.current():
            for array, target in zip(arrays, targets, strict=True):
                dense(as_integers(array)).get(out=as_integers(target), blocking=False)
            cupy.cuda.get_current_stream().synchronize()

    def borrow_pinned(self, nbytes: int) -> Array:
        """Return pinned bytes. Once no array refers to them, they are kept for the next time."""
        memory = self._spare_pinned.pop() if self._spare_pinned else None
        if memory is None or memory.size < nbytes:
            memory = None  # freed first, so that there never are both
            try:
                with self.current():
                    memory = cupy.cuda.PinnedMemory(nbytes)
            except cupy.cuda.runtime.CUDARuntimeError:  # a system may limit what is pinned
                return np.empty(nbytes, np.uint8)
        array = bytes_in(memory)[:nbytes]
        weakref.finalize(array.base, self._keep_pinned, memory)
        return array

    def _keep_pinned(self, memory: Any) -> None:
        self._spare_pinned = [max([memory, *self._spare_pinned], key=lambda kept: kept.size)]

    @functools.cached_property
    def _bfloat16(self) -> DType:
        """CuPy has bfloat16 since version 14, and no float8."""
        try:
            with self.current():
                return DTYPES[cupy.empty(0, _BFLOAT16).dtype.name]
        except (TypeError, ValueError):
            return DTYPES["uint16"]

    @functools.cached_property
    def _computes_bfloat16(self) -> bool:
        """Its kernels for bfloat16 compile only with the headers of CUDA 12.2 or later."""
        if self._bfloat16 != _BFLOAT16:
            return False
        try:
            cupy.zeros(1, FLOAT32).astype(_BFLOAT16)
        except cupy.cuda.compiler.CompileException:
            return False
        return True

    @functools.cached_property
    def _multiplies_bfloat16(self) -> bool:
        """cuBLAS does that from compute capability 8.0 on."""
        return self.capability >= 80 and self._computes_bfloat16

    def _table(self, dtype: DType) -> tuple[Array, Array]:
        """Return a dtype's `conversion_tables` on the GPU."""
        if dtype not in self._tables:
            tables = conversion_tables(dtype)
            on_gpu = cupy.asarray(tables[0]), cupy.asarray(tables[1])
            cupy.cuda.get_current_stream().synchronize()  # once, as other streams will read them
            self._tables.setdefault(dtype, on_gpu)
        return self._tables[dtype]


def bytes_in(memory: Any) -> Array:
    """See pinned memory as an array. That of CuPy's pool is rounded up to a power of two."""
    return np.frombuffer(cupy.cuda.PinnedMemoryPointer(memory, 0), np.uint8, memory.size)


def dense(array: Array) -> Array:
    """Make an array contiguous before a download: ``get`` would, but undo a stream's ``use()``."""
    return array if array.flags.c_contiguous else array.copy()


def as_integers(array: Array) -> Array:
    """See bfloat16 and float8 as integers, for which CuPy has every kernel."""
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    if native not in EXTENDED:
        return array
    return array.view(as_bits(native) if array.dtype.isnative else as_bits(native).newbyteorder())

"""Checking the arrays that a Program is run on."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..device.arrays import as_array, comparison_with, overlapping_pairs
from ..device.base import Array
from ..device.selection import device_of
from ..engine.symbols import Symbol
from ..layout.dtypes import DType
from ..runtime.job import current_job
from ..tensor.dist_tensor import as_tensor, is_known


class Inputs:
    """Matches arrays to a Program's inputs.

    The arrays that passed last time are only compared with how they were then.
    """

    def __init__(self, inputs: Sequence[Symbol], written: set[int]) -> None:
        self._inputs, self._written = inputs, written
        self._names = [symbol.name for symbol in inputs]
        self._tensors = [symbol for symbol in inputs if symbol.layout is not None]
        self._passed: list[int] = []
        self._watched: list[weakref.ref[Array]] = []
        self._are_unchanged: Callable[[Sequence[Any]], bool] = bool
        self.aliases: list[tuple[int, int]] = []
        """The pairs of inputs that share memory, as of the last call of `arrays`."""

    def arrays(self, feeds: Mapping[str, Any]) -> list[Array | None]:
        """Return the local array of each input."""
        if not isinstance(feeds, Mapping):
            raise TypeError(
                f"run takes a dict from input names to arrays, not {type(feeds).__name__}"
            )
        try:
            values = list(map(feeds.__getitem__, self._names))
        except KeyError:
            values = []
        if not len(values) == len(feeds) == len(self._names):
            missing, extra = set(self._names) - feeds.keys(), feeds.keys() - set(self._names)
            raise ValueError(f"inputs {sorted(missing)} are missing, and {list(extra)} are unknown")
        for symbol in self._tensors:
            values[symbol.number] = _local_of(values[symbol.number], symbol)
        if list(map(id, values)) != self._passed or not self._are_unchanged(values):
            self._check(values)
        return values

    def _check(self, values: list[Any]) -> None:
        self._passed = []
        for symbol, value in zip(self._inputs, values, strict=True):
            if symbol.layout is not None and value is None:
                continue
            what = f"input {symbol.name!r}"
            array, dtype = as_array(value, what, writable=symbol.number in self._written)
            if not _fits(symbol, array, dtype):
                raise ValueError(f"{what} is {dtype} {array.shape}, but was declared as {symbol!r}")
            values[symbol.number] = array
        owners = {id(v) for v in values if type(v) is np.ndarray and v.base is None}
        self.aliases = [] if len(owners) == len(values) else overlapping_pairs(values)
        self._are_unchanged = comparison_with(values, self._written)
        # Another array may get the id of one that is gone.
        passed = self._passed = list(map(id, values))
        self._watched = [weakref.ref(v, lambda _: passed.clear()) for v in values if v is not None]


def _fits(symbol: Symbol, array: Array, dtype: DType) -> bool:
    if symbol.layout is None:
        return symbol.admits(array.shape) and dtype == symbol.dtype
    fits_dtype = dtype in (symbol.dtype, device_of(array).storage(symbol.dtype))
    return fits_dtype and array.shape == symbol.layout.local_shape(current_job().rank)


def _local_of(value: Any, symbol: Symbol) -> Array | None:
    assert symbol.layout is not None
    value = None if value is None else as_tensor(value, f"input {symbol.name!r}")
    absent = value is None or not is_known(value)
    if absent and current_job().rank not in symbol.layout.mesh:
        return None
    if value is None or value.layout != symbol.layout or value.dtype != symbol.dtype:
        raise ValueError(f"input {symbol.name!r} is {value!r}, but was declared as {symbol!r}")
    return value.local

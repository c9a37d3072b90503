"""Whether an array's memory is its value. hpcshard sees nothing of an array but that memory.

So it refuses what keeps its value elsewhere, and what may add a meaning to it, such as a unit.
"""

import inspect
from typing import Any

import numpy as np

from ..layout import pytorch

_PLAIN_SUBCLASSES = {
    ("numpy", "matrix"),
    ("numpy", "memmap"),
    ("numpy", "recarray"),
    ("mpi4py_fft", "DistArray"),
    ("torchvision", "Image"),
    ("torchvision", "Mask"),
    ("torchvision", "Video"),
}
_NUMBERS = {bool, int, float, complex}
_DEEPEST = 64  # NumPy refuses lists that are nested further


def check_numpy(array: Any, what: str) -> None:
    """Check an instance of ndarray."""
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{what} is a masked array, whose mask would be lost; use filled()")
    if type(array) is not np.ndarray:
        check_subclass(array, what, "numpy.asarray(x)")


def check_torch(tensor: Any, what: str) -> None:
    """Check a torch tensor of any class."""
    pytorch.check_tensor(tensor, what)
    if pytorch.is_subclassed(tensor):
        check_subclass(tensor, what, "x.as_subclass(torch.Tensor)")
    elif type(tensor).__module__.partition(".")[0] != "torch":
        _check_unit(tensor, what)


def check_subclass(array: Any, what: str, plain: str) -> None:
    """Refuse all subclasses but those that are known to be bare numbers."""
    kind = type(array)
    if (kind.__module__.partition(".")[0], kind.__name__) not in _PLAIN_SUBCLASSES:
        raise _has_a_meaning(array, what, plain)


def check_exporter(thing: Any, what: str) -> None:
    """Refuse a wrapper that only passes on, by ``__getattr__``, the protocol of its contents."""
    _check_unit(thing, what)
    protocols = "__dlpack__", "__cuda_array_interface__"
    if hasattr(type(thing), protocols[0]):  # much quicker to see
        return
    if not any(inspect.getattr_static(thing, name, None) for name in protocols):
        raise _has_a_meaning(thing, what, "the array that it wraps")


def check_data(thing: Any, what: str, depth: int = 0) -> None:
    """Check anything that NumPy is to turn into an array, and would strip of its classes."""
    if isinstance(thing, list | tuple):
        if depth < _DEEPEST and not set(map(type, thing)) <= _NUMBERS:
            inner = what if depth else f"an item of {what}"
            for item in thing:
                check_data(item, inner, depth + 1)
    elif isinstance(thing, np.ndarray):
        check_numpy(thing, what)
    elif pytorch.is_tensor(thing):
        check_torch(thing, what)
    elif type(thing) not in _NUMBERS and type(thing).__module__ not in ("numpy", "ml_dtypes"):
        _check_unit(thing, what)
        if depth < _DEEPEST and hasattr(thing, "__array__") and hasattr(type(thing), "data"):
            check_data(thing.data, f"the data of {what}", _DEEPEST)  # as xarray holds a quantity


def _check_unit(thing: Any, what: str) -> None:
    """``__getattr__`` is not asked: there xarray and netCDF4 give attributes, which only label."""
    own = getattr(thing, "__dict__", ())
    for name in "unit", "units":
        if (hasattr(type(thing), name) or name in own) and getattr(thing, name, None) is not None:
            raise _has_a_meaning(thing, what, "its bare numbers")


def _has_a_meaning(thing: Any, what: str, plain: str) -> TypeError:
    return TypeError(
        f"{what} is a {type(thing).__name__}, whose unit or other meaning hpcshard would neither "
        f"keep nor convert; bring it to the unit that you want, and pass {plain}"
    )

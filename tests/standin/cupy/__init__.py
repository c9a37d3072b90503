"""A strict stand-in for CuPy, over host memory.

Work is queued on the current stream and runs only when that is waited for, fresh memory is garbage,
host and device arrays do not mix, and launches, waits and copies are counted. The package's own
kernels run from their real source. STANDIN_GPUS is the number of GPUs. With STANDIN_BFLOAT16=0 it
lacks bfloat16, and with "stored" it cannot compile kernels for it.
"""

import ctypes
import operator
import os
import sys
import types

import numpy as np

from . import _memory, cuda

_UFUNCS = """add subtract multiply divide true_divide floor_divide power negative positive absolute
maximum minimum logical_or logical_and logical_not bitwise_and bitwise_or bitwise_xor left_shift
right_shift equal not_equal less less_equal greater greater_equal exp log sqrt sin cos tanh
conjugate"""
_CALLING_MPI = "hpcshard.runtime.channel", "hpcshard.transport.collectives"
_WITHOUT_BFLOAT16_LOOPS = "logical_not bitwise_and bitwise_or bitwise_xor left_shift right_shift"
_OPERATORS = """add sub mul truediv mod pow and or xor rshift lshift"""


def _storable(dtype):
    dtype = np.dtype(dtype)
    bfloat16 = dtype.name == "bfloat16" and os.environ.get("STANDIN_BFLOAT16") != "0"
    if not dtype.isnative or "float8" in dtype.name or (dtype.kind == "V" and not bfloat16):
        raise ValueError(f"Unsupported dtype {dtype}")
    return dtype


class _Pointer:
    def __init__(self, data):
        self._data, self.ptr = data, data.ctypes.data

    def copy_from_device_async(self, src, size):
        cuda.get_current_stream()._add(lambda: ctypes.memmove(self.ptr, src.ptr, size))


class ndarray:
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None):
        if memptr is None:
            self._data = _memory.on_device(shape, _storable(dtype))
        else:
            self._data = np.ndarray(shape, _storable(dtype), memptr._data)
        self.device = cuda.Device()

    def _view(self, data):
        view = object.__new__(ndarray)
        view._data, view.device = data, self.device
        return view

    shape = property(lambda self: self._data.shape)
    dtype = property(lambda self: self._data.dtype)
    strides = property(lambda self: self._data.strides)
    ndim = property(lambda self: self._data.ndim)
    size = property(lambda self: self._data.size)
    nbytes = property(lambda self: self._data.nbytes)
    real = property(lambda self: self._view(self._data.real))
    imag = property(lambda self: self._view(self._data.imag))
    T = property(lambda self: self.transpose())
    data = property(lambda self: _Pointer(self._data))
    flags = property(lambda self: types.SimpleNamespace(c_contiguous=self._data.flags.c_contiguous))

    @property
    def __cuda_array_interface__(self):
        if sys._getframe(1).f_globals["__name__"] in _CALLING_MPI:
            _memory.counts["to_mpi"] += 1
        interface = self._data.__array_interface__
        return {key: interface[key] for key in ("shape", "typestr", "data", "strides", "version")}

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *inputs, out=(None,)):
        assert method == "__call__"
        return _launch(ufunc, *inputs, out=out[0])

    def __array_function__(self, function, types, args, options):
        if not all(kind in (ndarray, np.ndarray) for kind in types):
            return NotImplemented
        return _on_device(function)(*args, **options)

    def __len__(self):
        return len(self._data)

    def __bool__(self):
        return bool(self.get())

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        assert all(isinstance(part, int | slice | None) or part is ... for part in index)
        return self._view(self._data[index if ... in index else (*index, ...)])

    def __setitem__(self, index, value):
        copyto(self[index], value)

    def view(self, dtype=None):
        return self._view(self._data.view(_storable(dtype or self.dtype)))

    def transpose(self, *axes):
        return self._view(self._data.transpose(*axes))

    def reshape(self, *shape):
        return self._view((self if self.flags.c_contiguous else self.copy())._data.reshape(*shape))

    def copy(self, order="C"):
        result = ndarray(self.shape, self.dtype)
        copyto(result, self)
        return result

    def astype(self, dtype, copy=True):
        if dtype == self.dtype and not copy:
            return self
        return _launch(lambda a: a.astype(_storable(dtype)), self)

    def fill(self, value):
        copyto(self, value)

    def get(self, out=None, blocking=True):
        out = np.empty(self.shape, self.dtype) if out is None else out
        _check_pair(self, out, out)
        if not self.flags.c_contiguous:
            with cuda.get_current_stream():  # as in CuPy, which thereby forgets a stream's use()
                self = self.copy()
        _memory.counts["to_host"] += self.nbytes
        pinned, stream = _memory.by_address(out), cuda.get_current_stream()
        target, source = out if pinned is None else pinned, self._data
        stream._add(lambda: np.copyto(target, source))
        if blocking or pinned is None:
            stream.synchronize()
        return out

    def set(self, arr):
        _check_pair(self, arr, self)
        _memory.counts["to_device"] += self.nbytes
        pinned = _memory.by_address(arr)
        target, source = self._data, arr.copy() if pinned is None else pinned
        cuda.get_current_stream()._add(lambda: np.copyto(target, source))


def _check_pair(device, host, contiguous):
    if type(host) is not np.ndarray or host.dtype != device.dtype:
        raise TypeError(f"cannot copy between {device.dtype} and {host!r}")
    if host.shape != device.shape or not contiguous.flags.c_contiguous:
        raise ValueError("a copy needs equal shapes and a contiguous target")


def _check_kernel(dtype):
    if dtype.kind == "V" and os.environ.get("STANDIN_BFLOAT16") == "stored":
        raise cuda.compiler.CompileException(f"there is no kernel for {dtype}")


def _unwrap(thing):
    if isinstance(thing, list | tuple):
        return [_unwrap(part) for part in thing]
    if isinstance(thing, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if not isinstance(thing, ndarray):
        return thing
    _check_kernel(thing.dtype)
    if thing.device.id != cuda.runtime.getDevice():
        raise ValueError("the array is not on the current device")
    return thing._data


def _launch(function, *args, out=None):
    """Queue a kernel. A trial on the present garbage shows the shape and dtype of its result."""
    operands = _unwrap(args)

    def compute():
        with np.errstate(all="ignore"):
            return np.asarray(function(*operands))

    trial = compute()
    out = ndarray(trial.shape, trial.dtype) if out is None else out
    target = _unwrap(out)
    np.broadcast_to(trial, target.shape)
    _memory.counts["launches"] += 1
    cuda.get_current_stream()._add(lambda: np.copyto(target, compute(), casting="unsafe"))
    return out


def _on_device(function):
    def kernel(*args, out=None, **options):
        return _launch(lambda *operands: function(*operands, **options), *args, out=out)

    return kernel


def empty(shape, dtype=float):
    return ndarray(shape, dtype)


def zeros(shape, dtype=float):
    return _launch(lambda: np.zeros(shape, dtype))


def ones(shape, dtype=float):
    return _launch(lambda: np.ones(shape, dtype))


def arange(start, stop=None, dtype=None):
    return _launch(lambda: np.arange(*(start, stop)[: 1 + (stop is not None)], dtype=dtype))


def asarray(a):
    if isinstance(a, ndarray):
        return a
    a = np.asarray(a)
    result = ndarray(a.shape, a.dtype)
    result.set(a)
    return result


def from_dlpack(array):
    raise BufferError("the stand-in shares no memory with other libraries")


def copyto(dst, src):
    _launch(lambda value: value, src, out=dst)


def take(a, indices, axis=None):
    length = max(a.size if axis is None else a.shape[axis], 1)
    # NumPy's own mode="wrap" subtracts in a loop, which takes hours on garbage.
    return _launch(lambda table, index: table.take(index.astype(int) % length, axis), a, indices)


def where(condition, x, y):
    return _launch(np.where, condition.astype(bool), x, y)


def concatenate(tup, axis=0):
    return _launch(np.concatenate, tup, axis)


def matmul(a, b, /):
    if a.dtype.kind != "V":
        return _launch(np.matmul, a, b)
    assert a.ndim == b.ndim == 2, "batched products of bfloat16 crash"
    return _launch(lambda a, b: np.matmul(a, b, dtype="float32").astype(a.dtype), a, b)


def _as_strided(x, shape=None, strides=None):
    data = np.lib.stride_tricks.as_strided(x._data, shape, strides)
    assert np.lib.array_utils.byte_bounds(data) == np.lib.array_utils.byte_bounds(x._data)
    return x._view(data)


lib = types.SimpleNamespace(stride_tricks=types.SimpleNamespace(as_strided=_as_strided))
fft = types.SimpleNamespace(
    **{name: _on_device(getattr(np.fft, name)) for name in ("fftn", "ifftn", "rfftn", "irfftn")}
)

for _name in _UFUNCS.split():
    globals()[_name] = _on_device(getattr(np, _name))
    _has_loop = _name not in _WITHOUT_BFLOAT16_LOOPS.split()
    globals()[_name].types = ["E" * getattr(np, _name).nin + "->E"] if _has_loop else []

for _name in ("sum", "prod", "max", "min", "any", "all"):
    setattr(ndarray, _name, _on_device(getattr(np, _name)))
for _name in ("eq", "ne", "lt", "gt", "neg", "matmul"):
    setattr(ndarray, f"__{_name}__", _on_device(getattr(operator, _name)))
for _name in _OPERATORS.split():
    _f = getattr(operator, f"__{_name}__")
    setattr(ndarray, f"__{_name}__", _on_device(_f))
    setattr(ndarray, f"__r{_name}__", lambda a, b, f=_f: _launch(f, b, a))
    setattr(ndarray, f"__i{_name}__", lambda a, b, f=_f: _launch(f, a, b, out=a))

"""Taking in the arrays that users hand over, without copying them."""

import sys
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any, cast

import numpy as np

from ..layout import pytorch
from ..layout.dtypes import EXTENDED, NAMES, DType, as_bits, as_dtype
from ..layout.exact import exact_array
from ..layout.values import Shape
from ..plan.regions import BoxOp, BoxOps, aligned, broadcast, whole
from ..runtime.compiled import CORE
from . import interpreter
from .array_checks import check_data, check_exporter, check_numpy, check_subclass, check_torch
from .base import Array, Device
from .host import HOST, bind
from .selection import device_named, device_of, worker_for
from .torch_memory import link, link_result

_DLPACK_HOST = 1, 3  # kDLCPU, kDLCUDAHost
_DLPACK_CUDA = 2
_OVERLAP_EFFORT = 10_000
_FEW_ELEMENTS = 1 << 15  # NumPy has copied them before the core has bound a table

_read_only: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
"""By their ids, the GPU arrays of `make_read_only`. CuPy has no flag for that."""


def as_array(thing: Any, what: str, *, writable: bool = False) -> tuple[Array, DType]:
    """See a NumPy or CuPy array, or any DLPack exporter, as an array; return it with its dtype."""
    if type(thing) is np.ndarray and thing.dtype in NAMES:
        array, dtype = thing, thing.dtype
    else:
        array, dtype = _adopt(thing, what)
    if writable:
        if is_read_only(array):
            raise ValueError(f"{what} is written to, but it is read-only")
        if not array.flags.c_contiguous and _repeats_memory(array):
            raise ValueError(
                f"{what} is written to, but it is broadcast: its elements share memory"
            )
    return array, dtype


def make_read_only(array: Array) -> None:
    """Keep hpcshard from writing to a new array or its views; on the host, NumPy too."""
    if isinstance(array, np.ndarray):
        array.flags.writeable = False
    else:
        owner = array if array.base is None else array.base
        _read_only[id(owner)] = owner


def is_read_only(array: Array) -> bool:
    """Tell whether an array must not be written to."""
    if isinstance(array, np.ndarray):
        return not array.flags.writeable
    return id(array if array.base is None else array.base) in _read_only


def is_array(thing: Any) -> bool:
    """Tell whether something is an array of any library, rather than a list or a number."""
    return hasattr(thing, "__dlpack__") or hasattr(thing, "__cuda_array_interface__")


def as_data(thing: Any, what: str) -> tuple[Array, DType]:
    """Like `as_array`, for input that may as well be a list or a number."""
    if thing is None:
        raise TypeError(f"{what} must be an array, not None")
    if is_array(thing):
        return as_array(thing, what)
    check_data(thing, what)
    try:
        array = exact_array(thing)
    except ValueError as error:
        raise ValueError(f"{what} cannot be made an array: {error}") from None
    return as_array(array, what)


def as_torch(array: Array, dtype: DType, wrap: Callable[[Any], Any] | None = None) -> Any:
    """See an array that holds values of ``dtype`` as a torch tensor; ``wrap`` makes a DTensor."""
    if not array.dtype.isnative or any(step < 0 for step in array.strides):
        raise ValueError(
            "torch cannot share memory that has negative strides or another byte order; "
            "copy it first, as with astype"
        )
    with device_of(array).current():
        view = array.view(as_bits(dtype))
        tensor = pytorch.tensor_on(view, NAMES[dtype])
        link_result(view, tensor)
        if wrap is not None:
            link_result(view, tensor := wrap(tensor))
    return tensor


def copy_into(target: Array, source: Array) -> None:
    """Copy between arrays of one dtype on any devices, with broadcasting."""
    worker = worker_for((target, source))
    if worker is HOST and (target.size < _FEW_ELEMENTS or np.may_share_memory(target, source)):
        interpreter.copy(target, source)
    elif target.size:
        worker.do(copying(target.shape, source.shape), (target, source))


def copying(shape: Shape, source: Shape) -> BoxOps:
    """Return the operation that fills buffer 0 from buffer 1, with broadcasting."""
    return BoxOps([BoxOp(whole(0, shape), [broadcast(1, source, shape)])])


def copy_to(device: Device, array: Array, dtype: DType) -> Array:
    """Make a C-contiguous copy on a device."""
    copy = device.empty(array.shape, dtype)
    copy_into(copy, array)
    return copy


def on_host(array: Array, dtype: DType) -> Array:
    """Return a host array as it is, and a copy of any other."""
    return array if isinstance(array, np.ndarray) else copy_to(HOST, array, dtype)


def snapshot(arrays: Sequence[tuple[Array, DType]]) -> list[Array]:
    """Copy arrays to the host. GPU arrays share pinned memory, which serves the next time too."""
    on_gpu = [array for array, _ in arrays if not isinstance(array, np.ndarray)]
    nbytes = sum(aligned(array.nbytes) for array in on_gpu)
    if not nbytes:
        return [_host_copy(array, dtype) for array, dtype in arrays]
    gpu: Any = device_named("cuda")
    pinned, used, copies, targets = gpu.borrow_pinned(nbytes), 0, [], []
    for array, dtype in arrays:
        if isinstance(array, np.ndarray):
            copies.append(_host_copy(array, dtype))
        else:
            copies.append(np.ndarray(array.shape, dtype, pinned, used))
            targets.append(copies[-1])
            used += aligned(array.nbytes)
    gpu.download_all(on_gpu, targets)
    return copies


def _host_copy(array: Array, dtype: DType) -> Array:
    """Binding a table for each of a model's arrays would add a twentieth to their copy."""
    is_plain = isinstance(array, np.ndarray) and array.flags.c_contiguous and array.dtype == dtype
    return array.copy() if is_plain else copy_to(HOST, array, dtype)


def fill(target: Array, value: Any, dtype: DType) -> None:
    """Set all elements of an array on any device."""
    op = BoxOp(whole(0, target.shape), (), value=np.array(value, dtype).tobytes())
    worker_for((target,)).do(BoxOps([op]), (target,))


def comparison_with(
    arrays: Sequence[Array], written: Container[int]
) -> Callable[[Sequence[Array]], bool]:
    """Give a quick test of whether arrays lie as these do, and the written ones are writable."""
    if CORE.module and worker_for(arrays) is HOST:  # a table that is never run
        wholes = [whole(k, a.shape) for k, a in enumerate(arrays) if k in written and a is not None]
        table = bind([([BoxOp(box, [box]) for box in wholes], (), ())], arrays, repeatable=True)
        return cast(Callable[[Sequence[Array]], bool], table.fits)

    def described(array: Array) -> Any:
        is_writable = isinstance(array, np.ndarray) and array.flags.writeable
        return array is None or (array.shape, array.strides, array.dtype, is_writable)

    before = list(map(described, arrays))
    return lambda others: list(map(described, others)) == before


def same_view(one: Array, other: Array) -> bool:
    """Tell whether two arrays are the same elements of the same memory."""
    return _geometry(one) == _geometry(other)


def overlap(one: Array, other: Array) -> bool:
    """Tell whether two arrays share memory. Where that is too hard to say, assume so."""
    if type(one) is type(other) is np.ndarray:
        if one.base is None and other.base is None and one is not other:
            return False
    else:
        if device_of(one) is not device_of(other):
            return False
        one, other = _outline(one), _outline(other)
    if not np.may_share_memory(one, other):
        return False
    try:
        return bool(np.shares_memory(one, other, _OVERLAP_EFFORT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlapping_pairs(arrays: Sequence[Array]) -> list[tuple[int, int]]:
    """List the pairs of arrays that share memory, without comparing each with all."""
    bounds = sorted(
        (*np.lib.array_utils.byte_bounds(_outline(array)), index)
        for index, array in enumerate(arrays)
        if array is not None and array.size
    )
    pairs: list[tuple[int, int]] = []
    open_ones: list[tuple[int, int]] = []
    for start, stop, index in bounds:
        open_ones = [(end, other) for end, other in open_ones if end > start]
        pairs += [(other, index) for _, other in open_ones if overlap(arrays[other], arrays[index])]
        open_ones.append((stop, index))
    return pairs


def _repeats_memory(array: Array) -> bool:
    """Notice a stride of 0, and windows that overlap."""
    axes = [(abs(step), n) for step, n in zip(array.strides, array.shape, strict=True) if n > 1]
    span = sum(step * (n - 1) for step, n in axes) + array.dtype.itemsize
    return bool(span < array.nbytes) or any(step == 0 for step, _ in axes)


def _adopt(thing: Any, what: str) -> tuple[Array, DType]:
    if isinstance(thing, np.ndarray):
        check_numpy(thing, what)
        return np.asarray(thing), as_dtype(thing.dtype)
    # CuPy's DLPack methods would make a context on card 0 in a new thread.
    if (cupy := sys.modules.get("cupy")) and isinstance(thing, cupy.ndarray):
        if type(thing) is not cupy.ndarray:
            check_subclass(thing, what, "x.view(type=cupy.ndarray)")
        if thing.size:
            _check_card(thing.device.id, what)
        return thing, as_dtype(thing.dtype)
    if not is_array(thing):
        raise TypeError(
            f"{what} must be a NumPy or CuPy array or a DLPack exporter, not {type(thing).__name__}"
        )
    if not pytorch.is_tensor(thing):
        array = _shared(thing, what)
        return array, as_dtype(array.dtype)
    check_torch(thing, what)
    dtype = as_dtype(pytorch.dtype_name(thing.dtype))
    array = _shared(pytorch.exportable(thing, NAMES[as_bits(dtype)]), what)  # DLPack lacks the rest
    link(array, thing)
    return array.view(device_of(array).storage(dtype)) if dtype in EXTENDED else array, dtype


def _shared(thing: Any, what: str) -> Array:
    try:
        return _exchange(thing, what)
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{what} cannot be shared through DLPack: {error}") from error


def _exchange(thing: Any, what: str) -> Array:
    check_exporter(thing, what)
    kind, card = thing.__dlpack_device__() if hasattr(thing, "__dlpack_device__") else (None, 0)
    if kind in _DLPACK_HOST:
        array = np.from_dlpack(thing)
        if array.flags.owndata and array.size:  # given a null pointer, NumPy allocates
            raise BufferError("it has no memory of its own; pass an array that holds its values")
        if array.flags.writeable or _has_versions(thing):
            return array
        return np.asarray(_Writable(array))
    if kind == _DLPACK_CUDA:  # torch exports only from the current card
        _check_card(card, what)
    gpu: Any = device_named("cuda")
    with gpu.current():
        array = gpu.xp.from_dlpack(thing) if hasattr(thing, "__dlpack__") else gpu.xp.asarray(thing)
    if array.size:
        _check_card(array.device.id, what)
    return array


def _check_card(card: int, what: str) -> None:
    gpu: Any = device_named("cuda")
    if card != gpu.index:
        raise ValueError(
            f"{what} is on GPU {card}, but this rank works on GPU {gpu.index}; "
            "call hpcshard.init() before making arrays"
        )


def _has_versions(exporter: Any) -> bool:
    try:
        exporter.__dlpack__(max_version=(1, 0))
    except TypeError:
        return False
    return True


class _Writable:
    """NumPy takes arrays for read-only that come by DLPack before 1.0, which has no such flag."""

    def __init__(self, array: Array) -> None:
        self.owner, interface = array, array.__array_interface__
        self.__array_interface__ = interface | {"data": (interface["data"][0], False)}


class _Outline:
    """A GPU array's addresses, as NumPy sees them. They must never be read."""

    def __init__(self, array: Array) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (array.data.ptr or 1, True),
            "shape": array.shape,
            "strides": array.strides,
            "typestr": f"|V{array.dtype.itemsize}",
        }


def _outline(array: Array) -> Any:
    return array if isinstance(array, np.ndarray) else np.asarray(_Outline(array))


def _geometry(array: Array) -> tuple[Any, ...]:
    steps = [step for step, extent in zip(array.strides, array.shape, strict=True) if extent > 1]
    return _outline(array).__array_interface__["data"][0], array.shape, steps, array.dtype

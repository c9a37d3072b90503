"""all_to_all_single: one array on each rank, split along its first axis."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..device.arrays import overlap
from ..device.base import Array
from ..engine.all_to_all_v import Pieces
from ..engine.call import Again, Check, repeating
from ..engine.operation import Operation
from ..layout.dtypes import NAMES, DType
from ..layout.values import Shape, as_extents
from ..plan.regions import Region
from ..runtime.cache import cached
from ..runtime.hashes import with_balance
from ..runtime.tasks import Steps, Task
from .exchanges import exchange, signature_of
from .groups import GroupLike, Members, submit_to
from .operands import detached, operand

_NAME = "all_to_all_single"


def all_to_all_single(
    output: Array,
    input: Array,
    output_split_sizes: Iterable[int] | None = None,
    input_split_sizes: Iterable[int] | None = None,
    group: GroupLike = None,
    *,
    async_op: bool = False,
) -> Task[None]:
    """Put split j of the i-th rank's ``input`` into split i of the j-th rank's ``output``.

    Collective over ``group``. Both are split along their first axis: into the given numbers of
    rows, or else equally.

    >>> rank, size = hs.get_rank(), hs.get_world_size()
    >>> arrived = np.empty(size, int)
    >>> _ = hs.all_to_all_single(arrived, 10 * rank + np.arange(size))
    >>> assert arrived.tolist() == [10 * k + rank for k in range(size)]
    """
    sizes = _frozen(output_split_sizes), _frozen(input_split_sizes)
    args = output, input, *sizes
    return submit_to(group, _NAME, async_op, _operation, args, (input, output), sizes, _bind)


def _frozen(sizes: Any) -> Any:
    """Turn a list or an array into a tuple, by which a call can be looked up."""
    if type(sizes) is list:
        return tuple(sizes)
    is_array = sizes is not None and type(sizes) is np.ndarray and sizes.dtype.kind in "iu"
    return tuple(sizes.tolist()) if is_array and sizes.ndim == 1 else sizes


def _bind(members: Members, arrays: tuple[Any, ...], sizes: Any) -> Again | None:
    group, (input, output) = members.group, arrays
    if group.whole_segment is None or group.scheduler.monitor.forked or input.dtype not in NAMES:
        return None
    places, call_hash = _places_and_hash(members, input.dtype)
    core = group.whole_segment.core
    bound = core.bind_splits(output, input, sizes[0], sizes[1], places, call_hash)
    rest = functools.partial(_resumed, members, sizes)
    return bound and repeating(_NAME, group, bound[0], with_balance(call_hash, bound[1]), rest)


@cached
def _places_and_hash(members: Members, dtype: DType) -> tuple[list[int], bytes]:
    places = np.searchsorted(members.group.members, members.ranks).tolist()
    return places, signature_of(_NAME, members, dtype, None)[1]


def _resumed(members: Members, sizes: Any, arrays: Sequence[Array], check: Check) -> Steps[None]:
    call = _operation(members, arrays[1], arrays[0], *sizes).call
    assert call is not None
    return call.resumed(arrays, check)


def _operation(
    members: Members, output: Any, input: Any, output_sizes: Any, input_sizes: Any
) -> Operation:
    output, dtype = operand(output, "output", writable=True)
    input, input_dtype = operand(input, "input")
    if input_dtype != dtype:
        raise TypeError(f"input is {input_dtype}, but output is {dtype}")
    if not (input.shape and output.shape) or input.shape[1:] != output.shape[1:]:
        raise ValueError(
            "input and output are split along a first axis, and need the same other axes, "
            f"but their shapes are {input.shape} and {output.shape}"
        )
    sends = _splits(0, "input", input.shape, _given(input_sizes, "input"), members.ranks)
    receives = _splits(1, "output", output.shape, _given(output_sizes, "output"), members.ranks)
    call = exchange(_NAME, members, dtype, sends, receives)
    return Operation(call, [input, output], None, [1], functools.partial(_keep_apart, dtype))


def _given(sizes: Any, what: str) -> Shape:
    return () if sizes is None else as_extents(sizes, f"{what}_split_sizes")


def _splits(array: int, what: str, shape: Shape, sizes: Shape, peers: Sequence[int]) -> Pieces:
    """Cut an array into a piece for each peer; without ``sizes``, equally."""
    rows, rest, count = shape[0], shape[1:], len(peers)
    if not sizes and rows % count:
        raise ValueError(
            f"{what} has {rows} rows, which {count} ranks cannot share equally; "
            f"give {what}_split_sizes"
        )
    sizes = sizes or (rows // count,) * count
    if len(sizes) != count or sum(sizes) != rows:
        raise ValueError(
            f"{what}_split_sizes needs one size for each of {count} ranks, and they must add up to "
            f"the {rows} rows of {what}, but it is {list(sizes)}"
        )
    starts = itertools.accumulate(sizes, initial=0)
    return tuple(
        (peer, Region(array, (start, *[0] * len(rest)), (size, *rest)))
        for peer, start, size in zip(peers, starts, sizes, strict=False)
    )


def _keep_apart(dtype: DType, arrays: list[Array]) -> list[Array]:
    input, output = arrays
    return [detached(input, dtype), output] if overlap(input, output) else arrays

"""send and recv. A header goes ahead of the data, so that the receiver can check them."""

import json
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from ..device.base import Array, Worker
from ..device.host import HOST
from ..engine.call import Call
from ..engine.operation import Callers, Operation, submit
from ..engine.request import Request
from ..engine.symbols import Symbol
from ..layout.dtypes import DTYPES, NAMES, DType
from ..layout.values import Shape, as_int
from ..plan.regions import bytes_of, whole
from ..plan.stages import TensorRoute
from ..plan.whole_arrays import WholeArrays
from ..runtime.agreement import RankError
from ..runtime.cache import cached
from ..runtime.call_names import users_name
from ..runtime.group import group_with
from ..runtime.job import current_job
from ..runtime.tasks import Steps, Task
from .groups import GroupLike, look_at
from .operands import either, operand

T = TypeVar("T")

_HEADER_BYTES = 4096
_LARGEST_UNASKED = 128 << 10  # bytes; MPI may send these at once, before their receive is posted
_LONGEST_REASON = 300  # characters; each takes at most 12 bytes of JSON


def send(
    array: Array = None,
    dst: int | None = None,
    group: GroupLike = None,
    *,
    tag: int = 0,
    async_op: bool = False,
    tensor: Array = None,
    group_dst: int | None = None,
) -> Task[None]:
    """Send an array to rank ``dst``, which calls `recv` with the same ``tag`` and ``group``.

    Not collective: only the two ranks take part. A blocking send may wait for its receive. Messages
    with one tag arrive in order, whatever their groups.

    >>> rank, size = hs.get_rank(), hs.get_world_size()
    >>> sending = hs.send(np.array([rank]), dst=(rank + 1) % size, async_op=True)
    >>> _ = hs.recv(left := np.empty(1, int), src=(rank - 1) % size)
    >>> sending.wait()
    >>> assert left == (rank - 1) % size
    """
    array = either(array, tensor, "array and tensor")
    if (end := _end_in(group, dst, group_dst, tag, True)) is None:
        return Task()
    if end.peer == end.group.rank and not async_op and type(array) is not Symbol:
        raise ValueError("a blocking send to this same rank would never end; use async_op=True")
    return submit(users_name("send"), end, async_op, end.operation, array) or Task()


def recv(
    array: Array = None,
    src: int | None = None,
    group: GroupLike = None,
    *,
    tag: int = 0,
    async_op: bool = False,
    tensor: Array = None,
    group_src: int | None = None,
) -> Task[None]:
    """Fill ``array`` with what rank ``src`` sends.

    Not collective: only the two ranks take part. If their shapes, dtypes or groups differ it raises
    `RankError`; the message is then dropped.

    >>> rank, size = hs.get_rank(), hs.get_world_size()
    >>> receiving = hs.recv(right := np.empty(1, int), src=(rank + 1) % size, async_op=True)
    >>> hs.send(np.array([rank]), dst=(rank - 1) % size, async_op=True).wait()
    >>> receiving.wait()
    >>> assert right == (rank + 1) % size
    """
    array = either(array, tensor, "array and tensor")
    if src is None and group_src is None:
        raise TypeError(f"{users_name('recv')} needs src; it does not receive from just any rank")
    if (end := _end_in(group, src, group_src, tag, False)) is None:
        return Task()
    return submit(users_name("recv"), end, async_op, end.operation, array) or Task()


class _End(Callers):
    """This rank's end of the messages to or from one peer, with one tag."""

    def __init__(self, peer: int, tag: int, sending: bool, group: str) -> None:
        super().__init__(group_with(peer, tag, sending=sending))
        self.peer, self.sending, self._label = peer, sending, group
        self.shared = group_with(peer, tag, sending=sending, shared=peer != self.group.rank)
        """The group of large arrays, which wait for their receive."""
        name, way = ("send", "to") if sending else ("recv", "from")
        self.signature = {"operation": name, "tag": str(tag), "peer": f"{way} rank {peer}"}

    def operation(self, thing: Any) -> Operation:
        array, dtype = operand(thing, "array", writable=not self.sending)
        return Operation(_Transfer(self, dtype), [array], written=[] if self.sending else [0])

    def refuse(self, name: str, error: Exception, async_op: bool = False) -> Any:
        """Keep in step with the peer, then raise ``error``."""
        if not self.are_checked:
            raise error
        return self.group.call(name, self._fail(error), async_op)

    def check(self, expected: str, asks: bool) -> Steps[bool]:
        """Compare the two arrays, on the receiver alone. Return whether the sender ``asks``."""
        if self.sending:
            yield from self._announce({"array": expected, "asks": asks, "group": self._label})
            return asks
        sent, asks, group = yield from self._announced()
        if group != self._label:
            yield from self._discard(sent, asks)
            raise _refusal(
                f"the next message from rank {self.peer} is on the group of {group}, but "
                f"rank {self.group.rank} receives on {self._label}; give each group its own tag"
            )
        if sent != expected:
            yield from self._discard(sent, asks)
            raise _refusal(
                f"rank {self.peer} sent {sent}, but rank {self.group.rank} expects {expected}"
            )
        return asks

    def _fail(self, error: Exception) -> Steps[None]:
        if self.sending:
            reason = f"{type(error).__name__}: {error}"
            yield from self._announce({"error": reason[:_LONGEST_REASON]})
        else:
            sent, asks, _ = yield from self._announced()
            yield from self._discard(sent, asks)
        raise error

    def _announce(self, header: dict[str, Any]) -> Steps[None]:
        request = self.group.send(json.dumps(header).encode(), self.peer)
        yield from self.group.wait(([request], [self.peer]))

    def _announced(self) -> Steps[tuple[str, bool, str]]:
        buffer = bytearray(_HEADER_BYTES)
        yield from self.group.wait(([self.group.receive(buffer, self.peer)], [self.peer]))
        header = json.loads(buffer[: buffer.find(0)])
        if "error" in header:
            raise _refusal(f"the send on rank {self.peer} failed with {header['error']}")
        return header["array"], header["asks"], header["group"]

    def _discard(self, sent: str, asks: bool) -> Steps[None]:
        """Receive the announced data into a single element, so that the sender can go on."""
        name, _, extents = sent.partition(" ")
        shape, dtype = tuple(json.loads(extents)), DTYPES[name]
        sink = np.ndarray(shape, dtype, np.empty(1, dtype), strides=(0,) * len(shape))
        call = _call(self, shape, dtype, asks)
        yield from call.group.after_opening(call.steps([sink], None, HOST, False))


class _Transfer(Call):
    def __init__(self, end: _End, dtype: DType) -> None:
        super().__init__(end.group, end.signature)
        self._end, self._dtype = end, dtype

    def steps(self, arrays: Sequence[Array], result: T, worker: Worker, async_op: bool) -> Steps[T]:
        end, shape, dtype = self._end, arrays[0].shape, self._dtype
        # A small array goes at once. For a large one it pays to ask the receiver about its own.
        asks = bytes_of(shape, dtype) > _LARGEST_UNASKED and end.peer != self.group.rank
        if end.are_checked:
            asks = yield from end.check(f"{NAMES[dtype]} {list(shape)}", asks)
        call = _call(end, shape, dtype, asks)
        return (yield from call.group.after_opening(call.steps(arrays, result, worker, async_op)))


_end = cached(_End)


@cached
def _call(end: _End, shape: Shape, dtype: DType, asks: bool) -> Request:
    traffic = math.prod(shape), math.prod(shape)
    if end.sending:
        stage = WholeArrays(dtype, traffic, [(whole(0, shape), end.peer)], [])
    else:
        stage = WholeArrays(dtype, traffic, [], [(whole(0, shape), [end.peer])])
    signature = {"operation": "send and recv", "array": f"{NAMES[dtype]} {shape}"}
    group, routes = end.shared if asks else end.group, [TensorRoute(stage.route(), [0])]
    request = Request(signature, group, routes, checked=False, unasked=not asks)
    request.name = end.signature["operation"]
    return request


def _refusal(reason: str) -> RankError:
    return RankError(f"{users_name('recv')}: {reason}")


def _end_in(group: GroupLike, rank: Any, place: Any, tag: Any, sending: bool) -> _End | None:
    """Find the end that some arguments name; None if this rank is outside the group."""
    members, what = look_at(group), "dst" if sending else "src"
    if members.position < 0:
        return None
    is_plain = group is None and place is None
    peer = _peer(rank, what) if is_plain else members.member(rank, what, place)
    return _end(peer, as_int(tag, "tag", least=0), sending, members.label)


def _peer(rank: Any, what: str) -> int:
    peer, size = as_int(rank, what), current_job().size
    if not 0 <= peer < size:
        raise ValueError(f"{what} must be one of the job's {size} ranks, but it is {peer}")
    return peer

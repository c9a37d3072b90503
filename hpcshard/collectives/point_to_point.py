"""send and recv. A header goes ahead of the data, so that the receiver can check them."""

from __future__ import annotations

import functools
import json
import math
from typing import Any

import numpy as np

from ..device.host import HOST
from ..device.seam import Array, Worker
from ..device.selection import worker_for
from ..execute.call import Call
from ..execute.symbols import Recorded, Symbol, record
from ..layout.dtypes import DTYPES, NAMES, DType
from ..layout.values import Shape, as_int
from ..plan.schedule import Leg
from ..plan.steps import Route, bytes_of
from ..plan.whole_arrays import WholeArrays
from ..runtime.agreement import RankError
from ..runtime.channel import channel_with
from ..runtime.job import current_job
from ..runtime.tasks import Steps, Task
from .arrays import operand

_HEADER_BYTES = 4096
_LARGEST_UNASKED = 128 << 10  # bytes; MPI may send these at once, before their receive is posted
_LONGEST_REASON = 300  # characters; each takes at most 12 bytes of JSON


def send(array: Array, dst: int, *, tag: int = 0, async_op: bool = False) -> Task[None]:
    """Send an array to rank ``dst``, which calls `recv` with the same ``tag``.

    A blocking send may wait for its receive. Messages with one tag arrive in order.
    """
    if dst == current_job().rank and not async_op and type(array) is not Symbol:
        raise ValueError("a blocking send to this same rank would never end; use async_op=True")
    return _end(_peer(dst, "dst"), as_int(tag, "tag", least=0), True).launch(array, async_op)


def recv(array: Array, src: int, *, tag: int = 0, async_op: bool = False) -> Task[None]:
    """Fill ``array`` with what rank ``src`` sends.

    If their shapes or dtypes differ it raises `RankError`; the message is then dropped.
    """
    return _end(_peer(src, "src"), as_int(tag, "tag", least=0), False).launch(array, async_op)


class _End:
    """This rank's end of the messages to or from one peer, with one tag."""

    def __init__(self, peer: int, tag: int, sending: bool) -> None:
        self.peer, self.sending = peer, sending
        self.name = "send" if sending else "recv"
        self.channel = channel_with(peer, tag, sending=sending)

    def launch(self, thing: Any, async_op: bool) -> Task[None]:
        try:
            array, dtype = operand(thing, "array", writable=not self.sending)
        except (TypeError, ValueError) as error:
            if type(thing) is Symbol or not current_job().checks:
                raise
            task = self.fail(error)
        else:
            if type(array) is Symbol:
                way = "to" if self.sending else "from"
                text = f"{self.name}({array.name}, tag={self.channel.tag}) {way} rank {self.peer}"
                start = functools.partial(self.start, dtype, True)
                record(
                    Recorded(text, [array], [array][self.sending :], start=start, fail=self.fail)
                )
                return Task()
            task = self.start(dtype, async_op, [array])
        if not async_op:
            task.wait()
        return task

    def start(self, dtype: DType, async_op: bool, arrays: list[Array]) -> Task[None]:
        steps = self._send if self.sending else self._recv
        return self.channel.start(self.name, steps(arrays[0], dtype, worker_for(arrays), async_op))

    def fail(self, error: Exception) -> Task[None]:
        """Keep in step with the peer, then raise ``error``."""
        return self.channel.start(self.name, self._fail(error))

    def _send(self, array: Array, dtype: DType, worker: Worker, async_op: bool) -> Steps[None]:
        if current_job().checks:
            yield from self._announce({"array": _describe(array.shape, dtype)})
        yield from _transfer(self, array.shape, dtype).steps([array], None, worker, async_op)

    def _recv(self, array: Array, dtype: DType, worker: Worker, async_op: bool) -> Steps[None]:
        expected = _describe(array.shape, dtype)
        if current_job().checks and (sent := (yield from self._announced())) != expected:
            yield from self._discard(sent)
            raise RankError(
                f"recv: rank {self.peer} sent {sent}, "
                f"but rank {self.channel.rank} expects {expected}"
            )
        yield from _transfer(self, array.shape, dtype).steps([array], None, worker, async_op)

    def _fail(self, error: Exception) -> Steps[None]:
        if self.sending:
            yield from self._announce(
                {"error": f"{type(error).__name__}: {error}"[:_LONGEST_REASON]}
            )
        else:
            yield from self._discard((yield from self._announced()))
        raise error

    def _announce(self, header: dict[str, str]) -> Steps[None]:
        request = self.channel.send(json.dumps(header).encode(), self.peer)
        yield from self.channel.wait(([request], [self.peer]))

    def _announced(self) -> Steps[str]:
        buffer = bytearray(_HEADER_BYTES)
        yield from self.channel.wait(([self.channel.receive(buffer, self.peer)], [self.peer]))
        header: dict[str, str] = json.loads(buffer[: buffer.find(0)])
        if "error" in header:
            raise RankError(f"recv: the send on rank {self.peer} failed with {header['error']}")
        return header["array"]

    def _discard(self, sent: str) -> Steps[None]:
        """Receive the announced data into a single element, so that the sender can go on."""
        name, _, extents = sent.partition(" ")
        shape, dtype = tuple(json.loads(extents)), DTYPES[name]
        sink = np.ndarray(shape, dtype, np.empty(1, dtype), strides=(0,) * len(shape))
        yield from _transfer(self, shape, dtype).steps([sink], None, HOST)


_end = functools.lru_cache(maxsize=256)(_End)


@functools.lru_cache(maxsize=256)
def _transfer(end: _End, shape: Shape, dtype: DType) -> Call:
    traffic = math.prod(shape), math.prod(shape)
    if end.sending:
        stage = WholeArrays(dtype, traffic, [(0, shape, end.peer)], [])
    else:
        stage = WholeArrays(dtype, traffic, [], [(0, shape, [end.peer])])
    facts, legs = {"operation": end.name}, [Leg(Route([stage]), [0])]
    unasked = bytes_of(shape, dtype) <= _LARGEST_UNASKED or end.peer == end.channel.rank
    return Call(facts, end.channel, legs, checked=False, unasked=unasked)


def _describe(shape: Shape, dtype: DType) -> str:
    return f"{NAMES[dtype]} {list(shape)}"


def _peer(rank: Any, what: str) -> int:
    peer, size = as_int(rank, what), current_job().size
    if not 0 <= peer < size:
        raise ValueError(f"{what} must be one of the job's {size} ranks, but it is {peer}")
    return peer

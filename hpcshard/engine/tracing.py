"""Traces: what this rank's calls sent, by which transport, and how long they took."""

from __future__ import annotations

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from ..plan.description import format_bytes, format_table
from ..plan.rounds import COLLECTIVES, MESSAGES, NO_TRANSPORT, SHARED
from ..runtime.call_names import users_name
from ..runtime.group import Group

open_traces: list[Trace] = []
"""A trace may be opened before the job starts, so they are not the job's."""

_enclosing: dict[Tally, Hashable] = {}


@dataclass(frozen=True)
class TracedCall:
    """One finished call on this rank."""

    name: str
    transport: str
    """What carried most of its bytes: "collectives", "shared" or "messages"; else "none"."""
    bytes_sent: int
    bytes_received: int
    seconds: float
    """From its start to its end, waits for other ranks included."""


class Trace(list[TracedCall]):
    """Calls in the order in which they finished. It prints as a table, summed by call."""

    def __str__(self) -> str:
        alike = defaultdict(list)
        for call in self:
            alike[call.name, call.transport].append(call)
        rows = [["call", "transport", "count", "sent", "received", "time"]]
        for (name, transport), calls in alike.items():
            sent = format_bytes(sum(call.bytes_sent for call in calls))
            received = format_bytes(sum(call.bytes_received for call in calls))
            milliseconds = 1e3 * sum(call.seconds for call in calls)
            rows.append(
                [name, transport, str(len(calls)), sent, received, f"{milliseconds:.3f} ms"]
            )
        return format_table(rows)


@contextlib.contextmanager
def trace() -> Iterator[Trace]:
    """List the calls that finish on this rank, in any thread, within a ``with`` block.

    Not collective, so any ranks may trace. Each entry has ``name``, ``transport``,
    ``bytes_sent``, ``bytes_received`` and ``seconds``, and ``print`` shows the list as a table.
    A task is listed if it both starts and finishes while a trace is open.

    >>> with hs.trace() as calls:
    ...     _ = hs.all_reduce(np.ones(8))
    >>> [call.name for call in calls]
    ['all_reduce']
    """
    calls = Trace()
    open_traces.append(calls)
    try:
        yield calls
    finally:
        open_traces[:] = [other for other in open_traces if other is not calls]


class Tally:
    """The account of a call that is under way."""

    def __init__(self, name: str) -> None:
        self._name, self._started = users_name(name), time.perf_counter()
        self._sent = self._received = 0
        self._carried: Counter[str] = Counter()

    def count(self, transport: str, sent: int, received: int, shared: int) -> None:
        """Add some rounds' bytes, of which so many went past MPI."""
        self._sent, self._received = self._sent + sent, self._received + received
        self._carried[SHARED] += shared
        self._carried[COLLECTIVES if transport == COLLECTIVES else MESSAGES] += (
            sent + received - shared
        )

    def finish(self) -> None:
        """Enter the call, unless more runs follow."""
        if self in _enclosing:
            return
        carried = +self._carried
        transport = carried.most_common(1)[0][0] if carried else NO_TRANSPORT
        seconds = time.perf_counter() - self._started
        call = TracedCall(self._name, transport, self._sent, self._received, seconds)
        for calls in open_traces[:]:
            calls.append(call)


def tally_for(name: str, group: Group) -> Tally:
    """Return the account for a run that starts now."""
    around = [tally for tally, key in _enclosing.copy().items() if key == group.key]
    return around[-1] if around else Tally(name)


@contextlib.contextmanager
def as_one_call(name: str, group: Group) -> Iterator[None]:
    """Trace all that moves on a group within the block as a single call. Blocks may nest."""
    tally = Tally(name)
    _enclosing[tally] = group.key
    try:
        yield
    finally:
        del _enclosing[tally]
    tally.finish()

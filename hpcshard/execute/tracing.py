"""Traces: what this rank's calls sent, by which transport, and how long they took."""

from __future__ import annotations

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from ..plan.description import format_bytes, format_table
from ..plan.rounds.round import Round
from ..plan.steps import COLLECTIVES, MESSAGES, SHARED
from ..runtime.channel import Channel

NO_TRANSPORT = "none"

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

    No communication, so any ranks may trace. Each entry has ``name``, ``transport``,
    ``bytes_sent``, ``bytes_received`` and ``seconds``, and ``print`` shows the list as a table.
    A task is listed if it both starts and finishes while a trace is open.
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
        self._name, self._started = name, time.perf_counter()
        self._sent = self._received = 0
        self._carried: Counter[str] = Counter()

    def count(self, now: Round, shared_bytes: int = 0, *, all_shared: bool = False) -> None:
        """Add a round, of whose bytes so many went through outboxes, or all across a board."""
        sent = sum(message.nbytes for message in now.sends)
        received = sum(message.nbytes for message in now.receives)
        self._sent, self._received = self._sent + sent, self._received + received
        shared_bytes = sent + received if all_shared or now.way.board else shared_bytes
        self._carried[SHARED] += shared_bytes
        self._carried[COLLECTIVES if now.way.pattern else MESSAGES] += (
            sent + received - shared_bytes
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


def tally_for(name: str, channel: Channel) -> Tally:
    """Return the account for a run that starts now."""
    around = [tally for tally, key in _enclosing.copy().items() if key == channel.key]
    return around[-1] if around else Tally(name)


@contextlib.contextmanager
def as_one_call(name: str, channel: Channel) -> Iterator[None]:
    """Trace all that moves on a channel within the block as a single call. Blocks may nest."""
    tally = Tally(name)
    _enclosing[tally] = channel.key
    try:
        yield
    finally:
        del _enclosing[tally]
    tally.finish()

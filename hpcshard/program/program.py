"""Programs: collectives and reshards, recorded once and run many times."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import DTypeLike

from ..device.seam import Array
from ..device.selection import device_named, device_of
from ..execute.call import refuse
from ..execute.symbols import Recorded, Symbol
from ..layout.dtypes import as_dtype
from ..layout.layout import Layout, check_dtype
from ..layout.values import ShapeLike, as_shape
from ..runtime.agreement import RankError, agree
from ..runtime.channel import Channel
from ..runtime.job import current_job
from ..runtime.pooling import pool_answers
from ..runtime.tasks import Steps, Task
from ..tensor.dist_tensor import DistTensor
from .batches import Batch, independent_prefix
from .inputs import Feeds

_NAME = "Program.run"


class Program:
    """A list of collectives and reshards.

    Give its values to `all_reduce`, `reshard` and the others, and they record instead of running.
    `run` then has the effect of the plain calls, in order, but adjacent independent calls on the
    same ranks share one check and their messages. Print it to see the list.
    """

    def __init__(self) -> None:
        self._inputs: dict[str, Symbol] = {}
        self._outputs: dict[str, Symbol] = {}
        self._record: list[Recorded] = []
        self._size = 0, 0
        self._prepare()

    def input(self, name: str, shape: ShapeLike | Layout, dtype: DTypeLike) -> Symbol:
        """Declare a local array of a shape, or a distributed tensor of a `Layout`."""
        if not isinstance(name, str) or name in self._inputs:
            raise ValueError(f"each input needs a name of its own, not {name!r}")
        layout = shape if isinstance(shape, Layout) else None
        extents = shape.shape if isinstance(shape, Layout) else as_shape(shape)
        symbol = Symbol(self._record, len(self._inputs), name, extents, as_dtype(dtype), layout)
        if layout is not None:
            check_dtype(layout, symbol.dtype)
        self._inputs[name] = symbol
        return symbol

    def output(self, name: str, value: Symbol) -> None:
        """Have `run` return a value, as it is at the end, under a name."""
        if type(value) is not Symbol or value.record is not self._record:
            raise TypeError(f"an output is an input or a reshard of this Program, not {value!r}")
        if name in self._outputs:
            raise ValueError(f"there is an output named {name!r} already")
        self._outputs[name] = value

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Run on the arrays and tensors of ``feeds``, by input name, and return the outputs.

        Collective over the ranks of the recorded calls. Inputs change as the plain calls would
        change them. A send or recv is waited for when its array is next used, or at the end.
        """
        if self._size != (len(self._inputs), len(self._record)):
            self._prepare()
        run = _Run()
        try:
            run.values = self._feeds.arrays(feeds) + [None] * len(self._created)
            run.aliases, run.plain = self._feeds.aliases, self._feeds.plain
        except (TypeError, ValueError) as error:
            run.fail(error)
        for step in self._steps:
            run.do(step)
        while self._unplanned:
            self._steps.append(self._plan_next())
            run.do(self._steps[-1])
        run.finish()
        return {
            name: feeds[value.name]
            if value.number >= 0
            else _tensor(value, run.values[value.number])
            for name, value in self._outputs.items()
        }

    def __str__(self) -> str:
        lines = [f"input {symbol!r}" for symbol in self._inputs.values()]
        lines += [entry.text for entry in self._record]
        lines += [f"output {name} = {value.name}" for name, value in self._outputs.items()]
        return "\n  ".join(["Program", *lines])

    def _prepare(self) -> None:
        self._size = len(self._inputs), len(self._record)
        written = {symbol.number for entry in self._record for symbol in entry.written}
        self._feeds = Feeds(list(self._inputs.values()), written)
        self._created = [entry.creates for entry in self._record if entry.creates]
        self._steps: list[Batch | Recorded] = []
        self._unplanned = [entry for entry in self._record if entry.call or entry.start]

    def _plan_next(self) -> Batch | Recorded:
        """Take the next step off the record. Ranks may have recorded different calls around it."""
        first = self._unplanned[0]
        if first.call is None:
            return self._unplanned.pop(0)
        channel = first.call.channel
        count = channel.run(_NAME, _least(channel, independent_prefix(self._unplanned)))
        batch = Batch(self._unplanned[:count])
        del self._unplanned[:count]
        return batch


class _Run:
    """One run. After an error it still attends each step, to tell the ranks that wait there."""

    def __init__(self) -> None:
        self.values: list[Array | None] = []
        self.aliases: list[tuple[int, int]] = []
        self.plain = False
        self._pending: list[tuple[Recorded, Task[Any]]] = []
        self._cause: Exception | None = None
        self._verdict: Exception | None = None

    def fail(self, error: Exception) -> None:
        if not current_job().checks:
            raise error
        self._cause = self._cause or error

    def do(self, step: Batch | Recorded) -> None:
        entries = step.entries if isinstance(step, Batch) else [step]
        try:
            if self._pending:
                self._wait([p for p in self._pending if any(self._clash(p[0], e) for e in entries)])
            arrays = None if self._cause else self._arrays(step)
        except Exception as error:
            self.fail(error)
        try:
            if self._cause or arrays is None:
                self._object(step, self._cause or RankError())
            elif isinstance(step, Batch):
                step.call.run(arrays, None)
                step.scatter(self.values)
            elif step.start:
                self._pending.append((step, step.start(arrays)))
                if step.group:
                    self._wait(self._pending[-1:])
        except Exception as error:
            self._verdict = self._verdict or error
            self.fail(error)

    def finish(self) -> None:
        while self._pending:
            try:
                self._wait(self._pending[:1])
            except Exception as error:
                self.fail(error)
        if failure := self._verdict or self._cause:
            raise failure

    def _arrays(self, step: Batch | Recorded) -> list[Array]:
        if not isinstance(step, Batch):
            return step.arrays(self.values)
        if self.aliases:
            self._check_aliases(step.entries)
        for entry in step.creating:
            source, made = self.values[entry.operands[0].number], entry.operands[1]
            assert made.layout is not None
            if (shape := made.layout.local_shape(current_job().rank)) is not None:
                device = device_named(None) if source is None else device_of(source)
                self.values[made.number] = device.empty(shape, made.dtype)
        return step.gather(self.values, plain=self.plain)

    def _object(self, step: Batch | Recorded, error: Exception) -> None:
        if isinstance(step, Batch):
            refuse(_NAME, step.call.channel, error)
        elif step.group:
            refuse(_NAME, step.group.channel, error)
        elif step.fail:
            self._pending.append((step, step.fail(error)))

    def _wait(self, pending: Sequence[tuple[Recorded, Task[Any]]]) -> None:
        for item in pending:
            self._pending.remove(item)
            item[1].wait()

    def _clash(self, one: Recorded, other: Recorded) -> bool:
        """Tell whether one of two calls writes memory that the other uses."""
        return any(
            a.number == b.number
            or (a.number, b.number) in self.aliases
            or (b.number, a.number) in self.aliases
            for writer, user in ((one, other), (other, one))
            for a in writer.written
            for b in user.operands
        )

    def _check_aliases(self, entries: Sequence[Recorded]) -> None:
        shared = {number for pair in self.aliases for number in pair}
        suspects = [e for e in entries if any(s.number in shared for s in e.operands)]
        for k, entry in enumerate(suspects):
            numbers = sorted(symbol.number for symbol in entry.operands)
            in_place = entry.guard is None and numbers in map(sorted, self.aliases)
            others = [other.text for other in suspects[:k] if self._clash(entry, other)]
            if in_place or others:
                raise ValueError(
                    f"inputs share memory, which {' and '.join([*others[:1], entry.text])} "
                    "cannot both read and write at once"
                )


def _least(channel: Channel, count: int) -> Steps[int]:
    yield from agree(channel, {"operation": "the first run of a Program"})
    answers = yield from pool_answers(channel, {"calls": str(count)})
    return min(map(int, answers["calls"]))


def _tensor(symbol: Symbol, local: Array | None) -> DistTensor:
    device = device_named(None) if local is None else device_of(local)
    return DistTensor(local, symbol.layout, symbol.dtype, device)

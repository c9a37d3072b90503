"""Programs: collectives, reshards and halos, recorded once and run many times."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from numpy.typing import DTypeLike

from ..device.base import Array
from ..device.selection import device_named, device_of
from ..device.torch_memory import tensors_by_owner, writing
from ..engine.operation import Callers, prepare_on_all_ranks
from ..engine.request import Request
from ..engine.symbols import Recording, Symbol
from ..layout.dtypes import as_dtype
from ..layout.layout import Layout, check_dtype
from ..layout.values import Shape, ShapeLike, as_int, as_shape
from ..runtime.answers import allgather_answers
from ..runtime.job import current_job
from ..runtime.process.interrupts import INTERRUPTS
from ..runtime.tasks import Task
from ..tensor.dist_tensor import DistTensor
from .batches import Batch, Recorded, independent_prefix
from .inputs import Inputs

_NAME, _FIRST_RUN = "Program.run", "the first run of a Program"


class Program:
    """A list of collectives, reshards and halos.

    Recording is not collective, and `run` is. Give its values to `all_reduce`, `reshard` and the
    others, and they record instead of running. `run` then has the effect of the plain calls, in
    order, but adjacent independent calls on the same ranks share one check and their messages.
    Print it to see the list.

    >>> program = hs.Program()
    >>> _ = hs.all_reduce(program.input("g", 2, "int64"), "min")
    >>> _ = hs.broadcast(program.input("seed", 1, "int64"), src=0)
    >>> g, seed = np.array([1, 2]) + hs.get_rank(), np.array([42 + hs.get_rank()])
    >>> _ = program.run({"g": g, "seed": seed})
    >>> g, seed
    (array([1, 2]), array([42]))
    """

    def __init__(self) -> None:
        self._inputs: dict[str, Symbol] = {}
        self._outputs: dict[str, Symbol | None] = {}
        self._recording = Recording()
        self._size = 0, 0
        self._prepare()

    def input(self, name: str, shape: ShapeLike | Layout, dtype: DTypeLike) -> Symbol:
        """Declare a local array of a shape, or a distributed tensor of a `Layout`.

        Not collective. A length of -1 in a shape is left open: each run may give another.

        >>> hs.Program().input("g", (4, 8), "float32").shape
        (4, 8)
        """
        if not isinstance(name, str) or name in self._inputs:
            raise ValueError(f"each input needs a name of its own, not {name!r}")
        layout = shape if isinstance(shape, Layout) else None
        extents, open_axes = (shape.shape, ()) if isinstance(shape, Layout) else _declared(shape)
        number, dtype = len(self._inputs), as_dtype(dtype)
        symbol = Symbol(self._recording, number, name, extents, dtype, layout, open_axes=open_axes)
        if layout is not None:
            check_dtype(layout, symbol.dtype)
        self._inputs[name] = symbol
        return symbol

    def output(self, name: str, value: Symbol | None) -> None:
        """Have `run` return a value, as it is at the end, under a name.

        Not collective. None, which is the halo of a rank outside the mesh, is returned as it is.

        >>> mesh, program = hs.create_mesh({"x": -1}), hs.Program()
        >>> x = hs.shard_tensor(np.arange(4), mesh, [hs.Shard(0)])
        >>> source = program.input("x", x.layout, x.dtype)
        >>> program.output("whole", hs.reshard(source, mesh, [hs.Replicate()]))
        >>> program.run({"x": x})["whole"].local
        array([0, 1, 2, 3])
        """
        if value is not None and not (type(value) is Symbol and value.recording is self._recording):
            raise TypeError(f"an output is an input or a result of this Program, not {value!r}")
        if name in self._outputs:
            raise ValueError(f"there is an output named {name!r} already")
        self._outputs[name] = value

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Run on the arrays and tensors of ``feeds``, by input name, and return the outputs.

        Collective over the ranks of the recorded calls. Inputs change as the plain calls would
        change them. A send or recv is waited for when its array is next used, or at the end.

        >>> program = hs.Program()
        >>> _ = hs.all_reduce(program.input("g", -1, "float64"), "avg")
        >>> for length in (2, 3):
        ...     _ = program.run({"g": (g := np.ones(length))})
        >>> g
        array([1., 1., 1.])
        """
        if self._size != (len(self._inputs), len(self._recording.operations)):
            self._prepare()
        run = _Run()
        try:
            run.values = self._checker.arrays(feeds) + [None] * self._recording.created
            run.aliases = self._checker.aliases
        except (TypeError, ValueError) as error:
            run.fail(error)
        for batch in self._batches:
            run.do(batch)
        while self._unplanned:
            self._batches.append(self._plan_next())
            run.do(self._batches[-1])
        run.finish()
        return {name: _output(value, feeds, run.values) for name, value in self._outputs.items()}

    def __str__(self) -> str:
        lines = [f"input {symbol!r}" for symbol in self._inputs.values()]
        lines += [str(Recorded(*entry)) for entry in self._recording.operations]
        lines += [
            f"output {name} = {value and value.name}" for name, value in self._outputs.items()
        ]
        return "\n  ".join(["Program", *lines])

    def _prepare(self) -> None:
        entries = [Recorded(*entry) for entry in self._recording.operations]
        self._size = len(self._inputs), len(entries)
        written = {symbol.number for entry in entries for symbol in entry.written}
        self._checker = Inputs(list(self._inputs.values()), written)
        self._batches: list[Batch] = []
        self._unplanned = [entry for entry in entries if entry.operation.call]

    @INTERRUPTS
    def _plan_next(self) -> Batch:
        """Take the next batch off the record. Ranks may have recorded different calls around it."""
        call, count = self._unplanned[0].operation.call, 1
        if isinstance(call, Request):
            ranks = Callers(call.group, always_checked=True)
            mine = prepare_on_all_ranks(
                _FIRST_RUN, ranks, lambda: (independent_prefix(self._unplanned), {})
            )
            answers = call.group.run(_NAME, allgather_answers(call.group, {"calls": str(mine)}))
            count = min(map(int, answers["calls"]))
        batch = Batch(self._unplanned[:count])
        del self._unplanned[:count]
        return batch


class _Run:
    """One run. After an error it still attends each batch, to tell the ranks that wait there."""

    def __init__(self) -> None:
        self.values: list[Array | None] = []
        self.aliases: list[tuple[int, int]] = []
        self._pending: list[tuple[Recorded, Task[Any]]] = []
        self._cause: Exception | None = None
        self._verdict: Exception | None = None

    def fail(self, error: Exception) -> None:
        if not current_job().checks:
            raise error
        self._cause = self._cause or error

    def do(self, batch: Batch) -> None:
        entries, arrays = batch.entries, []
        try:
            if self._pending:
                self._wait([p for p in self._pending if any(self._clash(p[0], e) for e in entries)])
            if not self._cause:
                batch = batch.sized(self.values)
                arrays = self._arrays(batch)
        except Exception as error:
            self.fail(error)
        is_task = batch.call.name in ("send", "recv")
        try:
            if self._cause:
                task = batch.ranks.refuse(_NAME, self._cause, is_task)
            elif tensors_by_owner:
                with writing(map(self.values.__getitem__, batch.written), batch.name):
                    task = batch.call.run(arrays, None, is_task)
            else:
                task = batch.call.run(arrays, None, is_task)
            if is_task:
                self._pending.append((entries[0], task))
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

    def _arrays(self, batch: Batch) -> list[Array]:
        if self.aliases:
            self._check_aliases(batch.entries)
        for source, made in batch.results:
            shape = made.layout.local_shape(current_job().rank) if made.layout else made.shape
            given = self.values[source.number]
            if shape is not None and self.values[made.number] is None:
                device = device_named(None) if given is None else device_of(given)
                self.values[made.number] = device.empty(shape, made.dtype)
        return batch.arrays(self.values)

    def _wait(self, pending: Sequence[tuple[Recorded, Task[Any]]]) -> None:
        for item in pending:
            self._pending = [other for other in self._pending if other is not item]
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
            if not writer.preserves(a, b)
        )

    def _check_aliases(self, entries: Sequence[Recorded]) -> None:
        shared = {number for pair in self.aliases for number in pair}
        suspects = [e for e in entries if any(s.number in shared for s in e.operands)]
        for k, entry in enumerate(suspects):
            numbers = sorted(symbol.number for symbol in entry.operands)
            in_place = entry.operation.guard is None and numbers in map(sorted, self.aliases)
            others = [str(other) for other in suspects[:k] if self._clash(entry, other)]
            if in_place or others:
                raise ValueError(
                    f"inputs share memory, which {' and '.join([*others[:1], str(entry)])} "
                    "cannot both read and write at once"
                )


def _declared(shape: ShapeLike) -> tuple[Shape, tuple[int, ...]]:
    """Return a shape with 0 for each open length, and the axes of those."""
    given = shape if isinstance(shape, Iterable) else [as_int(shape, "shape")]
    lengths = [-1 if n is None else as_int(n, "each entry of shape", least=-1) for n in given]
    open_axes = tuple(axis for axis, length in enumerate(lengths) if length == -1)
    return as_shape([max(length, 0) for length in lengths]), open_axes


def _output(symbol: Symbol | None, feeds: Mapping[str, Any], values: Sequence[Array]) -> Any:
    if symbol is None:
        return None
    if symbol.number >= 0:
        return feeds[symbol.name]
    local = values[symbol.number]
    if symbol.layout is None:
        return local
    device = device_named(None) if local is None else device_of(local)
    return DistTensor(local, symbol.layout, symbol.dtype, device)

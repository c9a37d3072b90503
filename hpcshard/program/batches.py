"""Batches: a Program's adjacent independent operations, merged into one."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..device.base import Array
from ..engine.operation import Callers, Operation
from ..engine.request import Request
from ..engine.symbols import Symbol, map_symbols
from ..layout.placements import format_placements
from ..layout.values import Shape

_MOST_SIZES = 64


class Recorded(NamedTuple):
    """An operation on a Program's values."""

    name: str
    ranks: Callers
    operation: Operation
    build: functools.partial[Operation]

    @property
    def operands(self) -> Sequence[Symbol]:
        return self.operation.arrays

    @property
    def written(self) -> list[Symbol]:
        return [self.operands[k] for k in self.operation.written]

    @property
    def results(self) -> list[tuple[Symbol, Symbol]]:
        """Each source of a reshard or a halo, with what is made of it."""
        if self.name not in ("reshard", "exchange_halo"):
            return []
        return list(zip(self.operands[::2], self.operands[1::2], strict=True))

    def preserves(self, written: Symbol, other: Symbol) -> bool:
        """Tell whether a value keeps its contents although it lies in one that is written."""
        return self.name == "exchange_halo" and (other, written) in self.results

    def sized(self, shapes: Mapping[int, Shape]) -> "Recorded":
        """Build the operation again, for the shapes that a run gives its inputs, by number."""

        def closed(symbol: Symbol) -> Symbol:
            if not symbol.open_axes:
                return symbol
            shape = (1,) * symbol.stacked + shapes[symbol.number]
            return replace(symbol, shape=shape, open_axes=())

        if not any(symbol.open_axes for symbol in self.operands):
            return self
        return self._replace(operation=self.build.func(*map_symbols(closed, self.build.args)))

    def __str__(self) -> str:
        names, call = [operand.name for operand in self.operands], self.operation.call
        if call is not None and self.name in ("exchange_halo", "reduce_halo"):
            shown = [
                f"{k}={v}" for k, v in call.signature.items() if k.startswith(("width", "bound"))
            ]
            written = [names[k] for k in self.operation.written]
            read = [name for k, name in enumerate(names) if k not in self.operation.written]
            return f"{', '.join(written)} = {self.name}({', '.join(read + shown)})"
        if call is None or self.name == "reshard":
            dst = self.operands[1].layout
            assert dst is not None
            to = f"{format_placements(dst.placements)} on {dst.mesh}"
            return f"{names[1]} = reshard({names[0]}) to {to}"
        options = [
            f"{k}={v}" for k, v in call.signature.items() if k in ("op", "src", "dst", "tag")
        ]
        where = call.signature.get("peer") or f"over {call.signature['group']}"
        return f"{self.name}({', '.join([*dict.fromkeys(names), *options])}) {where}"


def independent_prefix(entries: Sequence[Recorded]) -> int:
    """Count the operations at the start of a list that can run as one."""
    first: Any = entries[0].operation.call
    read: set[int] = set()
    written: set[int] = set()
    for count, entry in enumerate(entries):
        reads, writes = {s.number for s in entry.operands}, {s.number for s in entry.written}
        call = entry.operation.call
        alike = isinstance(call, Request) and (call.group, call.budget) == (
            first.group,
            first.budget,
        )
        if not alike or reads & written or writes & read:
            return count
        read |= reads
        written |= writes
    return len(entries)


class Batch:
    """Operations that run as one call: several with one check and shared messages, or one alone."""

    def __init__(self, entries: Sequence[Recorded]) -> None:
        self.entries = entries
        self.results = [pair for entry in entries for pair in entry.results if pair[1].number < 0]
        """The source and the result of each reshard or halo whose result is no input."""
        self.written = [symbol.number for entry in entries for symbol in entry.written]
        self.name = f"{' or '.join(dict.fromkeys(entry.name for entry in entries))} in a Program"
        self._open = sorted({s.number for e in entries for s in e.operands if s.open_axes})
        self._with_shapes = functools.lru_cache(_MOST_SIZES)(self._rebuilt)
        calls: list[Any] = [entry.operation.call for entry in entries]
        self.call = _merged(entries, calls) if isinstance(calls[0], Request) else calls[0]
        self.ranks = Callers(self.call.group) if isinstance(calls[0], Request) else entries[0].ranks
        self._numbers = [symbol.number for entry in entries for symbol in entry.operands]
        self._special: list[tuple[slice, Recorded]] = []
        first = 0
        for entry in entries:
            if entry.operation.guard or any(symbol.stacked for symbol in entry.operands):
                self._special.append((slice(first, first + len(entry.operands)), entry))
            first += len(entry.operands)

    def sized(self, values: Sequence[Array]) -> "Batch":
        """Return the same operations for a run's arrays, where some lengths were left open."""
        if not self._open:
            return self
        return self._with_shapes(tuple(values[number].shape for number in self._open))

    def arrays(self, values: Sequence[Array]) -> list[Array]:
        """Pick the call's arrays from a run's values."""
        arrays = list(map(values.__getitem__, self._numbers))
        for part, entry in self._special:
            pairs = zip(arrays[part], entry.operands, strict=True)
            own = [array[None] if symbol.stacked else array for array, symbol in pairs]
            arrays[part] = entry.operation.guard(own) if entry.operation.guard else own
        return arrays

    def _rebuilt(self, shapes: tuple[Shape, ...]) -> "Batch":
        by_number = dict(zip(self._open, shapes, strict=True))
        return Batch([entry.sized(by_number) for entry in self.entries])


def _merged(entries: Sequence[Recorded], calls: Sequence[Request]) -> Request:
    signature = {"operation": "Program.run", "the number of calls": str(len(calls))}
    routes, first = [], 0
    for number, (entry, call) in enumerate(zip(entries, calls, strict=True), start=1):
        signature |= {f"{name} in call {number}": value for name, value in call.signature.items()}
        routes += [one._replace(arrays=[first + k for k in one.arrays]) for one in call.routes]
        first += len(entry.operands)
    budget = calls[0].budget if any(call.own_budget for call in calls) else None
    return Request(signature, calls[0].group, routes, budget)

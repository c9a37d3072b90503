"""Batches: a Program's adjacent independent operations, merged into one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..device.seam import Array, PlainArrays
from ..execute.call import Call
from ..execute.operation import Operation, Ranks
from ..execute.symbols import Symbol
from ..layout.placements import format_placements
from ..plan.steps import picker


class Recorded(NamedTuple):
    """An operation on a Program's values."""

    name: str
    ranks: Ranks
    operation: Operation
    build: Any = None
    """A partial that makes the operation."""

    @property
    def operands(self) -> Sequence[Symbol]:
        return self.operation.arrays

    @property
    def written(self) -> list[Symbol]:
        return [self.operands[k] for k in self.operation.written]

    def __str__(self) -> str:
        names, call = [operand.name for operand in self.operands], self.operation.call
        if call is None or self.name == "reshard":
            dst = self.operands[1].layout
            assert dst is not None
            to = f"{format_placements(dst.placements)} on {dst.mesh}"
            return f"{names[1]} = reshard({names[0]}) to {to}"
        options = [f"{k}={v}" for k, v in call.facts.items() if k in ("op", "src", "dst", "tag")]
        where = call.facts.get("peer") or f"over {call.facts['group']}"
        return f"{self.name}({', '.join([*dict.fromkeys(names), *options])}) {where}"


def independent_prefix(entries: Sequence[Recorded]) -> int:
    """Count the operations at the start of a list that can run as one."""
    first: Any = entries[0].operation.call
    read: set[int] = set()
    written: set[int] = set()
    for count, entry in enumerate(entries):
        reads, writes = {s.number for s in entry.operands}, {s.number for s in entry.written}
        call = entry.operation.call
        alike = isinstance(call, Call) and (call.channel, call.budget) == (
            first.channel,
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
        self.results = [e.operands for e in entries if any(s.number < 0 for s in e.written)]
        """The source and the result of each reshard whose result is no input."""
        calls: list[Any] = [entry.operation.call for entry in entries]
        self.call = _merged(entries, calls) if isinstance(calls[0], Call) else calls[0]
        self.ranks = Ranks(self.call.channel) if isinstance(calls[0], Call) else entries[0].ranks
        self._pick = picker([symbol.number for entry in entries for symbol in entry.operands])
        self._special: list[tuple[slice, Recorded]] = []
        first = 0
        for entry in entries:
            if entry.operation.guard or any(symbol.stacked for symbol in entry.operands):
                self._special.append((slice(first, first + len(entry.operands)), entry))
            first += len(entry.operands)

    def arrays(self, values: Sequence[Array], plain: bool) -> list[Array]:
        """Pick the call's arrays from a run's values, which may all be `PlainArrays`."""
        arrays = (PlainArrays if plain else list)(self._pick(values))
        for part, entry in self._special:
            pairs = zip(arrays[part], entry.operands, strict=True)
            own = [array[None] if symbol.stacked else array for array, symbol in pairs]
            arrays[part] = entry.operation.guard(own) if entry.operation.guard else own
        return arrays


def _merged(entries: Sequence[Recorded], calls: Sequence[Call]) -> Call:
    facts = {"operation": "Program.run", "the number of calls": str(len(calls))}
    legs, first = [], 0
    for number, (entry, call) in enumerate(zip(entries, calls, strict=True), start=1):
        facts |= {f"{name} in call {number}": value for name, value in call.facts.items()}
        legs += [leg._replace(arrays=[first + k for k in leg.arrays]) for leg in call.legs]
        first += len(entry.operands)
    budget = calls[0].budget if any(call.own_budget for call in calls) else None
    return Call(facts, calls[0].channel, legs, budget)

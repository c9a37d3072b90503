"""Symbols: the values that a Program records calls on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..collectives.groups import Group
from ..device.seam import Array
from ..execute.call import Call
from ..layout.dtypes import NAMES, DType
from ..layout.layout import Layout
from ..layout.values import Shape
from ..runtime.tasks import Task


@dataclass(frozen=True, eq=False)
class Symbol:
    """A local array, or with a ``layout`` a distributed tensor, that a Program will be given."""

    record: list[Recorded] = field(repr=False)
    """The list of its program's calls."""
    number: int
    """Its place among a run's values: inputs count from 0, results from -1 down."""
    name: str
    shape: Shape
    dtype: DType
    layout: Layout | None = None
    stacked: bool = False
    """Whether a call sees it with an extra first axis."""

    def __getitem__(self, index: None) -> Symbol:
        if index is not None:
            raise TypeError("a Program's values cannot be indexed; give the view as an input")
        return replace(self, shape=(1, *self.shape), stacked=True)

    def __repr__(self) -> str:
        return f"{self.name}: {NAMES[self.dtype]} {self.layout or self.shape}"


@dataclass(frozen=True, eq=False)
class Recorded:
    """One call of a Program."""

    text: str
    operands: Sequence[Symbol]
    written: Sequence[Symbol]
    call: Call | None = None
    """The prepared call, if it can share messages with others."""
    start: Callable[[list[Array]], Task[Any]] | None = None
    """Otherwise, how to start it. Neither is given on a rank that takes no part."""
    guard: Callable[[list[Array]], list[Array]] | None = None
    """Makes operands that share memory safe for the call."""
    creates: Symbol | None = None
    group: Group | None = None
    """The ranks of a collective."""
    fail: Callable[[Exception], Task[Any]] | None = None
    """How a send or recv keeps in step with its peer when this rank cannot do it."""

    def arrays(self, values: Sequence[Array]) -> list[Array]:
        """Pick the operands from a run's values."""
        return [values[s.number][None] if s.stacked else values[s.number] for s in self.operands]


def record(entry: Recorded) -> None:
    """Add a call to the program that its operands belong to."""
    operands: Sequence[object] = entry.operands
    if not all(isinstance(operand, Symbol) for operand in operands):
        raise TypeError("a recorded call takes only a Program's values; declare arrays as inputs")
    if any(operand.record is not entry.operands[0].record for operand in entry.operands):
        raise ValueError("a call cannot mix the values of two Programs")
    entry.operands[0].record.append(entry)

"""Symbols: the values that stand for arrays while a Program is being recorded."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from ..layout.dtypes import NAMES, DType
from ..layout.layout import Layout
from ..layout.values import Shape


@dataclass
class Recording:
    """What has been done with the values of one Program."""

    operations: list[Any] = field(default_factory=list)
    """Each `Operation`, with its name and its `Ranks`."""
    created: int = 0
    """How many values its reshards have made."""


@dataclass(frozen=True, eq=False)
class Symbol:
    """A local array, or with a ``layout`` a distributed tensor, that a Program will be given."""

    recording: Recording = field(repr=False)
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


def new_symbol(recording: Recording, layout: Layout, dtype: DType) -> Symbol:
    """Make the value of a recorded result."""
    recording.created += 1
    number = recording.created
    return Symbol(recording, -number, f"%{number}", layout.shape, dtype, layout)


def recording_of(operands: Iterable[Any]) -> Recording:
    """Return the one recording that all operands belong to."""
    first, *others = operands
    if any(type(operand) is not Symbol for operand in (first, *others)):
        raise TypeError("a recorded call takes only a Program's values; declare arrays as inputs")
    if any(operand.recording is not first.recording for operand in others):
        raise ValueError("a call cannot mix the values of two Programs")
    recording: Recording = first.recording
    return recording


def has_symbols(args: Iterable[Any]) -> bool:
    """Tell whether any argument, or any entry of one, is a Program's value."""
    return any(has_symbols(a) if isinstance(a, list | tuple) else type(a) is Symbol for a in args)

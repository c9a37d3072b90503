"""Symbols: the values that stand for arrays while a Program is being recorded."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from ..layout.dtypes import NAMES, DType
from ..layout.layout import Layout
from ..layout.values import Shape


@dataclass
class Recording:
    """What has been done with the values of one Program."""

    operations: list[Any] = field(default_factory=list)
    """Each `Operation`, after its name and its `Callers`, and before a partial that builds it."""
    created: int = 0
    """How many values its reshards and halos have made."""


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
    open_axes: tuple[int, ...] = ()
    """The axes that were declared as -1. Until a run gives their lengths, they count as 0."""

    def __getitem__(self, index: None) -> Symbol:
        if index is not None:
            raise TypeError("a Program's values cannot be indexed; give the view as an input")
        return replace(self, shape=(1, *self.shape), stacked=True)

    def admits(self, shape: Shape) -> bool:
        """Tell whether an array of a shape may take its place."""
        pairs = enumerate(zip(shape, self.shape, strict=False))
        same = all(one == other or axis in self.open_axes for axis, (one, other) in pairs)
        return same and len(shape) == len(self.shape)

    def __repr__(self) -> str:
        shape = tuple(-1 if k in self.open_axes else n for k, n in enumerate(self.shape))
        return f"{self.name}: {NAMES[self.dtype]} {self.layout or shape}"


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


def map_symbols(change: Callable[[Symbol], Any], args: Iterable[Any]) -> tuple[Any, ...]:
    """Copy arguments, and the lists among them, with each Program's value changed."""

    def copied(arg: Any) -> Any:
        if type(arg) is Symbol:
            return change(arg)
        return map_symbols(change, arg) if has_symbols([arg]) else arg

    return tuple(map(copied, args))


def explain_open_axes(error: Exception, args: Iterable[Any]) -> None:
    """Say, in an error of a recorded call, where its lengths of 0 come from."""
    symbols: list[Symbol] = []
    map_symbols(symbols.append, args)
    if isinstance(error, ValueError) and any(symbol.open_axes for symbol in symbols):
        error.add_note("While a call is recorded, a length of -1 counts as 0 and fits another -1.")

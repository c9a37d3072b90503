"""The tables that boxes.cu reads: a list of boxes as a few launches. It needs no GPU.

A table is built once. It knows each view as an offset from one of a few base addresses, so for
other arrays with the same strides and alignment only the addresses have to be set again.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..layout.dtypes import NAMES, DType, accumulator
from ..layout.layout import Ints
from ..layout.values import MOST_AXES, Shape
from ..plan.regions import ALIGN, Reduction, aligned, packed_strides

THREADS = 256

CAPACITIES = {4: (72, 36), 8: (42, 21), MOST_AXES + 1: (11, 5)}
"""For each number of axes, the views and the boxes that fit the 4 KiB of a kernel's arguments."""

_MOST_GROUPS = 1 << 31  # in a box, whose threads are counted in 32 bits
_MANY_BLOCKS = 4096
_WIDE_TARGET, _WIDE_FIRST, _WIDE_OTHERS, _HAS_VALUE, _ONE_VALUE = 1, 2, 4, 8, 16
_OPS = {"sum": "Sum", "avg": "Sum", "prod": "Prod", "max": "Max", "min": "Min"}
_SIGNED = {1: "signed char", 2: "short", 4: "int", 8: "i64"}
_FLOATS = {
    "float16": "Half",
    "bfloat16": "Bfloat",
    "float32": "Plain<float>",
    "float64": "Plain<double>",
    "complex64": "Plain<Complex<float> >",
    "complex128": "Plain<Complex<double> >",
}

Variant = tuple[tuple[str, Any], ...]
"""The macros with which a kernel is compiled."""


class View(NamedTuple):
    """Where the elements of a box lie, in bytes from the address of a ``base``."""

    base: int
    offset: int
    strides: Shape
    itemsize: int


class Box(NamedTuple):
    """The first view gets a copy of the second, a ``reduction`` of all others, or one ``value``.

    A reduction's ``value``, if it has one, is its first term.
    """

    shape: Shape
    views: Sequence[View]
    reduction: Reduction | None = None
    value: bytes = b""


class Launches:
    """Independent boxes, as tables. ``addresses`` show how their bases are aligned."""

    def __init__(self, boxes: Sequence[Box], addresses: Sequence[int]) -> None:
        self.tables: list[Table] = []
        self.spare_bytes = 0
        """Memory for running totals. Its address is to follow those of the bases."""
        addresses = [*addresses, 0]
        boxes = [box for box in boxes if 0 not in box.shape]
        needed = max((len(_merged(box)) for box in boxes), default=0)
        axes = min(count for count in CAPACITIES if count >= needed)
        by_kernel: dict[tuple[int, Reduction | None], list[_Grid]] = defaultdict(list)
        for box in boxes:
            for step, link in enumerate(self._chain(box, CAPACITIES[axes][0], len(addresses) - 1)):
                how = link.reduction and link.reduction._replace(terms=0)
                by_kernel[step, how] += _grid_of(link, addresses).in_32_bits()
        for (_, how), grids in sorted(by_kernel.items(), key=lambda item: item[0][0]):
            self.tables.append(Table(axes, how))
            for grid in grids:
                if not self.tables[-1].has_room_for(grid):
                    self.tables.append(Table(axes, how))
                self.tables[-1].add(grid)

    def _chain(self, box: Box, most_views: int, spare: int) -> Iterator[Box]:
        """Split a reduction that has more terms than a table has views, keeping their order."""
        (target, *terms), how = box.views, box.reduction
        if how and len(box.views) > most_views:
            itemsize = accumulator(how.dtype).itemsize
            total = View(spare, self.spare_bytes, packed_strides(box.shape, itemsize), itemsize)
            self.spare_bytes += aligned(math.prod(box.shape) * itemsize)
            while len(terms) >= most_views:
                now, later = terms[: most_views - 1], terms[most_views - 1 :]
                subtracted = min(how.subtracted, len(later))
                first = how._replace(divisor=1, subtracted=how.subtracted - subtracted)
                yield Box(box.shape, [total, *now], first)
                terms, how = [total, *later], how._replace(subtracted=subtracted)
        yield box._replace(views=[target, *terms], reduction=how)


class Table:
    """The argument of one launch."""

    def __init__(self, axes: int, reduction: Reduction | None) -> None:
        self.dtype = reduction.dtype if reduction else None
        self.source = (reduction.source or reduction.dtype) if reduction else None
        """The dtypes that it writes and reads, unless it only copies."""
        self.blocks = 0
        self._axes, self._reduction, self._boxes = axes, reduction, 0
        self._bases: list[int] = []
        self._offsets: list[int] = []
        self._record = np.zeros(1, _table_type(axes))
        self._record["divisor"] = reduction.divisor if reduction else 1
        self._record["subtracted"] = reduction.subtracted if reduction else 0

    @functools.cached_property
    def variant(self) -> Variant:
        """The build for the finished table. Only large launches are worth one of their own."""
        widths = set(self._record["boxes"]["width"][0, : self._boxes].tolist())
        is_large = self.blocks >= _MANY_BLOCKS and len(widths) == 1
        return variant_of(self._axes, self._reduction, widths.pop() if is_large else 0)

    def has_room_for(self, grid: _Grid) -> bool:
        """Tell whether a box can be added."""
        views, boxes = CAPACITIES[self._axes]
        return (
            self._boxes < boxes and len(self._bases) + len(grid.starts) + bool(grid.value) <= views
        )

    def add(self, grid: _Grid) -> None:
        """Enter a box."""
        axes = [_Axis(1, (0,) * len(grid.starts))] * (self._axes - len(grid.axes)) + grid.axes
        *extents, row = (axis.extent for axis in axes)
        strips = 1 if grid.flags else min(ALIGN // grid.width, 4)
        extents.append(-(-row // strips))
        threads, first = math.prod(extents), len(self._bases)
        self.blocks += -(-threads // THREADS)
        terms = len(grid.starts) - 1
        fields = extents, threads, row, self.blocks, first, terms, grid.width, grid.flags
        self._record["boxes"][0, self._boxes] = fields
        self._boxes += 1
        steps = self._record["views"]["step"][0]
        steps[first : first + terms + 1] = np.transpose([axis.steps for axis in axes])
        starts = grid.starts
        if grid.value:
            value = np.frombuffer(grid.value * (ALIGN // len(grid.value)), np.int64)
            steps[first + terms + 1, :2], starts = value, [*starts, starts[0]]
        self._bases += [base for base, _ in starts]
        self._offsets += [offset for _, offset in starts]

    def use_float8(self, decode: int, encode: int) -> None:
        """Give the addresses of the tables that convert from ``source``, and to ``dtype``."""
        self._record["float8"] = decode, encode

    def argument(self, addresses: Ints) -> Any:
        """Return the table for these bases, as an array of one element of plain bytes."""
        places, bases, offsets, raw = self._for_launching
        np.add(addresses[bases], offsets, out=places)
        return raw

    @functools.cached_property
    def _for_launching(self) -> tuple[Ints, Ints, Ints, Any]:
        places = self._record["views"]["at"][0, : len(self._bases)]
        raw = self._record.view(f"V{self._record.itemsize}")
        return places, np.array(self._bases), np.array(self._offsets), raw


def variant_of(axes: int, reduction: Reduction | None, only_width: int = 0) -> Variant:
    """Choose the build of boxes.cu that does copies or one reduction; of any width, by default."""
    views, boxes = CAPACITIES[axes]
    sizes = ("AXES", axes), ("VIEWS", views), ("BOXES", boxes), ("ONLY_WIDTH", only_width)
    if reduction is None:
        return sizes
    op, dtype = reduction.op, reduction.dtype
    if dtype.kind == "b":
        return (
            *sizes,
            ("KIND", "Plain<u8>"),
            ("OP", "Max" if op in ("sum", "max", "any") else "Min"),
        )
    if dtype.kind == "i" and op in ("max", "min"):
        kind = f"Plain<{_SIGNED[dtype.itemsize]}>"
    elif dtype.kind in "iu":  # unsigned arithmetic wraps around, as NumPy's does
        kind = f"Plain<u{8 * dtype.itemsize}, u{max(32, 8 * dtype.itemsize)}>"
    else:
        kind = float_kind(dtype)
    source = [] if reduction.source is None else [("SOURCE", float_kind(reduction.source))]
    return *sizes, ("KIND", kind), ("OP", _OPS[op]), *source


def float_kind(dtype: DType) -> str:
    """Name a floating-point dtype as values.h does."""
    return _FLOATS.get(NAMES[dtype], "Float8")


class _Axis(NamedTuple):
    extent: int
    steps: tuple[int, ...]
    """Bytes, in each view."""


class _Grid(NamedTuple):
    """A box as the kernel walks it: in groups of ``width`` bytes, over as few axes as can be."""

    axes: list[_Axis]
    starts: list[tuple[int, int]]
    """The base and the offset of each view."""
    width: int
    flags: int
    value: bytes

    def in_32_bits(self) -> Iterator[_Grid]:
        extents = [axis.extent for axis in self.axes]
        if math.prod(extents) <= _MOST_GROUPS:
            yield self
            return
        longest = extents.index(max(extents))
        extent, steps = self.axes[longest]
        for first, stop in (0, extent // 2), (extent // 2, extent):
            axes = [*self.axes[:longest], _Axis(stop - first, steps), *self.axes[longest + 1 :]]
            pairs = zip(self.starts, steps, strict=True)
            starts = [(base, offset + first * step) for (base, offset), step in pairs]
            yield from self._replace(axes=axes, starts=starts).in_32_bits()


def _merged(box: Box) -> list[_Axis]:
    """Drop axes of length 1, and join those that are contiguous in all views. The last is dense."""
    axes = [_Axis(1, tuple(view.itemsize for view in box.views))]
    for axis in reversed(range(len(box.shape))):
        if (extent := box.shape[axis]) == 1:
            continue
        steps, inner = tuple(view.strides[axis] for view in box.views), axes[0]
        if steps == tuple(inner.extent * step for step in inner.steps):
            axes[0] = _Axis(extent * inner.extent, inner.steps)
        else:
            axes.insert(0, _Axis(extent, steps))
    return axes


def _grid_of(box: Box, addresses: Sequence[int]) -> _Grid:
    *outer, dense = _merged(box)
    itemsize = (box.reduction.dtype if box.reduction else box.views[0]).itemsize
    flags = sum(
        flag
        for flag, view in zip((_WIDE_TARGET, _WIDE_FIRST, _WIDE_OTHERS), box.views, strict=False)
        if view.itemsize > itemsize
    )
    if how := box.reduction:
        flags |= _HAS_VALUE * bool(box.value) | _ONE_VALUE * bool(how.subtracted or how.source)
    width = itemsize
    if not flags:
        firsts = [addresses[view.base] + view.offset for view in box.views]
        steps = [step for axis in outer for step in axis.steps]
        width = math.gcd(ALIGN, dense.extent * itemsize, *firsts, *steps)
        if width < itemsize and (box.reduction or box.value):
            raise ValueError(f"a GPU array's elements of {itemsize} bytes are not aligned")
        dense = _Axis(dense.extent * itemsize // width, (width,) * len(box.views))
    axes = outer if outer and dense.extent == 1 else [*outer, dense]
    return _Grid(axes, [(view.base, view.offset) for view in box.views], width, flags, box.value)


@functools.cache
def _table_type(axes: int) -> DType:
    views, boxes = CAPACITIES[axes]
    view = [("at", "i8"), ("step", "i8", axes)]
    box: list[Any] = [("extent", "u4", axes)]
    box += [(name, "u4") for name in ("threads", "row", "end_block")]
    box += [(name, "u1") for name in ("view", "terms", "width", "flags")]
    fields = [("views", view, views), ("boxes", box, boxes), ("float8", "u8", 2)]
    return np.dtype([*fields, ("divisor", "u8"), ("subtracted", "u8")], align=True)

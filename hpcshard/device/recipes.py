"""What a GPU does for some operations, worked out once for each way in which their buffers lie."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np

from ..plan.regions import ALIGN, BoxOp, Region, bytes_of
from .base import Array
from .tables import Box, Launches, View

_MOST_KEPT = 8


class Recipes:
    """The recipes of some operations, by the strides and the alignment of their buffers."""

    def __init__(self, ops: Sequence[BoxOp]) -> None:
        self._numbers = sorted({r.buffer for op in ops for r in (op.target, *op.sources)})
        self.messages = [number for number in self._numbers if number < 0]
        self._kept: dict[Hashable, Recipe] = {}

    def find(
        self,
        ops: Sequence[BoxOp],
        buffers: Sequence[Array],
        staged: Mapping[int, int],
        staging: Array,
    ) -> tuple[Recipe, list[int]]:
        """Return the recipe for these buffers, and the address of each on the GPU.

        Args:
            staged: For each message in pinned memory, where in ``staging`` the GPU has it.
        """
        addresses: list[int] = []
        key: list[Hashable] = []
        for number in self._numbers:
            buffer = buffers[number]
            if number in staged:
                addresses.append(staging.data.ptr + staged[number])
                key.append(staged[number])
            elif buffer is None or on_host(buffer):
                addresses.append(0)
                key.append(None if buffer is None else "host")
            else:
                addresses.append(buffer.data.ptr)
                key.append((buffer.strides, addresses[-1] % ALIGN))
        recipe = self._kept.get(tuple(key))
        if recipe is None:
            if len(self._kept) == _MOST_KEPT:
                del self._kept[next(iter(self._kept))]
            recipe = self._kept[tuple(key)] = Recipe(ops, self._numbers, buffers, staged)
        return recipe, addresses


class Recipe:
    """Boxes for the kernel, the copies to and from pinned memory around them, and the rest."""

    def __init__(
        self,
        ops: Sequence[BoxOp],
        numbers: Sequence[int],
        buffers: Sequence[Array],
        staged: Mapping[int, int],
    ) -> None:
        self.with_host: list[BoxOp] = []
        """The operations that involve a host array of the call."""
        base_of = {number: base for base, number in enumerate(numbers)}
        self._boxes: list[Box] = []
        self._twins: list[tuple[int, View, View]] = []
        read: list[Region] = []
        written: list[Region] = []
        for op in ops:
            regions = op.target, *op.sources
            if any(buffers[region.buffer] is None for region in regions):
                continue
            if any(region.buffer >= 0 and on_host(buffers[region.buffer]) for region in regions):
                self.with_host.append(op)
                continue
            written.append(op.target)
            read += op.sources
            views = [_view(base_of[r.buffer], buffers[r.buffer], r) for r in regions]
            is_within_arrays = len(regions) == 2 and min(r.buffer for r in regions) >= 0
            if is_within_arrays and not op.reduction and views[0].strides == views[1].strides:
                self._twins.append((len(self._boxes), views[0], views[1]))
            self._boxes.append(Box(op.target.shape, views, op.reduction, op.value))
        self.uploads, self.downloads = _joined(read, staged), _joined(written, staged)
        self._launches: dict[tuple[int, ...], Launches] = {}

    def launches(self, addresses: Sequence[int]) -> Launches:
        """Return the tables, without the copies of memory onto itself."""
        in_place = tuple(
            number
            for number, target, source in self._twins
            if addresses[target.base] + target.offset == addresses[source.base] + source.offset
        )
        if in_place not in self._launches:
            skipped = set(in_place)
            boxes = [box for number, box in enumerate(self._boxes) if number not in skipped]
            self._launches[in_place] = Launches(boxes, addresses)
        return self._launches[in_place]


def on_host(array: Array) -> bool:
    """Tell whether an array is NumPy's."""
    return isinstance(array, np.ndarray)


def _view(base: int, buffer: Array, region: Region) -> View:
    dtype = buffer.dtype if region.dtype is None else region.dtype
    return View(base, *region.place_in(buffer.strides), dtype.itemsize)


def _joined(regions: Iterable[Region], staged: Mapping[int, int]) -> list[slice]:
    """List the staged bytes of some regions. Each copy is costly, so join those that touch."""
    spans = [
        (staged[region.buffer] + region.start[0], bytes_of(region.shape, region.dtype))
        for region in regions
        if region.buffer in staged and region.dtype is not None
    ]
    parts: list[slice] = []
    for start, nbytes in sorted(spans):
        touches = parts and parts[-1].stop == start
        parts.append(slice(parts.pop().start if touches else start, start + nbytes))
    return parts

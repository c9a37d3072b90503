"""What a GPU does for some `Work`, worked out once for each way in which its arrays lie."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from ..layout.values import Shape
from ..plan.steps import ALIGN, Copy, Fill, Reduce, Region, Span, Work, bytes_of
from .seam import Array, Place
from .tables import Box, Launches, View, packed_strides

_MOST_KEPT = 8


class Recipes:
    """The recipes of one work, by the strides and the alignment of its arrays and buffers.

    The bases of their tables are the work's arrays, its messages, and the staging buffer.
    """

    def __init__(self, work: Work) -> None:
        used = {where.array for op in work for where in _operands(op) if type(where) is Region}
        self._numbers = sorted(used)
        self._kept: dict[Hashable, Recipe] = {}

    def find(
        self, work: Work, arrays: Sequence[Array], places: Sequence[Place]
    ) -> tuple[Recipe, list[int]]:
        """Return the recipe for these arrays and places, and the address of each."""
        addresses: list[int] = []
        key: list[Hashable] = []
        for number in self._numbers:
            array = arrays[number]
            addresses.append(0 if on_host(array) else array.data.ptr)
            key.append("host" if on_host(array) else (array.strides, addresses[-1] % ALIGN))
        for place in places:
            is_on_gpu = place is not None and not on_host(place[0])
            addresses.append(place[0].data.ptr + place[1] if place and is_on_gpu else 0)
            key.append(addresses[-1] % ALIGN if is_on_gpu else place and "host")
        recipe = self._kept.get(tuple(key))
        if recipe is None:
            if len(self._kept) == _MOST_KEPT:
                del self._kept[next(iter(self._kept))]
            recipe = self._kept[tuple(key)] = Recipe(work, self._numbers, arrays, places)
        return recipe, addresses


class Recipe:
    """Boxes for the kernel, the copies to and from pinned memory around them, and the rest."""

    def __init__(
        self, work: Work, numbers: Sequence[int], arrays: Sequence[Array], places: Sequence[Place]
    ) -> None:
        self.with_host: list[Copy | Fill | Reduce] = []
        """The boxes that involve a host array of the call."""
        self._base_of = {number: base for base, number in enumerate(numbers)}
        self._boxes: list[Box] = []
        read: list[Span] = []
        written: list[Span] = []
        for op in work:
            operands = _operands(op)
            spans = [where for where in operands if type(where) is Span]
            found = [places[span.message] for span in spans]
            if any(place is None for place in found):
                continue
            if any(type(where) is Region and on_host(arrays[where.array]) for where in operands):
                self.with_host.append(op)
                continue
            pinned = [
                s for s, place in zip(spans, found, strict=True) if place and on_host(place[0])
            ]
            (written if type(op.target) is Span else read).extend(pinned)
            self._boxes.append(self._box(op, arrays, places))
        self.uploads, self.downloads = _joined(read), _joined(written)
        self._twins = [
            (number, *box.views[0][:2], *box.views[1][:2])
            for number, box in enumerate(self._boxes)
            if not box.reduction and not box.value and _may_be_the_same(box, len(numbers))
        ]
        self._launches: dict[tuple[int, ...], Launches] = {}

    def launches(self, addresses: Sequence[int]) -> Launches:
        """Return the tables, without the copies of memory onto itself."""
        in_place = tuple(
            number
            for number, target, target_offset, source, source_offset in self._twins
            if addresses[target] + target_offset == addresses[source] + source_offset
        )
        if in_place not in self._launches:
            skipped = set(in_place)
            boxes = [box for number, box in enumerate(self._boxes) if number not in skipped]
            self._launches[in_place] = Launches(boxes, [*addresses, 0])
        return self._launches[in_place]

    def _box(
        self, op: Copy | Fill | Reduce, arrays: Sequence[Array], places: Sequence[Place]
    ) -> Box:
        located = [self._view(where, arrays, places) for where in _operands(op)]
        shape = located[0][0]
        views = [
            view._replace(strides=_broadcast(own, view.strides, shape)) for own, view in located
        ]
        if isinstance(op, Fill):
            return Box(shape, views, value=np.array(op.value, op.dtype).tobytes())
        return Box(shape, views, op.reduction if isinstance(op, Reduce) else None)

    def _view(
        self, where: Region | Span, arrays: Sequence[Array], places: Sequence[Place]
    ) -> tuple[Shape, View]:
        if isinstance(where, Region):
            array = arrays[where.array]
            part = array[where.index]
            offset = part.data.ptr - array.data.ptr
            view = View(self._base_of[where.array], offset, part.strides, part.dtype.itemsize)
            return part.shape, view
        place, itemsize = places[where.message], where.dtype.itemsize
        assert place is not None
        base = len(self._base_of) + (len(places) if on_host(place[0]) else where.message)
        return where.shape, View(
            base, where.offset, packed_strides(where.shape, itemsize), itemsize
        )


def on_host(array: Array) -> bool:
    """Tell whether an array is NumPy's."""
    return isinstance(array, np.ndarray)


def _operands(op: Copy | Fill | Reduce) -> list[Region | Span]:
    if isinstance(op, Reduce):
        return [op.target, *op.terms]
    return [op.target, op.source] if isinstance(op, Copy) else [op.target]


def _may_be_the_same(copy: Box, arrays: int) -> bool:
    target, source = copy.views
    return target.strides == source.strides and max(target.base, source.base) < arrays


def _broadcast(shape: Shape, strides: Shape, to: Shape) -> Shape:
    own = [0 if extent == 1 else stride for extent, stride in zip(shape, strides, strict=True)]
    return (*[0] * (len(to) - len(shape)), *own)


def _joined(spans: Iterable[Span]) -> list[slice]:
    """Join spans that touch, since each copy costs as much as a launch."""
    parts: list[slice] = []
    for start, nbytes in sorted((s.offset, bytes_of(s.shape, s.dtype)) for s in spans):
        touches = parts and parts[-1].stop == start
        parts.append(slice(parts.pop().start if touches else start, start + nbytes))
    return parts

"""Rounds on a board: a rank hands over the boxes for all its peers in a few strided copies.

In a regular stage two ranks exchange at most one box, a tile. Every tile has a slot on the board
that both ends can work out. Tiles of one shape that lie side by side in an array, and in evenly
spaced slots, are one array with one more axis at both places. So are the terms of a reduction.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from operator import add, sub
from typing import NamedTuple, cast

import numpy as np

from ...layout.values import Shape
from ...runtime.links.board import PITCH, ROOM
from ..boxes import Point, block_shape, blocks
from ..moves import Move
from ..steps import (
    ALL_TO_ALL,
    BROADCAST,
    Copy,
    Incoming,
    Patch,
    Region,
    Stage,
    aligned,
    bytes_of,
    region_at,
    slices,
)
from .lockstep import Bound, in_streaming_order, is_added_as_it_comes
from .round import BoardWork, Combine, Handover, Message, Round, Slots, Tiles, Way

_LINE = 64  # bytes; no two ranks write to one line of the cache
_TINY = 64 << 10  # bytes, up to which copying the own tile twice costs less than a call of its own
_CROWD = 8  # ranks, among which the own tile is so small a share that it goes with the others


def tile_of(stage: Stage) -> Shape | None:
    """Return a shape that holds any tile of a stage; None unless the stage is regular."""
    if not (isinstance(stage, Move) and stage.pattern and len(stage.held) and len(stage.wanted)):
        return None
    held, wanted = stage.held, stage.wanted
    if not (held.one_row_each and wanted.one_row_each):
        return None
    tile = tuple(np.minimum(*((t.hi - t.lo).max(axis=0) for t in (held, wanted))).tolist())
    room, used = math.prod(tile) * _slots_in_a_room(stage), max(stage.traffic[0], *stage.load)
    # Where few pairs of ranks exchange anything, most slots would stay empty for many rounds.
    return tile if room * stage.dtype.itemsize <= ROOM or room <= 4 * used else None


def _slots_in_a_room(stage: Stage) -> int:
    """A tile of an all-to-all goes into its reader's room. Others lie once, in their writer's."""
    pattern = stage.pattern
    assert pattern is not None
    return pattern.size if pattern.kind == ALL_TO_ALL else 1


class Tiled:
    """One rank's part in independent regular stages. All ranks have the same rounds."""

    def __init__(self, stages: Sequence[Bound], rank: int, way: Way, budget: int) -> None:
        self._stages, self._rank, self._way, self._budget = stages, rank, way, budget

    def __iter__(self) -> Iterator[Round]:
        """Make the rounds, one by one."""
        rooms = {rank: position * PITCH for position, rank in enumerate(self._way.board)}
        now, used = self._new_round(), 0
        for stage, arrays in self._stages:
            exchange = _Exchange(stage, arrays, self._rank, rooms, self._budget)
            for at, extent in blocks(exchange.tile, exchange.block):
                if used + exchange.room > ROOM or any(at):
                    yield now
                    now, used = self._new_round(), 0
                exchange.add_block(now, used, at, extent)
                used += exchange.room
        yield now

    def _new_round(self) -> Round:
        return Round(self._way, barrier=True, before=BoardWork(), afterwards=BoardWork())


class _Run(NamedTuple):
    """So many tiles along an axis of an array, in slots that are a step apart."""

    patch: Patch
    shape: Shape
    slot: int
    tiles: int = 1
    axis: int = 0
    step: int = 0


class _Exchange:
    """One rank's tiles in one stage, which are cut into blocks in the same way on all ranks."""

    def __init__(
        self, stage: Stage, arrays: list[int], rank: int, rooms: dict[int, int], budget: int
    ) -> None:
        tile, pattern, dtype = tile_of(stage), stage.pattern, stage.dtype
        assert tile is not None and pattern is not None
        slots = _slots_in_a_room(stage)
        most = min(ROOM // slots // _LINE * _LINE, budget // 16) // dtype.itemsize
        self.tile, self.block = tile, block_shape(tile, most)
        self._slot_bytes = aligned(bytes_of(self.block, dtype), _LINE)
        self.room = slots * self._slot_bytes
        self._stage, self._arrays, self._rank, self._rooms = stage, arrays, rank, rooms
        grid = pattern.grid(rank)
        members = [] if grid is None else grid.ravel().tolist()
        self._places = {member: place for place, member in enumerate(members)}
        self._kind, self._rotates = pattern.kind, is_added_as_it_comes(stage, budget)

        outgoing, incoming = stage.transfers(rank)
        self._sent = Counter(box.shape for box in outgoing)
        self._received = Counter(
            box.shape for box in incoming for term in box.terms if isinstance(term, int)
        )
        once = outgoing if pattern.kind == ALL_TO_ALL else outgoing[:1]
        self._packs = [_Run(box.source, box.shape, self._slot(rank, box.peer)) for box in once]
        self._unpacks: list[_Run] = []
        self._copies: list[Incoming] = []
        self._reductions: list[tuple[Incoming, list[int | Patch]]] = []
        for wanted in incoming:
            self._obtain(in_streaming_order(wanted, stage, rank, budget))
        self._read_back_own_part()
        self._packs, self._unpacks = _merged(self._packs), _merged(self._unpacks)

    def add_block(self, now: Round, base: int, at: Point, extent: Shape) -> None:
        """Add one block of every tile to a round, in whose rooms it starts at ``base``."""
        clip = functools.partial(_clipped, at, extent)
        before, afterwards = cast(BoardWork, now.before), cast(BoardWork, now.afterwards)
        for work, runs in ((before, self._packs), (afterwards, self._unpacks)):
            for run in runs:
                if 0 not in (shape := clip(run.shape)):
                    tiles, slots = self._folded(run, base, at, shape)
                    work.add(Handover(tiles, slots, to_board=work is before))
        for wanted in self._copies:
            if 0 not in (shape := clip(wanted.shape)):
                target, source = (
                    self._region(p, shape, at) for p in (wanted.target, *wanted.terms)
                )
                now.meanwhile += [Copy(target, source)] if target != source else []
        for wanted, terms in self._reductions:
            if 0 not in (shape := clip(wanted.shape)):
                afterwards.add(self._combination(wanted, terms, base, at, shape))
        for messages, shapes in ((now.sends, self._sent), (now.receives, self._received)):
            nbytes = sum(
                n * bytes_of(clip(shape), self._stage.dtype) for shape, n in shapes.items()
            )
            messages.append(Message(-1, base, nbytes, []))

    def _slot(self, writer: int, reader: int) -> int:
        """Return where a tile lies. A reader's slots are in the order in which it adds terms."""
        if self._kind != ALL_TO_ALL:
            return self._rooms[writer]
        place = self._places[writer]
        if self._rotates:
            place = (self._places[reader] - place) % len(self._places)
        return self._rooms[reader] + place * self._slot_bytes

    def _obtain(self, wanted: Incoming) -> None:
        rank, reduces = self._rank, self._stage.reduction is not None
        is_tiny = bytes_of(wanted.shape, self._stage.dtype) <= _TINY
        if reduces:
            shares_own = len(wanted.terms) > 2
        elif self._kind == ALL_TO_ALL:
            shares_own = is_tiny or len(self._places) >= _CROWD
        else:
            shares_own = self._kind != BROADCAST  # whose root may be read-only
        terms: list[int | Patch] = []
        for term in wanted.terms:
            if isinstance(term, int):
                terms.append(self._slot(term, rank))
            elif shares_own:
                terms.append(slot := self._slot(rank, rank))
                if self._kind == ALL_TO_ALL or not self._packs:
                    self._packs.append(_Run(term, wanted.shape, slot))
            else:
                terms.append(term)
        if reduces:
            self._reductions.append((wanted, terms))
        elif isinstance(terms[0], int):
            self._unpacks.append(_Run(wanted.target, wanted.shape, terms[0]))
        else:
            self._copies.append(wanted)

    def _read_back_own_part(self) -> None:
        """Close the gap in an all-gather whose own part is in its place already."""
        if self._kind != ALL_TO_ALL and len(self._places) >= _CROWD and self._unpacks:
            target = self._unpacks[0].patch.array
            self._unpacks += [run for run in self._packs if run.patch.array == target]

    def _folded(self, run: _Run, base: int, at: Point, shape: Shape) -> tuple[Tiles, Slots]:
        """Describe a block of each tile of a run, as an array with an axis for the tiles."""
        dtype, axis, array = self._stage.dtype, run.axis, self._arrays[run.patch.array]
        strides, start = _strides(shape, dtype.itemsize), tuple(map(add, run.patch.start, at))
        if run.tiles == 1:
            slots = Slots(base + run.slot, shape, strides, dtype)
            return Tiles(array, slices(start, shape)), slots

        def put(values: Shape, *new: int) -> Shape:
            return *values[:axis], *new, *values[axis + 1 :]

        length = run.shape[axis]
        index = slices(put(start, run.patch.start[axis]), put(shape, run.tiles * length))
        part = *[slice(None)] * (axis + 1), slice(at[axis], at[axis] + shape[axis])
        tiles = Tiles(array, index, put(shape, run.tiles, length), part * (shape[axis] < length))
        folded, strides = put(shape, run.tiles, shape[axis]), put(strides, run.step, strides[axis])
        return tiles, Slots(base + run.slot, folded, strides, dtype)

    def _combination(
        self, wanted: Incoming, terms: list[int | Patch], base: int, at: Point, shape: Shape
    ) -> Combine:
        dtype, reduction = self._stage.dtype, self._stage.reduction
        assert reduction is not None
        target, strides = self._region(wanted.target, shape, at), _strides(shape, dtype.itemsize)
        slots = [term for term in terms if isinstance(term, int)]
        steps = set(map(sub, slots[1:], slots))
        if len(slots) == len(terms) and len(steps) == 1:
            stack = Slots(base + slots[0], (len(slots), *shape), (*steps, *strides), dtype)
            return Combine(target, stack, reduction)
        apart: list[Region | Slots] = [
            Slots(base + t, shape, strides, dtype)
            if isinstance(t, int)
            else self._region(t, shape, at)
            for t in terms
        ]
        return Combine(target, apart, reduction)

    def _region(self, patch: int | Patch, shape: Shape, at: Point) -> Region:
        assert isinstance(patch, Patch)
        return region_at(patch, self._arrays, shape, at)


def _merged(tiles: list[_Run]) -> list[_Run]:
    """Join single tiles into as few runs as their order in the array allows."""
    runs: list[_Run] = []
    for tile in sorted(tiles):
        longer = _extended(runs[-1], tile) if runs else None
        if longer is None:
            runs.append(tile)
        else:
            runs[-1] = longer
    return runs


def _extended(run: _Run, tile: _Run) -> _Run | None:
    if (run.shape, run.patch.array) != (tile.shape, tile.patch.array):
        return None
    moved = [(k, d) for k, d in enumerate(map(sub, tile.patch.start, run.patch.start)) if d]
    if run.tiles == 1 and moved:
        run = run._replace(axis=moved[0][0], step=tile.slot - run.slot)
    is_next = moved and moved == [(run.axis, run.tiles * run.shape[run.axis])]
    if is_next and tile.slot == run.slot + run.tiles * run.step:
        return run._replace(tiles=run.tiles + 1)
    return None


def _clipped(at: Point, extent: Shape, shape: Shape) -> Shape:
    """Return the shape of what a tile has of a block."""
    return tuple(max(min(n, length - k), 0) for k, n, length in zip(at, extent, shape, strict=True))


def _strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))

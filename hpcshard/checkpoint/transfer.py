"""Moving arrays between their layouts and their blocks, batch by batch, in bounded memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from ..device.seam import Array
from ..execute.call import Call
from ..plan.schedule import Leg
from .blocks import Block, Wave, batches, offset_of
from .contents import BLOCK_BYTES, Entry, Keys
from .drivers import Driver
from .errors import Crew
from .outlet import LARGE, PAGE
from .progress import Progress
from .writing import Writer

_BUDGET = 32 << 20  # the rest of the default 64 MiB is for the blocks
_SLACK = (BLOCK_BYTES // LARGE + 1) * PAGE  # large blocks lie in their pages as in the file
_CHECK_EVERY = 16  # batches; between checks, a rank with a slow disk holds up no other
_AHEAD = 256  # rounds and rows of tables, which take memory

Waves = Iterable[tuple[Entry, Wave]]
_Together = list[tuple[Entry, Wave]]


def write_waves(writer: Writer, waves: Waves, arrays: Mapping[Keys, Array]) -> None:
    """Write this rank's blocks. Each batch moves while the last is written."""
    for number, batch in enumerate(_batches(writer.crew, waves, outward=True)):
        batch.move(arrays)
        if number % _CHECK_EVERY == _CHECK_EVERY - 1:
            writer.check()
        writer.write(batch.blocks)
        writer.progress.update(batch.nbytes)


def read_waves(
    crew: Crew,
    driver: Driver,
    waves: Waves,
    arrays: Mapping[Keys, Array],
    progress: Progress,
    *,
    verify: bool,
    careful: bool,
) -> None:
    """Fill this rank's arrays. If ``careful``, no damaged block ever reaches them."""
    for number, batch in enumerate(_batches(crew, waves, outward=False)):
        for entry, block, data in batch.blocks:
            if not crew.failure:
                with crew.attempt():
                    driver.read(entry, block, data, verify=verify)
        if careful or number % _CHECK_EVERY == _CHECK_EVERY - 1:
            crew.check()
        batch.move(arrays)
        progress.update(batch.nbytes)


class _Batch:
    """Waves that move together, and memory for this rank's blocks in them."""

    def __init__(self, waves: _Together, call: Call, memory: Array, outward: bool) -> None:
        self.nbytes = sum(wave.nbytes for _, wave in waves)
        self.blocks: list[tuple[Entry, Block, Array]] = []
        self._call, self._outward = call, outward
        self._parts: list[tuple[Keys, Array | None]] = []
        used = 0
        for entry, wave in waves:
            part = None
            if wave.mine is not None:
                raw, dtype = entry.raw_dtype, entry.dtype
                if outward and wave.block_bytes >= LARGE:
                    used += (offset_of(entry, wave.mine) - memory.ctypes.data - used) % PAGE
                if used + wave.block_bytes > len(memory):  # another program's very large chunks
                    memory, used = np.empty(max(wave.block_bytes, BLOCK_BYTES), np.uint8), 0
                data = np.ndarray(wave.mine.shape, raw, memory, used)
                used = -(-(used + data.nbytes) // 16) * 16
                self.blocks.append((entry, wave.mine, data))
                values = data if raw.kind == dtype.kind else data.view(dtype)
                part = (values.T if "fortran" in entry.node else values)[wave.mine.view]
            self._parts.append((entry.keys, part))

    def move(self, arrays: Mapping[Keys, Array]) -> None:
        operands: list[Array | None] = []
        for keys, part in self._parts:
            operands += [arrays.get(keys), part] if self._outward else [part, arrays.get(keys)]
        self._call.run(operands, None)


def _batches(crew: Crew, waves: Waves, *, outward: bool) -> Iterator[_Batch]:
    memories = itertools.cycle(np.empty((2, BLOCK_BYTES + _SLACK), np.uint8))
    for (together, call), memory in zip(_planned(crew, waves), memories, strict=False):
        yield _Batch(together, call, memory, outward)


def _planned(crew: Crew, waves: Waves) -> Iterator[tuple[_Together, Call]]:
    """Plan several batches in a row: between two blocks, in cold caches, it takes far longer."""
    ahead: list[tuple[_Together, Call]] = []
    count = 0
    for together in batches(waves):
        legs = [Leg(wave.route, (2 * k, 2 * k + 1)) for k, (_, wave) in enumerate(together)]
        call = Call({"operation": crew.operation}, crew.channel, legs, _BUDGET, checked=False)
        ahead.append((together, call))
        count += len(call.schedule.rounds) + len(legs) * crew.channel.size
        if count >= _AHEAD:
            yield from ahead
            ahead, count = [], 0
    yield from ahead

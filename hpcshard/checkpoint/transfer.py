"""Moving arrays between their layouts and their blocks, batch by batch, in bounded memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from ..device.seam import Array
from ..device.selection import worker_for
from ..execute.call import Call
from ..plan.schedule import Leg
from ..runtime.tasks import Task
from .blocks import Block, Wave, batches
from .contents import BLOCK_BYTES, Entry, Keys
from .drivers import Driver
from .errors import Crew
from .progress import Progress
from .writing import Writer

_BUDGET = 32 << 20  # the rest of the default 64 MiB is for the blocks
_CHECK_EVERY = 16  # batches; between checks, a rank with a slow disk holds up no other

Waves = Iterable[tuple[Entry, Wave]]


def write_waves(writer: Writer, waves: Waves, arrays: Mapping[Keys, Array]) -> None:
    """Write this rank's blocks."""
    crew = writer.crew

    def write(batch: _Batch) -> None:
        for entry, block, data in batch.blocks:
            writer.write(entry, block, data)
        writer.progress.update(batch.nbytes)

    # One batch travels while the last is written, so no rank waits for another's write.
    arrived = None
    for number, batch in enumerate(_batches(waves)):
        if number % _CHECK_EVERY == _CHECK_EVERY - 1:
            crew.check()
        task = batch.move(crew, arrays, outward=True)
        if arrived:
            write(arrived)
        task.wait()
        arrived = batch
    if arrived:
        write(arrived)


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
    for number, batch in enumerate(_batches(waves)):
        for entry, block, data in batch.blocks:
            if not crew.failure:
                with crew.attempt():
                    driver.read(entry, block, data, verify=verify)
        if careful or number % _CHECK_EVERY == _CHECK_EVERY - 1:
            crew.check()
        batch.move(crew, arrays, outward=False).wait()
        progress.update(batch.nbytes)


class _Batch:
    """Waves that move together, and memory for this rank's blocks in them."""

    def __init__(self, waves: list[tuple[Entry, Wave]], memory: Array) -> None:
        self.nbytes = sum(wave.nbytes for _, wave in waves)
        self.blocks: list[tuple[Entry, Block, Array]] = []
        self._waves = waves
        self._parts: list[Array | None] = []
        used = 0
        for entry, wave in waves:
            part = None
            if wave.mine is not None:
                raw, dtype = entry.raw_dtype, entry.dtype
                if used + wave.block_bytes > len(memory):  # another program's very large chunks
                    memory, used = np.empty(max(wave.block_bytes, BLOCK_BYTES), np.uint8), 0
                data = np.ndarray(wave.mine.shape, raw, memory, used)
                used += -(-data.nbytes // 16) * 16
                self.blocks.append((entry, wave.mine, data))
                values = data if raw.kind == dtype.kind else data.view(dtype)
                part = (values.T if "fortran" in entry.node else values)[wave.mine.view]
            self._parts.append(part)

    def move(self, crew: Crew, arrays: Mapping[Keys, Array], *, outward: bool) -> Task[None]:
        legs = []
        operands: list[Array | None] = []
        for (entry, wave), part in zip(self._waves, self._parts, strict=True):
            legs.append(Leg(wave.route, (len(operands), len(operands) + 1)))
            local = arrays.get(entry.keys)
            operands += [local, part] if outward else [part, local]
        facts = {"operation": crew.operation}
        call = Call(facts, crew.channel, legs, _BUDGET, checked=False)
        return crew.channel.start(call.name, call.steps(operands, None, worker_for(operands)))


def _batches(waves: Waves) -> Iterator[_Batch]:
    memories = itertools.cycle(np.empty((2, BLOCK_BYTES), np.uint8))
    return map(_Batch, batches(waves), memories)

"""Moving arrays between their layouts and a file, in bounded memory, with all ranks in step."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np

from ..device.seam import Array
from ..execute.call import Call
from ..plan.rounds.schedule import Leg
from ..storage.contents import BLOCK_BYTES, Keys
from ..storage.disk.block_file import LARGE, PAGE
from ..storage.files import CheckpointError
from ..storage.hdf5.native import NativeSink
from ..storage.progress import Advance, progress_bar
from ..storage.reader import Reader
from ..storage.sink import Blocks, CompressingSink, Sink
from .ranks import FileRanks
from .waves import Part, Waves, joined_waves

_BUDGET = 32 << 20  # the rest of the default 64 MiB is for the blocks
_SLACK = (BLOCK_BYTES // LARGE + 1) * PAGE  # large blocks lie in their pages as in the file
_CHECK_EVERY = 16  # shipments; between checks, a rank with a slow disk holds up no other
_AHEAD = 256  # rounds and rows of tables, which take memory

Portion = tuple[Sequence[Part], Mapping[Keys, Array]]
"""Parts of stored arrays, and this rank's share of each."""


class WriteOptions(NamedTuple):
    """The options of `save`, and what the leading rank does around the writing."""

    driver: str = "auto"
    progress: bool | None = None
    before: Callable[[], None] = lambda: None
    before_commit: Callable[[], None] = lambda: None
    after_commit: Callable[[], None] = lambda: None


def read_portion(
    ranks: FileRanks,
    reader: Reader,
    portion: Portion,
    advance: Advance = lambda nbytes: None,
    *,
    verify: bool = True,
    careful: bool = False,
) -> None:
    """Fill this rank's arrays. If ``careful``, no damaged block ever reaches them."""
    for number, (move, blocks) in enumerate(_shipments(ranks, reader, portion, advance), start=1):
        _each(ranks, functools.partial(reader.read, verify=verify), blocks)
        if careful or number % _CHECK_EVERY == 0:
            ranks.check()
        move()
    ranks.check()


def write_file(
    ranks: FileRanks, sink: Sink, portions: Iterable[Portion], options: WriteOptions
) -> None:
    """Write and commit the ranks' file. The portions together make up all its arrays."""
    notes = b""

    def create() -> str:
        options.before()
        return sink.create()

    try:
        with sink:
            created = ranks.from_leader(create)
            with ranks.attempt():
                sink.open(created)
            _write_blocks(ranks, sink, portions, options)
            with ranks.attempt():
                notes = sink.finish()
            notes = ranks.to_leader(notes)
            if ranks.leads:
                with ranks.attempt():
                    sink.seal(notes)
                    options.before_commit()
                    sink.commit()
                    options.after_commit()
    except CheckpointError:
        ranks.meet()  # a rank that raises may abort the job, before the leader has cleaned up
        raise
    ranks.check()


def _write_blocks(
    ranks: FileRanks, sink: Sink, portions: Iterable[Portion], options: WriteOptions
) -> None:
    """Write this rank's blocks. Each shipment moves while a thread writes the last."""
    total = sum(entry.nbytes for entry in sink.contents.arrays)
    pending: Future[None] | None = None
    threaded = options.driver != "mpio"  # h5py would hold the GIL
    bar = progress_bar(ranks.leads and options.progress, "saving", ranks.path, total)
    with bar as advance, contextlib.ExitStack() as stack:
        if options.driver == "mpio" and isinstance(sink, NativeSink):
            stack.enter_context(ranks.parallel_hdf5(sink.open_parallel))
        thread = stack.enter_context(ThreadPoolExecutor(1, "hpcshard write"))
        shipments = (s for portion in portions for s in _shipments(ranks, sink, portion, advance))
        for number, (move, blocks) in enumerate(shipments, start=1):
            move()
            if number % _CHECK_EVERY == 0:
                wait([pending] if pending else [])  # a failure must not arise during the check
                ranks.check()
            with ranks.attempt():
                blocks = [(e, block, sink.encode(e, block, data)) for e, block, data in blocks]
            if isinstance(sink, CompressingSink):
                wait([pending] if pending else [])
                _find_room(ranks, sink, blocks)
            earlier, pending = pending, None
            if threaded and any(data.nbytes >= LARGE for *_, data in blocks):
                try:
                    pending = thread.submit(_each, ranks, sink.write, blocks)
                except RuntimeError:  # at a limit of threads, or as Python exits
                    threaded = False
            if earlier:  # the next shipment takes its memory
                earlier.result()
            if not pending:
                _each(ranks, sink.write, blocks)


def _find_room(ranks: FileRanks, sink: CompressingSink, blocks: Blocks) -> None:
    """Have the leader place all ranks' encoded blocks."""
    claims = ranks.to_leader(sink.claim(blocks))
    sink.accept(ranks.from_leader(lambda: sink.allot(claims)))


def _each(ranks: FileRanks, access: Callable[..., None], blocks: Blocks) -> None:
    """Read or write blocks, unless this rank has failed before."""
    if not ranks.failure:
        with ranks.attempt():
            for entry, block, data in blocks:
                access(entry, block, data)


def _shipments(
    ranks: FileRanks, file: Reader | Sink, portion: Portion, advance: Advance
) -> Iterator[tuple[Callable[[], object], Blocks]]:
    """Yield the move of each set of joined waves, and this rank's blocks, in alternate memories."""
    (parts, arrays), outward = portion, isinstance(file, Sink)
    memories = itertools.cycle(np.empty((2, BLOCK_BYTES + _SLACK), np.uint8))
    for waves, call in _planned(ranks, joined_waves(parts, outward=outward)):
        memory, used = next(memories), 0
        blocks: Blocks = []
        operands: list[Array | None] = []
        for entry, wave in waves:
            values = None
            if block := wave.mine:
                location = file.locations[entry.path]
                nbytes = math.prod(block.shape) * entry.dtype.itemsize
                if outward and nbytes >= LARGE and location.offset is not None:
                    used += (location.offset_of(entry, block) - memory.ctypes.data - used) % PAGE
                if used + nbytes > len(memory):  # another program's very large chunks
                    memory, used = np.empty(max(nbytes, BLOCK_BYTES), np.uint8), 0
                data = memory[used : used + nbytes]
                used = -(-(used + nbytes) // 16) * 16
                blocks.append((entry, block, data))
                values = location.values(entry, block, data)[wave.selected]
            local = arrays.get(entry.keys)
            operands += [local, values] if outward else [values, local]
        yield functools.partial(call.run, operands, None), blocks
        operands.clear()  # the next portion may need their memory
        advance(sum(wave.nbytes for _, wave in waves))


def _planned(ranks: FileRanks, joined: Iterable[Waves]) -> Iterator[tuple[Waves, Call]]:
    """Plan several shipments in a row: between two blocks, in cold caches, it takes far longer."""
    ahead: list[tuple[Waves, Call]] = []
    count = 0
    for waves in joined:
        legs = [Leg(wave.route, (2 * k, 2 * k + 1)) for k, (_, wave) in enumerate(waves)]
        call = Call({"operation": ranks.operation}, ranks.channel, legs, _BUDGET, checked=False)
        ahead.append((waves, call))
        count += len(call.schedule.rounds) + len(legs) * ranks.channel.size
        if count >= _AHEAD:
            yield from ahead
            ahead, count = [], 0
    yield from ahead

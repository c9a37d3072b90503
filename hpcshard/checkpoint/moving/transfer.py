"""Moving arrays between their layouts and a file, in bounded memory, with all ranks in step."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ...device.base import Array
from ...engine.operation import Callers, prepare_on_all_ranks
from ...runtime.agreement import RankError
from ...storage.contents import BLOCK_BYTES, Keys
from ...storage.disk.block_file import LARGE, PAGE, block_memories
from ...storage.files import CheckpointError
from ...storage.hdf5.native import NativeSink
from ...storage.progress import Advance, progress_bar
from ...storage.reader import Reader
from ...storage.sink import Blocks, CompressingSink, Sink
from .batches import plan_reading, plan_writing
from .block_moves import Part
from .ranks import FileRanks
from .write_queue import WriteQueue

_SLACK = (BLOCK_BYTES // LARGE + 1) * PAGE  # large blocks lie in their pages as in the file
_MEMORIES = 4  # of a save; the disk works through them while the next batches are planned
_CHECK_EVERY = 16  # batches; between checks, a rank with a slow disk holds up no other

Selected = tuple[Sequence[Part], Mapping[Keys, Array]]
"""Parts of stored arrays, and this rank's share of each."""


class WriteOptions(NamedTuple):
    """The options of `save`, and what the leading rank does around the writing."""

    driver: str = "auto"
    progress: bool | None = None
    before: Callable[[], None] = lambda: None
    before_commit: Callable[[], None] = lambda: None
    after_commit: Callable[[], None] = lambda: None


class Verifier(Protocol):
    """A check of the data, which all ranks work on while they wait for the disk."""

    def advance(self, fraction: float) -> None:
        """Keep up with the writing, of which this fraction is done."""

    def check(self) -> None:
        """Finish, and raise a RankError on all ranks if the file is not to be committed."""


def read_selected(
    ranks: FileRanks,
    reader: Reader,
    selected: Selected,
    advance: Advance = lambda nbytes: None,
    *,
    verify: bool = True,
    careful: bool = False,
) -> None:
    """Fill this rank's arrays. If ``careful``, no damaged block ever reaches them."""
    batches = _batches(ranks, reader, selected, advance) if selected[0] else ()
    for number, (exchange, blocks) in enumerate(batches, start=1):
        with ranks.collective_errors():
            for entry, block, data in () if ranks.failure else blocks:
                reader.read(entry, block, data, verify=verify)
        if careful or number % _CHECK_EVERY == 0:
            ranks.check()
        exchange()
    ranks.check()


def write_file(
    ranks: FileRanks,
    sink: Sink,
    selections: Iterable[Selected],
    options: WriteOptions,
    verifier: Verifier | None = None,
) -> None:
    """Write and commit the ranks' file. The selections together make up all its arrays."""
    notes = b""

    def create() -> str:
        options.before()
        return sink.create()

    try:
        with sink:
            created = ranks.from_leader(create)
            with ranks.collective_errors():
                sink.open(created)
            _write_blocks(ranks, sink, selections, options, verifier)
            if verifier is not None:
                verifier.check()
            with ranks.collective_errors():
                notes = sink.finish()
            notes = ranks.to_leader(notes)
            if ranks.leads:
                with ranks.collective_errors():
                    sink.seal(notes)
                    options.before_commit()
                    sink.commit()
                    options.after_commit()
    except (CheckpointError, RankError):
        ranks.meet()  # a rank that raises may abort the job, before the leader has cleaned up
        raise
    ranks.check()


def _write_blocks(
    ranks: FileRanks,
    sink: Sink,
    selections: Iterable[Selected],
    options: WriteOptions,
    verifier: Verifier | None,
) -> None:
    """Write this rank's blocks. Each batch moves while a thread writes those before it."""
    total = sum(entry.nbytes for entry in sink.contents.arrays if entry.path not in sink.links)
    bar = progress_bar(ranks.leads and options.progress, "saving", ranks.path, total)
    done = 0

    def advance(nbytes: int) -> None:
        nonlocal done
        done += nbytes
        advance_bar(nbytes)
        if verifier is not None:
            verifier.advance(done / max(total, 1))

    with bar as advance_bar, contextlib.ExitStack() as stack:
        if options.driver == "mpio" and isinstance(sink, NativeSink):
            stack.enter_context(ranks.parallel_hdf5(sink.open_parallel))
        # Under mpio, h5py would hold the GIL.
        queue = stack.enter_context(WriteQueue(ranks, sink, threaded=options.driver != "mpio"))
        batches = (s for selected in selections for s in _batches(ranks, sink, selected, advance))
        for number, (exchange, blocks) in enumerate(batches, start=1):
            exchange()
            if number % _CHECK_EVERY == 0:
                ranks.check()
            with ranks.collective_errors():
                blocks = [(e, block, sink.encode(e, block, data)) for e, block, data in blocks]
            if isinstance(sink, CompressingSink):
                _find_room(ranks, sink, blocks)
            queue.put(blocks)
            queue.shorten(_MEMORIES - 1)  # the next batch takes the oldest one's memory
        queue.shorten(0)


def _find_room(ranks: FileRanks, sink: CompressingSink, blocks: Blocks) -> None:
    """Have the leader place all ranks' encoded blocks."""
    claims = ranks.to_leader(sink.claim(blocks))
    sink.accept(ranks.from_leader(lambda: sink.allot(claims)))


def _batches(
    ranks: FileRanks, file: Reader | Sink, selected: Selected, advance: Advance
) -> Iterator[tuple[Callable[[], object], Blocks]]:
    """Yield the call of each batch, and this rank's blocks, whose memory recurs."""
    (parts, arrays), outward = selected, isinstance(file, Sink)
    size = BLOCK_BYTES + _SLACK

    def allocate() -> tuple[Array, dict[str, str]]:
        return block_memories(_MEMORIES, size) if outward else np.empty((1, size), np.uint8), {}

    callers = Callers(ranks.group, always_checked=True)
    memories = itertools.cycle(prepare_on_all_ranks(ranks.operation, callers, allocate))
    plan = plan_writing(ranks, parts, _MEMORIES - 1) if outward else plan_reading(ranks, parts)
    for moves, call in plan:
        memory, used = next(memories), 0
        blocks: Blocks = []
        operands: list[Array | None] = []
        for entry, move in moves:
            values = None
            if block := move.mine:
                location = file.locations[entry.path]
                nbytes = math.prod(block.shape) * entry.dtype.itemsize
                if outward and nbytes >= LARGE and location.offset is not None:
                    used += (location.offset_of(entry, block) - memory.ctypes.data - used) % PAGE
                if used + nbytes > len(memory):  # another program's very large chunks
                    memory, used = np.empty(max(nbytes, BLOCK_BYTES), np.uint8), 0
                data = memory[used : used + nbytes]
                used = -(-(used + nbytes) // 16) * 16
                blocks.append((entry, block, data))
                values = location.values(entry, block, data)[move.selected]
            local = arrays.get(entry.keys)
            if move.slab and local is not None:
                local = local[move.slab]
            operands += [local, values] if outward else [values, local]
        yield functools.partial(call.run, operands, None), blocks
        operands.clear()  # the next arrays may need their memory
        advance(sum(move.nbytes for _, move in moves))

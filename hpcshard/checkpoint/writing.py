"""Writing one file with many ranks: lay it out, fill in the blocks, commit."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from . import native, safetensors
from .blocks import Block, block_count
from .contents import Contents, Entry
from .drivers import Driver, as_bytes, checksum, parallel_driver
from .errors import CheckpointError, Crew
from .files import Draft
from .outlet import LARGE
from .progress import Progress


class Hooks(NamedTuple):
    """What the leading rank does around the writing of a file."""

    before: Callable[[], None] = lambda: None
    after_commit: Callable[[], None] = lambda: None


class Writer:
    """One rank's part in writing the blocks of a file."""

    def __init__(self, crew: Crew, driver: Driver, contents: Contents, progress: Progress) -> None:
        self.crew, self.progress, self._driver = crew, progress, driver
        firsts = [0, *itertools.accumulate(map(block_count, contents.arrays))]
        self._first = {
            entry.keys: first for entry, first in zip(contents.arrays, firsts, strict=False)
        }
        self._count = firsts[-1]
        self._checksums: list[tuple[int, int]] = []
        # The caller goes on while a thread waits for the disk; but h5py would hold the GIL.
        self._thread = None if driver.parallel else ThreadPoolExecutor(1, "hpcshard write")
        self._pending: Future[None] | None = None

    def write(self, blocks: Sequence[tuple[Entry, Block, np.ndarray]]) -> None:
        """Start writing blocks, whose data must stay as they are until the next call returns.

        A failure is raised at the crew's next check, and this rank writes nothing more.
        """
        for entry, block, data in blocks:
            self._checksums.append((self._first[entry.keys] + block.number, checksum(data)))
        earlier = self._pending
        if self._thread and any(data.nbytes >= LARGE for *_, data in blocks):
            try:
                self._pending = self._thread.submit(self._write, blocks)
            except RuntimeError:  # at a limit of threads, or as Python exits
                self.close()
            else:
                if earlier:
                    earlier.result()
                return
        self.settle()
        self._write(blocks)

    def settle(self) -> None:
        """Wait for the writes that have been started."""
        if self._pending:
            self._pending.result()

    def close(self) -> None:
        """Wait for the writes that have been started, and end their thread."""
        if self._thread:
            self._thread.shutdown()
            self._thread = None

    def check(self) -> None:
        """Raise on all ranks if a write has failed on any."""
        self.settle()
        self.crew.check()

    def _write(self, blocks: Sequence[tuple[Entry, Block, np.ndarray]]) -> None:
        if not self.crew.failure:
            with self.crew.attempt():
                for entry, block, data in blocks:
                    self._driver.write(entry, block, data)

    def all_checksums(self) -> np.ndarray:
        """Collect every rank's checksums, in the order of the blocks."""
        checksums = np.zeros(self._count, "<u8")
        for text in self.crew.confer({"checksums": json.dumps(self._checksums)})["checksums"]:
            for index, value in json.loads(text):
                checksums[index] = value
        return checksums


def is_safetensors(path: str) -> bool:
    """Tell which format a name asks for."""
    return path.lower().endswith(".safetensors")


def write_file(
    crew: Crew,
    contents: Contents,
    fill: Callable[[Writer], None],
    *,
    parallel: bool = False,
    progress: bool | None = None,
    hooks: Hooks | None = None,
) -> None:
    """Write the crew's file; ``fill`` has each block written by one rank."""
    hooks, lay_out = hooks or Hooks(), native.lay_out
    if is_safetensors(crew.path):
        safetensors.check(contents)
        lay_out = safetensors.lay_out
    with contextlib.ExitStack() as cleanup:
        cleanup.push(lambda kind, *_: _wait_for_clean_up(crew, kind))
        news = ""
        if crew.leads:
            with crew.attempt():
                hooks.before()
                skeleton = lay_out(contents)
                draft = cleanup.enter_context(contextlib.closing(Draft(crew.path)))
                draft.start(skeleton)
                news = json.dumps([draft.path, skeleton.offsets])
        temporary, offsets = json.loads(crew.announce(news))
        for entry, offset in zip(contents.arrays, offsets, strict=True):
            entry.node["offset"] = offset

        total = sum(entry.nbytes for entry in contents.arrays)
        driver = parallel_driver(crew, temporary, "r+") if parallel else Driver(temporary)
        writer = Writer(
            crew, driver, contents, Progress(crew.leads and progress, "saving", crew.path, total)
        )
        try:
            fill(writer)
            writer.settle()
            with crew.attempt():
                driver.sync()
        finally:
            writer.close()
            driver.finish(crew)
            writer.progress.close()

        checksums = writer.all_checksums()
        if crew.leads:
            with crew.attempt():
                if skeleton.checksums is not None:
                    draft.write(as_bytes(checksums), skeleton.checksums)
                draft.commit()
                hooks.after_commit()
    crew.check()


def _wait_for_clean_up(crew: Crew, raised: type[BaseException] | None) -> None:
    """Hold back a failure until the leader has removed the draft, as it may well abort the job."""
    if raised is CheckpointError:
        crew.alike("")

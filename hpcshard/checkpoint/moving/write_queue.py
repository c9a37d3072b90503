"""Writing encoded blocks on a thread, in order, while the caller gets the next ones."""

import contextlib
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from ...storage.disk.block_file import LARGE
from ...storage.sink import Blocks, Sink
from .ranks import FileRanks


class WriteQueue(contextlib.ExitStack):
    """A rank's writes. A failure is noted on the caller's thread, so never during a check."""

    def __init__(self, ranks: FileRanks, sink: Sink, *, threaded: bool) -> None:
        super().__init__()
        self._ranks, self._sink, self._threaded = ranks, sink, threaded
        self._thread = self.enter_context(ThreadPoolExecutor(1, "hpcshard write"))
        self._pending: deque[Future[None]] = deque()

    def put(self, blocks: Blocks) -> None:
        """Write some blocks, now or later, unless this rank has failed."""
        if self._ranks.failure:
            return
        if self._threaded and (self._pending or any(data.nbytes >= LARGE for *_, data in blocks)):
            try:
                self._pending.append(self._thread.submit(self._write, blocks))
                return
            except RuntimeError:  # at a limit of threads, or as Python exits
                self._threaded = False
        self.shorten(0)
        with self._ranks.collective_errors():
            self._write(blocks)

    def shorten(self, length: int) -> None:
        """Wait until no more than the last ``length`` calls of `put` are unfinished."""
        while self._pending and (len(self._pending) > length or self._pending[0].done()):
            with self._ranks.collective_errors():
                self._pending.popleft().result()

    def _write(self, blocks: Blocks) -> None:
        for entry, block, data in blocks:
            self._sink.write(entry, block, data)

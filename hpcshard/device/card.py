"""This rank's card, and the one guard through which all work reaches it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import cupy

from ..layout import pytorch
from ..runtime.process.abort import abort_if_others_wait

_NOT_READY = 600  # cudaErrorNotReady


class Streams(NamedTuple):
    """Where some work is queued."""

    own: Any
    """The CuPy stream that runs it."""
    torchs: int | None = None
    """The handle of another stream, torch's, that it is ordered with."""


class Card:
    """One GPU. Making it raises a RuntimeError if it cannot run hpcshard's kernels."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.capability = int(cupy.cuda.Device(index).compute_capability)
        """90 stands for compute capability 9.0."""
        self._check_compiler()
        self._make_current()
        self.task_stream = cupy.cuda.Stream(non_blocking=True)
        """Where tasks do their work, so that it does not queue behind the user's later kernels."""

    def prepare_thread(self) -> None:
        """Make it the GPU of a thread that has used none yet, and would else be on GPU 0."""
        if not cupy.cuda.driver.ctxGetCurrent():
            self._make_current()

    def users_streams(self) -> Streams:
        """Return this thread's current stream, with torch's if that is another."""
        own, torchs = cupy.cuda.get_current_stream(self.index), pytorch.cuda_stream(self.index)
        return Streams(own, None if torchs == own.ptr else torchs)

    @contextlib.contextmanager
    def current(self, streams: Streams | None = None) -> Iterator[None]:
        """Make the card current for a block, whose work goes to ``streams``; by default the user's.

        That work follows all that torch's stream has been given, and torch's later work follows it.
        """
        self.prepare_thread()
        own, torchs = streams or self.users_streams()
        try:
            with cupy.cuda.Device(self.index):
                previous = cupy.cuda.get_current_stream()
                own.use()  # leaving "with stream" would undo the user's own use()
                try:
                    _order(torchs, own.ptr)
                    yield
                finally:
                    if own is not previous:
                        previous.use()
                    _order(own.ptr, torchs)
        except RuntimeError:  # as all of CUDA's are; only one that lasts means a failed card
            self._is_done(cupy.cuda.runtime.streamQuery(self.task_stream.ptr))
            raise

    def has_passed(self, event: Any) -> bool:
        """Tell whether an event is over. CuPy's ``Event.done`` takes an error for "not yet"."""
        return self._is_done(cupy.cuda.runtime.eventQuery(event.ptr))

    def _is_done(self, status: int) -> bool:
        """Read the answer to a query. After an error the card can do nothing more for the job."""
        if status not in (0, _NOT_READY):
            error = cupy.cuda.runtime.CUDARuntimeError(status)
            abort_if_others_wait(f"GPU {self.index} has failed", error)
            raise error
        return not status

    def _make_current(self) -> None:
        cupy.cuda.Device(self.index).use()
        cupy.cuda.runtime.free(0)  # creates the context, which some transports look for in MPI_Init

    def _check_compiler(self) -> None:
        oldest = min(cupy.cuda.nvrtc.getSupportedArchs())
        if self.capability < oldest:
            raise RuntimeError(
                f"it has compute capability {self.capability / 10}, but the NVRTC of CUDA "
                f"{cupy.cuda.nvrtc.getVersion()[0]} compiles only for {oldest / 10} and later"
            )


def _order(first: int | None, then: int | None) -> None:
    """Make a stream wait for what another has been given so far, if there are two."""
    if first is not None and then is not None:
        event = cupy.cuda.Event(disable_timing=True)
        cupy.cuda.runtime.eventRecord(event.ptr, first)
        cupy.cuda.runtime.streamWaitEvent(then, event.ptr)

"""Saves that go on in a thread, and so commit whether or not the caller ever waits."""

from __future__ import annotations

import threading
from collections.abc import Callable

from ..runtime.channel import Channel, channel_among
from ..runtime.shutdown import background, uncollected
from ..runtime.tasks import Engine, Task, foreground
from ..runtime.watch import Line

_latest: dict[Line, BackgroundTask] = {}


class BackgroundTask(Task[None]):
    """Work among the ranks of ``channel``, on a channel of its own, after earlier such work."""

    def __init__(self, channel: Channel, work: Callable[[Channel], None]) -> None:
        super().__init__()
        self._earlier = _latest.get(channel.line[:3])
        self._engine = Engine(background=True)
        own = channel_among(channel.members, self._engine)
        self._thread = threading.Thread(target=self._run, args=(work, own), name="hpcshard save")
        _latest[channel.line[:3]] = self
        background[self] = own.line
        self._thread.start()

    def wait(self) -> None:
        self.join()
        uncollected.pop(self, None)
        super().wait()

    def is_completed(self) -> bool:
        foreground.advance()
        return not self._thread.is_alive()

    def join(self) -> None:
        """Wait without raising."""
        while not self.is_completed():
            self._thread.join(1e-4 if foreground.queues else 0.1)

    def _run(self, work: Callable[[Channel], None], channel: Channel) -> None:
        try:
            if self._earlier is not None:
                self._earlier._thread.join()
                self._earlier = None
            work(channel)
        except Exception as error:
            self._error = error
            uncollected[self] = f"an asynchronous save failed, and was never waited for: {error}"
        finally:
            del background[self]


def finish_background_work() -> None:
    """Wait for this rank's asynchronous saves, so that files are seen in the order of the calls."""
    for task in list(_latest.values()):
        task.join()

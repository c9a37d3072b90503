"""Saves that go on in a thread, and so commit whether or not the caller ever waits."""

from __future__ import annotations

import threading
from collections.abc import Callable

from ..runtime.channel import Channel, channel_among
from ..runtime.job import Job, current_job
from ..runtime.tasks import Engine, Task


class BackgroundTask(Task[None]):
    """Work among the ranks of ``channel``, on a channel of its own, after earlier such work."""

    def __init__(self, channel: Channel, work: Callable[[Channel], None]) -> None:
        super().__init__()
        job = self._job = current_job()
        self._earlier = job.last_saves.get(channel.line[:3])
        self._engine = Engine(job.watch, background=True)
        own = channel_among(channel.members, self._engine)
        self._thread = threading.Thread(target=self._run, args=(work, own), name="hpcshard save")
        job.last_saves[channel.line[:3]] = self
        job.saves[self] = own.line
        self._thread.start()

    def wait(self) -> None:
        self.join()
        self._job.failed_saves.pop(self, None)
        super().wait()

    def is_completed(self) -> bool:
        self._job.engine.advance()
        return not self._thread.is_alive()

    def join(self) -> None:
        """Wait without raising."""
        while not self.is_completed():
            self._thread.join(1e-4 if self._job.engine.queues else 0.1)

    def _run(self, work: Callable[[Channel], None], channel: Channel) -> None:
        try:
            if self._earlier is not None:
                self._earlier._thread.join()
                self._earlier = None
            work(channel)
        except Exception as error:
            self._error = error
            self._job.failed_saves[self] = (
                f"an asynchronous save failed, and was never waited for: {error}"
            )
        finally:
            del self._job.saves[self]


def finish_background_work() -> None:
    """Wait for this rank's asynchronous saves, so that files are seen in the order of the calls."""
    for task in list(Job.current.last_saves.values()) if Job.current else ():
        task.join()

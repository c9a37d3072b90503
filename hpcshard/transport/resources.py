"""What the transports keep for as long as the job runs."""

from __future__ import annotations

from ..runtime.job import Job
from .outboxes import Outboxes, open_outboxes


class Transports:
    """This rank's shared memory. Making it is collective over the job."""

    def __init__(self, job: Job) -> None:
        self.outboxes: Outboxes | None = open_outboxes(job)
        job.at_stop.callback(self._close)

    def _close(self) -> None:
        outboxes, self.outboxes = self.outboxes, None
        if outboxes is not None:
            outboxes.close()

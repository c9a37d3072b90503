"""What the transports keep for as long as the job runs."""

import os
import sys

import numpy as np

from ..plan.steps import SHARED
from ..runtime.job import Job
from ..runtime.process import environment
from ..runtime.ranks import name_ranks, to_runs
from .choice import AUTO, PREFERENCES
from .gpu_outboxes import GpuOutboxes
from .shared_host import HostOutboxes, open_outboxes

_LARGEST_OUTBOX_MIB = 1 << 20


class Transports:
    """The job's preference, and this rank's outboxes. Making it is collective over the job."""

    def __init__(self, job: Job) -> None:
        problem, wish, sharing, outbox_bytes = "", 0, True, None
        try:
            wish, outbox_bytes = PREFERENCES.index(_preference()), _outbox_bytes()
            sharing = environment.flag("HPCSHARD_SHARED_MEMORY") is not False
        except ValueError as error:
            problem = str(error)
        problems, wishes, sharers = job.gather(bool(problem), wish, sharing).T
        if problems.any():
            raise ValueError(job.groups.bcast(problem, int(problems.argmax())))
        if (wishes != wish).any():
            settings = [
                f"{PREFERENCES[k]} on {name_ranks(to_runs(np.flatnonzero(wishes == k).tolist()))}"
                for k in np.unique(wishes)
            ]
            raise ValueError(f"HPCSHARD_TRANSPORT has to be one for all, not {', '.join(settings)}")
        self.preference = PREFERENCES[wish]
        # Open MPI tunes only its blocking collectives, whereas MPICH's Allgatherv takes three
        # times as long as its Iallgatherv.
        self.blocking_is_faster = job.mpi.get_vendor()[0] == "Open MPI"
        self.host_outboxes: HostOutboxes | None = None
        self.gpu_outboxes: GpuOutboxes | None = None
        if sharers.all() and self.preference in (AUTO, SHARED):
            job.links.with_boards = sys.platform == "linux"
            self.host_outboxes = open_outboxes(job, insisting=self.preference == SHARED)
            self.gpu_outboxes = GpuOutboxes(job, outbox_bytes) if job.devices.any_gpu else None
        job.at_stop.callback(self._close)

    def _close(self) -> None:
        opened = self.host_outboxes, self.gpu_outboxes
        self.host_outboxes = self.gpu_outboxes = None
        for outboxes in opened:
            if outboxes is not None:
                outboxes.close()


def _preference() -> str:
    text = os.environ.get("HPCSHARD_TRANSPORT", "")
    name = text.strip().lower() or AUTO
    if name not in PREFERENCES:
        raise ValueError(
            f"HPCSHARD_TRANSPORT must be one of {', '.join(PREFERENCES)}, not {text!r}"
        )
    return name


def _outbox_bytes() -> int | None:
    text = os.environ.get("HPCSHARD_GPU_OUTBOX_MIB", "").strip()
    if text and not (text.isdecimal() and len(text) < 8 and 0 < int(text) <= _LARGEST_OUTBOX_MIB):
        raise ValueError(
            f"HPCSHARD_GPU_OUTBOX_MIB must be a whole number from 1 to {_LARGEST_OUTBOX_MIB}, "
            f"not {text!r}; HPCSHARD_SHARED_MEMORY=0 does without outboxes"
        )
    return int(text) << 20 if text else None

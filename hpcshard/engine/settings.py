"""What the ranks agree on about transports when the job starts."""

from __future__ import annotations

import os

import numpy as np
from numpy.typing import NDArray

from ..plan.rounds import SHARED
from ..runtime.compiled import CORE
from ..runtime.job import Job, current_job
from ..runtime.process import environment
from ..runtime.ranks import name_ranks, to_runs
from .choice import AUTO, PREFERENCES
from .ipc_buffers import IpcBuffers

_LARGEST_IPC_MIB = 1 << 20


class Settings:
    """Making them is collective over the job, and raises on all ranks or on none."""

    current: Settings | None = None
    """Those of the running job."""

    def __init__(self, job: Job, any_gpu: bool) -> None:
        problem, wish, sharing, wants_core, ipc_bytes = "", 0, True, True, None
        try:
            wish, ipc_bytes = PREFERENCES.index(_preference()), _ipc_bytes()
            sharing = environment.flag("HPCSHARD_SHARED_MEMORY") is not False
            wants_core = environment.flag("HPCSHARD_CORE") is not False
        except ValueError as error:
            problem = str(error)
        has_core = wants_core and CORE.module is not None
        problems, wishes, sharers, cores = job.gather(bool(problem), wish, sharing, has_core).T
        if problems.any():
            raise ValueError(job.comm.bcast(problem, int(problems.argmax())))
        if (wishes != wish).any():
            settings = [f"{PREFERENCES[k]} on {_named(wishes == k)}" for k in np.unique(wishes)]
            raise ValueError(f"HPCSHARD_TRANSPORT has to be one for all, not {', '.join(settings)}")
        if not cores.all():
            why = job.comm.bcast(
                CORE.missing if wants_core else "HPCSHARD_CORE=0", int(cores.argmin())
            )
            CORE.turn_off(f"on {_named(cores == 0)}: {why}" if cores.any() else why)
        self.preference = PREFERENCES[wish]
        # Open MPI tunes only its blocking collectives, whereas MPICH's Allgatherv takes three
        # times as long as its Iallgatherv.
        self.blocking_is_faster = job.mpi.get_vendor()[0] == "Open MPI"
        self.ipc_buffers: IpcBuffers | None = None
        if sharers.all() and self.preference in (AUTO, SHARED):
            job.openings.with_segments = CORE.module is not None
            self.ipc_buffers = IpcBuffers(job, ipc_bytes) if any_gpu else None
        job.at_stop.callback(self._close)

    def _close(self) -> None:
        buffers, self.ipc_buffers = self.ipc_buffers, None
        if buffers is not None:
            buffers.close()


def current_settings() -> Settings:
    """Return the job's settings, and start the job if need be."""
    current_job()
    assert Settings.current is not None
    return Settings.current


def _named(chosen: NDArray[np.bool_]) -> str:
    return name_ranks(to_runs(np.flatnonzero(chosen).tolist()))


def _preference() -> str:
    text = os.environ.get("HPCSHARD_TRANSPORT", "")
    name = text.strip().lower() or AUTO
    if name not in PREFERENCES:
        raise ValueError(
            f"HPCSHARD_TRANSPORT must be one of {', '.join(PREFERENCES)}, not {text!r}"
        )
    return name


def _ipc_bytes() -> int | None:
    text = os.environ.get("HPCSHARD_GPU_OUTBOX_MIB", "").strip()
    if text and not (text.isdecimal() and len(text) < 8 and 0 < int(text) <= _LARGEST_IPC_MIB):
        raise ValueError(
            f"HPCSHARD_GPU_OUTBOX_MIB must be a whole number from 1 to {_LARGEST_IPC_MIB}, "
            f"not {text!r}; HPCSHARD_SHARED_MEMORY=0 does without CUDA IPC"
        )
    return int(text) << 20 if text else None

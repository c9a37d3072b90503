"""Knowing when it is time to save or to stop. Time in which the job is suspended does not count."""

from __future__ import annotations

import functools
import math
import os
import re
import resource
import subprocess
import sys
import threading
import time
from datetime import timedelta
from numbers import Real
from typing import Any

from ..runtime.process.environment import slurm_job

_SLACK = 30.0  # seconds for what has not been measured; at most a twentieth of the limit
_TICK = 0.2  # seconds
_SHORTEST_STOP = 1.0  # seconds; a busy machine can delay a tick by less


class Deadline:
    """Says when there may not be time for another step and a save, by the longest so far.

    Args:
        seconds: The time that is left, or None for SLURM's limit.
        keeps_time: Whether `now` is needed even without a limit. Its clock takes a thread.
    """

    def __init__(self, seconds: float | None, *, keeps_time: bool) -> None:
        is_slurms = seconds is None
        seconds = slurm_seconds_left() if seconds is None else seconds
        self._asks_slurm = is_slurms and seconds < math.inf
        self._clock = _clock() if keeps_time or seconds < math.inf else None
        self._end = self.now() + seconds
        self._slack = min(_SLACK, max(seconds, 0) / 20)
        self._asked: dict[str, float] = {}
        self._stopped = self._clock.stopped if self._clock else 0.0
        self._longest_step = 0.0
        self._longest_save = 0.0

    def now(self) -> float:
        """Read the clock by which steps and saves are timed."""
        return self._clock.now() if self._clock else 0.0

    def note_save(self, seconds: float) -> None:
        """Allow for a save that took so long."""
        self._longest_save = max(self._longest_save, seconds)

    def is_near(self, caller: str) -> bool:
        """Tell whether to stop. A step is the time between two questions of the same caller."""
        if self._clock is None:
            return False
        now = self.now()
        self._longest_step = max(self._longest_step, now - self._asked.get(caller, now))
        self._asked[caller] = now
        needed = 2 * (self._longest_step + self._longest_save) + self._slack
        # SLURM moves the end when it suspends a job, but not after a plain SIGSTOP, and never
        # in SLURM_JOB_END_TIME.
        if self._asks_slurm and (self._end - now < needed or self._clock.stopped > self._stopped):
            self._stopped = self._clock.stopped
            if (left := _ask_squeue()) is not None:
                self._end = now + left
            self._asks_slurm = self._end - now >= needed
        return self._end - now < needed


class _Clock:
    """Leaves out the times in which the process was stopped, which a thread sees as late ticks."""

    def __init__(self) -> None:
        self.stopped, self._ticked = 0.0, time.monotonic()
        self._thread = threading.Thread(target=self._tick, name="hpcshard clock", daemon=True)
        self._thread.start()

    def now(self) -> float:
        while (now := time.monotonic()) > self._ticked + _SHORTEST_STOP and self._thread.is_alive():
            time.sleep(1e-3)  # until the thread has accounted for the gap
        return now - self.stopped

    def _tick(self) -> None:
        while True:
            switches = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
            time.sleep(_TICK)
            now = time.monotonic()
            # A tick is also late while another thread holds the GIL. But then this one wakes up
            # in every switch interval to ask for it, or less often on a busy machine.
            switches = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - switches
            running = max(_TICK, switches * 4 * sys.getswitchinterval())
            if (gap := now - self._ticked - running) > _SHORTEST_STOP:
                self.stopped += gap
            self._ticked = now


_clock = functools.cache(_Clock)


def as_seconds(value: Any, what: str) -> float:
    """Accept a length of time."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not float(seconds) >= 0:
        raise ValueError(f"{what} is a number of seconds or a timedelta, but it is {value!r}")
    return float(seconds)


def slurm_seconds_left() -> float:
    """Return the time that SLURM leaves this job; infinity if it does not say."""
    if (end := os.environ.get("SLURM_JOB_END_TIME", "")).isdecimal():  # since SLURM 23.02
        return int(end) - time.time()
    return math.inf if (left := _ask_squeue()) is None else left


def _ask_squeue() -> float | None:
    if job := slurm_job():
        try:
            command = ["squeue", "--noheader", "--jobs", job, "--format", "%L"]
            answer = subprocess.run(command, capture_output=True, text=True, timeout=10).stdout
        except (OSError, subprocess.TimeoutExpired):
            answer = ""
        if found := re.match(r"\s*(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", answer):
            days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
            return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    return None

"""Knowing when a job's time is nearly up."""

from __future__ import annotations

import os
import re
import subprocess
import time

from ..runtime.process.environment import slurm_job

_SLACK = 30.0  # seconds for what has not been measured; at most a twentieth of the limit


class Deadline:
    """Says when there may not be time for another step and a save, by the longest so far."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds
        self._slack = min(_SLACK, seconds / 20)
        self._asked: float | None = None
        self._longest_step = 0.0
        self._longest_save = 0.0

    def note_save(self, seconds: float) -> None:
        """Allow for a save that took so long."""
        self._longest_save = max(self._longest_save, seconds)

    def is_near(self) -> bool:
        """Call this once in each step."""
        now = time.monotonic()
        self._longest_step = max(self._longest_step, now - (self._asked or now))
        self._asked = now
        return self._end - now < 2 * (self._longest_step + self._longest_save) + self._slack


def slurm_seconds_left() -> float:
    """Return the time that SLURM leaves this job; infinity if it does not say."""
    if (end := os.environ.get("SLURM_JOB_END_TIME", "")).isdecimal():  # since SLURM 23.02
        return int(end) - time.time()
    if job := slurm_job():
        try:
            command = ["squeue", "--noheader", "--jobs", job, "--format", "%L"]
            answer = subprocess.run(command, capture_output=True, text=True, timeout=10).stdout
        except (OSError, subprocess.TimeoutExpired):
            answer = ""
        if found := re.match(r"\s*(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", answer):
            days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
            return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    return float("inf")

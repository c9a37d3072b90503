"""The clock of all waits. It stands still while the process is stopped, as by a batch system."""

import time

_LONGEST_STEP = 0.5  # seconds; a wait reads the clock far more often, unless it has been stopped

_last = time.monotonic(), 1.0


def running_time() -> float:
    """Return seconds, which are right only as differences within a loop that keeps asking."""
    global _last
    (then, total), now = _last, time.monotonic()
    _last = now, (total := total + min(now - then, _LONGEST_STEP))
    return total

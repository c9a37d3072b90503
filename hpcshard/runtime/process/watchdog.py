"""Speaking up when start-up waits for a rank that may have failed before its first call.

MPI cannot tell such a rank from a slow one. mpi4py holds the GIL while MPI starts, so no thread can
keep the time: this file runs as a process of its own, and imports only the standard library.
"""

import contextlib
import math
import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterator

PATIENCE = 15.0  # seconds
_STEP = 0.25  # seconds
_LEEWAY = 2.0  # once MPI runs, the job keeps HPCSHARD_TIMEOUT itself, and names the rank


@contextlib.contextmanager
def watchdog(timeout: float | None, rank: int) -> Iterator[None]:
    """Say so if the block takes long, and kill this process after ``timeout`` seconds of it.

    The ranks cannot agree on who speaks. So each waits longer than the one before it.
    """
    limits = PATIENCE * (1 + rank), timeout or math.inf
    command = [sys.executable, "-I", "-S", __file__, *map(str, limits)]
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # at a limit of processes, start all the same
            process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))
            stack.callback(process.kill)
        yield


def _watch(patience: float, timeout: float) -> None:
    remaining = timeout
    if patience < timeout and _parent_waits(patience):
        _say(
            f"start-up has waited {patience:g} s for the other ranks, and goes on waiting. One may "
            "be slow, or may have failed before its first call; HPCSHARD_TIMEOUT sets a limit"
        )
        remaining -= patience
    if _parent_waits(remaining + _LEEWAY):
        _say(f"start-up waited HPCSHARD_TIMEOUT={timeout:g} s for the other ranks to start MPI")
        if _parent_waits(0.3):  # launchers drop the output that they have not forwarded
            os.kill(os.getppid(), signal.SIGKILL)


def _parent_waits(seconds: float) -> bool:
    """Standard input ends when the parent does. Counting in steps leaves out stopped time."""
    while seconds > 0:
        if select.select([sys.stdin], [], [], min(seconds, _STEP))[0]:
            return False
        seconds -= _STEP
    return True


def _say(message: str) -> None:
    os.write(2, f"hpcshard: {message}\n".encode())


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # one traceback for Ctrl-C is enough
    _watch(*map(float, sys.argv[1:]))

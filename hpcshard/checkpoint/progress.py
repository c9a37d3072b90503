"""A progress bar for long work, which stays out of batch logs."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

_DELAY = 1.0  # seconds; shorter work shows nothing
_LAUNCHERS = "mpiexec", "mpirun", "orterun", "prterun"


class Progress:
    """A bar of bytes. It shows if ``wanted``; for None, if a person is watching."""

    def __init__(self, wanted: bool | None, verb: str, path: str, total: int) -> None:
        self._bar: Any = None
        if wanted or (wanted is None and _on_terminal()):
            from tqdm import tqdm

            self._bar = tqdm(
                desc=f"{verb} {os.path.basename(path)!r}",
                total=total,
                unit="B",
                unit_scale=True,
                unit_divisor=1024,
                delay=0 if wanted else _DELAY,
            )

    def update(self, nbytes: int) -> None:
        """Count bytes as done."""
        if self._bar is not None:
            self._bar.update(nbytes)

    def close(self) -> None:
        """End the bar's line."""
        if self._bar is not None:
            self._bar.close()


def _on_terminal() -> bool:
    """Tell whether stderr reaches a terminal, perhaps through the pipe of a local mpiexec."""
    try:
        if sys.stderr.isatty():
            return True
        process = Path("/proc", str(os.getppid()))
        for _ in range(2):  # MPICH has a proxy in between
            name, _, rest = (process / "stat").read_text().partition("(")[2].rpartition(") ")
            if name.startswith(_LAUNCHERS):
                piped = os.readlink("/proc/self/fd/2").startswith("pipe:")
                return piped and os.readlink(process / "fd/2").startswith(("/dev/pts/", "/dev/tty"))
            process = Path("/proc", rest.split()[1])
    except (OSError, ValueError, AttributeError):
        pass
    return False

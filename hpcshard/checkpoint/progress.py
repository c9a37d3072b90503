"""A progress bar for long work, which stays out of batch logs."""

from __future__ import annotations

import os
from typing import Any

_DELAY = 1.0  # seconds; shorter work shows nothing


class Progress:
    """A bar of bytes. It shows if ``wanted``; for None, if stderr is a terminal."""

    def __init__(self, wanted: bool | None, verb: str, path: str, total: int) -> None:
        self._bar: Any = None
        if wanted or (wanted is None and os.isatty(2)):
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

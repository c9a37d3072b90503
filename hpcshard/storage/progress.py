"""A progress bar for long work, which stays out of a job's log."""

import contextlib
import os
from collections.abc import Callable, Iterator

_DELAY = 1.0  # seconds; shorter work shows nothing
Advance = Callable[[int], object]
"""Counts bytes as done."""


@contextlib.contextmanager
def progress_bar(wanted: bool | None, verb: str, path: str, total: int) -> Iterator[Advance]:
    """Show a bar of bytes if ``wanted``; for None, if stderr is a terminal."""
    if wanted or (wanted is None and os.isatty(2)):
        from tqdm import tqdm

        title, delay = f"{verb} {os.path.basename(path)!r}", 0 if wanted else _DELAY
        with tqdm(
            desc=title, total=total, unit="B", unit_scale=True, unit_divisor=1024, delay=delay
        ) as bar:
            yield bar.update
    else:
        yield lambda nbytes: None

"""Reading every block of a file, to find what is damaged. It needs no MPI."""

from __future__ import annotations

import contextlib

import numpy as np

from ..plan.boxes import blocks
from .blocks import Block, stored_shape
from .contents import Contents
from .drivers import Driver
from .errors import CheckpointError
from .progress import Progress


def find_damage(
    path: str, contents: Contents, progress: bool | None = None
) -> list[dict[str, str]]:
    """List the path and the problem of each block that cannot be read or has a wrong checksum."""
    damage = []
    total = sum(entry.nbytes for entry in contents.arrays)
    with (
        contextlib.closing(Driver(path)) as driver,
        contextlib.closing(Progress(progress, "verifying", path, total)) as bar,
    ):
        for entry in contents.arrays:
            if entry.node.get("unwritten"):
                continue
            for number, box in enumerate(blocks(stored_shape(entry), tuple(entry.node["block"]))):
                data = np.empty(box[1], entry.raw_dtype)
                try:
                    driver.read(entry, Block(number, *box), data)
                except CheckpointError as error:
                    damage.append({"path": entry.path, "problem": str(error)})
                    if "problem" in entry.node:
                        break
                bar.update(data.nbytes)
    return damage

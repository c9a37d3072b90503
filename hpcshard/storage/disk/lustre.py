"""Lustre, where a file lies on one storage target unless it is striped before its first write.

This does what Lustre's own ``llapi_layout_file_open`` does, with the definitions of its
``lustre_user.h``: create the file without objects, then set the attribute ``lustre.lov``.
"""

from __future__ import annotations

import contextlib
import os
import re
import struct
from typing import NamedTuple

from ..contents import BLOCK_BYTES

STRIPE = BLOCK_BYTES
"""The size of our stripes. What is aligned to it is so to the usual ones of 1 and 2 MiB too."""
BYTES_PER_TARGET = 16 * STRIPE
ALL_TARGETS = 0xFFFF

_ATTRIBUTE = "lustre.lov"
_DELAY_CREATE = os.O_NOCTTY | os.O_ASYNC
_PLAIN, _IN_POOL, _RAID0, _ANY_FIRST_TARGET = 0x0BD10BD0, 0x0BD30BD0, 1, 0xFFFF
_MOST_TARGETS = 2000  # the server lowers a count to the number that it has
_LAYOUT = struct.Struct("=II16xIHH")  # lov_user_md: magic, pattern, size, count, first target
_POOL = struct.Struct("16s")


class Striping(NamedTuple):
    """A layout. A number or a size of 0 stands for the file system's default."""

    targets: int = 0
    size: int = 0
    pool: bytes = b""
    is_plain: bool = True
    """False for a progressive layout, a mirrored one, or one on chosen targets."""

    @staticmethod
    def from_bytes(data: bytes) -> Striping:
        """Read the attribute."""
        magic, _, size, count, _ = _LAYOUT.unpack_from(data.ljust(_LAYOUT.size, b"\0"))
        if magic not in (_PLAIN, _IN_POOL):
            return Striping(is_plain=False)
        pool = data[_LAYOUT.size : _LAYOUT.size + _POOL.size] if magic == _IN_POOL else b""
        return Striping(count, size, pool.partition(b"\0")[0])

    def to_bytes(self) -> bytes:
        """Write the attribute."""
        magic = _IN_POOL if self.pool else _PLAIN
        head = _LAYOUT.pack(magic, _RAID0, self.size, self.targets, _ANY_FIRST_TARGET)
        return head + _POOL.pack(self.pool) if self.pool else head

    @property
    def is_single(self) -> bool:
        """Whether it is Lustre's own default. Any other is someone's choice, and is kept."""
        return self.is_plain and self.targets <= 1

    def widened(self, nbytes: int) -> Striping | None:
        """Return the layout that a new file of some size should have in place of this one."""
        count = min(nbytes // BYTES_PER_TARGET, _MOST_TARGETS)
        return Striping(count, STRIPE, self.pool) if self.is_single and count > 1 else None


def file_system(folder: str, mounts: str = "/proc/self/mounts") -> str:
    """Name the type of the file system that has a directory; nothing if the system does not say."""
    inside, found, depth = os.fsencode(os.path.realpath(folder)) + b"/", b"", 0
    with contextlib.suppress(OSError), open(mounts, "rb") as table:
        for _, escaped, kind, *_ in (line.split(b" ") for line in table):
            point = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), escaped)
            if inside.startswith(point.rstrip(b"/") + b"/") and len(point) >= depth:
                found, depth = kind, len(point)
    return os.fsdecode(found)


def default_striping(folder: str) -> Striping | None:
    """Return what a directory's new files inherit, or None if it is not on Lustre."""
    if file_system(folder) != "lustre":
        return None
    try:
        return Striping.from_bytes(os.getxattr(folder, _ATTRIBUTE))
    except OSError:  # neither it nor the root has a layout of its own
        return Striping()


def create_striped(path: str, striping: Striping) -> None:
    """Create an empty file. If Lustre refuses the layout, the next open gives it the default."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | _DELAY_CREATE, 0o666)
    with contextlib.suppress(OSError):
        os.setxattr(descriptor, _ATTRIBUTE, striping.to_bytes())
    os.close(descriptor)

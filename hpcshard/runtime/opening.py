"""Opening a group: at its first call the members agree on a tag, and map a segment on each node.

A tag is taken only if no member uses it for another group. So the messages of two groups cannot
meet, however few tags there are. A group that finds none goes on with named messages.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import weakref
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xxhash

from .segment import Segment, create_memory
from .tasks import Steps

if TYPE_CHECKING:
    from .group import Group

MOST_SEGMENTS = 64
"""Of one rank. Each takes up to about 1 MiB for each of its ranks."""

_ATTEMPTS = 8


class Opened(NamedTuple):
    """What the members of a group have agreed on."""

    tag: int | None
    has_segments: bool
    segment: Segment | None
    """This node's. A rank that is alone on its node needs none."""


class Openings:
    """What this rank's groups have agreed on. It stays, as ranks drop groups at different times."""

    def __init__(self, tags: int) -> None:
        self.tags = tags
        """How many there are."""
        self.with_segments = False
        self.by_key: dict[Hashable, Opened] = {}
        self._owners: dict[int, bytes] = {}
        self._segments: weakref.WeakSet[Segment] = weakref.WeakSet()

    def open(self, group: Group, most_segments: int) -> Steps[Opened]:
        """Agree with the other members. No segment is made if one has ``most_segments``."""
        tag, has_segments, segment = None, False, None
        if isinstance(group.tag, bytes):
            tag = yield from self._agree_on_tag(group, group.tag)
        if self.with_segments and most_segments and group.most_near:
            has_room = len(self._segments) < most_segments
            has_segments, segment = yield from self._map_segments(group, has_room)
        self.by_key[group.key] = Opened(tag, has_segments, segment)
        return self.by_key[group.key]

    def close(self, key: Hashable) -> None:
        """Give back the tag and the memory of a group that all its members are closing."""
        opened = self.by_key.pop(key, None)
        if opened and opened.tag is not None:
            del self._owners[opened.tag]
        if opened and opened.segment:
            opened.segment.core.close()
            self._segments.discard(opened.segment)

    def _agree_on_tag(self, group: Group, name: bytes) -> Steps[int | None]:
        """Find a tag that is free on all members, if a few attempts can."""
        for attempt in range(_ATTEMPTS):
            tag = xxhash.xxh3_64_intdigest(name, attempt) % self.tags
            is_ours = self._owners.setdefault(tag, name) == name
            (is_taken,) = yield from _largest(group, group.members, [not is_ours])
            if not is_taken:
                return tag
            if is_ours:
                del self._owners[tag]
        return None

    def _map_segments(self, group: Group, has_room: bool) -> Steps[tuple[bool, Segment | None]]:
        """Map one on each node. If any member cannot, for whatever reason, none has any."""
        near, segment, address = group.near, None, [0, 0, 0]
        with contextlib.ExitStack() as while_mapping:
            if has_room and len(near) > 1 and near[0] == group.rank:
                with contextlib.suppress(Exception):
                    token = secrets.randbits(62)
                    address = [os.getpid(), create_memory(token, len(near)), token]
                    while_mapping.callback(os.close, address[1])
            address = yield from _largest(group, near, address)
            if address[0] and has_room:
                with contextlib.suppress(Exception):
                    segment = Segment(address, near, group.rank, group.scheduler)
                    self._segments.add(segment)
            is_lacking = segment is None and len(near) > 1
            (has_failed,) = yield from _largest(group, group.members, [is_lacking])
        return (False, None) if has_failed else (True, segment)


def _largest(group: Group, among: Any, numbers: Sequence[int]) -> Steps[list[int]]:
    """Give some members the largest of each of their numbers."""
    ours, theirs = np.array(numbers, np.int64), np.empty(len(numbers), np.int64)
    for ahead, behind in group.partners(among):
        requests = [group.receive(theirs, behind), group.send(ours, ahead)]
        yield from group.wait((requests, [behind, ahead]))
        ours = np.maximum(ours, theirs)
    largest: list[int] = ours.tolist()
    return largest

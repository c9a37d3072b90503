"""Opening a channel: at its first call the members agree on a tag and, on one node, on a board.

A tag is taken only if no member uses it for another channel. So no two channels can meet, however
few tags there are. A channel that finds none goes on in envelopes, as its opening did.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import xxhash

from ..tasks import Steps
from .board import Board, create_memory, map_memory

if TYPE_CHECKING:
    from ..channel import Channel

MOST_BOARDS = 64
"""Each takes a file descriptor, and up to 1 MiB for each rank."""

_ATTEMPTS = 8


class Link(NamedTuple):
    """What the members of a channel have agreed on."""

    tag: int | None
    board: Board | None


class Links:
    """The links of this rank's channels, which stay: ranks drop channels at different times."""

    def __init__(self, tags: int) -> None:
        self.tags = tags
        """How many there are."""
        self.with_boards = False
        self.by_name: dict[bytes, Link] = {}
        self._owners: dict[int, bytes] = {}
        self._boards: weakref.WeakSet[Board] = weakref.WeakSet()

    def agree_on_tag(self, channel: Channel, name: bytes) -> Steps[int | None]:
        """Find a tag that is free on all members, if a few attempts can."""
        for attempt in range(_ATTEMPTS):
            tag = xxhash.xxh3_64_intdigest(name, attempt) % self.tags
            is_ours = self._owners.setdefault(tag, name) == name
            (is_taken,) = yield from _largest(channel, [not is_ours])
            if not is_taken:
                return tag
            if is_ours:
                del self._owners[tag]
        return None

    def agree_on_board(self, channel: Channel, most: int) -> Steps[Board | None]:
        """Make a board, unless a member has ``most`` of them, or fails to for whatever reason."""
        board, address = None, [0, 0, 0]
        with contextlib.ExitStack() as while_mapping:
            if channel.position == 0 and len(self._boards) < most:
                with contextlib.suppress(Exception):
                    token = secrets.randbits(62)
                    address = [os.getpid(), create_memory(token, channel.size), token]
                    while_mapping.callback(os.close, address[1])
            address = yield from _largest(channel, address)
            if address[0] and len(self._boards) < most:
                with contextlib.suppress(Exception):
                    board = Board(map_memory(*address), channel.members.tolist(), channel.position)
            (has_failed,) = yield from _largest(channel, [board is None])
        if board is None or has_failed:
            return None
        self._boards.add(board)
        return board


def _largest(channel: Channel, numbers: Sequence[int]) -> Steps[list[int]]:
    """Give all members the largest of each number."""
    ours, theirs = np.array(numbers, np.int64), np.empty(len(numbers), np.int64)
    for ahead, behind in channel.partners():
        requests = [channel.receive(theirs, behind), channel.send(ours, ahead)]
        yield from channel.wait((requests, [behind, ahead]))
        ours = np.maximum(ours, theirs)
    largest: list[int] = ours.tolist()
    return largest

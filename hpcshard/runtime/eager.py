"""Eager messages: how a few ranks without a common segment compare their calls, in one step.

Each sends every other its call hash, and after it any data of the call's first round. These land
in buffers of our own, so ranks that turn out to disagree have changed nothing.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .group import Group
from .hashes import HASH_BYTES, combined, flags_in
from .tasks import Steps

MOST_EAGER_RANKS = 8

EAGER_BYTES = 1 << 17
"""The most data in one message."""

Sends = Sequence[tuple[Any, int]]


class EagerBuffers:
    """One buffer to send from and one to receive into, for each other member of a group."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._peers = [rank for rank in group.members.tolist() if rank != group.rank]
        self._ours, theirs = np.empty((2, len(self._peers), HASH_BYTES + EAGER_BYTES), np.uint8)
        self.outgoing = list(self._ours[:, HASH_BYTES:])
        self.incoming = dict(zip(self._peers, theirs[:, HASH_BYTES:], strict=True))
        """By peer. Both have the data that follow the hash."""
        self._own_hashes = [buffer.data[:HASH_BYTES] for buffer in self._ours]
        self._their_hashes = [buffer.data[:HASH_BYTES] for buffer in theirs]
        self._receives = [
            (buffer.data, peer) for buffer, peer in zip(theirs, self._peers, strict=True)
        ]
        self.bare = self.sends({})

    def sends(self, data: Mapping[int, tuple[int, int]]) -> Sends:
        """Prepare the messages, given for some peers a buffer's number and its bytes of data."""
        pairs = ((*data.get(peer, (0, 0)), peer) for peer in self._peers)
        return [(self._ours[k].data[: HASH_BYTES + nbytes], peer) for k, nbytes, peer in pairs]

    def exchange(self, call_hash: bytes, sends: Sends) -> Steps[int | None]:
        """Return the flags of all ranks, or None if their hashes differ."""
        group = self._group
        for ours in self._own_hashes:
            ours[:] = call_hash
        requests = [group.receive(buffer, peer) for buffer, peer in self._receives]
        requests += [group.send(buffer, peer) for buffer, peer in sends]
        waiting = requests, self._peers * 2
        while not group.test_all(requests):
            yield waiting
        for theirs in self._their_hashes:
            if theirs != call_hash:
                call_hash = combined(call_hash, theirs.tobytes())
        return flags_in(call_hash)


def eager_buffers_of(group: Group) -> EagerBuffers:
    """Return those of a group of at most `MOST_EAGER_RANKS`."""
    if group.eager_buffers is None:
        group.eager_buffers = EagerBuffers(group)
    buffers: EagerBuffers = group.eager_buffers
    return buffers

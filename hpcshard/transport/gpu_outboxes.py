"""This rank's outbox on its GPU: opening it to a group, trying it out, and sharing out its room."""

from __future__ import annotations

import json
import secrets
import threading
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..device.seam import Array, Worker
from ..device.selection import device_named
from ..layout.dtypes import DTYPES
from ..plan.steps import Copy, Fill, Region, Work, region
from ..runtime.agreement import list_errors
from ..runtime.channel import Channel
from ..runtime.job import Job
from ..runtime.pooling import pool_answers
from ..runtime.tasks import Steps
from .seam import settle

if TYPE_CHECKING:
    from ..device.ipc import SharedBlocks

LARGEST_DEFAULT = 256 << 20

_SHARE_OF_A_CARD = 32
_HEADER = 256  # it holds a token, which readers compare in their trial
_SLACK = 1 << 20  # for the alignment of messages
_LONGEST_GREETING = 512


class GpuOutboxes:
    """The outboxes of this rank and of the ranks of its node. Nothing is allocated before use."""

    def __init__(self, job: Job, nbytes: int | None) -> None:
        self.failure = ""
        """Why CUDA IPC is not used, once a trial has failed in any group of this rank's."""
        self.blocks: SharedBlocks
        self._job, self._nbytes = job, nbytes or 0
        self._token = secrets.randbits(62) + 1
        self._allocated = False
        self._sizes: dict[Hashable, int] = {}
        self._claims: list[range] = []
        self._lock = threading.Lock()

    @property
    def in_use(self) -> bool:
        """Whether this rank has passed a trial with any neighbour."""
        return any(self._sizes.values()) and bool(self.blocks.peers)

    def connect(
        self, channel: Channel, near: Sequence[int], worker: Worker
    ) -> Steps[tuple[int, str]]:
        """Return the size of the members' smallest outbox; 0 if any cannot use CUDA IPC.

        Collective over the channel. The second result is for this rank to warn of, if it has text.
        """
        if channel.key in self._sizes:
            return self._sizes[channel.key], ""
        known = self.failure
        problem = known or self._attempt(self._allocate, worker)
        yield from settle(worker)
        greetings = yield from self._greet(channel, near, works=not problem)
        if not problem and all(greetings.values()):
            problem = self._attempt(self._try_out, greetings, worker)
        mine = {"size": str(self._nbytes)}
        if problem:
            mine["known" if known else "new"] = problem
        answers = yield from pool_answers(channel, mine)
        failed = "known" in answers or "new" in answers
        if "known" in answers:
            self.failure = next(iter(answers["known"]))
        elif failed:
            self.failure = list_errors(answers["new"])
        size = self._sizes[channel.key] = 0 if failed else min(map(int, answers["size"]))
        is_news = failed and "known" not in answers and channel.position == 0
        return size, self.failure if is_news else ""

    def claim(self, nbytes: int) -> range | None:
        """Set aside room for a call, unless other calls have too much of it."""
        with self._lock:
            start = _HEADER
            for taken in sorted(self._claims, key=lambda taken: taken.start):
                if start + nbytes > taken.start:
                    start = max(start, taken.stop)
            if start + nbytes > self.blocks.own.size:
                return None
            self._claims.append(range(start, start + nbytes))
            return self._claims[-1]

    def give_back(self, room: range) -> None:
        """Free room that no peer reads any more."""
        with self._lock:
            self._claims.remove(room)

    def close(self) -> None:
        """Give up the GPU memory. Collective over the node."""
        if self._allocated:
            self.blocks.close_peers()
        self._job.node.Barrier()
        if self._allocated:
            self.blocks.free()

    def _attempt(self, action: Any, *args: Any) -> str:
        """Return what went wrong. Whatever it is, messages will do instead."""
        try:
            with self._lock:
                action(*args)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return ""

    def _allocate(self, worker: Worker) -> None:
        from ..device.ipc import SharedBlocks, memory_of

        gpu = self._job.devices.gpu
        assert gpu is not None
        if not self._allocated:
            self._nbytes = self._nbytes or min(LARGEST_DEFAULT, memory_of(gpu) // _SHARE_OF_A_CARD)
            self.blocks = SharedBlocks(gpu, _HEADER + self._nbytes + _SLACK)
            self._allocated = True
        token = Fill(region(0, (0,), (1,)), self._token, DTYPES["int64"])
        worker.do(Work([token]), [_token_in(self.blocks.own)])

    def _greet(self, channel: Channel, near: Sequence[int], works: bool) -> Steps[dict[int, Any]]:
        """Exchange handles with the neighbours. One that has no outbox says nothing."""
        mine = [self.blocks.handle.hex(), self.blocks.own.size, self._token] if works else []
        text = json.dumps(mine).ljust(_LONGEST_GREETING).encode()
        theirs = {peer: bytearray(_LONGEST_GREETING) for peer in near}
        requests = [channel.receive(theirs[peer], peer) for peer in near]
        requests += [channel.send(text, peer) for peer in near]
        yield from channel.wait((requests, [*near, *near]))
        return {peer: json.loads(greeting) for peer, greeting in theirs.items()}

    def _try_out(self, greetings: dict[int, Any], worker: Worker) -> None:
        """Read each neighbour's token with the kernel, as calls will read their messages."""
        for peer, (handle, nbytes, _) in greetings.items():
            if peer not in self.blocks.peers:
                self.blocks.open(peer, bytes.fromhex(handle), nbytes)
        tokens = [_token_in(self.blocks.peers[peer]) for peer in greetings]
        seen = np.empty(len(tokens), np.int64)
        arrays = [seen, device_named("cuda").empty(seen.shape, seen.dtype), *tokens]
        reads = [Copy(region(1, (k,), (1,)), Region(2 + k, (...,))) for k in range(len(tokens))]
        worker.do(Work(reads), arrays)
        worker.do(Work([Copy(Region(0, (...,)), Region(1, (...,)))]), arrays)
        if seen.tolist() != [token for *_, token in greetings.values()]:
            raise RuntimeError("a trial exchange gave wrong values")


def _token_in(block: Array) -> Array:
    return block[:8].view(np.int64)

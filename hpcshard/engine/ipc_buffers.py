"""This rank's send buffer for CUDA IPC: opening it to a group, trying it, and sharing it out."""

from __future__ import annotations

import json
import secrets
import threading
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..device.arrays import copying
from ..device.base import Array, Worker
from ..device.selection import current_devices, device_named
from ..plan.regions import BoxOp, BoxOps, Region, whole
from ..runtime.agreement import list_errors
from ..runtime.answers import allgather_answers
from ..runtime.group import Group
from ..runtime.job import Job
from ..runtime.tasks import Steps
from .transport import settle

if TYPE_CHECKING:
    from ..device.ipc import SharedBlocks

LARGEST_DEFAULT = 256 << 20

_SHARE_OF_A_CARD = 32
_HEADER = 256  # it holds a token, which readers compare in their trial
_SLACK = 1 << 20  # for the alignment of messages
_LONGEST_GREETING = 512


class IpcBuffers:
    """The send buffers of the ranks of this node. Nothing is allocated before use."""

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

    def connect(self, group: Group, worker: Worker) -> Steps[tuple[int, str]]:
        """Return the size of the members' smallest send buffer; 0 if any cannot use CUDA IPC.

        Collective over the group. The second result is for this rank to warn of, if it has text.
        """
        if group.key in self._sizes:
            return self._sizes[group.key], ""
        known, near = self.failure, [peer for peer in group.near if peer != group.rank]
        problem = known or self._attempt(self._allocate, worker)
        yield from settle(worker)
        greetings = yield from self._greet(group, near, works=not problem)
        if not problem and all(greetings.values()):
            problem = self._attempt(self._try_out, greetings, worker)
        mine = {"size": str(self._nbytes)}
        if problem:
            mine["known" if known else "new"] = problem
        answers = yield from allgather_answers(group, mine)
        failed = "known" in answers or "new" in answers
        if "known" in answers:
            self.failure = next(iter(answers["known"]))
        elif failed:
            self.failure = list_errors(answers["new"])
        size = self._sizes[group.key] = 0 if failed else min(map(int, answers["size"]))
        is_news = failed and "known" not in answers and group.position == 0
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

        gpu = current_devices().gpu
        assert gpu is not None
        if not self._allocated:
            self._nbytes = self._nbytes or min(LARGEST_DEFAULT, memory_of(gpu) // _SHARE_OF_A_CARD)
            self.blocks = SharedBlocks(gpu, _HEADER + self._nbytes + _SLACK)
            self._allocated = True
        token = BoxOp(whole(0, (1,)), (), value=np.int64(self._token).tobytes())
        worker.do(BoxOps([token]), [_token_in(self.blocks.own)])

    def _greet(self, group: Group, near: Sequence[int], works: bool) -> Steps[dict[int, Any]]:
        """Exchange handles with the neighbours. One that has no buffer says nothing."""
        mine = [self.blocks.handle.hex(), self.blocks.own.size, self._token] if works else []
        text = json.dumps(mine).ljust(_LONGEST_GREETING).encode()
        theirs = {peer: bytearray(_LONGEST_GREETING) for peer in near}
        requests = [group.receive(theirs[peer], peer) for peer in near]
        requests += [group.send(text, peer) for peer in near]
        yield from group.wait((requests, [*near, *near]))
        return {peer: json.loads(greeting) for peer, greeting in theirs.items()}

    def _try_out(self, greetings: dict[int, Any], worker: Worker) -> None:
        """Read each neighbour's token with the kernel, as calls will read their messages."""
        for peer, (handle, nbytes, _) in greetings.items():
            if peer not in self.blocks.peers:
                self.blocks.open(peer, bytes.fromhex(handle), nbytes)
        tokens = [_token_in(self.blocks.peers[peer]) for peer in greetings]
        seen = np.empty(len(tokens), np.int64)
        arrays = [seen, device_named("cuda").empty(seen.shape, seen.dtype), *tokens]
        reads = [BoxOp(Region(1, (k,), (1,)), [whole(2 + k, (1,))]) for k in range(len(tokens))]
        worker.do(BoxOps(reads), arrays)
        worker.do(copying(seen.shape, seen.shape), arrays)
        if seen.tolist() != [token for *_, token in greetings.values()]:
            raise RuntimeError("a trial exchange gave wrong values")


def _token_in(block: Array) -> Array:
    return block[:8].view(np.int64)

"""Telling a slow rank from one that will never come.

A rank that has waited a while asks its peers, once, to tell it when they exit. A peer reads such
questions only on its way out, so a healthy job pays nothing for them.
"""

import time
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from .abort import abort
from .ranks import name_ranks, to_runs
from .world import world

Line = tuple[int, ...]
"""Names a stream of messages. It starts with what both ends know: sender, receiver and tag."""

Waiting = tuple[Sequence[Any], Sequence[int]]
"""MPI requests that are under way, and the peer of each."""

_ASK, _GONE = 1, 2  # tags on the control communicator
_PATIENCE = 1.0  # seconds before asking, and for the last messages of an exited peer to arrive

_asked: set[tuple[int, Line]] = set()
_gone: dict[tuple[int, Line], float] = {}
_questions: list[tuple[int, Line]] = []
_notices: list[Any] = []  # requests, which keep their buffers alive


def look_into(name: str, line: Line, waiting: Waiting, seconds: float, *, timed: bool) -> None:
    """Abort if a call, stuck for so many seconds, waits for an exited rank or has timed out."""
    limit = world().timeout if timed else None
    if seconds < min(_PATIENCE, limit or _PATIENCE):
        return
    now = time.monotonic()
    peers = {peer for request, peer in zip(*waiting, strict=True) if not request.Get_status()}
    for notice in _read(_GONE):
        _gone[notice] = now
    for peer in peers:
        if now - _gone.get((peer, line), now) > _PATIENCE:
            abort(f"{name} waits for rank {peer}, which has exited")
        if (peer, line) not in _asked:
            _asked.add((peer, line))
            _post(_ASK, peer, line)
    if peers and limit and seconds > limit:
        abort(
            f"{name} has waited HPCSHARD_TIMEOUT={limit:g} s for {name_ranks(to_runs(peers))}; "
            "a rank skipped the call, or disagrees on who takes part"
        )


def answer_on_exit(busy: Container[Line]) -> None:
    """Tell those who asked that this rank has exited, except on lines that it still serves."""
    _read(_GONE)
    _questions.extend(_read(_ASK))
    for peer, line in _questions:
        if line not in busy:
            _post(_GONE, peer, line)
    _questions[:] = [(peer, line) for peer, line in _questions if line in busy]
    _notices[:] = [request for request in _notices if not request.Test()]


def _post(tag: int, peer: int, line: Line) -> None:
    job = world()
    _notices.append(job.control.Isend(np.array([job.rank, *line], np.int64), peer, tag))


def _read(tag: int) -> list[tuple[int, Line]]:
    found: list[tuple[int, Line]] = []
    notice = np.empty(4, np.int64)
    while (message := world().control.Improbe(tag=tag)) is not None:
        message.Recv(notice)
        peer, sender, receiver, line_tag = notice.tolist()
        found.append((peer, (sender, receiver, line_tag)))
    return found

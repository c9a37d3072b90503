"""The peer monitor: it reports long waits, and ends those that can never end.

A healthy job pays nothing for it, since only ranks that are waiting ask and answer. A rank that has
waited a second asks its peers, once, to tell it when they exit. After a few seconds, and at growing
intervals, one of the waiting ranks makes a survey: it asks all ranks for their state.
"""

from __future__ import annotations

import json
import math
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .clock import running_time
from .deadlocks import State, States, absent_by_queue, deadlocked, describe, has_come
from .process import children
from .process.abort import abort, tell
from .ranks import name_ranks, to_runs

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

FIRST_REPORT = 60.0
"""Seconds without progress."""

AT_EXIT = "exit"
"""Stands for the queue in which ranks that have exited wait for the others."""

_ASK, _GONE, _SURVEY, _STATE = range(4)  # tags
_PATIENCE = 1.0  # seconds before asking, and for the last messages of an exited peer to arrive
_MOST_ASKED = 8  # in one wait; a survey finds any other that has exited


class Wait(NamedTuple):
    """A call that has made no progress since some time."""

    call: str
    queue: str
    since: float
    late: Sequence[int]
    """The peers that it waits for."""
    has_begun: bool = False
    """Whether they are known to be in the call. They then exit only after their part of it."""


@dataclass
class _Survey:
    ends: float
    reports: bool
    states: dict[int, State] = field(default_factory=dict)
    suspected: dict[int, int] | None = None
    """The progress of the ranks that seemed deadlocked in the survey just before."""


class PeerMonitor:
    """This rank's questions and answers, on a communicator of their own."""

    def __init__(self, comm: Intracomm, new_status: Any, timeout: float | None) -> None:
        self.comm, self._new_status, self._timeout = comm, new_status, timeout
        self.forked = False
        """Whether this process is only a forked child of the rank."""
        self.has_exited = False
        self.members: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        """The ranks of each queue."""
        self._asked: set[tuple[int, str]] = set()
        self._gone: dict[tuple[int, str], float] = {}
        self._questions: list[tuple[int, str]] = []
        self._sends: list[Any] = []  # requests, which keep their buffers alive
        self._survey: _Survey | None = None
        self._unanswered: set[int] = set()
        self._last_survey = [-math.inf, -math.inf]  # by any rank: of any kind, and with a report
        # Whichever ranks are waiting, few are first by much, and the others then leave it to them.
        turn = comm.rank * (math.sqrt(5) - 1) / 2 % 1
        self._delay = 0.3 * math.log(1 + turn * comm.size)

    def refuse_in_child(self) -> None:
        """Keep a forked child from sending and receiving in its parent's name."""
        if self.forked:
            children.refuse()

    def keep_mpi_going(self) -> None:
        """Let MPI work on whatever is under way, the user's own messages too."""
        self.comm.Iprobe(tag=_GONE)

    def answer(self, state: Callable[[], State]) -> None:
        """Read what has come, and answer surveys. It is for a rank that has a call under way."""
        for peer, reports in self._read(_SURVEY):
            self._post(_STATE, peer, state())
            self._last_survey[: 1 + reports] = [running_time()] * (1 + reports)
            if self._survey and (reports, -peer) > (self._survey.reports, -self.comm.rank):
                self._survey = None
        for peer, theirs in self._read(_STATE):
            self._unanswered.discard(peer)
            if self._survey and running_time() < self._survey.ends + _PATIENCE:
                self._survey.states[peer] = theirs
        self._sends = [request for request in self._sends if not request.Test()]

    def answer_on_exit(self, busy: Container[str]) -> None:
        """Tell those who asked that this rank has exited, but not for queues it still serves."""
        self._questions += self._read(_ASK)
        for peer, queue in self._questions:
            if queue not in busy:
                self._post(_GONE, peer, queue)
        self._questions = [(peer, queue) for peer, queue in self._questions if queue in busy]

    def look_into(self, wait: Wait, state: Callable[[], State], *, timed: bool) -> None:
        """Report a long wait. Abort if it can never end, or is ``timed`` and has timed out."""
        self.answer(state)
        now = running_time()
        seconds, limit = now - wait.since, self._timeout if timed else None
        if seconds > _PATIENCE and not wait.has_begun:
            self._abort_if_gone(wait, state)
        if (wait.late or wait.queue == AT_EXIT) and limit and seconds > limit + self._delay:
            whom = name_ranks(to_runs(wait.late)) if wait.late else "the other ranks to exit"
            abort(
                f"{wait.call} has waited HPCSHARD_TIMEOUT={limit:g} s for {whom}{state()['line']}; "
                "a rank is slow, has skipped the call, or disagrees on who takes part"
            )
        if self._survey is None:
            self._begin_survey_if_due(wait, now)
        elif now > self._survey.ends:
            survey, self._survey = self._survey, None
            if now < survey.ends + _PATIENCE:  # else it is of an earlier wait
                self._conclude(survey, wait, state())

    def _abort_if_gone(self, wait: Wait, state: Callable[[], State]) -> None:
        now = running_time()
        for answer in self._read(_GONE):
            self._gone[answer] = now
        for peer in wait.late[:_MOST_ASKED]:
            if now - self._gone.get((peer, wait.queue), now) > _PATIENCE + self._delay:
                where = (line := state()["line"]) and f"; the call is{line}"
                abort(f"{wait.call} waits for rank {peer}, which has exited{where}")
            if (peer, wait.queue) not in self._asked:
                self._asked.add((peer, wait.queue))
                self._post(_ASK, peer, wait.queue)

    def _begin_survey_if_due(self, wait: Wait, now: float) -> None:
        """The intervals double. In a large job a survey costs more, and so they begin later."""
        seconds = now - wait.since - self._delay
        reports = seconds >= FIRST_REPORT
        first = FIRST_REPORT if reports else 3 * (1 + self.comm.size / 64)
        if seconds >= first and (reports or not (wait.has_begun or self.has_exited)):
            interval = first * 2 ** math.floor(math.log2(seconds / first))
            if self._last_survey[reports] < wait.since + 0.75 * interval:
                self._begin_survey(reports)

    def _begin_survey(self, reports: bool, suspected: dict[int, int] | None = None) -> None:
        """A rank that has not answered the last question is not asked again, so none pile up."""
        for peer in set(range(self.comm.size)) - self._unanswered - {self.comm.rank}:
            self._post(_SURVEY, peer, reports)
            self._unanswered.add(peer)
        now = running_time()
        self._last_survey[: 1 + reports] = [now] * (1 + reports)
        self._survey = _Survey(now + 0.5 + self.comm.size / 2000, reports, suspected=suspected)

    def _conclude(self, survey: _Survey, wait: Wait, own: State) -> None:
        """The states are from different moments. So a deadlock has to show twice, unchanged."""
        states = survey.states | {self.comm.rank: own}
        stuck = {rank: states[rank]["progress"] for rank in deadlocked(states)}
        if stuck and survey.suspected and stuck.items() <= survey.suspected.items():
            absent = absent_by_queue(states)
            queues = {queue for rank in stuck for queue in states[rank]["awaited"]}
            involved = set(stuck).union(*(absent[queue] for queue in queues))
            abort(
                "deadlock: ranks wait for others that have exited, have skipped the call, or give "
                f"another group or tag{describe(states, involved)}"
            )
        if stuck:
            self._begin_survey(survey.reports, stuck)
        elif survey.reports and (seconds := running_time() - wait.since) > FIRST_REPORT:
            missing = self._missing(wait, states)
            tell(
                f"rank {self.comm.rank} has waited {seconds:.0f} s in {wait.call}{own['line']}, "
                f"for {name_ranks(to_runs(missing)) if missing else 'its GPU'}. "
                f"It goes on waiting; HPCSHARD_TIMEOUT sets a limit{describe(states, missing)}"
            )

    def _missing(self, wait: Wait, states: States) -> Sequence[int]:
        """In a large group, this rank may wait only for some that wait for the missing ones."""
        if wait.queue == AT_EXIT:
            exited = {rank for rank, state in states.items() if state["has_exited"]}
            return [rank for rank in range(self.comm.size) if rank not in exited]
        members = [] if wait.has_begun else np.asarray(self.members.get(wait.queue, [])).tolist()
        return [rank for rank in members if not has_come(states, rank, wait.queue)] or wait.late

    def _post(self, tag: int, peer: int, content: Any) -> None:
        self._sends.append(self.comm.Isend(json.dumps(content).encode(), peer, tag))

    def _read(self, tag: int) -> Iterator[tuple[int, Any]]:
        status = self._new_status()
        while (message := self.comm.Improbe(tag=tag, status=status)) is not None:
            message.Recv(data := bytearray(status.Get_count()))
            yield status.Get_source(), json.loads(data)

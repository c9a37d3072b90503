"""The start of a save: do all ranks save, and is an earlier save's failure to be raised after it?

Ranks learn of a failure at slightly different times, and some may have waited for it. So they pool
how their earlier saves stand, and all come to the same decision.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from ..runtime.agreement import agree_to_begin
from ..runtime.answers import allgather_answers
from ..runtime.group import Group
from ..runtime.process.interrupts import INTERRUPTS
from ..runtime.tasks import Steps, Task, begun
from .background import BackgroundTask, saves_under_way, unreported_failures

_FAILED, _BUSY, _CLEAR = "failed", "busy", "clear"


def open_save(
    name: str, group: Group, async_op: bool, *, in_background: bool
) -> tuple[Task[bool], bool]:
    """Start the ranks' check, and tell whether all are to raise earlier failures after this save.

    A background save blocks only if this rank knows of a failure. The check is on the group's own
    group even for an asynchronous save, so it meets any other call that a rank makes by mistake.
    """
    busy = saves_under_way(group)  # first: a save that fails joins the failures before it ends
    failures = unreported_failures(group)
    standing = _FAILED if failures else _BUSY if busy else _CLEAR
    steps = _check(name, group, async_op, standing, failures)
    if in_background and not failures:
        return group.start(name, steps), False
    failures_are_due = group.run(name, steps)
    INTERRUPTS.note_beginning()
    return Task(), failures_are_due


@contextlib.contextmanager
def raising_afterwards(failures: Sequence[BackgroundTask]) -> Iterator[None]:
    """Make a save, then raise the oldest failure. If the save fails too, raise its own error.

    The other errors are notes on the one that is raised, and count as reported.
    """
    try:
        yield
    except Exception as error:
        _note(error, failures)
        raise
    if failures:
        oldest = failures[0].take_error()
        oldest.add_note("An earlier asynchronous save failed so. This save has been written.")
        _note(oldest, failures[1:])
        raise oldest


def _note(error: Exception, failures: Sequence[BackgroundTask]) -> None:
    for other in (task.take_error() for task in failures):
        error.add_note(f"An earlier asynchronous save failed too: {type(other).__name__}: {other}")


def _check(
    name: str, group: Group, async_op: bool, standing: str, failures: list[BackgroundTask]
) -> Steps[bool]:
    yield from agree_to_begin(group, {"operation": name, "async_op": str(async_op)})
    standings = (yield from begun(allgather_answers(group, {"saves": standing})))["saves"]
    if _CLEAR in standings:  # that rank has raised these errors, so the program knows of them
        for task in failures:
            task.take_error()
    return set(standings) == {_FAILED}

"""CheckpointManager: numbered checkpoints in a directory, for jobs that may be stopped."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ..collectives.arrays import all_reduce
from ..collectives.groups import GroupLike, as_members
from ..engine.operation import Callers, prepare_on_all_ranks
from ..layout.values import as_int
from ..runtime.caller import warn
from ..runtime.process.interrupts import INTERRUPTS
from ..runtime.process.workers import STOP_SIGNALS
from ..runtime.tasks import Task
from ..storage.contents import Contents
from ..storage.extras import Extras
from ..storage.files import CheckpointError, as_path
from ..storage.hdf5.native import NativeSink
from ..storage.sink import Sink
from .background import BackgroundTask, finish_saves
from .deadline import Deadline
from .loading.load import load
from .loading.load_into import load_into
from .moving.block_moves import Part
from .moving.ranks import FileRanks
from .moving.transfer import WriteOptions
from .save import save, save_order
from .signals import Listener, signal_name
from .steps import StepFiles
from .writing import SaveRequest, submit_save

_TIME, _SIGNAL = 1, 2  # reasons to stop; a signal adds its number, and the highest reason counts


class CheckpointManager:
    """Keeps the latest checkpoints of a job, restores the best one, and says when to stop.

    Make it on all ranks of ``group``, in the main thread; that needs no communication. A directory
    serves one job at a time. As a context manager, it calls `close` at the end.

    Args:
        directory: Where the files go; it is created when needed.
        keep: How many checkpoints to keep, or None for all.
        signals: The signals that `should_stop` reports. Until `close`, they end neither the process
            nor its multiprocessing workers.
        time_limit: Seconds from now at which the job must have ended; by default SLURM's limit.
            Time in which the job is suspended does not count.
    """

    def __init__(
        self,
        directory: Any,
        keep: int | None = 3,
        *,
        group: GroupLike = None,
        signals: Iterable[int] = STOP_SIGNALS,
        time_limit: float | None = None,
    ) -> None:
        self._group, self._members = group, as_members(group)
        self._ranks = Callers(self._members.group, always_checked=True)
        self._stop_reason: str | None = None
        self._pending: BackgroundTask | None = None
        keep = None if keep is None else as_int(keep, "keep", least=1)
        self._files = StepFiles(Path(as_path(directory)), keep)
        self._deadline = self._deadline_of(time_limit)
        self._listener = Listener(signals)

    def __enter__(self) -> CheckpointManager:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def stop_reason(self) -> str | None:
        """Why `should_stop` first returned True: "time", or a signal's name such as "SIGTERM".

        It is None until then, and the same on all ranks.
        """
        return self._stop_reason

    def path(self, step: int) -> Path:
        """Return the file of a step."""
        return self._files.path(as_int(step, "step", least=0))

    def latest_step(self) -> int | None:
        """Return the newest step that `restore` has not found damaged. No communication.

        It first waits for asynchronous saves of steps.
        """
        finish_saves(self._files.all)
        return max(set(self._files.steps()) - self._files.damaged, default=None)

    @INTERRUPTS
    def save(self, step: int, state: Any, **options: Any) -> Task[None]:
        """Save a step, then remove the oldest ones. Collective; it takes the options of `save`.

        It first waits for the save before it. If that has failed unnoticed, this one is written,
        and then raises that error. Once `should_stop` has been true, replicas that differ do not
        keep the step from being written: it has the first rank's values, no older step is removed
        for it, and the error comes after.

        The steps of an abandoned run get the suffix ``.superseded``, and are never removed: those
        that `restore` passed over, and those above this one. If a manager that has neither
        restored nor saved finds this step or a later one, that goes for all steps in the directory.
        """
        if self._pending is not None:
            self._pending.join()
        async_op, started = options.get("async_op", False), self._deadline.now()

        def request() -> SaveRequest:
            number, files = as_int(step, "step", least=0), self._files
            _check_options("save", options, save)

            def on_success() -> None:
                files.note_saved(number)
                self._deadline.note_save(self._deadline.now() - started)

            how = WriteOptions(
                options.get("driver", "auto"),
                options.get("progress"),
                files.prepare,
                functools.partial(files.before_commit, number),
                functools.partial(files.after_commit, number),
            )
            given = save_order(files.path(number), state, how, async_op, options.get("first"))
            if self._stop_reason is not None:  # a file that lacks values displaces no whole one
                keeping_all = functools.partial(files.set_others_aside, number)
                given = given._replace(last_resort=given.options._replace(after_commit=keeping_all))
            return given._replace(arrange=_arrange, on_success=on_success, files=files.all)

        task = submit_save("save", self._members, async_op, request)
        self._pending = task if isinstance(task, BackgroundTask) else None
        return task

    @INTERRUPTS
    def restore(
        self,
        mesh: Any = None,
        placements: Any = None,
        *,
        step: int | None = None,
        into: Any = None,
        **options: Any,
    ) -> Any:
        """Load the newest checkpoint that is whole, or return None if there is none at all.

        Collective. It warns of each damaged one that it passes over, and raises if all are damaged.

        Args:
            step: Load this step and no other. If the job goes on to save, the later steps get the
                suffix ``.superseded``.
            into: A state to fill, as by `load_into`. The other arguments are those of `load`.
        """
        finish_saves(self._files.all, self._members.group)

        def check() -> tuple[None, dict[str, str]]:
            if into is not None and (mesh is not None or placements is not None):
                raise TypeError("into has its own layouts; give it, or a mesh and placements")
            _check_options("restore", options, load if into is None else load_into)
            number = None if step is None else as_int(step, "step", least=0)
            return None, {"directory": str(self._files.directory), "step": str(number)}

        prepare_on_all_ranks("restore", self._ranks, check)
        stored = self._agreed_steps()
        steps = stored.copy() if step is None else [step]
        while steps:
            path = self.path(candidate := steps.pop())
            try:
                if into is None:
                    state = load(path, mesh, placements, group=self._group, **options)
                else:
                    state = load_into(path, into, group=self._group, **options)
                self._files.note_restored(int(candidate), stored)
                return state
            except CheckpointError as error:
                if not steps:
                    raise
                self._files.damaged.add(candidate)
                warn(f"{error}; falling back to step {steps[-1]}")
        return None

    def should_stop(self) -> bool:
        """Tell whether any rank got a signal, or time is nearly up. Collective."""
        reasons = [_SIGNAL + number for number in self._listener.heard.copy()]
        reason = np.array(max(reasons, default=_TIME if self._deadline.is_near() else 0))
        all_reduce(reason, "max", self._group)
        if reason and self._stop_reason is None:
            self._stop_reason = "time" if reason == _TIME else signal_name(int(reason) - _SIGNAL)
        return self._stop_reason is not None

    def wait(self) -> None:
        """Wait until an asynchronous save has ended, and raise its error if nothing else has."""
        if self._pending is not None:
            self._pending.report()

    def close(self) -> None:
        """Do `wait`, then give the signals back to their earlier handlers. It may be repeated."""
        try:
            self.wait()
        finally:
            self._listener.close()

    def _deadline_of(self, time_limit: Any) -> Deadline:
        if time_limit is None:
            return Deadline(None if self._members.position == 0 else float("inf"))
        if isinstance(time_limit, str | bytes) or not time_limit >= 0:
            raise ValueError(f"time_limit is a number of seconds, but it is {time_limit!r}")
        return Deadline(float(time_limit))

    def _agreed_steps(self) -> list[int]:
        """List the directory on one rank for all, as nodes may see a change at different times."""
        if self._members.position < 0:
            return []
        ranks = FileRanks(self._members.group, "restore from", str(self._files.directory))
        listed: list[int] = json.loads(ranks.from_leader(lambda: json.dumps(self._files.steps())))
        return listed


def _arrange(ranks: FileRanks, contents: Contents, parts: list[Part]) -> tuple[Sink, list[Part]]:
    sink = NativeSink(ranks.path, contents, Extras())
    sink.follows_link = False  # a step that is a link to another run's file must not replace that
    sink.removes_leftovers = False  # StepFiles.prepare does
    return sink, parts


def _check_options(method: str, options: dict[str, Any], function: Callable[..., Any]) -> None:
    """Refuse the options that a function lacks; calling it would raise on this rank alone."""
    parameters = inspect.signature(function).parameters.values()
    known = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY and p.name != "group"]
    for name in options:
        if name not in known:
            raise TypeError(
                f"{method} has no option {name!r}; it passes {', '.join(known)} on to "
                f"{function.__name__}"
            )

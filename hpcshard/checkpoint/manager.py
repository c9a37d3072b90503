"""CheckpointManager: numbered checkpoints in a directory, for jobs that may be stopped."""

from __future__ import annotations

import contextlib
import inspect
import json
import os
import re
import signal
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ..collectives.arrays import all_reduce
from ..collectives.groups import GroupLike, as_group
from ..execute.operation import Ranks, agreed, together
from ..layout.values import as_int
from ..runtime.tasks import Task
from ..storage.files import CheckpointError, as_path
from ..storage.temporary import TEMPORARY
from .background import BackgroundTask, finish_background_work
from .deadline import Deadline, slurm_seconds_left
from .loading.load import load
from .loading.load_into import load_into
from .moving.ranks import FileRanks
from .moving.transfer import WriteOptions
from .save import save, save_with
from .signals import Listener, signal_name

_NAME = re.compile(r"step-(\d{9}|[1-9]\d{9,})\.h5", re.ASCII)
_TIME, _SIGNAL = 1, 2  # reasons to stop; a signal adds its number, and the highest reason counts


class CheckpointManager:
    """Keeps the latest checkpoints of a job, restores the best one, and says when to stop.

    Make it on all ranks of ``group``, in the main thread; that needs no communication. A directory
    serves one job at a time. As a context manager, it calls `close` at the end.

    Args:
        directory: Where the files go; it is created when needed.
        keep: How many checkpoints to keep, or None for all.
        signals: The signals that `should_stop` reports. Until `close`, they do not end the process.
        time_limit: Seconds from now at which the job must have ended; by default SLURM's limit.
    """

    def __init__(
        self,
        directory: Any,
        keep: int | None = 3,
        *,
        group: GroupLike = None,
        signals: Iterable[int] = (signal.SIGTERM, signal.SIGUSR1),
        time_limit: float | None = None,
    ) -> None:
        self._group, self._members = group, as_group(group)
        self._ranks = Ranks(self._members.channel, always_checked=True)
        self._stop_reason: str | None = None
        self._damaged: set[int] = set()
        self._passed_over: set[int] = set()
        self._warned_of: set[int] = set()
        self._pending: BackgroundTask | None = None
        self._directory = Path(as_path(directory))
        self._keep = None if keep is None else as_int(keep, "keep", least=1)
        self._deadline = Deadline(self._seconds_left(time_limit))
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
        return self._directory / f"step-{as_int(step, 'step', least=0):09d}.h5"

    def latest_step(self) -> int | None:
        """Return the newest step that `restore` has not found damaged. No communication."""
        return max(set(self._steps()) - self._damaged, default=None)

    def save(self, step: int, state: Any, **options: Any) -> Task[None]:
        """Save a step, then remove the oldest ones. Collective; it takes the options of `save`.

        It first waits for the save before it, and raises that one's error if nothing else has.
        """
        if self._pending is not None:
            self._pending.join()
        async_op, started = options.pop("async_op", False), time.monotonic()

        def after_commit() -> None:
            self._set_aside(step)
            self._remove_old(step)

        def on_success() -> None:
            self._passed_over = set()
            self._damaged.discard(step)
            self._deadline.note_save(time.monotonic() - started)

        with together("save", self._ranks):
            step = as_int(step, "step", least=0)
            _check_options("save", options, save)
            how = WriteOptions(before=self._tidy, after_commit=after_commit, **options)
            self._warn_of_later_steps(step)
        task = save_with(how, self.path(step), state, self._group, async_op, on_success)
        self._pending = task if isinstance(task, BackgroundTask) else None
        return task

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
            step: Load this step and no other. If the job goes on to save a step below the later
                ones, those get the suffix ``.superseded``.
            into: A state to fill, as by `load_into`. The other arguments are those of `load`.
        """
        finish_background_work()

        def check() -> tuple[None, dict[str, str]]:
            if into is not None and (mesh is not None or placements is not None):
                raise TypeError("into has its own layouts; give it, or a mesh and placements")
            _check_options("restore", options, load if into is None else load_into)
            number = None if step is None else as_int(step, "step", least=0)
            return None, {"directory": str(self._directory), "step": str(number)}

        agreed("restore", self._ranks, check)
        stored = self._agreed_steps()
        steps = stored.copy() if step is None else [step]
        while steps:
            path = self.path(candidate := steps.pop())
            try:
                if into is None:
                    state = load(path, mesh, placements, group=self._group, **options)
                else:
                    state = load_into(path, into, group=self._group, **options)
                self._passed_over = {later for later in stored if later > candidate}
                self._damaged.discard(candidate)
                return state
            except CheckpointError as error:
                if not steps:
                    raise
                self._damaged.add(candidate)
                warnings.warn(f"{error}; falling back to step {steps[-1]}", stacklevel=2)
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

    def _seconds_left(self, time_limit: Any) -> float:
        if time_limit is None:
            return slurm_seconds_left() if self._members.position == 0 else float("inf")
        if isinstance(time_limit, str | bytes) or not time_limit >= 0:
            raise ValueError(f"time_limit is a number of seconds, but it is {time_limit!r}")
        return float(time_limit)

    def _steps(self) -> list[int]:
        try:
            names = os.listdir(self._directory)
        except FileNotFoundError:
            return []
        return sorted(int(found[1]) for found in map(_NAME.fullmatch, names) if found)

    def _agreed_steps(self) -> list[int]:
        """List the directory on one rank for all, as nodes may see a change at different times."""
        if self._members.position < 0:
            return []
        ranks = FileRanks(self._members.channel, "restore from", str(self._directory))
        listed: list[int] = json.loads(ranks.from_leader(lambda: json.dumps(self._steps())))
        return listed

    def _warn_of_later_steps(self, step: int) -> None:
        """Say, once, that `restore` would prefer a stored step to the one that is being saved."""
        try:
            latest = max(set(self._steps()) - self._passed_over - self._damaged, default=step)
        except OSError:  # the save itself tells all ranks
            return
        if latest > step and latest not in self._warned_of and self._members.position >= 0:
            warnings.warn(
                f"saving step {step}, but {str(self._directory)!r} holds the later step {latest}, "
                "which restore would resume instead; give a new run a directory of its own, or "
                "go back with restore(step=...), which has the later steps set aside",
                stacklevel=3,
            )
            self._warned_of.add(latest)

    def _tidy(self) -> None:
        """Make the directory, and remove what killed saves have left in it."""
        self._directory.mkdir(parents=True, exist_ok=True)
        for leftover in self._directory.glob(f".step-*.h5.*{TEMPORARY}"):
            with contextlib.suppress(OSError):
                leftover.unlink()

    def _set_aside(self, newest: int) -> None:
        """After going back to an earlier step, keep `restore` from the abandoned run."""
        for step in sorted(self._passed_over):  # upwards: a kill never leaves a middle one on top
            if step > newest:
                with contextlib.suppress(FileNotFoundError):
                    self.path(step).rename(f"{self.path(step)}.superseded")

    def _remove_old(self, newest: int) -> None:
        """Keep the step just saved and the sound ones before it. Later steps are left alone."""
        if self._keep is None:
            return
        earlier = [step for step in self._steps() if step < newest]
        kept = [*(step for step in earlier if step not in self._damaged), newest][-self._keep :]
        for step in earlier:
            if step < kept[0]:
                with contextlib.suppress(OSError):  # the new checkpoint stands all the same
                    self.path(step).unlink()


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

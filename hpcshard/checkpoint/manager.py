"""CheckpointManager: numbered checkpoints in a directory, for jobs that may be stopped."""

from __future__ import annotations

import inspect
import json
import math
from collections.abc import Callable, Iterable
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ..collectives.arrays import all_reduce_for
from ..collectives.groups import GroupLike, as_members
from ..engine.operation import Callers, prepare_on_all_ranks
from ..layout.values import as_int
from ..runtime.call_names import in_place_of
from ..runtime.caller import warn
from ..runtime.process.interrupts import INTERRUPTS
from ..runtime.process.workers import STOP_SIGNALS
from ..runtime.tasks import Task
from ..storage.files import CheckpointError, as_path
from .background import BackgroundTask, finish_saves, saves_under_way
from .deadline import Deadline, as_seconds
from .loading.load import load
from .loading.load_into import load_into
from .metrics import as_metric
from .moving.ranks import FileRanks
from .save import save
from .signals import Listener, signal_name
from .step_save import StepSave
from .steps import Policy, StepFiles
from .writing import SaveRequest, submit_save

# Reasons to save, of which the highest counts. From _TIME on, they are reasons to stop as well.
_INTERVAL, _TIME, _SIGNAL = 1, 2, 3  # a signal adds its number


class CheckpointManager:
    """Keeps a job's checkpoints in a directory, restores one, and says when to save and to stop.

    Make it on all ranks of ``group``, in the main thread; that is not collective. A directory
    serves one job at a time. As a context manager, it calls `close` at the end.

    Args:
        directory: Where the files go; it is created when needed.
        keep: How many of the newest checkpoints to keep, or None for all.
        interval: Seconds, or a timedelta, after which `should_save` asks for the next save.
        keep_every: Also keep the steps that are multiples of this.
        keep_best: Also keep so many steps with the lowest ``metric``; see `save`.
        signals: The signals that `should_stop` reports. Until `close`, they end neither the process
            nor its multiprocessing workers.
        time_limit: Seconds from now at which the job must have ended; by default SLURM's limit.
            Time in which the job is suspended counts neither here nor in ``interval``.

    >>> with hs.CheckpointManager("run", keep=1, keep_best=1) as manager:
    ...     for step, loss in enumerate([0.9, 0.2, 0.5, 0.4]):
    ...         _ = manager.save(step, {"step": step}, metric=loss)
    ...     manager.restore(), manager.restore(step="best")
    ({'step': 3}, {'step': 1})
    """

    def __init__(
        self,
        directory: Any,
        keep: int | None = 3,
        *,
        interval: float | timedelta | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        group: GroupLike = None,
        signals: Iterable[int] = STOP_SIGNALS,
        time_limit: float | timedelta | None = None,
    ) -> None:
        self._group, self._members = group, as_members(group)
        self._ranks = Callers(self._members.group, always_checked=True)
        self._stop_reason: str | None = None
        self._pending: BackgroundTask | None = None
        policy = Policy(
            None if keep is None else as_int(keep, "keep", least=1),
            None if keep_every is None else as_int(keep_every, "keep_every", least=1),
            None if keep_best is None else as_int(keep_best, "keep_best", least=0),
        )
        self._files = StepFiles(Path(as_path(directory)), policy)
        self._interval = math.inf if interval is None else as_seconds(interval, "interval")
        self._deadline = Deadline(self._seconds_left(time_limit), keeps_time=interval is not None)
        self._saved_at = self._pending_since = self._deadline.now()
        self._listener = Listener(signals)

    def __enter__(self) -> CheckpointManager:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def stop_reason(self) -> str | None:
        """Why the job is to stop: "time", or a signal's name such as "SIGTERM".

        It is None until `should_stop` or `should_save` finds that, and the same on all ranks.
        """
        return self._stop_reason

    def path(self, step: int) -> Path:
        """Return the file of a step.

        Not collective.

        >>> hs.CheckpointManager("run", signals=()).path(20).name
        'step-000000020.h5'
        """
        return self._files.path(as_int(step, "step", least=0))

    def latest_step(self) -> int | None:
        """Return the newest step that `restore` has not found damaged. Not collective.

        It first waits for asynchronous saves of steps.

        >>> manager = hs.CheckpointManager("run", signals=())
        >>> _ = manager.save(20, {"w": np.ones(3)})
        >>> manager.latest_step()
        20
        """
        finish_saves(self._files.all)
        return max(set(self._files.steps()) - self._files.damaged, default=None)

    @INTERRUPTS
    def save(self, step: int, state: Any, *, metric: Any = None, **options: Any) -> Task[None]:
        """Save a step, then remove those that are not kept. Collective; it takes `save`'s options.

        It first waits for the save before it. If that has failed unnoticed, this one is written,
        and then raises that error. Once `should_stop` has been true, replicas that differ do not
        keep the step from being written: it has the first rank's values, no older step is removed
        for it, and the error comes after.

        The steps of an abandoned run get the suffix ``.superseded``, and are never removed: those
        that `restore` passed over, and those above this one. If a manager that has neither
        restored nor saved finds this step or a later one, that goes for all steps in the directory.

        Args:
            metric: A number by which ``keep_best`` and ``restore(step="best")`` judge the step; the
                lowest is the best, and NaN the worst. An array or a tensor of one element will do.
                Some ranks may give None, and the others must agree, as replicas must. A step that
                is saved again without a metric keeps the one that it had.

        >>> manager = hs.CheckpointManager("run", keep=1, keep_every=20, signals=())
        >>> for step in (10, 20, 30, 35):
        ...     _ = manager.save(step, {"w": np.full(3, step)})
        >>> [step for step in range(40) if manager.path(step).exists()]
        [20, 35]
        """
        if self._pending is not None:
            self._pending.join()
        async_op, started = options.get("async_op", False), self._deadline.now()

        def request() -> SaveRequest:
            value = as_metric(metric)  # before the checks that may fail, since it may be collective
            number, is_last = as_int(step, "step", least=0), self._stop_reason is not None
            _check_options("save", options, save)
            saving = StepSave(self._files, self._members, number, value, is_last=is_last)

            def on_success() -> None:
                now = self._deadline.now()
                self._deadline.note_save(now - started)
                self._saved_at = started if async_op else now
                saving.finish()

            return saving.request(state, options)._replace(on_success=on_success)

        task = submit_save("save", self._members, async_op, request)
        self._pending = task if isinstance(task, BackgroundTask) else None
        self._pending_since = started
        return task

    @INTERRUPTS
    @in_place_of("load", "load_into")
    def restore(
        self,
        mesh: Any = None,
        placements: Any = None,
        *,
        step: int | Literal["best"] | None = None,
        into: Any = None,
        **options: Any,
    ) -> Any:
        """Load the newest checkpoint that is whole, or return None if there is none at all.

        Collective. It warns of each damaged one that it passes over, and raises if all are damaged.

        Args:
            step: Load this step and no other; or with "best", the whole one with the lowest metric.
                If the job goes on to save, the later steps get the suffix ``.superseded``.
            into: A state to fill, as by `load_into`. The other arguments are those of `load`.

        >>> manager = hs.CheckpointManager("run", signals=())
        >>> state = {"w": np.zeros(2), "step": 0}
        >>> manager.restore(into=state) is None
        True
        >>> _ = manager.save(5, {"w": np.ones(2), "step": 5})
        >>> manager.restore(into=state)
        {'w': array([1., 1.]), 'step': 5}
        """
        finish_saves(self._files.all, self._members.group)

        def check() -> tuple[int | str | None, dict[str, str]]:
            if into is not None and (mesh is not None or placements is not None):
                raise TypeError("into has its own layouts; give it, or a mesh and placements")
            _check_options("restore", options, load if into is None else load_into)
            if isinstance(step, str) and step != "best":
                raise ValueError(f"step must be an integer or 'best', not {step!r}")
            wanted = step if isinstance(step, str | None) else as_int(step, "step", least=0)
            return wanted, {"directory": str(self._files.directory), "step": str(wanted)}

        wanted = prepare_on_all_ranks("restore", self._ranks, check)
        stored, steps = self._candidates(wanted)
        while steps:
            path = self.path(candidate := steps.pop(0))
            try:
                if into is None:
                    state = load(path, mesh, placements, group=self._group, **options)
                else:
                    state = load_into(path, into, group=self._group, **options)
                self._files.note_restored(candidate, stored)
                self._saved_at = self._deadline.now()
                return state
            except CheckpointError as error:
                if not steps:
                    raise
                self._files.damaged.add(candidate)
                warn(f"{error}; falling back to step {steps[0]}")
        return None

    def should_save(self) -> bool:
        """Tell whether ``interval`` has passed since the last save, or `should_stop` is true.

        Collective, with one answer on all ranks. Before the first save, the time counts from
        `restore`, or else from the making of the manager. A save that has failed does not count.

        >>> with hs.CheckpointManager("run", interval=1800) as manager:
        ...     manager.should_save()
        False
        """
        is_saving = self._pending in saves_under_way(self._members.group)
        since = self._pending_since if is_saving else self._saved_at
        is_due = self._deadline.now() - since >= self._interval
        return self._ask_all_ranks("should_save", is_due=is_due)

    def should_stop(self) -> bool:
        """Tell whether any rank got a signal, or time is nearly up. Collective.

        >>> import signal
        >>> with hs.CheckpointManager("run") as manager:
        ...     if hs.get_rank() == 0:
        ...         signal.raise_signal(signal.SIGUSR1)
        ...     manager.should_stop(), manager.stop_reason
        (True, 'SIGUSR1')
        """
        return self._ask_all_ranks("should_stop", is_due=False)

    def wait(self) -> None:
        """Wait until an asynchronous save has ended, and raise its error if nothing else has.

        Not collective.

        >>> manager = hs.CheckpointManager("run", signals=())
        >>> _ = manager.save(5, {"w": np.ones(2)}, async_op=True)
        >>> manager.wait()
        >>> manager.path(5).exists()
        True
        """
        if self._pending is not None:
            self._pending.report()

    def close(self) -> None:
        """Do `wait`, then give the signals back to their earlier handlers. It may be repeated.

        Not collective.

        >>> manager = hs.CheckpointManager("run")
        >>> _ = manager.save(5, {"w": np.ones(2)}, async_op=True)
        >>> manager.close()
        """
        try:
            self.wait()
        finally:
            self._listener.close()

    def _ask_all_ranks(self, name: str, *, is_due: bool) -> bool:
        """Tell whether the job is to stop, or any rank finds that a save is due."""
        reasons = [_SIGNAL + number for number in self._listener.heard.copy()]
        mine = max(reasons, default=_TIME if self._deadline.is_near(name) else int(is_due))
        all_reduce_for(name, found := np.array(mine), "max", self._group)
        if (reason := int(found)) >= _TIME and self._stop_reason is None:
            self._stop_reason = "time" if reason == _TIME else signal_name(reason - _SIGNAL)
        return reason == _INTERVAL or self._stop_reason is not None

    def _seconds_left(self, time_limit: Any) -> float | None:
        if time_limit is None:  # one rank asks SLURM
            return None if self._members.position == 0 else math.inf
        return as_seconds(time_limit, "time_limit")

    def _candidates(self, wanted: int | str | None) -> tuple[list[int], list[int]]:
        """Return the stored steps, and those that `restore` is to try, in order.

        One rank looks for all, as nodes may see a change at different times.
        """
        files = self._files
        if self._members.position < 0:
            return [], []

        def look() -> str:
            stored = files.steps()
            own = sorted(set(stored) - files.superseded_among(stored))
            return json.dumps([own, stored, *files.ranking(own if wanted == "best" else [])])

        ranks = FileRanks(self._members.group, "restore", str(files.directory))
        own, stored, ranked, unreadable = json.loads(ranks.from_leader(look))
        if wanted != "best":
            return stored, own[::-1] if wanted is None else [int(wanted)]
        if stored and not ranked:
            why = next(iter(unreadable.values()), "none has a metric; give save a metric=")
            raise CheckpointError(f"cannot restore the best step of {ranks.path!r}: {why}")
        for why in unreadable.values():
            warn(f"{why}; choosing the best of the other steps")
        return stored, ranked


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

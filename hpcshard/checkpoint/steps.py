"""A manager's directory: which of its steps belong to this run, and which are kept."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from ..storage.disk.aside import aside_name, set_aside
from ..storage.file_set import FileSet
from ..storage.files import CheckpointError
from ..storage.temporary import TEMPORARY
from .metrics import best_first
from .step_attrs import StepAttrs, StepAttrsCache

_NAME = re.compile(r"step-(\d{9}|[1-9]\d{9,})\.h5", re.ASCII)


class Policy(NamedTuple):
    """The manager's ``keep``, ``keep_every`` and ``keep_best``."""

    newest: int | None
    every: int | None
    best: int | None


class StepFiles:
    """The files of the steps. All ranks note what happens, and the leading one changes the files.

    A job resumes the highest step. So another run's steps are set aside after the commit, from the
    lowest up: until the last has gone, a kill leaves that run's newest step on top. If the new
    step is on top at once, its file names the others, so that the next job knows them.
    """

    def __init__(self, directory: Path, policy: Policy) -> None:
        self.directory, self._policy = directory, policy
        self._attrs = StepAttrsCache()
        self.all = FileSet(str(self.path(0)), _NAME)
        self.damaged: set[int] = set()
        self._current: int | None = None  # the step that was last restored or saved
        self._passed_over: set[int] = set()
        self._abandoned: set[int] = set()

    def path(self, step: int) -> Path:
        """Return the file of a step."""
        return self.directory / f"step-{step:09d}.h5"

    def steps(self) -> list[int]:
        """List the stored steps in order."""
        try:
            names = os.listdir(self.directory)
        except FileNotFoundError:
            return []
        return sorted(int(found[1]) for found in map(_NAME.fullmatch, names) if found)

    def ranking(self, steps: list[int]) -> tuple[list[int], dict[int, str]]:
        """List the steps that have a metric, best first; and say why any cannot be read."""
        metrics, unreadable = {}, {}
        for step in steps:
            try:
                if (metric := self._attrs.of(self.path(step)).metric) is not None:
                    metrics[step] = metric
            except CheckpointError as error:
                unreadable[step] = str(error)
        return best_first(metrics), unreadable

    def superseded_among(self, stored: list[int]) -> set[int]:
        """Return the steps that the save of the newest was to set aside when it was killed."""
        return set(self._attrs_of(stored[-1]).supersedes).intersection(stored) if stored else set()

    def attrs_for(self, step: int, metric: float | None) -> StepAttrs:
        """Find the steps of other runs, and return what the file of a new step is to note."""
        stored = self.steps()
        self._abandoned = {k for k in stored if k >= step or k in self._passed_over}
        if self._current is None and self._abandoned:  # a new run, so none of them is its own
            self._abandoned = set(stored)
        elif not self._passed_over:
            self._abandoned |= self.superseded_among(stored)
        if metric is None and step == self._current:
            metric = self._attrs_of(step).metric
        return StepAttrs(metric, tuple(sorted(k for k in self._abandoned if k < step)))

    def note_restored(self, step: int, stored: list[int]) -> None:
        """Go on from a step. The later ones among ``stored`` are then no part of this run."""
        self._current, self._passed_over = step, {later for later in stored if later > step}
        self.damaged.discard(step)

    def note_saved(self, step: int) -> None:
        """Go on from a step whose save has succeeded."""
        self.damaged = {k for k in self.damaged - self._passed_over if k < step}
        self._current, self._passed_over = step, set()

    def prepare(self) -> None:
        """Make the directory, and remove what killed saves have left in it."""
        self.directory.mkdir(parents=True, exist_ok=True)
        for leftover in self.directory.glob(f".step-*.h5.*{TEMPORARY}"):
            with contextlib.suppress(OSError):
                leftover.unlink()

    def before_commit(self, step: int) -> None:
        """Save the step of another run that the commit would replace."""
        if step in self._abandoned and step != self._current:
            path = str(self.path(step))
            try:  # with a second name, the step exists at every moment
                os.link(path, aside_name(path), follow_symlinks=False)
            except OSError:  # the file system has no hard links, or the file is another user's
                set_aside(path)

    def set_others_aside(self, step: int) -> None:
        """Set aside the steps of other runs that `attrs_for` has found."""
        for other in sorted(self._abandoned - {step}):
            with contextlib.suppress(FileNotFoundError):
                set_aside(str(self.path(other)))

    def after_commit(self, step: int) -> None:
        """Set the steps of other runs aside, and remove those of this run that are not kept.

        What is kept follows from the files alone, so the next save makes up for a kill.
        """
        self.set_others_aside(step)
        stored = [*(k for k in self.steps() if k < step), step]
        for old in sorted(set(stored) - self._kept(stored)):
            with contextlib.suppress(OSError):  # the new checkpoint stands all the same
                self.path(old).unlink()
            self._attrs.forget(self.path(old))

    def _attrs_of(self, step: int) -> StepAttrs:
        try:
            return self._attrs.of(self.path(step))
        except CheckpointError:
            return StepAttrs()

    def _kept(self, stored: list[int]) -> set[int]:
        """Apply the policy to some steps, of which the last is new. Damaged ones take no place."""
        newest, every, best = self._policy
        if newest is None:
            return set(stored)
        damaged = self.damaged - {stored[-1]}
        kept = _leading(stored[::-1], newest, damaged)
        if every:
            kept |= {step for step in stored if step % every == 0}
        if best:
            ranked, unreadable = self.ranking(stored)
            kept |= _leading(ranked, best, damaged) | unreadable.keys()
        return kept


def _leading(steps: list[int], count: int, damaged: set[int]) -> set[int]:
    """Take steps from the start of a list, until so many of them are sound."""
    sound = [place for place, step in enumerate(steps) if step not in damaged]
    return set(steps[: sound[count - 1] + 1] if len(sound) >= count else steps)

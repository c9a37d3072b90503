"""A manager's directory: which of its steps belong to this run, and which are kept."""

import contextlib
import os
import re
from pathlib import Path

from ..storage.disk.aside import aside_name, set_aside
from ..storage.file_set import FileSet
from ..storage.temporary import TEMPORARY

_NAME = re.compile(r"step-(\d{9}|[1-9]\d{9,})\.h5", re.ASCII)


class StepFiles:
    """The files of the steps. All ranks note what happens, and the leading one changes the files.

    A job resumes the highest step. So another run's steps are set aside after the commit, from the
    lowest up: until the last has gone, a kill leaves that run's newest step on top.
    """

    def __init__(self, directory: Path, keep: int | None) -> None:
        self.directory, self._keep = directory, keep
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
        """Find the steps of other runs, and save the one that the commit would replace."""
        stored = set(self.steps())
        self._abandoned = {k for k in stored if k >= step or k in self._passed_over}
        if self._current is None and self._abandoned:  # a new run, so none of them is its own
            self._abandoned = stored
        if step in self._abandoned and step != self._current:
            path = str(self.path(step))
            try:  # with a second name, the step exists at every moment
                os.link(path, aside_name(path), follow_symlinks=False)
            except OSError:  # the file system has no hard links, or the file is another user's
                set_aside(path)

    def set_others_aside(self, step: int) -> None:
        """Set aside the steps of other runs that `before_commit` has found."""
        for other in sorted(self._abandoned - {step}):
            with contextlib.suppress(FileNotFoundError):
                set_aside(str(self.path(other)))

    def after_commit(self, step: int) -> None:
        """Set the steps of other runs aside, and remove the oldest of this run's."""
        self.set_others_aside(step)
        if self._keep is None:
            return
        earlier = [k for k in self.steps() if k < step]
        kept = [*(k for k in earlier if k not in self.damaged), step][-self._keep :]
        for old in earlier:
            if old < kept[0]:
                with contextlib.suppress(OSError):  # the new checkpoint stands all the same
                    self.path(old).unlink()

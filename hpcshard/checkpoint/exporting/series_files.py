"""The numbered files of a series and their times, as one process sees them."""

import math
import os
import re
from typing import NamedTuple

from ...storage.disk.aside import set_aside
from ...storage.file_set import FileSet
from ...storage.files import CheckpointError, reason
from ...storage.hdf5.attributes import attributes_of
from ...storage.hdf5.foreign import Datasets
from ...storage.temporary import remove_leftovers_in
from .dates import MARK, Clock, Date
from .times import is_same_time

TIME = "time"

_NAME = re.compile(r"time-(\d{9})\.nc", re.ASCII)


class _Stored(NamedTuple):
    """The time of a file."""

    number: float
    clock: Clock
    is_date: bool


class SeriesFiles:
    """A series' directory. "Before" and "after" are meant in the direction of the run.

    Listing it takes longer with every file, so an append that follows another does not.
    """

    def __init__(self, directory: str, clock: Clock, *, descending: bool) -> None:
        self.directory, self.descending = directory, descending
        self.clock = clock
        """What the user has said of the time's units."""
        self._known: dict[tuple[int, int, int], _Stored] = {}
        self._last: int | None = None  # the highest number, when it was last looked for
        self._is_tidy = False
        self.all = FileSet(self._path(0), _NAME)

    def prepare(self) -> None:
        """Make the directory. The first time, remove what killed appends have left in it."""
        os.makedirs(self.directory, exist_ok=True)
        if not self._is_tidy:
            remove_leftovers_in(self.directory, r"\.time-\d{9}\.nc\.")
            self._is_tidy = True

    def times(self) -> list[float]:
        """List the stored times in the order of their files: all as dates, if any is one."""
        return self._times_of(self._numbers())

    def misfit(self, time: float) -> str:
        """Say why the stored times cannot be continued: they run the other way, or are unlike."""
        numbers = self._last_two()
        try:
            last = self._times_of(numbers)
            for number in numbers:
                self._time_of(number, time)
        except ValueError as error:
            return str(error)
        if len(last) < 2 or (last[1] < last[0]) == self.descending:
            return ""
        return (
            f"the times in {self.directory!r} end with {last[0]} and {last[1]}, but this series "
            f"has descending={self.descending}; make it with descending={not self.descending}, "
            "or give it a directory of its own"
        )

    def out_of_order(self, time: float) -> str:
        """Say why a time cannot follow the stored ones, if it cannot."""
        numbers = self._numbers_from(time)
        if self._count_kept(numbers, time, inclusive=True) == len(numbers):
            return ""
        return (
            f"each time of a series must be {'less' if self.descending else 'greater'} than the "
            f"one before by more than roundoff, but {time} follows "
            f"{self._time_of(numbers[-1], time)} in {self.directory!r}; give all arrays of a "
            "time in one append. To write times anew, call rewind with the last one to keep. For "
            f"a run in the other direction, make the Series with descending={not self.descending}"
        )

    def path_for(self, time: float) -> str:
        """Name the file after that of the last time before ``time``."""
        numbers = self._numbers_from(time)
        count = self._count_kept(numbers, time, inclusive=True)
        return self._path(numbers[count - 1] + 1 if count else 0)

    def set_aside(self, time: float, *, inclusive: bool) -> None:
        """Rename the files after a time, and if ``inclusive`` its own.

        The last goes first, so that a kill never leaves a gap.
        """
        numbers = self._numbers_from(time)
        for number in reversed(numbers[self._count_kept(numbers, time, inclusive=inclusive) :]):
            set_aside(self._path(number))

    def _count_kept(self, numbers: list[int], time: float, *, inclusive: bool) -> int:
        """Count the files that `set_aside` leaves. It opens only those near the end, or after."""
        for place in reversed(range(len(numbers))):
            stored = self._time_of(numbers[place], time)
            around = numbers[max(place - 1, 0) : place] + numbers[place + 1 : place + 2]
            if is_same_time(time, stored, (self._time_of(number, time) for number in around)):
                is_kept = not inclusive
            else:
                is_kept = (stored > time) == self.descending
            if is_kept:
                return place + 1
        return 0

    def _path(self, number: int) -> str:
        return os.path.join(self.directory, f"time-{number:09d}.nc")

    def _numbers_from(self, time: float) -> list[int]:
        """List the last files, at least as far back as the last one before ``time``."""
        last = self._last_two()
        follows = self._count_kept(last, time, inclusive=True) == len(last)
        return last if follows else self._numbers()

    def _last_two(self) -> list[int]:
        """Find the last files where they were, or one further on. Failing that, list them all."""
        if self._last is not None:
            self._last += self._exists(self._last + 1)
            last = list(range(max(self._last - 1, 0), self._last + 1))
            if all(map(self._exists, last)) and not self._exists(self._last + 1):
                return last
        last = self._numbers()[-2:]
        self._last = last[-1] if last else None
        return last

    def _exists(self, number: int) -> bool:
        return os.path.lexists(self._path(number))

    def _numbers(self) -> list[int]:
        try:
            names = os.listdir(self.directory)
        except FileNotFoundError:
            return []
        return sorted(int(found[1]) for found in map(_NAME.fullmatch, names) if found)

    def _times_of(self, numbers: list[int]) -> list[float]:
        like = Date() if any(self._stored(number).is_date for number in numbers) else 0.0
        return [self._time_of(number, like) for number in numbers]

    def _time_of(self, number: int, like: float) -> float:
        """Return a file's time as a date or as a number, whichever another time is."""
        stored = self._stored(number)
        if isinstance(like, Date):
            try:
                return stored.clock.date_of(stored.number)
            except ValueError as error:
                raise ValueError(
                    f"the time of {self._path(number)!r} is no date: {error}"
                ) from None
        if stored.is_date and math.isfinite(like) and stored.clock.units != self.clock.units:
            raise ValueError(
                f"the times in {self.directory!r} are dates, such as "
                f"{stored.clock.date_of(stored.number)}, so {like} cannot be one of them; give a "
                "numpy.datetime64"
            )
        return float(stored.number)

    def _stored(self, number: int) -> _Stored:
        path = self._path(number)
        try:
            status = os.stat(path)
            if (stamp := (number, status.st_ino, status.st_mtime_ns)) not in self._known:
                with Datasets(path) as datasets:
                    attrs, _ = attributes_of(variable := datasets.file[TIME])
                    value = variable[0].item() if MARK in attrs else float(variable[0])
                    self._known[stamp] = _Stored(value, Clock.of(attrs), MARK in attrs)
        except (KeyError, OSError, RuntimeError, TypeError, ValueError, IndexError) as error:
            raise CheckpointError(
                f"the time of {path!r} cannot be read ({reason(error)}); move that file away"
            ) from error
        return self._known[stamp]

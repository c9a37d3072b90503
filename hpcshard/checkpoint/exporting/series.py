"""Series: a simulation's output, as one netCDF-4 file for each time."""

import contextlib
import functools
import itertools
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...collectives.groups import GroupLike, as_group
from ...runtime.tasks import Task
from ...storage.contents import ArrayEntry, Contents, array_entry
from ...storage.disk.draft import sync_folder
from ...storage.files import CheckpointError, as_path, reason
from ...storage.formats import exporting_sink
from ...storage.hdf5.foreign import Datasets
from ...storage.names import plain
from ...storage.sink import Sink
from ..background import finish_background_work
from ..moving.ranks import FileRanks
from ..moving.transfer import WriteOptions
from ..moving.waves import Part
from ..writing import Order, submit_order
from .arguments import Request, request_of, state_of
from .labels import extras_of

_TIME = "time"
_NAME = re.compile(r"time-(\d{9})\.nc", re.ASCII)


class Series:
    """Writes one netCDF-4 file for each time, so that a kill spoils none of the earlier ones.

    The files are ``time-000000000.nc`` and so on, and each array in them has a first axis ``time``
    of length 1. Make it on all ranks of ``group``; that needs no communication. A directory serves
    one job at a time.

    Args:
        directory: Where the files go; it is created when needed.
        dims: As for `export`, without the time. So are ``coords``, ``attrs`` and ``compression``.
            ``attrs["time"]`` may give the time's units.
    """

    def __init__(
        self,
        directory: Any,
        *,
        dims: Mapping[str, Sequence[str]] | Sequence[str] | None = None,
        coords: Mapping[str, Any] | None = None,
        attrs: Mapping[str, Mapping[str, Any]] | None = None,
        compression: str | None = None,
        group: GroupLike = None,
    ) -> None:
        self._directory, self._members = as_path(directory), as_group(group)
        self._request = _without_time(request_of(dims, coords, attrs, compression))
        self._known: dict[tuple[int, int, int], float] = {}

    def __repr__(self) -> str:
        return f"Series({self._directory!r})"

    @property
    def times(self) -> list[float]:
        """The stored times in order, once asynchronous appends have ended. No communication."""
        finish_background_work()
        return [self._time_of(number) for number in self._numbers()]

    def append(self, time: float, arrays: Mapping[str, Any], async_op: bool = False) -> Task[None]:
        """Write the arrays of one time. Collective.

        The files of that time and of later ones, which a restarted run finds, get the suffix
        ``.superseded`` once the new one is written.
        """

        def order() -> Order:
            moment = _as_time(time)
            request = self._request._replace(
                coords={_TIME: np.array([moment]), **self._request.coords}
            )
            options = WriteOptions(
                before=functools.partial(os.makedirs, self._directory, exist_ok=True),
                before_commit=functools.partial(self._set_aside, moment),
            )
            facts = {_TIME: repr(moment), **request.facts()}
            arrange = functools.partial(self._arrange, request, moment)
            return Order(state_of(arrays, request.coords), self._directory, facts, arrange, options)

        return submit_order("export", self._members, async_op, order)

    def _arrange(
        self, request: Request, time: float, ranks: FileRanks, contents: Contents, parts: list[Part]
    ) -> tuple[Sink, list[Part]]:
        """Name the file, and give all arrays but the coordinates their first axis."""
        ranks.path = ranks.from_leader(lambda: self._path(self._number_for(time)))
        extras, entries, timed = extras_of(request, contents, strict=False), {}, []
        for part in parts:
            old = part.entry
            axes = extras.dims.get(old.path, ("",) * len(old.shape))
            if axes != (plain(old.keys[-1]),):
                extras.dims[old.path] = (_TIME, *axes)
                new = array_entry(old.keys, old.path, old.kind, (1, *old.shape), old.dtype)
                part = Part(new, (0, *part.selection), part.layout)
            entries[old.keys] = part.entry
            timed.append(part)
        contents.entries = [
            entries[e.keys] if isinstance(e, ArrayEntry) else e for e in contents.entries
        ]
        sink = exporting_sink(ranks.path, contents, extras)
        sink.follows_link = False  # a link to another run's file is set aside like any other
        return sink, timed

    def _path(self, number: int) -> str:
        return os.path.join(self._directory, f"time-{number:09d}.nc")

    def _numbers(self) -> list[int]:
        try:
            names = os.listdir(self._directory)
        except FileNotFoundError:
            return []
        return sorted(int(found[1]) for found in map(_NAME.fullmatch, names) if found)

    def _time_of(self, number: int) -> float:
        path = self._path(number)
        try:
            status = os.stat(path)
            if (stamp := (number, status.st_ino, status.st_mtime_ns)) not in self._known:
                with Datasets(path) as datasets:
                    self._known[stamp] = float(datasets.file[_TIME][0])
        except (KeyError, OSError, RuntimeError, TypeError, ValueError, IndexError) as error:
            raise CheckpointError(
                f"the time of {path!r} cannot be read ({reason(error)}); move that file away"
            ) from error
        return self._known[stamp]

    def _number_for(self, time: float) -> int:
        """Return the number after that of the last earlier time."""
        earlier = (n for n in reversed(self._numbers()) if self._time_of(n) < time)
        return next(earlier, -1) + 1

    def _set_aside(self, time: float) -> None:
        """Rename from the last file down, so that a kill never leaves a gap."""
        first = self._number_for(time)
        for path in [self._path(n) for n in reversed(self._numbers()) if n >= first]:
            names = (f"{path}.superseded{f'-{k}' if k > 1 else ''}" for k in itertools.count(1))
            os.rename(path, next(itertools.filterfalse(os.path.lexists, names)))
            sync_folder(self._directory)


def _without_time(request: Request) -> Request:
    """Drop the time from dimension names that begin with it, and refuse any other use."""
    dims = {name: axes[axes[:1] == (_TIME,) :] for name, axes in request.dims.items()}
    if _TIME in request.coords or any(_TIME in axes for axes in dims.values()):
        raise ValueError(
            "a series adds the first dimension, 'time', and its coordinate itself; "
            "leave that name out of dims and coords"
        )
    return request._replace(dims=dims)


def _as_time(time: Any) -> float:
    moment = math.nan
    if not isinstance(time, str | bytes | np.complexfloating | np.datetime64 | np.timedelta64):
        with contextlib.suppress(TypeError, OverflowError):
            moment = float(time)
    if not math.isfinite(moment) or (isinstance(time, int | np.integer) and moment != int(time)):
        raise ValueError(
            f"a time is a finite number that float64 holds, not {time!r}; for dates, count from "
            "one, as with attrs={'time': {'units': 'seconds since 2000-01-01'}}"
        )
    return moment

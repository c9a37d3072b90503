"""Series: a simulation's output, as one netCDF-4 file for each time."""

import dataclasses
import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...collectives.groups import GroupLike, as_members
from ...engine.operation import Callers, prepare_on_all_ranks
from ...runtime.agreement import RankError, list_differences
from ...runtime.call_names import in_place_of
from ...runtime.process.interrupts import INTERRUPTS
from ...runtime.tasks import Task
from ...storage.contents import Contents, Keys, array_entry
from ...storage.files import as_path
from ...storage.names import plain, shown
from ...storage.sink import Sink
from ..background import finish_saves
from ..moving.block_moves import Part
from ..moving.ranks import FileRanks
from ..moving.transfer import WriteOptions
from ..state import as_key
from ..writing import SaveRequest, submit_save
from .arguments import Request, brief, request_of, state_of
from .dates import Clock, Date
from .export import sink_of
from .labels import extras_of
from .series_files import TIME, SeriesFiles
from .times import as_time, is_same_time


class Series:
    """Writes one netCDF-4 file for each time, so that a kill spoils none of the earlier ones.

    The files are ``time-000000000.nc`` and so on. Appended arrays get a first axis ``time``, an
    unlimited dimension of length 1. Make it on all ranks of ``group``; that is not collective.
    A directory serves one job at a time.

    >>> series = hs.Series("tides", dims=("x",), static={"depth": np.full(4, 30.0)})
    >>> for hour in np.datetime64("2030-01-01T00") + np.arange(2):
    ...     _ = series.append(hour, {"height": np.zeros(4)})
    >>> print(series.times[-1], hs.read_metadata("tides/time-000000001.nc")["depth"].dims)
    2030-01-01T01:00:00 ('x',)

    Args:
        directory: Where the files go; it is created when needed.
        dims: As for `export`, without the time. So are ``coords``, ``attrs``, ``encoding`` and
            ``compression``. ``attrs["time"]`` may give the time's units.
        static: Arrays without a time axis, such as a land mask, which go into every file. They
            are not copied, so each append writes the values that they have then.
        descending: Whether the run goes backwards, so that each time is less than the one before.
    """

    def __init__(
        self,
        directory: Any,
        *,
        dims: Mapping[str, Sequence[str]] | Sequence[str] | None = None,
        coords: Mapping[str, Any] | None = None,
        attrs: Mapping[str, Mapping[str, Any]] | None = None,
        encoding: Mapping[str, Mapping[str, Any]] | None = None,
        compression: str | None = None,
        static: Mapping[str, Any] | None = None,
        descending: bool = False,
        group: GroupLike = None,
    ) -> None:
        self._members = as_members(group)
        self._request = _without_time(request_of(dims, coords, attrs, encoding, compression))
        attrs_of_time = (a for name, a in self._request.attrs.items() if name.strip("/") == TIME)
        clock = Clock.of(next(attrs_of_time, {}))
        self._files = SeriesFiles(as_path(directory), clock, descending=bool(descending))
        if not isinstance(static, Mapping | None):
            raise TypeError(
                f"static must be a dict such as {{'z': z}}, not {type(static).__name__}"
            )
        self._static = dict(static or {})
        state_of(self._static, {TIME: None, **self._request.coords})  # refuses what is no array
        self._has_appended = False

    def __repr__(self) -> str:
        return f"Series({self._files.directory!r})"

    @property
    def times(self) -> list[Any]:
        """The stored times in order: floats, or datetime64 if dates were appended.

        It is not collective, but waits for asynchronous appends.

        >>> hs.Series("not-yet-written").times
        []
        """
        finish_saves(self._files.all)
        return [t.datetime64() if isinstance(t, Date) else t for t in self._files.times()]

    @in_place_of("export")
    def append(
        self,
        time: Any,
        arrays: Mapping[str, Any],
        async_op: bool = False,
        *,
        first: str | Iterable[str] = (),
    ) -> Task[None]:
        """Write the arrays of one time, which must follow the last stored one. Collective.

        Only this object's first append may go back, as a restarted run does. The files of that
        time and of later ones then get the suffix ``.superseded``, once the new one is written.

        >>> series = hs.Series("cooling")
        >>> _ = series.append(0.5, {"u": np.ones(3)})
        >>> series.times
        [0.5]

        Args:
            time: A finite number, or a date such as a ``numpy.datetime64``.
            async_op: As for `export`. So is ``first``.
        """

        def make() -> SaveRequest:
            moment, number = _as_stored(as_time(time), self._files.clock)
            request = self._request._replace(coords={TIME: number, **self._request.coords})
            options = WriteOptions(
                before=self._files.prepare,
                before_commit=functools.partial(self._files.set_aside, moment, inclusive=True),
            )
            state = state_of(arrays, request.coords)
            static = _add_static(state, state_of(self._static, {}), ())
            signature = {"descending": str(self._files.descending), "static": brief(str(static))}
            if self._members.position:  # the ranks' times may differ by roundoff
                del state[TIME]
            return SaveRequest(
                state,
                self._files.directory,
                {**signature, **request.signature()},
                functools.partial(self._arrange, request, moment, static),
                options,
                on_success=self._note_append,
                first=first,
                files=self._files.all,
            )

        return submit_save("export", self._members, async_op, make)

    @INTERRUPTS
    def rewind(self, time: Any) -> None:
        """Set aside the times after ``time``, so that appends go on from there. Collective.

        It first waits for asynchronous appends. The files get the suffix ``.superseded``; that of
        ``time`` itself stays. ``-math.inf`` sets all aside, or ``math.inf`` if the series descends.

        >>> series = hs.Series("trial")
        >>> for time in (0, 1, 2):
        ...     _ = series.append(time, {"u": np.ones(3)})
        >>> series.rewind(1)
        >>> series.times
        [0.0, 1.0]
        """
        if self._members.position < 0:
            return
        files, group = self._files, self._members.group
        finish_saves(files.all, group)
        signature = {"directory": files.directory, "descending": str(files.descending)}
        moment = prepare_on_all_ranks(
            "rewind",
            Callers(group, always_checked=True),
            lambda: (_as_stored(as_time(time, infinite=True), files.clock)[0], signature),
        )
        ranks = FileRanks(group, "rewind", files.directory)
        _check_same_time(ranks, moment)
        if problem := ranks.from_leader(lambda: files.misfit(moment)):
            raise ValueError(problem)
        if ranks.leads:
            with ranks.collective_errors():
                files.set_aside(moment, inclusive=False)
        ranks.check()

    def _note_append(self) -> None:
        self._has_appended = True

    def _next_path(self, ranks: FileRanks, time: float) -> str:
        """Have the leader name the file of a time, or refuse that time on all ranks."""
        files = self._files

        def decide() -> str:
            problem = files.misfit(time) or (self._has_appended and files.out_of_order(time))
            return json.dumps([problem, "" if problem else files.path_for(time)])

        _check_same_time(ranks, time)
        problem, path = json.loads(ranks.from_leader(decide))
        if problem:
            raise ValueError(problem)
        return str(path)

    def _arrange(
        self,
        request: Request,
        time: float,
        static: list[Keys],
        ranks: FileRanks,
        contents: Contents,
        parts: list[Part],
    ) -> tuple[Sink, list[Part]]:
        """Name the file, and give the appended arrays but the coordinates their first axis."""
        ranks.path = self._next_path(ranks, time)
        extras, timed = extras_of(request, contents, strict=False), []
        extras = dataclasses.replace(extras, unlimited=TIME)
        if isinstance(time, Date):
            clock = self._files.clock.for_date(time)
            extras.attrs[TIME] = extras.attrs.get(TIME, {}) | clock.attributes()
        encoder = extras.encoders.pop(TIME, None)  # a time is never NaN, so it needs no fill
        if encoder and (encoder.dtype != np.float64 or encoder.arithmetic is not None):
            raise ValueError("a series stores its times as they are; leave 'time' out of encoding")
        for part in parts:
            old = part.entry
            axes = extras.dims.get(old.path, ("",) * len(old.shape))
            is_static = any(old.keys[: len(keys)] == keys for keys in static)
            if axes != (plain(old.keys[-1]),) and not is_static:
                extras.dims[old.path] = (TIME, *axes)
                new = array_entry(old.keys, old.path, old.kind, (1, *old.shape), old.dtype)
                part = Part(new, (0, *part.selection), part.layout)
            timed.append(part)
        sink, timed = sink_of(ranks.path, contents, extras, timed)
        sink.follows_link = False  # a link to another run's file is set aside like any other
        sink.removes_leftovers = False  # SeriesFiles.prepare does
        return sink, timed


def _as_stored(time: float, clock: Clock) -> tuple[float, NDArray[Any]]:
    """Return a time as it will be read back, and the number that the file has for it."""
    if not isinstance(time, Date):
        return time, np.array([time])
    own_clock = clock.for_date(time)
    if not clock.units:
        return time, np.array([int(own_clock.number_of(time))], np.int64)
    number = float(own_clock.number_of(time))
    return own_clock.date_of(number), np.array([number])


def _add_static(state: dict[Any, Any], static: dict[Any, Any], keys: Keys) -> list[Keys]:
    """Put the static items among the appended ones, group by group, and return their keys."""
    found: list[Keys] = []
    for key, item in static.items():
        inner = (*keys, as_key(key, keys))
        if isinstance(item, dict) and isinstance(state.setdefault(key, {}), dict):
            found += _add_static(state[key], item, inner)
        elif key in state:
            raise ValueError(f"{shown(inner)} is both static and appended; leave out one of them")
        else:
            state[key] = item
            found.append(inner)
    return sorted(found, key=str)


def _check_same_time(ranks: FileRanks, time: float) -> None:
    """Raise on all ranks unless they mean one time."""
    if not ranks.all_have(repr(time)):
        given = ranks.pool({TIME: repr(time)})[TIME]
        are_numbers = not any("T" in text for text in given)  # dates have no roundoff
        if not are_numbers or not is_same_time(min(map(float, given)), max(map(float, given))):
            differences = list_differences(given)
            raise RankError(f"{ranks.operation}: ranks disagree on time: {differences}")


def _without_time(request: Request) -> Request:
    """Drop the time from dimension names that begin with it, and refuse any other use."""
    dims = {name: axes[axes[:1] == (TIME,) :] for name, axes in request.dims.items()}
    if TIME in request.coords or any(TIME in axes for axes in dims.values()):
        raise ValueError(
            "a series adds the first dimension, 'time', and its coordinate itself; "
            "leave that name out of dims and coords"
        )
    dims.pop(TIME, None)
    return request._replace(dims=dims)

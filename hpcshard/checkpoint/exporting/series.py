"""Series: a simulation's output, as one netCDF-4 file for each time."""

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ...collectives.groups import GroupLike, as_members
from ...engine.operation import Callers, prepare_on_all_ranks
from ...runtime.agreement import RankError, list_differences
from ...runtime.process.interrupts import INTERRUPTS
from ...runtime.tasks import Task
from ...storage.contents import Contents, array_entry
from ...storage.files import as_path
from ...storage.names import plain
from ...storage.sink import Sink
from ..background import finish_saves
from ..moving.block_moves import Part
from ..moving.ranks import FileRanks
from ..moving.transfer import WriteOptions
from ..writing import SaveRequest, submit_save
from .arguments import Request, request_of, state_of
from .export import sink_of
from .labels import extras_of
from .series_files import TIME, SeriesFiles
from .times import as_time, is_same_time


class Series:
    """Writes one netCDF-4 file for each time, so that a kill spoils none of the earlier ones.

    The files are ``time-000000000.nc`` and so on, and each array in them has a first axis ``time``
    of length 1. Make it on all ranks of ``group``; that needs no communication. A directory serves
    one job at a time.

    Args:
        directory: Where the files go; it is created when needed.
        dims: As for `export`, without the time. So are ``coords``, ``attrs``, ``encoding`` and
            ``compression``. ``attrs["time"]`` may give the time's units.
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
        descending: bool = False,
        group: GroupLike = None,
    ) -> None:
        self._files = SeriesFiles(as_path(directory), descending=bool(descending))
        self._members = as_members(group)
        self._request = _without_time(request_of(dims, coords, attrs, encoding, compression))
        self._has_appended = False

    def __repr__(self) -> str:
        return f"Series({self._files.directory!r})"

    @property
    def times(self) -> list[float]:
        """The stored times in order, once asynchronous appends have ended. No communication."""
        finish_saves(self._files.all)
        return self._files.times()

    def append(
        self,
        time: float,
        arrays: Mapping[str, Any],
        async_op: bool = False,
        *,
        first: str | Iterable[str] = (),
    ) -> Task[None]:
        """Write the arrays of one time, which must follow the last stored one. Collective.

        Only this object's first append may go back, as a restarted run does. The files of that
        time and of later ones then get the suffix ``.superseded``, once the new one is written.

        Args:
            async_op: As for `export`. So is ``first``.
        """

        def make() -> SaveRequest:
            moment, directory = as_time(time), self._files.directory
            request = self._request._replace(
                coords={TIME: np.array([moment]), **self._request.coords}
            )
            options = WriteOptions(
                before=self._files.prepare,
                before_commit=functools.partial(self._files.set_aside, moment, inclusive=True),
            )
            state = state_of(arrays, request.coords)
            if self._members.position:  # the ranks' times may differ by roundoff
                del state[TIME]
            return SaveRequest(
                state,
                directory,
                {"descending": str(self._files.descending), **request.signature()},
                functools.partial(self._arrange, request, moment),
                options,
                on_success=self._note_append,
                first=first,
                files=self._files.all,
            )

        return submit_save("export", self._members, async_op, make)

    @INTERRUPTS
    def rewind(self, time: float) -> None:
        """Set aside the times after ``time``, so that appends go on from there. Collective.

        It first waits for asynchronous appends. The files get the suffix ``.superseded``; that of
        ``time`` itself stays. ``-math.inf`` sets all aside, or ``math.inf`` if the series descends.
        """
        if self._members.position < 0:
            return
        files, group = self._files, self._members.group
        finish_saves(files.all, group)
        signature = {"directory": files.directory, "descending": str(files.descending)}
        moment = prepare_on_all_ranks(
            "rewind",
            Callers(group, always_checked=True),
            lambda: (as_time(time, infinite=True), signature),
        )
        ranks = FileRanks(group, "rewind", files.directory)
        _check_same_time(ranks, moment)
        if problem := ranks.from_leader(files.wrong_direction):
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
            problem = files.wrong_direction() or (self._has_appended and files.out_of_order(time))
            return json.dumps([problem, "" if problem else files.path_for(time)])

        _check_same_time(ranks, time)
        problem, path = json.loads(ranks.from_leader(decide))
        if problem:
            raise ValueError(problem)
        return str(path)

    def _arrange(
        self, request: Request, time: float, ranks: FileRanks, contents: Contents, parts: list[Part]
    ) -> tuple[Sink, list[Part]]:
        """Name the file, and give all arrays but the coordinates their first axis."""
        ranks.path = self._next_path(ranks, time)
        extras, timed = extras_of(request, contents, strict=False), []
        encoder = extras.encoders.pop(TIME, None)  # a time is never NaN, so it needs no fill
        if encoder and (encoder.dtype != np.float64 or encoder.arithmetic is not None):
            raise ValueError(
                "a series stores its times as they are, in float64; leave 'time' out of encoding"
            )
        for part in parts:
            old = part.entry
            axes = extras.dims.get(old.path, ("",) * len(old.shape))
            if axes != (plain(old.keys[-1]),):
                extras.dims[old.path] = (TIME, *axes)
                new = array_entry(old.keys, old.path, old.kind, (1, *old.shape), old.dtype)
                part = Part(new, (0, *part.selection), part.layout)
            timed.append(part)
        sink, timed = sink_of(ranks.path, contents, extras, timed)
        sink.follows_link = False  # a link to another run's file is set aside like any other
        sink.removes_leftovers = False  # SeriesFiles.prepare does
        return sink, timed


def _check_same_time(ranks: FileRanks, time: float) -> None:
    """Raise on all ranks unless they mean one time."""
    if not ranks.all_have(repr(time)):
        given = ranks.pool({TIME: repr(time)})[TIME]
        times = sorted(map(float, given))
        if not is_same_time(times[0], times[-1]):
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

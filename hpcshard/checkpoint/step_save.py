"""The save of one step of a manager: its metric, and the changes to the directory around it."""

from __future__ import annotations

import functools
from typing import Any

from ..collectives.groups import Members
from ..runtime.agreement import RankError
from ..storage.contents import Contents
from ..storage.hdf5.native import NativeSink
from ..storage.sink import Sink
from .metrics import pool_metric
from .moving.block_moves import Part
from .moving.ranks import FileRanks
from .moving.transfer import WriteOptions
from .save import save_order
from .step_attrs import StepAttrs
from .steps import StepFiles
from .writing import SaveRequest


class StepSave:
    """What the save of a step does beyond a plain `save`.

    Args:
        is_last: Whether the job is stopping. Values that differ between the ranks are then refused
            only after the file is written, and that displaces no whole one.
    """

    def __init__(
        self, files: StepFiles, members: Members, step: int, metric: float | None, *, is_last: bool
    ) -> None:
        self._files, self._members, self._step = files, members, step
        self._metric, self._is_last = metric, is_last
        self._deferred: RankError | None = None

    def request(self, state: Any, options: dict[str, Any]) -> SaveRequest:
        """Check this rank's arguments."""
        files, step = self._files, self._step
        how = WriteOptions(
            options.get("driver", "auto"),
            options.get("progress"),
            files.prepare,
            functools.partial(files.before_commit, step),
            self._after_commit,
        )
        async_op, first = options.get("async_op", False), options.get("first")
        given = save_order(files.path(step), state, how, async_op, first)
        if self._is_last:
            keeping_all = functools.partial(files.set_others_aside, step)
            given = given._replace(last_resort=given.options._replace(after_commit=keeping_all))
        return given._replace(arrange=self._arrange, files=files.all)

    def finish(self) -> None:
        """Follow up the commit, on all ranks."""
        self._files.note_saved(self._step)
        if self._deferred:
            raise RankError(
                f"{self._deferred}. As the job is stopping, step {self._step} has been written all "
                "the same, with the first rank's values"
            )

    def _arrange(
        self, ranks: FileRanks, contents: Contents, parts: list[Part]
    ) -> tuple[Sink, list[Part]]:
        metric, self._deferred = pool_metric(ranks, self._members, self._metric)
        if self._deferred and not self._is_last:
            raise self._deferred
        attrs = StepAttrs()
        if ranks.leads:  # that rank alone changes the directory, and writes the attributes
            with ranks.collective_errors():
                attrs = self._files.attrs_for(self._step, metric)
        sink = NativeSink(ranks.path, contents, attrs.as_extras())
        sink.follows_link = False  # a step that links to another run's file must not replace that
        sink.removes_leftovers = False  # StepFiles.prepare does
        return sink, parts

    def _after_commit(self) -> None:
        if self._deferred:
            self._files.set_others_aside(self._step)
        else:
            self._files.after_commit(self._step)

"""What `save` and `export` share: taking a state, and writing it now or in the background."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..collectives.groups import Members
from ..engine.operation import Callers, collective_errors, prepare_on_all_ranks
from ..engine.tracing import as_one_call
from ..layout.layout import Layout, pending_op
from ..layout.placements import resolved
from ..runtime.group import Group
from ..runtime.hashes import Signature
from ..runtime.process.interrupts import INTERRUPTS
from ..runtime.tasks import Task
from ..storage.contents import Contents
from ..storage.file_set import FileSet, files_written
from ..storage.names import paths_of
from ..storage.sink import Sink
from .background import (
    BackgroundTask,
    Work,
    background_group,
    can_use_a_thread,
    other_saves_of,
    saves_under_way,
    unreported_failures,
    wait_for_room,
)
from .copies import joined
from .differences import Differences, as_first
from .moving.block_moves import Part, everything
from .moving.ranks import FileRanks
from .moving.transfer import Selected, WriteOptions, write_file
from .opening import open_save, raising_afterwards
from .own_buffers import without_equal_buffers
from .taking import Taken, take
from .tied import common_ties


class SaveRequest(NamedTuple):
    """What one rank's call asks to have written."""

    state: Any
    path: str
    signature: Signature
    """What the ranks must agree on, beside the path."""
    arrange: Callable[[FileRanks, Contents, list[Part]], tuple[Sink, list[Part]]]
    """Makes the sink for all ranks' items, and says where in its arrays the parts go."""
    options: WriteOptions
    on_success: Callable[[], None] = lambda: None
    """For all ranks to call once the file is committed."""
    first: Any = ()
    """The user's patterns of the keys whose replicas may differ. `submit_save` checks them."""
    last_resort: WriteOptions | None = None
    """For a job that is stopping: how to write replicas that differ, before the error is raised."""
    files: FileSet | None = None
    """What it may change, if that does not follow from the path."""


@INTERRUPTS
def submit_save(
    name: str, members: Members, async_op: bool, make: Callable[[], SaveRequest]
) -> Task[None]:
    """Write a file with all members. If ``make`` raises on any of them, the call fails on all."""
    if members.position < 0:
        return Task()
    group = members.group
    with collective_errors(name, Callers(group, always_checked=True)):
        async_op = bool(async_op)
    in_background = async_op and can_use_a_thread()
    wait_for_room(group)
    for earlier in saves_under_way(group):  # all failures but those of the disk show by then
        earlier.wait_until_writing()
    work: Work
    files: FileSet | None
    try:
        request = make()
        files = request.files or files_written(request.path)
        after = other_saves_of(files, group)
        first = as_first(request.first)
        taken = take(request.state, members, copy=in_background)
        request = request._replace(state=None, first=first)
        work = functools.partial(_write, name, members, request, taken)
    except Exception as error:
        work = functools.partial(_refuse, name, error)
        files, after = None, []
    before = [*saves_under_way(group), *after]
    for earlier in () if in_background else before:
        earlier.join()
    opening, failures_are_due = open_save(name, group, async_op, in_background=in_background)
    if in_background and not failures_are_due:
        return BackgroundTask(group, opening, work, files, after)
    for earlier in before:  # an asynchronous save that is to raise ends first, as the job may
        earlier.join()
    with raising_afterwards(unreported_failures(group) if failures_are_due else []):
        # Though this rank has no thread for an asynchronous save, the others may.
        work(background_group(group) if async_op else group, threading.Event())
    return Task()


def _write(
    name: str,
    members: Members,
    request: SaveRequest,
    taken: Taken,
    group: Group,
    writing: threading.Event,
) -> None:
    """Do the collective part."""
    signature = {"path": request.path, "first": str(request.first), **request.signature}
    is_last = request.last_resort is not None
    if request.first or is_last:  # its order says which rank is the first
        signature["group"] = members.label
    prepare_on_all_ranks(name, Callers(group, always_checked=True), lambda: (None, signature))
    ranks = FileRanks(group, name, request.path)
    differences = Differences(ranks, members, request.first, is_last=is_last)
    arrays = taken.arrays
    mine, differing = without_equal_buffers(ranks, taken.entries, arrays, taken.buffers)
    items = differences.merge(joined(ranks, mine, taken.dtensors), arrays, differing)
    contents, parts = Contents("hpcshard"), []
    for (keys, item), path in zip(items.items(), paths_of(list(items)), strict=True):
        if isinstance(item, Part):
            entry = item.entry._replace(keys=keys, path=path)
            if (layout := entry.layout) and pending_op(layout):  # it is stored as its value
                stored = Layout(layout.shape, layout.mesh, resolved(layout.placements))
                entry = entry._replace(layout=stored)
            parts.append(Part(entry, everything(entry.shape), item.layout))
            contents.entries.append(entry)
        else:
            contents.entries.append(item._replace(keys=keys, path=path))
    ties = common_ties(ranks, parts, taken.ties)
    sink, parts = request.arrange(ranks, contents, parts)
    if sink.can_link:
        sink.links, parts = ties, [part for part in parts if part.entry.path not in ties]
    options = (
        request.last_resort if request.last_resort and differences.drops_values else request.options
    )

    def selections() -> Iterator[Selected]:
        writing.set()  # the data are first asked for when the file has been created
        yield parts, arrays

    try:
        with as_one_call(name, group):
            write_file(ranks, sink, selections(), options, differences)
    finally:
        arrays.clear()
    request.on_success()
    differences.raise_deferred()


def _refuse(name: str, error: Exception, group: Group, writing: threading.Event) -> None:
    Callers(group, always_checked=True).refuse(name, error)

"""The ranks at work on one file, and how every one of them comes to know of a failure."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import xxhash

from ...runtime.agreement import compare, list_errors
from ...runtime.answers import Answers, allgather_answers, receive_bytes, send_bytes
from ...runtime.cartesian import cartesian_comm
from ...runtime.group import Group
from ...runtime.ranks import name_ranks
from ...storage.files import CheckpointError, reason
from ...storage.hdf5.foreign import Datasets, has_parallel_hdf5

_FAILURE = "(failure)"


class FileRanks:
    """The ranks at work on one file. A rank that fails keeps in step until all have heard of it."""

    def __init__(self, group: Group, operation: str, path: str) -> None:
        self.group, self.operation, self.path = group, operation, path
        self.leads = group.position == 0
        self.failure: Exception | None = None

    @contextlib.contextmanager
    def collective_errors(self) -> Iterator[None]:
        """Note an error in the block, for the next `check` or `pool` to raise everywhere."""
        try:
            yield
        except Exception as error:
            self.failure = self.failure or error

    def check(self) -> None:
        """Raise on all ranks if any has failed."""
        if not self.all_have("file access"):
            self.pool({})

    def meet(self) -> None:
        """Wait for all ranks."""
        self.all_have("file access")

    def all_have(self, text: str) -> bool:
        """Tell all ranks whether they have the same text, and none has failed."""
        digest = xxhash.xxh3_128_digest(text.encode(errors="surrogatepass"), bool(self.failure))
        return self.group.run(self.operation, compare(self.group, digest)) and not self.failure

    def pool(self, mine: Mapping[str, str]) -> Answers:
        """Pool what the ranks have to say, or raise on all if any has failed."""
        if self.failure:
            mine = {_FAILURE: reason(self.failure)}
        answers = self.group.run(self.operation, allgather_answers(self.group, mine))
        if _FAILURE in answers:
            failures = answers[_FAILURE]
            text = list_errors(failures)
            if len(failures) == 1:
                ((text, runs),) = failures.items()
                if self.group.size > 1:
                    text += f" (on {name_ranks(runs)})"
            raise CheckpointError(
                f"cannot {self.operation} {self.path!r}: {text}"
            ) from self.failure
        return answers

    def from_leader(self, make: Callable[[], str]) -> str:
        """Have the leader make a text for all ranks."""
        mine = {}
        if self.leads:
            with self.collective_errors():
                mine["text"] = make()
        return next(iter(self.pool(mine)["text"]))

    def to_leader(self, data: bytes) -> bytes:
        """Check, then join all ranks' bytes up a tree. Only the leader's result is complete."""
        self.check()
        group, distance = self.group, 1
        while not group.position & distance and distance < group.size:
            if group.position + distance < group.size:
                child = int(group.members[group.position + distance])
                data += group.run(self.operation, receive_bytes(group, child))
            distance *= 2
        if not self.leads:
            parent = int(group.members[group.position - distance])
            group.run(self.operation, send_bytes(group, data, parent))
        return data

    @contextlib.contextmanager
    def parallel_hdf5(self, open_with: Callable[[Any], Datasets]) -> Iterator[None]:
        """Keep the file open with parallel HDF5, once every rank has opened it by itself."""
        self.check()  # an open that fails on some ranks only would hang the others
        members, datasets = self.group.members.tolist(), None
        comm = cartesian_comm([len(members)], members, "of parallel HDF5")
        self.check()
        with self.collective_errors():
            datasets = open_with(comm)
        try:
            yield
        finally:
            self.meet()  # closing blocks, so first meet where a missing rank can be noticed
            if datasets is not None:
                with self.collective_errors():
                    datasets.close()


def check_driver(driver: str) -> None:
    """Refuse a driver that does not exist here."""
    if driver not in ("auto", "direct", "mpio"):
        raise ValueError(f"driver must be one of auto, direct, mpio, not {driver!r}")
    if driver == "mpio" and not has_parallel_hdf5():
        raise ValueError("driver 'mpio' needs h5py built with MPI; 'direct' works with any h5py")

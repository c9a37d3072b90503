"""Operations: what every communicating call builds, and the one way in which it is submitted."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from ..device.seam import Array, Worker
from ..device.torch_memory import tensors_by_owner, writing
from ..runtime.agreement import Facts, agree, object_to
from ..runtime.channel import Channel, channel_among
from ..runtime.job import current_job
from ..runtime.tasks import Steps, Task
from .call import Procedure
from .symbols import Symbol, explain_open_axes, has_symbols, map_symbols, recording_of

T = TypeVar("T")


@dataclass(slots=True)
class Operation:
    """A communicating call whose arguments this rank has checked."""

    call: Procedure | None
    """Its facts, group and routes; None on a rank that takes no part."""
    arrays: Sequence[Array] = ()
    """Its operands, which are Symbols while a Program is recorded."""
    result: Any = None
    written: Sequence[int] = ()
    """Which operands it writes to."""
    guard: Callable[[list[Array]], list[Array]] | None = None
    """Makes operands that share memory safe for the call."""


class Ranks:
    """Who takes part in a call, and so has to be told if this rank cannot.

    Args:
        always_checked: Whether the call is checked even with HPCSHARD_CHECK=0.
    """

    def __init__(self, members: Channel | ArrayLike, *, always_checked: bool = False) -> None:
        self._members, self._always_checked = members, always_checked

    @property
    def channel(self) -> Channel:
        """Their channel."""
        members = self._members
        return members if isinstance(members, Channel) else channel_among(members)

    @property
    def are_checked(self) -> bool:
        """Whether they compare their calls."""
        return self._always_checked or current_job().checks

    def refuse(self, name: str, error: Exception, async_op: bool = False) -> Any:
        """Fail the call on all of them: at once, or as a Task."""
        try:
            channel = self.channel
        except (ValueError, IndexError):  # no ranks, or some that the job lacks: all can see that
            raise error from None
        if not channel.included or not self.are_checked:
            raise error
        return channel.call(name, object_to(channel, name, error), async_op)

    def recover(
        self, name: str, error: Exception, async_op: bool, build: Callable[[], Operation]
    ) -> Any:
        """Go on from an error in ``build``, which some calls can mend with their peers' help."""
        return self.refuse(name, error, async_op)


def submit(
    name: str, ranks: Ranks, async_op: bool, build: Callable[..., Operation], *args: Any
) -> Any:
    """Build an operation from ``args``. Then run it, record it, or refuse it on all its ranks.

    Returns its result, or with ``async_op`` a Task that gives it.
    """
    try:
        operation = build(*args)
        arrays, is_recorded = operation.arrays, False
        for array in arrays:
            if type(array) is Symbol:
                is_recorded = True
        if operation.guard and not is_recorded:
            arrays = operation.guard(list(arrays))
    except Exception as error:
        if has_symbols(args):  # recording needs no other rank
            explain_open_axes(error, args)
            raise
        return ranks.recover(name, error, async_op, functools.partial(build, *args))
    if is_recorded:
        again = functools.partial(build, *map_symbols(lambda symbol: symbol, args))
        recording_of(arrays).operations.append((name, ranks, operation, again))
    elif operation.call is not None:
        if tensors_by_owner and operation.written:
            with writing([arrays[k] for k in operation.written], name):
                return operation.call.run(arrays, operation.result, async_op)
        return operation.call.run(arrays, operation.result, async_op)
    return Task(operation.result) if async_op else operation.result


def agreed(name: str, ranks: Ranks, prepare: Callable[[], tuple[T, Facts]]) -> T:
    """Return what ``prepare`` gives, once it has succeeded with the same facts on all ranks."""

    def build() -> Operation:
        result, facts = prepare()
        check = _Check(ranks.channel, {"operation": name, **facts})
        return Operation(
            check if check.channel.included and ranks.are_checked else None, (), result
        )

    result: T = submit(name, ranks, False, build)
    return result


@contextlib.contextmanager
def together(name: str, ranks: Ranks) -> Iterator[None]:
    """Turn an error in the block into one on all ranks. An operation among them must come next."""
    try:
        yield
    except Exception as error:
        ranks.refuse(name, error)


class _Check(Procedure):
    def steps(self, arrays: Sequence[Array], result: T, worker: Worker, async_op: bool) -> Steps[T]:
        yield from agree(self.channel, self.facts)
        return result

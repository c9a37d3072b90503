"""Operations: what every communicating call builds, and the one way in which it is submitted."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from ..device.base import Array, Worker
from ..device.torch_memory import tensors_by_owner, writing
from ..runtime.agreement import agree_to_begin, raise_on_all_ranks
from ..runtime.cache import CACHE
from ..runtime.group import Group, group_among
from ..runtime.hashes import Signature
from ..runtime.job import current_job
from ..runtime.process.interrupts import INTERRUPTS
from ..runtime.tasks import Steps, Task
from .call import Call
from .symbols import Symbol, explain_open_axes, has_symbols, map_symbols, recording_of

T = TypeVar("T")

_VALUES = frozenset([int, str, type(None)])


@dataclass(slots=True)
class Operation:
    """A communicating call whose arguments this rank has checked."""

    call: Call | None
    """Its signature, group and routes; None on a rank that takes no part."""
    arrays: Sequence[Array] = ()
    """Its operands, which are Symbols while a Program is recorded."""
    result: Any = None
    written: Sequence[int] = ()
    """Which operands it writes to."""
    guard: Callable[[list[Array]], list[Array]] | None = None
    """Makes operands that share memory safe for the call."""


class Callers:
    """Who takes part in a call, and so has to be told if this rank cannot.

    Args:
        always_checked: Whether the call is checked even with HPCSHARD_CHECK=0.
    """

    def __init__(self, members: Group | ArrayLike, *, always_checked: bool = False) -> None:
        self._members, self._always_checked = members, always_checked

    @property
    def group(self) -> Group:
        """Their group."""
        members = self._members
        return members if isinstance(members, Group) else group_among(members)

    @property
    def are_checked(self) -> bool:
        """Whether they compare their calls."""
        return self._always_checked or current_job().checks

    def refuse(self, name: str, error: Exception, async_op: bool = False) -> Any:
        """Fail the call on all of them: at once, or as a Task."""
        try:
            group = self.group
        except (ValueError, IndexError):  # no ranks, or some that the job lacks: all can see that
            raise error from None
        if not group.included or not self.are_checked:
            raise error
        return group.call(name, raise_on_all_ranks(group, name, error), async_op)

    def recover(
        self, name: str, error: Exception, async_op: bool, build: Callable[[], Operation]
    ) -> Any:
        """Go on from an error in ``build``, which some calls can mend with their peers' help."""
        return self.refuse(name, error, async_op)


def submit(
    name: str,
    ranks: Callers,
    async_op: bool,
    build: Callable[..., Operation],
    *args: Any,
    key: tuple[Any, ...] | None = None,
    given: Sequence[Any] = (),
) -> Any:
    """Build an operation from ``args``. Then run it, record it, or refuse it on all its ranks.

    Returns its result, or with ``async_op`` a Task that gives it.

    Args:
        key: Stands for all the arguments but the arrays. If the call is run on the ``given`` arrays
            as they are, and can be repeated, the cache then has its `Call.again` under this key.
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
        result = operation.call.run(arrays, operation.result, async_op)
        if key and operation.call.again and _are_same(arrays, given) and is_immutable(key):
            CACHE.put(key, operation.call.again)
        return result
    return Task(operation.result) if async_op else operation.result


def is_immutable(key: tuple[Any, ...]) -> bool:
    """Tell values from arrays and iterators, which may hash the same after they have changed."""
    for item in key:
        kind: Any = type(item)
        if not (is_immutable(item) if kind is tuple else kind in _VALUES or _is_a_value(kind)):
            return False
    return True


@functools.cache
def _is_a_value(kind: Any) -> bool:
    may_change = any(hasattr(kind, name) for name in ("__index__", "__float__", "__next__"))
    return not may_change or issubclass(kind, int | float | np.generic)


def _are_same(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    return len(ours) == len(theirs) and all(map(operator.is_, ours, theirs))


def prepare_on_all_ranks(
    name: str, ranks: Callers, prepare: Callable[[], tuple[T, Signature]]
) -> T:
    """Return what ``prepare`` gives, once it has succeeded with the same signature on all ranks.

    It begins a call of several steps. That is to run within `INTERRUPTS`, and then runs to its end.
    """

    def build() -> Operation:
        result, signature = prepare()
        check = _Check(ranks.group, {"operation": name, **signature})
        return Operation(check if check.group.included and ranks.are_checked else None, (), result)

    result: T = submit(name, ranks, False, build)
    INTERRUPTS.note_beginning()
    return result


@contextlib.contextmanager
def collective_errors(name: str, ranks: Callers) -> Iterator[None]:
    """Turn an error in the block into one on all ranks. An operation among them must come next."""
    try:
        yield
    except Exception as error:
        ranks.refuse(name, error)


class _Check(Call):
    def steps(self, arrays: Sequence[Array], result: T, worker: Worker, async_op: bool) -> Steps[T]:
        yield from agree_to_begin(self.group, self.signature)
        return result

"""Local work in a collective call, which may fail on one rank alone, as for want of memory.

Where communication follows, its check carries the failure; see `collective_errors`.
"""

from collections.abc import Callable
from typing import TypeVar

from ..engine.operation import Callers, prepare_on_all_ranks

T = TypeVar("T")


def checked(name: str, ranks: Callers, work: Callable[[], T]) -> T:
    """Do work that no communication has to follow. One small check raises a failure on all."""
    return prepare_on_all_ranks(name, ranks, lambda: (work(), {}))

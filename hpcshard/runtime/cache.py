"""The one cache of prepared calls, and of all else that depends on the job's ranks.

Ranks drop entries at different times. So an entry never holds what its peers rely on.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

MOST_RECENT = 1024
"""It has at most twice as many entries."""

_MISSING = object()


class Cache:
    """Drops what has not been asked for while `MOST_RECENT` other entries were."""

    def __init__(self) -> None:
        self.recent: dict[Hashable, Any] = {}
        """Always this same dict, which a repeated call reads directly."""
        self._older: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[..., Any], *args: Any) -> Any:
        """Return an entry, which ``make(*args)`` gives if there is none."""
        value = self.recent.get(key, _MISSING)
        if value is _MISSING:
            value = self._older.pop(key, _MISSING)
            self.put(key, value := make(*args) if value is _MISSING else value)
        return value

    def put(self, key: Hashable, value: Any) -> None:
        """Add an entry."""
        if len(self.recent) >= MOST_RECENT:
            self._older = self.recent.copy()
            self.recent.clear()
        self.recent[key] = value

    def clear(self) -> None:
        """Drop all entries."""
        self.recent.clear()
        self._older = {}


CACHE = Cache()


def cached(function: F) -> F:
    """Keep a function's results in the cache. It takes only positional, hashable arguments."""

    recent = CACHE.recent.get

    @functools.wraps(function, updated=())
    def lookup(*args: Any) -> Any:
        value = recent(key := (function, args))
        return CACHE.get(key, function, *args) if value is None else value

    return cast(F, lookup)

"""The name under which the user knows a call, where one public function works through another.

Only messages and traces show it. The ranks compare the inner name, so they may mix spellings.
"""

import functools
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

USERS_NAMES: ContextVar[Mapping[str, str]] = ContextVar("names", default=MappingProxyType({}))
"""By inner name. A task keeps those of its start, whichever thread advances it."""


def users_name(name: str) -> str:
    """Return what to call an operation in a message."""
    return USERS_NAMES.get().get(name, name)


def in_place_of(*inner: str, name: str = "") -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Have some operations go by a function's name, or by ``name``, when it makes them."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        names = dict.fromkeys(inner, name or function.__name__)

        @functools.wraps(function)
        def named(*args: P.args, **kwargs: P.kwargs) -> T:
            token = USERS_NAMES.set(names)
            try:
                return function(*args, **kwargs)
            finally:
                USERS_NAMES.reset(token)

        return named

    return decorate

"""A series' times, and when two of them are one to the user though their bits differ."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ...device.arrays import as_data, is_array
from .dates import Date, as_date

_MOST_TYPED_DIGITS = 11
_LARGEST_COUNT = 2**53  # all larger floats are whole numbers, rounded or not


class _Roundoff(NamedTuple):
    """How far a time that was computed in some precision may be from what was meant."""

    of_a_formula: float
    """Relative to the time."""
    of_a_long_sum: float
    """Likewise. A short step may be less, so this counts only where a series shows its step."""
    most_of_a_step: float
    """Limits the error of a long sum, relative to that step."""


_DOUBLE, _SINGLE = _Roundoff(1e-14, 1e-10, 1e-6), _Roundoff(1.5e-7, 1e-4, 1e-3)
_DISTINCT_STEPS = 0.01  # times that are so many steps apart always differ


def as_time(time: Any, *, infinite: bool = False) -> float:
    """Accept a number that float64 holds, or a date, which becomes a `Date`. -0.0 becomes 0.0."""
    if (date := as_date(time)) is not None:
        return date
    moment, number = math.nan, time
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if is_array(time):
            as_data(time, "a time")  # refuses a unit or a mask
        if not isinstance(time, str | bytes | np.timedelta64):
            number = time.item() if hasattr(time, "item") else time
            moment = float(number) + 0.0
    is_rounded = isinstance(number, int) and moment != number
    if math.isnan(moment) or (math.isinf(moment) and not infinite) or is_rounded:
        raise ValueError(
            f"a time is a plain finite number that float64 holds, or a datetime64, not {time!r}; "
            "give a number's units as with attrs={'time': {'units': 'seconds since 2000-01-01'}}"
        )
    return moment


def is_same_time(time: float, stored: float, neighbours: Iterable[float] = ()) -> bool:
    """Tell whether only roundoff parts two times. ``neighbours`` lie beside ``stored`` in a series.

    >>> is_same_time(0.1 + 0.2, 0.3), is_same_time(float(np.float32(0.1)), 0.1)
    (True, True)
    >>> is_same_time(1.7e9 + 0.001, 1.7e9)
    False
    """
    if isinstance(time, Date) or isinstance(stored, Date):
        return time == stored
    size = max(abs(time), abs(stored))
    are_counts = size <= _LARGEST_COUNT and time.is_integer() and stored.is_integer()
    if math.isinf(size) or are_counts:
        return time == stored
    roundoff = _SINGLE if _was_float32(time) or _was_float32(stored) else _DOUBLE
    allowed = roundoff.of_a_formula * size
    if step := min((abs(other - stored) for other in neighbours), default=0.0):
        drift = min(roundoff.of_a_long_sum * (size + step), roundoff.most_of_a_step * step)
        allowed = min(max(allowed, drift), _DISTINCT_STEPS * step)
    return abs(time - stored) <= allowed


def _was_float32(time: float) -> bool:
    """Tell 0.10000000149011612 from 0.1, and from 0.25, which float32 holds without rounding."""
    with np.errstate(over="ignore"):
        is_held = float(np.float32(time)) == time
    return is_held and float(f"{time:.{_MOST_TYPED_DIGITS}g}") != time

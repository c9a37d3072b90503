"""Dates as a series' times, and the numbers that stand for them by the CF conventions."""

import datetime
import math
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from ...storage.extras import TEXT, Attribute, Attributes

MARK = "hpcshard_time_type"
"""The attribute by which `Series.times` knows that a time was given as a date."""

_SECOND = 10**9
_NANOSECONDS = {
    "week": 7 * 86400 * _SECOND,
    **dict.fromkeys(("day", "d"), 86400 * _SECOND),
    **dict.fromkeys(("hour", "hr", "h"), 3600 * _SECOND),
    **dict.fromkeys(("minute", "min"), 60 * _SECOND),
    **dict.fromkeys(("second", "sec", "s"), _SECOND),
    **dict.fromkeys(("millisecond", "ms"), 10**6),
    **dict.fromkeys(("microsecond", "us"), 10**3),
    **dict.fromkeys(("nanosecond", "ns"), 1),
}
_RESOLUTIONS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_UNITS = re.compile(
    r"\s*(\w+) +since +(\d{1,4})-(\d\d?)-(\d\d?)"
    r"(?:[ T]+(\d\d?)(?::(\d\d?)(?::(\d\d?(?:\.\d*)?))?)?)?"
    r" *(?:Z|UTC|([+-])(\d\d?)(?::?(\d\d))?)?\s*",
    re.ASCII | re.IGNORECASE,
)
_PROLEPTIC = "proleptic_gregorian"  # NumPy's calendar
_FIRST_GREGORIAN = -12219292800 * _SECOND  # 1582-10-15; before it, CF's usual calendar is Julian


class Date(int):
    """Nanoseconds since 1970, without the bounds that datetime64 has for them."""

    def __repr__(self) -> str:
        return str(self.datetime64())

    def datetime64(self) -> np.datetime64:
        """Return it in the coarsest unit that holds it, from seconds down."""
        unit: Any = next(unit for unit in _RESOLUTIONS if not self % _NANOSECONDS[unit])
        return np.datetime64(self // _NANOSECONDS[unit], unit)


def as_date(time: Any) -> Date | None:
    """Accept a date of NumPy, Python or pandas. Return None for anything else."""
    if hasattr(time, "to_datetime64"):  # which keeps a Timestamp's nanoseconds
        time = time.to_datetime64()
    elif isinstance(time, datetime.datetime) and time.utcoffset() is not None:
        time = time.astimezone(datetime.UTC).replace(tzinfo=None)
    if isinstance(time, datetime.date):
        time = np.datetime64(time)
    if getattr(getattr(time, "dtype", None), "kind", "") != "M":
        return None
    if np.ma.is_masked(time) or np.size(time) != 1 or np.isnat(date := np.ravel(time)[0]):
        raise ValueError(f"a time must be one date that is not NaT, but it is {time!r}")
    seconds = date.astype("M8[s]") if np.can_cast(date.dtype, "M8[s]") else date
    unit = np.datetime_data(seconds.dtype)
    if unit[0] not in _RESOLUTIONS:
        raise ValueError(f"a series keeps dates to the nanosecond, but {time!r} has a finer unit")
    return Date(int(seconds.astype(np.int64)) * unit[1] * _NANOSECONDS[unit[0]])


class Clock(NamedTuple):
    """The attributes of a time that say what its number means. Those that it lacks are empty."""

    units: str
    calendar: str

    @staticmethod
    def of(attrs: Mapping[str, Attribute]) -> "Clock":
        """Read them."""
        return Clock(*(attrs[name].text() if name in attrs else "" for name in Clock._fields))

    def for_date(self, date: Date) -> "Clock":
        """Supply what is lacking: a unit in which the date is a whole number, and the calendar."""
        unit = _RESOLUTIONS[np.datetime_data(date.datetime64().dtype)[0]]
        return Clock(self.units or f"{unit} since 1970-01-01", self.calendar or _PROLEPTIC)

    def attributes(self) -> Attributes:
        """Return all that the time of a date needs."""
        texts = self._asdict() | {MARK: "datetime64"}
        return {name: Attribute(TEXT, text) for name, text in texts.items()}

    def number_of(self, date: Date) -> Fraction:
        """Count the units up to a date."""
        unit, origin = self._parsed(date)
        return Fraction(date - origin, unit)

    def date_of(self, number: float) -> Date:
        """Find the date that a number stands for: the roundest of those within its roundoff."""
        unit, origin = self._parsed()
        exact = origin + Fraction(number) * unit
        roundoff = 0 if isinstance(number, int) else 4 * math.ulp(number) * unit
        dates = [round(exact / _NANOSECONDS[u]) * _NANOSECONDS[u] for u in _RESOLUTIONS]
        return Date(next((date for date in dates if abs(date - exact) <= roundoff), dates[-1]))

    def _parsed(self, date: int = 0) -> tuple[int, int]:
        """Return the unit and the origin, in nanoseconds."""
        found = _UNITS.fullmatch(self.units)
        name = found[1].lower() if found else ""
        if not found or not (
            unit := _NANOSECONDS.get(name) or _NANOSECONDS.get(name.removesuffix("s"))
        ):
            raise ValueError(
                "dates need units such as 'hours since 2000-01-01', in weeks or less, but the "
                f"time has {repr(self.units) if self.units else 'none'}"
            )
        year, month, day, hour, minute, second, sign, zone, zone_minutes = found.groups("0")[1:]
        days = datetime.date(int(year), int(month), int(day)) - datetime.date(1970, 1, 1)
        minutes = 1440 * days.days + 60 * int(hour) + int(minute)
        minutes -= (60 * int(zone) + int(zone_minutes)) * (-1 if sign == "-" else 1)
        origin = round((60 * minutes + Fraction(second)) * _SECOND)
        calendar = self.calendar.lower() or "standard"
        is_gregorian = (
            calendar in ("standard", "gregorian") and min(origin, date) >= _FIRST_GREGORIAN
        )
        if calendar != _PROLEPTIC and not is_gregorian:
            raise ValueError(
                f"dates need the calendar {_PROLEPTIC!r}, or 'standard' after 1582, but the time "
                f"has {calendar!r} and counts {self.units}; give the times as numbers"
            )
        return unit, origin

"""Numbering the views that a call's routes address, as further arrays of the call."""

from collections.abc import Sequence

from ..moves import Move
from ..steps import Leg
from .strided import Repeats

Views = dict[int, tuple[int, Repeats]]
"""By number: of which of the call's own arrays each is a view. They follow those, in order."""


def with_views(legs: Sequence[Leg], rank: int) -> tuple[Sequence[Leg], Views]:
    """Give each leg the views that its route needs on a rank."""
    first = 1 + max((max(leg.arrays) for leg in legs), default=-1)
    views: Views = {}
    extended = []
    for leg in legs:
        numbers = list(leg.arrays)
        for stage in leg.route.stages:
            if isinstance(stage, Move) and stage.crosses:
                for array, repeats in stage.crossing(rank).views:
                    numbers.append(first + len(views))
                    views[numbers[-1]] = leg.arrays[array], repeats
        extended.append(leg._replace(arrays=numbers))
    return extended if views else legs, views

"""Laying many small all-reduces end to end, so that they are packed and reduced as one array.

Terms are combined in the same order whoever owns an element, so no bit of a result changes.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from ..steps import LONG, SMALL, Leg, bytes_of
from ..trees import RADIX

_FEWEST = 8
_LARGEST_MEMBER = 32 << 10
_LARGEST_JOINED = 1 << 20
_LARGEST_IN_ORDER = 256 << 10  # many terms that are much larger are added as they come


def coalesced(legs: Sequence[Leg]) -> list[Leg]:
    """Replace runs of alike small routes, which have to be independent, with one route each."""
    others: list[Leg] = []
    alike: dict[Hashable, list[Leg]] = defaultdict(list)
    for leg in legs:
        how = leg.route.elementwise
        is_small = how and 0 < bytes_of(how.shape, how.dtype) <= _LARGEST_MEMBER
        (alike[how.kind] if how and is_small else others).append(leg)
    for members in alike.values():
        if len(members) < _FEWEST:  # a call of a few goes with its check, which is faster still
            others += members
        else:
            others += [_joined(run) for run in _runs(members)]
    return others


def _runs(legs: list[Leg]) -> Iterator[list[Leg]]:
    run: list[Leg] = []
    nbytes = 0
    for leg in legs:
        how = leg.route.elementwise
        assert how is not None
        # On a large group, small arrays are reduced up a tree; what joins them has to be as well.
        most = _LARGEST_JOINED if how.mesh.size <= RADIX else SMALL * how.mesh.size - 1
        nbytes += (own := bytes_of(how.shape, how.dtype))
        most = most if how.mesh.size <= LONG else min(most, _LARGEST_IN_ORDER)
        if run and nbytes > min(most, _LARGEST_JOINED):
            yield run
            run, nbytes = [], own
        run.append(leg)
    yield run


def _joined(run: list[Leg]) -> Leg:
    hows = [how for leg in run if (how := leg.route.elementwise)]
    route = hows[0].of_length(sum(math.prod(how.shape) for how in hows))
    return Leg(route, [k for leg in run for k in leg.arrays], hows)

"""Laying many small all-reduces end to end, so that they are packed and reduced as one array.

Terms are combined in the same order whoever owns an element, so no bit of a result changes.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from .regions import bytes_of
from .stages import MANY_TERMS, SMALL_BYTES, TensorRoute
from .trees import RADIX

_FEWEST = 8
_LARGEST_MEMBER = 32 << 10
_LARGEST_JOINED = 1 << 20
_LARGEST_IN_ORDER = 256 << 10  # many terms that are much larger are added as they come


def with_small_ones_joined(routes: Sequence[TensorRoute]) -> list[TensorRoute]:
    """Replace runs of alike small routes, which have to be independent, with one route each."""
    others: list[TensorRoute] = []
    alike: dict[Hashable, list[TensorRoute]] = defaultdict(list)
    for member in routes:
        how = member.route.all_reduce
        is_small = how and 0 < bytes_of(how.shape, how.dtype) <= _LARGEST_MEMBER
        (alike[how.kind] if how and is_small else others).append(member)
    for members in alike.values():
        if len(members) < _FEWEST:  # a call of a few goes with its check, which is faster
            others += members
        else:
            others += [_joined(run) for run in _runs(members)]
    return others


def _runs(routes: list[TensorRoute]) -> Iterator[list[TensorRoute]]:
    run: list[TensorRoute] = []
    nbytes = 0
    for member in routes:
        how = member.route.all_reduce
        assert how is not None
        # On a large group, small arrays are reduced up a tree; what joins them has to be as well.
        most = _LARGEST_JOINED if how.mesh.size <= RADIX else SMALL_BYTES * how.mesh.size - 1
        nbytes += (own := bytes_of(how.shape, how.dtype))
        most = most if how.mesh.size <= MANY_TERMS else min(most, _LARGEST_IN_ORDER)
        if run and nbytes > min(most, _LARGEST_JOINED):
            yield run
            run, nbytes = [], own
        run.append(member)
    yield run


def _joined(run: list[TensorRoute]) -> TensorRoute:
    hows = [how for member in run if (how := member.route.all_reduce)]
    route = hows[0].of_length(sum(math.prod(how.shape) for how in hows))
    return TensorRoute(route, [k for member in run for k in member.arrays], hows)

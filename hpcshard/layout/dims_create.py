"""Choosing the sizes of mesh dimensions that the user left open."""

import math
from collections.abc import Iterator

from .values import Shape


def squarest(ranks: int, ndim: int) -> Shape:
    """Factor a number of ranks into sizes that differ as little as can be, the largest first.

    Open MPI's ``MPI_Dims_create`` settles for less, such as 12 x 6, and a mesh must not depend on
    the MPI, nor need one.

    >>> squarest(72, 2), squarest(12, 3), squarest(7, 2)
    ((9, 8), (3, 2, 2), (7, 1))
    """
    small = [k for k in range(1, math.isqrt(ranks) + 1) if ranks % k == 0]
    divisors = sorted({*small, *(ranks // k for k in small)})
    candidates = _factorings(ranks, ndim, divisors)
    return min(candidates, key=lambda sizes: (sizes[0] - sizes[-1], -sizes[-1]))


def _factorings(number: int, count: int, divisors: list[int]) -> Iterator[Shape]:
    """Yield each way to write a number as a product of so many divisors that do not rise."""
    if number == 1:
        yield (1,) * count
        return
    fitting = [k for k in divisors if number % k == 0]
    for position, first in enumerate(fitting):
        if first**count >= number:
            for rest in _factorings(number // first, count - 1, fitting[: position + 1]):
                yield first, *rest

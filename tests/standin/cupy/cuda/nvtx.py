"""Notes the ranges that a profiler would show."""

available = True

_ranges = []
"""Each range's message, and whether it is still open."""


def RangeStart(message, color):
    _ranges.append([message, True])
    return len(_ranges) - 1


def RangeEnd(range_id):
    assert _ranges[range_id][1]
    _ranges[range_id][1] = False

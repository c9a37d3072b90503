"""``select``: a file as it looks after xarray's ``isel``."""

import dataclasses
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ...storage.contents import STRINGS, ArrayEntry, Contents, Entry, array_entry
from ..moving.block_moves import Selection
from .choosing import shape_of
from .metadata import Describer, check_dimensions
from .rules import carried_over

Indices = range | NDArray[np.int64]
Picks = tuple[Indices | int, ...]
"""Like a `Selection`, but in any order, and with any indices."""

_Indexer = int | slice | NDArray[Any]
_LONGEST_SHOWN = 16


class Select:
    """The ``select`` of one load."""

    def __init__(self, select: Any) -> None:
        if not isinstance(select, Mapping | None):
            raise TypeError(f"select maps dimensions to indices, as {{'time': 3}}, not {select!r}")
        self._indexers = {name: _indexer(name, given) for name, given in (select or {}).items()}
        self._stored: dict[str, tuple[ArrayEntry, tuple[str, ...]]] = {}

    def __str__(self) -> str:
        """Return what the ranks must agree on."""
        return str(sorted(f"{name}={_shown(given)}" for name, given in self._indexers.items()))

    def applied(self, contents: Contents) -> Contents:
        """Give a file's arrays the shapes, dimensions and saved layouts of their selected parts."""
        if not self._indexers:
            return contents
        describe = Describer(contents)
        dims = {e.path: describe.dims(e) for e in contents.arrays if e.kind not in STRINGS}
        check_dimensions("select", self._indexers, dims.values())

        def selected(entry: Entry) -> Entry:
            names = dims.get(entry.path, ())
            if not isinstance(entry, ArrayEntry) or self._indexers.keys().isdisjoint(names):
                return entry
            self._stored[entry.path] = entry, names
            dims[entry.path] = tuple(n for n in names if not isinstance(self._indexers.get(n), int))
            like = tuple(map(_like, self._picks(entry.path), entry.shape))
            layout = entry.layout and carried_over(entry.layout, entry.layout.mesh, like)
            block = array_entry(*entry[:3], shape_of(like), entry.dtype).block
            return entry._replace(shape=shape_of(like), block=block, layout=layout)

        return dataclasses.replace(contents, entries=[*map(selected, contents.entries)], dims=dims)

    def check_fits(self, path: str) -> None:
        """Refuse indices beyond a wanted array. In other groups, a dimension may be shorter."""
        if path not in self._stored:
            return
        entry, names = self._stored[path]
        for name, length in zip(names, entry.shape, strict=True):
            if isinstance(given := self._indexers.get(name, slice(None)), slice):
                continue
            if (indices := np.ravel(given)).dtype == bool:
                problem = "" if len(indices) == length else f"a mask of length {len(indices)}"
            else:
                outside = indices[(indices < -length) | (indices >= length)]
                problem = f"the index {outside[0]}" if len(outside) else ""
            if problem:
                raise IndexError(
                    f"select has {problem} for {name!r}, but that dimension of {path!r} has "
                    f"length {length}"
                )

    def picks(self, path: str, selection: Selection) -> Picks | None:
        """Find a part of a selected array in the stored one. None if nothing is selected of it."""
        return part_of(self._picks(path), selection) if path in self._stored else None

    def _picks(self, path: str) -> Picks:
        entry, names = self._stored[path]
        return tuple(
            _picked(self._indexers.get(name, slice(None)), length)
            for name, length in zip(names, entry.shape, strict=True)
        )


def part_of(picks: Picks, selection: Selection) -> Picks:
    """Select from the axes that some picks keep."""
    parts, found = iter(selection), list[Indices | int]()
    for pick in picks:
        if isinstance(pick, int):
            found.append(pick)
        elif isinstance(part := next(parts), int):
            found.append(int(pick[part]))
        else:
            found.append(_tidy(pick[part.start : part.stop : part.step]))
    return tuple(found)


def _indexer(name: Any, given: Any) -> _Indexer:
    """Accept what is wanted of one dimension."""
    try:
        if isinstance(given, slice):
            ends = given.start, given.stop, given.step
            found = slice(*(None if end is None else operator.index(end) for end in ends))
            found.indices(0)  # refuses a step of 0
            return found
        array = np.asarray(given)
        if array.ndim == 0 and array.dtype.kind in "iu":
            return int(array)
        if array.ndim == 1 and array.dtype == bool:
            return array.copy()
        if array.ndim == 1 and (array.dtype.kind in "iu" or not len(array)):
            return array.astype(np.int64, casting="unsafe" if _is_small(array) else "safe")
    except (TypeError, ValueError):
        pass
    raise TypeError(
        "select takes positions, as xarray's isel does: an integer, a slice of integers with a "
        f"step other than 0, or a flat list of integers or bools; but it has {given!r} for "
        f"{name!r}. To select by a coordinate's values, load that first and search it"
    )


def _is_small(array: NDArray[Any]) -> bool:
    return not len(array) or int(array.max()) < 2**63


def _picked(given: _Indexer, length: int) -> Indices | int:
    if isinstance(given, slice):
        return _tidy(range(length)[given])
    if isinstance(given, int):
        return given + length * (given < 0)
    return _tidy(np.flatnonzero(given) if given.dtype == bool else given + length * (given < 0))


def _tidy(indices: Indices) -> Indices:
    """Make a range of indices that are evenly spaced, with a step of 1 if that is open."""
    if len(indices) < 2:
        return range(int(indices[0]), int(indices[0]) + 1) if len(indices) else range(0)
    step = int(indices[1] - indices[0])
    if isinstance(indices, range) or not step or (np.diff(indices) != step).any():
        return indices
    return range(int(indices[0]), int(indices[-1]) + step, step)


def _like(pick: Indices | int, length: int) -> range | int:
    """Return a selection of the same length, which is the whole axis only if the pick is."""
    return pick if isinstance(pick, int | range) else range(length, length + len(pick))


def _shown(given: _Indexer) -> str:
    if not isinstance(given, np.ndarray):
        return str(given)
    if len(given) <= _LONGEST_SHOWN:
        return str(given.tolist())
    return f"{len(given)} indices (hash {xxhash.xxh3_64_hexdigest(given.tobytes())})"

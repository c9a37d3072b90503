"""Finding the scales of quantised weights, which files mark only by their names."""

import re
from collections import defaultdict
from collections.abc import Iterable

from ...layout.dtypes import DType
from ...storage.contents import ArrayEntry

_SCALE_WORDS = {"scale", "scales", "absmax", "scb", "qzeros", "zeros", "zero", "zp"}
_MORE_SCALE_WORDS = _SCALE_WORDS | {"inv", "point", "points", "global"}
_PACKING_WORDS = {"data", "qdata", "packed", "blocks"}
_WEIGHT_NAMES = {"weight", "qweight", "kernel", "w"}

_Words = tuple[str, ...]


class Scales:
    """The items of a file that are named as scales or zero points are.

    >>> scales = Scales(["fc.weight_scale_inv", "fc.input_scale", "out.scale_weight", "up.SCB"])
    >>> [scales.named_after(f"{layer}.weight") for layer in ("fc", "out", "up", "down")]
    [['fc.weight_scale_inv'], ['out.scale_weight'], ['up.SCB'], []]
    """

    def __init__(self, paths: Iterable[str]) -> None:
        self._by_owner: dict[_Words, list[str]] = defaultdict(list)
        for path in paths:
            module, name = _split(path)
            if _SCALE_WORDS.intersection(name):
                name = name[:-1] if name[-1].isdigit() else name  # as in weight_scale_2
                owner = tuple(word for word in name if word not in _MORE_SCALE_WORDS)
                self._by_owner[module + owner].append(path)

    def of(self, entry: ArrayEntry, dtype: DType) -> list[str]:
        """List the scales without which an array's numbers would be misread in another dtype."""
        old = entry.dtype
        is_float8 = old.itemsize == 1 and old.kind not in "biu"
        is_quantised = is_float8 or (old.kind in "iu" and dtype.kind not in "biu")
        return self.named_after(entry.path, is_float8) if is_quantised and dtype != old else []

    def named_after(self, path: str, is_weight: bool = False) -> list[str]:
        """List the scales that have an item's name; for a weight also those of its module."""
        module, name = _split(path)
        owners = [module + tuple(word for word in name if word not in _PACKING_WORDS)]
        if is_weight or _WEIGHT_NAMES.intersection(name):
            owners.append(module)
        return [
            found for words in owners for found in self._by_owner.get(words, ()) if found != path
        ]


def _split(path: str) -> tuple[_Words, _Words]:
    """Return the words before a path's last dot or slash, and those after it."""
    path = path.lower()
    at = max(path.rfind("."), path.rfind("/")) + 1
    return tuple(re.findall("[^./_]+", path[:at])), tuple(re.findall("[^_]+", path[at:]))

"""What a new file has beside its entries: dimension names, attributes, and how it is packed."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..layout.dtypes import accumulator, as_dtype, is_supported
from .contents import ArrayEntry, Contents
from .encoder import Encoder

TEXT = "str"


class Attribute(NamedTuple):
    """Text or numbers, as plain JSON values: one, or lists of them."""

    dtype: str
    """`TEXT`, or the name of the numbers' dtype."""
    value: Any

    @staticmethod
    def of(thing: Any) -> Attribute | None:
        """Describe a string, a real number, or a list or an array of either; else return None."""
        if isinstance(thing, str):
            return Attribute(TEXT, str.__str__(thing))
        if isinstance(thing, bytes):
            return Attribute(TEXT, thing.decode(errors="surrogateescape"))
        try:
            array = np.asarray(thing)
        except (TypeError, ValueError):  # a ragged list, or an array on a GPU
            return None
        if array.dtype.kind in "OSU":  # NumPy would turn the numbers of a mixed list into text
            items = np.asarray(thing, object).ravel().tolist()
            if not all(isinstance(item, str | bytes) for item in items):
                return None
            texts = [
                str(t, errors="surrogateescape") if isinstance(t, bytes) else str(t) for t in items
            ]
            return Attribute(TEXT, texts if array.ndim else texts[0])
        if not is_supported(array.dtype) or array.dtype.kind == "c":
            return None
        dtype = np.dtype(np.int8) if array.dtype == bool else accumulator(as_dtype(array.dtype))
        return Attribute(dtype.name, array.astype(dtype).tolist())

    def numbers(self) -> NDArray[Any]:
        """Return the values of one that is not text."""
        return np.array(self.value, self.dtype)

    def text(self) -> str:
        """Write it for a format that has only strings."""
        return self.value if isinstance(self.value, str) else json.dumps(self.value)


Attributes = dict[str, Attribute]


@dataclass(frozen=True)
class Extras:
    """The same on all ranks. A sink's ``takes`` says which of these its format has room for."""

    dims: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """By an array's path, the names of its axes; an empty one leaves the choice to the sink."""
    attrs: dict[str, Attributes] = field(default_factory=dict)
    """By the path of an array or a group. That of the file is empty."""
    compression: str | None = None
    max_file_bytes: int | None = None
    encoders: dict[str, Encoder] = field(default_factory=dict)
    """By the path of each array whose values are not stored as they are. All exports take them."""
    unlimited: str | None = None
    """The name of netCDF's record dimension."""

    def encoded(self, entry: ArrayEntry) -> ArrayEntry:
        """Give an array the dtype that its encoder makes."""
        encoder = self.encoders.get(entry.path)
        return entry if encoder is None else entry._replace(dtype=encoder.dtype)

    def all_encoded(self, contents: Contents) -> Contents:
        """Give all arrays the dtypes that their encoders make."""
        entries = [self.encoded(e) if isinstance(e, ArrayEntry) else e for e in contents.entries]
        return replace(contents, entries=entries)

    def to_text(self) -> str:
        """Write the dimension names and the attributes as JSON."""
        return json.dumps([self.dims, self.attrs])

    @staticmethod
    def from_text(text: str) -> Extras:
        """Read what `to_text` wrote."""
        dims, attrs = json.loads(text)
        return Extras(
            {path: tuple(names) for path, names in dims.items()},
            {path: {n: Attribute(*a) for n, a in found.items()} for path, found in attrs.items()},
        )

"""The table of contents of a file, in the same form for every format."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import xxhash

from ..layout.dtypes import DTYPES, EXTENDED, NAMES, DType
from ..layout.layout import Layout, layout_of
from ..layout.placements import parse_placements
from ..layout.records import Record, layout_record, mesh_from
from ..layout.values import Shape
from ..plan.boxes import block_shape

Key = str | int
Keys = tuple[Key, ...]
"""The way from the top of a state to one of its items."""

BLOCK_BYTES = 4 << 20
DEEPEST = 64
"""The most levels of nesting, in a state or in a file."""
STRINGS = "bytes", "str"
"""The kinds of values that are stored as arrays of bytes when they are long."""

_OPTIONAL = "skipped", "unsupported", "refused", "attr_dtypes", "dims"


class ContainerEntry(NamedTuple):
    """A "dict", or a "list", "tuple" or "per_rank" of ``length`` items."""

    keys: Keys
    path: str
    kind: str = "dict"
    length: int = 0
    fields: tuple[str, ...] = ()
    """Of a named tuple."""
    is_counter: bool = False


class ValueEntry(NamedTuple):
    """An item that the table of contents holds itself, as plain JSON values."""

    keys: Keys
    path: str
    kind: str
    value: Any


class ArrayEntry(NamedTuple):
    """A "tensor", a plain "array", a NumPy "scalar" or one of `STRINGS`, in blocks of one shape."""

    keys: Keys
    path: str
    kind: str
    shape: Shape
    dtype: DType
    block: Shape
    layout: Layout | None = None
    attrs: dict[str, Any] | None = None
    by_torch: bool = False
    """Whether an object gave it as a plain torch tensor, and so needs one back."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def grid(self) -> Shape:
        """The number of blocks along each axis."""
        return tuple(-(-n // step) for n, step in zip(self.shape, self.block, strict=True))


Entry = ContainerEntry | ValueEntry | ArrayEntry


@dataclass
class Contents:
    """All that a file holds, but for the data of its arrays. Parents come before their children."""

    format: str
    entries: list[Entry] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    """What holds no numbers of its own, such as text, by path, with the reason."""
    unsupported: dict[str, str] = field(default_factory=dict)
    """Likewise sound arrays that no tensor can hold. Asking for one is an error."""
    refused: dict[str, str] = field(default_factory=dict)
    """Likewise what is missing, or what HDF5 must not even open. It may have been a group."""
    attr_dtypes: dict[str, dict[str, str]] = field(default_factory=dict)
    """The dtypes of the arrays' attributes, by path and name."""
    dims: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """By an array's path, the names of its axes, of which some may be empty."""

    @property
    def unread(self) -> dict[str, str]:
        """All that the file has beside the entries, by path, with the reason."""
        return self.skipped | self.unsupported | self.refused

    @property
    def arrays(self) -> list[ArrayEntry]:
        """The entries that have data."""
        return [entry for entry in self.entries if isinstance(entry, ArrayEntry)]

    @functools.cached_property
    def block_numbers(self) -> tuple[dict[str, int], int]:
        """The number in the file of each array's first block, by path, and the count of all."""
        firsts, count = {}, 0
        for entry in self.arrays:
            firsts[entry.path] = count
            count += math.prod(entry.grid)
        return firsts, count

    def annotated(
        self, entry: ArrayEntry, attrs: Mapping[str, tuple[str, Any]], dims: tuple[str, ...]
    ) -> ArrayEntry:
        """Note an array's dimension names and attributes, and return its entry with the latter.

        Each attribute is the name of its dtype, and its value.
        """
        if any(dims):
            self.dims[entry.path] = dims
        if attrs:
            self.attr_dtypes[entry.path] = {name: dtype for name, (dtype, _) in attrs.items()}
        return entry._replace(attrs={name: value for name, (_, value) in attrs.items()} or None)

    def to_record(self) -> Record:
        """Write all of it as plain JSON values."""
        codec = Codec({})
        entries = [
            {"keys": key_texts(e.keys), "path": e.path, **codec.encode(e)} for e in self.entries
        ]
        if self.attrs:
            entries[0]["attrs"] = self.attrs
        record = {"format": self.format, "meshes": codec.meshes, "entries": entries}
        return record | {name: found for name in _OPTIONAL if (found := getattr(self, name))}

    @staticmethod
    def from_record(record: Record) -> Contents:
        """Read what `to_record` wrote."""
        codec, attrs = Codec(record["meshes"]), record["entries"][0].get("attrs", {})
        entries = [codec.decode(keys_from(e["keys"]), e["path"], e) for e in record["entries"]]
        optional = {name: record.get(name, {}) for name in _OPTIONAL}
        optional["dims"] = {path: tuple(names) for path, names in optional["dims"].items()}
        return Contents(record["format"], entries, attrs, **optional)


class Codec:
    """Turns entries into plain JSON values and back. Those refer by name to ``meshes``."""

    def __init__(self, meshes: dict[str, Record]) -> None:
        self.meshes = meshes
        mesh_named = functools.cache(lambda name: mesh_from(meshes[name]))
        self._layout = functools.cache(
            lambda shape, mesh, text: layout_of(shape, mesh_named(mesh), parse_placements(text))
        )

    def encode(self, entry: Entry) -> Record:
        """Describe an entry, but for its keys and path."""
        record: Record = {"kind": entry.kind}
        if isinstance(entry, ArrayEntry):
            record.update(shape=entry.shape, dtype=NAMES[entry.dtype], block=entry.block)
            if entry.layout is not None:
                layout, _, name = _described(entry.layout)
                record.update(mesh=name, placements=layout["placements"])
                self.meshes[name] = layout["mesh"]
            if entry.attrs:
                record["attrs"] = entry.attrs
            if entry.by_torch:
                record["torch"] = True
        elif isinstance(entry, ValueEntry):
            record["value"] = entry.value
        elif entry.kind != "dict":
            record["length"] = entry.length
            if entry.fields:
                record["fields"] = entry.fields
        elif entry.is_counter:
            record["counter"] = True
        return record

    def decode(self, keys: Keys, path: str, record: Record) -> Entry:
        """Read what `encode` wrote."""
        kind = record["kind"]
        if "value" in record:
            return ValueEntry(keys, path, kind, record["value"])
        if "shape" not in record:
            length, fields = record.get("length", 0), tuple(record.get("fields", ()))
            return ContainerEntry(keys, path, kind, length, fields, "counter" in record)
        shape, block, dtype = tuple(record["shape"]), record["block"], DTYPES[record["dtype"]]
        layout = record.get("mesh") and self._layout(shape, record["mesh"], record["placements"])
        optional = record.get("attrs"), "torch" in record
        return ArrayEntry(keys, path, kind, shape, dtype, tuple(block), layout, *optional)


def array_entry(
    keys: Keys, path: str, kind: str, shape: Shape, dtype: DType, layout: Layout | None = None
) -> ArrayEntry:
    """Describe an array whose blocks are each contiguous in C order."""
    block = block_shape(shape, BLOCK_BYTES // dtype.itemsize)
    return ArrayEntry(keys, path, kind, shape, dtype, block, layout)


def dataset_attributes(entry: ArrayEntry) -> dict[str, str]:
    """Return the attributes of an array's dataset in a checkpoint."""
    attrs = {"dtype": NAMES[entry.dtype]} if entry.dtype in EXTENDED else {}
    if entry.layout is not None:
        attrs["layout"] = _described(entry.layout)[1]
    return attrs


def key_texts(keys: Keys) -> list[str]:
    """Write keys so that their type shows, and so that integers of any size fit into JSON."""
    return [f"s:{key}" if isinstance(key, str) else f"i:{key:x}" for key in keys]


def keys_from(texts: Iterable[str]) -> Keys:
    """Read what `key_texts` wrote."""
    return tuple(text[2:] if text[0] == "s" else int(text[2:], 16) for text in texts)


@functools.lru_cache(maxsize=256)
def _described(layout: Layout) -> tuple[Record, str, str]:
    """Return a layout's record, the text of that, and the name of its mesh."""
    record = layout_record(layout)
    return record, json.dumps(record), xxhash.xxh3_64_hexdigest(json.dumps(record["mesh"]).encode())

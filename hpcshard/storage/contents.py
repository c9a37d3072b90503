"""The table of contents of a file, in the same form for every format."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Iterable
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


class ContainerEntry(NamedTuple):
    """A "dict", or a "list", "tuple" or "per_rank" of ``length`` items."""

    keys: Keys
    path: str
    kind: str = "dict"
    length: int = 0
    fields: tuple[str, ...] = ()
    """Of a named tuple."""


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

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def grid(self) -> Shape:
        """The number of blocks along each axis."""
        return tuple(-(-n // step) for n, step in zip(self.shape, self.block, strict=True))


Entry = ContainerEntry | ValueEntry | ArrayEntry


@dataclass(frozen=True)
class Info:
    """What a file says about one array."""

    shape: Shape
    dtype: DType
    layout: Layout | None
    """How a tensor lay when it was saved; None for a plain array, or a file that others wrote."""
    attrs: dict[str, Any]
    """The dataset's HDF5 attributes, or the safetensors file's metadata."""


@dataclass
class Contents:
    """All that a file holds, but for the data of its arrays. Parents come before their children."""

    format: str
    entries: list[Entry] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    """What cannot be loaded: each path with the reason."""
    refused: dict[str, str] = field(default_factory=dict)
    """What HDF5 must not even open, by path, with the reason. Asking for it is an error."""
    attr_dtypes: dict[str, dict[str, str]] = field(default_factory=dict)
    """The dtypes of the attributes by which arrays are scaled, by path and name."""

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

    def info(self, entry: ArrayEntry) -> Info:
        """Describe an array to the user."""
        own = dataset_attributes(entry) if self.format == "hpcshard" else {}
        return Info(entry.shape, entry.dtype, entry.layout, self.attrs | (entry.attrs or {}) | own)

    def to_record(self) -> Record:
        """Write all of it as plain JSON values."""
        codec = Codec({})
        entries = [
            {"keys": key_texts(e.keys), "path": e.path, **codec.encode(e)} for e in self.entries
        ]
        if self.attrs:
            entries[0]["attrs"] = self.attrs
        record = {"format": self.format, "meshes": codec.meshes, "entries": entries}
        rare = {"skipped": self.skipped, "refused": self.refused, "attr_dtypes": self.attr_dtypes}
        return record | {name: found for name, found in rare.items() if found}

    @staticmethod
    def from_record(record: Record) -> Contents:
        """Read what `to_record` wrote."""
        codec, attrs = Codec(record["meshes"]), record["entries"][0].get("attrs", {})
        entries = [codec.decode(keys_from(e["keys"]), e["path"], e) for e in record["entries"]]
        skipped, refused = record.get("skipped", []), record.get("refused", {})
        return Contents(
            record["format"], entries, attrs, skipped, refused, record.get("attr_dtypes", {})
        )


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
        elif isinstance(entry, ValueEntry):
            record["value"] = entry.value
        elif entry.kind != "dict":
            record["length"] = entry.length
            if entry.fields:
                record["fields"] = entry.fields
        return record

    def decode(self, keys: Keys, path: str, record: Record) -> Entry:
        """Read what `encode` wrote."""
        kind = record["kind"]
        if "value" in record:
            return ValueEntry(keys, path, kind, record["value"])
        if "shape" not in record:
            fields = tuple(record.get("fields", ()))
            return ContainerEntry(keys, path, kind, record.get("length", 0), fields)
        shape, block, dtype = tuple(record["shape"]), record["block"], DTYPES[record["dtype"]]
        layout = record.get("mesh") and self._layout(shape, record["mesh"], record["placements"])
        return ArrayEntry(keys, path, kind, shape, dtype, tuple(block), layout, record.get("attrs"))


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

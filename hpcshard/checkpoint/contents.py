"""The table of contents of a file, in the same form for every format."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ..layout.dtypes import DTYPES, DType, as_bits
from ..layout.layout import Layout
from ..layout.mesh import ProcessMesh
from ..layout.placements import format_placements, parse_placements
from ..layout.records import Record, layout_record, mesh_from, mesh_record
from ..layout.values import Shape
from ..plan.boxes import block_shape

Key = str | int
Keys = tuple[Key, ...]
"""The way from the top of a state to one of its items."""

BLOCK_BYTES = 4 << 20
DEEPEST = 64
"""The most levels of nesting, in a state or in a file."""

CONTAINERS = "dict", "list", "tuple", "per_rank"
ARRAYS = "tensor", "array", "scalar"
"""A DistTensor, a plain array and a NumPy scalar: the kinds whose data lie in blocks."""


class Entry(NamedTuple):
    """One item of a state."""

    keys: Keys
    path: str
    node: Record
    """Its ``kind`` and whatever else describes it, as plain JSON values."""

    @property
    def kind(self) -> str:
        return self.node["kind"]  # type: ignore[no-any-return]

    @property
    def shape(self) -> Shape:
        return tuple(self.node["shape"])

    @property
    def dtype(self) -> DType:
        return DTYPES[self.node["dtype"]]

    @property
    def raw_dtype(self) -> DType:
        """The dtype of the bytes in the file."""
        return _raw_dtype(self.node["dtype"], self.node.get("raw"))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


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
    entries: list[Entry]
    meshes: dict[str, Record] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    """What cannot be loaded: each path with the reason."""
    _layouts: dict[Any, Layout] = field(default_factory=dict, repr=False)
    _meshes: dict[str, ProcessMesh] = field(default_factory=dict, repr=False)

    @property
    def arrays(self) -> list[Entry]:
        """The entries that have data."""
        return [entry for entry in self.entries if entry.node["kind"] in ARRAYS]

    def layout(self, node: Record) -> Layout | None:
        """Return the layout that a node records, if it does."""
        if "mesh" not in node:
            return None
        key = tuple(node["shape"]), node["mesh"], node["placements"]
        if key not in self._layouts:
            if key[1] not in self._meshes:
                self._meshes[key[1]] = mesh_from(self.meshes[key[1]])
            self._layouts[key] = Layout(key[0], self._meshes[key[1]], parse_placements(key[2]))
        return self._layouts[key]

    def record(self, layout: Layout) -> dict[str, str]:
        """Note a layout's mesh, and return the fields by which a node records the layout."""
        mesh = mesh_record(layout.mesh)
        name = xxhash.xxh3_64_hexdigest(json.dumps(mesh).encode())
        self.meshes[name] = mesh
        return {"mesh": name, "placements": format_placements(layout.placements)}

    def info(self, entry: Entry) -> Info:
        """Describe an array to the user."""
        attrs = entry.node.get("attrs", self.entries[0].node.get("attrs")) or {}
        attrs = attrs | (self.attributes(entry) if self.format == "hpcshard" else {})
        return Info(entry.shape, entry.dtype, self.layout(entry.node), attrs)

    def attributes(self, entry: Entry) -> dict[str, str]:
        """Return the attributes of an array's dataset in a checkpoint."""
        attrs = {}
        if as_bits(entry.dtype) != entry.dtype:
            attrs["dtype"] = entry.node["dtype"]
        if "mesh" in entry.node:
            attrs["layout"] = _layout_text(self.layout(entry.node))
        return attrs

    def to_text(self) -> str:
        """Write all of it as JSON."""
        entries = [
            {"keys": key_texts(keys), "path": path, **node} for keys, path, node in self.entries
        ]
        record = {"format": self.format, "meshes": self.meshes, "entries": entries}
        return json.dumps(
            record | {"skipped": self.skipped} if self.skipped else record, ensure_ascii=False
        )

    @staticmethod
    def from_text(text: str) -> Contents:
        """Read what `to_text` wrote."""
        record = json.loads(text)
        entries = [Entry(keys_from(e.pop("keys")), e.pop("path"), e) for e in record["entries"]]
        return Contents(record["format"], entries, record["meshes"], record.get("skipped", []))


def array_node(kind: str, shape: Sequence[int], dtype: str, **more: Any) -> Record:
    """Describe an array that is contiguous in its file."""
    block = block_shape(tuple(shape), BLOCK_BYTES // DTYPES[dtype].itemsize)
    return {"kind": kind, "shape": list(shape), "dtype": dtype, "block": list(block), **more}


@functools.lru_cache(maxsize=256)
def _layout_text(layout: Layout) -> str:
    return json.dumps(layout_record(layout))


@functools.cache
def _raw_dtype(name: str, raw: str | None) -> DType:
    return np.dtype(raw or as_bits(DTYPES[name]).newbyteorder("<"))


def key_texts(keys: Keys) -> list[str]:
    """Write keys so that their type shows, and so that integers of any size fit into JSON."""
    return [f"s:{key}" if isinstance(key, str) else f"i:{key:x}" for key in keys]


def keys_from(texts: Iterable[str]) -> Keys:
    """Read what `key_texts` wrote."""
    return tuple(text[2:] if text[0] == "s" else int(text[2:], 16) for text in texts)

"""safetensors: a JSON header, then the arrays. Large models come as several files and an index."""

import json
import math
import os
from collections import defaultdict
from typing import Any, BinaryIO, ClassVar

from ...layout.dtypes import DTYPES, NAMES
from ...layout.values import as_shape
from ..blocks import Location
from ..contents import STRINGS, ArrayEntry, ContainerEntry, Contents, Entry, array_entry
from ..disk.draft import Pieces
from ..extras import Attribute, Extras
from ..files import CheckpointError, reason
from ..names import plain, shown
from ..reader import Reader
from ..sink import Sink

LARGEST_HEADER = 100_000_000

_METADATA = "__metadata__"
_CODES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}
_DTYPES = {code: DTYPES[name] for name, code in _CODES.items()}


class SafetensorsReader(Reader):
    """Reads one file."""

    def scan(self, file: BinaryIO, thorough: bool) -> None:
        self.contents = Contents("safetensors", [ContainerEntry((), "")])
        self._add_file(self.path, None)

    def _add_file(self, path: str, names: set[str] | None) -> None:
        """Read and check a header, and take the arrays with those names, or all."""
        file, size = self.hold(path), self.sizes[path]
        file.seek(0)
        start = 8 + int.from_bytes(file.read(8), "little")
        if start > size:
            raise CheckpointError(f"it is truncated: its header ends at byte {start} of {size}")
        header = _parse(file, start - 8, "header")
        metadata = header.pop(_METADATA, None) or {}
        if not isinstance(metadata, dict):
            raise CheckpointError(f"its {_METADATA} is not a JSON object")
        self.contents.attrs.update(metadata)
        spans = []
        for name, fields in header.items():
            code, shape, begin, end = _fields(name, fields)
            spans.append((begin, end, name))
            if code not in _DTYPES:
                if names is None or name in names:
                    self.contents.unsupported[name] = f"tensors cannot have its dtype, {code!r}"
            elif end - begin != math.prod(shape) * _DTYPES[code].itemsize:
                raise CheckpointError(
                    f"{name!r} has {end - begin} bytes, which is not {code} {shape}"
                )
            elif names is None or name in names:
                self.contents.entries.append(
                    array_entry((name,), name, "tensor", shape, _DTYPES[code])
                )
                self.locations[name] = Location(start + begin, file=path)
        reached = 0
        for begin, end, name in sorted(spans):
            if begin != reached or end < begin:
                raise CheckpointError(f"the data of {name!r} overlap others, or follow a hole")
            reached = end
        if start + reached != size:
            problem = "it is truncated" if start + reached > size else "it is too long"
            raise CheckpointError(f"{problem}: its data end at byte {start + reached} of {size}")


class IndexReader(SafetensorsReader):
    """Reads the files that a ``*.index.json`` names."""

    def parts(self) -> dict[str, set[str]]:
        """Read the index: the name of each file, with those of its arrays."""
        (file := self.hold(self.path)).seek(0)
        files = _parse(file, self.sizes[self.path], "index").get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
            raise CheckpointError("it is JSON, but not a safetensors index: it has no weight_map")
        keys_in = defaultdict(set)
        for key, name in files.items():
            keys_in[name].add(key)
        return keys_in

    def scan(self, file: BinaryIO, thorough: bool) -> None:
        self.contents = Contents("safetensors", [ContainerEntry((), "")])
        for name, keys in self.parts().items():
            part = os.path.join(os.path.dirname(self.path), name)
            if not os.path.isfile(part):
                raise CheckpointError(f"its part {name!r} is missing")
            try:
                self._add_file(part, keys)
            except (OSError, ValueError) as error:
                raise CheckpointError(f"its part {name!r}: {reason(error)}") from error
            for key in sorted(keys.difference(self.locations)):
                if key not in self.contents.unsupported:
                    raise CheckpointError(f"its index puts {key!r} in {name!r}, where it is not")


class SafetensorsSink(Sink):
    """Writes one file."""

    takes: ClassVar[tuple[str, ...]] = ("attrs",)

    def __init__(self, path: str, contents: Contents, extras: Extras) -> None:
        super().__init__(path, contents, extras)
        names = {_METADATA}
        for entry in contents.entries:
            what = entry.kind
            if isinstance(entry, ArrayEntry) and what not in STRINGS:
                what = NAMES[entry.dtype]
            if entry.keys and extras.attrs.get(entry.path):
                raise ValueError(
                    f"safetensors has attributes only for the whole file, not for "
                    f"{shown(entry.keys)}; give them as attrs={{'/': ...}}"
                )
            if entry.kind in ("dict", "list", "tuple"):
                continue
            if not isinstance(entry, ArrayEntry) or what not in _CODES:
                raise TypeError(
                    f"{shown(entry.keys)} is {what}, which safetensors cannot hold; "
                    "leave it out, or save to HDF5"
                )
            if (name := dotted_name(entry)) in names:
                raise ValueError(
                    f"safetensors joins keys with dots, and the name {name!r} is taken"
                )
            names.add(name)

    @staticmethod
    def holds(entry: Entry, name: str, attribute: Attribute) -> bool:
        return not entry.keys

    def _lay_out(self, alignment: int) -> tuple[int, Pieces, list[int]]:
        return self._lay_out_file(self.contents.arrays)

    def _lay_out_file(self, arrays: list[ArrayEntry]) -> tuple[int, Pieces, list[int]]:
        """Wide dtypes come first, so that every array is aligned."""
        given = {name: value.text() for name, value in self.extras.attrs.get("", {}).items()}
        metadata, end = self.contents.attrs | given, 0
        header: dict[str, Any] = {_METADATA: metadata} if metadata else {}
        for entry in sorted(arrays, key=lambda entry: -entry.dtype.itemsize):
            fields = {"dtype": _CODES[NAMES[entry.dtype]], "shape": entry.shape}
            header[dotted_name(entry)] = fields | {"data_offsets": [end, end + entry.nbytes]}
            end += entry.nbytes
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        text += b" " * (-len(text) % 8)
        if len(text) > LARGEST_HEADER:
            raise CheckpointError(f"its header would exceed the format's {LARGEST_HEADER} bytes")
        start = 8 + len(text)
        offsets = [start + header[dotted_name(entry)]["data_offsets"][0] for entry in arrays]
        return start + end, [(0, len(text).to_bytes(8, "little") + text)], offsets


def dotted_name(entry: Entry) -> str:
    """Return an array's name in the file."""
    return ".".join(map(plain, entry.keys))


def _parse(file: Any, length: int, what: str) -> dict[str, Any]:
    if length > LARGEST_HEADER:
        raise CheckpointError(f"its {what} has {length} bytes, but the limit is {LARGEST_HEADER}")
    try:
        parsed = json.loads(file.read(length), object_pairs_hook=_without_repeats)
    except RecursionError:
        raise CheckpointError(f"its {what} is nested too deeply") from None
    except ValueError as error:
        raise CheckpointError(f"its {what} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise CheckpointError(f"its {what} is not a JSON object")
    return parsed


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a name appears twice")
    return found


def _fields(name: str, fields: Any) -> tuple[str, tuple[int, ...], int, int]:
    try:
        code, shape, (begin, end) = fields["dtype"], fields["shape"], fields["data_offsets"]
        if type(code) is str and type(shape) is list and type(begin) is type(end) is int:
            return code, as_shape(shape), begin, end
    except (TypeError, ValueError, KeyError):
        pass
    raise CheckpointError(f"the header has no valid dtype, shape and data_offsets for {name!r}")

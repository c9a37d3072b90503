"""safetensors: a JSON header, then the arrays. Large models come as several files and an index."""

from __future__ import annotations

import json
import math
import os
from typing import Any

from ..layout.dtypes import DTYPES
from ..layout.values import as_shape
from .contents import ARRAYS, Contents, Entry, array_node
from .errors import CheckpointError, reason
from .files import Skeleton
from .names import plain, shown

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
_NAMES = {code: name for name, code in _CODES.items()}


def read(path: str) -> Contents:
    """Read and check the header of one file."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        start = 8 + int.from_bytes(file.read(8), "little")
        if start > size:
            raise CheckpointError(f"it is truncated: its header ends at byte {start} of {size}")
        header = _parse(file, start - 8, "header")
    metadata = header.pop(_METADATA, None) or {}
    if not isinstance(metadata, dict):
        raise CheckpointError(f"its {_METADATA} is not a JSON object")
    contents = Contents("safetensors", [Entry((), "", {"kind": "dict", "attrs": metadata})])
    spans = []
    for name, fields in header.items():
        code, shape, begin, end = _fields(name, fields)
        spans.append((begin, end, name))
        if code not in _NAMES:
            contents.skipped.append(f"{name!r} (dtype {code!r})")
        elif end - begin != math.prod(shape) * DTYPES[_NAMES[code]].itemsize:
            raise CheckpointError(f"{name!r} has {end - begin} bytes, which is not {code} {shape}")
        else:
            node = array_node("tensor", shape, _NAMES[code], offset=start + begin)
            contents.entries.append(Entry((name,), name, node))
    reached = 0
    for begin, end, name in sorted(spans):
        if begin != reached or end < begin:
            raise CheckpointError(f"the data of {name!r} overlap others, or follow a hole")
        reached = end
    if start + reached != size:
        problem = "it is truncated" if start + reached > size else "it is too long"
        raise CheckpointError(f"{problem}: its data end at byte {start + reached} of {size}")
    return contents


def read_index(path: str) -> Contents:
    """Read a ``*.index.json``, and the headers of the files that it names."""
    with open(path, "rb") as file:
        files = _parse(file, os.fstat(file.fileno()).st_size, "index").get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise CheckpointError("it is JSON, but not a safetensors index: it has no weight_map")
    contents = Contents("safetensors", [Entry((), "", {"kind": "dict"})])
    for name in dict.fromkeys(files.values()):
        part = os.path.join(os.path.dirname(path), name)
        if not os.path.isfile(part):
            raise CheckpointError(f"its part {name!r} is missing")
        try:
            found = read(part)
        except (OSError, ValueError) as error:
            raise CheckpointError(f"its part {name!r}: {reason(error)}") from error
        contents.entries[0].node.setdefault("attrs", {}).update(found.entries[0].node["attrs"])
        contents.skipped += found.skipped
        for entry in found.arrays:
            if files.get(entry.path) == name:
                entry.node["file"] = part
                contents.entries.append(entry)
    loaded = {entry.path for entry in contents.arrays}
    for key, name in files.items():
        if key not in loaded and not any(s.startswith(f"{key!r} (") for s in contents.skipped):
            raise CheckpointError(f"its index puts {key!r} in {name!r}, where it is not")
    return contents


def check(contents: Contents) -> None:
    """Refuse a state that the format cannot hold."""
    names = {_METADATA}
    for entry in contents.entries:
        if entry.kind in ("dict", "list", "tuple"):
            continue
        if entry.kind not in ARRAYS or entry.node["dtype"] not in _CODES:
            raise TypeError(
                f"{shown(entry.keys)} is {entry.node.get('dtype', entry.kind)}, which safetensors "
                "cannot hold; leave it out, or save to HDF5"
            )
        if _name(entry) in names:
            raise ValueError(
                f"safetensors joins keys with dots, and the name {_name(entry)!r} is taken"
            )
        names.add(_name(entry))


def lay_out(contents: Contents) -> Skeleton:
    """Build the header. Wide dtypes come first, so that every array is aligned."""
    metadata = contents.entries[0].node.get("attrs")  # of the file that this one is converted from
    header: dict[str, Any] = {_METADATA: metadata} if metadata else {}
    end = 0
    for entry in sorted(contents.arrays, key=lambda entry: -entry.dtype.itemsize):
        fields = {"dtype": _CODES[entry.node["dtype"]], "shape": entry.node["shape"]}
        header[_name(entry)] = fields | {"data_offsets": [end, end + entry.nbytes]}
        end += entry.nbytes
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > LARGEST_HEADER:
        raise CheckpointError(f"its header would exceed the format's {LARGEST_HEADER} bytes")
    start = 8 + len(text)
    offsets = [start + header[_name(entry)]["data_offsets"][0] for entry in contents.arrays]
    return Skeleton(start + end, [(0, len(text).to_bytes(8, "little") + text)], offsets, None)


def _name(entry: Entry) -> str:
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

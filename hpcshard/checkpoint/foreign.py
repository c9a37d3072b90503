"""HDF5, netCDF-4 and .npy files that other programs wrote."""

from __future__ import annotations

import math
import os
import warnings
from collections import Counter
from typing import Any

import numpy as np

from ..layout.dtypes import DTYPES, EXTENDED, NAMES, as_bits, as_dtype, is_supported
from ..layout.values import as_shape
from ..plan.boxes import block_shape
from .contents import BLOCK_BYTES, DEEPEST, Contents, Entry, Keys, array_node
from .errors import CheckpointError

_LARGEST_NPY_HEADER = 10_000
_LARGEST_ATTRIBUTE = 1 << 16
_MOST_NAMES = 8  # of one group, since links to links multiply
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"


def read_hdf5(file: Any) -> Contents:
    """List the numeric datasets of an open file, nested as its groups are."""
    contents = Contents("hdf5", [])
    _visit(file, (), contents, [], Counter())
    return contents


def read_npy(path: str) -> Contents:
    """Read the header of a .npy file, whose one array is named after the file."""
    with open(path, "rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about headers that Python 2 wrote
        old = np.lib.format.read_magic(file)[0] == 1
        length = int.from_bytes(file.read(2 if old else 4), "little")
        if length > _LARGEST_NPY_HEADER:
            raise CheckpointError(
                f"its header has {length} bytes; the limit is {_LARGEST_NPY_HEADER}"
            )
        file.seek(8)
        read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        extents, fortran, dtype = read(file)
        offset, size = file.tell(), os.fstat(file.fileno()).st_size
    if not is_supported(dtype):
        raise CheckpointError(f"its dtype, {dtype}, is not one that tensors can have")
    shape = as_shape(extents)
    if (end := offset + math.prod(shape) * dtype.itemsize) > size:
        raise CheckpointError(f"it is truncated: its data end at byte {end} of {size}")
    stored = shape[::-1] if fortran else shape
    node = array_node("tensor", stored, NAMES[as_dtype(dtype)], offset=offset, raw=dtype.str)
    node |= {"shape": list(shape), "fortran": True} if fortran else {}
    name = os.path.splitext(os.path.basename(path))[0]
    return Contents("npy", [Entry((), "", {"kind": "dict"}), Entry((name,), name, node)])


def _visit(
    group: Any, keys: Keys, contents: Contents, above: list[Any], seen: Counter[Any]
) -> None:
    import h5py

    if len(keys) > DEEPEST:
        raise CheckpointError(f"its groups are nested more than {DEEPEST} levels deep")
    seen[group.id] += 1
    contents.entries.append(Entry(keys, "/".join(map(str, keys)), {"kind": "dict"}))
    for name in group.id:
        inner = (*keys, name.decode(errors="surrogateescape"))
        path = "/".join(map(str, inner))
        try:
            found = h5py.h5o.open(group.id, name)
        except (KeyError, OSError, RuntimeError):
            if group.id.links.get_info(name).type == h5py.h5l.TYPE_HARD:
                raise
            contents.skipped.append(f"{path!r} (a link that leads nowhere)")
            continue
        if found.fileno != group.id.fileno:
            contents.entries[0].node["several_files"] = True
        if isinstance(found, h5py.h5d.DatasetID):
            _add_dataset(h5py.Dataset(found), Entry(inner, path, {}), contents)
        elif isinstance(found, h5py.h5g.GroupID):
            if found in (*above, group.id) or seen[found] >= _MOST_NAMES:
                contents.skipped.append(f"{path!r} (another name of a group)")
            else:
                _visit(h5py.Group(found), inner, contents, [*above, group.id], seen)


def _missing_source(dataset: Any) -> str | None:
    """Name a file that a virtual dataset needs and lacks. HDF5 would read that part as zeros."""
    here = os.path.dirname(dataset.file.filename)
    for name in {source.file_name for source in dataset.virtual_sources()} - {"."}:
        places = name, os.path.join(here, name), os.path.join(here, os.path.basename(name))
        if not ("%" in name or "HDF5_VDS_PREFIX" in os.environ or any(map(os.path.exists, places))):
            return str(name)
    return None


def _add_dataset(dataset: Any, entry: Entry, contents: Contents) -> None:
    attrs = _attributes(dataset)
    if str(attrs.get("NAME", "")).startswith(_BARE_DIMENSION):
        return
    try:
        raw = dataset.dtype
    except (TypeError, ValueError):  # HDF5 has types that NumPy lacks
        raw = np.dtype(object)
    if dataset.shape is None or not is_supported(raw):
        contents.skipped.append(f"{entry.path!r} (not numeric)")
        return
    shape, dtype = as_shape(dataset.shape), as_dtype(raw)
    tagged = DTYPES.get(str(attrs.get("dtype")), dtype)
    if tagged in EXTENDED and raw == as_bits(tagged):
        dtype = tagged
    offset = dataset.id.get_offset() if dataset.id.get_storage_size() else None
    if offset is not None and offset + dataset.nbytes > os.path.getsize(dataset.file.filename):
        raise CheckpointError(f"the data of {entry.path!r} end after the file does")
    node = array_node("tensor", shape, NAMES[dtype], raw=as_bits(dtype).str, attrs=attrs)
    if dataset.is_virtual or dataset.external:
        contents.entries[0].node["several_files"] = True
        if missing := dataset.is_virtual and _missing_source(dataset):
            node["problem"] = f"is virtual, and its source {missing!r} is missing"
    elif not dataset.id.get_storage_size():
        node["unwritten"] = True
    if chunks := dataset.chunks:  # whole chunks, so that each is decompressed once
        grid = tuple(-(-extent // chunk) for extent, chunk in zip(shape, chunks, strict=True))
        counts = block_shape(grid, BLOCK_BYTES // (math.prod(chunks) * dtype.itemsize))
        node["block"] = [
            max(min(n * c, e), 1) for n, c, e in zip(counts, chunks, shape, strict=True)
        ]
    contents.entries.append(entry._replace(node=node))


def _attributes(dataset: Any) -> dict[str, Any]:
    """Read those attributes that are small and made of numbers or text."""
    found = {}
    for name in dataset.attrs:
        try:
            if dataset.attrs.get_id(name).get_storage_size() <= _LARGEST_ATTRIBUTE:
                found[os.fsdecode(name)] = _plain(np.asarray(dataset.attrs[name]).tolist())
        except (OSError, RuntimeError, TypeError, ValueError):
            continue
    return found


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if not isinstance(value, str | int | float):
        raise TypeError
    return value

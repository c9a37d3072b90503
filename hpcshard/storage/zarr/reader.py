"""A store's arrays, with the dimension names and the fill values that xarray finds in it."""

import base64
import json
import math
import os
import re
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ...layout.dtypes import as_dtype, is_supported
from ...layout.values import as_shape
from ..blocks import Block, Location, blocks_of, in_chunks
from ..contents import DEEPEST, ArrayEntry, ContainerEntry, Contents, Keys, array_entry
from ..extras import TEXT, Attribute, Attributes
from ..files import CheckpointError, check_regular, needing_extra, reason
from ..reader import CHANGED, LibraryReader

ZARR = "zarr"
METADATA = "zarr.json", ".zarray", ".zgroup"
"""The files of which one makes a folder an array or a group."""

_DIMENSIONS, _FILL = "_ARRAY_DIMENSIONS", "_FillValue"


def metadata_in(folder: str) -> str | None:
    """Return the file that stands for a folder of a store, if it is one."""
    return next(filter(os.path.lexists, (os.path.join(folder, name) for name in METADATA)), None)


class ZarrReader(LibraryReader):
    """Reads the numeric arrays of a store, nested as its groups are. Its path is a `METADATA`."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._arrays: dict[str, Any] = {}

    def scan(self, file: BinaryIO, thorough: bool) -> None:
        _nodes()
        self.contents = Contents(ZARR)
        if not self._is_array(self.path):
            return self._visit(self.path, (), [])
        self.contents.entries.append(ContainerEntry((), ""))
        folder = os.path.basename(os.path.abspath(os.path.dirname(self.path)))
        self._add_array(self.path, (folder.removesuffix(".zarr") or folder,))

    def _fill_part(self, path: str, ranges: Sequence[range], out: NDArray[Any]) -> None:
        array = self._array(path)
        try:
            _nodes().read_into(array, ranges, out)
        except OSError:
            raise
        except Exception as error:  # each codec has errors of its own
            raise ValueError(f"a chunk is truncated or damaged ({reason(error)})") from error

    def _stored_blocks(self, entry: ArrayEntry) -> Iterable[Block]:
        """Leave out what a sparse array only declares, which may be petabytes."""
        if math.prod(entry.grid) <= 1:
            return super()._stored_blocks(entry)
        array, top = self._array(entry.path), os.path.dirname(self._metadata_of(entry.path))
        files = (f"{at[len(top) :]}/{name}" for at, _, names in os.walk(top) for name in names)
        places = [list(map(int, re.findall("[0-9]+", name))) for name in files]
        places = [place for place in places if len(place) == array.ndim]
        shape = array.shards or array.chunks
        if len(places) * math.prod(shape) >= math.prod(entry.shape):
            return super()._stored_blocks(entry)
        boxes = (Block(tuple(np.multiply(place, shape).tolist()), shape) for place in places)
        boxes = (box.within(entry.shape) for box in boxes)
        return (block for box in boxes for block in blocks_of(box.shape, entry.block, box.start))

    def _visit(self, metadata: str, keys: Keys, above: list[str]) -> None:
        if len(keys) > DEEPEST:
            raise CheckpointError(f"its groups are nested more than {DEEPEST} levels deep")
        folder, path = os.path.dirname(metadata), _path(keys)
        if (real := os.path.realpath(folder)) in above:
            self.contents.skipped[path] = "another name of a group"
            return
        self.attributes[path] = _attributes(self._open(metadata, is_array=False).attrs)
        self.contents.entries.append(ContainerEntry(keys, path))
        for name in sorted(os.listdir(folder)):
            child, inner = os.path.join(folder, name), (*keys, name)
            try:
                if not os.path.exists(child):
                    raise CheckpointError("it is a link that leads nowhere")
                if (found := metadata_in(child)) and self._is_array(found):
                    self._add_array(found, inner)
                elif found:
                    self._visit(found, inner, [*above, real])
            except Exception as error:  # parsers meet damage in many ways
                self.contents.refused[_path(inner)] = reason(error)

    def _add_array(self, metadata: str, keys: Keys) -> None:
        array, path = self._open(metadata, is_array=True), _path(keys)
        if array.dtype.kind not in "biufc":
            self.contents.skipped[path] = "not numeric"
            return
        if not is_supported(array.dtype):
            self.contents.unsupported[path] = "its numbers have a type that tensors cannot have"
            return
        entry = array_entry(keys, path, "tensor", as_shape(array.shape), as_dtype(array.dtype))
        chunks, names = tuple(max(n, 1) for n in array.chunks), _dimension_names(array)
        attrs = self.attributes[path] = _attributes(array.attrs) | _fill_value(array)
        self.contents.entries.append(
            self.contents.annotated(in_chunks(entry, chunks), attrs, names)
        )
        self.locations[path] = Location(raw=entry.dtype.str, file=metadata, chunks=chunks)
        self._arrays[path] = array

    def _array(self, path: str) -> Any:
        if path not in self._arrays:
            array = self._open(self._metadata_of(path), is_array=True)
            if as_dtype(array.dtype).str != self.locations[path].raw:
                raise CheckpointError(CHANGED)
            self._arrays[path] = array
        return self._arrays[path]

    def _metadata_of(self, path: str) -> str:
        return self.locations[path].file or self.path

    def _is_array(self, metadata: str) -> bool:
        check_regular(metadata)
        if os.path.basename(metadata) != "zarr.json":
            return metadata.endswith(".zarray")
        with open(metadata, "rb") as file:
            return bool(json.load(file)["node_type"] == "array")

    def _open(self, metadata: str, *, is_array: bool) -> Any:
        self.hold(metadata)  # so that a store which is removed does not read as all fill values
        folder, name = os.path.split(metadata)
        try:
            return _nodes().open_node(folder, 3 if name == "zarr.json" else 2, is_array=is_array)
        except (KeyError, TypeError, ValueError) as error:
            problem = f"zarr cannot open it ({reason(error)})"
            if "codec" in problem.lower():
                problem += "; install the package that provides the codec"
            raise CheckpointError(problem) from error


def _nodes() -> ModuleType:
    with needing_extra("zarr", "a Zarr store"):
        from . import nodes
    return nodes


def _path(keys: Keys) -> str:
    return "/".join(map(str, keys))


def _attributes(attrs: Any) -> Attributes:
    """Take in all but the notes of xarray and NCZarr. What netCDF has no type for stays JSON."""
    return {
        name: _attribute(value)
        for name, value in attrs.items()
        if name != _DIMENSIONS and not name.lower().startswith("_nc")
    }


def _attribute(value: Any) -> Attribute:
    found = Attribute.of(value)
    return found if found and np.ndim(found.value) < 2 else Attribute(TEXT, json.dumps(value))


def _dimension_names(array: Any) -> tuple[str, ...]:
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get(_DIMENSIONS)
    if not isinstance(names, list | tuple) or len(names) != array.ndim:
        return ()
    return tuple(str(name or "") for name in names)


def _fill_value(array: Any) -> Attributes:
    """Find the number that stands for NaN.

    In format 2, xarray keeps it as the value of missing chunks. Other programs leave that at 0,
    and mean 0. In format 3 it is an attribute, with a float's bytes in Base64.
    """
    fill = array.attrs.get(_FILL)
    if array.metadata.zarr_format == 2:
        if _DIMENSIONS in array.attrs and array.fill_value is not None:
            fill = array.fill_value
    elif isinstance(fill, str) and len(fill) == 12 and fill.endswith("="):
        fill = np.frombuffer(base64.b64decode(fill), "<f8")[0]
    if fill is None or array.dtype.kind not in "iuf":
        return {}
    if array.dtype.kind == "f":
        with np.errstate(over="ignore"):
            fill = np.array(fill, array.dtype)
    elif isinstance(fill, int) and np.iinfo(array.dtype).min <= fill <= np.iinfo(array.dtype).max:
        fill = np.array(fill, array.dtype)
    return {_FILL: Attribute.of(fill) or _attribute(fill)}

"""Finding the numeric datasets of an HDF5 or netCDF-4 file that another program wrote."""

import os
from collections import Counter
from typing import Any

import numpy as np

from ...layout.dtypes import DTYPES, EXTENDED, as_bits, as_dtype, is_supported
from ...layout.values import Shape, as_shape
from ..blocks import Location, in_chunks, pages_of, strides_of
from ..contents import DEEPEST, ArrayEntry, ContainerEntry, Contents, Keys, array_entry
from ..extras import Attributes
from ..files import CheckpointError
from .attributes import AxisNames, attributes_of
from .external_data import AbsentError, DeadLinkError, Sources, UnsafeError, follow
from .image import hdf5_type
from .library import h5py
from .netcdf import NOT_A_COORDINATE, Dimensions, fill_value, is_bare_dimension
from .schema import BOOKKEEPING

_MOST_NAMES = 8  # of one group, since links to links multiply


class Hierarchy:
    """What a walk through a file's groups has found."""

    def __init__(self, file: Any) -> None:
        self.contents = Contents("hdf5")
        self.locations: dict[str, Location] = {}
        self.refers_to_others = False
        self._fileno = file.id.fileno
        self._seen: Counter[Any] = Counter()
        self._sources, self._dimensions = Sources(), Dimensions()
        self._axis_names = AxisNames()
        self._attributes: dict[str, Attributes] = {}
        self._unlimited: dict[str, tuple[Shape, bytes]] = {}
        """The chunks and the fill value of the variables that may need padding."""
        self._visit(file.id, (), [])
        self._see_as_netcdf()

    def _visit(self, group: Any, keys: Keys, above: list[Any]) -> None:
        if len(keys) > DEEPEST:
            raise CheckpointError(f"its groups are nested more than {DEEPEST} levels deep")
        self._seen[group] += 1
        self.contents.entries.append(ContainerEntry(keys, _path(keys)))
        for name in group:
            inner = (*keys, name.decode(errors="surrogateescape"))
            try:
                self._add(group, name, inner, [*above, group])
            except UnsafeError as error:
                self.contents.refused[_path(inner)] = str(error)
                self.refers_to_others = True

    def _add(self, group: Any, name: bytes, keys: Keys, above: list[Any]) -> None:
        kind, path = group.links.get_info(name).type, _path(keys)
        try:
            found = follow(group, name)
        except DeadLinkError as error:
            self.contents.refused[path] = f"it is a link that leads nowhere: {error}"
            return
        except (AbsentError, KeyError, OSError, RuntimeError) as error:
            if kind == h5py.h5l.TYPE_HARD:
                raise
            self.contents.skipped[path] = f"a link that leads nowhere: {error}"
            return
        if found.fileno != group.fileno:
            self.refers_to_others = True
        if isinstance(found, h5py.h5d.DatasetID):
            self._add_dataset(h5py.Dataset(found), keys, path)
        elif isinstance(found, h5py.h5g.GroupID):
            if found in above or self._seen[found] >= _MOST_NAMES:
                self.contents.skipped[path] = "another name of a group"
            else:
                self._visit(found, keys, above)

    def _add_dataset(self, dataset: Any, keys: Keys, path: str) -> None:
        problem, filters = self._sources.check(dataset.id)  # first: even the shape may open them
        found, _ = attributes_of(dataset)
        attrs = {name: attribute.value for name, attribute in found.items()}
        self._axis_names.add(path, dataset, attrs)
        may_be_longer = self._dimensions.add(path, dataset, attrs)
        if is_bare_dimension(attrs):
            return
        try:
            raw = dataset.dtype
        except (TypeError, ValueError):  # HDF5 has types that NumPy lacks
            raw = np.dtype(object)
        is_number = dataset.id.get_type().get_class() in (h5py.h5t.INTEGER, h5py.h5t.FLOAT)
        if dataset.shape is None or not (is_number or raw.kind in "biufc"):
            self.contents.skipped[path] = "not numeric"
            return
        if not is_supported(raw):
            self.contents.unsupported[path] = "its numbers have a type that tensors cannot have"
            return
        try:
            shape, dtype = as_shape(dataset.shape), as_dtype(raw)
        except ValueError as error:
            self.contents.unsupported[path] = str(error)
            return
        tagged = DTYPES.get(str(attrs.get("dtype")), dtype)
        if tagged in EXTENDED and raw == as_bits(tagged):
            dtype = tagged
        size = dataset.id.get_storage_size()
        offset = dataset.id.get_offset() if size else None
        if elsewhere := bool(dataset.is_virtual or dataset.external):
            self.refers_to_others = True
        elif offset is not None and offset + size > os.path.getsize(dataset.file.filename):
            raise CheckpointError(f"the data of {path!r} end after the file does")
        entry = array_entry(keys, path, "tensor", shape, dtype)
        self._attributes[path] = {name: a for name, a in found.items() if name not in BOOKKEEPING}
        self.contents.entries.append(in_chunks(entry, dataset.chunks))
        self.locations[path] = Location(
            raw=as_bits(dtype).str,
            problem=problem,
            unwritten=not elsewhere and not size,
            filters=sorted(filters),
            virtual=bool(dataset.is_virtual) and not may_be_longer,
            chunks=None if elsewhere else dataset.chunks or pages_of(entry),
        )
        if offset is not None and size == entry.nbytes and self._lies_as_in_memory(dataset):
            self.locations[path] = self.locations[path]._replace(
                offset=offset, raw=raw.str, file_strides=strides_of(entry)
            )
        if may_be_longer:
            fill = np.array(fill_value(dataset, attrs), as_bits(dtype))
            self._unlimited[path] = dataset.chunks, fill.tobytes()

    def _lies_as_in_memory(self, dataset: Any) -> bool:
        """Tell whether a contiguous dataset is in this very file, and needs no conversion."""
        is_plain = dataset.dtype.kind in "iuf" and not dataset.dtype.metadata
        is_here = dataset.id.fileno == self._fileno and not dataset.external
        return bool(is_plain and is_here and dataset.id.get_type() == hdf5_type(dataset.dtype))

    def _see_as_netcdf(self) -> None:
        """Give variables the shapes, names, dimensions and attributes that netCDF shows."""
        shapes, taken = self._dimensions.shapes(), {e.keys for e in self.contents.entries}
        for k, entry in enumerate(self.contents.entries):
            if not isinstance(entry, ArrayEntry):
                continue
            location = self.locations.pop(entry.path)
            attrs, dims = self._attributes[entry.path], self._axis_names.of(entry.path)
            if (shape := shapes.get(entry.path, entry.shape)) != entry.shape:
                chunks, fill = self._unlimited[entry.path]
                location = location._replace(extent=entry.shape, fill=fill.hex(), chunks=None)
                entry = in_chunks(entry._replace(shape=as_shape(shape)), chunks)
            keys = (*entry.keys[:-1], str(entry.keys[-1]).removeprefix(NOT_A_COORDINATE))
            if keys not in taken and keys[-1]:
                location = location._replace(name=entry.path)
                entry = entry._replace(keys=keys, path=_path(keys))
            self.contents.entries[k] = self.contents.annotated(entry, attrs, dims)
            self.locations[entry.path] = location


def _path(keys: Keys) -> str:
    return "/".join(map(str, keys))

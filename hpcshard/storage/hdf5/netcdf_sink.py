"""Writing netCDF-4: an HDF5 file in which every axis of a dataset refers to a dimension scale."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from ...layout.dtypes import DTYPES, EXTENDED
from ..blocks import blocks_of, raw_dtype
from ..contents import ArrayEntry, Contents, Entry
from ..disk.draft import Pieces
from ..extras import TEXT, Attribute, Extras
from ..sink import Offset, Sink
from .image import Maker, SparseImage, hdf5_type, new_file
from .library import h5py
from .schema import (
    BARE_DIMENSION,
    COMPLEX_TYPES,
    FILL,
    Names,
    Schema,
    Variable,
    netcdf_attributes,
    number_type,
)


class NetcdfSink(Sink):
    """Lays out all of the file before the data come.

    Variables are contiguous, except that those with a record dimension have a chunk for each block.
    """

    takes = ("dims", "attrs", "compression")
    widens = EXTENDED | {DTYPES["float16"]}

    def __init__(self, path: str, contents: Contents, extras: Extras) -> None:
        super().__init__(path, contents, extras)
        self._schema = Schema(extras.all_encoded(contents), extras)

    @staticmethod
    def holds(entry: Entry, name: str, attribute: Attribute) -> bool:
        dtype = entry.dtype if isinstance(entry, ArrayEntry) else None
        try:
            netcdf_attributes({name: attribute}, entry.path, dtype)
        except ValueError:
            return False
        return True

    def _lay_out(self, alignment: int) -> tuple[int, Pieces, list[Offset]]:
        image = SparseImage()
        with new_file(image, alignment, track_order=True) as file:
            pairs = zip(self._schema.variables, self._declare(file), strict=True)
            offsets = [self._place(variable, dataset, image) for variable, dataset in pairs]
        return image.size, image.around(self._holes(offsets, image)), offsets

    def _place(self, variable: Variable, dataset: Any, image: SparseImage) -> Offset:
        """Find room for an uncompressed variable. A last, shorter block starts its chunk."""
        if not self._has_records(variable):
            return int(dataset.get_offset() or 0)
        entry, offsets = self.stored(variable.entry), []
        for block in blocks_of(entry.shape, entry.block):
            blank = image.blank(math.prod(entry.block) * entry.dtype.itemsize)
            dataset.write_direct_chunk(block.start, blank)
            offsets.append(image.skipped[-1][0])
        return offsets or 0

    def _has_records(self, variable: Variable) -> bool:
        return bool(variable.dims) and variable.dims[0][-1] == self.extras.unlimited

    def _holes(self, offsets: list[Offset], image: SparseImage) -> list[tuple[int, int]]:
        """Return the offset and the length of each contiguous variable, and of each chunk."""
        pairs = zip(offsets, self.contents.arrays, strict=True)
        whole = [
            (at, self.stored(entry).nbytes) for at, entry in pairs if at and isinstance(at, int)
        ]
        return whole + image.skipped

    def _creation(self, maker: Maker, variable: Variable) -> Any:
        """Return the properties with which a variable's dataset is created."""
        creation = maker.creation.copy()
        if fill := variable.attrs.get(FILL):
            creation.set_fill_value(fill.numbers())
        if self._has_records(variable):
            creation.set_chunk(variable.entry.block)
            creation.set_alloc_time(h5py.h5d.ALLOC_TIME_INCR)
        return creation

    def _declare(self, file: Any) -> list[Any]:
        """Create all that the file has, and return the datasets of the arrays."""
        maker, schema, h5p = Maker(file), self._schema, h5py.h5p
        # netCDF lists things in the order of their creation, and edits no file that lacks that.
        in_order = h5p.CRT_ORDER_TRACKED | h5p.CRT_ORDER_INDEXED
        maker.creation.set_attr_creation_order(in_order)
        provenance = Attribute(TEXT, f"version=2,hpcshard=1,hdf5={h5py.version.hdf5_version}")
        maker.annotate(file["/"].id, {"_NCProperties": provenance})
        kinds = {dtype: _kind(file, dtype) for dtype in {v.entry.dtype for v in schema.variables}}
        for names, attrs in schema.groups.items():
            group = file.create_group("/".join(names), track_order=True) if names else file["/"]
            maker.annotate(group.id, attrs)
        datasets, scales = [], {}
        for variable in schema.variables:
            entry, creation = variable.entry, self._creation(maker, variable)
            path, kind = schema.dataset_path(variable), kinds[entry.dtype]
            unlimited = self._has_records(variable)
            datasets.append(maker.dataset(path, entry.shape, kind, creation, unlimited=unlimited))
            maker.annotate(datasets[-1], variable.attrs)
            if variable.is_coordinate:
                scales[variable.names] = datasets[-1]
                h5py.h5ds.set_scale(datasets[-1], variable.names[-1].encode())
        for number, (names, length) in enumerate(schema.dimensions.items()):
            if names not in scales:
                scales[names] = _bare_dimension(maker, names, length)
            maker.annotate(scales[names], {"_Netcdf4Dimid": Attribute("int32", number)})
        pairs = zip(schema.variables, datasets, strict=True)
        _attach_scales([(d, v.dims) for v, d in pairs if v.dims and not v.is_coordinate], scales)
        return datasets


def _attach_scales(datasets: list[tuple[Any, tuple[Names, ...]]], scales: dict[Names, Any]) -> None:
    """Write what H5DSattach_scale would. That rewrites a scale's whole list for each new user."""
    h5a, h5r, h5s, h5t = h5py.h5a, h5py.h5r, h5py.h5s, h5py.h5t

    def reference(dataset: Any) -> Any:
        return h5r.create(dataset, b".", h5r.OBJECT)

    def write(dataset: Any, name: bytes, kind: Any, values: Any) -> None:
        h5a.create(dataset, name, kind, h5s.create_simple(values.shape)).write(values)

    lists = h5py.vlen_dtype(h5py.ref_dtype)
    pairs = np.dtype([("dataset", h5py.ref_dtype), ("dimension", "<u4")], align=True)
    list_kind, pair_kind = (h5t.py_create(dtype, logical=True) for dtype in (lists, pairs))
    targets = {dim: np.array([reference(scale)], h5py.ref_dtype) for dim, scale in scales.items()}
    users = defaultdict(list)
    for dataset, dims in datasets:
        values, own = np.empty(len(dims), lists), reference(dataset)
        for axis, dim in enumerate(dims):
            values[axis] = targets[dim]
            users[dim].append((own, axis))
        write(dataset, b"DIMENSION_LIST", list_kind, values)
    for dim, axes in users.items():
        write(scales[dim], b"REFERENCE_LIST", pair_kind, np.array(axes, pairs))


def _kind(file: Any, dtype: Any) -> Any:
    """Return a variable's HDF5 type. netCDF knows a compound only if the file has it by name."""
    kind = hdf5_type(raw_dtype(number_type(dtype)))
    if dtype in COMPLEX_TYPES:
        kind = kind.copy()
        kind.commit(file.id, COMPLEX_TYPES[dtype].encode())
    return kind


def _bare_dimension(maker: Maker, names: Names, length: int) -> Any:
    """Create the dataset, without data, that stands for a dimension that has no coordinate."""
    creation = maker.creation.copy()
    creation.set_alloc_time(h5py.h5d.ALLOC_TIME_LATE)
    dataset = maker.dataset("/".join(names), (length,), hdf5_type(np.dtype(">f4")), creation)
    h5py.h5ds.set_scale(dataset, f"{BARE_DIMENSION}.{length:10d}".encode())
    return dataset

"""The dimension names and the attributes of an HDF5 or netCDF-4 file, with their types."""

import contextlib
import os
import posixpath
from typing import Any

import numpy as np

from ..contents import ArrayEntry, ContainerEntry, dataset_attributes
from ..extras import TEXT, Attribute, Attributes, Extras
from ..reader import Reader
from .foreign import Datasets
from .library import h5py
from .schema import BOOKKEEPING

_UNREADABLE = IndexError, KeyError, OSError, RuntimeError, TypeError, ValueError


def read_extras(reader: Reader) -> tuple[Extras, list[str]]:
    """Describe a reader's arrays and groups, and list the attributes that cannot be had."""
    extras, lost, contents = Extras(), list[str](), reader.contents
    with Datasets(reader.path) as datasets:
        reader.check_not_replaced()
        for entry in contents.entries:
            if isinstance(entry, ArrayEntry):
                node = datasets.file[_encoded(reader.locations[entry.path].name or entry.path)]
                if any(names := _dimension_names(node)):
                    extras.dims[entry.path] = names
                own = dataset_attributes(entry)
            elif isinstance(entry, ContainerEntry):  # an empty one has no group in a checkpoint
                node, own = datasets.file.get(_encoded(entry.path or "/")), {}
            else:
                continue
            attrs, others = _attributes(node, own) if node is not None else ({}, [])
            if attrs:
                extras.attrs[entry.path] = attrs
            if others:
                lost.append(f"the attributes {others} of {entry.path or '/'!r}")
    return extras, lost


def _attributes(node: Any, own: dict[str, str]) -> tuple[Attributes, list[str]]:
    """Return those that are text or real numbers, and the names of the others."""
    found, others = {}, []
    for name in node.attrs:
        if name in BOOKKEEPING or name in own:
            continue
        attribute = None
        with contextlib.suppress(*_UNREADABLE):
            value = node.attrs[name]
            if isinstance(value, h5py.Empty):  # as netCDF stores "" and []
                value = "" if value.dtype.kind == "S" else np.empty(0, value.dtype)
            elif np.shape(value) == (1,) and value.dtype == object:  # and text beyond ASCII
                value = value[0]
            attribute = Attribute.of(value)
        if attribute is None or (attribute.dtype == TEXT and "\0" in attribute.text()):
            others.append(os.fsdecode(name))
        else:
            found[os.fsdecode(name)] = attribute
    return found, others


def _dimension_names(dataset: Any) -> tuple[str, ...]:
    """Name each axis after its dimension scale, else by its label, else not at all."""
    names, attrs = [""] * dataset.ndim, dataset.attrs
    with contextlib.suppress(*_UNREADABLE):
        for axis, label in enumerate(attrs.get("DIMENSION_LABELS", ())):
            names[axis] = os.fsdecode(label)
    with contextlib.suppress(*_UNREADABLE):  # a copied dataset's references lead nowhere
        for axis, references in enumerate(attrs.get("DIMENSION_LIST", ())):
            if len(references):
                names[axis] = _name(dataset.file[references[0]])
    with contextlib.suppress(*_UNREADABLE):
        if h5py.h5ds.is_scale(dataset.id):  # it has no scales, so netCDF numbers its other axes
            names[0] = _name(dataset)
            for axis, number in list(enumerate(attrs.get("_Netcdf4Coordinates", ())))[1:]:
                names[axis] = _numbered(dataset.parent, number)
    return tuple(names)


def _numbered(group: Any, number: int) -> str:
    """Name the dimension that has a number, in a group or in one around it."""
    for node in group.values():
        is_scale = isinstance(node, h5py.Dataset) and h5py.h5ds.is_scale(node.id)
        if is_scale and node.attrs.get("_Netcdf4Dimid") == number:
            return _name(node)
    return "" if group.name == "/" else _numbered(group.parent, number)


def _name(dataset: Any) -> str:
    return posixpath.basename(os.fsdecode(dataset.name))


def _encoded(path: str) -> bytes:
    return path.encode(errors="surrogateescape")

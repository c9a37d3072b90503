"""Reading what HDF5 says about a dataset or a group: its attributes, and the names of its axes."""

import contextlib
import os
import posixpath
from typing import Any

import numpy as np

from ..extras import TEXT, Attribute, Attributes
from .library import h5py

_UNREADABLE = IndexError, KeyError, OSError, RuntimeError, TypeError, ValueError
_REFERENCES = "DIMENSION_LIST", "REFERENCE_LIST"


def attributes_of(node: Any) -> tuple[Attributes, list[str]]:
    """Return those that are text or real numbers, and the names of the others."""
    found, others = {}, []
    for name in (attrs := node.attrs):
        if name in _REFERENCES:
            continue
        attribute = None
        with contextlib.suppress(*_UNREADABLE):
            value = attrs[name]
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


def labels_of(dataset: Any) -> tuple[str, ...]:
    """Return the label of each axis, which is empty if it has none."""
    names = [""] * dataset.ndim
    with contextlib.suppress(*_UNREADABLE):
        for axis, label in enumerate(_list_in(dataset, "DIMENSION_LABELS")):
            names[axis] = os.fsdecode(label)
    return tuple(names)


class AxisNames:
    """Names each axis after its dimension scale, else by its label, else not at all.

    HDF5 searches the whole file for the name of a dataset that a reference leads to. So the names
    of the scales are collected first, from the datasets that are opened anyway.
    """

    def __init__(self) -> None:
        self._scales: dict[Any, str] = {}
        """By a scale's identifier, and by its file and netCDF's number for it."""
        self._axes: dict[str, tuple[tuple[str, ...], dict[int, Any]]] = {}

    def add(self, path: str, dataset: Any, attrs: dict[str, Any]) -> None:
        """Note any dataset, numeric or not."""
        scales, file = dict[int, Any](), dataset.id.fileno
        with contextlib.suppress(*_UNREADABLE):  # a copied dataset's references lead nowhere
            for axis, references in enumerate(_list_in(dataset, "DIMENSION_LIST")):
                if len(references):
                    scales[axis] = h5py.h5r.dereference(references[0], dataset.id)
        if attrs.get("CLASS") == "DIMENSION_SCALE":
            with contextlib.suppress(*_UNREADABLE):  # netCDF numbers a scale's other axes
                scales = {k: (file, n) for k, n in enumerate(attrs.get("_Netcdf4Coordinates", ()))}
                scales[0], name = dataset.id, _name(dataset.id)
                self._scales[dataset.id] = self._scales[file, attrs.get("_Netcdf4Dimid")] = name
        self._axes[path] = labels_of(dataset), scales

    def of(self, path: str) -> tuple[str, ...]:
        """Name the axes of a dataset, once all have been added."""
        labels, scales = self._axes[path]
        for scale in scales.values():
            if isinstance(scale, h5py.h5d.DatasetID) and scale not in self._scales:
                self._scales[scale] = _name(scale)
        return tuple(self._scales.get(scales.get(k), label) for k, label in enumerate(labels))


def _list_in(dataset: Any, name: str) -> Any:
    """Read an attribute, if it is there. Failing to open it would take longer than asking."""
    return dataset.attrs[name] if h5py.h5a.exists(dataset.id, name.encode()) else ()


def _name(dataset: Any) -> str:
    return posixpath.basename(os.fsdecode(h5py.h5i.get_name(dataset) or ""))

"""Where a netCDF-4 variable differs from the HDF5 dataset that holds it: in name and in length."""

from collections import defaultdict
from typing import Any

import numpy as np

from ...layout.values import Shape
from .library import h5py

NOT_A_COORDINATE = "_nc4_non_coord_"
"""Precedes the name of a variable that is named like a dimension, but is not its coordinate."""

_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_DEFAULT_FILLS = {
    "int8": -127,
    "uint8": 255,
    "int16": -32767,
    "uint16": 65535,
    "int32": -2147483647,
    "uint32": 4294967295,
    "int64": -9223372036854775806,
    "uint64": 18446744073709551614,
    "float32": 9.969209968386869e36,
    "float64": 9.969209968386869e36,
}


def is_bare_dimension(attrs: dict[str, Any]) -> bool:
    """Tell whether a dataset only stands for a dimension."""
    return str(attrs.get("NAME", "")).startswith(_BARE_DIMENSION)


def fill_value(dataset: Any, attrs: dict[str, Any]) -> Any:
    """Return what netCDF gives past the end of a variable, even of one that has fill off."""
    if dataset.id.get_create_plist().fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED:
        return dataset.fillvalue
    return np.ravel(attrs.get("_FillValue", _DEFAULT_FILLS.get(dataset.dtype.name, 0)))[0]


class Dimensions:
    """The unlimited dimensions. Each is as long as the longest of its variables."""

    def __init__(self) -> None:
        self._numbered: dict[tuple[Any, int], Any] = {}
        self._variables: dict[str, tuple[Shape, dict[int, Any]]] = {}

    def add(self, path: str, dataset: Any, attrs: dict[str, Any]) -> bool:
        """Note any dataset, numeric or not. Tell whether it may be longer than it is stored."""
        axes = [k for k, most in enumerate(dataset.maxshape or ()) if most is None]
        if not axes:
            return False
        scales: dict[int, Any] = {}
        if attrs.get("CLASS") == "DIMENSION_SCALE" and _is_netcdf(dataset):
            # A scale cannot have scales, so a coordinate variable names its other ones by number.
            file, numbers = dataset.id.fileno, np.ravel(attrs.get("_Netcdf4Coordinates", []))
            self._numbered[file, attrs.get("_Netcdf4Dimid", -1)] = dataset.id
            known = [dataset.id, *((file, number) for number in numbers[1:])]
            scales = {k: known[k] for k in axes if k < len(known)}
        elif "DIMENSION_LIST" in dataset.attrs:
            scales = _attached(dataset, axes)
        if scales and not is_bare_dimension(attrs):
            self._variables[path] = dataset.shape, scales
        return path in self._variables

    def shapes(self) -> dict[str, Shape]:
        """Return the true shapes of the variables for which `add` was true."""
        lengths: dict[Any, int] = defaultdict(int)
        for shape, scales in self._variables.values():
            for axis, scale in scales.items():
                scale = scales[axis] = self._numbered.get(scale, scale)
                lengths[scale] = max(lengths[scale], shape[axis])
        return {
            path: tuple(lengths[scales[k]] if k in scales else n for k, n in enumerate(shape))
            for path, (shape, scales) in self._variables.items()
        }


def _attached(dataset: Any, axes: list[int]) -> dict[int, Any]:
    """Find the netCDF dimensions of some axes."""
    try:
        references = dataset.attrs["DIMENSION_LIST"]
        found = {k: dataset.file[references[k][0]] for k in axes if len(references[k])}
    except (IndexError, KeyError, OSError, RuntimeError, TypeError, ValueError):
        return {}  # a dataset that was copied to another file has references that lead nowhere
    return {k: scale.id for k, scale in found.items() if _is_netcdf(scale)}


def _is_netcdf(scale: Any) -> bool:
    """Tell a netCDF dimension from the scale of a plain HDF5 file, which sets no length."""
    marks = scale.file.attrs
    if "_Netcdf4Dimid" in scale.attrs or "_NCProperties" in marks or "_nc3_strict" in marks:
        return True
    return _BARE_DIMENSION in str(scale.attrs.get("NAME"))

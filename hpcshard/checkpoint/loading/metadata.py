"""What a file says about its arrays, in the terms of xarray and of `export`."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ...layout.dtypes import DTYPES, NAMES, DType
from ...layout.layout import Layout
from ...layout.values import Shape, listed
from ...storage.contents import ArrayEntry, Contents, dataset_attributes
from ...storage.extras import TEXT, Attribute
from .decoding import PACKING, packing_of


@dataclass(frozen=True)
class Info:
    """What a file says about one array."""

    shape: Shape
    dtype: DType
    """That of its values, in which it is loaded."""
    layout: Layout | None
    """How a tensor lay when it was saved; None for a plain array, or a file that others wrote."""
    attrs: dict[str, Any]
    """The attributes that describe its values, or the safetensors file's metadata."""
    encoding: dict[str, Any]
    """The stored ``dtype``, and the attributes by which stored numbers become values."""
    dims: tuple[str, ...]
    """A name for each axis. Where the file has none, it is the one that `export` would choose."""


class Describer:
    """Describes the arrays of one file to the user."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents

    def __call__(self, entry: ArrayEntry) -> Info:
        """Describe a stored array with the dtype that decoding gives it."""
        with contextlib.suppress(ValueError):  # faulty attributes are to be seen here
            if packing := packing_of(self._contents, entry):
                return self.loaded_as(entry._replace(dtype=packing.decoded))
        return self.loaded_as(entry)

    def loaded_as(self, entry: ArrayEntry) -> Info:
        """Describe an array whose entry has the dtype in which it is loaded."""
        contents, stored = self._contents, self._stored[entry.path]
        dtypes = contents.attr_dtypes.get(entry.path, {})
        attrs = {n: _value(Attribute(dtypes[n], v)) for n, v in (stored.attrs or {}).items()}
        encoding = {"dtype": stored.dtype} | {n: attrs.pop(n) for n in PACKING if n in attrs}
        if str(attrs.get("dtype")) in ("bool", NAMES[stored.dtype]):
            encoding["dtype"] = DTYPES[attrs.pop("dtype")]
        if contents.format == "safetensors":
            attrs = dict(contents.attrs)
        elif stored.layout is not None:
            attrs["layout"] = dataset_attributes(stored)["layout"]
        return Info(entry.shape, entry.dtype, entry.layout, attrs, encoding, self.dims(stored))

    def dims(self, entry: ArrayEntry) -> tuple[str, ...]:
        """Name each axis of an array."""
        axes = enumerate(zip(self._names(entry), entry.shape, strict=True))
        return tuple(name or self._default_name(axis, length) for axis, (name, length) in axes)

    def _names(self, entry: ArrayEntry) -> tuple[str, ...]:
        return self._contents.dims.get(entry.path) or ("",) * len(entry.shape)

    def _default_name(self, axis: int, length: int) -> str:
        name = f"dim_{axis}"
        return name if self._lengths[name] == {length} else f"{name}_{length}"

    @functools.cached_property
    def _stored(self) -> dict[str, ArrayEntry]:
        return {entry.path: entry for entry in self._contents.arrays}

    @functools.cached_property
    def _lengths(self) -> dict[str, set[int]]:
        lengths = defaultdict(set)
        for entry in self._stored.values():
            for axis, (name, length) in enumerate(
                zip(self._names(entry), entry.shape, strict=True)
            ):
                lengths[name or f"dim_{axis}"].add(length)
        return lengths


def check_dimensions(option: str, names: Iterable[Any], dims: Iterable[tuple[str, ...]]) -> None:
    """Refuse a name that is among the dimensions of no array."""
    known = dict.fromkeys(name for axes in dims for name in axes)
    for name in names:
        if name not in known:
            raise ValueError(
                f"{option} has {name!r}, but no array has such a dimension; "
                f"they have {listed(list(map(repr, known))) or 'none'}"
            )


def _value(attribute: Attribute) -> Any:
    """Return an attribute as netCDF4 does, which makes no list of one item."""
    if attribute.dtype == TEXT:
        is_one = isinstance(attribute.value, list) and len(attribute.value) == 1
        return attribute.value[0] if is_one else attribute.value
    numbers = attribute.numbers()
    return numbers.flat[0] if numbers.size == 1 else numbers

"""A table of contents in netCDF's terms: groups, dimensions, variables and their attributes."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...layout.dtypes import DTYPES, DType, accumulator
from ..contents import ArrayEntry, Contents
from ..extras import TEXT, Attribute, Attributes, Extras
from ..names import RESERVED, plain, shown
from .netcdf import NOT_A_COORDINATE

Names = tuple[str, ...]
"""The names of some nested groups, and of something in the last."""

BOOKKEEPING = frozenset(
    ("CLASS", "NAME", "DIMENSION_LIST", "REFERENCE_LIST", "DIMENSION_LABELS", "_nc3_strict")
) | {"_NCProperties", "_Netcdf4Dimid", "_Netcdf4Coordinates", "_SuperblockVersion", "_IsNetcdf4"}
"""The attributes in which HDF5 and netCDF keep their own notes."""
FILL, MISSING = "_FillValue", "missing_value"
BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
COMPLEX_TYPES = {  # as netCDF4-python names them
    DTYPES["complex64"]: "_PFNC_FLOAT_COMPLEX_TYPE",
    DTYPES["complex128"]: "_PFNC_DOUBLE_COMPLEX_TYPE",
}

_NAME = re.compile("[0-9A-Za-z_\x80-\U0010ffff][^/\x00-\x1f\x7f]*(?<! )")
_LONGEST_NAME = 255  # bytes
_MOST_AXES = 32
_TAKEN = {(RESERVED,), *((name,) for name in COMPLEX_TYPES.values())}
_HIDDEN_ATTRIBUTE = re.compile("_Format|_Codecs|_ARRAY_DIMENSIONS|(?i:_nczarr_.*)")
_QUANTIZATION = re.compile("_Quantize.*NumberOfSignificant(Digits|Bits)")


class Variable(NamedTuple):
    """An array, and how netCDF shows it."""

    entry: ArrayEntry
    names: Names
    dims: tuple[Names, ...]
    attrs: Attributes

    @property
    def is_coordinate(self) -> bool:
        return self.dims == (self.names,)


class Schema:
    """What a netCDF file declares. Making one refuses what netCDF cannot hold."""

    def __init__(self, contents: Contents, extras: Extras) -> None:
        self.groups: dict[Names, Attributes] = {}
        self.dimensions: dict[Names, int] = {}
        self.variables: list[Variable] = []
        arrays: dict[Names, ArrayEntry] = {}
        for entry in contents.entries:
            names = tuple(_checked(plain(key), f"the key {key!r}") for key in entry.keys)
            if names in arrays or names in self.groups or names in _TAKEN:
                raise ValueError(f"the name of {shown(entry.keys)} is taken; choose another key")
            if isinstance(entry, ArrayEntry):
                arrays[names] = entry
            else:
                attrs = extras.attrs.get(entry.path, {})
                self.groups[names] = netcdf_attributes(attrs, shown(names) if names else "the file")
        axes = _axis_names(arrays, extras)
        self._define(arrays, axes, extras)
        for variable in self.variables:
            if not _is_name(self.dataset_path(variable).rpartition("/")[2]):
                raise ValueError(
                    f"{shown(variable.names)} is named like a dimension whose coordinate it is "
                    f"not, and such a name has at most {_LONGEST_NAME - len(NOT_A_COORDINATE)} "
                    "bytes; rename it"
                )

    def dataset_path(self, variable: Variable) -> str:
        """Return a variable's path in HDF5, where its name may be a dimension's too."""
        *groups, name = variable.names
        if variable.names in self.dimensions and not variable.is_coordinate:
            name = NOT_A_COORDINATE + name
        return "/".join([*groups, name])

    def _define(
        self, arrays: dict[Names, ArrayEntry], axes: dict[Names, Names], extras: Extras
    ) -> None:
        """Put a dimension beside its coordinate; else at the top, unless groups differ in it."""
        coordinates = {names for names in arrays if axes[names] == names[-1:]}
        lengths = defaultdict(set)
        for names, entry in arrays.items():
            for name, length in zip(axes[names], entry.shape, strict=True):
                lengths[name].add(length)

        def home(name: str, group: Names) -> Names:
            around = ((*group[:depth], name) for depth in range(len(group), -1, -1))
            otherwise = (name,) if len(lengths[name]) == 1 else (*group, name)
            return next(filter(coordinates.__contains__, around), otherwise)

        first_users: dict[Names, Names] = {}
        for names, entry in arrays.items():
            dims = tuple(home(name, names[:-1]) for name in axes[names])
            for dim, length in zip(dims, entry.shape, strict=True):
                first = first_users.setdefault(dim, names)
                if (known := self.dimensions.setdefault(dim, length)) != length:
                    raise ValueError(
                        f"a dimension has one length, but {dim[-1]!r} has {known} in "
                        f"{shown(first)} and {length} in {shown(names)}; give those axes "
                        "different names in dims"
                    )
                if dim in _TAKEN:
                    raise ValueError(f"the name of the dimension {shown(dim)} is taken; rename it")
                if dim in self.groups:
                    raise ValueError(
                        f"{shown(dim)} names both a dimension and a group; rename one of them"
                    )
            attrs = netcdf_attributes(extras.attrs.get(entry.path, {}), shown(names), entry.dtype)
            self.variables.append(Variable(entry, names, dims, attrs))


def _is_name(text: str) -> bool:
    """Tell whether netCDF allows a name."""
    encoded = text.encode(errors="replace")
    return (
        bool(_NAME.fullmatch(text)) and len(encoded) <= _LONGEST_NAME and encoded.decode() == text
    )


def number_type(dtype: DType) -> DType:
    """Return the dtype that netCDF has for values of ``dtype``."""
    return np.dtype(np.int8) if dtype.kind == "b" else accumulator(dtype)


def like_the_data(attribute: Attribute, dtype: DType) -> Attribute | None:
    """Convert numbers to the type that netCDF has for ``dtype``; return None if they do not fit."""
    if attribute.dtype == TEXT or dtype.kind == "c":
        return None
    given = attribute.numbers()
    with np.errstate(all="ignore"):
        cast = given.astype(number_type(dtype))
    if cast.dtype.kind == "f":
        fits = np.array_equal(np.isinf(cast), np.isinf(given))
    else:
        fits = cast.tolist() == given.tolist()
    return Attribute(cast.dtype.name, cast.tolist()) if fits else None


def _checked(text: str, what: str) -> str:
    """Return a name in the form in which netCDF looks it up."""
    name = unicodedata.normalize("NFC", text)
    if name.startswith((NOT_A_COORDINATE, BARE_DIMENSION)):
        raise ValueError(f"{what} has a name that netCDF-4 keeps for itself; rename it")
    if not _is_name(name):
        raise ValueError(
            f"{what} is not a netCDF name, which starts with a letter, a digit or _, has at most "
            f"{_LONGEST_NAME} bytes, no / or control character, and no space at its end; rename it"
        )
    return name


def _axis_names(arrays: dict[Names, ArrayEntry], extras: Extras) -> dict[Names, Names]:
    """Name every axis. Those without a name are dim_0 and so on, with the length if that varies."""
    given: dict[Names, Names] = {}
    for names, entry in arrays.items():
        if len(entry.shape) > _MOST_AXES:
            raise ValueError(
                f"netCDF-4 has at most {_MOST_AXES} axes, but {shown(names)} has {len(entry.shape)}"
            )
        labels = extras.dims.get(entry.path, ("",) * len(entry.shape))
        given[names] = tuple(text and _checked(text, f"the dimension {text!r}") for text in labels)
    lengths = defaultdict(set)

    def numbered(names: Names) -> Iterator[tuple[int, tuple[str, int]]]:
        """Count axes as if all arrays had the record dimension, so that static ones share names."""
        lacks_it = extras.unlimited is not None and given[names][:1] != (extras.unlimited,)
        return enumerate(zip(given[names], arrays[names].shape, strict=True), int(lacks_it))

    for names in given:
        for axis, (name, length) in numbered(names):
            lengths[name or axis].add(length)

    def default(axis: int, length: int) -> str:
        name = f"dim_{axis}"
        return name if lengths[axis] | lengths[name] == {length} else f"{name}_{length}"

    return {
        names: tuple(name or default(axis, length) for axis, (name, length) in numbered(names))
        for names in given
    }


def netcdf_attributes(attrs: Attributes, owner: str, dtype: DType | None = None) -> Attributes:
    """Check attributes, and give numbers netCDF's one axis."""
    checked = {}
    for name, attribute in attrs.items():
        what = f"the attribute {name!r} of {owner}"
        if name in BOOKKEEPING or _HIDDEN_ATTRIBUTE.fullmatch(name):
            raise ValueError(f"{what} has a name that netCDF-4 keeps for itself; rename it")
        if attribute.dtype != TEXT:
            attribute = attribute._replace(value=attribute.numbers().ravel().tolist())
        if _QUANTIZATION.fullmatch(name) and (
            "int" not in attribute.dtype or len(attribute.value) != 1
        ):
            raise ValueError(f"{what} must be one integer, or netCDF-4 cannot open the file")
        if dtype is not None and name in (FILL, MISSING):
            cast = like_the_data(attribute, dtype)
            if name == FILL and (cast is None or len(cast.value) != 1):
                raise ValueError(
                    f"{what} must be one real number that {dtype} holds, not {attrs[name].value!r}"
                )
            attribute = cast or attribute
        if (name := _checked(name, what)) in checked:
            raise ValueError(f"{what} is another's name in netCDF's form of Unicode; rename it")
        checked[name] = attribute
    if dtype is not None and dtype.kind == "b":
        mark = Attribute(TEXT, "bool")  # by which xarray turns the bytes back
        if checked.setdefault("dtype", mark) != mark:
            raise ValueError(f"the attribute 'dtype' of {owner} has to mark it as bool; rename it")
    return checked

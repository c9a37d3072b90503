"""Classic netCDF: CDF-1, CDF-2 and CDF-5.

netCDF4 describes the variables, but their values are read at their offsets. The library would give
zeros past the end of a truncated file, and could not read into a shard.
"""

import math
import os
from typing import Any, BinaryIO

from ..layout.dtypes import as_dtype
from .blocks import Location, pages_of, strides_of
from .contents import ContainerEntry, Contents, array_entry
from .extras import Attribute, Attributes
from .files import CheckpointError, needing_extra
from .reader import LibraryReader

CLASSIC = "classic netCDF"

_ITEMSIZES = dict(enumerate((1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8), start=1))  # by netCDF's type number


class ClassicReader(LibraryReader):
    """Reads the numeric variables of a file."""

    def scan(self, file: BinaryIO, thorough: bool) -> None:
        header = _Header(file, size := self.sizes[self.path])
        if header.end > size:
            raise CheckpointError(f"it is truncated: its data end at byte {header.end} of {size}")
        with needing_extra("netcdf", CLASSIC):
            import netCDF4
        # Through Latin-1, the bytes of any name reach the library as they are.
        with netCDF4.Dataset(os.fsencode(self.path).decode("latin-1"), encoding="latin-1") as data:
            self.check_not_replaced()
            self.contents = Contents(CLASSIC, [ContainerEntry((), "")])
            self.attributes[""] = _attributes(data)
            for variable, place in zip(data.variables.values(), header.places, strict=True):
                self._add(variable, *place)

    def _add(self, variable: Any, offset: int, record_bytes: int) -> None:
        name = variable.name
        if variable.dtype.kind == "S":
            self.contents.skipped[name] = "not numeric"
            return
        entry = array_entry((name,), name, "tensor", variable.shape, as_dtype(variable.dtype))
        attrs = self.attributes[name] = _attributes(variable)
        self.contents.entries.append(self.contents.annotated(entry, attrs, variable.dimensions))
        raw, strides = entry.dtype.newbyteorder(">").str, strides_of(entry)
        if record_bytes:
            strides[0] = record_bytes
        self.locations[name] = Location(offset, raw, chunks=pages_of(entry), file_strides=strides)


def _attributes(owner: Any) -> Attributes:
    found = {name: Attribute.of(owner.getncattr(name)) for name in owner.ncattrs()}
    return {name: attribute for name, attribute in found.items() if attribute}


class _Header:
    """Finds where the data lie, which the library does not tell."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size = file, size
        version = file.read(4)[3]
        self._count_bytes, self._offset_bytes = 8 if version == 5 else 4, 4 if version == 1 else 8
        records, lengths = self._count(), []
        for _ in self._list():
            self._skip(self._count())  # the name
            lengths.append(self._count())
        self._skip_attributes()
        variables = []
        for _ in self._list():
            self._skip(self._count())
            shape = [lengths[self._count()] for _ in range(self._count_of_items())]
            self._skip_attributes()
            nbytes = _ITEMSIZES[self._number(4)] * math.prod(filter(None, shape))
            self._count()  # the size again, which overflows for a large variable
            has_records = shape[:1] == [0]  # the length that marks the record dimension
            variables.append((self._number(self._offset_bytes), nbytes, has_records))
        sizes = [nbytes for _, nbytes, has_records in variables if has_records]
        record_bytes = sum(n + -n % 4 for n in sizes) if len(sizes) > 1 else sum(sizes)
        self.places = [(at, record_bytes * has_records) for at, _, has_records in variables]
        """Each variable's offset, and the bytes from record to record, or 0 if it has none."""
        ends = (
            at + nbytes + (records - 1) * record_bytes * has_records
            for at, nbytes, has_records in variables
            if records or not has_records
        )
        self.end = max(ends, default=0)
        """The offset after the last value."""

    def _skip_attributes(self) -> None:
        for _ in self._list():
            self._skip(self._count())
            self._skip(_ITEMSIZES[self._number(4)] * self._count())

    def _list(self) -> range:
        self._number(4)  # says what it lists
        return range(self._count_of_items())

    def _count_of_items(self) -> int:
        self._check_room(4 * (count := self._count()))
        return count

    def _count(self) -> int:
        return self._number(self._count_bytes)

    def _number(self, nbytes: int) -> int:
        self._check_room(nbytes)
        return int.from_bytes(self._file.read(nbytes))

    def _skip(self, nbytes: int) -> None:
        self._check_room(nbytes)
        self._file.seek(nbytes + -nbytes % 4, os.SEEK_CUR)

    def _check_room(self, nbytes: int) -> None:
        if self._file.tell() + nbytes > self._size:
            raise CheckpointError(
                f"it is truncated or damaged: its header goes on after its {self._size} bytes"
            )

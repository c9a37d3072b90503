"""Classic netCDF: CDF-1, CDF-2 and CDF-5, which the netCDF4 package reads."""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any, BinaryIO

from numpy.typing import NDArray

from ..layout.dtypes import as_dtype
from .blocks import Location, pages_of
from .contents import ContainerEntry, Contents, array_entry
from .extras import Attribute, Attributes
from .files import CheckpointError, needing_extra
from .reader import LibraryReader

CLASSIC = "classic netCDF"

_ITEMSIZES = dict(enumerate((1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8), start=1))  # by netCDF's type number


class ClassicReader(LibraryReader):
    """Reads the numeric variables of a file."""

    def scan(self, file: BinaryIO, thorough: bool) -> None:
        size = self.sizes[self.path]
        if (end := _Header(file, size).end_of_data()) > size:
            raise CheckpointError(f"it is truncated: its data end at byte {end} of {size}")
        self.contents = contents = Contents(CLASSIC, [ContainerEntry((), "")])
        self.attributes[""] = _attributes(self._dataset)
        for name, variable in self._dataset.variables.items():
            if variable.dtype.kind == "S":
                contents.skipped[name] = "not numeric"
                continue
            entry = array_entry((name,), name, "tensor", variable.shape, as_dtype(variable.dtype))
            attrs = self.attributes[name] = _attributes(variable)
            contents.entries.append(contents.annotated(entry, attrs, variable.dimensions))
            self.locations[name] = Location(raw=entry.dtype.str, chunks=pages_of(entry))

    def _fill_part(self, path: str, ranges: Sequence[range], out: NDArray[Any]) -> None:
        # It takes no steps: with any, the library reads one element at a time.
        values = self._dataset.variables[path][(*(slice(r.start, r.stop) for r in ranges), ...)]
        self.check_unchanged()  # if it has been cut short since the scan, these are zeros
        out[...] = values

    @functools.cached_property
    def _dataset(self) -> Any:
        with needing_extra("netcdf", CLASSIC):
            import netCDF4
        # Through Latin-1, the bytes of any name reach the library as they are.
        name = os.fsencode(self.path).decode("latin-1")
        dataset = self.enter_context(netCDF4.Dataset(name, encoding="latin-1"))
        self.check_not_replaced()
        dataset.set_auto_maskandscale(False)
        return dataset


def _attributes(owner: Any) -> Attributes:
    found = {name: Attribute.of(owner.getncattr(name)) for name in owner.ncattrs()}
    return {name: attribute for name, attribute in found.items() if attribute}


class _Header:
    """Finds how long a file must be. The library does not tell, and reads zeros past the end."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size = file, size
        version = file.read(4)[3]
        self._count_bytes, self._offset_bytes = 8 if version == 5 else 4, 4 if version == 1 else 8

    def end_of_data(self) -> int:
        """Walk the header, and return the offset after the last value that it declares."""
        records, lengths = self._count(), []
        for _ in self._list():
            self._skip(self._count())  # the name
            lengths.append(self._count())
        self._skip_attributes()
        ends, in_records = [0], []
        for _ in self._list():
            self._skip(self._count())
            shape = [lengths[self._count()] for _ in range(self._count_of_items())]
            self._skip_attributes()
            nbytes = _ITEMSIZES[self._number(4)] * math.prod(filter(None, shape))
            self._count()  # the size again, which overflows for a large variable
            end = self._number(self._offset_bytes) + nbytes
            if shape[:1] == [0]:  # the length that marks the record dimension
                in_records.append((end, nbytes))
            else:
                ends.append(end)
        padding = 4 if len(in_records) > 1 else 1
        record_bytes = sum(nbytes + -nbytes % padding for _, nbytes in in_records)
        return max(ends + [end + (records - 1) * record_bytes for end, _ in in_records if records])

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

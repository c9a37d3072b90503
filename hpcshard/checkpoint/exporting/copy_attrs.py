"""Carrying attributes and dimension names from a file to its conversion."""

import json
import re
from collections.abc import Collection

from ...storage.contents import ArrayEntry, Contents, Entry
from ...storage.extras import Attribute, Attributes, Extras
from ...storage.hdf5.described import read_extras
from ...storage.hdf5.foreign import Hdf5Reader
from ...storage.reader import LibraryReader, Reader
from ...storage.sink import Sink
from ..loading.decoding import PACKING
from ..moving.ranks import FileRanks

_NO_NAME = re.compile(r"|(phony_)?dim_\d+(_\d+)?")  # as netCDF files call an axis that has none


def extras_in(ranks: FileRanks, reader: Reader, entries: list[Entry]) -> tuple[Extras, list[str]]:
    """Have the leader read some entries' extras for all ranks; also list what it could not read."""
    if not isinstance(reader, Hdf5Reader | LibraryReader):
        found = {name: Attribute.of(value) for name, value in reader.contents.attrs.items()}
        others = [name for name, value in found.items() if not value]
        extras = Extras(attrs={"": {name: value for name, value in found.items() if value}})
        return extras, [f"the attributes {others} of '/'"] if others else []

    def read() -> str:
        if isinstance(reader, LibraryReader):
            attrs = {entry.path: reader.attributes.get(entry.path, {}) for entry in entries}
            return json.dumps([Extras(reader.contents.dims, attrs).to_text(), []])
        extras, lost = read_extras(reader, entries)
        return json.dumps([extras.to_text(), lost])

    text, lost = json.loads(ranks.from_leader(read))
    return Extras.from_text(text), lost


def packing_attributes(entry: Entry, extras: Extras) -> Attributes:
    """Return the attributes of a file's item that would have readers decode it."""
    attrs = extras.attrs.get(entry.path, {}) if isinstance(entry, ArrayEntry) else {}
    return {n: a for n, a in attrs.items() if n in PACKING or (n, a.value) == ("dtype", "bool")}


def carried(
    extras: Extras, old: list[Entry], new: Contents, sink: type[Sink], decoded: Collection[str]
) -> tuple[Extras, list[str]]:
    """Return what the new format has room for, by the new paths, and list the rest.

    Args:
        old: The file's entry for each of the new ones.
        decoded: The old paths of the arrays that are converted as values, not as stored numbers.
    """
    kept, lost = Extras(), []
    for number, (source, entry) in enumerate(zip(old, new.entries, strict=True)):
        attrs, dims = extras.attrs.get(source.path, {}), extras.dims.get(source.path, ())
        packing = packing_attributes(source, extras).keys()
        # Loads ignore what a tool has added to a checkpoint's dataset, but would obey its copy.
        ignored = packing - (source.attrs or {}) if isinstance(source, ArrayEntry) else set()
        applied = packing - ignored if source.path in decoded else set()
        fitting = {
            name: attribute
            for name, attribute in attrs.items()
            if name not in ignored | applied and sink.holds(entry, name, attribute)
        }
        if others := [name for name in attrs if name not in fitting and name not in applied]:
            lost.append(f"the attributes {others} of {entry.path or '/'!r}")
        if fitting:
            kept.attrs[entry.path] = fitting
        if dims and "dims" in sink.takes:
            kept.dims[entry.path] = dims
        elif not all(map(_NO_NAME.fullmatch, dims)):
            lost.append(f"the dimension names of {entry.path!r}")
        if sink.arrays_only:
            continue
        if isinstance(entry, ArrayEntry):  # loads follow a checkpoint's table of contents
            new.entries[number] = new.annotated(entry, fitting, dims)
        elif not entry.keys:
            new.attrs = new.attrs | {name: found.value for name, found in fitting.items()}
    return kept, lost

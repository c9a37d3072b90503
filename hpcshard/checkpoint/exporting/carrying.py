"""Carrying attributes and dimension names from a file to its conversion."""

import json

from ...storage.contents import ArrayEntry, Contents
from ...storage.extras import Attribute, Attributes, Extras
from ...storage.hdf5.described import read_extras
from ...storage.hdf5.foreign import Hdf5Reader
from ...storage.reader import Reader
from ...storage.sink import Sink
from ..moving.ranks import FileRanks


def extras_in(ranks: FileRanks, reader: Reader) -> tuple[Extras, list[str]]:
    """Have the leader read a file's extras for all ranks; also list what it could not read."""
    if not isinstance(reader, Hdf5Reader):
        found = {name: Attribute.of(value) for name, value in reader.contents.attrs.items()}
        return Extras(attrs={"": {name: value for name, value in found.items() if value}}), []

    def read() -> str:
        extras, lost = read_extras(reader)
        return json.dumps([extras.to_text(), lost])

    text, lost = json.loads(ranks.from_leader(read))
    return Extras.from_text(text), lost


def carried(extras: Extras, old: Contents, new: Contents, sink: type[Sink]) -> Extras:
    """Return what the new format has room for, by the new paths. The rest joins ``skipped``."""
    kept, paths = Extras(), {entry.keys: entry.path for entry in old.entries}
    for entry in new.entries:
        attrs = extras.attrs.get(paths[entry.keys], {})
        if fitting := {n: a for n, a in attrs.items() if sink.holds(entry, n, a)}:
            kept.attrs[entry.path] = fitting
        if others := [name for name in attrs if name not in fitting]:
            new.skipped.append(f"the attributes {others} of {entry.path or '/'!r}")
        if "dims" in sink.takes and paths[entry.keys] in extras.dims:
            kept.dims[entry.path] = extras.dims[paths[entry.keys]]
    if extras.dims and "dims" not in sink.takes:
        new.skipped.append("the dimension names")
    if not sink.arrays_only:
        _record(kept.attrs, new)
    return kept


def _record(attrs: dict[str, Attributes], new: Contents) -> None:
    """Put attributes into a checkpoint's table of contents too, since loads follow that."""
    for number, entry in enumerate(new.entries):
        found = attrs.get(entry.path, {})
        values = {name: attribute.value for name, attribute in found.items()}
        if not entry.keys:
            new.attrs = new.attrs | values
        elif found and isinstance(entry, ArrayEntry):
            new.entries[number] = entry._replace(attrs=values)
            new.attr_dtypes[entry.path] = {name: a.dtype for name, a in found.items()}

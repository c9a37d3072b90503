"""All the dimension names and attributes of some items of an HDF5 file, with their types."""

from collections.abc import Iterable

from ..contents import ArrayEntry, Entry, ValueEntry, dataset_attributes
from ..extras import Extras
from ..reader import Reader
from .attributes import attributes_of, labels_of
from .foreign import Datasets
from .library import h5py
from .schema import BOOKKEEPING

_OF_SCALES = frozenset(("CLASS", "NAME"))  # on anything else they are a user's


def read_extras(reader: Reader, entries: Iterable[Entry]) -> tuple[Extras, list[str]]:
    """Describe some of a reader's arrays and groups, and list what cannot be had of them."""
    extras, lost = Extras(), list[str]()
    with Datasets(reader.path) as datasets:
        reader.check_not_replaced()
        for entry in entries:
            path, ignored = entry.path or "/", BOOKKEEPING - _OF_SCALES
            if isinstance(entry, ArrayEntry):
                node = datasets.file[_encoded(reader.locations[path].name or path)]
                if any(names := reader.contents.dims.get(path) or labels_of(node)):
                    extras.dims[path] = names
                if h5py.check_enum_dtype(node.dtype):
                    lost.append(f"the names of the values of {path!r}")
                ignored = BOOKKEEPING if node.is_scale else ignored
                ignored |= dataset_attributes(entry).keys()
            elif (
                isinstance(entry, ValueEntry) or (node := datasets.file.get(_encoded(path))) is None
            ):
                continue  # in a checkpoint, a container without arrays has no group
            attrs, others = attributes_of(node)
            if attrs := {name: found for name, found in attrs.items() if name not in ignored}:
                extras.attrs[entry.path] = attrs
            if others := [name for name in others if name not in ignored]:
                lost.append(f"the attributes {others} of {path!r}")
    return extras, lost


def _encoded(path: str) -> bytes:
    return path.encode(errors="surrogateescape")

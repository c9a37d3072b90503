"""What an HDF5 file keeps elsewhere: behind links, in virtual datasets and in raw files.

HDF5 reads a missing source as fill values, waits for ever on a FIFO, and overflows its stack on a
circle. So each step is taken here first.
"""

import itertools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

from .filters import plugin_filters
from .library import h5py

_MOST_LINKS = 16  # on the way to one object, as in HDF5
_DEEPEST = 64


class AbsentError(Exception):
    """Data are not where a file says they are."""


class DeadLinkError(AbsentError):
    """What an external link names is missing."""


class UnsafeError(Exception):
    """HDF5 would hang or crash if it were to look for the data."""


def follow(start: Any, path: bytes, links: Iterator[int] | None = None) -> Any:
    """Open the object at a path from a group or a file, one link at a time."""
    links = links or itertools.count()
    here = h5py.h5o.open(start, b"/") if path.startswith(b"/") else start
    for name in path.split(b"/"):
        if name in (b"", b"."):
            continue
        if not isinstance(here, h5py.h5g.GroupID) or not here.links.exists(name):
            raise AbsentError(f"{_file_name(here)!r} has no {os.fsdecode(path)!r}")
        kind = here.links.get_info(name).type
        if kind == h5py.h5l.TYPE_HARD:
            here = h5py.h5o.open(here, name)
        elif next(links) >= _MOST_LINKS:
            raise AbsentError(f"the way to it has more than {_MOST_LINKS} links")
        elif kind == h5py.h5l.TYPE_SOFT:
            here = follow(here, here.links.get_val(name), links)
        elif kind == h5py.h5l.TYPE_EXTERNAL:
            file, inner = here.links.get_val(name)
            prefixes = os.environ.get("HDF5_EXT_PREFIX", "").split(":")
            try:
                here = follow(_open_from(here, os.fsdecode(file), prefixes), b"/" + inner, links)
            except (AbsentError, KeyError, OSError, RuntimeError) as error:
                raise DeadLinkError(str(error)) from error
        else:
            raise DeadLinkError("the way to it has a link of a kind that HDF5 does not know")
    return here


class Sources:
    """Checks that datasets have all their data. Each is looked at once, however many use it."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, int], tuple[str | None, set[int]]] = {}
        self._above: list[tuple[str, int]] = []

    def check(self, dataset: Any) -> tuple[str | None, set[int]]:
        """Return what a dataset lacks, and the plugin filters that it or its sources use."""
        plist = dataset.get_create_plist()
        if plist.get_layout() != h5py.h5d.VIRTUAL:
            return _raw_file_problem(dataset, plist), plugin_filters(plist)
        key = os.path.realpath(_file_name(dataset)), h5py.h5o.get_info(dataset).addr
        if key in self._above:
            raise UnsafeError("it is a virtual dataset that depends on itself")
        if len(self._above) > _DEEPEST:
            raise UnsafeError(f"its virtual sources are nested more than {_DEEPEST} levels deep")
        if key not in self._seen:
            self._above.append(key)
            try:
                found = [
                    f for k in range(plist.get_virtual_count()) for f in self._of(dataset, plist, k)
                ]
            finally:
                self._above.pop()
            problem = next((problem for problem, _ in found if problem), None)
            self._seen[key] = problem, {number for _, filters in found for number in filters}
        return self._seen[key]

    def _of(self, dataset: Any, plist: Any, k: int) -> Iterator[tuple[str | None, set[int]]]:
        """Check the sources of one mapping. With ``%b`` in a name, they count up from 0."""
        target = plist.get_virtual_vspace(k)
        if not _is_unlimited(target) and not target.get_select_npoints():
            return
        names = _text(plist.get_virtual_filename, k), _text(plist.get_virtual_dsetname, k)
        prefixes = os.environ.get("HDF5_VDS_PREFIX", "").split(":")
        prefixes.append(os.fsdecode(dataset.get_access_plist().get_virtual_prefix()))
        numbered = any("%b" in name.replace("%%", "") for name in names)
        for number in itertools.count() if numbered else [0]:
            file, path = (_numbered(name, number) for name in names)
            try:
                root = dataset if file == "." else _open_from(dataset, file, prefixes)
                source = follow(root, b"/" + os.fsencode(path))
                if not isinstance(source, h5py.h5d.DatasetID):
                    raise AbsentError(f"{path!r} is not a dataset")
            except (AbsentError, KeyError, OSError) as error:
                if not number:
                    yield f"is virtual, and its source {file!r} is missing ({error})", set()
                return
            problem, filters = self.check(source)
            if not problem and not _covers(source.shape, plist.get_virtual_srcspace(k), target):
                problem = f"has the shape {source.shape}, and so lacks a part that is used"
            yield problem and f"is virtual, and its source {path!r} in {file!r} {problem}", filters


def mapped_boxes(plist: Any) -> list[tuple[Any, Any]] | None:
    """List the first and last corner around each mapping of a virtual dataset, unless one grows."""
    spaces = [plist.get_virtual_vspace(k) for k in range(plist.get_virtual_count())]
    if any(map(_is_unlimited, spaces)):
        return None
    return [space.get_select_bounds() for space in spaces if space.get_select_npoints()]


def _open_from(origin: Any, name: str, prefixes: list[str]) -> Any:
    """Open a file that another names. The places, and their order, are HDF5's."""
    parent = _file_name(origin)
    folders = *filter(None, prefixes), os.path.dirname(parent), ""
    folders = *folders, os.path.dirname(os.path.realpath(parent))
    first, rest = ([name], os.path.basename(name)) if os.path.isabs(name) else ([], name)
    for path in [*first, *(os.path.join(folder, rest) for folder in folders)]:
        if os.path.isfile(path):
            access = h5py.h5i.get_file_id(origin).get_access_plist()
            try:
                return h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDONLY, access)
            except OSError as error:
                raise AbsentError(f"HDF5 cannot open {path!r}: {error}") from error
        if os.path.exists(path) and not os.path.isdir(path):
            raise UnsafeError(f"it refers to {path!r}, which is not a regular file")
    raise AbsentError(f"there is no file {name!r}")


def _raw_file_problem(dataset: Any, plist: Any) -> str | None:
    """Check the files of external storage, past whose ends HDF5 reads zeros."""
    if not plist.get_external_count():
        return None
    prefix = dataset.get_access_plist().get_efile_prefix()
    left = math.prod(dataset.shape or ()) * dataset.get_type().get_size()
    for k in range(plist.get_external_count()):
        name, offset, size = plist.get_external(k)
        path, used = os.fsdecode(os.path.join(prefix, name)), min(size, left)
        if used and not os.path.isfile(path):
            return f"has its data in {path!r}, which is missing or not a regular file"
        if used and os.path.getsize(path) < offset + used:
            return f"has its data in {path!r}, which ends before byte {offset + used}"
        left -= used
    return None


def _covers(shape: Any, selection: Any, target: Any) -> bool:
    """Tell whether a source has all that a mapping takes from it."""
    if _is_unlimited(target):  # then the sources determine the shape
        return True
    if shape is None:
        return False
    if selection.get_select_type() == h5py.h5s.SEL_ALL:
        return bool(math.prod(shape) >= target.get_select_npoints())
    last = selection.get_select_bounds()[1]
    return len(last) == len(shape) and all(at < n for at, n in zip(last, shape, strict=True))


def _is_unlimited(space: Any) -> bool:
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return False
    _, _, count, block = space.get_regular_hyperslab()
    return h5py.h5s.UNLIMITED in (*count, *block)


def _text(get: Callable[[int], str], k: int) -> str:
    try:
        return get(k)
    except UnicodeDecodeError as error:  # h5py expects UTF-8, but a name may be any bytes
        return os.fsdecode(error.object)


def _numbered(name: str, number: int) -> str:
    return "%".join(part.replace("%b", str(number)) for part in name.split("%%"))


def _file_name(thing: Any) -> str:
    return os.fsdecode(h5py.h5f.get_name(thing))

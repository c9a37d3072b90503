"""A file's table of contents under the names that a state has for its items."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from ...storage.contents import ContainerEntry, Contents, Entry, Keys
from ...storage.names import paths_of, plain, shown


def renamed(contents: Contents, rename: Callable[[str], Any], state: dict[Keys, Any]) -> Contents:
    """Apply ``rename`` to a file's entries, and to what cannot be read of it."""
    entries = _moved(contents.entries, rename, state)
    refused, unsupported = (
        {str(new): why for path, why in found.items() if (new := rename(path)) is not None}
        for found in (contents.refused, contents.unsupported)
    )
    return dataclasses.replace(contents, entries=entries, refused=refused, unsupported=unsupported)


def _moved(
    entries: Sequence[Entry], rename: Callable[[str], Any], state: dict[Keys, Any]
) -> list[Entry]:
    """Move each item that has none within it, and build the containers around them.

    Such an item keeps the file's ``path``, by which it is read, and gets the state's ``keys``.

    Args:
        state: All items of the state, as `walk` gives them.
    """
    if not callable(rename):
        raise TypeError(
            f"rename must be a function from a file's path to the state's, not {rename!r}; "
            "for a dict, pass lambda path: names.get(path, path)"
        )
    places = {"/".join(map(plain, keys)): keys for keys in state}
    places |= zip(paths_of(list(state)), state, strict=True)
    old, parents = {e.keys: e for e in entries}, {e.keys[:-1] for e in entries[1:]}
    new: dict[Keys, Entry] = {(): entries[0]}
    moved: dict[Keys, Entry] = {}
    for entry in entries[1:]:
        if entry.keys in parents or (path := rename(entry.path)) is None:
            continue
        if not isinstance(path, str) or not path:
            raise TypeError(
                f"rename must give a path or None, but gave {path!r} for {entry.path!r}"
            )
        keys = entry.keys if path == entry.path else _keys_of(path, entry, places)
        for depth in range(1, len(keys)):
            if keys[:depth] in moved:
                raise _clash(moved[keys[:depth]], entry, keys[:depth])
            if keys[:depth] not in new:
                new[keys[:depth]] = _container(keys, depth, entry, old, state)
        if keys in new:
            raise _clash(next(e for k, e in moved.items() if k[: len(keys)] == keys), entry, keys)
        new[keys] = moved[keys] = entry._replace(keys=keys)
    return list(new.values())


def _keys_of(path: str, entry: Entry, places: dict[str, Keys]) -> Keys:
    """Read a path, which does not tell integers from strings. The state does, or else the file."""
    if path in places:
        return places[path]
    names = entry.path.split("/")
    known = dict(zip(names, entry.keys, strict=True)) if len(names) == len(entry.keys) else {}
    keys: Keys = ()
    for depth, name in enumerate(names := path.split("/"), start=1):
        keys = places.get("/".join(names[:depth])) or (*keys, known.get(name, name))
    return keys


def _container(
    keys: Keys, depth: int, entry: Entry, old: dict[Keys, Entry], state: dict[Keys, Any]
) -> Entry:
    """Describe a container above a moved item: as the one that moved with it, or the state's."""
    above, below = keys[:depth], keys[depth:]
    model: Entry | None
    if len(below) < len(entry.keys) and entry.keys[-len(below) :] == below:
        model = old[entry.keys[: -len(below)]]
    else:
        model = old[above] if entry.keys[:depth] == above != entry.keys else state.get(above)
    if not isinstance(model, ContainerEntry):
        model = ContainerEntry((), "")
    return model._replace(keys=above, path="/".join(map(plain, above)))


def _clash(first: Entry, second: Entry, keys: Keys) -> ValueError:
    return ValueError(
        f"rename puts both {first.path!r} and {second.path!r} at {shown(keys)}; "
        "give each a path of its own, or None to leave it out"
    )

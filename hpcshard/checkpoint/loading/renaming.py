"""A file's table of contents under the names that a state has for its items."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from ...storage.contents import ContainerEntry, Contents, Entry, Keys
from ...storage.names import paths_of, plain, shown

PARTS = "parts"
"""The kind of the container whose items each fill a part of one target."""


def renamed(
    contents: Contents, rename: Callable[[str], Any], state: dict[Keys, Any]
) -> tuple[Contents, dict[Keys, Any]]:
    """Apply ``rename`` to a file's entries, and to what cannot be read of it.

    Also return the index in its target of each entry that is a part.
    """
    entries, indices = _moved(contents.entries, rename, state)
    refused, unsupported = (
        {new: why for path, why in found.items() if (new := _answer(rename, path)[0]) is not None}
        for found in (contents.refused, contents.unsupported)
    )
    changes: Any = {"entries": entries, "refused": refused, "unsupported": unsupported}
    return dataclasses.replace(contents, **changes), indices


def _answer(rename: Callable[[str], Any], old: str) -> tuple[str | None, list[Any]]:
    """Return the new path, and a list of the index if there is one."""
    answer = rename(old)
    path, *index = answer if isinstance(answer, tuple) and len(answer) == 2 else [answer]
    if answer is not None and not (isinstance(path, str) and path):
        raise TypeError(
            f"rename must give a path or None, but gave {answer!r} for {old!r}; for a part of a "
            "target, give (path, index)"
        )
    return path, index


def _moved(
    entries: Sequence[Entry], rename: Callable[[str], Any], state: dict[Keys, Any]
) -> tuple[list[Entry], dict[Keys, Any]]:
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
    indices: dict[Keys, Any] = {}
    for entry in (entry for entry in entries[1:] if entry.keys not in parents):
        path, index = _answer(rename, entry.path)
        if path is None:
            continue
        keys = entry.keys if path == entry.path else _keys_of(path, entry, places)
        for depth in range(1, len(keys)):
            if keys[:depth] in moved:
                raise _clash(moved[keys[:depth]], entry, keys[:depth])
            if keys[:depth] not in new:
                new[keys[:depth]] = _container(keys, depth, entry, old, state)
        if keys in new and not (index and new[keys].kind == PARTS):
            raise _clash(next(e for k, e in moved.items() if k[: len(keys)] == keys), entry, keys)
        if index:
            new.setdefault(keys, ContainerEntry(keys, "/".join(map(plain, keys)), PARTS))
            moved.setdefault(keys, entry)
            keys = *keys, len(indices)
            indices[keys] = index[0]
        new[keys] = moved[keys] = entry._replace(keys=keys)
    return list(new.values()), indices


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
        "give each a path of its own, a part as in (path, index), or None to leave it out"
    )

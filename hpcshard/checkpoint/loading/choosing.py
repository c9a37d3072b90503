"""Deciding what to load: keys and index."""

from __future__ import annotations

import difflib
import fnmatch
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from ...layout.values import Shape, as_int
from ...storage.contents import STRINGS, ArrayEntry, ContainerEntry, Contents, Entry, Keys
from ...storage.names import Finder
from ..moving.block_moves import Selection, everything


def as_patterns(keys: str | Iterable[str] | None) -> list[str] | None:
    """Accept ``keys``."""
    return None if keys is None else [keys] if isinstance(keys, str) else list(keys)


def chosen(contents: Contents, patterns: list[str] | None) -> tuple[list[Entry], set[Keys]]:
    """List what ``keys`` asks for, with the containers around it; and its keys, without them."""
    if patterns is None:
        return contents.entries, {entry.keys for entry in contents.entries}
    asked = set(first_matches("keys", patterns, contents.entries[1:], contents.unread))
    wanted = {keys[:depth] for keys in asked for depth in range(len(keys) + 1)} | {()}
    return [entry for entry in contents.entries if entry.keys in wanted], asked


def asked_among(patterns: list[str] | None, entries: Sequence[Entry]) -> list[Entry]:
    """Keep the entries that ``keys`` names. Here a pattern need not match anything."""
    if patterns is None or not entries:
        return list(entries)
    finder = Finder(entries)
    found = {keys for p in patterns if isinstance(p, str) for keys in finder.find(p)}
    return [entry for entry in entries if entry.keys in found]


def asked_paths(patterns: list[str] | None, paths: Iterable[str]) -> list[str]:
    """Do `asked_among` for what has no entry."""
    return [e.path for e in asked_among(patterns, [ContainerEntry((p,), p) for p in paths])]


def unreadable(contents: Contents, patterns: list[str] | None) -> list[str]:
    """List what cannot be read, if ``keys`` names it or could name something in it."""
    texts = [pattern.lstrip("/") for pattern in patterns or () if isinstance(pattern, str)]
    heads = {text[: at + 1] for text in texts for at, last in enumerate(text) if last in "*/"}
    return asked_paths(patterns, contents.refused | contents.unsupported) + [
        path
        for path in contents.refused
        if any(fnmatch.fnmatchcase(f"{path}/", head) for head in heads)
    ]


class Selector:
    """Applies ``index``: a dict from patterns to the part of an array that is wanted."""

    def __init__(self, contents: Contents, index: Mapping[str, Any] | None) -> None:
        if not isinstance(index, Mapping | None):
            raise TypeError(f"index maps patterns to slices, as {{'u': np.s_[:8]}}, not {index!r}")
        self._index = index or {}
        arrays = [entry for entry in contents.arrays if entry.kind not in STRINGS]
        self._patterns = first_matches("index", self._index, arrays)

    def __call__(self, entry: ArrayEntry) -> Selection:
        if entry.keys in self._patterns:
            return self._select(entry, self._index[self._patterns[entry.keys]])
        return everything(entry.shape)

    @staticmethod
    def _select(entry: ArrayEntry, index: Any) -> Selection:
        parts = list(index) if isinstance(index, tuple) else [index]
        at = next((k for k, part in enumerate(parts) if part is ...), len(parts))
        del parts[at : at + 1]
        parts[at:at] = [slice(None)] * (len(entry.shape) - len(parts))
        try:
            pairs = zip(parts, entry.shape, strict=True)
            selection = tuple(
                range(n)[p if isinstance(p, slice) else as_int(p, "")] for p, n in pairs
            )
            if all(isinstance(part, int) or part.step > 0 for part in selection):
                return tuple(
                    range(p.start, p.start + len(p)) if isinstance(p, range) and len(p) < 2 else p
                    for p in selection
                )
        except (TypeError, ValueError, IndexError):
            pass
        raise ValueError(
            f"index {index!r} does not fit {entry.path!r} of shape {entry.shape}; "
            "it takes integers, slices with positive steps, and ..."
        )


@functools.lru_cache(maxsize=256)
def shape_of(selection: Selection) -> Shape:
    """Return the shape of a selected part."""
    return tuple(len(part) for part in selection if isinstance(part, range))


def first_matches(
    what: str,
    patterns: Collection[Any],
    entries: Sequence[Entry],
    unread: Mapping[str, str] | None = None,
) -> dict[Keys, str]:
    """Find the first pattern that names each entry. One that names none is an error."""
    finder, first = Finder(entries if patterns else []), dict[Keys, str]()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"a pattern in {what} must be a string, not {pattern!r}")
        if not (found := finder.find(pattern)):
            problem = f"the pattern {pattern!r} in {what} matches nothing"
            raise ValueError(f"{problem}; {_hint(pattern, entries, unread or {})}")
        for keys in found:
            first.setdefault(keys, pattern)
    return first


def _hint(pattern: str, entries: Sequence[Entry], unread: Mapping[str, str]) -> str:
    if (path := pattern.strip("/")) in unread:
        return f"loading skips {path!r} ({unread[path]})"
    paths = [entry.path for entry in entries if not isinstance(entry, ContainerEntry)]
    examples = difflib.get_close_matches(pattern, paths[:5000], 3) or paths[:3]
    return f"the file has paths such as {examples}" if paths else "the file has no tensors"

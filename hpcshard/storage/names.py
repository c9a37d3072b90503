"""The paths of a state's items, which are also the names of their HDF5 datasets."""

import fnmatch
import re
from collections.abc import Sequence

from .contents import Entry, Key, Keys

RESERVED = "_hpcshard"

_UNSAFE = re.compile("[%/\x00-\x1f\x7f\ud800-\udfff]")
_LONGEST_DECIMAL = 2000  # bits; Python refuses to print much longer integers


def paths_of(all_keys: Sequence[Keys]) -> list[str]:
    """Give every item a path of its own.

    >>> paths_of([(), ("a/b",), ("a/b", 3), ("a/b", "3"), ("",)])
    ['', 'a%2Fb', 'a%2Fb/3', 'a%2Fb/%33', '%']
    """
    numbered = {
        (*keys[:-1], plain(keys[-1])) for keys in all_keys if keys and type(keys[-1]) is int
    }
    paths: dict[Keys, str] = {(): ""}
    for keys in sorted({k[:n] for k in all_keys for n in range(1, len(k) + 1)}, key=len):
        name = _UNSAFE.sub(lambda found: _escaped(found[0]), plain(keys[-1]))
        if name in (".", "..") or keys == (RESERVED,) or keys in numbered:
            name = _escaped(name[0]) + name[1:]
        paths[keys] = f"{paths[keys[:-1]]}/{name or '%'}".removeprefix("/")
    return [paths[keys] for keys in all_keys]


def plain(key: Key) -> str:
    """Write a key as text."""
    return hex(key) if isinstance(key, int) and key.bit_length() > _LONGEST_DECIMAL else str(key)


def shown(keys: Keys) -> str:
    """Name an item in a message."""
    return repr("/".join(map(plain, keys))) if keys else "the state"


def matches(pattern: str, entry: Entry) -> bool:
    """Tell whether a glob pattern names an item, or something that contains it."""
    pattern = pattern.strip("/")
    return any(
        path == pattern
        or path.startswith(pattern + "/")
        or fnmatch.fnmatchcase(path, pattern)
        or fnmatch.fnmatchcase(path, pattern + "/*")
        for path in {entry.path, "/".join(map(plain, entry.keys))}
    )


def _escaped(character: str) -> str:
    return "".join(f"%{byte:02X}" for byte in character.encode(errors="surrogatepass"))

"""The paths of a state's items, which are also the names of their HDF5 datasets."""

import bisect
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


class Finder:
    """Finds the entries that glob patterns name, without trying each pattern on each entry."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._paths = sorted(
            ((path, e.keys) for e in entries for path in {e.path, "/".join(map(plain, e.keys))}),
            key=lambda pair: pair[0],
        )

    def find(self, pattern: str) -> set[Keys]:
        """Return the keys of the entries that a pattern names, or that lie in what it names."""
        pattern = pattern.strip("/")
        literals = re.split(r"[*?]", pattern.partition("[")[0])
        first, longest = literals[0], max(literals, key=len)
        start = bisect.bisect_left(self._paths, first, key=lambda pair: pair[0])
        stop = bisect.bisect_right(self._paths, first, key=lambda pair: pair[0][: len(first)])
        globs = () if first == pattern else (pattern, pattern + "/*")
        return {
            keys
            for path, keys in self._paths[start:stop]
            if longest in path
            and (
                f"{path}/".startswith(pattern + "/")
                or any(fnmatch.fnmatchcase(path, glob) for glob in globs)
            )
        }


def _escaped(character: str) -> str:
    return "".join(f"%{byte:02X}" for byte in character.encode(errors="surrogatepass"))

"""What a conversion would leave out, and the ``--keys`` with which it can do without that."""

import os
import re
import shlex

from ..layout.values import listed
from ..storage.contents import STRINGS, ArrayEntry, Contents, Entry, Keys, ValueEntry
from ..storage.npy import NpySink
from ..storage.reader import Reader
from ..storage.sink import Sink
from .loading.choosing import asked_paths, chosen, unreadable

_MOST_KEYS = 200
_MODEL_FILE = re.compile(r"(-\d+-of-\d+)?\.safetensors(\.index\.json)?$")


def convertible(old: Contents, patterns: list[str] | None, sink: type[Sink]) -> list[Entry]:
    """List what ``--keys`` asks for, or raise if some of that cannot reach the new format."""
    entries, asked = chosen(old, patterns)
    unfit = old.unread
    for entry in old.entries if sink.arrays_only else ():
        if isinstance(entry, ValueEntry) or entry.kind in (*STRINGS, "per_rank"):
            unfit[entry.path] = "PerRank" if entry.kind == "per_rank" else entry.kind
    arrays = [e.path for e in entries if isinstance(e, ArrayEntry) and not _lies_in(e.path, unfit)]
    if sink is NpySink and len(arrays) > 1:
        raise ValueError(
            f"a .npy file holds one array, but there are {len(arrays)}: "
            f"{listed(list(map(repr, arrays)))}; choose one, as with {_options(arrays[-1:])}"
        )
    wanted = [e.path for e in entries] + asked_paths(patterns, old.skipped)
    dropped = [path for path in dict.fromkeys(wanted + unreadable(old, patterns)) if path in unfit]
    if dropped := [path for path in dropped if not _lies_in(path.rpartition("/")[0], unfit)]:
        rest = _rest(entries, asked, unfit, arrays if sink.arrays_only else None)
        advice = f"convert the rest with {_options(rest)}" if rest else "there is nothing else"
        if not any(path in old.unread for path in dropped):
            advice += "; a checkpoint, such as a file named .h5, holds all of it"
        names = listed([f"{path!r} ({unfit[path]})" for path in dropped])
        raise ValueError(f"the conversion would drop {names}; {advice}")
    return entries


def replaces(target: str, reader: Reader) -> bool:
    """Tell whether writing a file does away with one that is being read."""
    if os.path.exists(target) and any(os.path.samefile(target, path) for path in reader.sizes):
        return True
    # A model's file replaces that model in either form.
    paths = [os.path.split(path) for path in (target, reader.path)]
    models = {(os.path.realpath(folder), _MODEL_FILE.sub("/", name)) for folder, name in paths}
    return len(models) == 1


def _rest(
    entries: list[Entry], asked: set[Keys], unfit: dict[str, str], arrays: list[str] | None
) -> list[str]:
    """Name all that is asked for and fits, by the largest containers that have nothing else."""
    mixed = {""} | {above for path in unfit for above in _above(path)}
    mixed |= {entry.path for entry in entries if entry.keys not in asked}
    paths = [entry.path for entry in entries]
    if arrays is not None:
        useful = {above for path in arrays for above in _above(path)}.union(arrays)
        paths = [path for path in paths if path in useful]
    parents = {entry.keys: entry.path for entry in entries}
    inside = {entry.path for entry in entries if parents[entry.keys[:-1]] not in mixed}
    return [p for p in paths if p not in mixed and p not in inside and not _lies_in(p, unfit)]


def _above(path: str) -> list[str]:
    return [path[:at] for at, character in enumerate(path) if character == "/"]


def _lies_in(path: str, unfit: dict[str, str]) -> bool:
    return any(found in unfit for found in (path, *_above(path)))


def _options(paths: list[str]) -> str:
    more = f" and {len(paths) - _MOST_KEYS} more" if len(paths) > _MOST_KEYS else ""
    return " ".join(f"--keys {shlex.quote(path)}" for path in paths[:_MOST_KEYS]) + more

"""Whether the ranks' states, taken together, get all that they should of a file."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ...layout.values import listed
from ...runtime.caller import warn
from ...storage.contents import STRINGS, ArrayEntry, ContainerEntry, Entry
from .loading import Loading

Strict = bool | Literal["targets"]

_VALUE, _SCALAR, _ARRAY = 1, 2, 3


@dataclass
class Claims:
    """What one rank's state takes from a file, and what it does not get."""

    taken: set[str] = field(default_factory=set)
    """The file's paths."""
    unfilled: list[str] = field(default_factory=list)
    """The names of the arrays that are asked for, but keep their values."""
    empty: list[str] = field(default_factory=list)
    """The paths of the containers that are empty dicts in the state."""
    scales: dict[str, str] = field(default_factory=dict)
    """The path of each scale of a weight that is cast, with that of the weight."""

    def check(self, loading: Loading, chosen: list[Entry], *, strict: Strict) -> None:
        """Raise or warn on all ranks, given the entries that this one has chosen. Collective."""
        stored = loading.reader.contents.entries
        leaves = {e.path: e for e in chosen if not isinstance(e, ContainerEntry)}
        took = [e for e in leaves.values() if e.path in self.taken]
        left = [k for k, e in enumerate(stored) if e.path in leaves and e.path not in self.taken]
        mine = {
            "left": left,
            "most": max(map(_substance, took), default=0),
            **{name: getattr(self, name) for name in ("unfilled", "empty", "scales")},
        }
        answers = loading.ranks.pool({name: json.dumps(value) for name, value in mine.items()})
        everyone: dict[str, list[Any]] = {q: list(map(json.loads, a)) for q, a in answers.items()}
        self._check_scales(
            loading, {s: w for found in everyone["scales"] for s, w in found.items()}
        )
        unclaimed = [
            leaves[stored[k].path] for k in sorted(set(left).intersection(*everyone["left"]))
        ]
        unfilled = list(dict.fromkeys(name for names in everyone["unfilled"] for name in names))
        most = max(everyone["most"])
        names = ", ".join(repr(entry.path) for entry in unclaimed[:5])
        surplus = f"the file has {len(unclaimed)} items that the state lacks, such as {names}"
        # A step that is saved as an array does not make up for a model.
        if unfilled and most < max([_SCALAR, *map(_substance, unclaimed)]):
            raise ValueError(
                f"no array would be loaded, even with strict=False: the file has no "
                f"{listed(unfilled, 5)}{f', and {surplus}' if unclaimed else ''}; use the file's "
                "keys or rename, or choose only plain values with keys"
            )
        problems = [f"the file does not fill {listed(unfilled)}"] if unfilled else []
        if hollow := _first_hollow(chosen, unclaimed, everyone["empty"]):
            problems.append(
                f"{surplus}; {hollow!r} is an empty dict, and load_into adds no keys. Put the "
                "object into the state in place of its state_dict(); for a torch optimizer, save "
                "and load hpcshard.TorchState(model, optimizer), or fill what torch's "
                "get_state_dict gives. Items that are no optimizer's can come from "
                f"hpcshard.load(path, keys=[{hollow!r}])"
            )
        elif unclaimed and not most:
            problems.append(f"nothing is loaded: {surplus}; use the file's keys, or hpcshard.load")
        elif unclaimed and strict is True:
            advice = "add them to it, or pass strict='targets' or keys to go without them"
            problems.append(f"{surplus}; {advice}")
        for problem in problems:
            if strict or not most:
                raise ValueError(problem)
            warn(problem)

    def _check_scales(self, loading: Loading, needed: dict[str, str]) -> None:
        if not needed:
            return
        taken = loading.ranks.pool(dict.fromkeys(self.taken.intersection(needed), ""))
        for scale, weight in needed.items():
            if scale not in taken:
                raise ValueError(
                    f"{weight!r} is quantised: its numbers are values only together with "
                    f"{scale!r}, which this load leaves out, and cast=True applies no scale; "
                    "give the state a target for that too, and apply it afterwards"
                )


def _substance(entry: Entry) -> int:
    """Rank an item by how much of a state it may be."""
    if not isinstance(entry, ArrayEntry) or entry.kind in STRINGS:
        return _VALUE
    return _ARRAY if entry.shape else _SCALAR


def _first_hollow(
    chosen: list[Entry], unclaimed: Sequence[Entry], empty: list[list[str]]
) -> str | None:
    """Name a container that is empty in a state, but has unclaimed items in the file."""
    above = {entry.keys[:depth] for entry in unclaimed for depth in range(1, len(entry.keys))}
    paths = {entry.path for entry in chosen if entry.keys in above}
    return min(paths.intersection(path for found in empty for path in found), default=None)

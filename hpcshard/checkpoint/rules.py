"""Deciding what to load, and where to put it: keys, index and placements."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..layout.dist_attr import DistAttr
from ..layout.layout import Layout, layout_of
from ..layout.mesh import ProcessMesh, as_mesh
from ..layout.placements import Placement, Replicate, Shard, on_axis
from ..layout.values import Shape, as_int
from ..plan.reshard_plan import ReshardPlan
from ..storage.contents import ArrayEntry, ContainerEntry, Contents, Entry
from ..storage.names import matches
from .waves import Selection, everything


def chosen(contents: Contents, keys: str | Iterable[str] | None) -> list[Entry]:
    """List the entries that ``keys`` asks for, with the containers around them."""
    if keys is None:
        return contents.entries
    patterns = [keys] if isinstance(keys, str) else list(keys)
    _check_patterns("keys", patterns, contents.entries[1:])
    wanted = {e.keys for e in contents.entries if any(matches(p, e) for p in patterns)} | {()}
    wanted |= {keys[:depth] for keys in wanted for depth in range(len(keys))}
    return [entry for entry in contents.entries if entry.keys in wanted]


class Selector:
    """Applies ``index``: a dict from patterns to the part of an array that is wanted."""

    def __init__(self, contents: Contents, index: Mapping[str, Any] | None) -> None:
        if not isinstance(index, Mapping | None):
            raise TypeError(f"index maps patterns to slices, as {{'u': np.s_[:8]}}, not {index!r}")
        self._index = index or {}
        _check_patterns("index", self._index, contents.arrays)

    def __call__(self, entry: ArrayEntry) -> Selection:
        for pattern, index in self._index.items():
            if matches(pattern, entry):
                return self._select(entry, index)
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


class Placer:
    """Applies ``mesh`` and ``placements``: finds the layout of each loaded tensor."""

    def __init__(
        self, contents: Contents, everyone: ProcessMesh, mesh: Any, placements: Any
    ) -> None:
        if isinstance(mesh, DistAttr) and placements is None:
            mesh, placements = mesh.mesh, mesh.placements
        self.mesh = None if mesh is None else as_mesh(mesh)
        self._contents, self._everyone, self._rules = contents, everyone, placements
        self._carried: ArrayEntry | None = None
        if isinstance(placements, Mapping):
            _check_patterns(
                "placements", placements, [e for e in contents.arrays if e.kind == "tensor"]
            )

    def __call__(self, entry: ArrayEntry, selection: Selection) -> Layout:
        try:
            return self._layout(entry, selection)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{entry.path!r}: {error}") from None

    def _layout(self, entry: ArrayEntry, selection: Selection) -> Layout:
        shape, rule, saved = shape_of(selection), self._rule(entry), entry.layout
        mesh = self.mesh or (saved.mesh if saved else self._everyone)
        if isinstance(rule, DistAttr):
            return Layout(shape, rule)
        if isinstance(rule, tuple | list) and len(rule) == 2 and isinstance(rule[0], ProcessMesh):
            return layout_of(shape, *rule)
        if rule is not None or saved is None:
            return layout_of(shape, mesh, [] if rule is None else rule)
        if self.mesh is not None:
            self._carried = first = self._carried or entry
            if (other := first.layout) and other.mesh != saved.mesh:
                raise ValueError(
                    f"it was saved on {saved.mesh}, but {first.path!r} on {other.mesh}; "
                    "tensors from different meshes need a rule in placements"
                )
        return carried_over(saved, mesh, selection)

    def _rule(self, entry: ArrayEntry) -> Any:
        if isinstance(self._rules, Mapping):
            return next((r for pattern, r in self._rules.items() if matches(pattern, entry)), None)
        if callable(self._rules):
            return self._rules(entry.path, self._contents.info(entry))
        return self._rules


def carried_over(saved: Layout, mesh: ProcessMesh, selection: Selection | None = None) -> Layout:
    """Give each dimension of a mesh the placement that a dimension of its name had."""
    selection = everything(saved.shape) if selection is None else selection
    axes = [axis for axis, part in enumerate(selection) if isinstance(part, range)]
    by_name = dict(zip(saved.mesh.dim_names, saved.placements, strict=True))
    placements: list[Placement] = []
    for name in mesh.dim_names:
        old = by_name.get(name, Replicate())
        if isinstance(old, Shard):
            if old.sections and selection[old.dim] != range(saved.shape[old.dim]):
                old = Shard(old.dim, order=old.order)
            old = on_axis(old, axes.index(old.dim)) if old.dim in axes else Replicate()
        placements.append(old)
    shape = shape_of(selection)
    for axis in {p.dim for p in placements if isinstance(p, Shard) and p.sizes}:
        here = [p if isinstance(p, Shard) and p.dim == axis else Replicate() for p in placements]
        try:
            Layout(shape, mesh, here)
        except ValueError:  # the sizes no longer fit
            for dim, p in enumerate(here):
                if isinstance(p, Shard):
                    placements[dim] = Shard(axis, order=p.order)
    return layout_of(shape, mesh, placements)


def replanned(plan: ReshardPlan, mesh: ProcessMesh | None) -> ReshardPlan:
    """Carry a plan within one mesh over to another. A plan between two meshes stays."""
    if mesh is None or plan.src.mesh != plan.dst.mesh:
        return plan
    if plan.src.mesh.dim_names != plan.dst.mesh.dim_names:
        return plan
    return plan._between(carried_over(plan.src, mesh), carried_over(plan.dst, mesh))


def _check_patterns(what: str, patterns: Iterable[Any], entries: Sequence[Entry]) -> None:
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"a pattern in {what} must be a string, not {pattern!r}")
        if not any(matches(pattern, entry) for entry in entries):
            paths = [entry.path for entry in entries if not isinstance(entry, ContainerEntry)]
            examples = difflib.get_close_matches(pattern, paths[:5000], 3) or paths[:3]
            raise ValueError(
                f"the pattern {pattern!r} in {what} matches nothing; "
                + (f"the file has paths such as {examples}" if paths else "the file has no tensors")
            )

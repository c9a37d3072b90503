"""Deciding what to load, and where to put it: keys, index and placements."""

from __future__ import annotations

import contextlib
import difflib
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...layout import pytorch
from ...layout.dist_attr import DistAttr
from ...layout.layout import Layout, layout_of, same_split
from ...layout.mesh import ProcessMesh, as_mesh
from ...layout.placements import Placement, Replicate, Shard, on_axis
from ...layout.values import Shape, as_int
from ...plan.reshard_plan import ReshardPlan
from ...runtime.caller import warn
from ...storage.contents import STRINGS, ArrayEntry, ContainerEntry, Contents, Entry, Keys
from ...storage.names import Finder
from ...tensor.dtensors import cut_by_torch
from ..copies import COPIES
from ..moving.waves import Selection, everything


def as_patterns(keys: str | Iterable[str] | None) -> list[str] | None:
    """Accept ``keys``."""
    return None if keys is None else [keys] if isinstance(keys, str) else list(keys)


def chosen(contents: Contents, patterns: list[str] | None) -> tuple[list[Entry], set[Keys]]:
    """List what ``keys`` asks for, with the containers around it; and its keys, without them."""
    if patterns is None:
        return contents.entries, {entry.keys for entry in contents.entries}
    asked = set(first_matches("keys", patterns, contents.entries[1:], contents.skipped))
    wanted = {keys[:depth] for keys in asked for depth in range(len(keys) + 1)} | {()}
    return [entry for entry in contents.entries if entry.keys in wanted], asked


def asked_among(patterns: list[str] | None, entries: Sequence[Entry]) -> list[Entry]:
    """Keep the entries that ``keys`` names. Here a pattern need not match anything."""
    if patterns is None or not entries:
        return list(entries)
    finder = Finder(entries)
    found = {keys for p in patterns if isinstance(p, str) for keys in finder.find(p)}
    return [entry for entry in entries if entry.keys in found]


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


class Place(NamedTuple):
    """Where a loaded tensor goes."""

    layout: Layout
    device_mesh: Any
    """The layout's mesh, if the caller gave it as torch's; else None."""


class Placer:
    """Applies ``mesh`` and ``placements``: finds the layout of each loaded tensor."""

    def __init__(
        self, contents: Contents, everyone: ProcessMesh, mesh: Any, placements: Any
    ) -> None:
        if isinstance(mesh, DistAttr) and placements is None:
            mesh, placements = mesh.mesh, mesh.placements
        self.mesh = None if mesh is None else as_mesh(mesh)
        self._given = mesh
        self._contents, self._everyone, self._rules = contents, everyone, placements
        self._carried: ArrayEntry | None = None
        self._warned = False
        if isinstance(placements, Mapping):
            tensors = [entry for entry in contents.arrays if entry.kind == "tensor"]
            self._patterns = first_matches("placements", placements, tensors)

    def __call__(self, entry: ArrayEntry, selection: Selection) -> Layout:
        return self.place(entry, selection, self.rule(entry)).layout

    def rule(self, entry: ArrayEntry) -> Any:
        """Return what ``placements`` says of a tensor; None leaves it to the default."""
        if isinstance(self._rules, Mapping):
            return self._rules[self._patterns[entry.keys]] if entry.keys in self._patterns else None
        if callable(self._rules):
            with naming(entry):
                return self._rules(entry.path, self._contents.info(entry))
        return self._rules

    def place(self, entry: ArrayEntry, selection: Selection, rule: Any) -> Place:
        """Apply a tensor's rule."""
        shape, saved = shape_of(selection), entry.layout
        mesh = self._given if self.mesh else saved.mesh if saved else self._everyone
        with naming(entry):
            if isinstance(rule, DistAttr):
                return Place(Layout(shape, rule), None)
            if isinstance(rule, tuple | list) and len(rule) == 2 and _is_mesh(rule[0]):
                mesh, layout = rule[0], layout_of(shape, *rule)
            elif rule is not None or saved is None:
                layout = layout_of(shape, mesh, [] if rule is None else rule)
            else:
                mesh = self._slice_for(saved, mesh) if pytorch.is_device_mesh(mesh) else mesh
                layout = self._carry(entry, saved, as_mesh(mesh), selection)
                if pytorch.is_device_mesh(mesh) and all(map(_is_plain, layout.placements)):
                    layout = cut_by_torch(layout)
        return Place(layout, mesh if pytorch.is_device_mesh(mesh) else None)

    def _slice_for(self, saved: Layout, device_mesh: Any) -> Any:
        """Put what was saved from slices of a DeviceMesh on such slices again."""
        names, dims = set(saved.mesh.dim_names), as_mesh(device_mesh).dim_names
        lacking = (set(dims) if COPIES in names else self._saved_names) - names
        kept = tuple(name for name in dims if name not in lacking)
        return device_mesh[kept] if 0 < len(kept) < len(dims) else device_mesh

    @functools.cached_property
    def _saved_names(self) -> set[str]:
        layouts = {entry.layout for entry in self._contents.arrays}
        return {name for layout in layouts if layout for name in layout.mesh.dim_names}

    def _carry(
        self, entry: ArrayEntry, saved: Layout, mesh: ProcessMesh, selection: Selection
    ) -> Layout:
        if self.mesh is not None:
            self._carried = first = self._carried or entry
            if (other := first.layout) and not _are_alike(other.mesh, saved.mesh):
                raise ValueError(
                    f"it was saved on {saved.mesh}, but {first.path!r} on {other.mesh}; "
                    "tensors from different meshes need a rule in placements"
                )
        if not self._warned and _loses_its_split(saved, mesh):
            self._warned = True
            warn(
                f"{entry.path!r} was split on {saved.mesh}, but placements carry over by dimension "
                f"name, so on {mesh} every rank holds all of it and of the tensors like it; "
                "use the saved names, or give placements"
            )
        return carried_over(saved, mesh, selection)


@contextlib.contextmanager
def naming(entry: Entry) -> Iterator[None]:
    """Say which item a mistake is about."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise type(error)(f"{entry.path!r}: {error}") from None


def check_torch_can_hold(entry: ArrayEntry, layout: Layout) -> None:
    """Refuse a rule that says where an axis is cut, if a DTensor would be cut elsewhere."""
    with naming(entry):
        theirs = cut_by_torch(layout)
        for p in layout.placements:
            if not isinstance(p, Shard) or p == Shard(p.dim, order=p.order):
                continue
            if not same_split(layout, p.dim, theirs, p.dim):
                raise ValueError(
                    f"a DTensor is cut as torch.chunk cuts, but {p!r} gives the ranks other "
                    "parts; use a plain Shard, or leave out like='torch' to get a DistTensor"
                )


def without_foreign_sections(layout: Layout) -> Layout:
    """Drop the sections of a saved layout, unless torch's strided splits are just the same."""
    placements = layout.placements
    axes = {p.dim for p in placements if isinstance(p, Shard) and p.sections}
    with contextlib.suppress(ValueError):  # torch may have no such split at all
        if all(same_split(layout, axis, cut_by_torch(layout), axis) for axis in axes):
            return layout
    plain = [Shard(p.dim, order=p.order) if isinstance(p, Shard) else p for p in placements]
    return layout_of(layout.shape, layout.mesh, plain)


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


def first_matches(
    what: str, patterns: Collection[Any], entries: Sequence[Entry], skipped: Sequence[str] = ()
) -> dict[Keys, str]:
    """Find the first pattern that names each entry. One that names none is an error."""
    finder, first = Finder(entries if patterns else []), dict[Keys, str]()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"a pattern in {what} must be a string, not {pattern!r}")
        if not (found := finder.find(pattern)):
            problem = f"the pattern {pattern!r} in {what} matches nothing"
            raise ValueError(f"{problem}; {_hint(pattern, entries, skipped)}")
        for keys in found:
            first.setdefault(keys, pattern)
    return first


def _is_mesh(thing: Any) -> bool:
    return isinstance(thing, ProcessMesh) or pytorch.is_device_mesh(thing)


def _is_plain(placement: Placement) -> bool:
    """Tell whether a placement leaves it open where an axis is cut, or only tells where it was."""
    if not isinstance(placement, Shard):
        return True
    return placement == Shard(placement.dim, sizes=placement.sizes, order=placement.order)


def _are_alike(one: ProcessMesh, other: ProcessMesh) -> bool:
    """Tell whether two meshes are the same, or one has the other's ranks in slices of it."""
    names, others = ({*mesh.dim_names} - {COPIES} for mesh in (one, other))
    is_sliced = names < others or others < names or COPIES in (*one.dim_names, *other.dim_names)
    return one == other or (is_sliced and sorted(one.process_ids) == sorted(other.process_ids))


def _hint(pattern: str, entries: Sequence[Entry], skipped: Sequence[str]) -> str:
    for text in skipped:
        if text.startswith(f"{pattern.strip('/')!r} "):
            return f"loading skips {text}"
    paths = [entry.path for entry in entries if not isinstance(entry, ContainerEntry)]
    examples = difflib.get_close_matches(pattern, paths[:5000], 3) or paths[:3]
    return f"the file has paths such as {examples}" if paths else "the file has no tensors"


def _loses_its_split(saved: Layout, mesh: ProcessMesh) -> bool:
    """Tell whether a mesh has ranks along new names, and none of the names that split a tensor."""
    pairs = zip(saved.mesh.dim_names, saved.placements, strict=True)
    splitting = {name for name, placement in pairs if isinstance(placement, Shard)}
    wide = {name for name, size in zip(mesh.dim_names, mesh.shape, strict=True) if size > 1}
    has_new = not wide.issubset(saved.mesh.dim_names)
    return bool(splitting) and splitting.isdisjoint(mesh.dim_names) and has_new

"""Deciding where loaded tensors go: mesh and placements."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...layout import pytorch
from ...layout.dist_attr import DistAttr
from ...layout.layout import Layout, layout_of, same_split
from ...layout.mesh import ProcessMesh, as_mesh
from ...layout.placements import Placement, Replicate, Shard, on_axis
from ...plan.reshard_plan import ReshardPlan
from ...runtime.caller import warn
from ...storage.contents import ArrayEntry, Contents, Entry
from ...tensor.dtensors import cut_by_torch
from ..copies import COPIES
from ..moving.block_moves import Selection, everything
from .choosing import first_matches, shape_of
from .metadata import Describer, check_dimensions


class Place(NamedTuple):
    """Where a loaded tensor goes."""

    layout: Layout
    device_mesh: Any
    """The layout's mesh, if the caller gave it as torch's; else None."""


class Split:
    """The rule that ``split`` stands for: the mesh dimensions that split each of the file's."""

    def __init__(self, split: Any, mesh: ProcessMesh) -> None:
        if not isinstance(split, Mapping):
            raise TypeError(
                f"split maps the file's dimensions to the mesh's, as {{'lat': 'y'}}, not {split!r}"
            )
        self._mesh = mesh
        self.dims = {
            name: list(given) if isinstance(given, list | tuple) else [given]
            for name, given in split.items()
            if given is not None
        }
        for name, dims in self.dims.items():
            if not all(dim in mesh.dim_names and dims.count(dim) == 1 for dim in dims):
                raise ValueError(
                    f"split needs one of the mesh's dimensions, {mesh.dim_names}, or a tuple of "
                    f"different ones, but it has {split[name]!r} for {name!r}"
                )

    def placements(self, axes: list[str]) -> list[Placement]:
        """Place a tensor whose axes have these names. Of two with one name, the first is split."""
        shards: dict[str, Shard] = {}
        for name, dims in self.dims.items():
            in_order = dims == sorted(dims, key=self._mesh.dim_names.index)
            for order, dim in enumerate(dims if name in axes else ()):
                if dim in shards:
                    raise ValueError(
                        f"a mesh dimension splits one axis of a tensor, but split gives {dim!r} "
                        f"to both {axes[shards[dim].dim]!r} and {name!r}; leave out one of them"
                    )
                shards[dim] = Shard(axes.index(name), order=None if in_order else order)
        return [shards.get(dim, Replicate()) for dim in self._mesh.dim_names]


class Placer:
    """Applies ``mesh``, ``placements`` and ``split``: finds the layout of each loaded tensor."""

    def __init__(
        self,
        contents: Contents,
        everyone: ProcessMesh,
        mesh: Any,
        placements: Any,
        split: Any = None,
    ) -> None:
        if isinstance(mesh, DistAttr) and placements is None:
            mesh, placements = mesh.mesh, mesh.placements
        self.mesh = None if mesh is None else as_mesh(mesh)
        self._given = mesh
        self._contents, self._everyone, self._rules = contents, everyone, placements
        self._carried: ArrayEntry | None = None
        self._describe, self._warned = Describer(contents), False
        if isinstance(placements, Mapping):
            tensors = [entry for entry in contents.arrays if entry.kind == "tensor"]
            self._patterns = first_matches("placements", placements, tensors)
        if split is not None:
            if self.mesh is None or placements is not None:
                raise TypeError(
                    "split takes a mesh and no placements, as in load(path, mesh, split=...)"
                )
            self._rules = Split(split, self.mesh)
            dims = map(self._describe.dims, contents.arrays)
            check_dimensions("split, which applies after select,", self._rules.dims, dims)

    def __call__(self, entry: ArrayEntry, selection: Selection) -> Layout:
        return self.place(entry, selection, self.rule(entry)).layout

    def rule(self, entry: ArrayEntry) -> Any:
        """Return what ``placements`` says of a tensor; None leaves it to the default."""
        if isinstance(self._rules, Mapping):
            return self._rules[self._patterns[entry.keys]] if entry.keys in self._patterns else None
        if callable(self._rules):
            with naming(entry):
                return self._rules(entry.path, self._describe.loaded_as(entry))
        return self._rules

    def place(self, entry: ArrayEntry, selection: Selection, rule: Any) -> Place:
        """Apply a tensor's rule."""
        shape, saved = shape_of(selection), entry.layout
        mesh = self._given if self.mesh else saved.mesh if saved else self._everyone
        with naming(entry):
            if isinstance(rule, Split):
                axes = zip(self._describe.dims(entry), selection, strict=True)
                rule = rule.placements([name for name, part in axes if isinstance(part, range)])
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


def _loses_its_split(saved: Layout, mesh: ProcessMesh) -> bool:
    """Tell whether a mesh has ranks along new names, and none of the names that split a tensor."""
    pairs = zip(saved.mesh.dim_names, saved.placements, strict=True)
    splitting = {name for name, placement in pairs if isinstance(placement, Shard)}
    wide = {name for name, size in zip(mesh.dim_names, mesh.shape, strict=True) if size > 1}
    has_new = not wide.issubset(saved.mesh.dim_names)
    return bool(splitting) and splitting.isdisjoint(mesh.dim_names) and has_new

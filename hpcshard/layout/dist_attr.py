"""DistAttr: placements written per tensor axis, as Paddle does."""

from collections.abc import Sequence
from typing import Any

from .mesh import ProcessMesh, as_mesh
from .placements import Placement, Replicate, Shard

Spec = str | Sequence[str] | None


class DistAttr:
    """A mesh and, for each tensor axis, the mesh dimensions that split it, outermost first.

    It can stand wherever a mesh and placements are taken. Making one is not collective.

    >>> hs.DistAttr(hs.ProcessMesh([[0, 1], [2, 3]], ["x", "y"]), [None, "x"]).placements
    [Shard(1), Replicate()]
    """

    def __init__(self, mesh: ProcessMesh, sharding_specs: Sequence[Spec]) -> None:
        self._mesh = as_mesh(mesh)
        if not isinstance(sharding_specs, list | tuple):
            raise TypeError(f"sharding_specs needs an entry per tensor axis: {sharding_specs!r}")
        self._specs = tuple(tuple(s) if isinstance(s, list) else s for s in sharding_specs)
        self._placements = _to_placements(self._mesh, self._specs)

    @property
    def mesh(self) -> ProcessMesh:
        """The mesh."""
        return self._mesh

    process_mesh = mesh

    @property
    def sharding_specs(self) -> list[Spec]:
        """The entry of each tensor axis."""
        return list(self._specs)

    @property
    def dims_mapping(self) -> list[int]:
        """For each tensor axis, the position of the mesh dimension that splits it, or -1."""
        splitters = [_names_in(spec) for spec in self._specs]
        if any(len(names) > 1 for names in splitters):
            raise ValueError(
                f"dims_mapping has one mesh dimension for each axis, but {self.sharding_specs} "
                "splits an axis over several; use sharding_specs"
            )
        return [self._mesh.dim_names.index(names[0]) if names else -1 for names in splitters]

    @property
    def placements(self) -> list[Placement]:
        """The same, as one placement for each mesh dimension."""
        return list(self._placements)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DistAttr) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        text = f"DistAttr({self._mesh!r}, {self.sharding_specs})"
        says_all = self._placements == _to_placements(self._mesh, self._specs)
        return text if says_all else f"<{text} as {self.placements}>"

    def _key(self) -> tuple[Any, ...]:
        return self._mesh, tuple(self._mesh.dim_names), self._placements


def dist_attr_of(
    mesh: ProcessMesh, placements: Sequence[Placement], splitters: Sequence[Sequence[int]]
) -> DistAttr:
    """Describe a tensor. What specs cannot say, such as Partial, stays in the placements."""
    specs = [tuple(mesh.dim_names[dim] for dim in dims) for dims in splitters]
    attr = DistAttr(mesh, [names[0] if len(names) == 1 else names or None for names in specs])
    attr._placements = tuple(placements)
    return attr


def _names_in(spec: Any) -> tuple[Any, ...]:
    return () if spec is None else spec if isinstance(spec, tuple) else (spec,)


def _to_placements(mesh: ProcessMesh, specs: Sequence[Any]) -> tuple[Placement, ...]:
    names = mesh.dim_names
    placements: list[Placement] = [Replicate()] * mesh.ndim
    for axis, spec in enumerate(specs):
        splitters = _names_in(spec)
        for name in splitters:
            if not isinstance(name, str) or name not in names:
                raise ValueError(f"a spec is None or names from {names}, not {name!r}")
        dims = [names.index(name) for name in splitters]
        for order, dim in enumerate(dims):
            if placements[dim] != Replicate():
                raise ValueError(f"mesh dimension {names[dim]!r} is used twice in {list(specs)}")
            placements[dim] = Shard(axis, order=None if dims == sorted(dims) else order)
    return tuple(placements)

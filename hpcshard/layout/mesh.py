"""Process meshes: ranks on a grid whose dimensions have names."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from ..runtime.agreement import agree, raise_on_all_ranks
from ..runtime.cartesian import cartesian_comm
from ..runtime.group import group_among
from ..runtime.job import current_job
from ..runtime.process.library import is_communicator
from . import pytorch
from .dims_create import squarest
from .values import as_int

if TYPE_CHECKING:
    from mpi4py.MPI import Cartcomm, Intracomm

MOST_RANKS = 1 << 24

_current: ProcessMesh | None = None
_of_torch: weakref.WeakKeyDictionary[Any, ProcessMesh] = weakref.WeakKeyDictionary()


class ProcessMesh:
    """An immutable grid of ranks. Building and slicing one is not collective, and needs no MPI.

    Two meshes are equal if their shapes and ranks are; names do not count. Paddle's keyword
    for ``ids`` is ``mesh``.

    >>> mesh = hs.ProcessMesh([[2, 4, 5], [0, 1, 3]], ["x", "y"])
    >>> mesh.shape, mesh[1].process_ids, mesh[:, 0].dim_names
    ([2, 3], [0, 1, 3], ['x'])
    """

    def __init__(
        self,
        ids: ArrayLike | None = None,
        dim_names: Sequence[str] | None = None,
        *,
        mesh: ArrayLike | None = None,
    ) -> None:
        if ids is not None and mesh is not None:
            raise TypeError("ids and mesh are two names for the ranks of a mesh; give one of them")
        self._ids = _check_ids(ids if mesh is None else mesh)
        self._names = _check_names(dim_names, self._ids.ndim)
        self._key = self._ids.shape, xxhash.xxh3_128_digest(self._ids.tobytes())
        self._hash = hash(self._key)
        self._through_me: dict[tuple[str, ...], ProcessMesh] = {}

    @classmethod
    def from_comm(cls, comm: Intracomm, dim_names: Sequence[str] | None = None) -> ProcessMesh:
        """Return a cartesian communicator's grid as a mesh, or any other's ranks as a line.

        Not collective. The mesh has the job's rank numbers, in the communicator's order.

        >>> from mpi4py import MPI
        >>> mesh = hs.ProcessMesh.from_comm(MPI.COMM_WORLD, ["x"])
        >>> assert mesh.process_ids == list(range(hs.get_world_size()))
        """
        if not is_communicator(comm):
            raise TypeError(
                f"from_comm needs an mpi4py intracommunicator that this rank is in, not {comm!r}; "
                "Split and Create_cart give COMM_NULL to the ranks that they leave out"
            )
        job = current_job()
        grid = job.mpi.Cartcomm(comm).dims if comm.topology == job.mpi.CART else []
        return cls(np.reshape(job.ranks_of(comm), grid or [-1]), dim_names)

    @property
    def shape(self) -> list[int]:
        """The size of each dimension."""
        return list(self._ids.shape)

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return self._ids.ndim

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._ids.size

    @property
    def dim_names(self) -> list[str]:
        """The name of each dimension."""
        return list(self._names)

    @property
    def process_ids(self) -> list[int]:
        """The ranks, in row-major order."""
        ids: list[int] = self._ids.ravel().tolist()
        return ids

    @property
    def mesh(self) -> NDArray[np.int64]:
        """The ranks, as a read-only array of the mesh's shape."""
        return self._ids

    @property
    def comm(self) -> Cartcomm | None:
        """A cartesian communicator with the ranks in mesh order; None outside the mesh.

        Its first use is collective over the mesh's ranks. Equal meshes share one communicator.

        >>> hs.create_mesh({"x": -1}).comm.bcast(f"from rank {hs.get_rank()}")
        'from rank 0'
        """
        return cartesian_comm(self.shape, self.process_ids, label_ids(self))

    def get_dim_size(self, dim: str | int | None) -> int:
        """Return the size of a dimension, given by name or position; 1 for None.

        Not collective.

        >>> mesh = hs.ProcessMesh([[0, 1, 2], [3, 4, 5]], ["x", "y"])
        >>> mesh.get_dim_size("y"), mesh.get_dim_size(0)
        (3, 2)
        """
        return 1 if dim is None else int(self._ids.shape[self._position(dim)])

    def coordinate(self, rank: int | None = None) -> tuple[int, ...] | None:
        """Return where a rank (by default this one) is on the mesh, or None if it is not.

        Not collective.

        >>> mesh = hs.ProcessMesh([[0, 1, 2], [3, 4, 5]], ["x", "y"])
        >>> mesh.coordinate(5), mesh.coordinate(6)
        ((1, 2), None)
        """
        rank = current_job().rank if rank is None else as_int(rank, "rank")
        found = np.argwhere(self._ids == rank)
        return tuple(found[0].tolist()) if len(found) else None

    def get_rank_by_dim_and_process_id(self, dim: str | int | None, rank: int) -> int:
        """Return a rank's coordinate along a dimension: 0 for None, -1 outside the mesh.

        Not collective.

        >>> mesh = hs.ProcessMesh([[0, 1, 2], [3, 4, 5]], ["x", "y"])
        >>> mesh.get_rank_by_dim_and_process_id("y", 4)
        1
        """
        position = None if dim is None else self._position(dim)
        coordinate = self.coordinate(rank)
        if coordinate is None:
            return -1
        return 0 if position is None else coordinate[position]

    def get_mesh_with_dim(self, dim: str | int, index: int | None = None) -> ProcessMesh:
        """Move a dimension to the front; with ``index``, take that slice of it.

        Not collective.

        >>> mesh = hs.ProcessMesh([[0, 1, 2], [3, 4, 5]], ["x", "y"])
        >>> mesh.get_mesh_with_dim("y").shape, mesh.get_mesh_with_dim("y", 2).process_ids
        ([3, 2], [2, 5])
        """
        first = self._position(dim)
        order = [first, *(k for k in range(self.ndim) if k != first)]
        moved = ProcessMesh(self._ids.transpose(order), [self._names[k] for k in order])
        if index is None:
            return moved
        return moved[index] if self.ndim > 1 else ProcessMesh(moved[index].mesh, self._names)

    def get_submesh_with_dim(self, dim: str) -> ProcessMesh:
        """Return the line along a dimension that passes through this rank, as ``mesh[dim]``.

        Not collective.

        >>> line = hs.create_mesh({"dp": -1, "mp": 1}).get_submesh_with_dim("mp")
        >>> assert line.process_ids == [hs.get_rank()]
        """
        return self[self._names[self._position(dim)]]

    def get_group(self, dim_name: str | int | None = None) -> RankGroup:
        """Return this rank's group along a dimension, as Paddle does. Not collective.

        Unlike ``mesh[dim_name]``, it has its ranks in ascending order. A mesh of one dimension
        needs no ``dim_name``.

        >>> group = hs.create_mesh({"dp": -1, "mp": 1}).get_group("mp")
        >>> group.ranks == [hs.get_rank()], group.nranks, group.rank
        (True, 1, 0)
        """
        if dim_name is None and self.ndim > 1:
            raise ValueError(f"get_group needs one of the dimensions {self.dim_names}")
        name = self._names[self._position(0 if dim_name is None else dim_name)]
        return RankGroup(np.sort((self if self.ndim == 1 else self[name]).mesh), [name])

    def __getitem__(self, key: Any) -> ProcessMesh:
        """Slice by position, or take the named dimensions through this rank."""
        parts = key if isinstance(key, tuple) else (key,)
        if parts and all(isinstance(part, str) for part in parts):
            if parts not in self._through_me:
                self._through_me[parts] = self._through(parts, current_job().rank)
            return self._through_me[parts]
        if len(parts) > self.ndim:
            raise IndexError(f"{len(parts)} indices are too many for a mesh of shape {self.shape}")
        index = [p if isinstance(p, slice) else as_int(p, "a mesh index") for p in parts]
        dropped = [k for k, part in enumerate(index) if not isinstance(part, slice)]
        names = [name for k, name in enumerate(self._names) if k not in dropped]
        return ProcessMesh(np.atleast_1d(self._ids[tuple(index)]), names or None)

    def __iter__(self) -> Iterator[ProcessMesh]:
        return (self[k] for k in range(len(self._ids)))

    def __contains__(self, rank: object) -> bool:
        return isinstance(rank, int | np.integer) and bool((self._ids == rank).any())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProcessMesh) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessMesh, (self._ids, self._names)

    def __repr__(self) -> str:
        if self.size > 64:
            return f"<ProcessMesh {self}>"
        return f"ProcessMesh({self._ids.tolist()}, {self.dim_names})"

    def __str__(self) -> str:
        dims = ", ".join(f"{n}={size}" for n, size in zip(self._names, self.shape, strict=True))
        return f"({dims}) of {self._listing}"

    @functools.cached_property
    def _listing(self) -> str:
        ids = self._ids.ravel()
        if len(ids) == 1:
            return f"rank {ids[0]}"
        if (np.diff(ids) == 1).all():
            return f"ranks {ids[0]}-{ids[-1]}"
        more = f", ... #{self._key[1].hex()[:12]}" if len(ids) > 16 else ""
        return f"ranks [{', '.join(map(str, ids[:16].tolist()))}{more}]"

    def _position(self, dim: str | int) -> int:
        if isinstance(dim, str):
            if dim not in self._names:
                raise ValueError(f"the mesh has no dimension {dim!r}, only {self.dim_names}")
            return self._names.index(dim)
        position = as_int(dim, "a mesh dimension that is not a name")
        if not -self.ndim <= position < self.ndim:
            raise ValueError(f"a mesh of shape {self.shape} has no dimension {position}")
        return position % self.ndim

    def _through(self, names: tuple[str, ...], rank: int) -> ProcessMesh:
        kept = [self._position(name) for name in _check_names(names, len(names))]
        coordinate = self.coordinate(rank)
        if coordinate is None:
            raise ValueError(f"rank {rank} is not in the mesh {self}, so it has no {names} group")
        others = [k for k in range(self.ndim) if k not in kept]
        ids = self._ids.transpose(others + kept)[tuple(coordinate[k] for k in others)]
        return ProcessMesh(ids, names)


class RankGroup(ProcessMesh):
    """A line of ranks, with the attributes of Paddle's groups. None of them is collective."""

    ranks = ProcessMesh.process_ids
    nranks = ProcessMesh.size

    @property
    def rank(self) -> int:
        """This rank's place in the group, or -1."""
        return self.get_rank_by_dim_and_process_id(0, current_job().rank)

    @property
    def world_size(self) -> int:
        """The number of ranks, or -1 outside the group."""
        return self.size if self.is_member() else -1

    def is_member(self) -> bool:
        """Tell whether this rank is in the group."""
        return self.rank >= 0


def label_ids(mesh: ProcessMesh) -> str:
    """Describe exactly what ``==`` compares."""
    return f"{mesh.shape} of {mesh._listing}"


def create_mesh(dims: Mapping[str, int] | Iterable[tuple[str, int]]) -> ProcessMesh:
    """Lay ranks 0, 1, ... on a grid in row-major order, and make it the current mesh.

    Collective over all ranks. Sizes of -1 take the ranks that the others leave; several are made
    as equal as can be, the largest first.

    >>> mesh = hs.create_mesh({"dp": -1, "mp": 1})
    >>> assert mesh.shape == [hs.get_world_size(), 1] and hs.get_mesh() is mesh
    """
    job = current_job()
    everyone = group_among(np.arange(job.size))
    try:
        mesh = row_major_mesh(dims, job.size)
    except (TypeError, ValueError) as error:
        everyone.run("create_mesh", raise_on_all_ranks(everyone, "create_mesh", error))
    everyone.run("create_mesh", agree(everyone, {"operation": "create_mesh", "mesh": str(mesh)}))
    set_mesh(mesh)
    return mesh


def row_major_mesh(dims: Mapping[str, int] | Iterable[tuple[str, int]], ranks: int) -> ProcessMesh:
    """Build the mesh of `create_mesh` for a job of so many ranks."""
    try:
        pairs = [(n, size) for n, size in (dims.items() if isinstance(dims, Mapping) else dims)]
    except (TypeError, ValueError):
        raise TypeError(
            f"a mesh is given as (name, size) pairs or a dict, such as {{'dp': 2}}, not {dims!r}"
        ) from None
    shape = [as_int(size, f"the size of mesh dimension {name!r}") for name, size in pairs]
    if not shape or any(size < 1 and size != -1 for size in shape):
        raise ValueError(f"mesh sizes must be positive or -1, but they are {shape}")
    known = abs(math.prod(shape))
    if (count := ranks if -1 in shape else known) > MOST_RANKS:
        raise ValueError(f"a mesh has at most {MOST_RANKS} ranks, but {shape} would have {count}")
    if -1 in shape:
        if ranks < 1 or ranks % known:
            raise ValueError(f"{ranks} ranks do not fill a mesh of shape {shape}")
        chosen = iter(squarest(ranks // known, shape.count(-1)))
        shape = [next(chosen) if size == -1 else size for size in shape]
    return ProcessMesh(np.arange(math.prod(shape)).reshape(shape), [name for name, _ in pairs])


def get_mesh() -> ProcessMesh | None:
    """Return the mesh last given to `create_mesh` or `set_mesh`, or None.

    Not collective.

    >>> _ = hs.create_mesh({"x": -1})
    >>> hs.get_mesh().dim_names
    ['x']
    """
    return _current


def set_mesh(mesh: ProcessMesh | None) -> None:
    """Make ``mesh`` the one that `get_mesh` returns on this rank.

    Not collective.

    >>> hs.set_mesh(hs.ProcessMesh([0, 1], ["x"]))
    >>> hs.get_mesh()
    ProcessMesh([0, 1], ['x'])
    """
    global _current
    _current = None if mesh is None else as_mesh(mesh)


def as_mesh(mesh: object) -> ProcessMesh:
    """Refuse anything but a mesh, which may be torch's."""
    if isinstance(mesh, ProcessMesh):
        return mesh
    if not pytorch.is_device_mesh(mesh):
        raise TypeError(f"mesh must be a ProcessMesh, not {mesh!r}")
    pytorch.check_ranks()
    if mesh not in _of_torch:
        _of_torch[mesh] = ProcessMesh(*pytorch.grid_of(mesh))
    return _of_torch[mesh]


def _check_ids(ids: ArrayLike | None) -> NDArray[np.int64]:
    try:
        array = np.array(ids)
    except ValueError:
        raise ValueError(f"the rows of a mesh must have equal lengths: {ids!r}") from None
    if array.size == 0 or array.ndim == 0:
        raise ValueError(f"a mesh needs a list of at least one rank, not {ids!r}")
    if array.dtype.kind not in "iu":
        raise TypeError(f"the ranks of a mesh must be integers, not {array.dtype}")
    ordered = np.sort(array, axis=None)
    if ordered[0] < 0 or ordered[-1] >= MOST_RANKS:
        wrong = ordered[0] if ordered[0] < 0 else ordered[-1]
        raise ValueError(f"ranks go from 0 to {MOST_RANKS - 1}, but the mesh has rank {wrong}")
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    if len(repeated):
        raise ValueError(f"a rank can be on a mesh only once, but rank {repeated[0]} is repeated")
    checked = np.ascontiguousarray(array, np.int64)
    checked.flags.writeable = False
    return checked


def _check_names(names: Sequence[str] | None, ndim: int) -> tuple[str, ...]:
    if names is None:
        return tuple(f"d{k}" for k in range(ndim))
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"dim_names must be a list of strings, not {names!r}")
    if len(names) != ndim or len(set(names)) != ndim:
        raise ValueError(f"a mesh of {ndim} dimensions needs {ndim} different names, not {names}")
    return tuple(names)

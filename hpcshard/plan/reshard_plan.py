"""ReshardPlan: a recipe for moving a tensor, and what it will cost."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..layout.dtypes import NAMES, DType, as_dtype
from ..layout.layout import Ints, Layout, check_dtype, grid_of, pending_op
from ..layout.mesh import MOST_RANKS
from ..layout.placements import Partial, Replicate
from ..layout.records import Record, layout_from, layout_record
from ..layout.values import as_int
from .description import describe
from .patterns import route_with_patterns
from .routes import route_between
from .stages import DEFAULT_BUDGET, AllReduce, Route

_MOST_PIECES = 1 << 20


class ReshardPlan:
    """How to move tensors of one dtype from layout ``src`` to layout ``dst``.

    Make one with `plan_reshard`, run it with `reshard`, and print it to see who sends what. It is
    an immutable value that can be saved in a checkpoint. Its methods are not collective, and need
    no MPI.

    >>> mesh = hs.ProcessMesh([0, 1])
    >>> rows, columns = (hs.Layout((4, 4), mesh, [hs.Shard(axis)]) for axis in (0, 1))
    >>> plan = hs.plan_reshard(rows, columns, "float32")
    >>> plan.dst == columns, plan.bytes_sent(0)
    (True, 16)
    """

    def __init__(
        self,
        src: Layout,
        dst: Layout,
        dtype: DTypeLike,
        *,
        max_buffer_bytes: int | None = None,
        ranks_per_node: int | None = None,
    ) -> None:
        for layout in (src, dst):
            if not isinstance(layout, Layout):
                raise TypeError(f"a plan goes from a Layout to a Layout, not {layout!r}")
        if src.shape != dst.shape:
            raise ValueError(f"resharding keeps the shape, but {src.shape} is not {dst.shape}")
        self._src, self._dst, self._dtype = src, dst, as_dtype(dtype)
        check_dtype(src, self._dtype)
        check_dtype(dst, self._dtype)
        self._budget = as_budget(max_buffer_bytes)
        self._has_default_budget = max_buffer_bytes is None
        largest = max(
            math.prod(int(np.diff(edges).sum(axis=0).max()) for _, edges in grid_of(x))
            for x in (src, dst)
        )
        if largest // max(self._budget // 8 // self._dtype.itemsize, 1) > _MOST_PIECES:
            raise ValueError(
                f"max_buffer_bytes={self._budget} would cut a shard of {largest} elements into "
                f"over {_MOST_PIECES} pieces; it counts bytes, and the default is {DEFAULT_BUDGET}"
            )
        if ranks_per_node is not None:
            ranks_per_node = as_int(ranks_per_node, "ranks_per_node", least=1)
        self._ranks_per_node = ranks_per_node
        self._key = src, dst, self._dtype, self._budget, ranks_per_node
        self._hash = hash(self._key)

    @property
    def src(self) -> Layout:
        """The layout before."""
        return self._src

    @property
    def dst(self) -> Layout:
        """The layout after."""
        return self._dst

    @property
    def dtype(self) -> DType:
        """The dtype of the tensors that it moves."""
        return self._dtype

    @property
    def max_buffer_bytes(self) -> int:
        """The most memory that a rank uses beyond input and output; see `plan_reshard` for GPUs."""
        return self._budget

    @property
    def ranks_per_node(self) -> int | None:
        """How many consecutive ranks share a node; None means as in the job that runs it."""
        return self._ranks_per_node

    def bytes_received(self, rank: int) -> int:
        """Count the bytes that a rank gets from other ranks.

        Not collective.

        >>> first, second = (hs.Layout((4,), hs.ProcessMesh([rank]), []) for rank in (0, 1))
        >>> plan = hs.plan_reshard(first, second, "float32")
        >>> plan.bytes_received(0), plan.bytes_received(1)
        (0, 16)
        """
        return sum(
            math.prod(box.target.shape) * stage.dtype.itemsize
            for stage in self._route.stages
            for box in stage.transfers(as_int(rank, "rank", least=0))[1]
            for term in box.terms
            if isinstance(term, int)
        )

    def bytes_sent(self, rank: int) -> int:
        """Count the bytes that a rank gives to other ranks.

        Not collective.

        >>> first, second = (hs.Layout((4,), hs.ProcessMesh([rank]), []) for rank in (0, 1))
        >>> plan = hs.plan_reshard(first, second, "float32")
        >>> plan.bytes_sent(0), plan.bytes_sent(1)
        (16, 0)
        """
        return bytes_by_receiver(self, as_int(rank, "rank", least=0)).total()

    def reverse(self) -> ReshardPlan:
        """Return the plan that leads back.

        Not collective.

        >>> first, second = (hs.Layout((4,), hs.ProcessMesh([rank]), []) for rank in (0, 1))
        >>> plan = hs.plan_reshard(first, second, "float32")
        >>> plan.reverse().dst == first
        True
        """
        return self._between(self._dst, self._src)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, ReshardPlan) and self._key == other._key)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return plan_from, (plan_record(self),)

    def __repr__(self) -> str:
        return f"<ReshardPlan of {NAMES[self._dtype]} from {self._src} to {self._dst}>"

    def __str__(self) -> str:
        return describe(self)

    def _between(self, src: Layout, dst: Layout) -> ReshardPlan:
        return ReshardPlan(
            src,
            dst,
            self._dtype,
            max_buffer_bytes=given_budget(self),
            ranks_per_node=self._ranks_per_node,
        )

    @functools.cached_property
    def _route(self) -> Route:
        return route_of(self, None)


def plan_reshard(
    src_layout: Layout,
    dst_layout: Layout,
    dtype: DTypeLike,
    *,
    max_buffer_bytes: int | None = None,
    ranks_per_node: int | None = None,
) -> ReshardPlan:
    """Plan a reshard, to run many times, to save, or to look at. Not collective; it needs no MPI.

    Args:
        max_buffer_bytes: The most memory a rank may use beyond input and output. By default 64 MiB,
            and 256 MiB where the plan runs on GPUs.
        ranks_per_node: Plan as if so many consecutive ranks shared a node. By default a plan runs
            with the nodes that the job really has, and reports costs as for one node.

    >>> mesh = hs.create_mesh({"x": -1})
    >>> x = hs.shard_tensor(np.arange(4), mesh, [hs.Shard(0)])
    >>> plan = hs.plan_reshard(x.layout, hs.Layout(x.shape, mesh, [hs.Replicate()]), x.dtype)
    >>> hs.reshard(x, plan).local
    array([0, 1, 2, 3])
    """
    return ReshardPlan(
        src_layout,
        dst_layout,
        dtype,
        max_buffer_bytes=max_buffer_bytes,
        ranks_per_node=ranks_per_node,
    )


def as_budget(max_buffer_bytes: int | None) -> int:
    """Check ``max_buffer_bytes``, and fill in its default."""
    if max_buffer_bytes is None:
        return DEFAULT_BUDGET
    return as_int(max_buffer_bytes, "max_buffer_bytes", least=1)


def given_budget(plan: ReshardPlan) -> int | None:
    """Return ``max_buffer_bytes`` as it was given. Only the default grows on a GPU."""
    return None if plan._has_default_budget else plan.max_buffer_bytes


def route_of(plan: ReshardPlan, nodes: Ints | None) -> Route:
    """Return a plan's route in a job with these nodes, unless the plan has its own."""
    meshes = plan.src.mesh.mesh, plan.dst.mesh.mesh
    if plan.ranks_per_node is not None:
        nodes = np.arange(max(mesh.max() for mesh in meshes) + 1) // min(
            plan.ranks_per_node, MOST_RANKS
        )
    if nodes is not None and all(
        (nodes[mesh] == nodes[meshes[0].flat[0]]).all() for mesh in meshes
    ):
        nodes = None
    route = route_between(plan.src, plan.dst, plan.dtype, plan.max_buffer_bytes, nodes)
    other = functools.partial(route_with_patterns, plan.src, plan.dst, plan.dtype, nodes, route)
    return dataclasses.replace(
        route,
        with_patterns=functools.cache(other),
        mesh=plan.src.mesh if plan.src.mesh == plan.dst.mesh else None,
        all_reduce=_as_all_reduce(plan, nodes),
    )


def _as_all_reduce(plan: ReshardPlan, nodes: Ints | None) -> AllReduce | None:
    """Recognise an all-reduce whose budget has room to join it with others."""
    src, dst, mesh = plan.src, plan.dst, plan.src.mesh
    all_terms = all(isinstance(p, Partial) for p in src.placements)
    all_values = dst.mesh == mesh and all(isinstance(p, Replicate) for p in dst.placements)
    if not (all_terms and all_values) or plan.max_buffer_bytes < DEFAULT_BUDGET:
        return None

    def of_length(length: int) -> Route:
        flat = (Layout((length,), mesh, side.placements) for side in (src, dst))
        return route_of(plan._between(*flat), nodes)

    kind = mesh, pending_op(src), plan.dtype, plan.ranks_per_node
    return AllReduce(kind, mesh, src.shape, plan.dtype, of_length)


def bytes_by_receiver(plan: ReshardPlan, rank: int) -> Counter[int]:
    """Count the bytes that a rank sends to each other rank."""
    sent: Counter[int] = Counter()
    for stage in plan._route.stages:
        for box in stage.transfers(rank)[0]:
            sent[box.peer] += math.prod(box.source.shape) * stage.dtype.itemsize
    return sent


def plan_record(plan: ReshardPlan) -> Record:
    """Describe a plan's recipe as plain JSON values."""
    return {
        "src": layout_record(plan.src),
        "dst": layout_record(plan.dst),
        "dtype": NAMES[plan.dtype],
        "max_buffer_bytes": plan.max_buffer_bytes,
        "default_budget": given_budget(plan) is None,
        "ranks_per_node": plan.ranks_per_node,
    }


def plan_from(record: Record) -> ReshardPlan:
    """Rebuild a plan from its record."""
    return ReshardPlan(
        layout_from(record["src"]),
        layout_from(record["dst"]),
        record["dtype"],
        max_buffer_bytes=None if record.get("default_budget") else record["max_buffer_bytes"],
        ranks_per_node=record["ranks_per_node"],
    )

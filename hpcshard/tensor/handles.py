"""The ranks of a reshard, some of which may hold only handles and have to be told the rest."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..device.base import Worker
from ..device.selection import device_named, workers_of_a_task
from ..device.torch_memory import writing
from ..engine.operation import Callers, Operation
from ..layout import pytorch
from ..layout.dist_attr import DistAttr
from ..layout.dtypes import DTYPES, NAMES, DType
from ..layout.layout import Ints, Layout, as_target
from ..layout.mesh import ProcessMesh
from ..layout.placements import format_placements, parse_placements
from ..layout.values import as_int
from ..plan.reshard_plan import ReshardPlan
from ..runtime.agreement import ask, raise_on_all_ranks
from ..runtime.group import Group, group_among
from ..runtime.tasks import Steps, Task
from .dist_tensor import DistTensor, UnknownTensorError, handle, home_of, is_known, learn

ALONE = object()
"""The key of the one tensor of a call that moves no others."""

_DEEPEST = 4  # of the containers in which a mistaken argument may have its meshes


class ReshardCallers(Callers):
    """Those of all meshes in some moves, each of which is ``(tensor, mesh, placements)``."""

    def __init__(self, moves: Mapping[Any, Any], tag: Any = 0) -> None:
        self._moves, self._tag, self._always_checked = moves, tag, False

    @property
    def group(self) -> Group:
        try:
            user_tag = as_tag(self._tag)
        except (TypeError, ValueError) as error:  # the others cannot be found without it
            raise ValueError from error
        return group_among(ranks_of_all(self._moves), user_tag)

    def recover(
        self, name: str, error: Exception, async_op: bool, build: Callable[[], Operation]
    ) -> Any:
        """Learn what is unknown of a tensor, or else refuse."""
        moves = self._moves
        if any(x is None and not isinstance(to, ReshardPlan) for x, to, _ in moves.values()):
            raise error  # this rank cannot know who else takes part
        if not isinstance(error, UnknownTensorError):
            return self.refuse(name, error, async_op)
        if (group := self.group).included:
            tensors = {label(key): x for key, (x, *_) in moves.items() if isinstance(x, DistTensor)}
            steps = _learn_and_run(name, group, tensors, build, workers_of_a_task())
            return group.call(name, steps, async_op)
        handles = {key: _bystanders_result(*move) for key, move in moves.items()}
        result = handles.get(ALONE, handles)
        return Task(result) if async_op else result


def as_tag(tag: Any) -> int:
    """Check the ``tag`` of a reshard."""
    return as_int(tag, "tag", least=0)


def label(key: Any) -> str:
    """Name a tensor of a call, in the same way on all ranks."""
    return "" if key is ALONE else repr(key)


def offer_of(sources: Mapping[str, tuple[Layout, DType]]) -> str:
    """Describe source tensors for ranks that hold only handles."""
    return json.dumps(
        {
            name: [layout.shape, format_placements(layout.placements), NAMES[dtype]]
            for name, (layout, dtype) in sources.items()
        }
    )


def ranks_of_all(arguments: Any) -> Ints:
    """List the ranks of all the meshes that some arguments name, whether or not they are valid."""
    grids = [mesh.mesh.ravel() for mesh in set(_meshes_in(arguments, _DEEPEST))]
    return np.unique(np.concatenate([np.empty(0, np.int64), *grids]))


def _meshes_in(thing: Any, depth: int) -> Iterator[ProcessMesh]:
    if isinstance(thing, ReshardPlan):
        yield from (thing.src.mesh, thing.dst.mesh)
    elif isinstance(thing, ProcessMesh):
        yield thing
    elif isinstance(thing, DistTensor | DistAttr | Layout):
        yield thing.mesh
    elif pytorch.is_device_mesh(thing) or pytorch.is_dtensor(thing):
        yield ProcessMesh(*pytorch.grid_of(thing))
    elif depth and isinstance(thing, Mapping | list | tuple):
        for part in thing.values() if isinstance(thing, Mapping) else thing:
            yield from _meshes_in(part, depth - 1)


def _learn_and_run(
    name: str,
    group: Group,
    tensors: Mapping[str, DistTensor],
    build: Callable[[], Operation],
    worker_for: Callable[[Sequence[Any]], Worker],
) -> Steps[Any]:
    """Fill in handles from the ranks that know their tensors, then do the call."""
    mine = offer_of({key: (x.layout, x.dtype) for key, x in tensors.items() if is_known(x)})
    offers = yield from ask(group, name, mine)
    try:
        for offer in offers:
            for key, (shape, placements, dtype) in json.loads(offer).items():
                if key in tensors and not is_known(x := tensors[key]):
                    learn(x, Layout(shape, x.mesh, parse_placements(placements)), DTYPES[dtype])
        operation = build()
    except Exception as error:
        yield from raise_on_all_ranks(group, name, error)
    call, arrays = operation.call, operation.arrays
    assert call is not None
    worker = worker_for(arrays)
    worker.follow_current_stream()
    with writing([arrays[k] for k in operation.written], name):
        return (yield from call.steps(arrays, operation.result, worker, True))


def _bystanders_result(x: DistTensor | None, target: Any, placements: Any) -> DistTensor:
    target = target.dst if isinstance(target, ReshardPlan) else target
    if isinstance(target, Layout):
        target, placements = target.mesh, target.placements
    return handle(*as_target(target, placements), device_named(None) if x is None else home_of(x))

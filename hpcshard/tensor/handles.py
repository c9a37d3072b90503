"""Running a reshard, or going on from a preparation that failed."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

from ..device.selection import device_named, worker_for
from ..execute.call import refuse
from ..layout.dtypes import DTYPES
from ..layout.layout import Layout, Placements, as_target
from ..layout.mesh import ProcessMesh
from ..layout.placements import parse_placements
from ..plan.reshard_plan import ReshardPlan
from ..runtime.agreement import ask, object_to
from ..runtime.channel import Channel, channel_among
from ..runtime.tasks import Steps, Task
from .dist_tensor import DistTensor, UnknownTensorError, handle, is_known
from .preparation import ALONE, Ready, label, offer_of, prepare, ranks_of_all


def move(
    operation: str, x: DistTensor, mesh: ProcessMesh, placements: Placements | None
) -> DistTensor:
    """Reshard on behalf of another operation, whose name errors then carry."""
    again = functools.partial(prepare, operation, x, mesh, placements)
    moved: DistTensor = launch(operation, {ALONE: (x, mesh, placements)}, again)
    return moved


def launch(
    operation: str, moves: Mapping[Any, Any], ready: Callable[[], Ready], async_op: bool = False
) -> Any:
    """Prepare and run a call that moves each ``(tensor, mesh, placements)`` of ``moves``."""
    try:
        call, arrays, result = ready()
    except Exception as error:
        return recover(operation, moves, ready, error, async_op)
    if call is None:
        return Task(result) if async_op else result
    return call.run(arrays, result, async_op)


def recover(
    operation: str,
    moves: Mapping[Any, Any],
    ready: Callable[[], Ready],
    error: Exception,
    async_op: bool,
) -> Any:
    """Go on from a failed preparation: learn what is unknown, or fail on all ranks."""
    if any(x is None and not isinstance(target, ReshardPlan) for x, target, _ in moves.values()):
        raise error  # this rank cannot know who else takes part
    ranks = ranks_of_all([part for triple in moves.values() for part in triple[:2]])
    if isinstance(error, UnknownTensorError):
        channel = channel_among(ranks)
        if channel.included:
            tensors = {
                label(name): x for name, (x, _, _) in moves.items() if isinstance(x, DistTensor)
            }
            return channel.call(operation, _learn(operation, channel, tensors, ready), async_op)
        handles = {name: _handle(*triple) for name, triple in moves.items()}
        result = handles.get(ALONE, handles)
        return Task(result) if async_op else result
    return refuse(operation, ranks, error, async_op)


def _learn(
    operation: str, channel: Channel, tensors: Mapping[str, DistTensor], ready: Callable[[], Ready]
) -> Steps[Any]:
    """Fill in handles from the ranks that know their tensors, then do the call."""
    mine = offer_of({name: (x.layout, x.dtype) for name, x in tensors.items() if is_known(x)})
    offers = yield from ask(channel, operation, mine)
    try:
        for offer in offers:
            for name, (shape, placements, dtype) in json.loads(offer).items():
                if name in tensors and not is_known(x := tensors[name]):
                    x._layout = Layout(shape, x.mesh, parse_placements(placements))
                    x._dtype = DTYPES[dtype]
        call, arrays, result = ready()
    except Exception as error:
        yield from object_to(channel, operation, error)
    assert call is not None
    return (yield from call.steps(arrays, result, worker_for(arrays), async_op=True))


def _handle(x: DistTensor | None, target: Any, placements: Any) -> DistTensor:
    """Make the result of a rank that takes no part."""
    target = target.dst if isinstance(target, ReshardPlan) else target
    if isinstance(target, Layout):
        target, placements = target.mesh, target.placements
    return handle(*as_target(target, placements), device_named(None) if x is None else x._device)

"""`reshard_many` into ``out``, among ranks that first tell each other what they hold."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..device.arrays import as_array, overlapping_pairs, same_view
from ..device.base import Array, Worker
from ..engine.call import Call
from ..engine.operation import Operation
from ..engine.request import Request
from ..layout.dtypes import DTYPES, NAMES, DType, accumulator
from ..layout.layout import Layout, pending_op
from ..layout.mesh import ProcessMesh
from ..layout.records import layout_from, layout_record
from ..layout.values import Shape, listed
from ..plan.reshard_plan import ReshardPlan, as_budget
from ..runtime.agreement import agree_to_begin, raise_on_all_ranks
from ..runtime.answers import Answers, allgather_answers
from ..runtime.cache import cached
from ..runtime.group import Group
from ..runtime.ranks import from_runs, name_ranks, to_runs
from ..runtime.tasks import Steps, begun
from ..tensor.dist_tensor import DistTensor, adopted
from ..tensor.handles import label
from ..tensor.preparation import request_for

T = TypeVar("T")

NAME = "reshard_many"
_SOURCE, _OUT, _TIE = "tensors", "out", "tie of "
_MOST_SHOWN = 5


def push_operation(group: Group, tensors: Any, out: Any, cast: bool, budget: Any) -> Operation:
    """Describe the parts that this rank holds. Each has a name such as ``out['weight']``."""
    described, arrays = dict[str, str](), list[Array]()
    for side, given in (_SOURCE, tensors), (_OUT, out):
        if not isinstance(given, Mapping | None):
            raise TypeError(f"{side} must be a dict or None, not {type(given).__name__}")
        for key, item in (given or {}).items():
            name, x = f"{side}[{label(key)}]", adopted(item)
            if (local := x.local if isinstance(x, DistTensor) else x) is not None:
                array, dtype = as_array(local, name, writable=side == _OUT)
                where = (x.layout, x.dtype) if isinstance(x, DistTensor) else (array.shape, dtype)
                described[name] = _description(*where)
                arrays.append(array)
    names = list(described)
    call = _Push(group, names, described | _ties(described, arrays), bool(cast), budget)
    written = [k for k, name in enumerate(names) if name.startswith(_OUT)]
    return Operation(call, arrays, out, written)


@functools.lru_cache(maxsize=1024)
def _description(where: Layout | Shape, dtype: DType) -> str:
    return json.dumps([layout_record(where) if isinstance(where, Layout) else where, NAMES[dtype]])


def _ties(described: Mapping[str, str], arrays: Sequence[Array]) -> dict[str, str]:
    """Give each array that has elements the lowest name of those that are the very same."""
    names = list(described)
    ties = {name: name for name, array in zip(names, arrays, strict=True) if array.size}
    for one, other in overlapping_pairs(arrays):
        low, high = sorted((names[one], names[other]))
        are_alike = (
            low.startswith(_OUT) == high.startswith(_OUT) and described[low] == described[high]
        )
        if are_alike and same_view(arrays[one], arrays[other]):
            ties[high] = min(ties[high], low)
        elif low.startswith(_OUT):
            raise ValueError(f"{low} shares memory with {high}, and would overwrite some of it")
    return {_TIE + name: lowest for name, lowest in ties.items()}


class _Push(Call):
    """The exchange of the descriptions, and then the request that follows from them."""

    def __init__(
        self, group: Group, names: Sequence[str], described: dict[str, str], cast: bool, budget: Any
    ) -> None:
        self._names, self._described, self._cast = names, described, cast
        self._budget = None if budget is None else as_budget(budget)
        options = {"cast": str(cast), "max_buffer_bytes": str(self._budget)}
        super().__init__(group, {"operation": NAME, "targets": "those of out", **options})

    def steps(self, arrays: Sequence[Array], result: T, worker: Worker, async_op: bool) -> Steps[T]:
        yield from agree_to_begin(self.group, self.signature)
        yield from begun(self._move(dict(zip(self._names, arrays, strict=True)), worker, async_op))
        return result

    def _move(self, arrays: Mapping[str, Array], worker: Worker, async_op: bool) -> Steps[None]:
        group, answers = self.group, (yield from allgather_answers(self.group, self._described))
        try:
            request, names = _prepared(group, json.dumps(answers), self._cast, self._budget)
        except Exception as error:
            yield from raise_on_all_ranks(group, NAME, error)
        if request is not None:
            operands = [None if name is None else arrays[name] for name in names]
            yield from request.steps(operands, None, worker, async_op)


class _Tensor(NamedTuple):
    """What some ranks have described alike. A plain array is replicated over them."""

    name: str
    layout: Layout
    dtype: DType
    is_plain: bool


@cached
def _prepared(
    group: Group, text: str, cast: bool, budget: int | None
) -> tuple[Request | None, list[str | None]]:
    """Return the request, and the name of each of its arrays that this rank has."""
    plans, dtypes, names = [], list[Sequence[DType]](), list[str | None]()
    for source, target in _pairs(json.loads(text)):
        travelling = _dtype_that_travels(source, target, cast)
        plan = ReshardPlan(source.layout, target.layout, travelling, max_buffer_bytes=budget)
        plans.append((target.name, plan))
        dtypes.append(() if source.dtype == target.dtype else (source.dtype, target.dtype))
        names += [x.name if group.rank in x.layout.mesh else None for x in (source, target)]
    return request_for(NAME, group, plans, dtypes) if plans else None, names


def _pairs(answers: Answers) -> list[tuple[_Tensor, _Tensor]]:
    """Pair each target with its source. A key may have several targets, on different meshes."""
    sources, outs = (
        {
            name[len(side) :]: _tensors(name, answers[name])
            for name in answers
            if name.startswith(side)
        }
        for side in (_SOURCE, _OUT)
    )
    meshes = {x.layout.mesh for given in sources.values() for x in given if not x.is_plain}
    holders = {rank for mesh in meshes for rank in mesh.process_ids}
    chosen = {key: _one_source(given, holders) for key, given in sources.items()}
    tied: dict[tuple[str, Layout], list[tuple[str, _Tensor]]] = {}
    for key in sorted(outs):
        for target in outs[key]:
            tied.setdefault((_tie(answers, target), target.layout), []).append((key, target))
    pairs, missing, used = list[tuple[_Tensor, _Tensor]](), list[str](), set[str]()
    for alike in tied.values():
        found = [(chosen[key], target) for key, target in alike if key in chosen]
        if len(origins := {_tie(answers, source) for source, _ in found}) > 1:
            names = listed([target.name for _, target in found], _MOST_SHOWN)
            raise ValueError(
                f"{names} are tied, but their sources are not; leave all but one of those sources "
                "out"
            )
        pairs, used = pairs + found[:1], used | origins
        missing += [] if found else [alike[0][1].name]
    if missing:
        raise ValueError(f"no rank has a source in tensors for {listed(missing, _MOST_SHOWN)}")
    if unused := [x.name for x in chosen.values() if _tie(answers, x) not in used]:
        raise ValueError(f"no rank has a target in out for {listed(unused, _MOST_SHOWN)}")
    return pairs


def _tensors(name: str, descriptions: Mapping[str, Any]) -> list[_Tensor]:
    found = []
    for text, runs in descriptions.items():
        (where, dtype), ranks = json.loads(text), from_runs(runs)
        is_plain = isinstance(where, list)
        layout = Layout(where, ProcessMesh(ranks), []) if is_plain else layout_from(where)
        if absent := set(layout.mesh.process_ids) - set(ranks):
            raise ValueError(
                f"{name} is {dtype} {layout} on {name_ranks(runs)}, but the group has no such "
                f"tensor on {name_ranks(to_runs(absent))}"
            )
        found.append(_Tensor(name, layout, DTYPES[dtype], is_plain))
    return found


def _one_source(given: Sequence[_Tensor], holders: set[int]) -> _Tensor:
    """Copies of a plain array may differ, and one beside mere handles may be out of date."""
    source, *others = given
    if others:
        raise ValueError(
            f"{source.name} has to be one tensor, but it is {source.dtype} {source.layout}, and "
            f"also {others[0].dtype} {others[0].layout}"
        )
    if not source.is_plain:
        return source
    first = min(source.layout.mesh.process_ids, key=lambda rank: (rank not in holders, rank))
    return source._replace(layout=Layout(source.layout.shape, ProcessMesh([first]), []))


def _tie(answers: Answers, x: _Tensor) -> str:
    """Return the lowest name that a tensor is tied to, wherever it has elements."""
    said = answers.get(_TIE + x.name, {})
    names = [
        name for name, runs in said.items() if any(r in x.layout.mesh for r in from_runs(runs))
    ]
    if len(names) > 1 and x.name.startswith(_OUT):
        raise ValueError(f"{x.name} is tied to {min(names)} on only some of its ranks")
    return names[0] if len(names) == 1 else x.name


def _dtype_that_travels(source: _Tensor, target: _Tensor, cast: bool) -> DType:
    """It is the narrower one. If the receiver converts, it has to be able to convert back."""
    kinds = {accumulator(x.dtype).kind for x in (source, target)}
    can_cast = kinds in ({"f"}, {"c"}) and not any(pending_op(x.layout) for x in (source, target))
    fits = source.layout.shape == target.layout.shape
    if fits and (source.dtype == target.dtype or (cast and can_cast)):
        return source.dtype if np.can_cast(source.dtype, target.dtype) else target.dtype
    advice = "cast=True converts it" if can_cast else "a cast is between floats, without Partial"
    raise ValueError(
        f"{source.name} is {source.dtype} {source.layout.shape}, but {target.name} is "
        f"{target.dtype} {target.layout.shape}{f'; {advice}' * fits}"
    )

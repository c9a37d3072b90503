"""The metric of a manager's step: taking it from the ranks, and ordering steps by it."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from ..collectives.groups import Members
from ..device.arrays import as_array, is_array, on_host
from ..runtime.agreement import RankError, list_differences
from ..runtime.call_names import in_place_of
from ..runtime.ranks import from_runs
from ..tensor.dist_tensor import DistTensor, adopted
from .moving.ranks import FileRanks


@in_place_of("unshard_dtensor", name="save")
def as_metric(metric: Any) -> float | None:
    """Accept a real number, or an array or a tensor of one. Collective over a tensor's mesh."""
    metric = adopted(metric)
    if isinstance(metric, DistTensor):
        if metric.local is None:
            return None
        _check_size(metric.shape)
        is_whole = all(placement.is_replicated() for placement in metric.placements)
        metric = metric.to("cpu").local if is_whole else metric.numpy()
    if isinstance(metric, np.generic):
        metric = metric.item()
    if metric is None:
        return None
    if not isinstance(metric, Real):
        if not is_array(metric):
            raise TypeError(f"metric must be a real number, such as a loss, not {metric!r}")
        array, dtype = as_array(metric, "metric")
        _check_size(array.shape)
        if dtype.kind == "c":
            raise TypeError(f"metric must be a real number, but it is {dtype}")
        metric = on_host(array, dtype).item()
    return float(metric) + 0.0  # -0.0 is no other value than 0.0


def _check_size(shape: tuple[int, ...]) -> None:
    if math.prod(shape) != 1:
        raise ValueError(f"metric must be one number, but it has shape {shape}; give its mean")


def pool_metric(
    ranks: FileRanks, members: Members, mine: float | None
) -> tuple[float | None, RankError | None]:
    """Return the metric of the first rank that has one, and the error if others differ."""
    found = ranks.pool({} if mine is None else {"metric": repr(mine)}).get("metric", {})
    if len(found) < 2:
        return next(map(float, found), None), None
    first = min(found, key=lambda text: min(map(members.place_of, from_runs(found[text]))))
    return float(first), RankError(
        f"save: ranks disagree on metric: {list_differences(found)}. Average it with "
        "all_reduce first, or give it on one rank and None on the others"
    )


def best_first(metrics: Mapping[int, float]) -> list[int]:
    """Sort steps by their metrics, with NaN last. Of equal ones the newer comes first."""

    def badness(step: int) -> tuple[bool, float, int]:
        is_nan = math.isnan(metrics[step])
        return is_nan, 0.0 if is_nan else metrics[step], -step

    return sorted(metrics, key=badness)

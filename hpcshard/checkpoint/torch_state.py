"""TorchState: a model, its optimizers and torch's generators, under keys that fit any layout.

The model's keys are those of torch's ``get_state_dict``. That and ``set_state_dict`` are not
called: they make a fresh optimizer take a step, and look up each name many times.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from ..layout import pytorch
from ..storage.contents import Keys
from .state import PerRank
from .torch_optimizers import Names, Optimizers

_FIRST_FSDP = "torch.distributed.fsdp", "FullyShardedDataParallel"

_Stage = tuple[Any, Callable[[str], str]]
"""A module, and its `_plain_names`."""


class TorchState:
    """A torch model, its optimizers and torch's random generators, as one item of a state.

    It resumes into a fresh model and optimizer of any parallel layout, pipeline stages included.
    Buffers that differ between ranks, such as BatchNorm's, are stored for each rank. On the same
    rank count each rank gets its own back, and its generators. On another count all get the first
    rank's buffers, and the generators stay as they are. Making one is not collective.

    Args:
        model: This rank's module, once it has been parallelised; or a list of its pipeline stages.
            Stages keep the names that their layers have in the whole model.

    >>> import torch
    >>> model = torch.nn.Linear(3, 2).apply(lambda m: [p.data.fill_(1) for p in m.parameters()])
    >>> _ = hs.save("run.h5", {"train": hs.TorchState(model, torch.optim.Adam(model.parameters()))})
    >>> model = torch.nn.Linear(3, 2)
    >>> optimizer = torch.optim.Adam(model.parameters(), lr=0.5)
    >>> _ = hs.load_into("run.h5", {"train": hs.TorchState(model, optimizer)})
    >>> model.bias.tolist(), optimizer.param_groups[0]["lr"]
    ([1.0, 1.0], 0.001)
    """

    def __init__(self, model: Any, *optimizers: Any) -> None:
        torch = pytorch.require()
        self._models = list(model) if isinstance(model, list | tuple) else [model]
        self._optimizers = optimizers
        for item in self._models:
            if not isinstance(item, torch.nn.Module):
                raise TypeError(
                    f"TorchState takes a torch.nn.Module first, or a list of them, but got "
                    f"{type(item).__name__}"
                )
            if any(pytorch.is_instance(m, *_FIRST_FSDP) for m in item.modules()):
                raise TypeError(
                    "TorchState cannot tell what the flat parameters of FullyShardedDataParallel "
                    "hold; shard the model with torch.distributed.fsdp.fully_shard"
                )
        for item in optimizers:
            if not (hasattr(item, "param_groups") and hasattr(item, "state_dict")):
                raise TypeError(
                    f"TorchState takes optimizers after the model, one for each argument, but got "
                    f"{type(item).__name__}; give a scheduler or a loader its own key in the state"
                )

    def state_dict(self) -> dict[str, Any]:
        """Return the state, on the model's own memory. It changes nothing, and is not collective.

        A fresh optimizer stays fresh: it has no moments to save.
        """
        weights: dict[str, Any] = {}
        stages = [(model, _plain_names(model)) for model in self._models]
        for model, plain in stages:  # this comes first, as it has FSDP shard its parameters again
            for key, value in model.state_dict().items():
                if (name := plain(key)) in weights:
                    raise ValueError(
                        f"two of TorchState's models have {name!r}; pipeline stages keep the names "
                        "of the whole model, and separate models each need a TorchState"
                    )
                weights[name] = value
        buffers = {
            name: weights[name]
            for names in _names(stages, "named_buffers").values()
            for name in names
            if name in weights and not pytorch.is_dtensor(weights[name])
        }
        own = PerRank({"buffers": buffers, "generators": _generators()})
        return TorchStateDict(weights, self._named_optimizers(stages), own)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over what `state_dict` has given, or what a load has made of it. Not collective."""
        per_rank = state.get("ranks")
        own = per_rank.value if isinstance(per_rank, PerRank) and per_rank._own else {}
        weights = {**state["model"], **own.get("buffers", {})}
        stages = [(model, _plain_names(model)) for model in self._models]
        for model, plain in stages:
            stage = model.state_dict()  # which also has the versions of the modules
            for key in stage:
                if plain(key) not in weights:
                    raise ValueError(f"the state for TorchState lacks the model's {plain(key)!r}")
                stage[key] = weights[plain(key)]
            model.load_state_dict(stage)
        if "optimizer" in state:
            self._named_optimizers(stages).load(state["optimizer"])
        _set_generators(own.get("generators", {}))

    def _named_optimizers(self, stages: list[_Stage]) -> Optimizers:
        names = _names(stages, "named_parameters") if self._optimizers else {}
        return Optimizers(self._optimizers, names)


class TorchStateDict(dict[str, Any]):
    """What a TorchState gives. It tells a save which buffers may differ, and a load what to fill.

    It is an object with a state itself, so that it works wherever the program puts it.
    """

    def __init__(self, weights: Any, optimizers: Optimizers, own: PerRank[Any]) -> None:
        super().__init__(model=weights, ranks=own)
        self._optimizers = optimizers
        if optimizers:
            self["optimizer"] = optimizers.state()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # a copy must not take the optimizers along

    def state_dict(self) -> dict[str, Any]:
        return dict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.clear()
        self.update(state)

    def own_buffers(self, keys: Keys, position: int) -> dict[Keys, Keys]:
        """Pair the place of each of this rank's buffers with its place in the model."""
        buffers = self["ranks"].value.get("buffers", {}) if "ranks" in self else {}
        names = [name for name, buffer in buffers.items() if self["model"].get(name) is buffer]
        return {(*keys, "ranks", position, "buffers", k): (*keys, "model", k) for k in names}

    def targets(self, stored: Mapping[str, Any], *, has_own: bool) -> dict[str, Any]:
        """Return what a load is to fill, given the `outline` of the file's.

        Args:
            has_own: Whether ``ranks`` there has a state for this rank.
        """
        targets = {"model": self["model"]} | ({"ranks": PerRank(None)} if has_own else {})
        if self._optimizers:
            moments, weights = stored.get("optimizer", {}), stored.get("model", {})
            targets["optimizer"] = self._optimizers.targets(moments, weights)
        return targets


def resume_without_drawing(item: Any) -> None:
    """Keep a restored DataLoader from advancing torch's generator as it takes up its epoch.

    Each new iterator draws a seed, which the run that went on with its old iterator did not. Making
    the iterator here would be too early: the program has yet to call its sampler's ``set_epoch``.
    """
    if pytorch.is_instance(item, "torch.utils.data", "DataLoader"):
        item._get_iterator = functools.partial(_first_iterator, item)


def _first_iterator(loader: Any) -> Any:
    del loader._get_iterator
    with pytorch.require().random.fork_rng(devices=[]):
        return loader._get_iterator()


def _plain_names(model: Any) -> Callable[[str], str]:
    """Give the function that takes from a name what DDP and other wrappers have added to it."""

    def short(name: str) -> str:
        return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")

    parallel = pytorch.require().nn.parallel
    kinds = parallel.DistributedDataParallel, parallel.DataParallel
    wrappers = [
        short(name and f"{name}.") for name, m in model.named_modules() if isinstance(m, kinds)
    ]

    def plain(name: str) -> str:
        name = short(name)
        for prefix in reversed(wrappers):
            if name.startswith(prefix):
                name = prefix + name.removeprefix(prefix).removeprefix("module.")
        return name

    return plain


def _names(stages: list[_Stage], method: str) -> Names:
    """List the names of each parameter, or of each buffer."""
    names: Names = {}
    for model, plain in stages:
        for name, tensor in getattr(model, method)(remove_duplicate=False):
            names.setdefault(id(tensor), []).append(plain(name))
    return names


def _generators() -> dict[str, Any]:
    torch = pytorch.require()
    on_gpu = {"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {}
    return {"cpu": torch.get_rng_state(), **on_gpu}


def _set_generators(states: Mapping[str, Any]) -> None:
    torch = pytorch.require()
    if "cpu" in states:
        torch.set_rng_state(states["cpu"])
    if "cuda" in states and torch.cuda.is_available():
        torch.cuda.set_rng_state(states["cuda"])

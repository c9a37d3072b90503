"""TorchState: a model, its optimizers and torch's generators, under keys that fit any layout."""

from __future__ import annotations

import copy
import functools
import importlib
import sys
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

from ..layout import pytorch
from ..storage.contents import Keys
from .state import PerRank, Placeholder
from .torch_optimizers import Names, Optimizers


class TorchState:
    """A torch model, its optimizers and torch's random generators, as one item of a state.

    It resumes into a fresh model and optimizer of any parallel layout, pipeline stages included.
    Buffers that differ between ranks, such as BatchNorm's, are stored for each rank. On the same
    rank count each rank gets its own back, and its generators. On another count all get the first
    rank's buffers, and the generators stay as they are. Making one needs no communication.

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
            if _torchs().FSDP.fsdp_modules(item):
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
        weights: Any = OrderedDict()
        weights._metadata = {}  # the versions of the modules, which some need in order to load
        for model in self._models:  # this comes first, as it has FSDP shard its parameters again
            stage = _torchs().get_model_state_dict(model, options=_lenient())
            if (name := next((name for name in stage if name in weights), None)) is not None:
                raise ValueError(
                    f"two of TorchState's models have {name!r}; pipeline stages keep the names of "
                    "the whole model, and separate models each need a TorchState"
                )
            weights.update(stage)
            weights._metadata.update(getattr(stage, "_metadata", {}))
        buffers = {
            name: weights[name]
            for names in _names(self._models, "named_buffers").values()
            for name in names
            if name in weights and not pytorch.is_dtensor(weights[name])
        }
        own = PerRank({"buffers": buffers, "generators": _generators()})
        return TorchStateDict(weights, self._named_optimizers(), own)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over what `state_dict` has given, or what a load has made of it. Not collective."""
        weights, per_rank = copy.copy(state["model"]), state.get("ranks")
        own = per_rank.value if isinstance(per_rank, PerRank) and per_rank._own else {}
        weights.update({k: v for k, v in own.get("buffers", {}).items() if k in weights})
        results = [
            _torchs().set_model_state_dict(model, copy.copy(weights), options=_lenient())
            for model in self._models
        ]
        if missing := [name for result in results for name in result.missing_keys]:
            raise ValueError(f"the state for TorchState lacks the model's {missing[0]!r}")
        if "optimizer" in state:
            self._named_optimizers().load(state["optimizer"])
        _set_generators(own.get("generators", {}))

    def _named_optimizers(self) -> Optimizers:
        names = _names(self._models, "named_parameters") if self._optimizers else {}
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

    def targets(self, stored: Mapping[str, Any], ranks: int) -> dict[str, Any]:
        """Return what a load on so many ranks is to fill, given the `outline` of the file's."""
        targets = {"model": self["model"]}
        if "ranks" in stored:
            is_same = stored["ranks"].length == ranks
            targets["ranks"] = PerRank(None) if is_same else Placeholder.UNWANTED
        if self._optimizers:
            moments, weights = stored.get("optimizer", {}), stored.get("model", {})
            targets["optimizer"] = self._optimizers.targets(moments, weights)
        return targets


def is_torchs(item: Any, module: str, name: str) -> bool:
    """Tell whether an item is of one of torch's classes. Whoever has one has imported it."""
    return isinstance(item, getattr(sys.modules.get(f"torch.{module}"), name, ()))


def resume_without_drawing(item: Any) -> None:
    """Keep a restored DataLoader from advancing torch's generator as it takes up its epoch.

    Each new iterator draws a seed, which the run that went on with its old iterator did not. Making
    the iterator here would be too early: the program has yet to call its sampler's ``set_epoch``.
    """
    if is_torchs(item, "utils.data", "DataLoader"):
        item._get_iterator = functools.partial(_first_iterator, item)


def _first_iterator(loader: Any) -> Any:
    del loader._get_iterator
    with pytorch.require().random.fork_rng(devices=[]):
        return loader._get_iterator()


def _names(models: Sequence[Any], method: str) -> Names:
    """List the names of each parameter or buffer, without those of DDP and other wrappers."""
    names: Names = {}
    plain_names = _torchs()._get_fqns
    for model in models:
        for name, tensor in getattr(model, method)(remove_duplicate=False):
            names.setdefault(id(tensor), []).extend(plain_names(model, name))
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


def _torchs() -> Any:
    return importlib.import_module("torch.distributed.checkpoint.state_dict")


def _lenient() -> Any:
    """Let a stage have no parameters, and ignore those of the rank's other stages."""
    return _torchs().StateDictOptions(strict=False)

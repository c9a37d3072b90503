"""The state of torch's optimizers by the names of their parameters.

torch's own ``get_state_dict`` makes a fresh optimizer take a step, to have moments to show. Adam
counts that step, and it costs as much as loading them. Here the file says which moments to make.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from ..layout import pytorch
from ..layout.dtypes import NAMES
from ..storage.contents import ArrayEntry

Names = dict[int, list[str]]
"""For the id of a parameter, its names. A tied one has several."""

_OF_THE_JOB = "params", "param_names", "foreach", "fused", "capturable", "differentiable"
"""The settings of a group that follow from this job's layout and device, and so are not loaded."""


class Optimizers:
    """One rank's optimizers. Their state is a dict that other pipeline stages can add keys to.

    ``state`` has each parameter's moments, and ``aliases`` the further names of tied ones.
    ``param_groups`` has the groups, under a hash of their parameters' names. ``other`` has whatever
    else an optimizer keeps, under its number.
    """

    def __init__(self, optimizers: Sequence[Any], names: Names) -> None:
        self._optimizers, uses = optimizers, Counter[int]()
        self._names: list[Names] = [{} for _ in optimizers]
        for number, optimizer in enumerate(optimizers):
            for parameter in (p for group in optimizer.param_groups for p in group["params"]):
                if (key := id(parameter)) not in names:
                    raise ValueError(
                        f"TorchState's {type(optimizer).__name__} has a parameter of shape "
                        f"{tuple(parameter.shape)} that its model lacks; make the optimizer from "
                        "the model's parameters, after the model has been parallelised"
                    )
                uses[key] += 1  # several optimizers may have moments for one parameter
                suffix = f" ({uses[key]})" if uses[key] > 1 else ""
                self._names[number][key] = [name + suffix for name in names[key]]

    def __len__(self) -> int:
        return len(self._optimizers)

    def state(self) -> dict[str, Any]:
        """Return what is to be saved."""
        state: dict[str, Any] = {"state": {}, "aliases": {}, "param_groups": {}, "other": {}}
        for number, optimizer in enumerate(self._optimizers):
            packed = dict(optimizer.state_dict())
            moments = dict(packed.pop("state"))
            for group, members in self._groups(number, packed.pop("param_groups")):
                for index, _, (name, *aliases) in members:
                    state["state"][name] = moments.pop(index, {})
                    state["aliases"] |= dict.fromkeys(aliases, name)
                if names := [names[0] for *_, names in members]:
                    key = xxhash.xxh3_64_hexdigest("\0".join(names).encode())
                    state["param_groups"][key] = _settings(group) | {"params": names}
            if moments or packed:
                state["other"][number] = packed | {"state": moments}
        return state

    def targets(self, stored: Mapping[str, Any], weights: Mapping[str, Any]) -> dict[str, Any]:
        """Make the moments that a load is to fill, given the outlines of the file's and its model.

        None stands for all that is taken from the file as it is.
        """
        targets: dict[str, Any] = dict.fromkeys(
            stored.keys() & {"aliases", "param_groups", "other"}
        )
        moments = targets["state"] = {}
        finder = _Finder(stored)
        for optimizer, all_names in zip(self._optimizers, self._names, strict=True):
            for group in optimizer.param_groups:
                found = []
                for parameter in group["params"]:
                    names = all_names[id(parameter)]
                    if not (places := finder.places(names)):
                        moments[names[0]] = np.empty(1)  # a target that the load finds missing
                        continue
                    old, saved = optimizer.state.get(parameter), stored["state"][places[0]]
                    made = _target("", saved, old, parameter, weights.get(names[0]))
                    moments |= {place: dict(made) for place in places}  # these must be equal
                    found.append(places[0])
                finder.settings(found)
        return targets

    def load(self, state: Mapping[str, Any]) -> None:
        """Hand a state to the optimizers. What it lacks stays as it is."""
        finder = _Finder(state)
        for number, optimizer in enumerate(self._optimizers):
            packed, other = dict(optimizer.state_dict()), state.get("other", {}).get(number, {})
            moments = {**packed["state"], **other.get("state", {})}
            loaded = []
            for group, members in self._groups(number, packed["param_groups"]):
                found = []
                for index, parameter, names in members:
                    for place in finder.places(names)[:1]:
                        _check_placements(place, state["state"][place], parameter)
                        moments[index] = state["state"][place]
                        loaded.append((parameter, moments[index]))
                        found.append(place)
                for key, value in finder.settings(found).items():
                    is_moved = pytorch.is_tensor(value) and pytorch.is_tensor(group.get(key))
                    group[key] = value.to(group[key].device) if is_moved else value
            moments = {k: v for k, v in moments.items() if not isinstance(v, dict) or v}
            optimizer.load_state_dict({**packed, **other, "state": moments})
            for parameter, given in loaded:
                _undo_casts(optimizer.state.get(parameter, {}), given)

    def _groups(self, number: int, packed: Sequence[Any]) -> Iterator[tuple[Any, list[Any]]]:
        """Yield each packed group, with the index, the tensor and the names of its parameters."""
        names = self._names[number]
        for group, live in zip(packed, self._optimizers[number].param_groups, strict=True):
            pairs = zip(group["params"], live["params"], strict=True)
            yield group, [(index, parameter, names[id(parameter)]) for index, parameter in pairs]


class _Finder:
    """Finds what a state, or its outline, has for this rank's parameters."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._aliases = state.get("aliases", {})
        self._left = {k for k, found in state.get("state", {}).items() if isinstance(found, dict)}
        groups = state.get("param_groups", {}).values()
        self._groups = {name: group for group in groups for name in group.get("params", ())}

    def places(self, names: list[str]) -> list[str]:
        """Return where a parameter's moments are. No two parameters get the same."""
        candidates = dict.fromkeys([*names, *(self._aliases.get(name) for name in names)])
        found = [name for name in candidates if name in self._left]
        self._left.difference_update(found)
        return found

    def settings(self, names: list[str]) -> dict[str, Any]:
        """Return the saved settings of the parameters that now form a group."""
        groups = {id(self._groups[name]): name for name in names if name in self._groups}
        saved = {name: _settings(self._groups[name]) for name in groups.values()}
        first, settings = next(iter(saved.items()), ("", {}))
        for name, others in saved.items():
            for key in settings:
                if (one := _comparable(settings[key])) != (other := _comparable(others.get(key))):
                    raise ValueError(
                        f"{first!r} and {name!r} are in one group of the optimizer, but were "
                        f"saved in groups whose {key} is {one} and {other}; group the parameters "
                        "as the run that saved them did"
                    )
        return settings


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _OF_THE_JOB}


def _comparable(value: Any) -> Any:
    """A tensor's value is not known from the outline, and is compared once it has been read."""
    if isinstance(value, ArrayEntry):
        return "a tensor"
    if isinstance(value, list | tuple):
        return list(map(_comparable, value))
    return value.tolist() if pytorch.is_tensor(value) else value


def _target(key: Any, saved: Any, old: Any, parameter: Any, weight: Any) -> Any:
    """Make the target for an item of a parameter's state, or keep the one that is there."""
    if isinstance(saved, dict):
        olds = old if isinstance(old, dict) else {}
        return {k: _target(k, v, olds.get(k), parameter, weight) for k, v in saved.items()}
    if not isinstance(saved, ArrayEntry):
        is_list = isinstance(saved, list | tuple)
        return (
            type(saved)(_target(key, v, None, parameter, weight) for v in saved)
            if is_list
            else None
        )
    is_alike = saved.shape == parameter.shape and key != "step"
    if saved.layout is None and not (saved.by_torch and (is_alike or saved.shape)):
        return None
    # Moments in their weight's dtype follow it through a cast; others keep their precision.
    follows = not isinstance(weight, ArrayEntry) or weight.dtype == saved.dtype
    dtype = parameter.dtype if follows else pytorch.dtype_named(NAMES[saved.dtype])
    if pytorch.is_tensor(old) and (old.shape, old.dtype) == (saved.shape, dtype):
        return old
    if is_alike:
        return pytorch.require().empty_like(parameter, dtype=dtype)
    return parameter.new_zeros(saved.shape, dtype=dtype)  # as Adafactor makes its rows and columns


def _check_placements(name: str, moments: Mapping[str, Any], parameter: Any) -> None:
    """Refuse moments that lie otherwise than their parameter, which fused optimizers would take."""

    def lying(tensor: Any) -> Any:
        return (tensor.device_mesh, tensor.placements) if pytorch.is_dtensor(tensor) else None

    for key, moment in moments.items():
        is_alike = pytorch.is_tensor(moment) and moment.ndim and moment.shape == parameter.shape
        if is_alike and lying(moment) != lying(parameter):
            raise ValueError(
                f"the {key} of {name!r} is not laid out as its parameter is; have "
                "hpcshard.load_into fill the TorchState, which makes moments that are"
            )


def _undo_casts(state: dict[str, Any], given: Mapping[str, Any]) -> None:
    """``load_state_dict`` rounds all to the parameter's dtype, as a running optimizer does not."""
    for key, tensor in given.items():
        found: Any = state.get(key)
        are_tensors = pytorch.is_tensor(tensor) and pytorch.is_tensor(found)
        if are_tensors and key != "step" and found.dtype != tensor.dtype:
            state[key] = tensor.to(found.device)

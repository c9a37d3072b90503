"""States: nested containers of tensors and plain values, taken apart and put together."""

from __future__ import annotations

import base64
import struct
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from ..device.arrays import is_array
from ..layout.mesh import ProcessMesh
from ..layout.records import mesh_from, mesh_record
from ..plan.reshard_plan import ReshardPlan, plan_from, plan_record
from ..storage.contents import DEEPEST, ContainerEntry, Entry, Key, Keys, ValueEntry
from ..storage.names import shown
from ..tensor.dist_tensor import DistTensor

T = TypeVar("T")

_LONGEST_STRING = 1 << 16


class PerRank(Generic[T]):
    """Marks a value that differs between ranks, such as a seed, so that each rank's is saved.

    It may hold all that a state can, a data loader with ``state_dict`` too. Not collective.

    >>> _ = hs.save("seeds.h5", {"seed": hs.PerRank(100 + hs.get_rank())})
    >>> seed = hs.load("seeds.h5")["seed"]
    >>> seed.value - hs.get_rank(), seed.values[0]
    (100, 100)
    """

    def __init__(self, value: T) -> None:
        self._values: list[T] | None = None
        self._own = [value]

    @property
    def value(self) -> T:
        """This rank's value. It raises ValueError if it was saved by another number of ranks."""
        if not self._own:
            raise ValueError(
                f"this PerRank was saved by {len(self.values)} ranks, and the rank count has "
                "changed; choose from .values"
            )
        return self._own[0]

    @property
    def values(self) -> list[T]:
        """After loading, the value of every rank that saved, in the order of their group."""
        if self._values is None:
            raise ValueError("only a PerRank that was loaded knows the values of other ranks")
        return list(self._values)

    def __repr__(self) -> str:
        return f"PerRank({self._own[0]!r})" if self._values is None else f"<PerRank {self._values}>"


class StateDicts:
    """Asks the objects of a state for their state dicts, each just once."""

    def __init__(self) -> None:
        self._given: dict[int, tuple[Any, Any]] = {}

    def of(self, item: Any, keys: Keys) -> Any:
        """Return what an object's ``state_dict`` gives."""
        if id(item) not in self._given:
            try:
                given = item.state_dict()
            except Exception as error:
                error.add_note(f"The state_dict of {shown(keys)} raised this.")
                raise
            self._given[id(item)] = item, dict(given) if given is item else given
        return self._given[id(item)][1]


def is_stateful(item: Any) -> bool:
    """Tell whether an item is an object with ``state_dict`` and ``load_state_dict``."""
    # Some dicts show their keys as attributes, and raise KeyError or make those that they lack.
    holder = type(item) if isinstance(item, Mapping) else item
    return (
        callable(getattr(holder, "load_state_dict", None))
        and callable(getattr(holder, "state_dict", None))
        and not isinstance(item, type)
    )


def walk(
    state: Any,
    position: int,
    ranks: int,
    expand: Callable[[Any, Keys], Any] | None = None,
    keys: Keys = (),
) -> Iterator[tuple[Keys, Any]]:
    """Yield every item of a state, parents first. A container comes as its entry.

    An object with a state is replaced with what ``expand`` gives for it, or else comes as it is.
    """
    if len(keys) > DEEPEST:
        raise ValueError(
            f"a state has at most {DEEPEST} levels; does {shown(keys[:3])} contain itself?"
        )
    children: Any
    if is_stateful(state):
        if expand is None:
            yield keys, state
        else:
            yield from walk(expand(state, keys), position, ranks, expand, keys)
        return
    if isinstance(state, Mapping):
        entry = ContainerEntry(keys, "", is_counter=isinstance(state, Counter))
        children = [(as_key(key, keys), value) for key, value in state.items()]
    elif isinstance(state, list | tuple):
        kind = "list" if isinstance(state, list) else "tuple"
        entry = ContainerEntry(keys, "", kind, len(state), fields_of(state))
        children = enumerate(state)
    elif isinstance(state, PerRank):
        entry = ContainerEntry(keys, "", "per_rank", ranks if state._own else len(state.values))
        children = [(position, state.value)] if state._own else enumerate(state.values)
    elif keys:
        yield keys, state
        return
    else:
        raise TypeError(
            "state must be a dict, list or tuple, or an object with state_dict and "
            f"load_state_dict, not {type(state).__name__}"
        )
    yield keys, entry
    for key, child in children:
        yield from walk(child, position, ranks, expand, (*keys, key))


def as_key(key: Any, keys: Keys) -> Key:
    """Accept a dict's key."""
    if isinstance(key, str):
        return str.__str__(key)  # of an enum, the value
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        return int(key)
    raise TypeError(f"keys must be strings or integers, but {shown(keys)} has the key {key!r}")


def fields_of(item: Any) -> tuple[str, ...]:
    """Return the names of a named tuple's fields; of anything else, none."""
    return tuple(getattr(item, "_fields", ())) if isinstance(item, tuple) else ()


def long_string(item: Any) -> tuple[str, Any] | None:
    """Return the kind and the bytes of a str or bytes too long for the table of contents."""
    if not isinstance(item, str | bytes | bytearray) or len(item) <= _LONGEST_STRING:
        return None
    if isinstance(item, str):
        return "str", np.frombuffer(item.encode(errors="surrogatepass"), np.uint8)
    return "bytes", np.frombuffer(item, np.uint8)


def has_data(item: Any) -> bool:
    """Tell whether an item is a tensor or an array."""
    return isinstance(item, DistTensor) or (
        not isinstance(item, dict | np.generic) and is_array(item)
    )


def value_entry(keys: Keys, value: Any) -> ValueEntry:
    """Describe an item that is neither a container nor an array."""
    for kind, (cls, write, _) in _VALUES.items():
        if isinstance(value, cls):
            return ValueEntry(keys, "", kind, write(value))
    raise TypeError(
        "a checkpoint holds only dicts, lists, tuples, tensors, arrays, plans, meshes, numbers, "
        "strings, bytes, None and objects with state_dict and load_state_dict, not "
        f"{type(value).__name__}"
    )


def value_of(entry: ValueEntry) -> Any:
    """Rebuild what `value_entry` described."""
    return _VALUES[entry.kind][2](entry.value)


def value_summary(entry: ValueEntry) -> str:
    """Show a value in a few words."""
    if entry.kind in ("mesh", "plan"):
        return repr(value_of(entry))
    length = len(str(entry.value))
    return repr(value_of(entry)) if length <= 60 else f"a long {entry.kind}"


def assemble(
    entries: Sequence[Entry], leaves: Mapping[Keys, Any], position: int, ranks: int
) -> Any:
    """Build the first of some entries from its descendants, which follow it.

    A list or tuple that has lost some of its items becomes a dict by index.
    """
    built: dict[Keys, dict[Key, Any]] = {}
    item = None
    for entry in reversed(entries):
        if isinstance(entry, ContainerEntry):
            children = dict(reversed(built.pop(entry.keys, {}).items()))
            item = _container(entry, children, position, ranks)
        else:
            item = _leaf(entry, leaves[entry.keys])
        if keys := entry.keys:
            built.setdefault(keys[:-1], {})[keys[-1]] = item
    return item


def _leaf(entry: Entry, loaded: Any) -> Any:
    if isinstance(entry, ValueEntry):
        return loaded
    if entry.kind == "str":
        return str(loaded.data, errors="surrogatepass")
    if entry.kind == "bytes":
        return loaded.tobytes()
    return loaded[()] if entry.kind == "scalar" else loaded


def _container(entry: ContainerEntry, children: dict[Key, Any], position: int, ranks: int) -> Any:
    if entry.kind == "per_rank":
        loaded: PerRank[Any] = PerRank(children.get(position))
        loaded._values = [children.get(k) for k in range(entry.length)]
        if entry.length != ranks:
            loaded._own = []
        return loaded
    if entry.kind == "dict" or len(children) < entry.length:
        return Counter(children) if entry.is_counter else children
    items = [children[k] for k in range(len(children))]
    return items if entry.kind == "list" else tuple(items)


def _float_text(value: float) -> str:
    return repr(float(value)) if value == value else "nan:" + struct.pack(">d", value).hex()


def _float_from(text: str) -> float:
    return struct.unpack(">d", bytes.fromhex(text[4:]))[0] if text[:4] == "nan:" else float(text)


_VALUES: dict[str, tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "none": (type(None), lambda _: None, lambda _: None),
    "bool": (bool, bool, bool),
    "int": (int, hex, lambda text: int(text, 16)),
    "float": (float, _float_text, _float_from),
    "complex": (
        complex,
        lambda z: [_float_text(z.real), _float_text(z.imag)],
        lambda parts: complex(*map(_float_from, parts)),
    ),
    "str": (str, str.__str__, str),
    "bytes": (bytes | bytearray, lambda data: base64.b64encode(data).decode(), base64.b64decode),
    "mesh": (ProcessMesh, mesh_record, mesh_from),
    "plan": (ReshardPlan, plan_record, plan_from),
}

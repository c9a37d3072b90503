"""The arguments of `export` and `Series`, checked on one rank."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ...device.arrays import as_data
from ...layout.dtypes import as_dtype
from ...layout.values import as_int
from ...runtime.hashes import Signature
from ...storage.contents import DEEPEST, Keys
from ...storage.extras import TEXT, Attribute, Attributes
from ...storage.formats import EXPORTS, export_suffix
from ...storage.hdf5.schema import FILL, MISSING
from ...storage.names import shown
from ...tensor.dist_tensor import DistTensor, adopted
from ..state import as_key, has_data, is_stateful
from ..torch_state import TorchState
from .encodings import OFFSET, SCALE, UNSIGNED, Encoding

_LONGEST_FACT = 200
_NUMBERS = int, float, complex, np.number, np.bool_
_ENCODING_KEYS = "dtype", SCALE, OFFSET, FILL, MISSING, UNSIGNED


class Request(NamedTuple):
    """All that is asked for beside the arrays. The dicts, but coords, are by name or pattern."""

    dims: dict[str, tuple[str, ...]]
    coords: dict[str, Any]
    attrs: dict[str, Attributes]
    encoding: dict[str, Encoding]
    compression: str | None
    max_file_bytes: int | None

    def signature(self) -> Signature:
        """Return what the ranks must agree on. Coordinates are compared as the arrays are."""
        attrs = {text: dict(sorted(found.items())) for text, found in self.attrs.items()}
        texts = self._asdict() | {"coords": sorted(self.coords), "attrs": attrs}
        texts["encoding"] = {text: repr(tuple(found)) for text, found in self.encoding.items()}
        return {name: brief(json.dumps(value)) for name, value in texts.items()}

    def check_suits(self, path: str) -> None:
        """Refuse a name that gives no format, and what its format has no room for."""
        if not (suffix := export_suffix(path)):
            raise ValueError(
                f"a file's name gives its format, but {path!r} ends in none of "
                f"{', '.join(EXPORTS)}; for a checkpoint under any name, use save"
            )
        packing = [key for found in self.encoding.values() for key in found.attrs]
        asked = [
            ("dims", "dims", any(self.dims.values())),
            ("coords", "dims", self.coords),
            ("attrs", "attrs", any(self.attrs.values())),
            *((f"{key} in encoding", "dims", True) for key in packing),
            ("compression", "compression", self.compression),
            ("max_file_bytes", "max_file_bytes", self.max_file_bytes),
        ]
        for name, needed, value in asked:
            if value and needed not in EXPORTS[suffix].takes:
                others = [end for end, sink in EXPORTS.items() if needed in sink.takes]
                raise ValueError(
                    f"{name} is not for a {suffix} file; leave it out, or end the name in "
                    f"{others[0]}"
                )


def request_of(
    dims: Any, coords: Any, attrs: Any, encoding: Any, compression: Any, max_file_bytes: Any = None
) -> Request:
    """Check the options, and copy the attributes."""
    if compression is not None and not (isinstance(compression, str) and compression == "gzip"):
        raise ValueError(f"compression must be 'gzip' or None, not {compression!r}")
    if max_file_bytes is not None:
        max_file_bytes = as_int(max_file_bytes, "max_file_bytes", least=1)
    if isinstance(dims, list | tuple):
        dims = {"*": dims}
    all_axes = _items(dims, "dims", "{'u': ('y', 'x')}")
    encodings = _items(encoding, "encoding", "{'u': {'dtype': 'float32'}}")
    return Request(
        {name: _axes(name, axes) for name, axes in all_axes if axes is not None},
        {name: _coordinate(name, v) for name, v in _items(coords, "coords", "{'x': [0.0, 0.5]}")},
        {name: _attributes(name, a) for name, a in _items(attrs, "attrs", "{'u': {'units': 'm'}}")},
        {name: _encoding(name, given) for name, given in encodings},
        compression,
        max_file_bytes,
    )


def state_of(arrays: Any, coords: Mapping[str, Any]) -> dict[Any, Any]:
    """Return the coordinates and the arrays as one state that has nothing but arrays."""
    if is_stateful(arrays):
        arrays = _state_dict(arrays, ())
    if not isinstance(arrays, Mapping):
        raise TypeError(f"arrays must be a dict such as {{'u': u}}, not {type(arrays).__name__}")
    state = _as_arrays(arrays, ())
    if both := sorted(coords.keys() & state.keys()):
        raise ValueError(f"{both[0]!r} is both a coordinate and one of the arrays; rename one")
    return {**coords, **state}


def is_one_array(item: Any) -> bool:
    """Tell an array, a number or a list of numbers from anything that has several items."""
    return has_data(item) or _is_numbers(item, DEEPEST)


def _as_arrays(item: Any, keys: Keys) -> Any:
    if len(keys) > DEEPEST:
        raise ValueError(f"there are at most {DEEPEST} levels; does {shown(keys[:3])} hold itself?")
    if is_stateful(item):
        item = _state_dict(item, keys)
    if isinstance(item, Mapping):
        return {key: _as_arrays(v, (*keys, as_key(key, keys))) for key, v in item.items()}
    if has_data(item) or (isinstance(item, np.generic) and not isinstance(item, str | bytes)):
        return item
    if _is_numbers(item, DEEPEST):
        try:
            return _plain_array(item)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{shown(keys)}: {error}") from None
    if isinstance(item, list | tuple):
        return [_as_arrays(value, (*keys, index)) for index, value in enumerate(item)]
    raise TypeError(
        f"only arrays and numbers can be exported, but {shown(keys)} is {type(item).__name__}; "
        "give text in attrs, or use save for a whole state"
    )


def _state_dict(item: Any, keys: Keys) -> Any:
    if isinstance(item, TorchState):
        raise TypeError(
            f"only arrays and numbers can be exported, but {shown(keys)} is a TorchState; export "
            "its state_dict()['model'] for the weights, or use save for all of it"
        )
    return item.state_dict()


def _plain_array(item: Any) -> Any:
    """Take in an array, a number or a list. Units and masks are refused, and so is rounding."""
    return as_data(item, "it")[0]


def _is_numbers(item: Any, depth: int) -> bool:
    if isinstance(item, list | tuple | range) and depth:
        return all(_is_numbers(inner, depth - 1) for inner in item)
    return isinstance(item, _NUMBERS)


def _items(given: Any, what: str, example: str) -> list[tuple[str, Any]]:
    if given is None:
        return []
    if not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a dict such as {example}, not {type(given).__name__}")
    for name in given:
        if not isinstance(name, str):
            raise TypeError(f"the keys of {what} must be strings, but one is {name!r}")
    return [(str.__str__(name), value) for name, value in given.items()]


def _axes(name: str, axes: Any) -> tuple[str, ...]:
    names = (axes,) if isinstance(axes, str) else axes
    if not isinstance(names, list | tuple) or not all(isinstance(n, str) and n for n in names):
        raise TypeError(
            f"dims[{name!r}] must have a name for each axis, such as ('y', 'x'), but it is {axes!r}"
        )
    return tuple(map(str.__str__, names))


def _coordinate(name: str, values: Any) -> Any:
    what = f"coords[{name!r}]"
    try:
        values = adopted(values)
        array = values if isinstance(values, DistTensor) else _plain_array(values)
    except ValueError as error:
        raise ValueError(f"{what}: {error}") from None
    except TypeError as error:
        raise TypeError(
            f"{what} must be plain numbers, with any units, such as 'days since 2000-01-01', or "
            f"labels in attrs: {error}"
        ) from None
    if len(array.shape) != 1:
        raise ValueError(
            f"{what} must have one axis, but its shape is {tuple(array.shape)}; "
            "give a coordinate of more axes among the arrays"
        )
    return array


def _attributes(owner: str, given: Any) -> Attributes:
    if not isinstance(given, Mapping):
        raise TypeError(
            f"attrs maps names to dicts, but attrs[{owner!r}] is {type(given).__name__}; "
            f"give the file's own as attrs={{'/': {{{owner!r}: ...}}}}"
        )
    return {
        name: _attribute(value, f"the attribute {name!r} of {owner!r}")
        for name, value in _items(given, f"attrs[{owner!r}]", "")
    }


def _attribute(value: Any, what: str) -> Attribute:
    attribute = Attribute.of(value)
    if attribute is None or np.ndim(attribute.value) > 1:
        raise TypeError(
            f"{what} must be a string, a real number, or a flat list of either, but it is "
            f"{brief(repr(value))}; write anything else as text"
        )
    if attribute.dtype == TEXT:
        if "\0" in "".join(attribute.value):
            raise ValueError(f"{what} has a NUL character, at which readers would cut it")
        return attribute
    try:
        return Attribute.of(_plain_array(value)) or attribute
    except (TypeError, ValueError) as error:
        raise type(error)(f"{what}: {error}") from None


def _encoding(owner: str, given: Any) -> Encoding:
    """Check one entry. As in xarray, None stands for nothing."""
    what = f"encoding[{owner!r}]"
    if not isinstance(given, Mapping):
        raise TypeError(
            f"encoding maps names to dicts, but {what} is {type(given).__name__}; for all arrays, "
            f"give encoding={{'*': {{'dtype': ...}}}}"
        )
    dtype, factors, attrs = None, {}, {}
    for key, value in sorted(_items(given, what, ""), key=lambda item: item[0]):
        if key not in _ENCODING_KEYS:
            raise ValueError(
                f"{what} has {key!r}, but it takes only {', '.join(_ENCODING_KEYS)}; give "
                "attributes in attrs, and compress with compression='gzip'"
            )
        if value is None:
            continue
        if key == "dtype":
            try:
                dtype = as_dtype(value)
            except TypeError as error:
                raise TypeError(f"{what}: {error}") from None
        elif key == UNSIGNED:
            if (text := str(value).lower()) not in ("true", "false"):
                raise ValueError(f"the {key} of {what} must be 'true' or 'false', not {value!r}")
            attrs[key] = Attribute(TEXT, text)
        else:
            if key in (SCALE, OFFSET):
                value = factors[key] = _factor(key, value, f"the {key} of {what}")
            attrs[key] = _attribute(value, f"the {key} of {what}")
    return Encoding(dtype, factors, attrs)


def _factor(key: str, value: Any, what: str) -> Any:
    """Return a float, or a NumPy float32 or float64. Integers would make readers' values so too."""
    attribute = _attribute(value, what)
    numbers = np.array([]) if attribute.dtype == TEXT else attribute.numbers().ravel()
    if len(numbers) != 1 or not np.isfinite(numbers[0]) or (key == SCALE and not numbers[0]):
        other = " other than 0" if key == SCALE else ""
        raise ValueError(f"{what} must be one finite number{other}, not {value!r}")
    is_typed = hasattr(value, "dtype") and numbers.dtype.kind == "f"
    return numbers[0] if is_typed else float(numbers[0])


def brief(text: str) -> str:
    """Shorten a text, so that different ones stay different."""
    if len(text) <= _LONGEST_FACT:
        return text
    return f"{text[:_LONGEST_FACT]}... (hash {xxhash.xxh3_64_hexdigest(ascii(text).encode())})"

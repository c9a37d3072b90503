"""Folders that are given in place of a file: a model's is read through its weights."""

import math
import os
import re

import numpy as np

from ...layout.values import listed
from ..blocks import blocks_of
from ..files import CheckpointError, check_regular, reason
from ..reader import Reader
from .safetensors import IndexReader, SafetensorsReader

_INDEX = ".safetensors.index.json"
_USUAL = "model.safetensors", f"model{_INDEX}"  # in the order in which transformers looks
_PART = re.compile(r".*-\d+-of-\d+\.safetensors")
_PICKLES = ".bin", ".pt", ".pth", ".ckpt"
_MOST_SHOWN = 5


def file_in(path: str) -> str:
    """Return the file that stands for a folder. Any other path comes back as it is."""
    if not os.path.isdir(path):
        return path
    names = sorted(os.listdir(path))
    visible = [name for name in names if not name.startswith(".")]
    weights = [name for name in visible if name.endswith((_INDEX, ".safetensors"))]
    wholes = [name for name in weights if not _PART.fullmatch(name)]
    wholes = [name for name in _USUAL if name in wholes] or wholes
    if len(wholes) == 1:
        return os.path.join(path, wholes[0])
    if len(wholes) == 2 and wholes[1] == f"{wholes[0]}.index.json":
        _check_one_model(path, *wholes)
        return os.path.join(path, wholes[0])
    if wholes:
        raise CheckpointError(f"it is a directory of several models; name one of {_some(wholes)}")
    if weights:
        raise CheckpointError(
            f"it is a directory with parts of a model, {_some(weights)}, but without their index, "
            f"{_USUAL[1]}; fetch that too, or name one part"
        )
    if ".metadata" in names or any(name.endswith(".distcp") for name in names):
        raise CheckpointError(
            "it is a directory that torch.distributed.checkpoint wrote, and hpcshard reads no "
            "pickles. If you trust it, convert it in one process that has the memory for it:\n"
            "    import hpcshard, torch\n"
            "    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save\n"
            f"    dcp_to_torch_save({path!r}, 'converted.pt')\n"
            "    hpcshard.save('converted.h5', torch.load('converted.pt', map_location='cpu'))\n"
            "Then load 'converted.h5'"
        )
    if pickles := [name for name in visible if name.endswith(_PICKLES)]:
        raise CheckpointError(
            f"it is a directory without safetensors, and hpcshard reads no pickles such as "
            f"{pickles[0]!r}; fetch the model's safetensors, or write them with save_pretrained"
        )
    advice = f"name one of its files, such as {_some(visible)}" if visible else "it is empty"
    raise CheckpointError(f"it is a directory, and no model's: it has no {_USUAL[0]}; {advice}")


def _check_one_model(folder: str, single: str, index: str) -> None:
    """Refuse a file and an index beside it, unless it makes no difference which is read."""
    both = f"it has both {single!r} and {index!r}"
    advice = "name the one that you mean, or remove the other"
    paths = os.path.join(folder, single), os.path.join(folder, index)
    try:
        with SafetensorsReader(paths[0]) as one, IndexReader(paths[1]) as other:
            for path in paths:
                check_regular(path)
            if not any(os.path.lexists(os.path.join(folder, part)) for part in other.parts()):
                return  # transformers leaves such an index when it replaces parts by one file
            for reader in (one, other):
                reader.scan(reader.hold(reader.path), False)
            differing = _first_difference(one, other)
    except (OSError, ValueError) as error:
        raise CheckpointError(
            f"{both}, and one is unreadable ({reason(error)}); {advice}"
        ) from None
    if differing is not None:
        raise CheckpointError(f"{both}, which differ in {differing!r}; {advice}")


def _first_difference(one: Reader, other: Reader) -> str | None:
    """Name an array that two readers do not have alike, bit for bit."""
    ours, theirs = ({e.path: e for e in reader.contents.arrays} for reader in (one, other))
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            return name
    for name, entry in ours.items():
        if os.path.samefile(one.path, other.locations[name].file or other.path):
            continue
        for block in blocks_of(entry.shape, entry.block):
            data = np.empty((2, math.prod(block.shape) * entry.dtype.itemsize), np.uint8)
            one.read(entry, block, data[0])
            other.read(entry, block, data[1])
            if not np.array_equal(*data):
                return name
    return None


def _some(names: list[str]) -> str:
    return listed([*map(repr, names)], _MOST_SHOWN)

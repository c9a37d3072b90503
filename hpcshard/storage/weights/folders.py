"""Folders that are given in place of a file: a model's is read through its weights."""

import os
import re

from ..files import CheckpointError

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
    usual = [name for name in _USUAL if name in wholes]
    if usual or len(wholes) == 1:
        return os.path.join(path, (usual or wholes)[0])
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


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_SHOWN} more" if len(names) > _MOST_SHOWN else ""
    return ", ".join(map(repr, names[:_MOST_SHOWN])) + more

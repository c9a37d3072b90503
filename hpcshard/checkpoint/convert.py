"""Rewriting a file: a load and a save, stretch by stretch. Layouts are only recorded."""

import operator
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..layout.layout import Placements, layout_of, pending_op
from ..layout.mesh import ProcessMesh
from ..layout.placements import Shard, format_placements
from ..plan.boxes import block_shape
from ..storage.blocks import blocks_of
from ..storage.contents import (
    BLOCK_BYTES,
    STRINGS,
    ArrayEntry,
    Contents,
    Keys,
    ValueEntry,
    array_entry,
)
from ..storage.extras import Extras
from ..storage.files import as_path
from ..storage.formats import sink_for
from ..storage.names import paths_of
from .loading.load import Loading
from .loading.rules import Placer, replanned
from .ranks import FileRanks
from .state import value_entry, value_of
from .transfer import Portion, WriteOptions, read_portion, write_file
from .waves import Part, everything

_SHORT_STRETCH, _LONG_STRETCH = 4, 64  # blocks for each rank


def convert_file(
    source: Any, target: Any, mesh: ProcessMesh | None, rules: Mapping[str, Placements]
) -> tuple[int, int]:
    """Write ``source`` as ``target``, with all ranks; return the number of arrays and of bytes."""
    if os.fspath(target).lower().endswith((".npy", ".npz", ".json", ".nc")):
        raise ValueError(f"convert writes HDF5 or safetensors, which {target!r} does not suggest")
    with Loading("convert", None) as loading:
        loading.open(source, "direct")
        old, path = loading.contents, as_path(target)
        new: Contents = loading.agreed(
            lambda: _converted(loading, path, mesh, rules),
            lambda: {"target": path, "mesh": str(mesh), "placements": str(rules)},
        )
        if skipped := old.skipped + new.skipped:
            warnings.warn(f"left out {', '.join(skipped)}", stacklevel=2)
        new.skipped = []
        ranks = FileRanks(loading.group.channel, "write", path)
        write_file(
            ranks, sink_for(path)(path, new, Extras()), _portions(loading, new), WriteOptions()
        )
    return len(new.arrays), sum(entry.nbytes for entry in new.arrays)


def _converted(loading: Loading, target: str, mesh: ProcessMesh | None, rules: Any) -> Contents:
    """Make the new table of contents."""
    loading.choose(None)
    old, place = loading.contents, Placer(loading.contents, loading.group.mesh, mesh, rules)
    new, arrays_only = Contents("hpcshard", attrs=old.attrs), sink_for(target).arrays_only
    per_rank = [entry.keys for entry in old.entries if entry.kind == "per_rank"]
    for entry, path in zip(old.entries, paths_of([e.keys for e in old.entries]), strict=True):
        if arrays_only and any(entry.keys[: len(keys)] == keys for keys in per_rank):
            if entry.keys in per_rank:
                new.skipped.append(f"{path!r} (PerRank)")
        elif arrays_only and (isinstance(entry, ValueEntry) or entry.kind in STRINGS):
            new.skipped.append(f"{path!r} ({entry.kind})")
        elif isinstance(entry, ArrayEntry):
            keys, _, kind, shape, dtype, _, layout, attrs = entry
            if kind == "tensor" and (mesh or rules):
                layout = place(entry, everything(shape))
            if layout and pending_op(layout):
                text = format_placements(layout.placements)
                raise ValueError(f"a file holds values, so it cannot record {text}")
            new.entries.append(array_entry(keys, path, kind, shape, dtype, layout))
            if attrs:
                new.skipped.append(f"the attributes {list(attrs)} of {path!r}")
        else:
            if isinstance(entry, ValueEntry) and entry.kind == "plan":
                entry = value_entry(entry.keys, replanned(value_of(entry), place.mesh))
            new.entries.append(entry._replace(path=path))
    return new


def _portions(loading: Loading, new: Contents) -> Iterator[Portion]:
    """Load the stretches of the new arrays, as many at once as make a short one."""
    everyone, stored = loading.group.mesh, {e.keys: e for e in loading.contents.arrays}
    parts: list[Part] = []
    arrays: dict[Keys, Any] = {}

    def loaded() -> Portion:
        sources = [part._replace(entry=stored[part.entry.keys]) for part in parts]
        read_portion(loading.ranks, loading.reader, (sources, arrays))
        return parts, arrays

    held = 0
    for part in (p for e in new.arrays for p in _stretches(stored[e.keys], e, everyone)):
        if part.entry.keys in arrays or held >= _SHORT_STRETCH * BLOCK_BYTES * everyone.size:
            yield loaded()
            parts.clear()
            arrays.clear()
            held = 0
        parts.append(part)
        shape = part.layout.local_shape(loading.group.channel.rank)
        arrays[part.entry.keys] = np.empty(shape or (), part.entry.dtype)
        held += part.nbytes
    yield loaded()
    loading.check_unchanged()


def _stretches(old: ArrayEntry, new: ArrayEntry, everyone: ProcessMesh) -> Iterator[Part]:
    """Cut an array into runs of whole new blocks; long ones if the old blocks lie across them."""
    most = everyone.size * (_SHORT_STRETCH if old.block == new.block else _LONG_STRETCH)
    counts = block_shape(new.grid, most)
    for start, shape in blocks_of(new.shape, tuple(map(operator.mul, counts, new.block))):
        # The first axis that divides evenly enough keeps most blocks where they are read.
        axes = [k for k, n in enumerate(shape) if n >= min(4 * everyone.size, max(shape))]
        layout = layout_of(shape, everyone, [Shard(axes[0])] if axes else [])
        yield Part(new, tuple(map(range, start, map(operator.add, start, shape))), layout)

"""Rewriting a file: a load and a save, stretch by stretch. Layouts are only recorded."""

import operator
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
from ..storage.files import as_path
from ..storage.formats import EXPORTS, export_suffix
from ..storage.hdf5.native import NativeSink
from ..storage.names import paths_of
from ..storage.sink import Sink
from .exporting.carrying import carried, extras_in
from .loading.loading import Loading
from .loading.rules import Placer, replanned
from .moving.ranks import FileRanks
from .moving.transfer import Portion, WriteOptions, read_portion, write_file
from .moving.waves import Part, everything
from .state import value_entry, value_of

_SHORT_STRETCH, _LONG_STRETCH = 4, 64  # blocks for each rank


def convert_file(
    source: Any, target: Any, mesh: ProcessMesh | None, rules: Mapping[str, Placements]
) -> tuple[int, int]:
    """Write ``source`` as ``target``, with all ranks; return the number of arrays and of bytes."""
    path = as_path(target)
    kind = _sink_for(path)
    with Loading("convert", None) as loading:
        loading.open(source, "direct")
        old = loading.contents
        new: Contents = loading.agreed(
            lambda: _converted(loading, kind, mesh, rules),
            lambda: {"target": path, "mesh": str(mesh), "placements": str(rules)},
        )
        extras, lost = extras_in(loading.ranks, loading.reader)
        extras = carried(extras, old, new, kind)
        if skipped := old.skipped + lost + new.skipped:
            warnings.warn(f"left out {', '.join(skipped)}", stacklevel=2)
        new.skipped = []
        ranks = FileRanks(loading.group.channel, "write", path)
        write_file(ranks, kind(path, new, extras), _portions(loading, new), WriteOptions())
    return len(new.arrays), sum(entry.nbytes for entry in new.arrays)


def _sink_for(path: str) -> type[Sink]:
    """Choose as `export` does, but an HDF5 file is a checkpoint."""
    suffix = export_suffix(path)
    if not suffix and path.lower().endswith((".npz", ".json")):
        raise ValueError(
            f"convert writes checkpoints, .nc, .npy and safetensors, but {path!r} suggests none"
        )
    return NativeSink if suffix in ("", ".h5", ".hdf5") else EXPORTS[suffix]


def _converted(
    loading: Loading, sink: type[Sink], mesh: ProcessMesh | None, rules: Any
) -> Contents:
    """Make the new table of contents."""
    loading.choose(None)
    old, place = loading.contents, Placer(loading.contents, loading.group.mesh, mesh, rules)
    new, arrays_only = Contents("hpcshard", attrs=old.attrs), sink.arrays_only
    per_rank = [entry.keys for entry in old.entries if entry.kind == "per_rank"]
    for entry, path in zip(old.entries, paths_of([e.keys for e in old.entries]), strict=True):
        if arrays_only and any(entry.keys[: len(keys)] == keys for keys in per_rank):
            if entry.keys in per_rank:
                new.skipped.append(f"{path!r} (PerRank)")
        elif arrays_only and (isinstance(entry, ValueEntry) or entry.kind in STRINGS):
            new.skipped.append(f"{path!r} ({entry.kind})")
        elif isinstance(entry, ArrayEntry):
            shape, layout = entry.shape, entry.layout
            if entry.kind == "tensor" and (mesh or rules):
                layout = place(entry, everything(shape))
            if layout and pending_op(layout):
                text = format_placements(layout.placements)
                raise ValueError(f"a file holds values, so it cannot record {text}")
            new.entries.append(
                array_entry(entry.keys, path, entry.kind, shape, entry.dtype, layout)
            )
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

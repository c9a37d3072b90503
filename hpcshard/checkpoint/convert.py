"""Rewriting a file: a load and a save, part by part. Layouts are only recorded."""

import operator
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..layout.layout import Placements, layout_of, pending_op
from ..layout.mesh import ProcessMesh
from ..layout.placements import Shard, format_placements
from ..layout.values import listed
from ..plan.boxes import block_shape
from ..runtime.caller import warn
from ..runtime.process.interrupts import INTERRUPTS
from ..storage.blocks import blocks_of
from ..storage.contents import (
    BLOCK_BYTES,
    ArrayEntry,
    ContainerEntry,
    Contents,
    Entry,
    Keys,
    ValueEntry,
    array_entry,
)
from ..storage.extras import Extras
from ..storage.files import as_path
from ..storage.formats import EXPORTS, export_suffix
from ..storage.hdf5.native import NativeSink
from ..storage.names import paths_of
from ..storage.sink import Sink
from .exporting.copy_attrs import carried, extras_in, packing_attributes
from .loading.converting import ConvertingReader
from .loading.loading import Loading
from .loading.rules import Placer, replanned
from .moving.block_moves import Part, everything
from .moving.ranks import FileRanks
from .moving.transfer import Selected, WriteOptions, read_selected, write_file
from .omissions import convertible, replaces
from .save import check_checkpoint_name
from .state import value_entry, value_of

_SHORT_STRETCH, _LONG_STRETCH = 4, 64  # blocks for each rank


@INTERRUPTS
def convert_file(
    source: Any,
    target: Any,
    mesh: ProcessMesh | None,
    rules: Mapping[str, Placements],
    keys: list[str] | None = None,
) -> tuple[int, int]:
    """Write ``source`` as ``target``, with all ranks; return the number of arrays and of bytes."""
    path = as_path(target)
    kind = _sink_for(path)
    with Loading("convert", None) as loading:
        loading.open(source, "direct")
        entries: list[Entry] = loading.prepare_on_all_ranks(
            lambda: convertible(loading.contents, keys, kind),
            lambda: {
                "target": path,
                "mesh": str(mesh),
                "placements": str(rules),
                "keys": str(keys),
            },
        )
        extras, unread = extras_in(loading.ranks, loading.reader, entries)
        reader = ConvertingReader(loading.reader)

        def prepare() -> tuple[Sink, list[Entry], list[str]]:
            decoded = {e.path for e in entries if _needs_decoding(e, extras, kind)}
            old = _as_read(loading, reader, entries, decoded)
            new = _converted(loading, old, mesh, rules)
            kept, lost = carried(extras, old, new, kind, decoded)
            try:
                sink = kind(path, new, kept)
            except (TypeError, ValueError) as error:
                raise type(error)(f"{error}; --keys chooses the items to convert") from None
            _check_losses(loading, path, entries, unread + lost, is_chosen=keys is not None)
            return sink, old, unread + lost

        sink, old, lost = loading.prepare_on_all_ranks(prepare)
        ranks = FileRanks(loading.members.group, "write", path)
        write_file(ranks, sink, _portions(loading, reader, old, sink.contents), WriteOptions())
    if lost:
        warn(f"left out {listed(lost)}")
    return len(sink.contents.arrays), sum(entry.nbytes for entry in sink.contents.arrays)


def _sink_for(path: str) -> type[Sink]:
    """Choose as `export` does, but an HDF5 file is a checkpoint."""
    if (suffix := export_suffix(path)) not in ("", ".h5", ".hdf5"):
        return EXPORTS[suffix]
    try:
        check_checkpoint_name(path)
    except ValueError:
        raise ValueError(
            f"convert writes checkpoints, .nc, .npy and safetensors, but {path!r} suggests none"
        ) from None
    return NativeSink


def _needs_decoding(entry: Entry, extras: Extras, sink: type[Sink]) -> bool:
    """Tell whether the new format has no room for what gives an array's numbers their meaning."""
    return not all(sink.holds(entry, *item) for item in packing_attributes(entry, extras).items())


def _as_read(
    loading: Loading, reader: ConvertingReader, entries: list[Entry], decoded: set[str]
) -> list[Entry]:
    """Have a reader decode some arrays, and return the entries by which to read them all."""
    found = []
    for entry in entries:
        if (
            entry.path in decoded
            and isinstance(entry, ArrayEntry)
            and (how := loading.packing(entry))
        ):
            entry = reader.convert(entry, how, how.decoded, everything(entry.shape))
        found.append(entry)
    return found


def _converted(
    loading: Loading, old: list[Entry], mesh: ProcessMesh | None, rules: Any
) -> Contents:
    """Make the new table of contents."""
    place = Placer(loading.contents, loading.members.mesh, mesh, rules)
    new = Contents("hpcshard", attrs=loading.contents.attrs)
    lengths = Counter(entry.keys[:-1] for entry in old[1:])
    for entry, path in zip(old, paths_of([entry.keys for entry in old]), strict=True):
        if isinstance(entry, ArrayEntry):
            shape, layout = entry.shape, entry.layout
            if entry.kind == "tensor" and (mesh or rules):
                layout = place(entry, everything(shape))
            if layout and pending_op(layout):
                text = format_placements(layout.placements)
                raise ValueError(f"a file holds values, so it cannot record {text}")
            entry = array_entry(entry.keys, path, entry.kind, shape, entry.dtype, layout)
        elif isinstance(entry, ValueEntry) and entry.kind == "plan":
            entry = value_entry(entry.keys, replanned(value_of(entry), place.mesh))
        elif isinstance(entry, ContainerEntry) and lengths[entry.keys] < entry.length:
            entry = ContainerEntry(entry.keys, path)  # a dict by index, as from load
        new.entries.append(entry._replace(path=path))
    return new


def _check_losses(
    loading: Loading, target: str, entries: list[Entry], lost: list[str], *, is_chosen: bool
) -> None:
    """Go without attributes and names only if ``--keys`` has asked for the items themselves."""
    contents, kept = loading.contents, {entry.keys for entry in entries}
    others = [e.path for e in contents.entries if e.keys not in kept] + list(contents.unread)
    if (gone := [*map(repr, others), *lost]) and replaces(target, loading.reader):
        raise ValueError(
            f"{target!r} would replace the file that is being converted, but without "
            f"{listed(gone)}; give the new file another name"
        )
    if lost and not is_chosen:
        raise ValueError(
            f"the conversion would drop {listed(lost)}, for which {target!r} has no room; "
            "with --keys, such as --keys '*', the items are converted without these"
        )


def _portions(
    loading: Loading, reader: ConvertingReader, old: list[Entry], new: Contents
) -> Iterator[Selected]:
    """Load the new arrays in parts of bounded size. Small arrays are loaded together."""
    everyone, stored = loading.members.mesh, {e.keys: e for e in loading.contents.arrays}
    read = {entry.keys: entry for entry in old if isinstance(entry, ArrayEntry)}
    parts: list[Part] = []
    arrays: dict[Keys, Any] = {}

    def loaded() -> Selected:
        sources = [part._replace(entry=read[part.entry.keys]) for part in parts]
        read_selected(loading.ranks, reader, (sources, arrays))
        return parts, arrays

    held = 0
    for part in (p for e in new.arrays for p in _stretches(stored[e.keys], e, everyone)):
        if part.entry.keys in arrays or held >= _SHORT_STRETCH * BLOCK_BYTES * everyone.size:
            yield loaded()
            parts.clear()
            arrays.clear()
            held = 0
        parts.append(part)
        shape = part.layout.local_shape(loading.members.group.rank)
        arrays[part.entry.keys] = np.empty(shape or (), part.entry.dtype)
        held += part.nbytes
    yield loaded()
    loading.check_unchanged()


def _stretches(old: ArrayEntry, new: ArrayEntry, everyone: ProcessMesh) -> Iterator[Part]:
    """Cut an array into runs of whole new blocks; long ones if the old blocks lie across them."""
    in_order = old.block == array_entry((), "", old.kind, old.shape, old.dtype).block
    most = everyone.size * (_SHORT_STRETCH if in_order else _LONG_STRETCH)
    counts = block_shape(new.grid, most)
    for start, shape in blocks_of(new.shape, tuple(map(operator.mul, counts, new.block))):
        # The first axis that divides evenly enough keeps most blocks where they are read.
        axes = [k for k, n in enumerate(shape) if n >= min(4 * everyone.size, max(shape))]
        layout = layout_of(shape, everyone, [Shard(axes[0])] if axes else [])
        yield Part(new, tuple(map(range, start, map(operator.add, start, shape))), layout)

"""Rewriting a file block by block. No rank holds a tensor, so its layout is only recorded."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..layout.layout import Layout, Placements, pending_op
from ..layout.mesh import ProcessMesh
from ..layout.placements import format_placements
from ..plan.boxes import block_shape, blocks
from ..plan.steps import slices
from .blocks import blocks_meeting
from .contents import ARRAYS, Contents, Entry, array_node
from .drivers import Driver
from .errors import CheckpointError, Crew
from .files import as_path
from .load import Loading
from .names import paths_of
from .rules import Placer, replanned
from .state import value_node, value_of
from .writing import Writer, is_safetensors, write_file

_CHECK_EVERY = 16  # stretches of each rank
_LONG_STRETCH = 64  # blocks


def convert_file(
    source: Any, target: Any, mesh: ProcessMesh | None, rules: Mapping[str, Placements]
) -> tuple[int, int]:
    """Write ``source`` as ``target``, with all ranks; return the number of arrays and of bytes."""
    if os.fspath(target).lower().endswith((".npy", ".npz", ".json", ".nc")):
        raise ValueError(f"convert writes HDF5 or safetensors, which {target!r} does not suggest")
    loading = Loading("convert", None)
    loading.open(source, "direct")
    old, path = loading.contents, as_path(target)
    new, pairs = loading.agreed(
        lambda: _converted(
            old,
            Placer(old, loading.group.mesh, mesh, rules),
            is_safetensors(path),
            bool(mesh or rules),
        ),
        lambda: {"target": path, "mesh": str(mesh), "placements": str(rules)},
    )
    if skipped := old.skipped + new.skipped:
        warnings.warn(f"left out {', '.join(skipped)}", stacklevel=2)
    new.skipped = []
    crew = Crew(loading.group.channel, "write", path)
    write_file(crew, new, functools.partial(_copy, as_path(source), pairs))
    return len(pairs), sum(entry.nbytes for entry, _ in pairs)


def _converted(
    old: Contents, place: Placer, tensors_only: bool, placing: bool
) -> tuple[Contents, list[tuple[Entry, Entry]]]:
    """Make the new table of contents, and pair each old array with its new entry."""
    new, pairs = Contents("hpcshard", []), []
    per_rank = [entry.keys for entry in old.entries if entry.kind == "per_rank"]
    for entry, path in zip(old.entries, paths_of([e.keys for e in old.entries]), strict=True):
        if tensors_only and any(entry.keys[: len(keys)] == keys for keys in per_rank):
            if entry.keys in per_rank:
                new.skipped.append(f"{path!r} (PerRank)")
        elif entry.kind in ARRAYS:
            node = array_node(entry.kind, entry.shape, entry.node["dtype"])
            layout = old.layout(entry.node)
            if entry.kind == "tensor" and placing:
                layout = place(entry, tuple(map(range, entry.shape)))
            new.entries.append(Entry(entry.keys, path, node | _recorded(new, layout)))
            pairs.append((entry, new.entries[-1]))
            if attrs := entry.node.get("attrs"):
                new.skipped.append(f"the attributes {list(attrs)} of {path!r}")
        elif tensors_only and entry.kind not in ("dict", "list", "tuple"):
            new.skipped.append(f"{path!r} ({entry.kind})")
        else:
            node = {
                key: entry.node[key]
                for key in ("kind", "length", "value", "attrs")
                if key in entry.node
            }
            if entry.kind == "plan":
                node = value_node(replanned(value_of(node), place.mesh))
            new.entries.append(Entry(entry.keys, path, node))
    return new, pairs


def _recorded(contents: Contents, layout: Layout | None) -> dict[str, str]:
    if layout is not None and pending_op(layout):
        raise ValueError(
            f"a file holds values, so it cannot record {format_placements(layout.placements)}"
        )
    return {} if layout is None else contents.record(layout)


def _copy(source: str, pairs: list[tuple[Entry, Entry]], writer: Writer) -> None:
    """Give each rank every p-th stretch of the new file, to piece together from the old."""
    crew = writer.crew
    stretches = ((old, new, box) for old, new in pairs for box in _stretches(old, new))
    with contextlib.closing(Driver(source)) as reader:
        for turn, (old, new, box) in enumerate(stretches):
            if turn % (_CHECK_EVERY * crew.channel.size) == 0:
                writer.check()
            if turn % crew.channel.size == crew.channel.position and not crew.failure:
                with crew.attempt():
                    _write(writer, new, box, _read(reader, source, old, box))
            writer.progress.update(math.prod(map(len, box)) * new.dtype.itemsize)


def _write(writer: Writer, new: Entry, box: tuple[range, ...], data: np.ndarray) -> None:
    for block, start in blocks_meeting(new, box):
        part = data[slices(start, block.shape)]
        writer.write([(new, block, part.astype(new.raw_dtype, copy=False))])
    writer.settle()


def _stretches(old: Entry, new: Entry) -> Iterator[tuple[range, ...]]:
    """Yield boxes of whole new blocks; long ones if the old blocks lie across them."""
    block = new.node["block"]
    grid = tuple(-(-extent // step) for extent, step in zip(new.shape, block, strict=True))
    same = old.node["block"] == block and "fortran" not in old.node
    counts = block_shape(grid, 1 if same else _LONG_STRETCH)
    for start, shape in blocks(new.shape, tuple(map(operator.mul, counts, block))):
        yield tuple(range(at, at + n) for at, n in zip(start, shape, strict=True))


def _read(reader: Driver, source: str, old: Entry, box: tuple[range, ...]) -> np.ndarray:
    data = np.empty(tuple(map(len, box)), old.raw_dtype)
    for block, start in blocks_meeting(old, box):
        raw = np.empty(block.shape, old.raw_dtype)
        try:
            reader.read(old, block, raw)
        except CheckpointError as error:
            raise CheckpointError(f"in {source!r}, {error}") from error
        part = (raw.T if "fortran" in old.node else raw)[block.view]
        data[slices(start, part.shape)] = part
    return data

"""``inspect`` and ``verify``: looking at a file, without MPI."""

from __future__ import annotations

import argparse
from typing import Any

from ..checkpoint.state import value_of, value_summary
from ..layout.placements import format_placements
from ..layout.records import layout_record
from ..plan.description import format_bytes
from ..storage.contents import STRINGS, ArrayEntry, ContainerEntry, Contents, ValueEntry
from ..storage.files import as_path
from ..storage.formats import reading
from .output import counted, say, say_json, say_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of both commands."""
    parser.add_argument(
        "file",
        metavar="FILE",
        help="a checkpoint; an HDF5, netCDF, safetensors or .npy file; or a Zarr store",
    )


def inspect(args: argparse.Namespace) -> int:
    """List a file's tensors, layouts, plans and values."""
    with reading(as_path(args.file)) as reader:
        contents = reader.contents
    items = [entry for entry in contents.entries if not isinstance(entry, ContainerEntry)]
    skipped = [f"{path!r} ({why})" for path, why in contents.unread.items()]
    if args.json:
        records = [_record(entry) | _dims(contents, entry) for entry in items]
        say_json({"format": contents.format, "items": records, "skipped": skipped})
        return 0
    say(f"{args.file}: {contents.format}, {_amount(contents)}", "")
    rows = [_row(entry, contents.dims.get(entry.path, ())) for entry in items]
    say_table([["path", "dtype", "shape", "size", "layout or value"], *rows])
    say(*(f"skipped {text}" for text in skipped))
    return 0


def verify(args: argparse.Namespace) -> int:
    """Read a whole file, check its checksums, and name what is damaged."""
    with reading(as_path(args.file), thorough=True) as reader:
        damage = [{"path": path, "problem": problem} for path, problem in reader.find_damage()]
    contents, checksummed = reader.contents, reader.contents.format == "hpcshard"
    if args.json:
        say_json({"ok": not damage, "checksums": checksummed, "damage": damage})
    elif damage:
        say(*(f"{args.file}: {found['problem']}" for found in damage))
    else:
        verdict = (
            "all checksums are right"
            if checksummed
            else "readable, but it has no checksums of ours"
        )
        say(f"{args.file}: {_amount(contents)}; {verdict}")
    return int(bool(damage))


def _amount(contents: Contents) -> str:
    arrays = contents.arrays
    return f"{counted(len(arrays), 'array')}, {format_bytes(sum(e.nbytes for e in arrays))}"


def _dims(contents: Contents, entry: ArrayEntry | ValueEntry) -> dict[str, Any]:
    return {"dims": contents.dims[entry.path]} if entry.path in contents.dims else {}


def _row(entry: ArrayEntry | ValueEntry, dims: tuple[str, ...]) -> list[str]:
    if isinstance(entry, ArrayEntry):
        if entry.kind in STRINGS:
            return [entry.path, entry.kind, "", format_bytes(entry.nbytes), f"a long {entry.kind}"]
        layout = entry.layout
        place = f"{format_placements(layout.placements)} on {layout.mesh}" if layout else ""
        axes = (
            f"{name}: {n}" if name else str(n) for name, n in zip(dims, entry.shape, strict=False)
        )
        shape = f"({', '.join(axes)})" if dims else str(entry.shape)
        return [entry.path, str(entry.dtype), shape, format_bytes(entry.nbytes), place]
    if entry.kind != "plan":
        return [entry.path, entry.kind, "", "", value_summary(entry)]
    plan = value_of(entry)
    before = format_placements(plan.src.placements)
    if plan.src.mesh != plan.dst.mesh:
        before += f" on {plan.src.mesh}"
    after = f"{format_placements(plan.dst.placements)} on {plan.dst.mesh}"
    return [entry.path, str(plan.dtype), str(plan.src.shape), "", f"plan from {before} to {after}"]


def _record(entry: ArrayEntry | ValueEntry) -> dict[str, Any]:
    record: dict[str, Any] = {"path": entry.path, "kind": entry.kind}
    if isinstance(entry, ArrayEntry):
        layout = entry.layout
        record |= {"dtype": str(entry.dtype), "shape": entry.shape, "bytes": entry.nbytes}
        return record | {"layout": layout and layout_record(layout)}
    value = value_of(entry)
    exact = entry.kind in ("int", "float") and abs(value) < 1e300  # else JSON has no such number
    return record | {"value": value if exact else entry.value}

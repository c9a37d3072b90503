"""``convert``: any file that `load` reads, as a checkpoint or in a format of `export`."""

from __future__ import annotations

import argparse

from ..checkpoint.convert import convert_file
from ..engine.operation import Callers, collective_errors
from ..layout.placements import Placement, parse_placements
from ..plan.description import format_bytes
from ..runtime.job import current_job
from .arguments import parse_mesh
from .output import counted, say, say_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments."""
    parser.add_argument("source", metavar="IN")
    parser.add_argument(
        "target",
        metavar="OUT",
        help="a checkpoint, unless it ends in .nc, .npy, .safetensors or .safetensors.index.json",
    )
    parser.add_argument(
        "--keys",
        action="append",
        metavar="PATTERN",
        help="convert only the items that match, with the attributes that OUT has room for; "
        "repeatable",
    )
    parser.add_argument("--mesh", help="to record, as dp=2,mp=-1; it may be larger than this job")
    parser.add_argument(
        "--place",
        action="append",
        default=[],
        metavar="PATTERN=PLACEMENTS",
        help="to record for the tensors that match, as 'model/*=R,S1'; repeatable; first one wins",
    )


def convert(args: argparse.Namespace) -> int:
    """Rewrite a file in bounded memory; under mpiexec or srun, the ranks share the work."""
    job = current_job()
    with collective_errors("convert", Callers(range(job.size))):
        mesh = parse_mesh(args.mesh, job.size) if args.mesh else None
        rules: dict[str, list[Placement]] = {}
        for text in args.place:
            rules.setdefault(*_parse_rule(text))
    arrays, nbytes = convert_file(args.source, args.target, mesh, rules, args.keys)
    if job.rank == 0 and args.json:
        say_json({"file": args.target, "arrays": arrays, "bytes": nbytes})
    elif job.rank == 0:
        say(f"{args.target}: {counted(arrays, 'array')}, {format_bytes(nbytes)}")
    return 0


def _parse_rule(text: str) -> tuple[str, list[Placement]]:
    """Split at the last "=" outside parentheses, as a path and ``sections=`` have them too."""
    depth = 0
    for at in reversed(range(len(text))):
        if text[at] == ")":
            depth += 1
        elif text[at] == "(":
            depth -= 1
        elif text[at] == "=" and not depth:
            return text[:at].strip(), parse_placements(text[at + 1 :])
    raise ValueError(
        f"cannot read --place {text!r}; write it as 'PATTERN=PLACEMENTS', such as '*=R,S1'"
    )

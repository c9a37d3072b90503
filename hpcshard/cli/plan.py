"""``plan``: what a reshard would cost, for any number of ranks, without MPI."""

from __future__ import annotations

import argparse

from ..layout.layout import Layout
from ..layout.placements import parse_placements
from ..plan.description import cost_of, describe, shown_ranks
from ..plan.reshard_plan import plan_record, plan_reshard
from ..plan.tables import ranks_of
from ..storage.files import as_path
from .arguments import check_count, parse_bytes, parse_dtype, parse_mesh, parse_shape
from .output import say, say_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments."""
    add = parser.add_argument
    add("--shape", required=True, help="of the whole array, as 4096x4096")
    add("--dtype", default="float32", help="as int8 or bf16; default: float32")
    add("--mesh", required=True, help="as dp=2,mp=4 or 2x4")
    add(
        "--from",
        dest="src",
        required=True,
        metavar="PLACEMENTS",
        help="one for each mesh dimension, as S0,R",
    )
    add("--to", dest="dst", required=True, metavar="PLACEMENTS")
    add("--to-mesh", metavar="MESH", help="if it is another; 2x4@8 starts at rank 8")
    add("--ranks", type=int, metavar="N", help="the job's size, for a mesh size of -1")
    add("--ranks-per-node", type=int, metavar="N")
    add("--max-buffer-bytes", metavar="SIZE", help="default: 64MiB")
    add("--rank", type=int, action="append", metavar="N", help="show this rank; may be repeated")
    add("--plot", metavar="FILE", help="draw both layouts and the traffic, as PNG, SVG or PDF")


def plan(args: argparse.Namespace) -> int:
    """Show who holds what before and after a reshard, and its bytes, messages and memory."""
    check_count(args.ranks, "--ranks")
    check_count(args.ranks_per_node, "--ranks-per-node")
    shape, mesh = parse_shape(args.shape), parse_mesh(args.mesh, args.ranks)
    recipe = plan_reshard(
        Layout(shape, mesh, parse_placements(args.src)),
        Layout(
            shape,
            parse_mesh(args.to_mesh, args.ranks) if args.to_mesh else mesh,
            parse_placements(args.dst),
        ),
        parse_dtype(args.dtype),
        max_buffer_bytes=parse_bytes(args.max_buffer_bytes) if args.max_buffer_bytes else None,
        ranks_per_node=args.ranks_per_node,
    )
    shown, members = (
        list(dict.fromkeys(args.rank or shown_ranks(recipe))),
        ranks_of(recipe.src, recipe.dst),
    )
    if strangers := [rank for rank in shown if rank not in members]:
        raise ValueError(f"rank {strangers[0]} is in neither mesh")
    if args.plot:
        from .plot import draw

        draw(recipe, as_path(args.plot))
    if not args.json:
        say(*describe(recipe, shown).split("\n"))
        return 0
    costs = [cost_of(recipe, rank)._asdict() for rank in shown]
    say_json({"plan": plan_record(recipe), "rank_count": len(members), "ranks": costs})
    return 0

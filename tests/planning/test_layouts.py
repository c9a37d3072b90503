"""Meshes, placements, layouts and plans as values."""

import json
import pickle
import random

import numpy as np
import oracle
import pytest
from launching import DATA

import hpcshard as hs
from hpcshard.layout.mesh import row_major_mesh
from hpcshard.layout.placements import format_placements, parse_placements
from hpcshard.layout.records import layout_from, layout_record

MESH = hs.ProcessMesh([[2, 4, 5], [0, 1, 3]], ["x", "y"])
R, S0, S1 = hs.Replicate(), hs.Shard(0), hs.Shard(1)


def test_meshes_behave_as_paddles():
    def decode(arg):
        if not isinstance(arg, dict):
            return arg
        if "ids" in arg:
            return hs.ProcessMesh(**arg)
        return slice(*arg["slice"]) if "slice" in arg else tuple(map(decode, arg["tuple"]))

    def run(case):
        args = [decode(arg) for arg in case["args"]]
        if case["op"] == "create_mesh":
            return row_major_mesh(*args, 1)
        mesh = hs.ProcessMesh(case["ids"], case["dim_names"])
        method = {"getitem": "__getitem__", "eq": "__eq__"}.get(case["op"], case["op"])
        return mesh if method == "construct" else getattr(mesh, method)(*args)

    for case in json.loads((DATA / "paddle_meshes.json").read_text())["cases"]:
        if "rank" in case:  # these run on 32 real ranks
            continue
        if case["expect"] == "error":
            with pytest.raises((ValueError, TypeError, IndexError)):
                run(case)
        else:
            found = run(case)
            assert {key: getattr(found, key, found) for key in case["expect"]} == case["expect"]


def test_a_mesh_is_an_immutable_value():
    ids = np.arange(6).reshape(2, 3)
    mesh = hs.ProcessMesh(ids)
    ids[0, 0] = 9
    mesh.shape.append(1)
    assert (mesh.shape, mesh.size, mesh.dim_names, mesh.process_ids[0]) == (
        [2, 3],
        6,
        ["d0", "d1"],
        0,
    )
    with pytest.raises(ValueError, match="read-only"):
        mesh.mesh[0, 0] = 1
    assert {mesh: 1}[hs.ProcessMesh([[0, 1, 2], [3, 4, 5]], ["a", "b"])] and mesh != MESH
    assert pickle.loads(pickle.dumps(MESH)).dim_names == ["x", "y"]


def test_slicing_and_finding():
    assert (MESH[:, 1:3].process_ids, MESH[-1, 0].process_ids, MESH[0].dim_names) == (
        [4, 5, 1, 3],
        [0],
        ["y"],
    )
    assert MESH.get_mesh_with_dim("y").process_ids == [2, 0, 4, 1, 5, 3]
    assert (MESH.coordinate(3), MESH.coordinate(9), 4 in MESH, 6 in MESH) == (
        (1, 2),
        None,
        True,
        False,
    )
    assert (MESH.get_dim_size("y"), MESH.get_rank_by_dim_and_process_id("y", 1)) == (3, 1)
    assert [row.process_ids for row in MESH] == [[2, 4, 5], [0, 1, 3]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: hs.ProcessMesh([0, 0]), "rank 0 is repeated"),
        (lambda: hs.ProcessMesh([0.5]), "must be integers"),
        (lambda: hs.ProcessMesh([[0, 1], [2]]), "equal lengths"),
        (lambda: hs.ProcessMesh([0], "x"), "list of strings"),
        (lambda: MESH[0, 0, 0], "too many"),
        (lambda: row_major_mesh({"a": 10**6, "b": 10**6}, 1), "at most 16777216 ranks"),
        (lambda: row_major_mesh([2, 2], 4), r"\(name, size\) pairs"),
        (lambda: hs.DistAttr(MESH, ["x", "x"]), "used twice"),
        (lambda: hs.DistAttr(MESH, ["z"]), "names from"),
        (lambda: hs.Layout((4,), hs.DistAttr(MESH, [None, None])), "more entries"),
        (lambda: hs.Layout((-1,), MESH, []), "at least 0"),
        (lambda: hs.Layout((2**40, 2**40), MESH, []), r"2\*\*58 elements"),
        (lambda: hs.Layout((4,), MESH, [hs.Shard(0, sizes=(1, 2))]), "add up to 4"),
        (
            lambda: hs.Layout((4,), MESH, [hs.Shard(0, sizes=(4,))]),
            "one size for each of the 2 ranks",
        ),
        (
            lambda: hs.Layout((4,), MESH, [hs.Shard(0, sections=(1, 2))]),
            "add up to the axis's length",
        ),
        (
            lambda: hs.Layout((4,), MESH, [hs.Shard(0, sections=(2, 2))]).box(0),
            r"use boxes\(rank\)",
        ),
        (lambda: hs.Shard(0, sizes=(1,), sections=(1,)), "not both"),
        (lambda: hs.Shard(0, sizes=(1,), unit=1), "sizes or unit, not both"),
        (lambda: hs.Shard(0, unit=0), "unit must be at least 1"),
        (lambda: parse_placements("S(0, unit=(2, 3))"), "unit is one number"),
        (lambda: parse_placements("S(0, units=2)"), "not units"),
        (lambda: row_major_mesh({"a": -1, "b": 4, "c": -1}, 6), "6 ranks do not fill"),
        (lambda: row_major_mesh({"a": -1, "b": -1}, 10**18), "at most 16777216 ranks"),
        (lambda: hs.ProcessMesh.from_comm([0, 1]), "needs an mpi4py intracommunicator"),
        (lambda: hs.Shard(1.0), "must be an integer"),
        (
            lambda: hs.plan_reshard(hs.Layout(1, MESH, []), hs.Layout(2, MESH, []), "f4"),
            "keeps the shape",
        ),
        (
            lambda: hs.plan_reshard(*[hs.Layout(10**9, MESH, [])] * 2, "f4", max_buffer_bytes=64),
            "counts bytes",
        ),
        (lambda: parse_placements("S0,Q"), "from 'q' on"),
    ],
)
def test_mistakes_are_explained(make, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        make()


def test_boxes_match_numpys_splits_and_survive_a_record():
    rng = random.Random(0)
    for _ in range(200):
        layout = oracle.random_case(rng, 8)[0]
        whole = oracle.numbered(layout.shape)
        assert layout_from(json.loads(json.dumps(layout_record(layout)))) == layout
        for rank in range(8):
            expected = oracle.part(whole, layout, rank)
            assert layout.local_shape(rank) == getattr(expected, "shape", None)
            held = [value for box in layout.boxes(rank) for value in np.ravel(whole[box])]
            assert sorted(held) == ([] if expected is None else sorted(expected.ravel()))


@pytest.mark.parametrize(
    ("length", "placements", "expected"),
    [
        (192, [hs.Shard(0, unit=64)], [128, 64]),
        (130, [hs.Shard(0, unit=64)], [128, 2]),
        (64, [hs.Shard(0, unit=10**30)], [64, 0]),
        (768, [hs.Shard(0, sections=(384, 192, 192), unit=64)], [192 + 128 + 128, 192 + 64 + 64]),
        (192, [hs.Shard(0, unit=64), S0], [64, 64, 32, 32]),
        (192, [S0, hs.Shard(0, unit=64)], [64, 64, 64, 0]),
    ],
)
def test_units_stay_whole(length, placements, expected):
    mesh = hs.ProcessMesh(np.arange(len(expected)).reshape([2] * len(placements)))
    layout = hs.Layout(length, mesh, placements)
    assert [layout.local_shape(rank)[0] for rank in mesh.process_ids] == expected


@pytest.mark.parametrize(
    ("sizes", "ranks", "expected"),
    [
        ([-1, -1], 6, [3, 2]),
        ([-1, -1], 7, [7, 1]),
        ([-1, -1], 72, [9, 8]),
        ([-1, 3, -1], 6, [2, 3, 1]),
        ([-1, -1, -1], 1, [1, 1, 1]),
        ([-1, -1, -1], 100_000, [50, 50, 40]),
    ],
)
def test_open_sizes_are_as_equal_as_can_be(sizes, ranks, expected):
    assert row_major_mesh(zip("xyz", sizes, strict=False), ranks).shape == expected


def test_layouts_are_padded_and_compare_names():
    layout = hs.Layout([6, 4], MESH, [hs.Shard(-1)])
    assert (layout.placements, layout.box(0), layout.box(9)) == (
        [S1, R],
        (slice(0, 6), slice(2, 4)),
        None,
    )
    assert layout == hs.Layout((6, 4), hs.DistAttr(MESH, [None, "x"]))
    assert layout != hs.Layout((6, 4), hs.ProcessMesh(MESH.mesh), [S1])


@pytest.mark.parametrize(
    "text",
    [
        "S1,R",
        "s(1), r",
        "Shard(1),Replicate()",
        " [ S( 1 ) , R ] ",
        "S1 R",
        "shard(dim=1), replicate,",
    ],
)
def test_placements_as_people_type_them(text):
    assert parse_placements(text) == [S1, R]


def test_placements_read_back_as_they_print():
    placements = [
        hs.Shard(-1, sizes=[3], order=2),
        hs.Partial(hs.ReduceOp.MAX),
        hs.Shard(0, sections=(1, 2)),
        hs.Shard(0, sections=(4, 2), unit=2),
    ]
    assert (
        parse_placements(format_placements(placements))
        == parse_placements(repr(placements))
        == placements
    )


def test_a_plan_prints_for_people():
    mesh = hs.ProcessMesh([0, 1], ["x"])
    plan = hs.plan_reshard(hs.Layout((5, 4), mesh, [S0]), hs.Layout((5, 4), mesh, [S1]), "float32")
    assert str(plan).splitlines() == [
        "Reshard (5, 4) float32",
        "  from [S(0)] on (x=2) of ranks 0-1",
        "  to   [S(1)] on (x=2) of ranks 0-1",
        "rank  before      after       sends  receives  messages out/in  buffer",
        "0     [0:3, 0:4]  [0:5, 0:2]  24 B   16 B      1/1              48 B",
        "1     [3:5, 0:4]  [0:5, 2:4]  16 B   24 B      1/1              48 B",
        "40 B move between ranks",
    ]
    assert (plan.bytes_sent(0), plan.reverse().bytes_sent(0), plan.bytes_sent(7)) == (24, 16, 0)
    assert plan.reverse().reverse() == plan == pickle.loads(pickle.dumps(plan))

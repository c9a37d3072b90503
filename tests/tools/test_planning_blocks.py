"""``hpcshard plan`` with block-cyclic layouts, units and open mesh sizes."""

import json

from launching import succeed


def test_blocks_are_outlined_and_drawn_without_listing_them(tmp_path):
    placements = "--from", "S(0, block=1), s(1,block=2)", "--to", "S(0, unit=3000)"
    mesh = "--mesh", "x=-1,y=-1", "--ranks", 6, "--rank", 3
    picture = tmp_path / "plan.png"
    args = "plan", "--shape", "8000x8000", *mesh, *placements
    (found,) = json.loads(succeed(None, "-m", "hpcshard", *args, "--json"))["ranks"]
    assert found["before"] == [[[1, 8000, 1, 3], [2, 8000, 2, 4]]]
    assert found["after"] == [[[3000, 6000], [0, 8000]]]
    table = succeed(None, "-m", "hpcshard", *args, "--plot", picture)
    assert "[1:8000 (1 of every 3), 2:8000 (2 of every 4)]" in table
    assert picture.read_bytes().startswith(b"\x89PNG")

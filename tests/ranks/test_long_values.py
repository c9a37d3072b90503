"""Long strings and bytes, which are stored as arrays."""

import tracemalloc

import numpy as np
import pytest
from job import RANK, ranks

import hpcshard as hs
from hpcshard.checkpoint.convert import convert_file

pytestmark = pytest.mark.once

BYTES, TEXT = bytes(range(256)) * 300, "aé\ud800\0" * 20_000


def test_they_come_back_as_they_were(shared):
    state = {"bytes": BYTES, "text": TEXT, "own": hs.PerRank(BYTES * (RANK + 1)), "x": np.ones(4)}
    hs.save(path := shared / "a.h5", state, async_op=True).wait()
    convert_file(path, shared / "b.h5", None, {})
    for loaded in (
        hs.load(path, index={"*": np.s_[:2]}),
        hs.load(shared / "b.h5"),
        hs.load_into(path, {"bytes": b"", "text": "", "own": hs.PerRank(b""), "x": np.ones(4)}),
    ):
        assert (type(loaded["bytes"]), loaded["bytes"], loaded["text"]) == (bytes, BYTES, TEXT)
        assert loaded["own"].value == BYTES * (RANK + 1)
    assert list(hs.read_metadata(path)) == ["x"]
    with pytest.raises(TypeError, match="'b' is bytes"):
        hs.save(shared / "a.safetensors", {"b": BYTES})


@ranks(2)
def test_ranks_must_agree_on_them(shared):
    with pytest.raises(hs.RankError, match="a long bytes.*PerRank"):
        hs.save(shared / "a.h5", {"b": BYTES + bytes([RANK])})


def test_they_take_about_twice_their_size(shared):
    value = bytes(32 << 20)
    tracemalloc.start()
    try:
        hs.save(shared / "a.h5", {"b": value})
        loaded = hs.load(shared / "a.h5")["b"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert loaded == value and peak < 2.5 * len(value)


def test_an_empty_array_of_a_vast_shape(shared):
    hs.save(shared / "a.h5", {"x": np.empty((0, 1 << 57), "u1")})
    assert hs.load(shared / "a.h5")["x"].shape == (0, 1 << 57)

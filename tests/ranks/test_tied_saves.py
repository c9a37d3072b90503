"""A large array that a state has under several keys is copied and stored once."""

import tracemalloc

import h5py
import numpy as np
import oracle
import pytest
from job import LAST, RANK, S0, S1, SIZE, check, check_tensor, line, put, ranks

import hpcshard as hs

WHOLE = oracle.numbered((2, 300_000))


def tensor(placement=S0):
    return hs.shard_tensor(WHOLE, line(), [placement])


@pytest.mark.parametrize("async_op", [False, True])
def test_its_later_names_are_links(shared, async_op, driver):
    x, plain = tensor(), put(WHOLE)
    state = {"x": x, "more": {"x": x, "é": [x, plain]}, "plain": plain}
    hs.save(shared / "a.h5", state, async_op=async_op, driver="auto" if async_op else driver).wait()
    assert 2 < (shared / "a.h5").stat().st_size / WHOLE.nbytes < 2.1
    with h5py.File(shared / "a.h5") as file:
        check(file["more/é/0"][()], WHOLE)
    loaded = hs.load(shared / "a.h5", driver=driver)
    for found in (loaded["x"], loaded["more"]["x"], loaded["more"]["é"][0]):
        check_tensor(found, WHOLE)
    check(loaded["plain"], WHOLE)
    hs.save(shared / "a.safetensors", state, async_op=async_op).wait()
    assert (shared / "a.safetensors").stat().st_size > 5 * WHOLE.nbytes


@ranks(2)
def test_memory_that_only_some_ranks_share_is_stored_twice(shared):
    x, expected = tensor(S1), WHOLE.copy()
    expected[:, x.layout.box(LAST)[1]] += 1
    y = hs.dtensor_from_local(x.local + 1 if RANK == LAST else x.local, line(), [S1], shape=x.shape)
    reversed_ = hs.dtensor_from_local(x.local, hs.ProcessMesh(range(SIZE)[::-1]), [S1])
    hs.save(shared / "a.h5", {"x": x, "y": y, "reversed": reversed_})
    loaded = hs.load(shared / "a.h5")
    check_tensor(loaded["y"], expected)
    check(loaded["reversed"].local, WHOLE[x.layout.box(RANK)])


@pytest.mark.once
def test_an_asynchronous_save_copies_it_once(shared):
    array = np.ones(8 << 20)
    tracemalloc.start()
    hs.save(shared / "a.h5", [array] * 3, async_op=True).wait()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * array.nbytes

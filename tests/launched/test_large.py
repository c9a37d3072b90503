"""More than 2 GiB at once, which MPI libraries without large counts cannot name."""

import pytest
from launching import code, succeed

pytestmark = pytest.mark.slow

PATTERN = """
    def pattern(start, stop):
        period = np.arange(251, dtype=np.uint8)
        return np.tile(np.roll(period, -start % 251), (stop - start) // 251 + 1)[: stop - start]

    def check(array):
        for at in range(0, len(array), 1 << 27):
            part = array[at : at + (1 << 27)]
            assert (part == pattern(at, at + len(part))).all()
"""


@pytest.mark.parametrize("transport", ["auto", "collectives"])
def test_a_gather_and_a_send(transport):
    text = """
    n, rank = 2**30 + 1, hs.get_rank()
    mesh = hs.create_mesh({"x": 3})
    x = hs.dtensor_from_local(pattern(rank * n, (rank + 1) * n), mesh, [hs.Shard(0)])
    whole = hs.reshard(x, x.mesh, [hs.Replicate()], max_buffer_bytes=1 << 40).local
    assert len(whole) == 3 * n
    check(whole)
    if rank == 0:
        hs.send(whole, 1)
    elif rank == 1:
        whole[...] = 0
        hs.recv(whole, 0)
        check(whole)
    """
    succeed(3, *code(PATTERN + text), env={"HPCSHARD_TRANSPORT": transport}, seconds=280)


@pytest.mark.parametrize("driver", ["direct", pytest.param("mpio", marks=pytest.mark.mpio)])
def test_a_checkpoint(tmp_path, driver):
    saving = f"""
    n, rank = 2**30 + 4, hs.get_rank()
    mesh = hs.create_mesh({{"x": 2}})
    x = hs.dtensor_from_local(pattern(rank * n, (rank + 1) * n), mesh, [hs.Shard(0)])
    hs.save("a.h5", [x], driver={driver!r})
    """
    loading = f"""
    whole = hs.load("a.h5", hs.create_mesh({{"x": 1}}), driver={driver!r})[0].local
    assert len(whole) == 2**31 + 8
    check(whole)
    """
    succeed(2, *code(PATTERN + saving), cwd=tmp_path, seconds=200)
    succeed(1, *code(PATTERN + loading), cwd=tmp_path, seconds=90)
    (tmp_path / "a.h5").unlink()

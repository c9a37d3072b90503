"""The same bits on every transport, and no hang in a collective."""

import re

import pytest
from launching import EMULATOR, ROOT, code, launch, succeed

COLLECTIVES = {"HPCSHARD_TRANSPORT": "collectives"}


@pytest.mark.emulator
def test_sums_of_many_terms_have_the_same_bits_on_hosts_and_gpus():
    text = """
        import hashlib
        mesh, digest = hs.create_mesh({"x": -1}), hashlib.sha256()
        for length, dtype in (7, "bfloat16"), (300_001, "bfloat16"), (200_001, "float32"):
            term = np.random.default_rng(hs.get_rank()).normal(size=length).astype(dtype)
            x = hs.dtensor_from_local(term, mesh, [hs.Partial("avg")], shape=length)
            total = hs.reshard(x.to(os.environ["HPCSHARD_DEVICE"]), mesh, [])
            digest.update(total.to("cpu").local.tobytes())
        print(digest.hexdigest()) if hs.get_rank() == 0 else None
    """
    assert (
        len({succeed(17, *code(text), env=e, seconds=200) for e in ({}, COLLECTIVES, EMULATOR)})
        == 1
    )


@pytest.mark.emulator
def test_the_round_trip_goes_through_cuda_ipc(tmp_path):
    args = ROOT / "jobs/roundtrip.py", "save", tmp_path / "a.h5"
    assert re.search("resharded.*\n  transport: shared", succeed(4, *args, env=EMULATOR))


@pytest.mark.parametrize(
    ("last_rank", "message"),
    [
        ("sys.exit()", "all_reduce waits for rank 2, which has exited"),
        ("hs.all_reduce(array, async_op=True); time.sleep(60)", "waited HPCSHARD_TIMEOUT=3 s"),
    ],
    ids=["exits", "leaves its task"],
)
def test_a_rank_that_stays_away_from_a_collective_is_noticed(last_rank, message):
    text = f"""
        hs.all_reduce(array := np.ones(1 << 20))  # makes the communicator
        if hs.get_rank() == 2:
            {last_rank}
        hs.all_reduce(array)
    """
    env = COLLECTIVES | {"HPCSHARD_TIMEOUT": "3", "HPCSHARD_BACKGROUND": "0"}
    status, output = launch(3, *code(text), env=env, seconds=30)
    assert status and message in output, output

"""What speed on a GPU rests on: few waits, few launches, and no detour through the host."""

import json

import pytest
from launching import EMULATOR, code, succeed

pytestmark = pytest.mark.emulator

COUNTING = """
    import cupy, emulator, json
    mesh, counts, found = hs.create_mesh({"x": -1}), emulator.counts, {}
    if %s:
        emulator.make_mpi_cuda_aware(without_blocking=True)
    S0, S1, P, R = hs.Shard(0), hs.Shard(1), hs.Partial(), hs.Replicate()

    def count(name, call):
        hs.all_reduce(cupy.zeros(1, "int8"), "max")  # the first call tries out CUDA IPC
        counts.clear()
        call()
        found[name] = dict(counts.as_dict(), waits=counts.fences + counts.synchronisations)
"""
REPORT = "\n    if hs.get_rank() == 0: print(json.dumps(found))"


def costs(ranks, text, transport="auto", aware=False):
    env = EMULATOR | {"HPCSHARD_TRANSPORT": transport}
    return json.loads(succeed(ranks, *code(COUNTING % aware + text + REPORT), env=env, seconds=200))


@pytest.mark.parametrize(
    ("transport", "aware"), [("auto", False), ("collectives", True), ("messages", False)]
)
def test_a_transpose_of_1_gib(transport, aware):
    text = """
    x = hs.empty((16384, 16384), mesh, [S0])
    x.local[::1001, ::1003] = hs.get_rank() + 1.0
    out = hs.empty(x.shape, mesh, [S1])
    count("transpose", lambda: hs.reshard(x, out.layout, out=out))
    first = -8192 * hs.get_rank() % 1003
    for owner in (0, 1):
        assert (out.local[8192 * owner :][:8192:1001, first::1003].get() == owner + 1).all()
    """
    found = costs(2, text, transport, aware)["transpose"]
    assert found["waits"] <= 8 and found["launches"] <= 12
    assert found["device_switches"] <= 3 * found["waits"] + 3
    assert found["to_host"] == (256 << 20 if transport == "messages" else 0)
    assert found["allocated"] <= 256 << 20
    if transport == "auto":
        assert (found["waits"], found["launches"], found["to_device"]) == (3, 4, 0)


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_halo_in_three_dimensions(ranks):
    text = """
    grid = hs.create_mesh({"x": 2, "y": -1})
    for placements in [S0, S0], [S0, S1]:
        x = hs.zeros((32, 33, 34), grid, placements, dtype="float64")
        for boundary in "periodic", "edge", ("constant", "edge", "periodic"):
            count(f"{placements} {boundary}", lambda: hs.exchange_halo(x, 1, boundary=boundary))
    """
    for found in costs(ranks, text).values():
        assert found["launches"] <= 4 and found["waits"] <= 2 and not found["to_host"]


def test_300_small_tensors():
    text = """
    for before, after in (S0, S1), (S0, R), (P, S0), (P, R):
        tensors = {k: hs.zeros((128, 256), mesh, [before]) for k in range(300)}
        targets = dict.fromkeys(tensors, (mesh, [after]))
        count(f"{before} to {after}", lambda: hs.reshard_many(tensors, targets))
    program, feeds = hs.Program(), {str(k): cupy.ones(256, "float32") for k in range(300)}
    for name in feeds:
        hs.all_reduce(program.input(name, 256, "float32"))
    count("Program", lambda: program.run(feeds))
    assert (feeds["299"].get() == 2).all()
    """
    for name, found in costs(2, text).items():
        assert found["launches"] <= 40 and found["waits"] <= 6 and not found["to_host"], name

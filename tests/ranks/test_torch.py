"""The same inputs through torch.distributed on gloo, and through hpcshard."""

import itertools
import os
import tempfile

import numpy as np
import oracle
import pytest
from job import LAST, RANK, SIZE, WORLD, grid

import hpcshard as hs

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def torch():
    import torch

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        store = WORLD.bcast(f"file://{folder}/store")
        torch.distributed.init_process_group("gloo", store, rank=RANK, world_size=SIZE)
        yield torch
        torch.distributed.destroy_process_group()
        WORLD.Barrier()


def both(torch, name, *args, **options):
    """Call both libraries on torch tensors, and compare all of them afterwards."""
    results = []
    for library in (torch.distributed, hs):
        own = [[t.clone() for t in a] if isinstance(a, list) else a.clone() for a in args]
        named = {k: getattr(library.ReduceOp, v) if k == "op" else v for k, v in options.items()}
        getattr(library, name)(*own, **named)
        results.append(own)
    scratch = name == "reduce" and options["dst"] != RANK  # gloo overwrites the others' inputs
    outputs = slice(0, 0 if scratch else 1)
    torch.testing.assert_close(results[1][outputs], results[0][outputs], rtol=0, atol=0)


def values(torch, shape, dtype, seed=0):
    return (
        torch.from_numpy(oracle.values(shape, "float32", [RANK, seed]))
        .abs()
        .to(getattr(torch, dtype))
    )


DTYPES = pytest.mark.parametrize(
    "dtype", ["float32", "float64", "float16", "bfloat16", "int8", "uint8", "int32", "int64"]
)


@DTYPES
@pytest.mark.parametrize("op", ["SUM", "PRODUCT", "MAX", "MIN"])
def test_reductions(torch, dtype, op):
    k = SIZE + 1
    both(torch, "all_reduce", values(torch, (k, 3), dtype), op=op)
    both(torch, "reduce", values(torch, (k, 3), dtype), dst=LAST, op=op)
    both(
        torch,
        "reduce_scatter_tensor",
        values(torch, (k, 3), dtype),
        values(torch, (SIZE * k, 3), dtype),
        op=op,
    )
    both(
        torch,
        "reduce_scatter",
        values(torch, (k,), dtype),
        [values(torch, (k,), dtype, j) for j in range(SIZE)],
        op=op,
    )


@DTYPES
def test_movements(torch, dtype):
    k = SIZE + 1
    rows = [values(torch, (k, 3), dtype, j) for j in range(SIZE)]
    both(torch, "broadcast", rows[0], src=LAST)
    both(torch, "all_gather", rows, rows[0])
    both(torch, "all_gather_into_tensor", torch.cat(rows), rows[0])
    ours, theirs = [torch.zeros_like(row) for row in rows], torch.zeros_like(torch.cat(rows))
    hs.all_to_all(ours, rows)
    torch.distributed.all_to_all_single(theirs, torch.cat(rows))
    assert torch.equal(torch.cat(ours), theirs)

    # gloo takes only the concatenated shape, which is the same memory as the stacked one.
    stacked, part = torch.zeros_like(torch.stack(rows)), torch.zeros_like(rows[0])
    hs.all_gather_into_tensor(stacked, rows[0])
    torch.distributed.all_gather_into_tensor(theirs, rows[0])
    assert torch.equal(stacked.flatten(0, 1), theirs)
    hs.reduce_scatter_tensor(part, torch.stack(rows))
    torch.distributed.reduce_scatter_tensor(ours[0], torch.cat(rows))
    assert torch.equal(part, ours[0])

    for library, received in ((hs, part), (torch.distributed, ours[0])):
        if RANK == 0 < LAST:
            library.send(rows[-1], LAST, tag=3)
        elif RANK == LAST > 0:
            library.recv(received, 0, tag=3)
    assert torch.equal(part, ours[0])


def test_torch_tensors_work_in_place(torch):
    weight = torch.nn.Parameter(torch.ones(4, 6))
    hs.all_reduce(weight.T[::2])
    assert weight.tolist() == [[SIZE, 1] * 3] * 4
    for dtype in (torch.bool, torch.complex64, torch.float8_e4m3fn):
        tensor = torch.full((3,), RANK == 0).to(dtype)
        hs.all_reduce(tensor)
        assert tensor.to(torch.complex64).tolist() == [1] * 3


def test_reshard_gives_dtensors_parts_for_even_layouts(torch):
    from torch.distributed import tensor as dt

    mesh = grid()
    device_mesh = torch.distributed.init_device_mesh("cpu", tuple(mesh.shape))
    names = {hs.Replicate(): dt.Replicate(), hs.Shard(0): dt.Shard(0), hs.Shard(1): dt.Shard(1)}
    targets = list(itertools.product(names, repeat=2))
    names[hs.Partial()] = dt.Partial()
    for before, after in itertools.product(itertools.product(names, repeat=2), targets):
        layout = hs.Layout((2 * SIZE, 3 * SIZE), mesh, before)
        local = torch.from_numpy(oracle.Scenario(layout, layout, "float32").before(RANK))
        theirs = dt.DTensor.from_local(local, device_mesh, [names[p] for p in before])
        theirs = theirs.redistribute(placements=[names[p] for p in after]).to_local()
        ours = hs.reshard(hs.dtensor_from_local(local, mesh, before), mesh, after)
        np.testing.assert_array_equal(ours.local, theirs.numpy())

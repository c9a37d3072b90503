"""The same inputs through torch.distributed on gloo, and through hpcshard."""

import copy
import inspect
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


PROMISED = """all_reduce reduce broadcast barrier send recv gather scatter get_rank get_world_size
all_gather all_gather_single all_gather_into_tensor all_to_all all_to_all_single
reduce_scatter reduce_scatter_single reduce_scatter_tensor"""


@pytest.mark.parametrize("name", PROMISED.split())
def test_torchs_keywords_are_taken_and_its_order_is_kept(torch, name):
    ours, theirs = (inspect.signature(getattr(m, name)).parameters for m in (hs, torch.distributed))
    assert set(theirs) <= set(ours)
    positional = [key for key, p in ours.items() if p.kind == p.POSITIONAL_OR_KEYWORD]
    for own, other in zip(positional, theirs, strict=False):
        assert own == other or (own not in theirs and ours[other].kind == ours[other].KEYWORD_ONLY)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64"])
def test_the_same_keywords_give_the_same_results(torch, dtype):
    members = list(range(SIZE))[-3:]
    group = torch.distributed.new_group(members)
    if RANK not in members:
        return
    count, me = len(members), members.index(RANK)
    rows = [values(torch, (2, 3), dtype, j) for j in range(count)]
    one, whole, at_root = (
        values(torch, (2, 3), dtype, 9),
        torch.cat(rows),
        rows if me == 1 else None,
    )
    sent, wanted = ([(a * me + b * k) % 3 for k in range(count)] for a, b in ((1, 2), (2, 1)))
    uneven = {
        "output": values(torch, (sum(wanted), 3), dtype),
        "input": values(torch, (sum(sent), 3), dtype, 1),
        "output_split_sizes": wanted,
        "input_split_sizes": sent,
    }
    for name, options in (
        ("all_to_all_single", uneven),
        ("all_to_all_single", {"output": torch.zeros_like(whole), "input": whole}),
        ("gather", {"tensor": one, "gather_list": at_root, "group_dst": 1}),
        ("gather", {"tensor": one, "gather_list": at_root, "dst": members[1]}),
        ("scatter", {"tensor": one, "scatter_list": at_root, "group_src": 1}),
        ("broadcast", {"tensor": one, "group_src": 1}),
        ("all_reduce", {"tensor": one, "op": torch.distributed.ReduceOp.MAX}),
        ("all_gather", {"tensor_list": rows, "tensor": one}),
        ("all_gather_single", {"output_tensor": whole, "input_tensor": one}),
        ("reduce_scatter_single", {"output": one, "input": whole}),
    ):
        ours, theirs = copy.deepcopy(options), copy.deepcopy(options)
        getattr(hs, name)(**ours, group=group, async_op=True).wait()
        getattr(torch.distributed, name)(**theirs, group=group, async_op=True).wait()
        for result in (ours, theirs):
            result.pop("op", None)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)

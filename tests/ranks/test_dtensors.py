"""torch's DTensors, meshes, placements, dtypes and ops wherever ours are taken."""

import itertools

import numpy as np
import pytest
from job import LAST, RANK, S0, SIZE, R, line, ranks
from torch_job import device_mesh, gloo, grid_ranks, same

import hpcshard as hs

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore")]
TOLD = TypeError, ValueError, hs.RankError


@pytest.fixture(scope="module")
def torch():
    with gloo() as torch:
        yield torch


@pytest.fixture(scope="module")
def dt(torch):
    return torch.distributed.tensor


@pytest.fixture(scope="module")
def row(torch):
    return device_mesh(list(range(SIZE)), "x")


@pytest.fixture(scope="module")
def grid(torch):
    return device_mesh(grid_ranks(), "dp", "tp")


def numbers(*shape, dtype=None):
    import torch

    return torch.arange(int(np.prod(shape)), dtype=dtype or torch.float32).reshape(shape)


def spread(whole, mesh, placements):
    """Let torch cut a tensor, without communication."""
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole.clone(), mesh, placements, src_data_rank=None)


def gathered(x):
    import torch

    return hs.reshard(x, line(), [R]).to_torch().to(torch.float64)


@pytest.mark.parametrize("shape", [(1, 2), (5, 7), (9, 10), (12, 12), (0, 3)])
def test_there_and_back_on_the_same_memory(torch, dt, grid, shape):
    whole = numbers(*shape, dtype=torch.bfloat16)
    for placements in itertools.product([dt.Replicate(), dt.Shard(0), dt.Shard(1)], repeat=2):
        theirs = spread(whole, grid, placements)
        x = hs.from_torch(theirs)
        assert (x.shape, x.dtype.name, x.mesh.dim_names) == (shape, "bfloat16", ["dp", "tp"])
        same(gathered(x), whole.double())
        back = x.to_torch(grid)
        assert (back.placements, back.shape, back.dtype) == (placements, shape, torch.bfloat16)
        x.local[...] = 7
        assert (theirs.to_local() == 7).all() and (back.to_local() == 7).all()
        assert (x.to_torch() == 7).all()
        ours = hs.shard_tensor(whole, grid, placements)
        assert ours.layout == x.layout
        same(ours.to_torch().flatten(), spread(whole, grid, placements).to_local().flatten())


def test_even_splits_are_plain_and_0_d_tensors_work(torch, dt, row):
    assert hs.from_torch(spread(numbers(2 * SIZE, 3), row, [dt.Shard(0)])).placements == [S0]
    scalar = hs.from_torch(spread(torch.tensor(2.5, dtype=torch.bfloat16), row, [dt.Replicate()]))
    assert scalar.item() == scalar.to_torch(row).full_tensor().item() == 2.5


@pytest.mark.parametrize("length", [1, 3, 5, 8, 11])
def test_strided_splits_lie_within_the_later_ones(torch, dt, grid, length):
    strided = dt.placement_types._StridedShard(0, split_factor=grid.shape[1])
    whole, (dp, tp) = numbers(length, 2), grid.get_coordinate()

    def chunk(tensor, count, index):
        return [*tensor.chunk(count), *[tensor[:0]] * count][index]

    local = chunk(chunk(whole, grid.shape[1], tp), grid.shape[0], dp)
    placements = strided, dt.Shard(0)
    theirs = dt.DTensor.from_local(local, grid, placements, shape=whole.shape, stride=(2, 1))
    same(gathered(theirs), whole.double())
    assert hs.from_torch(theirs).to_torch(grid).placements == placements


def test_a_stride_of_fused_weights_is_sections(torch, dt, row):
    fused, whole = [dt.placement_types._StridedShard(0, split_factor=3)], numbers(6 * SIZE, 2)
    x = hs.from_torch(spread(whole, row, fused))
    assert x.placements == [hs.Shard(0, sections=[2 * SIZE] * 3)]
    same(gathered(x), whole.double())
    same(x.to_torch(row).full_tensor(), whole)


@pytest.mark.parametrize("op", ["sum", "avg", "max", "min", "product"])
def test_partial(torch, dt, row, op):
    theirs = dt.DTensor.from_local(numbers(3) + RANK, row, [dt.Partial(op)])
    terms = torch.stack([numbers(3) + rank for rank in range(SIZE)]).double()
    name = {"avg": "mean", "max": "amax", "min": "amin", "product": "prod"}.get(op, op)
    same(gathered(theirs), getattr(terms, name)(0))
    assert hs.from_torch(theirs).to_torch(row).placements == (dt.Partial(op),)


def test_a_result_of_torchs_own_collective_is_waited_for(torch, dt, row):
    theirs = spread(numbers(2 * SIZE, 3), row, [dt.Shard(0)])
    pending = theirs.redistribute(placements=[dt.Replicate()], async_op=True)
    same(hs.from_torch(pending).to_torch(), numbers(2 * SIZE, 3))


@ranks(2)
@pytest.mark.parametrize("async_op", [False, True])
def test_reshard_between_device_meshes_into_out(torch, dt, async_op):
    here, there = device_mesh(list(range(LAST)), "dp"), device_mesh(sorted({0, 1, LAST}), "tp")
    shapes = {"a": (5, 7), "b": (1, 4), "c": (10, 3)}
    wholes = {key: numbers(*shape, dtype=torch.bfloat16) for key, shape in shapes.items()}
    sources = {key: spread(whole, here, [dt.Shard(0)]) for key, whole in wholes.items()}

    def blank():
        return {
            key: torch.nn.Parameter(spread(torch.zeros_like(whole), there, [dt.Shard(1)]))
            for key, whole in wholes.items()
        }

    def check(outs):
        for key, out in outs.items():
            same(out.to_local(), spread(wholes[key], there, [dt.Shard(1)]).to_local())

    def done(result):
        return result.wait() if async_op else result

    outs = blank()
    for key, out in outs.items():
        moved = hs.reshard(sources[key], there, out.placements, out=out, async_op=async_op)
        assert done(moved) is out
    check(outs)
    outs = blank()
    targets = {key: (out.device_mesh, out.placements) for key, out in outs.items()}
    moved = done(hs.reshard_many(sources, targets, out=outs, async_op=async_op))
    assert all(moved[key] is outs[key] for key in outs)
    check(outs)
    check({key: x.to_torch(there) for key, x in hs.reshard_many(sources, targets).items()})


def test_torchs_types_wherever_ours_are(torch, dt, row, grid):
    whole = numbers(SIZE + 1, 4)
    theirs = spread(whole, row, [dt.Shard(0)])
    same(torch.from_numpy(hs.unshard_dtensor(theirs)), whole)
    same(gathered(hs.matmul(theirs, whole.T)), (whole @ whole.T).double())
    same(gathered(hs.from_torch(theirs) + theirs), 2 * whole.double())
    same(gathered(hs.shard_op(np.negative, row, [dt.Shard(1)])(theirs)), -whole.double())
    same(gathered(hs.dtensor_from_local(theirs.to_local(), row, [dt.Shard(0)])), whole.double())
    assert hs.zeros(3, row, dtype=torch.bfloat16).astype(torch.int8).dtype == np.int8
    assert hs.random(3, row, [dt.Shard(-1)], dtype=torch.float64, seed=0).dtype == np.float64
    assert hs.DistAttr(grid, [None, "tp"]).placements == [R, hs.Shard(1)]
    plan = hs.plan_reshard(
        hs.Layout(whole.shape, row, theirs.placements), hs.Layout(whole.shape, row, []), whole.dtype
    )
    same(hs.reshard(theirs, plan).to_torch(), whole)

    ops = torch.distributed.ReduceOp
    assert hs.Partial(ops.PRODUCT) == hs.Partial(ops(ops.PRODUCT)) == hs.Partial("prod")
    for group in (grid["tp"], grid.get_group("tp")):
        largest = torch.tensor([RANK])
        hs.all_reduce(largest, ops.MAX, group)
        assert largest.item() == grid["tp"].mesh.max()
        assert hs.get_rank(group) == grid.get_coordinate()[1]


def test_halos_and_programs(torch, dt, row):
    whole = numbers(3 * SIZE - 1)
    theirs = spread(whole, row, [dt.Shard(0)])
    expected = np.pad(whole, 1, "wrap")[3 * RANK :][: len(theirs.to_local()) + 2]
    np.testing.assert_array_equal(hs.exchange_halo(theirs, 1), expected)
    program = hs.Program()
    x = program.input("x", hs.from_torch(theirs).layout, whole.dtype)
    program.output("y", hs.reshard(x, row, [dt.Replicate()]))
    same(program.run({"x": theirs})["y"].to_torch(), whole)


@ranks(3)
def test_what_cannot_be_translated(torch, dt, row, grid):
    uneven = hs.zeros(SIZE + 1, row, [S0])
    theirs = spread(numbers(2 * SIZE), row, [dt.Shard(0)])
    backwards = hs.dtensor_from_local(np.ones(2)[::-1], row, [S0])
    for call, message in (
        (lambda: uneven.to_torch(row), "torch.chunk.*reshard to torch's own placements"),
        (lambda: uneven.to_torch(grid), "is on .* but device_mesh is"),
        (lambda: uneven.to_torch(line()), "must be a torch DeviceMesh"),
        (lambda: backwards.to_torch(), "negative strides"),
        (lambda: hs.zeros(1, row, dtype="float8_e3m4").to_torch(), "torch has no dtype"),
        (lambda: hs.zeros(1, row, [hs.Partial("any")], dtype=bool).to_torch(row), "torch has no"),
        (lambda: hs.from_torch(numbers(2)), "takes a DTensor, not Tensor"),
        (lambda: hs.from_torch(theirs.norm()), "NormPartial.*redistribute"),
        (lambda: hs.from_torch(theirs.to("meta")), "without memory"),
        (lambda: hs.zeros(4, grid, [dt.Shard(0), S0]), "cut differently"),
        (lambda: hs.zeros(4, row, [dt.Shard(1)]), "at least 2 dimensions"),
        (lambda: hs.all_reduce(theirs), "DTensor.*to_local"),
        (lambda: hs.all_reduce(numbers(2), torch.distributed.ReduceOp.BXOR), "op must be one of"),
    ):
        with pytest.raises(TOLD, match=message):
            call()


@ranks(2)
def test_a_part_of_the_wrong_size_on_one_rank_is_an_error_on_all(torch, dt, row, shared):
    local = numbers(2 + (RANK == LAST))
    odd = dt.DTensor.from_local(local, row, [dt.Shard(0)], shape=(2 * SIZE,), stride=(1,))
    good = spread(numbers(2 * SIZE), row, [dt.Shard(0)])
    hs.save(shared / "a.h5", {"x": good})
    for call in (
        lambda: hs.reshard(odd, row, [dt.Replicate()]),
        lambda: hs.reshard(good, row, [dt.Shard(0)], out=odd),
        lambda: hs.reshard_many({"x": odd}, {"x": (row, [dt.Replicate()])}),
        lambda: hs.unshard_dtensor(odd),
        lambda: hs.exchange_halo(odd, 1),
        lambda: hs.exchange_halo(odd, 1, async_op=True).wait(),
        lambda: hs.matmul(good, odd),
        lambda: hs.shard_op(np.negative, row)(odd),
        lambda: hs.save(shared / "b.h5", {"x": odd}),
        lambda: hs.load_into(shared / "a.h5", {"x": odd}),
    ):
        with pytest.raises(TOLD, match=rf"rank {LAST} should hold \(2,\).*dtensor_from_local"):
            call()

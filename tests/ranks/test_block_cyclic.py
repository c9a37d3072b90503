"""Block-cyclic tensors in every kind of call."""

import random

import h5py
import numpy as np
import oracle
import pytest
from job import RANK, S0, S1, SIZE, P, R, check, check_tensor, get, grid, line, put, ranks, tensor

import hpcshard as hs

WHOLE = oracle.numbered((23, 17))


def blocks(rows, columns):
    return [hs.Shard(0, block=rows), hs.Shard(1, block=columns)]


def test_random_reshards():
    rng = random.Random(SIZE)
    for _ in range(25):
        case = oracle.Scenario(*oracle.random_cyclic_case(rng, SIZE))
        x, budget = tensor(case.before(RANK), case.src, case.dtype), rng.choice([None, 4000])
        y = hs.reshard(x, case.dst, max_buffer_bytes=budget)
        check(y.local, case.after(RANK))


@pytest.mark.parametrize("dtype", ["float64", "float8_e5m2"])
def test_arrays_that_take_many_rounds(dtype):
    whole = oracle.values((701, 603), dtype)
    x = hs.shard_tensor(whole, grid(), blocks(4, 4))
    for mesh, placements in (grid(), blocks(64, 6)), (line(), [S0]), (grid(), blocks(1, 1)):
        x = hs.reshard(x, mesh, placements, max_buffer_bytes=1 << 20)
        check_tensor(x, whole)


@pytest.mark.parametrize("dtype", ["<i8", ">i8"])
def test_fortran_order_on_both_sides(dtype):
    old, new = (hs.Layout(WHOLE.shape, grid(), blocks(*sizes)) for sizes in [(2, 3), (3, 1)])
    piece = np.asfortranarray(oracle.part(WHOLE, old, RANK), dtype)
    x = hs.dtensor_from_local(piece, grid(), old.placements, shape=WHOLE.shape)
    out = np.empty(new.local_shape(RANK), dtype, order="F")
    hs.reshard(x, new, out=out)
    check(out.astype("int64"), oracle.part(WHOLE, new, RANK))


@pytest.mark.parametrize("orders", ["FF", "FC", "CF"])
def test_large_pieces_lie_in_any_order_on_each_rank(orders):
    whole, order = oracle.numbered((401, 101 * SIZE)), orders[RANK % 2]
    old, new = (hs.Layout(whole.shape, grid(), blocks(*sizes)) for sizes in [(8, 3), (12, 6)])

    def piece(values):
        return put(values.T).T if order == "F" else put(values)

    expected = oracle.part(whole, new, RANK)
    x = hs.dtensor_from_local(piece(oracle.part(whole, old, RANK)), grid(), old.placements)
    for async_op in (False, True):
        out = piece(np.zeros_like(expected))
        result = hs.reshard(x, new, out=out, async_op=async_op)
        check((result.wait() if async_op else result).local.copy(), expected)
    same_blocks = hs.Layout(whole.shape, grid()[:, ::-1], old.placements)
    expected = oracle.part(whole, same_blocks, RANK)
    check(hs.reshard(x, same_blocks, out=piece(np.zeros_like(expected))).local.copy(), expected)


@ranks(2)
def test_a_large_change_of_blocks_is_checked_and_tells_its_shape():
    whole, first = oracle.numbered((400, 100 * SIZE)), line(1)
    x = hs.shard_tensor(whole if RANK == 0 else None, grid(), blocks(8, 3), src=0)
    check_tensor(x, whole)
    with pytest.raises(hs.RankError, match="target placements"):
        hs.reshard(x, grid(), blocks(4, 4 + RANK))
    check_tensor(hs.reshard(x, first, []), whole)


def test_tasks_programs_and_many_at_once():
    x = hs.shard_tensor(WHOLE, grid(), blocks(2, 3))
    layouts = [hs.Layout(WHOLE.shape, grid(), p) for p in (blocks(3, 2), [S1, R], blocks(1, 1))]
    check_tensor(hs.reshard(x, layouts[0], async_op=True).wait(), WHOLE)
    program = hs.Program()
    symbol = program.input("x", x.layout, "int64")
    for k, layout in enumerate(layouts):
        program.output(f"y{k}", hs.reshard(symbol, layout))
    targets = {f"y{k}": (grid(), layout.placements) for k, layout in enumerate(layouts)}
    for results in program.run({"x": x}), hs.reshard_many(dict.fromkeys(targets, x), targets):
        assert [results[name].layout for name in targets] == layouts
        for y in results.values():
            check_tensor(y, WHOLE)


def test_every_way_to_make_one(shared):
    mesh, dealt = grid(), blocks(2, 3)
    check_tensor(hs.fromfunction(lambda i, j: 17 * i + j, mesh, dealt, WHOLE.shape), WHOLE)
    check_tensor(hs.shard_tensor(put(WHOLE), mesh, dealt), WHOLE)
    check_tensor(hs.shard_tensor(WHOLE if RANK == 0 else None, mesh, dealt, src=0), WHOLE)
    piece = oracle.part(WHOLE, hs.Layout(WHOLE.shape, mesh, dealt), RANK)
    x = hs.dtensor_from_local(put(piece), mesh, dealt)
    assert x.placements == dealt
    check(hs.unshard_dtensor(x), WHOLE)
    with h5py.File(shared / f"{RANK}.h5", "w") as file:
        check_tensor(hs.shard_tensor(file.create_dataset("x", data=WHOLE), mesh, dealt), WHOLE)
    for distribution in ("uniform", "normal"):
        options = {"seed": 5, "distribution": distribution}
        whole = get(hs.random(WHOLE.shape, mesh, [], **options).local)
        check_tensor(hs.random(WHOLE.shape, mesh, dealt, **options), whole)


def test_computing():
    x, column = hs.shard_tensor(WHOLE, grid(), blocks(2, 3)), np.arange(23)[:, None]
    check_tensor(x * x + WHOLE[0] - put(column), WHOLE * WHOLE + WHOLE[0] - column)
    check_tensor(x + hs.shard_tensor(WHOLE, grid(), []), 2 * WHOLE)
    check_tensor(x.T, WHOLE.T)
    check_tensor(x.sum(axis=0), WHOLE.sum(axis=0))
    check_tensor(hs.matmul(x, x.T, placements=blocks(4, 4)), WHOLE @ WHOLE.T)
    check_tensor(x[:15, :10], WHOLE[:15, :10])


@ranks(2)
def test_calls_that_cannot_take_blocks_say_so():
    x = hs.shard_tensor(WHOLE, line(), [hs.Shard(0, block=2)])
    check_tensor(x[2 * SIZE : 21, 4], WHOLE[2 * SIZE : 21, 4])
    with pytest.raises(ValueError, match=r"has to start at a multiple of .*first call reshard"):
        x[1:]
    with pytest.raises(ValueError, match="never communicates"):
        x + hs.shard_tensor(WHOLE, line(), [S0])
    with pytest.raises(ValueError, match="many blocks"):
        _ = x.box
    with pytest.raises(ValueError, match=r"a halo surrounds one box.*block=2"):
        hs.exchange_halo(x, 1)


def test_exports_and_loading_into_other_blocks(shared):
    x = hs.shard_tensor(WHOLE, grid(), blocks(2, 3))
    hs.export(shared / "x.npy", x)
    oracle.assert_same(np.load(shared / "x.npy"), WHOLE)
    hs.export(shared / "x.nc", {"x": x})
    other = hs.zeros(WHOLE.shape, grid(), blocks(5, 1), dtype="int64")
    hs.load_into(shared / "x.nc", {"x": other})
    check_tensor(other, WHOLE)


@pytest.mark.parametrize("shape", [(50, 49), pytest.param((1100, 1099), marks=pytest.mark.once)])
def test_checkpoints_and_plans_come_back_on_other_ranks(shared, shape):
    large = oracle.numbered(shape)
    x, fewer = hs.shard_tensor(large, grid(), blocks(7, 4)), line(max(SIZE - 1, 1), "y")
    terms = hs.shard_tensor(WHOLE, grid(), [P, hs.Shard(0, block=2)])
    plan = hs.plan_reshard(x.layout, hs.Layout(x.shape, grid(), blocks(2, 9)), "int64")
    hs.save(shared / "a.h5", {"x": x, "terms": terms, "plan": plan})
    with h5py.File(shared / "a.h5", locking=False) as file:
        oracle.assert_same(file["x"][...], large)
        oracle.assert_same(file["terms"][...], WHOLE)

    state = hs.load(shared / "a.h5", fewer)
    assert (state["x"].placements, state["plan"].dst.placements) == (
        [hs.Shard(1, block=4)],
        [hs.Shard(1, block=9)],
    )
    check_tensor(state["x"], large)
    check_tensor(hs.reshard(state["x"], state["plan"]), large)
    replicas = hs.load(shared / "a.h5", grid(), [hs.Shard(0, block=3), R])
    check_tensor(replicas["x"], large)
    check_tensor(replicas["terms"], WHOLE)
    some = hs.load(shared / "a.h5", grid(), keys=["x"], index={"x": np.s_[5:-1:2, 1:]})["x"]
    assert some.placements == x.placements
    check_tensor(some, large[5:-1:2, 1:])

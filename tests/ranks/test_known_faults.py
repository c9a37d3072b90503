"""Kinds of fault that users of similar libraries have met, with the right results spelled out."""

import ml_dtypes
import numpy as np
import pytest
from job import RANK, S0, S1, SIZE, P, R, check, line, put, ranks, tensor

import hpcshard as hs

SQUARE = hs.ProcessMesh([[0, 1], [2, 3]], ["x", "y"])


def of_rank(items):
    return items[RANK] if len(items) > RANK else None


def reduced(terms, op, dtype):
    """Reduce one term from each of the first ranks; None on the others."""
    layout = hs.Layout(np.shape(terms[0]), line(len(terms)), [hs.Partial(op)])
    return hs.unshard_dtensor(tensor(of_rank(np.array(terms, dtype)), layout, dtype))


def check_reduced(terms, op, dtype, expected):
    check(reduced(terms, op, dtype), np.array(expected, dtype) if len(terms) > RANK else None)


@ranks(4)
def test_uneven_and_empty_shards():
    whole = np.arange(15).reshape(5, 3)
    rows = hs.reshard(hs.shard_tensor(whole, line(4), [R]), line(4), [S0])
    check(rows.local, of_rank([whole[:2], whole[2:3], whole[3:4], whole[4:]]))
    columns = hs.reshard(rows, line(4), [S1])
    check(columns.local, of_rank([whole[:, :1], whole[:, 1:2], whole[:, 2:], whole[:, :0]]))
    check(hs.reshard(columns, line(4), [R]).local, of_rank([whole] * 4))


@ranks(3)
def test_pieces_keep_their_lengths():
    x = hs.dtensor_from_local(of_rank(np.split(np.arange(7), [1, 5])), line(3), [S0])
    check(hs.unshard_dtensor(x), of_rank([np.arange(7)] * 3))
    assert RANK > 2 or x.placements == [hs.Shard(0, sizes=(1, 4, 2))]


@ranks(4)
@pytest.mark.parametrize("sizes", [[2, 1, 1, 1], [2, 1, 2, 1], [1, 0, 1, 0]])
def test_nested_splits(sizes, shared):
    whole = np.arange(sum(sizes))
    x = hs.shard_tensor(whole, SQUARE, [S0, S0])
    hs.save(shared / "x.h5", {"x": x})
    for found in (x, hs.load(shared / "x.h5")["x"]):
        check(found.local, of_rank(np.split(whole, np.cumsum(sizes)[:-1])))


@ranks(4)
def test_splitting_by_y_first():
    x = hs.shard_tensor(np.arange(7), hs.DistAttr(SQUARE, [("y", "x")]))
    check(x.local, of_rank([[0, 1], [4, 5], [2, 3], [6]]))


@ranks(6)
@pytest.mark.parametrize("bystanders_call", [True, False])
def test_disjoint_meshes_and_a_bystander(bystanders_call):
    x = hs.shard_tensor(np.arange(5), line(2), [S0])
    if RANK < 5 or bystanders_call:
        y = hs.reshard(x, hs.ProcessMesh([2, 3, 4]), [S0])
        check(y.local, of_rank([None, None, [0, 1], [2, 3], [4]]))


@ranks(2)
@pytest.mark.parametrize("op", ["avg", "max"])
def test_changing_the_op_keeps_the_value(op):
    x = hs.dtensor_from_local(of_rank([put(2.0), put(6.0)]), line(2), [P], shape=())
    check(hs.unshard_dtensor(hs.reshard(x, line(2), [hs.Partial(op)])), of_rank([8.0, 8.0]))


@pytest.mark.parametrize("op", ["sum", "prod", "max", "min"])
def test_large_integers_pass_through_partial_exactly(op):
    whole = np.array([7, 2**53 + 1])
    x = hs.reshard(hs.shard_tensor(whole, line(), [R]), line(), [hs.Partial(op)])
    check(hs.unshard_dtensor(x), whole)


@ranks(3)
def test_reductions_are_numpys_not_mpis():
    check_reduced([1, 2**63], "min", "uint64", 1)
    check_reduced([1, 2**63], "max", "uint64", 2**63)
    check_reduced([200, 100], "sum", "uint8", 44)
    for turn in range(3):
        check_reduced(np.roll([np.nan, 2, 5], turn), "max", "float32", np.nan)
    check_reduced([2048, 1, 1], "sum", "float16", 2050)
    check_reduced([256, 1, 1], "sum", ml_dtypes.bfloat16, 258)
    check_reduced([[True, False], [False, False]], "max", bool, [True, False])
    check_reduced([[True, False], [False, False]], "min", bool, [False, False])
    check_reduced([1 + 2j, 3 - 1j], "sum", "complex64", 4 + 1j)
    check_reduced([1 + 2j, 3 - 1j], "prod", "complex64", 5 + 5j)


@ranks(2)
def test_an_overflow_raises_on_no_rank():
    with np.errstate(all="raise"):
        check_reduced([3e38, 3e38], "sum", "float32", np.inf)


def test_the_mean_of_uneven_shards():
    assert hs.shard_tensor([1.0, 2.0, 9.0], line(), [S0]).mean().item() == 4.0


def test_a_number_is_not_added_to_every_term():
    x = hs.dtensor_from_local(put(RANK + 1), line(), [P], shape=())
    with pytest.raises(ValueError, match=r"wrong value.*reshard\(x, x.mesh, \[Replicate\(\)\]\)"):
        x + 10


@ranks(3)
def test_a_partial_scalar_is_saved_as_its_value(shared):
    x = hs.dtensor_from_local(of_rank([put(1), put(2), put(3)]), line(3), [P], shape=())
    hs.save(shared / "x.h5", {"x": x})
    check(hs.load(shared / "x.h5", line(2))["x"].local, of_rank([6, 6]))


@ranks(7)
def test_restoring_on_fewer_and_more_ranks(shared):
    hs.save(shared / "x.h5", {"x": hs.shard_tensor(np.arange(6), line(4), [S0])}, group=line(4))
    hs.barrier()
    for sizes in ([6], [2, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 0]):
        state = hs.load(shared / "x.h5", line(len(sizes)), group=line(len(sizes)))
        check(state and state["x"].local, of_rank(np.split(np.arange(6), np.cumsum(sizes)[:-1])))


def test_users_messages_never_meet_ours():
    from job import WORLD

    caught = np.zeros(1)
    request = WORLD.Irecv(caught)
    assert line().comm.size == SIZE
    hs.all_reduce(put(np.ones(3)))
    assert not request.Test()
    hs.barrier()
    WORLD.Send(np.ones(1), RANK)
    request.Wait()
    hs.barrier()
    assert caught == 1

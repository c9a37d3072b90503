"""Local work fails on one rank, in the middle of a collective call. All learn why, and go on."""

import itertools

import numpy as np
import pytest
from job import LAST, RANK, S0, S1, SIZE, R, check_tensor, get, line, ranks

import hpcshard as hs
from hpcshard.checkpoint.moving import transfer
from hpcshard.compute import reductions, shard_op
from hpcshard.compute.fft import plan as fft
from hpcshard.device.selection import device_named

pytestmark = [pytest.mark.once, ranks(2)]

WHOLE = np.arange(4.0 * SIZE * SIZE).reshape(2 * SIZE, -1) % 5


def fails_on_all(call, owner, name, number=0):
    """Have the last rank run out of memory in one of its calls of a function. Then try again."""
    function, count = getattr(owner, name), itertools.count()

    def failing(*arguments, **options):
        if RANK == LAST and next(count) == number:
            raise MemoryError("no room")
        return function(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, failing)
        with pytest.raises(hs.RankError, match=f"rank {LAST} failed with MemoryError: no room"):
            call()
    return call()


@pytest.mark.parametrize("number", [0, 1])
def test_each_transform_of_an_fft(number):
    x = hs.shard_tensor(WHOLE, line(), [S0])
    plan = hs.plan_fft(x.layout, x.dtype)
    y = fails_on_all(lambda: plan.forward(x), fft._Transform, "run", number)
    again = fails_on_all(lambda: plan.backward(y), fft._Transform, "run", number)
    assert np.allclose(get(hs.unshard_dtensor(y)), np.fft.rfftn(WHOLE))
    assert np.allclose(get(hs.unshard_dtensor(again)), WHOLE)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_reduction(axis):
    x = hs.shard_tensor(WHOLE.astype("f2"), line(), [S0])
    for step in ((reductions, "_reduce_part"), (hs.DistTensor, "astype")):
        check_tensor(fails_on_all(lambda: x.sum(axis), *step), WHOLE.sum(axis).astype("f2"))


@pytest.mark.parametrize("placements", [None, [R]])
def test_a_product(placements):
    a, b = (hs.shard_tensor(WHOLE.astype("f2"), line(), [p]) for p in (S1, S0))
    for step in ((type(device_named(None)), "matmul"), (hs.DistTensor, "astype")):
        product = fails_on_all(lambda: hs.matmul(a, b, placements=placements), *step)
        check_tensor(product, (WHOLE @ WHOLE).astype("f2"))


@pytest.mark.parametrize("shape", [None, WHOLE.shape])
def test_shard_op(shape):
    class Work:
        def double(part):
            return 2 * part

    double = hs.shard_op(lambda part: Work.double(part), line(), [S0], out_shapes=shape)
    for step in ((Work, "double"), (shard_op, "shard_tensor")):
        check_tensor(fails_on_all(lambda: double(WHOLE), *step), 2 * WHOLE)


def test_shard_op_with_a_wrong_part_or_no_result():
    x = hs.shard_tensor(WHOLE, line(), [S0])
    with pytest.raises(hs.RankError, match=f"rank {LAST} failed with ValueError"):
        hs.shard_op(lambda a: a[RANK == LAST :], line(), out_shapes=x.shape)(x)
    with pytest.raises(hs.RankError, match=f"rank {LAST} failed with ZeroDivisionError"):
        hs.shard_op(lambda a: 1 / (LAST - RANK), line(), None, [None])(x)


def test_the_result_of_a_gather_or_a_scatter():
    x, step = hs.shard_tensor(WHOLE, line(), [S0]), (type(device_named(None)), "empty")
    assert np.array_equal(get(fails_on_all(lambda: hs.unshard_dtensor(x), *step)), WHOLE)
    check_tensor(fails_on_all(lambda: hs.shard_tensor(WHOLE, line(), [S1], src=0), *step), WHOLE)


def test_the_buffers_of_a_save(shared):
    state = {"x": hs.shard_tensor(WHOLE, line(), [S0])}
    fails_on_all(lambda: hs.save(shared / "a.h5", state), transfer, "block_memories")
    check_tensor(hs.load(shared / "a.h5")["x"], WHOLE)

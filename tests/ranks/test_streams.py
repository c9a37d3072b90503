"""Every call works on the rank's card and in order with the user's stream, in any thread."""

import concurrent.futures
import contextlib

import numpy as np
import oracle
import pytest
from job import RANK, S0, S1, SIZE, P, R, check, check_tensor, line, put

import hpcshard as hs
from hpcshard.device.arrays import copying
from hpcshard.device.selection import device_named, worker_for
from hpcshard.layout import pytorch

WHOLE = oracle.numbered((2 * SIZE, 2 * SIZE), "float32") % 7
OWN = WHOLE[2 * RANK :][:2]


def assigned(x):
    y = hs.zeros(x.shape, x.mesh, x.placements, dtype="float64")
    y[...] = x
    return y


def in_place(x):
    x *= 3
    return x


def reduced(x, **options):
    hs.all_reduce(x.local, "max", **options).wait()
    return x.local


def saved(x, folder, **options):
    hs.save(folder / "x.h5", {"x": x}, **options).wait()
    return hs.load_into(folder / "x.h5", {"x": hs.zeros(x.shape, x.mesh, [S1])})["x"]


def by_program(x):
    program = hs.Program()
    hs.all_reduce(program.input("a", x.local.shape, "float32"), "max")
    program.run({"a": x.local})
    return x.local


def ones(shape):
    return device_named("cuda").xp.ones(shape, "float32")


MAXIMUM = WHOLE.reshape(SIZE, 2, -1).max(axis=0)
CYCLIC = hs.Shard(0, block=1)
# For each kind of entry point: a call on a tensor of WHOLE and a folder, and what it should give.
CALLS = {
    "operator": (lambda x, _: x * 2 + x, 3 * WHOLE),
    "operator with an array": (lambda x, _: x + WHOLE, 2 * WHOLE),
    "operator in place": (lambda x, _: in_place(x), 3 * WHOLE),
    "where": (lambda x, _: np.where(x > 3, x, 0), np.where(WHOLE > 3, WHOLE, 0)),
    "assignment": (lambda x, _: assigned(x), WHOLE.astype("float64")),
    "copy": (lambda x, _: x.T.copy(), WHOLE.T),
    "cast": (lambda x, _: x.astype("float64"), WHOLE.astype("float64")),
    "cast by table": (lambda x, _: x.astype("float8_e5m2").astype("float32"), WHOLE),
    "reduction": (lambda x, _: x.max(axis=1), WHOLE.max(axis=1)),
    "reduction between ranks": (lambda x, _: x.sum(axis=0), WHOLE.sum(axis=0)),
    "item": (lambda x, _: np.float32(x.max().item()), WHOLE.max()),
    "product": (lambda x, _: x @ WHOLE, WHOLE @ WHOLE),
    "fft": (
        lambda x, _: np.rint((plan := hs.plan_fft(x.layout, "f4")).backward(plan.forward(x)) + 1),
        WHOLE + 1,
    ),
    "shard_op": (lambda x, _: hs.shard_op(lambda a: a + 1, x.mesh)(x), WHOLE + 1),
    "fromfunction": (
        lambda x, _: hs.fromfunction(lambda i: i + 1, x.mesh, [CYCLIC], 9),
        np.arange(1, 10),
    ),
    "dtensor_from_fn": (
        lambda x, _: hs.dtensor_from_fn(ones, x.mesh, [S0], 9),
        np.ones(9, "float32"),
    ),
    "shard_tensor": (lambda x, _: hs.shard_tensor(x.local, x.mesh, [R]).local, OWN),
    "random": (
        lambda x, _: hs.random(9, x.mesh, [S0], seed=1),
        lambda: hs.random(9, line(), [R], seed=1, device="cpu").local,
    ),
    "to": (lambda x, _: x.to("cpu").to("cuda"), WHOLE),
    "reshard": (lambda x, _: hs.reshard(x, x.mesh, [S1]), WHOLE),
    "reshard as a task": (
        lambda x, _: hs.reshard(x, x.mesh, [P], async_op=True).wait().numpy(),
        WHOLE,
    ),
    "all_reduce": (lambda x, _: reduced(x), MAXIMUM),
    "all_reduce as a task": (lambda x, _: reduced(x, async_op=True), MAXIMUM),
    "halo": (lambda x, _: hs.exchange_halo(x, 1)[1:-1, 1:-1], OWN),
    "migrate": (lambda x, _: hs.migrate(x.local, [RANK] * 2), OWN),
    "migrate as a task": (lambda x, _: hs.migrate(x.local, [RANK] * 2, async_op=True).wait(), OWN),
    "Program": (lambda x, _: by_program(x), MAXIMUM),
    "save": (saved, WHOLE),
    "save as a task": (lambda x, folder: saved(x, folder, async_op=True), WHOLE),
}
EVERY_CALL = pytest.mark.parametrize("name", CALLS)


def check_call(name, result, card):
    expected = CALLS[name][1]
    expected = expected() if callable(expected) else expected
    local = result.local if isinstance(result, hs.DistTensor) else result
    assert isinstance(local, np.ndarray | np.generic) or local.device.id == card
    if isinstance(result, hs.DistTensor):
        check_tensor(result, expected)
    else:
        check(local if hasattr(local, "get") else np.asarray(local), np.asarray(expected))


def written_on(stream, cupy):
    """Make a tensor that has WHOLE only once a stream has done its work."""
    x = hs.shard_tensor(WHOLE - 9, line(), [S0])
    cupy.cuda.Device().synchronize()
    with stream:
        x.local += 9
    return x


@EVERY_CALL
def test_a_call_follows_cupys_current_stream(cupy, shared, name):
    stream = cupy.cuda.Stream(non_blocking=True)
    x = written_on(stream, cupy)
    with stream:
        check_call(name, CALLS[name][0](x, shared), stream.device_id)


@EVERY_CALL
def test_a_call_is_ordered_with_torchs_stream(cupy, shared, monkeypatch, name):
    stream = cupy.cuda.Stream(non_blocking=True)  # for torch's, since torch may find no card
    x = written_on(stream, cupy)
    monkeypatch.setattr(pytorch, "cuda_stream", lambda index: stream.ptr)
    result = CALLS[name][0](x, shared)
    with stream:
        check_call(name, result, stream.device_id)


@EVERY_CALL
@pytest.mark.parametrize("thread", ["is new", "has chosen another card"])
def test_a_call_in_any_thread_works_on_the_ranks_card(cupy, shared, name, thread):
    x, card = written_on(cupy.cuda.get_current_stream(), cupy), cupy.cuda.Device().id
    other = (card + 1) % cupy.cuda.runtime.getDeviceCount()

    def call():
        if thread != "is new":
            cupy.cuda.Device(other).use()
        result = CALLS[name][0](x, shared)
        assert cupy.cuda.Device().id == (card if thread == "is new" else other)
        return result

    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        check_call(name, threads.submit(call).result(), card)


def test_an_fft_plan_serves_two_streams_at_once(cupy):
    wholes = [oracle.numbered((4, 2 * SIZE, 2 * SIZE), "float64") * k for k in (1, 2)]
    tensors = [hs.shard_tensor(whole, line(), [S1]) for whole in wholes]
    plan, streams = hs.plan_fft(tensors[0].layout, "float64"), []
    cupy.cuda.Device().synchronize()
    for k, x in enumerate(tensors):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            tensors[k] = plan.backward(plan.forward(x))
        streams.append(stream)
    for stream, x, whole in zip(streams, tensors, wholes, strict=True):
        with stream:
            np.testing.assert_allclose(x.local.get(), whole[x.box], atol=1e-9)


def test_a_tasks_work_never_overtakes_the_users_stream(cupy):
    with cupy.cuda.Stream(non_blocking=True):
        arrays = [cupy.zeros(5), cupy.ones(5)]
        worker = worker_for(arrays, is_task=True)
    worker.do(copying(arrays[0].shape, arrays[1].shape), arrays)
    worker.fence().event.synchronize()
    check(arrays[0], np.ones(5))


@pytest.mark.parametrize("call", ["reshard", "migrate"])
def test_a_task_behind_a_busy_stream_holds_up_no_other(cupy, emulator, call):
    busy, other = cupy.cuda.Stream(non_blocking=True), put(np.ones(3))
    hs.reshard(
        hs.zeros(WHOLE.shape, line(), [S0]), line(), [S1]
    )  # the first call tries CUDA IPC out
    with emulator.holding(busy) if emulator else contextlib.nullcontext():
        x = written_on(busy, cupy)
        with busy:
            if call == "reshard":
                task = hs.reshard(x, line(), [S1], async_op=True)
            else:
                task = hs.migrate(x.local, [RANK] * 2, async_op=True)
        for _ in range(3):
            y = hs.dtensor_from_local(other, line(), [P], shape=3)
            y = hs.reshard(y, line(), [R], async_op=True, tag=1).wait()
            check_tensor(y, np.full(3, float(SIZE)))
        assert not (emulator and busy.done), "the tasks' stream has waited for the busy one"
    check_call(call, task.wait(), busy.device_id)

"""What is special about GPUs: streams, fences, and which memory MPI sees."""

import numpy as np
import oracle
import pytest
from job import RANK, S0, S1, SIZE, P, R, check, check_tensor, line, put

import hpcshard as hs
from hpcshard.device.selection import selected

SIZES = pytest.mark.parametrize("length", [5, 3_000_000])


@pytest.fixture
def cupy(request):
    if request.config.getoption("device") in ("cpu", "standin-mixed"):
        pytest.skip("it needs a GPU on every rank; make test runs it on the stand-in")
    yield selected.gpu.xp
    selected.gpu.xp.cuda.get_current_stream().synchronize()


@pytest.fixture
def counts(cupy):
    if not hasattr(cupy, "_memory"):
        pytest.skip("only the stand-in counts copies")
    return cupy._memory.counts


def slowly(cupy, length, value):
    """Queue a long chain of kernels that ends with an array of one value."""
    array = cupy.zeros(length, "float32")
    for _ in range(20):
        array += 1
    return array * 0 + value


@SIZES
def test_a_call_is_ordered_after_the_current_stream(cupy, length):
    with cupy.cuda.Stream(non_blocking=True):
        array = slowly(cupy, length, RANK + 1)
        hs.all_reduce(array)
        check(array * 2, np.full(length, SIZE * (SIZE + 1), "float32"))


@SIZES
def test_a_task_keeps_its_stream_and_is_ready_on_any(cupy, length):
    with cupy.cuda.Stream(non_blocking=True):
        array = slowly(cupy, length, 1)
        task = hs.all_reduce(array, "avg", async_op=True)
    with cupy.cuda.Stream(non_blocking=True):
        task.wait()
        check(array, np.ones(length, "float32"))


def test_the_users_choice_of_stream_survives(cupy):
    default, own = cupy.cuda.get_current_stream(), cupy.cuda.Stream()
    own.use()
    hs.all_reduce(put(np.ones(3)))
    assert cupy.cuda.get_current_stream() is own
    default.use()


@pytest.mark.parametrize("second", ["equal", "larger", "on the host"])
def test_buffers_are_not_reused_while_another_stream_reads_them(cupy, second):
    selected.gpu.spare.clear()
    shapes = [(40, 40), (400, 400) if second == "larger" else (40, 40)]
    wholes = [oracle.numbered(shape) + k for k, shape in enumerate(shapes)]
    streams, results = [cupy.cuda.Stream(non_blocking=True) for _ in wholes], []
    for k, (stream, whole) in enumerate(zip(streams, wholes, strict=True)):
        with stream:
            device = "cpu" if k and second == "on the host" else "cuda"
            x = hs.shard_tensor(whole, line(), [S1], device=device)
            results.append(hs.reshard(x, line(), [R], device="cuda"))
    for stream, y, whole in list(zip(streams, results, wholes, strict=True))[::-1]:
        with stream:
            check_tensor(y, whole)


def test_of_two_calls_at_once_neither_loses_its_buffers(cupy):
    """A send ends, and returns its buffers, while a reshard's still have copies queued."""
    whole, received = oracle.numbered((40, 40)), put(np.zeros((3, 2)))
    x = hs.shard_tensor(whole, line(), [S1])
    sent = put(np.ones((2, 3))).T
    cupy.cuda.get_current_stream().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        task = hs.send(sent, RANK, async_op=True)
        for _ in range(5):
            task.is_completed()
    with (stream := cupy.cuda.Stream(non_blocking=True)):
        y = hs.reshard(x, line(), [R])
    selected.gpu.spare, spare = {}, selected.gpu.spare
    receiving = hs.recv(received, RANK, async_op=True)
    for _ in range(2):
        receiving.is_completed()
    selected.gpu.spare |= spare
    del spare
    receiving.wait()
    task.wait()
    with stream:
        check_tensor(y, whole)


def test_conversion_tables_made_on_one_stream_serve_another(cupy):
    selected.gpu._tables.clear()
    whole = np.arange(4.0, dtype="float32")
    for stream in [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]:
        with stream:
            y = hs.shard_tensor(whole, line(), [R]).astype("float8_e4m3fn")
    with stream:
        check_tensor(y, whole.astype("float8_e4m3fn"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e5m2"])
def test_payload_crosses_to_the_host_only_if_mpi_needs_that(counts, dtype):
    tensors = [hs.zeros((1500, 1500), line(), [p], dtype=dtype) for p in (S0, P)]
    for x in tensors:
        hs.reshard(x, line(), [R])  # makes the buffers and the tables
    counts.clear()
    for x in tensors:
        hs.reshard(x, line(), [R])
        hs.reshard(x, line(), [S1])
    if selected.gpu.aware:
        assert counts["to_host"] == counts["to_device"] == 0
        assert counts["to_mpi"] > 0 or SIZE == 1
    else:
        assert counts["to_mpi"] == 0 and (counts["to_host"] > 0 or SIZE == 1)
    assert counts["synchronisations"] == counts["pinned_allocations"] == 0


def test_staging_goes_in_pieces_with_one_fence_each(counts):
    x = hs.zeros((SIZE * 1024, 4096), line(), [S0])
    plan = hs.plan_reshard(x.layout, hs.Layout(x.shape, line(), [R]), "float32")
    counts.clear()
    hs.reshard(x, plan)
    assert counts["to_host"] == (0 if selected.gpu.aware else plan.bytes_sent(RANK))
    assert SIZE != 2 or counts["fences"] == 4  # 16 MiB in pieces of 4


def test_tensors_move_between_devices(cupy):
    whole = oracle.values((6, 5), "bfloat16")
    x = hs.shard_tensor(whole, line(), [S0])
    assert (x.device, type(x.local)) == ("cuda", cupy.ndarray)
    assert (x.to("cpu").device, x.to("cpu").local.dtype) == ("cpu", whole.dtype)
    for source in (x, x.to("cpu")):
        for device in ("cpu", "cuda"):
            y = hs.reshard(hs.reshard(source, line(), [P]), line(), [S1], device=device)
            assert y.device == device
            check_tensor(y, whole)

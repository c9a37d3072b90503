"""What is special about GPUs: streams, fences, and which memory MPI sees."""

import numpy as np
import oracle
import pytest
from job import RANK, S0, S1, SIZE, P, R, check, check_tensor, line, put

import hpcshard as hs
from hpcshard.runtime.job import current_job

SIZES = pytest.mark.parametrize("length", [5, 1_500_000])


@pytest.fixture
def cupy(request):
    if request.config.getoption("device") in ("cpu", "standin-mixed"):
        pytest.skip("it needs a GPU on every rank; make test runs it on the stand-in")
    yield current_job().devices.gpu.xp
    current_job().devices.gpu.xp.cuda.get_current_stream().synchronize()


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
        array = slowly(cupy, length, RANK)
        task = hs.all_reduce(array, "max", async_op=True)
    with cupy.cuda.Stream(non_blocking=True):
        task.wait()
        check(array, np.full(length, SIZE - 1, "float32"))


def test_the_users_choice_of_stream_survives(cupy):
    default, own = cupy.cuda.get_current_stream(), cupy.cuda.Stream()
    own.use()
    hs.all_reduce(put(np.ones(3)))
    assert cupy.cuda.get_current_stream() is own
    default.use()


@pytest.mark.parametrize("second", ["equal", "larger", "on the host"])
def test_buffers_are_not_reused_while_another_stream_reads_them(cupy, second):
    for spare in current_job().devices.gpu.spare.values():
        spare.clear()
    shapes = [(40, 40), (400, 400) if second == "larger" else (40, 40)]
    wholes = [oracle.numbered(shape) + k for k, shape in enumerate(shapes)]
    streams, results = [cupy.cuda.Stream(non_blocking=True) for _ in wholes], []
    for k, (stream, whole) in enumerate(zip(streams, wholes, strict=True)):
        with stream:
            on_host = k and second == "on the host"
            x = hs.shard_tensor(
                whole, line(1 if on_host else SIZE), [S1], device="cpu" if on_host else "cuda"
            )
            results.append(hs.reshard(x, line(), [R], device="cuda"))
    for stream, y, whole in list(zip(streams, results, wholes, strict=True))[::-1]:
        with stream:
            check_tensor(y, whole)


def test_a_pinned_array_of_the_users_may_change_once_it_is_uploaded(cupy):
    import cupyx

    pinned = cupyx.empty_pinned(5)
    pinned[...] = 1
    x = hs.shard_tensor(pinned, line(), [R])
    pinned[...] = 2
    check_tensor(x, np.ones(5))


def test_conversion_tables_made_on_one_stream_serve_another(cupy):
    current_job().devices.gpu._tables.clear()
    whole = np.arange(4.0, dtype="float32")
    x = hs.shard_tensor(whole, line(), [R])
    for stream in [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]:
        with stream:
            y = x.astype("float8_e4m3fn")
    with stream:
        check_tensor(y, whole.astype("float8_e4m3fn"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e5m2"])
def test_payload_crosses_to_the_host_only_if_mpi_needs_that(counts, dtype):
    tensors = [hs.zeros((400, 400), line(), [p], dtype=dtype) for p in (S0, P)]
    for x in tensors:
        hs.reshard(x, line(), [R])  # makes the buffers and the tables
    counts.clear()
    for x in tensors:
        hs.reshard(x, line(), [R])
        hs.reshard(x, line(), [S1])
    if current_job().devices.aware:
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
    assert counts["to_host"] == (0 if current_job().devices.aware else plan.bytes_sent(RANK))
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

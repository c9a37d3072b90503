"""What is special about GPUs: streams, fences, and which memory MPI sees."""

import numpy as np
import oracle
import pytest
from job import RANK, S0, S1, SIZE, WORLD, P, R, check, check_tensor, line, put, ranks

import hpcshard as hs
from hpcshard.device.selection import current_devices
from hpcshard.engine.settings import current_settings
from hpcshard.runtime.job import current_job

SIZES = pytest.mark.parametrize("length", [5, 1_500_000])


@pytest.fixture
def counts(emulator):
    if emulator is None:
        pytest.skip("only the emulator counts launches, waits and copies")
    return emulator.counts


def uses_only_ipc():
    return current_settings().ipc_buffers is not None and current_job().nodes is None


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
    for spare in current_devices().gpu.spare.values():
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


def test_strided_and_big_endian_arrays_are_uploaded_before_their_copies_go(cupy):
    whole = oracle.numbered((900, 700), "float64")
    for data in whole.T, whole.astype(">f8"), whole[::2, ::-3]:
        check_tensor(hs.shard_tensor(data, line(), [R]), data.astype("float64"))


@pytest.mark.parametrize("protocol", ["__dlpack__", "__cuda_array_interface__"])
def test_other_libraries_gpu_arrays_are_used_in_place(cupy, protocol):
    array = put(np.arange(12.0))[::2]
    names = [protocol, "__dlpack_device__"] if protocol == "__dlpack__" else [protocol]
    hs.all_reduce(type("Theirs", (), {name: getattr(array, name) for name in names})())
    check(array, np.arange(12.0)[::2] * SIZE)


def test_conversion_tables_made_on_one_stream_serve_another(cupy):
    current_devices().gpu._tables.clear()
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
    for _ in range(2):  # the first turn makes the buffers and the tables
        counts.clear()
        with hs.trace() as calls:
            for x in tensors:
                hs.reshard(x, line(), [R])
                hs.reshard(x, line(), [S1])
    if current_devices().aware or uses_only_ipc():
        assert counts.to_host == counts.to_device == 0
    else:
        assert counts.to_device <= sum(call.bytes_received for call in calls)
        assert counts.to_host > 0 or SIZE == 1
    assert bool(counts.to_mpi) == (current_devices().aware and not uses_only_ipc() and SIZE > 1)
    assert counts.synchronisations == counts.pinned_allocations == 0


def test_staging_goes_in_rounds_that_fit_the_budget_with_one_wait_each(cupy, emulator):
    x = hs.zeros((SIZE * 1024, 1024), line(), [S0])
    dst = hs.Layout(x.shape, line(), [S1])
    plan = hs.plan_reshard(x.layout, dst, "float32", max_buffer_bytes=4 << 20)
    out = hs.reshard(x, plan)
    for spare in current_devices().gpu.spare.values():
        spare.clear()
    if emulator:
        emulator.counts.clear()
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        hs.reshard(x, plan, out=out)
    assert pool.total_bytes() <= 4 << 20
    if emulator and SIZE == 2 and current_settings().ipc_buffers is None:
        staged = 0 if current_devices().aware else plan.bytes_sent(RANK)
        assert emulator.counts.to_host == staged
        assert emulator.counts.fences == 3  # 2 MiB out and 2 in, through buffers of 1.75


@ranks(2)
@pytest.mark.parametrize("length", [1000, 1_500_000], ids=["one round", "many"])
def test_a_send_buffer_is_left_alone_until_its_readers_are_done(
    cupy, emulator, monkeypatch, length
):
    if not uses_only_ipc():
        pytest.skip("it needs CUDA IPC between all ranks")
    hs.all_reduce(put(np.ones(3)))
    whole = oracle.numbered((length,))
    array = put(whole * (RANK == 0))
    if RANK and emulator:  # the readers' kernels are late
        monkeypatch.setattr(emulator.settings, "delay_us", 20_000)
    hs.broadcast(array, 0)
    current_settings().ipc_buffers.blocks.own[256:].fill(255)
    if RANK == 0:
        cupy.cuda.get_current_stream().synchronize()
    WORLD.Barrier()
    check(array, whole)


@ranks(2)
def test_tasks_of_many_groups_share_the_send_buffer_or_do_without(cupy):
    comms = [WORLD.Dup() for _ in range(12)]
    arrays = [put(np.full(300_000, k + 1.0)) for k in range(len(comms))]
    for comm in comms:
        hs.barrier(comm)
    order = range(len(comms))[:: (-1) ** RANK]
    for task in [hs.all_reduce(arrays[k], group=comms[k], async_op=True) for k in order]:
        task.wait()
    for k, (array, comm) in enumerate(zip(arrays, comms, strict=True)):
        check(array, np.full(300_000, (k + 1.0) * SIZE))
        comm.Free()
    assert not getattr(current_settings().ipc_buffers, "_claims", [])


@ranks(2)
@pytest.mark.parametrize("length", [10_000, 600_000])
@pytest.mark.parametrize("on_gpu", [(0, 1), (0,), (1,)])
def test_send_and_recv_between_any_devices(cupy, on_gpu, length):
    whole = oracle.numbered((2 * length,))
    array = (put if RANK in on_gpu else np.array)(whole * (RANK == 0))[::2]
    with hs.trace() as calls:
        if RANK < 2:
            hs.recv(array, 0) if RANK else hs.send(array, 1)
            check(array, whole[::2])
    if RANK < 2 and uses_only_ipc():
        assert calls[0].transport == ("shared" if on_gpu[1:] and length > 10_000 else "messages")


def test_host_arrays_take_the_hosts_paths(cupy, emulator):
    before = emulator and emulator.counts.as_dict()
    with hs.trace() as calls:
        hs.reshard(hs.zeros((SIZE * 256,) * 2, line(), [S0], device="cpu"), line(), [S1])
    assert calls[0].transport == "shared" or not uses_only_ipc() or SIZE == 1
    assert not emulator or emulator.counts.as_dict() == before


def test_an_async_save_keeps_its_pinned_memory_for_the_next(cupy, shared, monkeypatch):
    whole = oracle.numbered((300, 7), "float32")
    x, strided = hs.shard_tensor(whole, line(), [S0]), put(whole)[:, ::2]
    pinned, pin = [], cupy.cuda.PinnedMemory
    monkeypatch.setattr(cupy.cuda, "PinnedMemory", lambda size: pinned.append(size) or pin(size))
    for turn in range(3):
        pinned.clear()
        state = {"x": x + turn, "y": (x + turn).astype("bfloat16"), "strided": strided}
        task = hs.save(shared / f"{turn}.h5", state, async_op=True)
        state["x"].local.fill(-1)
        task.wait()
        assert not turn or not pinned
        state = hs.load(shared / f"{turn}.h5", device="cpu")
        check_tensor(state["x"], whole + turn)
        check_tensor(state["y"], (whole + turn).astype("bfloat16"))
        check(state["strided"], whole[:, ::2])


def test_bfloat16_is_computed_in_cupys_own_type_where_it_can_be(cupy, emulator, request):
    whole = oracle.values((8, 8), "bfloat16")
    x, weights = hs.shard_tensor(whole, line(), [S0]), hs.shard_tensor(whole, line(), [R])
    wide = x.astype("float32")
    product = (whole.astype("float32") @ whole.astype("float32")).astype("bfloat16")
    for compute, expected in (
        (lambda: x + x, whole + whole),
        (lambda: x * 3, whole * 3),
        (lambda: x @ weights, product),
        (lambda: wide.astype("bfloat16"), whole),
    ):
        compute()
        before = emulator and emulator.counts.launches
        result = compute()
        if request.config.getoption("device") == "emulator":  # the other modes lack bfloat16
            assert emulator.counts.launches == before + 1
        check_tensor(result, expected)


def test_random_is_one_launch(counts):
    counts.clear()
    hs.random((SIZE * 3, 700, 600), line(), [S0], seed=1, distribution="normal")
    assert counts.launches == 1


def test_a_profiler_sees_each_call(cupy, monkeypatch):
    nvtx, names, open_ranges = cupy.cuda.nvtx, [], []

    def start(name, colour, start=nvtx.RangeStart):
        names.append(name)
        open_ranges.append(start(name, colour))
        return open_ranges[-1]

    monkeypatch.setattr(nvtx, "RangeStart", start)
    monkeypatch.setattr(
        nvtx, "RangeEnd", lambda n, end=nvtx.RangeEnd: end(n) or open_ranges.remove(n)
    )
    task = hs.all_reduce(put(np.ones(3)), async_op=True)
    hs.reshard(hs.zeros(8, line(), [S0]), line(), [R])
    task.wait()
    assert names == ["hpcshard.all_reduce", "hpcshard.reshard"] and not open_ranges


def test_strided_downloads_keep_to_the_calls_stream(cupy, shared):
    whole, default = oracle.numbered((40, 30)), cupy.cuda.get_current_stream()
    own = cupy.cuda.Stream(non_blocking=True).use()
    x = (hs.shard_tensor(whole, line(), [S0]) + 0).T
    moved = hs.reshard(x, line(), [S0], device="cpu")
    for name, async_op in ("a.h5", True), ("b.h5", False):
        hs.save(shared / name, [x, x + 1], async_op=async_op).wait()
    current, _ = cupy.cuda.get_current_stream(), default.use()
    assert current is own
    check_tensor(moved, whole.T)
    for name in ("a.h5", "b.h5"):
        check_tensor(hs.load(shared / name)[1], whole.T + 1)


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

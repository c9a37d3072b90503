"""Choosing a GPU, doing without one, and losing one. All on the emulator."""

import re

import pytest
from launching import EMULATOR, ONE_RANK, code, launch, succeed

pytestmark = pytest.mark.emulator

SHOW = """
    from hpcshard.runtime.job import current_job
    from hpcshard.device.selection import current_devices
    from hpcshard.engine.settings import current_settings
    x = hs.zeros(4, hs.create_mesh({"x": -1}), [hs.Shard(0)])
    gpu = current_devices().gpu and (x.local.device.id, current_devices().aware)
    os.write(1, f"{hs.get_rank()} {x.device} {gpu}\\n".encode())
"""
AUTOMATIC = EMULATOR | {"HPCSHARD_DEVICE": None}


def shown(ranks, before="", **env):
    return sorted(succeed(ranks, *code(f"\n    {before}{SHOW}"), env=AUTOMATIC | env).splitlines())


def test_the_gpu_follows_the_node_local_rank():
    assert shown(3) == ["0 cuda (0, False)", "1 cuda (1, False)", "2 cuda (0, False)"]
    assert shown(2, CUDA_VISIBLE_DEVICES="5") == ["0 cuda (0, False)", "1 cuda (0, False)"]


@pytest.mark.parametrize(
    "variable", ["OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"]
)
def test_the_gpu_is_chosen_before_mpi_starts_if_the_launcher_tells(variable):
    text = """
        import cupy, emulator
        from hpcshard import startup
        emulator.settings.cards = 4
        def noting(load=startup.load_mpi):
            print("mpi4py.MPI" in sys.modules, cupy.cuda.runtime.getDevice())
            return load()
        startup.load_mpi = noting
        hs.init()
    """
    assert succeed(None, *code(text), env=AUTOMATIC | {variable: "6"}) == "False 2\n"


def test_all_ranks_have_to_be_cuda_aware():
    claim = "import hpcshard.device.selection as s; s.mpi_is_cuda_aware = lambda job: "
    assert shown(2, claim + "True") == ["0 cuda (0, True)", "1 cuda (1, True)"]
    assert shown(2, claim + "job.rank == 0") == ["0 cuda (0, False)", "1 cuda (1, False)"]
    assert shown(None, claim + "True", HPCSHARD_CUDA_AWARE="0") == ["0 cuda (0, False)"]
    status, output = launch(2, *code("hs.init(cuda_aware=True)"), env=AUTOMATIC)
    assert status and "reports that it has no CUDA support" in output


@pytest.mark.parametrize(
    ("library", "switch"),
    [
        ("MPI VERSION : CRAY MPICH version 8.1", "MPICH_GPU_SUPPORT_ENABLED"),
        ("MVAPICH2 Version : 2.3.7", "MV2_USE_CUDA"),
        ("MVAPICH Version: 3.0", "MVP_ENABLE_GPU"),
    ],
)
def test_libraries_that_are_cuda_aware_by_a_switch(library, switch, monkeypatch):
    from hpcshard.device.selection import awareness_switch

    assert awareness_switch(library) is False
    monkeypatch.setenv(switch, "1")
    assert awareness_switch(library) is True
    assert awareness_switch("Open MPI v5.0") is None


@pytest.mark.parametrize(
    ("before", "env", "message"),
    [
        ("sys.modules['cupy'] = None", {}, "CuPy is not installed"),
        ("import emulator; emulator.settings.failure = 35", {}, "the NVIDIA driver is missing"),
        (
            "import emulator; emulator.settings.capability = 37",
            {},
            "compute capability 3.7, but the NVRTC of CUDA 12 compiles only for 5.0 and later",
        ),
        ("pass", {"CUDA_VISIBLE_DEVICES": ""}, "no GPU is visible"),
    ],
)
def test_without_a_gpu_the_host_is_the_quiet_default(before, env, message):
    assert shown(None, before, **env) == ["0 cpu None"]
    for asking in ("hs.init(device='cuda')", "hs.zeros(1, hs.ProcessMesh([0]), [], device='cuda')"):
        status, output = launch(None, *code(f"{before}\n{asking}"), env=AUTOMATIC | env)
        assert status and re.search(f"device 'cuda' is not available.*{message}", output)


def test_open_mpi_4_is_not_taken_at_its_word():
    says_yes = "import hpcshard.device.selection as s; s.ask_library = lambda name: 1; "
    vendor = "from mpi4py import MPI; MPI.get_vendor = lambda: ('Open MPI', (%d, 1, 4))"
    assert shown(None, says_yes + vendor % 4) == ["0 cuda (0, False)"]
    assert shown(None, says_yes + vendor % 4, HPCSHARD_CUDA_AWARE="1") == ["0 cuda (0, True)"]
    assert shown(None, says_yes + vendor % 5) == ["0 cuda (0, True)"]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("settings.ipc_fault = settings.NO_HANDLE", "cudaErrorNotSupported"),
        ("settings.ipc_fault = settings.NO_ACCESS", "cudaErrorPeerAccessUnsupported"),
        ("settings.ipc_fault = settings.OTHER_MEMORY", "wrong values"),
        ("settings.card_bytes = 1 << 20", "cudaErrorMemoryAllocation"),
        ("sys.modules['cuda.bindings'] = None", "ModuleNotFoundError"),
    ],
)
def test_if_cuda_ipc_fails_on_one_rank_all_use_messages_with_one_warning(fault, reason):
    text = f"""
        import warnings; warnings.simplefilter("always")
        from emulator import settings
        {ONE_RANK}{fault}
        mesh, whole = hs.create_mesh({{"x": -1}}), np.arange(90.0).reshape(9, 10)
        with hs.trace() as calls:
            for ranks in mesh, mesh, mesh[1:]:
                y = hs.reshard(hs.shard_tensor(whole, ranks, [hs.Shard(0)]), ranks, [hs.Shard(1)])
                assert y.local is None or (y.local.get() == whole[y.box]).all()
        assert {{call.transport for call in calls}} == {{"messages"}}
        from hpcshard.cli import main
        settings.card_bytes = 1 << 30
        main(["doctor"])
    """
    output = succeed(3, *code(text), env=EMULATOR)
    assert len(re.findall(f"cannot use CUDA IPC.*rank 1 failed with.*{reason}", output)) == 1
    assert re.search(f"note +CUDA IPC +no, so GPU arrays go as messages.*{reason}", output)
    assert "transport: messages" in output


def test_doctor_shows_cuda_ipc_and_a_small_card_gets_a_small_buffer():
    text = """
        import emulator
        from hpcshard.cli import main
        from hpcshard.runtime.job import current_job
        from hpcshard.device.selection import current_devices
        from hpcshard.engine.settings import current_settings
        emulator.settings.card_bytes = 2 << 30
        main(["doctor"])
        assert current_settings().ipc_buffers.blocks.own.size >> 20 == 64 + 1
    """
    output = succeed(2, *code(text), env=EMULATOR)
    assert "on cuda; transport: shared" in output and re.search("ok +CUDA IPC +the ranks", output)


@pytest.mark.parametrize(
    ("when", "call"),
    [
        ("at once", "hs.all_reduce(array)"),
        ("at once", "array = x + x"),
        ("in a wait", "hs.all_reduce(array)"),
        ("in a wait", "hs.migrate(array, [0] * 9, async_op=True)"),
    ],
)
def test_a_failed_card_ends_the_job_with_cudas_message(when, call):
    text = f"""
        import contextlib, cupy, emulator
        x = hs.zeros(4, hs.create_mesh({{"x": -1}}), [hs.Shard(0)])
        hs.all_reduce(array := cupy.ones(9))

        def fail_and_ask(event, ask=cupy.cuda.runtime.eventQuery):
            emulator.settings.failure = 700
            return ask(event)

        if hs.get_rank() == 1 and {when!r} == "at once":
            emulator.settings.failure = 700
        elif hs.get_rank() == 1:
            cupy.cuda.runtime.eventQuery = fail_and_ask
        with contextlib.suppress(Exception):
            {call}
        time.sleep(60)
    """
    status, output = launch(2, *code(text), env=EMULATOR, seconds=40)
    assert status and "rank 1 of 2 aborts the job: GPU 1 has failed" in output, output
    assert "cudaErrorIllegalAddress: an illegal memory access was encountered" in output


def test_a_card_that_is_only_full_lets_the_job_go_on():
    text = """
        import pytest
        mesh = hs.create_mesh({"x": -1})
        with pytest.raises(MemoryError):
            hs.zeros(1 << 40, mesh, [hs.Shard(0)])
        assert (hs.zeros(4, mesh, [hs.Shard(0)]) + 1).sum().item() == 4
    """
    succeed(2, *code(text), env=EMULATOR)

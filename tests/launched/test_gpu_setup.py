"""Choosing a GPU, doing without one, and the need for every fence. All on the stand-in."""

import re
import shutil

import pytest
from launching import ROOT, STANDIN, code, launch, succeed

SHOW = """
    from hpcshard.runtime.job import current_job
    x = hs.zeros(4, hs.create_mesh({"x": -1}), [hs.Shard(0)])
    gpu = current_job().devices.gpu and (x.local.device.id, current_job().devices.aware)
    os.write(1, f"{hs.get_rank()} {x.device} {gpu}\\n".encode())
"""
AUTOMATIC = STANDIN | {"HPCSHARD_DEVICE": None}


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
        import cupy
        from hpcshard import startup
        def noting(load=startup.load_mpi):
            print("mpi4py.MPI" in sys.modules, cupy.cuda.runtime.getDevice())
            return load()
        startup.load_mpi = noting
        hs.init()
    """
    assert (
        succeed(None, *code(text), env=AUTOMATIC | {variable: "6", "STANDIN_GPUS": "4"})
        == "False 2\n"
    )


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
        ("pass", {"STANDIN_GPUS": "no driver"}, "the NVIDIA driver is missing"),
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


ONE_RANK = "if os.environ.get('PMI_RANK', os.environ.get('OMPI_COMM_WORLD_RANK')) == '1': "


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("no handle", "CUDA error 801"), ("no access", "CUDA error 217"), ("stale", "wrong values")],
)
def test_if_cuda_ipc_fails_on_one_rank_all_use_messages_with_one_warning(fault, reason):
    text = f"""
        import warnings; warnings.simplefilter("always")
        {ONE_RANK}os.environ["STANDIN_IPC"] = {fault!r}
        mesh, whole = hs.create_mesh({{"x": -1}}), np.arange(90.0).reshape(9, 10)
        with hs.trace() as calls:
            for ranks in mesh, mesh, mesh[1:]:
                y = hs.reshard(hs.shard_tensor(whole, ranks, [hs.Shard(0)]), ranks, [hs.Shard(1)])
                assert y.local is None or (y.local.get() == whole[y.box]).all()
        assert {{call.transport for call in calls}} == {{"messages"}}
        from hpcshard.cli import main
        main(["doctor"])
    """
    output = succeed(3, *code(text), env=STANDIN)
    assert len(re.findall(f"cannot use CUDA IPC.*rank 1 failed with.*{reason}", output)) == 1
    assert re.search(f"note +CUDA IPC +no, so GPU arrays go as messages.*{reason}", output)
    assert "transport: messages" in output


def test_doctor_shows_cuda_ipc_and_a_small_card_gets_a_small_outbox():
    text = """
        from hpcshard.cli import main
        from hpcshard.runtime.job import current_job
        main(["doctor"])
        assert current_job().transports.gpu_outboxes.blocks.own.size >> 20 == 64 + 1
    """
    output = succeed(2, *code(text), env=STANDIN | {"STANDIN_GPU_BYTES": str(2 << 30)})
    assert "on cuda; transport: shared" in output and re.search("ok +CUDA IPC +the ranks", output)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("HPCSHARD_TRANSPORT", "nccl", "must be one of auto, collectives, shared, messages"),
        ("HPCSHARD_TRANSPORT", " Shared", "auto on rank 0, shared on rank 1"),
        ("HPCSHARD_GPU_OUTBOX_MIB", "1G", "must be a whole number"),
    ],
)
def test_a_bad_setting_on_one_rank_fails_the_start_on_all(name, value, message):
    text = f"""
        {ONE_RANK}os.environ[{name!r}] = {value!r}
        try:
            hs.init()
        except ValueError as error:
            os.write(1, f"{{error}}\\n".encode())
        os.environ.pop({name!r}, None)
        hs.barrier()
    """
    assert succeed(2, *code(text), env={"HPCSHARD_TRANSPORT": None}).count(message) == 2


WAITS = re.compile(
    r"^ +(\S+\.(synchronize|wait_event)\(.*|while .*not (fence.done|worker.has_its_inputs..):"
    r"|yield from settle\(.*)$",
    re.M,
)
# For each wait in a file, in order: the test that needs it, and the transport.
NEEDED_BY = {
    "device/cuda.py": [("async_save", "auto"), ("conversion_tables", "auto")],
    "device/cuda_worker.py": [
        ("buffers_are_not_reused and larger", "messages"),
        ("buffers_are_not_reused and equal", "messages"),
        ("buffers_are_not_reused and host", "messages"),
        ("pinned_array", "auto"),
    ],
    "execute/call.py": [("task_keeps_its_stream", "messages")] * 2,
    "execute/executor.py": [("ordered_after", "auto")],
    "transport/gpu_outboxes.py": [("ordered_after", "auto")],
    "transport/seam.py": [("task_keeps_its_stream", "messages")],
    "transport/shared_gpu.py": [("left_alone and one", "auto")],
}
RECEIPTS = {
    "[*requests, *earlier_requests], [*peers, *earlier_peers]": ("requests, peers", "many"),
    "yield from self.channel.wait(self._exchange_receipts())": ("self._exchange_receipts()", "one"),
}


def mutants():
    """Leave out, in turn, every wait for the GPU and every wait for a reader of an outbox."""
    for path in sorted((ROOT / "hpcshard").rglob("*.py")):
        text, name = path.read_text(), str(path.relative_to(ROOT / "hpcshard"))
        pairs = zip(WAITS.finditer(text), NEEDED_BY.get(name, []), strict=True)
        for number, (found, needed_by) in enumerate(pairs):
            nothing = "while False:" if found[1].startswith("while") else "yield from ()"
            nothing = nothing if "yield" in found[1] or "while" in found[1] else "pass"
            mutant = text[: found.start(1)] + nothing + text[found.end(1) :]
            yield pytest.param(name, mutant, *needed_by, id=f"{name}:{number}")
    name = "transport/shared_gpu.py"
    for wait, (without, case) in RECEIPTS.items():
        mutant = (ROOT / "hpcshard" / name).read_text().replace(wait, without)
        yield pytest.param(name, mutant, f"left_alone and {case}", "auto", id=f"receipts:{case}")


@pytest.mark.cupy
@pytest.mark.parametrize(("name", "mutant", "test", "transport"), list(mutants()))
def test_removing_any_fence_fails_a_test(tmp_path, name, mutant, test, transport):
    shutil.copytree(ROOT / "hpcshard", tmp_path / "hpcshard")
    (tmp_path / "hpcshard" / name).write_text(mutant)
    runner = """
        import pytest
        from hpcshard.transport.gpu_outboxes import GpuOutboxes

        def late(*args, try_out=GpuOutboxes._try_out):
            time.sleep(0.2 * hs.get_rank())  # in step, each would write its token just in time
            try_out(*args)

        GpuOutboxes._try_out = late
        sys.exit(pytest.main(sys.argv[1:]))
    """
    args = "-x", "--device=standin-staged", ROOT / "tests/ranks/test_device.py", "-k", test
    env = {"PYTHONPATH": str(tmp_path), "HPCSHARD_DEVICE": None, "HPCSHARD_TRANSPORT": transport}
    status, output = launch(2, "-m", "mpi4py", *code(runner), *args, cwd=tmp_path, env=env)
    assert status and re.search("Arrays are not equal|exchange gave wrong values", output), output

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


def fences():
    """List every statement that waits for the GPU, or makes one stream wait for another."""
    waits = re.compile(
        r"^ +(\S+\.(synchronize|wait_event)\(.*|while (fence is not None and )?not fence.done:)$",
        re.M,
    )
    return [
        pytest.param(path, found.span(1), id=f"{path.name}:{found[1][:40]}")
        for path in sorted((ROOT / "hpcshard").rglob("*.py"))
        for found in waits.finditer(path.read_text())
    ]


@pytest.mark.cupy
@pytest.mark.parametrize(("path", "span"), fences())
def test_removing_any_fence_fails_a_test(tmp_path, path, span):
    for name in ("hpcshard", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "setup.cfg", tmp_path)
    text, (start, stop) = path.read_text(), span
    nothing = "while False:" if text[start:stop].startswith("while") else "pass"
    (tmp_path / path.relative_to(ROOT)).write_text(text[:start] + nothing + text[stop:])
    args = (
        "-m",
        "mpi4py",
        "-m",
        "pytest",
        "-x",
        "--device=standin-staged",
        "tests/ranks/test_device.py",
    )
    status, output = launch(
        2, *args, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path), "HPCSHARD_DEVICE": None}
    )
    assert status and "Arrays are not equal" in output, output

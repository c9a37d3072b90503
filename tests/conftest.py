"""Options and fixtures. ``--device`` chooses where the tests in ranks/ keep their arrays."""

import io
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

TESTS = Path(__file__).parent
RANK = int(os.environ.get("PMI_RANK") or os.environ.get("OMPI_COMM_WORLD_RANK") or 0)
EMULATED = "emulator", "emulator-aware", "emulator-aware-blocking", "emulator-mixed"
DEVICES = "cpu", *EMULATED, "gpu", "gpu-staged"
OF_THE_ENGINE = {
    *("background", "block_cyclic", "checkpoint", "collectives", "device", "disagreement"),
    *(
        "deposits",
        "exchanges",
        "pushing",
        "halos",
        "migrate",
        "program",
        "repeated_calls",
        "reshard",
        "tasks",
        "transports",
    ),
}


def pytest_addoption(parser):
    parser.addoption("--device", choices=DEVICES, default="cpu")
    parser.addoption("--tags", type=int, help="run ranks/ as if MPI had only so many tags")
    parser.addoption(
        "--repeat",
        action="store_true",
        help="leave out the tests of ranks/ that no rank count, device or transport affects",
    )
    parser.addoption(
        "--engine",
        action="store_true",
        help="as --repeat, and keep only the files that exercise the transports",
    )
    parser.addoption("--beyond", type=int, help="keep the tests that need more ranks than this")


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    if RANK:  # one rank's account is enough; the others show only their failures
        config.pluginmanager.get_plugin("terminalreporter")._tw._file = io.StringIO()
    start_on(config.getoption("device"))
    if tags := config.getoption("tags"):
        from hpcshard.runtime.job import current_job

        current_job().openings.tags = tags


def start_on(device):
    if device == "cpu":
        os.environ["HPCSHARD_DEVICE"] = "cpu"
        return
    import hpcshard as hs
    from hpcshard.device.selection import current_devices

    if device.startswith("gpu"):  # an error without a GPU, so that nothing passes in its absence
        hs.init(device="cuda", cuda_aware=False if device == "gpu-staged" else None)
        return
    import emulator

    if device == "emulator-mixed" and RANK % 2:
        emulator.settings.cards = 0
    os.environ.setdefault("HPCSHARD_GPU_OUTBOX_MIB", "2")  # so that calls take several rounds
    hs.init(device=None if device == "emulator-mixed" else "cuda")
    if device == "emulator-aware":  # and as CuPy 13, which has no bfloat16
        emulator.make_mpi_cuda_aware(without_blocking=True)
        current_devices().gpu._bfloat16 = np.dtype("uint16")
    if device == "emulator-aware-blocking":
        emulator.make_mpi_cuda_aware(without_blocking=False)
        emulator.compiler.has_bfloat16_headers = False


def pytest_runtest_logreport(report):
    if RANK and report.failed:
        print(f"\nrank {RANK}: FAILED {report.nodeid}\n{report.longreprtext}", file=sys.stderr)


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        option, marker = config.option, item.get_closest_marker("mpi")
        if option.beyond and not (marker and marker.kwargs.get("min_size", 0) > option.beyond):
            return False
        if option.engine and item.path.stem.removeprefix("test_") not in OF_THE_ENGINE:
            return False
        return not ((option.repeat or option.engine) and item.get_closest_marker("once"))

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)
    for item in items:
        if item.path.parent.name == "ranks":
            item.add_marker(pytest.mark.mpi)


@pytest.hookimpl(tryfirst=True)
def pytest_terminal_summary(config):
    """Leave out pytest-mpi's page about the MPI library, which every rank would print."""
    for plugin in config.pluginmanager.get_plugins():
        if type(plugin).__name__ == "MPIPlugin":
            plugin._is_testing_mpi = False


@pytest.fixture
def shared():
    """An empty directory that all ranks have in common."""
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    folder = world.bcast(tempfile.mkdtemp(prefix="hpcshard-") if world.rank == 0 else None)
    yield Path(folder)
    if not getattr(sys, "last_value", None):  # after a failure, the others may never come
        world.Barrier()
        if world.rank == 0:
            shutil.rmtree(folder)


@pytest.fixture
def cupy(request):
    """CuPy, for tests that need a GPU on every rank."""
    if request.config.getoption("device") in ("cpu", "emulator-mixed"):
        pytest.skip("it needs a GPU on every rank; make test runs it on the emulator")
    import cupy

    yield cupy
    cupy.cuda.Device().synchronize()


@pytest.fixture
def emulator(cupy):
    """The emulator; None on a real card."""
    return sys.modules.get("emulator")


@pytest.fixture
def cases():
    """The folder of other projects' files that may lie next to the checkout."""
    folder = TESTS.parent.parent / "shared" / "cases"
    if not folder.is_dir():
        pytest.skip("there are no such files next to this checkout")
    return folder

"""Starting real jobs from tests."""

import os
import shlex
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
AUTOSTART = ROOT / "tests" / "emulator" / "autostart"
EMULATOR = {"PYTHONPATH": f"{ROOT}:{AUTOSTART}", "HPCSHARD_DEVICE": "cuda"}
ONE_RANK = "if os.environ.get('PMI_RANK', os.environ.get('OMPI_COMM_WORLD_RANK')) == '1': "
PRELUDE = "import os, signal, sys, threading, time\nimport numpy as np\nimport hpcshard as hs\n"


def start(ranks, *args, env=None, cwd=None):
    """Start Python with arguments, under mpiexec unless ``ranks`` is None."""
    launcher = [*shlex.split(os.environ.get("MPIEXEC", "mpiexec")), "-n", str(ranks)]
    settings = {**os.environ, "PYTHONPATH": str(ROOT), "HPCSHARD_DEVICE": "cpu", **(env or {})}
    return subprocess.Popen(
        [*(launcher if ranks else []), sys.executable, *map(str, args)],
        env={name: value for name, value in settings.items() if value is not None},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def finish(process, seconds=60):
    """Return the status and the output. A job that does not end in time fails the test."""
    try:
        output = process.communicate(timeout=seconds)[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGTERM)
        output = process.communicate(timeout=20)[0]
        raise AssertionError(f"the job hung:\n{output}") from None
    return process.returncode, output


def launch(ranks, *args, seconds=60, **options):
    """Run a job to its end."""
    return finish(start(ranks, *args, **options), seconds)


def succeed(ranks, *args, **options):
    """Run a job that has to succeed, and return its output."""
    status, output = launch(ranks, *args, **options)
    assert status == 0, output
    return output


def code(text):
    """Turn statements into arguments for Python. NumPy, hpcshard and some more are imported."""
    return "-c", PRELUDE + textwrap.dedent(text)

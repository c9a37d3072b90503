import sys

import pytest


@pytest.fixture(autouse=True)
def without_mpi(monkeypatch):
    """Layouts and plans work where mpi4py cannot be imported."""
    for name in ("mpi4py", "mpi4py.MPI"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr("hpcshard.runtime.job.Job.current", None)

"""Loading the MPI library, and asking it about itself."""

import ctypes
import sys
from typing import Any


def start_only_on_request() -> None:
    """Keep parallel h5py from starting MPI when it is imported; a login node may forbid that."""
    import mpi4py

    mpi4py.rc.initialize, mpi4py.rc.finalize = False, True


def load_mpi() -> Any:
    """Import ``mpi4py.MPI`` and make sure that MPI is initialised."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            "mpi4py found no MPI library: load your site's MPI module, or run 'pip install mpich'"
        ) from error
    if MPI.Is_finalized():
        raise RuntimeError("MPI has been finalized, so hpcshard cannot start")
    if not MPI.Is_initialized():
        MPI.Init_thread()
    return MPI


def library_name() -> str:
    """Name the MPI library and its version."""
    name, version = load_mpi().get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


def ask_library(function: str) -> int | None:
    """Call an optional C function of the MPI library that takes nothing and returns an int."""
    found = getattr(ctypes.CDLL(load_mpi().__file__), function, None)
    return None if found is None else int(found())


def is_communicator(thing: object) -> bool:
    """Tell whether ``thing`` is a live mpi4py intracommunicator, without starting MPI."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and isinstance(thing, mpi.Intracomm) and bool(thing)

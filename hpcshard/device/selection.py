"""Choosing this rank's device, and agreeing on how GPU buffers reach MPI."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..runtime import environment
from ..runtime.ranks import name_ranks, to_runs
from ..runtime.world import World, after_start, before_start, library_name, running, start, world
from .host import HOST
from .seam import Array, Device, Worker

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

    from .cuda import Cuda

# These MPIs take device pointers only when told to, and have no call that says so.
_AWARE_SWITCHES = {
    "MPICH_GPU_SUPPORT_ENABLED": "CRAY",
    "MV2_USE_CUDA": "MVAPICH",
    "MVP_ENABLE_GPU": "MVAPICH",
}


@dataclass
class Selection:
    """What was asked for, and what start-up found."""

    device: str | None = None
    cuda_aware: bool | None = None
    gpu: Cuda | None = None
    missing: str = ""
    """Why there is no ``gpu``."""
    any_gpu: bool = False
    """Whether any rank of the job has a GPU."""


selected = Selection()


def init(
    comm: Intracomm | None = None, *, device: str | None = None, cuda_aware: bool | None = None
) -> None:
    """Start hpcshard. Collective over ``comm``; the first call that needs MPI implies it.

    Args:
        comm: The ranks of the job, by default COMM_WORLD. All rank numbers refer to it.
        device: "cuda" or "cpu", the default for new tensors. By default HPCSHARD_DEVICE, or else
            "cuda" if a GPU is usable.
        cuda_aware: True hands GPU buffers to MPI as they are, False passes them through pinned host
            memory. By default HPCSHARD_CUDA_AWARE, or else whatever the MPI library supports.
    """
    name = None if device is None else _device_name(device, "device")
    if running() is None:
        selected.device, selected.cuda_aware = name, cuda_aware
        start(comm)
        return
    start(comm)
    if selected.gpu is not None and cuda_aware not in (None, selected.gpu.aware):
        raise RuntimeError(
            f"hpcshard is already running with cuda_aware={selected.gpu.aware}; "
            "call init before any other hpcshard function"
        )
    selected.device = device_named(name).name


def device_named(name: str | None) -> Device:
    """Return the device that "cpu" or "cuda" means on this rank; for None, the default."""
    world()
    if (selected.device if name is None else _device_name(name, "device")) == "cpu":
        return HOST
    if selected.gpu is None:
        raise RuntimeError(f"device 'cuda' is not available: {selected.missing}")
    return selected.gpu


def device_of(array: Array) -> Device:
    """Return the device that holds an array."""
    return HOST if isinstance(array, np.ndarray) else device_named("cuda")


def worker_for(arrays: Sequence[Array | None]) -> Worker:
    """Return a worker for a call on these arrays, tied to the current CUDA stream if need be."""
    if selected.gpu is None:
        return HOST
    on_host = {isinstance(array, np.ndarray) for array in arrays if array is not None}
    if False not in on_host:
        return HOST
    from .cuda import CudaWorker

    return CudaWorker(selected.gpu, mixed=True in on_host)


def count_gpus() -> tuple[int, str]:
    """Count the GPUs that this process can use; if there are none, say what is missing."""
    try:
        import cupy
    except ImportError as error:
        if error.name == "cupy":
            return 0, "CuPy is not installed; install cupy-cuda12x or cupy-cuda13x"
        return 0, f"CuPy is installed but does not load: {str(error).strip()}"
    try:
        count = int(cupy.cuda.runtime.getDeviceCount())
    except RuntimeError as error:
        if getattr(error, "status", None) != 100:  # cudaErrorNoDevice
            return 0, f"the NVIDIA driver is missing, or too old for this CuPy ({error})"
        count = 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return count, "" if count else f"no GPU is visible (CUDA_VISIBLE_DEVICES={visible!r})"


def mpi_is_cuda_aware(job: World) -> bool:
    """Ask the MPI library whether it takes device pointers."""
    switch = awareness_switch(job.mpi.Get_library_version())
    return bool(job.ask_library("MPIX_Query_cuda_support")) if switch is None else switch


def awareness_switch(version: str) -> bool | None:
    """Tell whether the variable that makes a library CUDA-aware is set; None if it has none."""
    names = [name for name, library in _AWARE_SWITCHES.items() if library in version.upper()]
    return any(os.environ.get(n, "").strip() not in ("", "0") for n in names) if names else None


def _device_name(name: Any, what: str) -> str:
    plain = name.strip().lower() if isinstance(name, str) else None
    if plain not in ("cpu", "cuda"):
        raise ValueError(
            f"{what} must be 'cpu' or 'cuda', not {name!r}; "
            "each rank's GPU follows from its node-local rank and CUDA_VISIBLE_DEVICES"
        )
    return plain


def _open_gpu(local_rank: int | None) -> None:
    if selected.gpu is not None or selected.missing or local_rank is None:
        return
    count, selected.missing = count_gpus()
    if count:
        import cupy

        from .cuda import Cuda

        try:  # a GPU other than the first can only be the user's own choice
            selected.gpu = Cuda(cupy.cuda.runtime.getDevice() or local_rank % count)
        except RuntimeError as error:
            selected.missing = f"the GPU cannot be opened ({error})"


def _before_start() -> None:
    if selected.device is None and (name := os.environ.get("HPCSHARD_DEVICE", "").strip()):
        selected.device = _device_name(name, "HPCSHARD_DEVICE")
    if selected.cuda_aware is None:
        selected.cuda_aware = environment.flag("HPCSHARD_CUDA_AWARE")
    if selected.device == "cpu":
        selected.missing = "hpcshard was started with device 'cpu', which leaves GPUs alone"
    _open_gpu(environment.local_rank())


def _after_start(job: World) -> None:
    _open_gpu(job.local_rank)
    gpu, wish = selected.gpu, selected.cuda_aware
    lacking = selected.device == "cuda" and gpu is None
    aware = gpu is None or (mpi_is_cuda_aware(job) if wish is None else bool(wish))
    refuted = bool(gpu and wish) and job.ask_library("MPIX_Query_cuda_support") == 0
    refuted = refuted and not mpi_is_cuda_aware(job)
    has, lacks, awares, refutes = job.gather(gpu is not None, lacking, aware, refuted).T
    selected.any_gpu = bool(has.any())
    selected.device = "cpu" if gpu is None else "cuda"
    if gpu is not None:
        gpu.aware = bool(awares.all() and not refutes.any())
    if lacks.any():
        ranks = np.flatnonzero(lacks).tolist()
        why = job.groups.bcast(selected.missing, ranks[0])
        raise RuntimeError(f"device 'cuda' is not available on {name_ranks(to_runs(ranks))}: {why}")
    if refutes.any():
        raise RuntimeError(
            f"cuda_aware is set, but {library_name()} reports that it has no CUDA support; "
            "load a CUDA-aware MPI, or leave cuda_aware unset to pass through host memory"
        )


before_start.append(_before_start)
after_start.append(_after_start)

"""Choosing this rank's device, and agreeing on how GPU buffers reach MPI."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..runtime.job import Job, current_job
from ..runtime.process import environment
from ..runtime.process.library import ask_library, library_name
from ..runtime.ranks import name_ranks, to_runs
from .base import Array, Device, Worker
from .host import HOST

if TYPE_CHECKING:
    from .cuda import Cuda

# These MPIs take device pointers only when told to, and have no call that says so.
_AWARE_SWITCHES = {
    "MPICH_GPU_SUPPORT_ENABLED": "CRAY",
    "MV2_USE_CUDA": "MVAPICH",
    "MVP_ENABLE_GPU": "MVAPICH",
}


class Devices:
    """This rank's GPU, if it has one, and what the job's ranks have agreed on about GPUs."""

    current: Devices | None = None
    """Those of the running job."""

    def __init__(self, device: str | None, cuda_aware: bool | None) -> None:
        if device is not None:
            device = _device_name(device, "device")
        elif name := os.environ.get("HPCSHARD_DEVICE", "").strip():
            device = _device_name(name, "HPCSHARD_DEVICE")
        self._asked_for = device
        self._wish = environment.flag("HPCSHARD_CUDA_AWARE") if cuda_aware is None else cuda_aware
        self.default: Device = HOST
        """Where new tensors go."""
        self.gpu: Cuda | None = None
        self.missing = ""
        """Why there is no ``gpu``."""
        self.any_gpu = False
        """Whether any rank of the job has a GPU."""
        self.aware = False
        """Whether MPI takes device pointers."""
        self.aware_without_blocking = False
        """Whether its non-blocking collectives are known to take them too."""
        if device == "cpu":
            self.missing = "hpcshard was started with device 'cpu', which leaves GPUs alone"
        self._open_gpu(environment.local_rank())

    def agree(self, job: Job) -> None:
        """Finish the choice, now that MPI runs. Collective; it raises on all ranks or on none."""
        self._open_gpu(job.local_rank)
        gpu, wish = self.gpu, self._wish
        lacking = self._asked_for == "cuda" and gpu is None
        aware = gpu is None or (mpi_is_cuda_aware(job) if wish is None else bool(wish))
        refuted = bool(gpu and wish) and ask_library("MPIX_Query_cuda_support") == 0
        refuted = refuted and not mpi_is_cuda_aware(job)
        has, lacks, awares, refutes = job.gather(gpu is not None, lacking, aware, refuted).T
        if lacks.any():
            ranks = np.flatnonzero(lacks).tolist()
            why = job.comm.bcast(self.missing, ranks[0])
            raise RuntimeError(
                f"device 'cuda' is not available on {name_ranks(to_runs(ranks))}: {why}"
            )
        if refutes.any():
            raise RuntimeError(
                f"cuda_aware is set, but {library_name()} reports that it has no CUDA support; "
                "load a CUDA-aware MPI, or leave cuda_aware unset to pass through host memory"
            )
        self.default, self.any_gpu = gpu or HOST, bool(has.any())
        self.aware = self.any_gpu and bool(awares.all())
        vendor, version = job.mpi.get_vendor()
        self.aware_without_blocking = vendor == "Open MPI" and version >= (5,)

    def _open_gpu(self, local_rank: int | None) -> None:
        if self.gpu is not None or self.missing or local_rank is None:
            return
        count, self.missing = count_gpus()
        if count:
            import cupy

            from .cuda import Cuda

            try:  # a GPU other than the first can only be the user's own choice
                self.gpu = Cuda(cupy.cuda.runtime.getDevice() or local_rank % count)
            except (RuntimeError, ImportError, OSError) as error:  # the last two for want of NVRTC
                self.missing = f"the GPU cannot be used ({error})"


def current_devices() -> Devices:
    """Return the job's devices, and start the job if need be."""
    current_job()
    assert Devices.current is not None
    return Devices.current


def device_named(name: str | None) -> Device:
    """Return the device that "cpu" or "cuda" means on this rank; for None, the default."""
    devices = current_devices()
    if name is None:
        return devices.default
    if _device_name(name, "device") == "cpu":
        return HOST
    if devices.gpu is None:
        raise RuntimeError(f"device 'cuda' is not available: {devices.missing}")
    return devices.gpu


def device_of(array: Array) -> Device:
    """Return the device that holds an array."""
    return HOST if isinstance(array, np.ndarray) else device_named("cuda")


def worker_for(arrays: Sequence[Array | None], is_task: bool = False) -> Worker:
    """Return a worker for a call on these arrays, behind the current CUDA stream if need be."""
    gpu = Devices.current.gpu if Devices.current else None
    return HOST if gpu is None or _all_on_host(arrays) else _cuda_worker(gpu, is_task)


def workers_of_a_task() -> Callable[[Sequence[Array | None]], Worker]:
    """Do `worker_for` for a task that starts now, but learns of its arrays in any thread."""
    gpu = current_devices().gpu
    worker = HOST if gpu is None else _cuda_worker(gpu, is_task=True)
    return lambda arrays: HOST if _all_on_host(arrays) else worker


def _all_on_host(arrays: Sequence[Array | None]) -> bool:
    return all(array is None or isinstance(array, np.ndarray) for array in arrays)


def _cuda_worker(gpu: Cuda, is_task: bool) -> Worker:
    from .cuda_worker import CudaWorker

    return CudaWorker(gpu, is_task)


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


def mpi_is_cuda_aware(job: Job) -> bool:
    """Ask the MPI library whether it takes device pointers, unless its answer means nothing."""
    switch = awareness_switch(job.mpi.Get_library_version())
    if switch is not None:
        return switch
    return can_tell_awareness(*job.mpi.get_vendor()) and bool(
        ask_library("MPIX_Query_cuda_support")
    )


def can_tell_awareness(vendor: str, version: tuple[int, ...]) -> bool:
    """Before version 5, Open MPI tells how it was built, even with CUDA support switched off."""
    return vendor != "Open MPI" or version >= (5,)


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
